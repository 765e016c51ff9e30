"""Quicker approximations for CKA, dCKA, RSA and dRSA, whose scores are off by at most `precision`.

Each is a measure like any other, so the same steps prepare it and the same engine multiplies it.
It checks every layer, and gives no score for one that it cannot hold to the bound.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim import equations
from jdsim.core import steps
from jdsim.core.arguments import Checked, width
from jdsim.core.confounders import Confounders, map_members, members_of
from jdsim.core.costs import Cost
from jdsim.core.embeddings import Embedded, Judged
from jdsim.core.measure import Measure
from jdsim.core.prepared import Inputs, Prepared
from jdsim.core.protocol import Traits
from jdsim.linalg.devices import on_one_blas_thread
from jdsim.linalg.folding import Tiling, Vector, fold, sample_tiles
from jdsim.linalg.forms import Dense, Factor, Normed, densify, squared_norm, trace
from jdsim.linalg.guards import above_noise, eps, is_traced, redo_if, sqrt_or_zero
from jdsim.linalg.leading import leading, negative_part, orthonormal
from jdsim.linalg.normalize import Flag, Mask, centered_columns
from jdsim.linalg.products import dot
from jdsim.linalg.regression import fitted_mixture
from jdsim.measures.cka import KernelMeasure
from jdsim.measures.dcka import DCKA, InputGrams
from jdsim.measures.rsa import DRSA, DistanceMeasure

T = TypeVar("T")

# How `precision` is shared out. benchmarks/calibration.md has the measurements.
_STANDARD_ERRORS = 5
# From vectors of length D, a cosine's standard error is at most this number / √D.
_FOLDING_ERROR = 1.15
_FOLDING_SHARE = 0.85
# The Ritz residual is spread over many directions, and moves a score by about a tenth of itself.
_RITZ_TOLERANCE = 1.5
# From D sampled pairs, a correlation's variance is up to this times the kurtosis over D.
_SAMPLING_VARIANCE = 0.23
# The kurtosis that the sample is sized for. Ranks have 1.8 without ties, and 8 for ten classes.
_KURTOSIS = {"ranks": 10, "distances": 40}
# The error of dRSA's slope may turn the ranks by about this share of `precision`, while they
# correlate about this much with the confounder. Five standard errors then stay within the bound.
_SLOPE_TURN, _SLOPE_CORRELATION = 0.4, 0.21
# Cancelling leaves an error of up to this many roundings of the Gram.
_ROUNDINGS = 30
# float16 turns a vector by up to 2⁻¹¹, so it is used only from this precision up.
_MIN_FLOAT16_PRECISION = 4e-3


def is_too_rough(prepared: Prepared) -> Bool[Array | np.ndarray, "*stack"]:
    """Whether the score is undefined only because an approximation could not keep its bound."""
    xp = jnp if is_traced((prepared.finite, prepared.defined)) else np
    return xp.asarray(prepared.finite) & ~xp.asarray(prepared.defined)


def with_threads_for(way: Measure, prepare: Callable[[], T]) -> T:
    """`prepare()`. Only the search for leading directions is quicker on one thread of BLAS."""
    return on_one_blas_thread(prepare) if isinstance(way, Folded) and way.rank else prepare()


def _judged(value: Normed, has_score: Flag, keeps_bound: Flag) -> Embedded:
    """As `is_too_rough` reads it: a layer that has no score by any way counts as not finite."""
    return Embedded(value, has_score & keeps_bound, has_score)


def refine(value: Prepared, finer: Sequence[Measure], prepare: Callable[[Any], Prepared]) -> Any:
    """`value`, or if that is too rough, the first that is not from the `finer` approximations."""
    for way in finer:
        if is_traced(rough := is_too_rough(value)):
            value = redo_if(jnp.asarray(rough), lambda _, way=way: prepare(way), value)  # type: ignore[misc]
        elif rough.any():
            value = prepare(way)
    return value


def within_bound(
    ways: Sequence[Measure], x: Checked, confounder: Callable[[Measure], Inputs], mask: Mask
) -> Prepared:
    """A layer by the first way that keeps the bound. `confounder` prepares the inputs for a way."""

    def prepare(way: Measure) -> Prepared:
        inputs = with_threads_for(way, lambda: confounder(way))
        return with_threads_for(way, lambda: steps.prepare(way, x, inputs, mask))

    return refine(prepare(ways[0]), ways[1:], prepare)


@dataclass(frozen=True, repr=False)
class Approximation(Measure):
    """What the approximations share. Values of one class can be compared, whatever their `rank`."""

    measure: Measure
    precision: float
    # The number of each confounder's leading directions that it uses, or None for all.
    rank: int | None = None
    seed: int = 0
    # Whether a vector is kept in 16 bits, where the precision allows.
    is_compact: bool = True

    symmetric = True
    # Where a store keeps its values. It changes whenever new ones could not meet the old.
    folder: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_bytes", self.measure.max_bytes)

    def __repr__(self) -> str:
        return f"{self.measure} at precision={self.precision}"

    @property
    def prepares_exactly(self) -> bool:
        """Whether the measure itself prepares each layer, with all of the confounder."""
        return self.rank is None

    def length(self, n: int) -> int:
        """That of a fingerprint, or 0 if it makes none."""
        return 0

    def score(self, a: Normed, b: Normed) -> Float[Array, ""]:
        return self.measure.score(*jax.tree.map(_widened, (a, b)))

    def check_layer(self, layer: Checked, name: str, mask: Mask) -> Checked:
        return self.measure.check_layer(layer, name, mask)

    def _traits(self, cost: Callable[[int, int, int], Cost]) -> Traits:
        exact = self.measure.traits
        return Traits(
            exact.reads,
            Judged(),
            exact.takes_mask,
            cost,
            from_cosine=exact.from_cosine,
            inputs_kind=exact.inputs_kind if self.prepares_exactly else self,
        )

    def _as_value(self, vector: Vector) -> Normed:
        vector *= equations.normed(Dense(vector), dot(vector, vector), True).weight
        if self.is_compact and self.precision >= _MIN_FLOAT16_PRECISION:
            vector = vector.astype(jnp.float16)
        kept = _widened(vector)
        return equations.normed(Dense(vector), dot(kept, kept), True)

    @property
    def deconfounded(self) -> bool:  # type: ignore[override]
        return self.measure.deconfounded

    @property
    def min_rows(self) -> int:
        return self.measure.min_rows

    @property
    def prepared_kind(self) -> Hashable:
        return type(self), self.measure.prepared_kind, self.precision, self.seed  # type: ignore[return-value]


def _widened(values: Array) -> Array:
    return values.astype(jnp.float32) if values.dtype == jnp.float16 else values


class _LeadingInputs(NamedTuple):
    """A confounder, or `Confounders`, as vectors and by the leading directions of each member."""

    # The whole Grams, which the slopes are fitted on.
    folded: Dense | Confounders
    # For the projection: Z, the vector of ZZᵀ and the norm of E, where K⁰ = ZZᵀ + E.
    factors: list[Float[Array, "n r"]] | None = None
    folded_factors: list[Vector] | None = None
    dropped: Float[Array, " members"] | None = None
    span: Float[Array, "n R"] | None = None


@dataclass(frozen=True, repr=False)
class Folded(Approximation):
    """Linear CKA or dCKA from fingerprints. Folding is linear, so the vectors are regressed."""

    folder = "folded-2"

    def tiling(self, n: int) -> Tiling:
        error = _FOLDING_SHARE * self.precision / _STANDARD_ERRORS
        return Tiling.of(n, (_FOLDING_ERROR / error) ** 2, self.seed)

    def length(self, n: int) -> int:
        return self.tiling(n).length

    @property
    def prepares_exactly(self) -> bool:
        """Only the projection needs that. All else is linear, and works on the vectors."""
        return self.rank is None and self.deconfounded and getattr(self.measure, "psd", True)

    def _fold(self, columns: Float[Array, "n p"], mask: Mask) -> Vector:
        debiased = cast(KernelMeasure, self.measure).debiased
        return fold(Factor(columns), self.tiling(len(columns)), mask, u_centered=debiased)

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[Any, Flag]:
        if self.prepares_exactly:
            return self.measure.embed_inputs(inputs, mask)
        members, finite = zip(*(centered_columns(z, mask) for z in members_of(inputs)), strict=True)
        each = [Dense(self._usable(self._fold(z, mask), z)) for z in members]
        ready = _LeadingInputs(Confounders(*each) if isinstance(inputs, Confounders) else each[0])
        if self.rank is not None:
            factors, dropped = zip(*(leading(z, self.rank) for z in members), strict=True)
            folded = [self._fold(z, mask) for z in factors]
            span = orthonormal(jnp.hstack(factors))
            ready = _LeadingInputs(ready.folded, list(factors), folded, jnp.stack(dropped), span)
        return ready, jnp.array(finite).all()

    @staticmethod
    def _usable(vector: Vector, columns: Float[Array, "n p"]) -> Vector:
        """Zero if U-centring left only the rounding of the Gram's diagonal."""
        return jnp.where(above_noise(dot(vector, vector), _on_diagonal(columns)), vector, 0)

    def embed(self, x: Any, confounder: Any = None, mask: Mask = None) -> Embedded:  # type: ignore[override]
        if self.prepares_exactly:
            value, defined, finite = self.measure.embedded(x, confounder, mask)
            is_u_centered = getattr(value.form, "removed", None) is not None
            vector = fold(value.form, self.tiling(len(x)), mask, u_centered=is_u_centered)
            return _judged(self._as_value(vector), defined & finite, True)

        x, finite = centered_columns(x, mask)
        vector, error = self._fold(x, mask), jnp.zeros((), x.dtype)
        source = jnp.maximum(dot(vector, vector), _on_diagonal(x))
        if confounder is not None:
            vector, error = self._residual(x, Dense(vector), confounder, mask)
        size = dot(vector, vector)
        error = jnp.maximum(error, _ROUNDINGS * eps(x) * jnp.sqrt(source))
        keeps_bound = error <= self.precision * jnp.sqrt(size)
        # With directions left out, only a finer way can tell that the confounder explains it all.
        varies = above_noise(size, source) if self.rank is None else source > 0
        return _judged(self._as_value(vector), finite & varies, keeps_bound)

    def _residual(
        self, x: Float[Array, "n p"], k: Dense, confounder: _LeadingInputs, mask: Mask
    ) -> tuple[Vector, Float[Array, ""]]:
        """Eq. 3 to 7 as a vector, and an error that must stay under `precision` of its norm."""
        k0, weights = fitted_mixture(k, confounder.folded, lambda form: form, non_negative=True)
        _, factors, folded_factors, dropped, span = confounder
        if factors is None or folded_factors is None or dropped is None or span is None:
            return densify(equations.residual(k, k0)), jnp.zeros((), x.dtype)

        alpha = jnp.maximum(equations.slope(k, k0), 0)
        slopes = alpha * weights.astype(alpha.dtype)
        zz = sum(slope * vector for slope, vector in zip(slopes, folded_factors, strict=True))
        # The projection gives back some share of the dropped part E. Whatever the layer, the truth
        # is within ‖E‖ / 2 of subtracting half of it, as projections are firmly non-expansive.
        rest = k.matrix - (alpha * densify(k0) + zz) / 2
        z = jnp.hstack([sqrt_or_zero(slope) * z for slope, z in zip(slopes, factors, strict=True)])
        tolerance = _RITZ_TOLERANCE * self.precision
        negative, residual = negative_part(x, z, span, dot(rest, rest), tolerance)
        error = jnp.maximum(jnp.sum(slopes * dropped), residual / _RITZ_TOLERANCE)
        return rest + self._fold(negative, mask), error

    def own_traits(self) -> Traits:
        return self._traits(self._cost)

    def _cost(self, n: int, p: int, p0: int) -> Cost:
        vectors = 10 * self.length(n) + n * (16 * (self.rank or 0) + 3 * self.tiling(n).group)
        if not self.prepares_exactly:
            return Cost(vectors, is_dense=False, instead="a larger precision")
        exact = self.measure.estimate_cost(n, p, p0)
        return exact._replace(square=exact.square + vectors, takes_any_width=False)


