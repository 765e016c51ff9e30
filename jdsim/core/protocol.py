"""What a measure provides: `embed`, `score`, a record of traits, and three optional hooks.

The rest of jdsim knows a measure only through this class. `Measure` adds the ways to call one.
"""

import functools
import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

from jaxtyping import Array, Float

from jdsim.core.arguments import DEFAULT_MAX_BYTES, Checked, check_positive
from jdsim.core.costs import Cost, traced_cost
from jdsim.core.data_kinds import Features
from jdsim.core.embeddings import Embedded, Embeddings
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.regression import Regression
from jdsim.linalg.routes import Method


class Traits(NamedTuple):
    """What jdsim may assume of a measure. The defaults assume nothing, and always work."""

    reads: Features = Features()
    makes: Embeddings = Embeddings()
    # Whether `embed` takes `mask=`.
    takes_mask: bool = False
    # From rows, columns and the confounders' columns. By default the measure is traced.
    cost: Callable[[int, int, int], Cost] | None = None
    # Whether devices can share its n×n matrices by rows.
    splits_rows: bool = False
    # If the cosine of two `Normed` embeddings decides the score, how it does.
    from_cosine: Callable[[Array], Array] | None = None
    # Whether `score` is quicker under `vmap`. Taking turns with LAPACK slows each product down.
    scores_in_batches: bool = False
    # Whether the columns' second moments decide the score, as a stream needs.
    from_moments: bool = False
    # Whether scaling a centred row by √w counts it w times, as `influence` assumes.
    weighs_rows_by_scale: bool = False
    # Whether users may mean a vector as condensed distances.
    compares_distances: bool = False
    # Equal for measures that can use each other's prepared confounders.
    inputs_kind: Hashable = None


# A class that rewrites one of the two methods loses the traits that were true of the old one.
_TRUE_OF = {
    "embed": ("reads", "makes", "takes_mask", "cost", "splits_rows"),
    "score": ("from_cosine", "scores_in_batches"),
}
_TRUE_OF_BOTH = "from_moments", "weighs_rows_by_scale"
_ATTRIBUTES_OF_SCORE = "symmetric", "score_range"


def cost_option(default: Any) -> Any:
    """A field that changes the cost and never a score, and so is no part of a store's keys."""
    return field(default=default, metadata={"cost": True})


def scoring_options(measure: "Protocol") -> dict[str, Any]:
    """The options that decide a measure's scores."""
    return {f.name: getattr(measure, f.name) for f in fields(measure) if "cost" not in f.metadata}


@dataclass(frozen=True, kw_only=True, repr=False)
class Protocol:
    max_bytes: float = cost_option(DEFAULT_MAX_BYTES)

    symmetric: ClassVar[bool] = False
    deconfounded: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _ATTRIBUTES_OF_SCORE:
            is_outdated = _is_newer(cls, "score", name)
            if is_outdated and ("score" in vars(cls) or not _is_default(cls, name)):
                setattr(cls, name, vars(Protocol)[name])
        if cls.deconfounded and _is_newer(cls, "embed", "own_traits"):
            raise TypeError(
                f"{cls.__name__} rewrites embed, which never sees the confounder. Extend Measure, "
                f"and use Deconfounded({cls.__name__}())."
            )

    def __post_init__(self) -> None:
        check_positive("max_bytes", self.max_bytes)
        kind = type(self)
        if _is_default(kind, "embed") or _is_default(kind, "score"):
            raise TypeError(f"{kind.__name__} must define embed(self, x) and score(self, a, b).")

    def __repr__(self) -> str:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({options})"

    def embed(self, x: Float[Array, "n p"]) -> Any:
        """All the work that depends on one representation alone, as any pytree of arrays.

        `x` is finite and not constant. It is as the user gave it: neither centred nor scaled.
        """
        raise NotImplementedError

    def score(self, a: Any, b: Any) -> Float[Array, ""]:
        """The score of two embeddings: `a` is x's, and `b` is y's."""
        raise NotImplementedError

    @property
    def min_rows(self) -> int:
        """Fewer rows than this are an error."""
        return 3

    @property
    def score_range(self) -> tuple[float, float]:
        """The lowest and the highest possible score, to which intervals are cut."""
        return -math.inf, math.inf

    def own_traits(self) -> Traits:
        """What is true of this class's own `embed` and `score`."""
        return Traits()

    # The optional hooks. A deconfounded measure has the last two, and `embed` takes `confounder=`.

    def check_layer(self, layer: Checked, name: str, mask: Mask) -> Checked:
        """The layer, unless its score would be wrong: see `data_checks.refuse_if`."""
        return layer

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[Any, Flag]:
        """From cleaned rows, or `Confounders` of them, to what `embed` takes, if usable."""
        raise TypeError(f"{self} takes no confounder.")

    def fit_regression(self, x: Rows, confounder: Any) -> Regression:
        """The regression inside `embed`, laid open for `diagnose`."""
        raise TypeError(f"{self} takes no confounder.")

    # The rest follows from the above, and is never overridden.

    @property
    def traits(self) -> Traits:
        """`own_traits`, less those of a method that a subclass or a mixin has rewritten."""
        rewritten = (method for method in _TRUE_OF if _is_newer(type(self), method, "own_traits"))
        lost = (name for method in rewritten for name in _TRUE_OF[method] + _TRUE_OF_BOTH)
        return self.own_traits()._replace(**{name: getattr(Traits(), name) for name in lost})

    @property
    def data_kind(self) -> Features:
        return self.traits.reads

    @property
    def prepared_kind(self) -> Hashable:
        """Equal for measures whose prepared values can be compared with each other."""
        options = scoring_options(self).values()
        kinds = tuple(o.prepared_kind if isinstance(o, Protocol) else o for o in options)
        return type(self), kinds  # type: ignore[return-value]

    def embedded(self, x: Rows, confounder: Any = None, mask: Mask = None) -> Embedded:
        """`embed` of what `data_kind` has cleaned, and whether that has a score."""
        given = {"confounder": confounder, "mask": mask}
        given = {name: value for name, value in given.items() if value is not None}
        return self.traits.makes.make(functools.partial(self.embed, **given), x)

    def estimate_cost(self, n: int, p: int, p0: int) -> Cost:
        """For a layer of p columns and confounders of p0 in all, which is 0 if there are none."""
        cost = self.traits.cost
        return cost(n, p, p0) if cost else _cost_of_program(self, n, p)

    def by_method(self, method: Method) -> Self:
        """The same measure on that route to its projection, if it has one."""
        return replace(self, method=method) if self.deconfounded else self  # type: ignore[call-arg]


def _is_default(kind: type, name: str) -> bool:
    return inspect.getattr_static(kind, name) is vars(Protocol)[name]


def _is_newer(kind: type, name: str, other: str) -> bool:
    """Whether `name` is defined before `other` among the bases of `kind`, mixins included."""
    first = next(base for base in kind.__mro__ if name in vars(base) or other in vars(base))
    return other not in vars(first)


@functools.lru_cache(maxsize=256)
def _cost_of_program(measure: Protocol, n: int, p: int) -> Cost:
    def with_itself(x: Float[Array, "n p"]) -> Float[Array, ""]:
        value = measure.embedded(x).value
        return measure.score(value, value)

    return traced_cost(with_itself, n, p)
