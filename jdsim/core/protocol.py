"""What a measure provides: `embed` and `score`, and hooks whose defaults are built on those two.

The rest of jdsim knows a measure only through this class. `Measure` adds the ways to call one.
"""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core.arguments import DEFAULT_MAX_BYTES, Checked, check_positive
from jdsim.core.costs import Cost, traced_cost
from jdsim.core.data_kinds import Features, Indices
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.normalize import Flag, Mask, spread
from jdsim.linalg.regression import Regression

Permuter = Callable[[Indices], Any]

# A class that rewrites one of the two methods cannot keep the hooks that were built on the old one.
_BUILT_ON = {
    "embed": (
        *("embed_rows", "data_kind", "mask_obstacle", "estimate_cost", "permuter", "dense_seconds"),
        *("on_split_rows", "on_moments", "weighs_rows_by_scale"),
    ),
    "score": (
        *("cosine_rule", "scores_in_batches", "score_pooled", "symmetric", "score_range"),
        *("on_moments", "weighs_rows_by_scale"),
    ),
}


def cost_option(default: Any) -> Any:
    """A field that changes the cost and never a score, and so is no part of a store's keys."""
    return field(default=default, metadata={"cost": True})


def later_option(default: Any) -> Any:
    """A field added to a released measure. At its default it is no part of a store's keys."""
    return field(default=default, metadata={"later": True})


def scoring_options(measure: "Protocol") -> dict[str, Any]:
    """The options that decide a measure's scores."""
    values = ((f, getattr(measure, f.name)) for f in fields(measure) if "cost" not in f.metadata)
    return {f.name: value for f, value in values if "later" not in f.metadata or value != f.default}


class Embedded(NamedTuple):
    """What `embed_rows` returns. `value` is finite even where the score is not `defined`."""

    value: Any
    defined: Flag
    finite: Flag = True