def _on_diagonal(columns: Float[Array, "n p"]) -> Float[Array, ""]:
    return jnp.sum(jnp.sum(columns**2, axis=1) ** 2)


@dataclass(frozen=True, repr=False)
class Truncated(Approximation):
    """dCKA of tall layers by its exact route, on the confounder's leading directions alone."""

    measure: DCKA

    folder = "truncated"

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[Any, Flag]:
        if self.rank is None:
            return self.measure.embed_inputs(inputs, mask)
        members, finite = zip(*(centered_columns(z, mask) for z in members_of(inputs)), strict=True)
        factors, dropped = zip(*(leading(z, self.rank) for z in members), strict=True)
        together = Confounders(*factors) if isinstance(inputs, Confounders) else factors[0]
        grams, n = map_members(Factor, together), len(factors[0])
        ready = self.measure.shared_work(grams, n, width(together), mask)
        return (ready, jnp.stack(dropped)), jnp.array(finite).all()

    def embed(self, x: Any, confounder: Any, mask: Mask = None) -> Embedded:  # type: ignore[override]
        if self.rank is None:
            value, defined, finite = self.measure.embedded(x, confounder, mask)
            return _judged(value, defined & finite, True)
        grams, dropped = cast(tuple[InputGrams, Array], confounder)
        value, defined, finite = self.measure.embedded(x, grams, mask)
        k, _ = self.measure.gram(x, mask)
        error = jnp.sum(self.measure.slopes(k, grams, mask) * dropped) * value.weight
        return _judged(value, finite & (trace(k) > 0), defined & (error <= self.precision))

    def own_traits(self) -> Traits:
        return self._traits(self._cost)

    def _cost(self, n: int, p: int, p0: int) -> Cost:
        exact = self.measure.estimate_cost(n, p, min(p0, self.rank or p0))
        return exact._replace(takes_any_width=False)


