"""Any measure, on what a confounder leaves of a representation."""

import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.core.arguments import Checked, check_choice, check_positive, width, working_dtype
from jdsim.core.checks import check_measure
from jdsim.core.confounders import map_members, members_of
from jdsim.core.costs import Cost
from jdsim.core.data_checks import refuse_massive
from jdsim.core.data_kinds import LinearFeatures
from jdsim.core.embeddings import Embedded, Judged
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits, cost_option
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.forms import Factor, Form, trace
from jdsim.linalg.guards import above_noise, divide_or_zero, eps, sqrt_or_zero
from jdsim.linalg.normalize import Flag, Mask, keep_rows
from jdsim.linalg.regression import Regression
from jdsim.linalg.routes import Method, platform
from jdsim.linalg.subspaces import leading_directions, without
from jdsim.measures.cka import CKA
from jdsim.measures.cosine import Cosine
from jdsim.measures.dcka import DCKA, InputGrams
from jdsim.measures.procrustes import Procrustes

# Eigenvalues of the residual up to this many roundings of the Gram's norm are really zero.
_ZERO_ROUNDINGS = 8


class _Inputs(NamedTuple):
    grams: InputGrams
    directions: Float[Array, "n r"] | None


@dataclass(frozen=True, repr=False)
class Deconfounded(Measure):
    """`measure` on B, where BBᵀ is the PSD part of what the confounder leaves of a layer's Gram.

    That Gram is linear, with a trace of 1, and the regression is that of `dcka`. B has the layer's
    width, or n if that is less. Its columns are principal axes, largest first, and zero where the
    residual has no more. B is fixed only up to a rotation, so this suits measures that a rotation
    does not change, and only those get a right gradient. The score is NaN where dCKA's is.
    `Deconfounded(CKA())` is `DCKA()`, and `Deconfounded(CKA(debiased=True))` is
    `DCKA(debiased=True)`, whose slope it has with `directions` too.

    In float32, directions under 1e-3 of the strongest count as zero. Linear CKA and Procrustes
    hardly depend on those. For other measures, a layer with a massive row or feature is refused.

    Args:
        measure: Any plain measure of features.
        directions: First project this many leading eigenvectors of the confounder's Gram, or of
            each member's, out of both the layer and the confounder. One slope cannot remove a few
            strong directions that each network stretches differently, as in pooled image features.
        method: `"auto"`, `"eigh"` or `"lowrank"`, as for `dcka`.
        max_ratio: How many times the typical one a row or a feature may be, in float32.

    >>> inputs, a, b = jax.random.normal(jax.random.key(0), (3, 500, 10))
    >>> x, y = inputs + a / 2, inputs + b / 2
    >>> print(f"{MutualKNN()(x, y):.2f} {Deconfounded(MutualKNN())(x, y, inputs):.2f}")
    0.21 0.04
    """

    measure: Measure
    _: KW_ONLY
    directions: int = 0
    method: Method = cost_option("auto")
    max_ratio: float = cost_option(500)

    deconfounded = True

    def __new__(cls, measure: Measure | None = None, *, directions: int = 0, **costs: Any) -> Any:
        if cls is Deconfounded and measure in (CKA(), CKA(debiased=True)) and directions == 0:
            costs.pop("max_ratio", None)
            return DCKA(debiased=measure == CKA(debiased=True), **costs)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_measure(self.measure)
        check_positive("max_ratio", self.max_ratio)
        check_choice("method", self.method, ["auto", "eigh", "lowrank"])
        if self.measure.deconfounded:
            raise ValueError(f"{self.measure} is deconfounded already. Pass a plain measure.")
        if self.measure.data_kind.is_square:
            raise ValueError(
                f"Deconfounded gives its measure features, but {self.measure} reads n×n matrices. "
                "Use DCKA or DRSA with 'precomputed'."
            )
        if isinstance(self.measure, Cosine):
            raise ValueError(
                "Cosine matches feature with feature, but deconfounding rotates each layer's "
                "features. Use Deconfounded(Procrustes()), which rotates them onto each other."
            )
        is_count = isinstance(self.directions, numbers.Integral) and self.directions is not True
        if not is_count or self.directions < 0:
            raise ValueError(f"directions is {self.directions!r}, but must be 0, 1, 2 and so on.")

    def __repr__(self) -> str:
        return super().__repr__().replace("(measure=", "(", 1)

    @property
    def _dcka(self) -> DCKA:
        is_debiased = self.measure.prepared_kind == CKA(debiased=True).prepared_kind
        return DCKA(debiased=is_debiased, method=self.method)

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[_Inputs, Flag]:
        grams, finite = self._dcka.input_grams(inputs, mask)
        directions = None
        if self.directions:
            each = [leading_directions(k0, self.directions) for k0 in members_of(grams)]
            # Members may share directions, so these need a basis of their own.
            joint = Factor(jnp.hstack(each))
            directions = leading_directions(joint, width(joint.left)) if each[1:] else each[0]
            grams = map_members(lambda k0: without(k0, directions), grams)
        n = members_of(inputs)[0].shape[0]
        return _Inputs(self._dcka.shared_work(grams, n, width(inputs), mask), directions), finite

    def embed(self, x: Rows, confounder: _Inputs, mask: Mask = None) -> Embedded:  # type: ignore[override]
        k, finite = self._gram(x, confounder, mask)
        rest, source = self._dcka.residual(k, confounder.grams, mask, as_factor=True)
        factor = cast(Factor, rest).left
        values = jax.lax.stop_gradient(jnp.sum(factor**2, axis=0))
        is_real = values > _ZERO_ROUNDINGS * eps(values) * sqrt_or_zero(source)
        b = divide_or_zero(jnp.where(is_real, keep_rows(factor, mask), 0), sqrt_or_zero(trace(k)))
        embedded = self.measure.embedded(b[:, ::-1], mask=mask)
        defined = embedded.defined & above_noise(jnp.sum(values**2), source)
        return Embedded(embedded.value, defined, finite & embedded.finite)

    def fit_regression(self, x: Rows, confounder: _Inputs) -> Regression:
        return self._dcka.fit_gram(*self._gram(x, confounder, None), confounder.grams)

    def _gram(self, x: Rows, confounder: _Inputs, mask: Mask) -> tuple[Form, Flag]:
        k, finite = self._dcka.gram(x, mask)
        return k if confounder.directions is None else without(k, confounder.directions), finite

    def check_layer(self, layer: Checked, name: str, mask: Mask) -> Checked:
        def message(ratio: float) -> str:
            return (
                f"a row or a feature of {name} is {ratio:,.0f} times the typical one, and {self} "
                "would lose the others beside it in float32. Standardise the features, or use "
                "float64 with jax_enable_x64. To score the strongest alone, raise max_ratio."
            )

        layer = self.measure.check_layer(layer, name, mask)
        weighs_by_strength = self.measure == Procrustes() or isinstance(
            self.measure.data_kind, LinearFeatures
        )
        if weighs_by_strength or working_dtype(layer) == np.float64:
            return layer
        return refuse_massive(layer, message, in_span=True, above=self.max_ratio, mask=mask)

    def score(self, a: Any, b: Any) -> Float[Array, ""]:
        return self.measure.score(a, b)

    def own_traits(self) -> Traits:
        return self.measure.traits._replace(
            reads=LinearFeatures(),
            makes=Judged(),
            cost=self._cost,
            splits_rows=False,
            from_moments=False,
            inputs_kind=(Deconfounded, self.directions),
        )

    def _cost(self, n: int, p: int, p0: int) -> Cost:
        own, largest = self._dcka.estimate_cost(n, p, p0), platform().max_eigh
        if own.is_dense and n > largest:
            raise ValueError(
                f"{self} needs an eigh of size {n:,}, and a GPU takes {largest:,}. Use fewer "
                "rows, narrower layers and confounders, or DCKA()."
            )
        if not p0:
            return own
        inner = self.measure.estimate_cost(n, min(n, p), 0)
        larger = max(own, inner, key=lambda cost: cost.square)
        return larger._replace(
            copies=own.copies + 2,
            counts_pairs=inner.counts_pairs,
            takes_any_width=own.takes_any_width and inner.takes_any_width,
        )

    @property
    def symmetric(self) -> bool:  # type: ignore[override]
        return self.measure.symmetric

    @property
    def min_rows(self) -> int:
        return max(3 + self.directions, self.measure.min_rows)

    @property
    def score_range(self) -> tuple[float, float]:
        return self.measure.score_range