@dataclass(frozen=True, kw_only=True, repr=False)
class Protocol:
    max_bytes: float = cost_option(DEFAULT_MAX_BYTES)

    symmetric: ClassVar[bool] = False
    deconfounded: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for method, hooks in _BUILT_ON.items():
            for hook in hooks:
                is_outdated = _writer(cls, method) < _writer(cls, hook)
                if is_outdated and (method in vars(cls) or not _is_default(cls, hook)):
                    setattr(cls, hook, vars(Protocol)[hook])
        if cls.deconfounded and cls.embed_rows is Protocol.embed_rows:
            raise TypeError(
                f"{cls.__name__} rewrites embed, which never sees the confounder. Extend Measure, "
                f"and use Deconfounded({cls.__name__}())."
            )

    def __post_init__(self) -> None:
        check_positive("max_bytes", self.max_bytes)
        kind = type(self)
        can_embed = kind.embed is not Protocol.embed or kind.embed_rows is not Protocol.embed_rows
        if not can_embed or kind.score is Protocol.score:
            raise TypeError(f"{kind.__name__} must define embed(self, x) and score(self, a, b).")

    def __repr__(self) -> str:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({options})"

    def embed(self, x: Float[Array, "n p"]) -> Any:
        """All the work that depends on one representation alone, as any pytree of arrays.

        `x` is finite and not constant. It is as the user gave it: neither centred nor scaled.
        """
        if self.deconfounded:
            raise TypeError(f"{self} needs a confounder. Call prepare(x, inputs).")
        # jdsim's own measures write `embed_rows`, which a subclass may have dropped.
        owner = next(k for k in type(self).__mro__ if _writes(k, "embed_rows"))
        return vars(owner)["embed_rows"](self, x, None, None).value

    def score(self, a: Any, b: Any) -> Float[Array, ""]:
        """The score of two embeddings: `a` is x's, and `b` is y's."""
        raise NotImplementedError

    # What a measure accepts.

    @property
    def min_rows(self) -> int:
        """Fewer rows than this are an error."""
        return 3

    @property
    def score_range(self) -> tuple[float, float]:
        """The lowest and the highest possible score, to which intervals are cut."""
        return -math.inf, math.inf

    @property
    def data_kind(self) -> Features:
        return Features()

    @property
    def mask_obstacle(self) -> str | None:
        """Why the measure takes no mask, or None if it takes one."""
        return f"{type(self).__name__} takes no mask"

    def warn_about(self, layer: Checked, name: str) -> None:
        """Warn of a layer whose score would mislead. It is called only where values are known."""

    def estimate_cost(self, n: int, p: int, p0: int) -> Cost:
        """For a layer of p columns and confounders of p0 in all, which is 0 if there are none."""
        return _cost_of_program(self, n, p)

    # Embedding, with all that jdsim knows about the data.

    def embed_rows(self, x: Rows, confounder: Any, mask: Mask) -> Embedded:
        """Embed what `data_kind` has cleaned. Here it guards `embed` against data with no score."""
        assert isinstance(x, jax.Array)
        varies = spread(x) > 0
        # `embed` may divide by zero on a constant layer, and that NaN would reach the gradients of
        # other layers. So it gets made-up rows instead, and its result is then discarded.
        harmless = jnp.sin(jnp.arange(x.size, dtype=x.dtype) ** 2).reshape(x.shape)
        value = jax.tree.map(jnp.asarray, self.embed(jnp.where(varies, x, harmless)))
        has_nan = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(value)]
        defined = varies & ~jnp.array(has_nan, bool).any()
        value = jax.tree.map(lambda leaf: jnp.where(defined, leaf, jnp.zeros_like(leaf)), value)
        return Embedded(value, defined)

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[Any, Flag]:
        """From cleaned rows, or `Confounders` of them, to what `embed_rows` takes, if usable."""
        raise TypeError(f"{self} takes no confounder.")

    def fit_regression(self, x: Rows, confounder: Any) -> Regression:
        """The regression inside `embed_rows`, laid open for `diagnose`."""
        raise TypeError(f"{self} takes no confounder.")

    @property
    def prepared_kind(self) -> Hashable:
        """Equal for measures whose prepared values can be compared with each other."""
        options = scoring_options(self).values()
        kinds = tuple(o.prepared_kind if isinstance(o, Protocol) else o for o in options)
        return type(self), kinds  # type: ignore[return-value]

    @property
    def inputs_kind(self) -> Hashable:
        """Equal for measures that can use each other's prepared confounders."""
        return self.prepared_kind

    # What some statistics need.

    @property
    def weighs_rows_by_scale(self) -> bool:
        """Whether scaling a centred row by √w counts it w times, as `influence` assumes."""
        return False

    def score_pooled(self, values: list[Any], pools: Float[Array, "k m m"]) -> Float[Array, "k m"]:
        """Each of m embeddings against the mean of those that its row in each of `pools` marks."""
        raise ValueError(f"{self} has no mean of several layers. Use the RSA or the CKA family.")

    # Fast paths.

    @property
    def cosine_rule(self) -> Callable[[Array], Array] | None:
        """If embeddings are `Normed` matrices and their cosine decides the score, how it does."""
        return None

    @property
    def scores_in_batches(self) -> bool:
        """Whether `score` is quicker under `vmap`, as when it is a product and then LAPACK.

        Taking turns cell by cell, LAPACK's idle threads would slow each product down.
        """
        return False

    def permuter(self, value: Any, n: int) -> Permuter | None:
        """A short cut from an embedding to that of the same rows in another order.

        A deconfounded measure has none: the confounder would be reordered with the rows.
        """
        return None

    def dense_seconds(self, n: int) -> float:
        """Roughly the cost of a layer that comes as its n×n sum, if a sweep may choose that."""
        return math.inf

    def on_split_rows(self) -> Self | None:
        """The measure on a route whose n×n matrices devices can share by rows, if it has one."""
        return None

    def on_moments(self) -> Self | None:
        """The measure on a route that keeps factors, if second moments decide its scores."""
        return None


def written_in(kind: type) -> dict[str, Any]:
    """A class's attributes, less the hooks that its own `embed` or `score` set back to defaults."""
    hooks = {hook for method in _BUILT_ON.keys() & vars(kind) for hook in _BUILT_ON[method]}
    reset = {hook for hook in hooks & vars(kind).keys() if _is_default(kind, hook)}
    return {name: value for name, value in vars(kind).items() if name not in reset}


def _is_default(kind: type, name: str) -> bool:
    return inspect.getattr_static(kind, name) is vars(Protocol)[name]


def _writer(kind: type, name: str) -> int:
    """How far up among the bases of `kind`, mixins included, that attribute is defined."""
    return next(place for place, base in enumerate(kind.__mro__) if name in vars(base))


def _writes(kind: type, name: str) -> bool:
    return vars(kind).get(name, vars(Protocol)[name]) is not vars(Protocol)[name]


@functools.lru_cache(maxsize=256)
def _cost_of_program(measure: Protocol, n: int, p: int) -> Cost:
    def with_itself(x: Float[Array, "n p"]) -> Float[Array, ""]:
        value = measure.embed_rows(x, None, None).value
        return measure.score(value, value)

    return traced_cost(with_itself, n, p)