@dataclass(frozen=True, repr=False)
class Sampled(Approximation):
    """RSA or dRSA on the pairs of rows that share a tile, so that each row has as many."""

    measure: DistanceMeasure

    folder = "sampled"

    @property
    def prepares_exactly(self) -> bool:
        return False

    def tiles(self, n: int) -> int:
        kurtosis = _KURTOSIS["distances" if self.measure.correlation == "pearson" else "ranks"]
        pairs = _SAMPLING_VARIANCE * kurtosis * (_STANDARD_ERRORS / self.precision) ** 2
        return max(1, n // max(16, math.ceil(2 * pairs / n) + 1))

    def length(self, n: int) -> int:
        return self.tiles(n) * math.comb(math.ceil(n / self.tiles(n)), 2)

    def _tiled(self, x: Float[Array, "n p"]) -> Float[Array, "tiles height p"]:
        return sample_tiles(x, self.tiles(len(x)), self.seed)

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[Any, Flag]:
        return self.measure.embed_inputs(map_members(self._tiled, inputs), mask)

    def embed(self, x: Any, confounder: Any = None) -> Embedded:
        tiles = self._tiled(x)
        value, defined, finite = self.measure.embedded(tiles, confounder)
        vector = densify(value.form)
        # A sample misses what rests on few pairs, as with many small classes or a huge row.
        squares = (vector * value.weight) ** 2
        variance = _SAMPLING_VARIANCE * dot(squares, squares)
        keeps_bound = variance <= (self.precision / _STANDARD_ERRORS) ** 2
        if isinstance(self.measure, DRSA) and self.measure.correlation in ("spearman", "rho_a"):
            turn, along = self.measure.slope_effects(tiles, confounder, value)
            shares = turn / (_SLOPE_TURN * self.precision), along / _SLOPE_CORRELATION
            keeps_bound &= shares[0] ** 2 + shares[1] ** 2 <= 2
        keeps_bound |= len(tiles) == 1
        # Under "rho_a", ties make a layer's score with itself less than 1.
        norm = value.weight * jnp.sqrt(squared_norm(value.form))
        unit = self._as_value(vector)
        return _judged(unit._replace(weight=unit.weight * norm), defined & finite, keeps_bound)

    def own_traits(self) -> Traits:
        return self._traits(self._cost)

    def _cost(self, n: int, p: int, p0: int) -> Cost:
        return Cost(12 * self.length(n), copies=6, is_dense=False, instead="a larger precision")
