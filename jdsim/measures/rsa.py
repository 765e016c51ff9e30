"""Representational similarity analysis, plain and deconfounded."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim import equations
from jdsim.core.arguments import DEFAULT_MAX_BYTES, Checked, Data, check_choice, check_flags
from jdsim.core.confounders import Confounders, members_of
from jdsim.core.costs import Cost
from jdsim.core.data_checks import floats, is_concrete, some_rows, spaced
from jdsim.core.data_kinds import EuclideanFeatures, Features
from jdsim.core.embeddings import Matrices, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits, cost_option
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.devices import to_numpy
from jdsim.linalg.distances import fold_triangle, unfold_triangle
from jdsim.linalg.forms import Dense, Form, Normed, densify
from jdsim.linalg.guards import above_noise, divide_or_zero, scrambled
from jdsim.linalg.normalize import Flag, Mask, rescale
from jdsim.linalg.products import dot
from jdsim.linalg.regression import Regression, fitted_mixture, subtract_mean
from jdsim.measures.rdm import Distance, Distances, scaled_distances

Correlation = Literal["spearman", "pearson", "rho_a", "partial_spearman"]
Ranking = Literal["auto", "device"]
Triangle = Float[Array, "i j"]
# Which pairs have a distance, or None where all must.
Present = Bool[Array, "i j"] | None

# Ties are counted among the distances of so many rows. They tie within this share of their spread.
_TIE_ROWS, _TIE_WIDTH = 128, 1e-2
# Ties may add this much to Spearman's correlation of two residuals.
_MAX_TIE_BIAS = 0.01
_SPREAD_SAMPLE = 400


class _Pairs(NamedTuple):
    """The distances above the diagonal at a scale near 1, with zeros for missing pairs."""

    values: Triangle
    present: Present
    usable: Flag


class _InputDistances(NamedTuple):
    distances: Dense | Confounders
    present: Present


def _centered(values: Triangle, present: Present) -> Triangle:
    if present is None:
        return subtract_mean(values)
    mean = values.sum(1).sum() / jnp.maximum(present.sum(), 1).astype(values.dtype)
    return jnp.where(present, values - mean, 0)


def _varies(values: Triangle, present: Present) -> Flag:
    centered = _centered(values, present)
    return above_noise(dot(centered, centered), dot(values, values))


def _same(a: Present, b: Present) -> Flag:
    return True if a is None or b is None else (a == b).all()


def _some_of(values: Triangle) -> Float[Array, " sample"]:
    # A stride of the golden ratio cannot coincide with a period in the rows.
    places = np.unique((np.arange(_SPREAD_SAMPLE) * 0.618034 % 1 * values.size).astype(int))
    return values[np.unravel_index(places, values.shape)]


def _tie_bias(x: np.ndarray, distance: Distance) -> float:
    """The share of the ranks' variance that lies within ties, whatever the order of the rows."""
    from scipy.spatial.distance import pdist

    flat = floats(x).reshape(len(x), -1)
    if distance == "precomputed":
        values = flat[np.triu_indices(len(x), 1)]
    else:
        values = pdist(flat[some_rows(flat, np.ones(len(x), bool), _TIE_ROWS)], distance)
    if not len(values := np.sort(values[np.isfinite(values)]).astype(float)):
        return 0
    some = values[spaced(len(values), _TIE_ROWS**2)]
    # Beside a few huge distances the spread says nothing of the small ones.
    width = _TIE_WIDTH * np.minimum(values.std(), abs(some))
    others = values.searchsorted(some + width, "right") - values.searchsorted(some - width) - 1.0
    # That share is the chance that three distances tie. Equal ones have no score in any case.
    return (others.min() < len(values) - 1) * np.mean(others * (others - 1)) / len(values) ** 2


def _checksum(present: Bool[Array, "i j"]) -> Array:
    """Equal for equal patterns, so that a table need not compare them pair by pair."""
    return jnp.where(present, 0, scrambled(present.shape)).sum(dtype=jnp.uint32)


class _Triangles(Matrices):
    """`Normed` distances, folded from above the diagonal."""

    def reordering(self, value: Normed, n: int) -> Reorder:
        upper = unfold_triangle(densify(value.form), n)
        matrix = upper + upper.T
        # A shuffle would move missing pairs away from the other side's.
        moved = value if value.pattern is None else value._replace(pattern=2 * value.pattern)
        return lambda order: moved._replace(form=Dense(fold_triangle(matrix[order][:, order])))


def _clipped(cosine: Float[Array, "*cells"]) -> Float[Array, "*cells"]:
    return jnp.clip(cosine, -1, 1)


@dataclass(frozen=True, kw_only=True, repr=False)
class DistanceMeasure(Measure):
    distance: Distance = "sqeuclidean"
    correlation: Correlation = "spearman"
    ranking: Ranking = cost_option("auto")
    features: Distance | None = None

    symmetric = True
    score_range = -1.0, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("distance", self.distance, get_args(Distance))
        check_choice("correlation", self.correlation, get_args(Correlation))
        check_choice("ranking", self.ranking, get_args(Ranking))
        if self.features is not None:
            check_choice("features", self.features, get_args(Distance)[:-1])
            if self.distance != "precomputed":
                raise ValueError("features has no effect unless distance is 'precomputed'.")
        if self.correlation == "partial_spearman" and not self.deconfounded:
            raise ValueError(
                "correlation='partial_spearman' regresses out a confounder, which RSA has none of. "
                "Use DRSA, or correlation='spearman'."
            )

    def score(self, a: Normed, b: Normed) -> Float[Array, ""]:
        return _clipped(equations.alignment(a, b))

    def _pairs(self, x: Rows) -> _Pairs:
        if self.distance == "precomputed" and not isinstance(x, ColumnSum):
            present = ~jnp.isnan(folded := fold_triangle(x))
            return _Pairs(rescale(jnp.where(present, folded, 0)), present, True)
        if len(x.shape) == 3:
            return self._pairs_in_tiles(cast(Array, x))
        matrix, _, has_distances = scaled_distances(x, self.distance)
        return _Pairs(fold_triangle(matrix), None, has_distances.all())

    def _pairs_in_tiles(self, tiles: Float[Array, "tiles height p"]) -> _Pairs:
        """Only those within each tile of rows, which a fingerprint samples."""
        of_each = jax.vmap(lambda x: scaled_distances(x, self.distance))
        matrices, scales, has_distances = map(jnp.asarray, of_each(tiles))
        power = 2 if self.distance == "sqeuclidean" else 1
        to_common = (scales.min() / scales.reshape(-1, 1, 1)) ** power
        values = jax.vmap(fold_triangle)(matrices) * to_common
        return _Pairs(values.reshape(-1, values.shape[2]), None, has_distances.all())

    def _ranks(self, values: Triangle, present: Present) -> Triangle:
        return equations.centered_ranks(values, present, use_host=self.ranking == "auto")

    def _standardize(self, values: Triangle, source: _Pairs) -> Normed:
        """Rank and centre `values`, which are what is left of the distances `source`."""
        present, centered = source.present, _centered(values, source.present)
        defined = above_noise(dot(centered, centered), dot(source.values, source.values))
        if self._ranks_last:
            centered = self._ranks(values, present)
        size = dot(centered, centered)
        if self.correlation == "rho_a":
            # The squared norm of ranks without ties.
            count = jnp.asarray(
                float(values.size) if present is None else present.sum(), size.dtype
            )
            size = count * (count + 1) / (count - 1) / 12
        value = equations.normed(Dense(centered), size, source.usable & defined)
        if present is None:
            return value
        return value._replace(present=present, pattern=_checksum(present))

    @property
    def _ranks_last(self) -> bool:
        return self.correlation in ("spearman", "rho_a")

    def mean_of(self, stack: Normed, pool: Float[Array, " m"]) -> Normed:
        """The embedding of the mean distances of those in a stack that `pool` marks."""
        # Ranks all have the same scale, so they need no weights. Their mean is ranked again.
        weights = pool if self._ranks_last else pool * stack.weight
        mean = jnp.sum(weights[:, None, None] * densify(stack.form), axis=0)
        present = None if stack.present is None else stack.present[0]
        if self._ranks_last:
            # Sums of ranks are multiples of a half. Rounding to those keeps their ties.
            mean = jnp.round(2 * ((mean.size if present is None else present.sum()) - 1) * mean)
        return self._standardize(mean, _Pairs(mean, present, True))

    def _distance_traits(self) -> Traits:
        reads = EuclideanFeatures() if "euclidean" in self.distance else Features()
        if self.distance == "precomputed":
            reads = Distances(self.features, self.max_bytes)
        return Traits(
            reads, _Triangles(), cost=self._cost, from_cosine=_clipped, compares_distances=True
        )

    def _cost(self, n: int, p: int, p0: int) -> Cost:
        return Cost(6 * n * n, counts_pairs=self.correlation != "pearson")


@dataclass(frozen=True, kw_only=True, repr=False)
class RSA(DistanceMeasure):
    """The options of `rsa` as an object, to prepare once and compare many times.

    >>> measure = RSA(distance="euclidean", correlation="pearson")
    >>> a, b = measure.prepare([0, 1, 3]), measure.prepare([0, 2, 3])
    >>> print(f"{measure.compare(a, b):.2f}")
    0.50
    """

    def embed(self, x: Rows) -> Normed:
        pairs = self._pairs(x)
        return self._standardize(pairs.values, pairs)

    def own_traits(self) -> Traits:
        return self._distance_traits()


@dataclass(frozen=True, kw_only=True, repr=False)
class DRSA(DistanceMeasure):
    """The options of `drsa` as an object, to prepare once and compare many times.

    >>> inputs = jax.random.normal(jax.random.key(0), (100, 8))
    >>> measure = DRSA()
    >>> a = measure.prepare(inputs**2, measure.prepare_inputs(inputs))
    >>> print(f"{measure.compare(a, a):.2f}")
    1.00
    """

    intercept: bool = True

    deconfounded = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(intercept=self.intercept)

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[_InputDistances, Flag]:
        first, *_ = each = list(map(self._regressed, members_of(inputs)))
        members = [Dense(pairs.values) for pairs in each]
        together = Confounders(*members) if isinstance(inputs, Confounders) else members[0]
        usable = jnp.array([one.usable & _same(one.present, first.present) for one in each]).all()
        return _InputDistances(together, first.present), usable

    def embed(self, x: Rows, confounder: _InputDistances) -> Normed:  # type: ignore[override]
        pairs, rest, _ = self._fit(self._regressed(x), confounder)
        return self._standardize(rest, pairs)

    def check_layer(self, layer: Checked, name: str, mask: Mask) -> Checked:
        """Any slope puts tied distances in the order of the confounder's, on both sides."""
        if not (self._ranks_last and self.intercept and is_concrete(layer)):
            return layer
        with np.errstate(all="ignore"):
            if _tie_bias(to_numpy(layer), self.distance) > _MAX_TIE_BIAS:
                raise ValueError(
                    f"many distances of {name} are tied, and the regression would break those ties "
                    "alike on both sides, which invents a correlation. Pass "
                    "correlation='partial_spearman', which ranks first."
                )
        return layer

    def slope_effects(
        self, x: Rows, confounder: _InputDistances, value: Normed
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """What it does to the ranks `value` that the slope was fitted on a sample of the pairs.

        Returns how far one standard error of the slope turns them, and their correlation with the
        confounder. A score moves by the first of one layer times the second of the other.
        """
        _, rest, (k0, _) = self._fit(self._regressed(x), confounder)
        z = subtract_mean(densify(k0))
        unit = z * equations.normed(Dense(z), dot(z, z), True).weight
        shift = jnp.sqrt(dot(rest * unit, rest * unit) / rest.size)
        # Its effect on ranks depends on the typical residual, and not on a few large ones.
        low, high = jnp.quantile(_some_of(rest), np.array([0.16, 0.84], rest.dtype))
        turn = divide_or_zero(2 * shift, high - low)
        return turn, abs(dot(densify(value.form), unit)) * value.weight

    def fit_regression(self, x: Rows, confounder: _InputDistances) -> Regression:
        pairs, rest, (k0, weights) = self._fit(self._regressed(x), confounder)
        centered = subtract_mean(rest)
        return Regression(
            Dense(pairs.values),
            members_of(confounder.distances),
            k0,
            weights,
            is_triangle=True,
            intercept=self.intercept or self._ranks_first,
            u_centered=False,
            kept=dot(centered, centered),
            dropped_mass=0.0,
            usable=pairs.usable & (pairs.present is None or pairs.present.all()),
        )

    def _fit(
        self, pairs: _Pairs, confounder: _InputDistances
    ) -> tuple[_Pairs, Triangle, tuple[Form, Array]]:
        """The distances, their residual, and what they were regressed on."""
        values, present, usable = pairs

        def as_fitted(form: Form) -> Form:
            if not (self.intercept or self._ranks_first):
                return form
            entries = densify(form)
            return Dense(jnp.where(_varies(entries, present), _centered(entries, present), 0))

        k = Dense(values)
        fitted = k0, _ = fitted_mixture(k, confounder.distances, as_fitted, non_negative=False)
        rest = densify(equations.residual(as_fitted(k), as_fitted(k0)))
        # Equal distances leave a residual, but it is all the confounder's.
        usable &= _varies(values, present) & _same(present, confounder.present)
        return _Pairs(values, present, usable), rest, fitted

    def _regressed(self, x: Rows) -> _Pairs:
        return self._ranked(self._pairs(x)) if self._ranks_first else self._pairs(x)

    def _ranked(self, pairs: _Pairs) -> _Pairs:
        values, present, _ = pairs
        ranked = self._ranks(values, present) + (0.5 if present is None else present / 2)
        # Ranks would turn the rounding among equal distances into an order.
        return pairs._replace(values=jnp.where(_varies(values, present), ranked, 0))

    @property
    def _ranks_first(self) -> bool:
        return self.correlation == "partial_spearman"

    def own_traits(self) -> Traits:
        inputs_kind = DRSA, self.distance, self._ranks_first
        return self._distance_traits()._replace(inputs_kind=inputs_kind)


def rsa(
    x: Data,
    y: Data,
    *,
    distance: Distance = "sqeuclidean",
    correlation: Correlation = "spearman",
    features: Distance | None = None,
    ranking: Ranking = "auto",
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, ""]:
    """Representational similarity analysis (Kriegeskorte et al. 2008).

    Returns the correlation between the distances of all pairs of rows in `x` and in `y`. It is NaN
    if either holds NaN or inf, if its distances are all equal, or if a row has no direction: a
    zero row under `"cosine"`, a constant one under `"correlation"`. O(n²p) time, O(n²) memory.

    Args:
        x, y: One row per example, in the same order. Further axes are flattened.
        distance: `"sqeuclidean"`, `"euclidean"`, `"cosine"` or `"correlation"`, as in SciPy, or
            `"precomputed"`: arrays are n×n, of which the strict upper triangles are used, or
            condensed as by SciPy's `squareform`. NaN there marks a missing pair, which is left out
            if all sides lack the same ones.
        features: With `"precomputed"`, the distance for arrays of any other shape, which lets
            features meet precomputed distances. Square arrays are always taken for distances.
        correlation: `"spearman"`, where ties get their average rank, `"pearson"`, or `"rho_a"`,
            which is Spearman's mean over all ways to break ties. Only Pearson has gradients.
        ranking: On a CPU, `"auto"` sorts in NumPy through a callback, which is many times faster
            but cannot be exported for that CPU. `"device"` stays in XLA.
        max_bytes: Refuse work whose n×n arrays would need more than this.

    >>> print(f"{rsa([0, 1, 3], [0, 2, 3]):.2f}")
    0.50
    """
    measure = RSA(
        distance=distance,
        correlation=correlation,
        features=features,
        ranking=ranking,
        max_bytes=max_bytes,
    )
    return measure(x, y)


def drsa(
    x: Data,
    y: Data,
    inputs: Data,
    inputs_y: Data = None,
    *,
    distance: Distance = "sqeuclidean",
    correlation: Correlation = "spearman",
    intercept: bool = True,
    features: Distance | None = None,
    ranking: Ranking = "auto",
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, ""]:
    """Deconfounded RSA: the correlation of distances, less what the inputs' distances explain.

    Each side's distances D become D - αD⁰, by least squares over the strict upper triangle
    (Cui et al. 2022, Eq. 12). It is NaN where `rsa` is, and where the inputs explain all of a
    layer. O(n²p) time, O(n²) memory.

    Args:
        x, y: One row per example, in the same order. Further axes are flattened.
        inputs: The confounder, or `Confounders` of several. Raw or prepared.
        inputs_y: A confounder of its own for `y`, such as its previous layer.
        intercept: Also fit a constant. False is the paper's literal form, in which both residuals
            keep a share of -D⁰, so that independent data scores far above 0.
        correlation: As for `rsa`, or `"partial_spearman"`: rank all distances, regress with an
            intercept, and take Pearson's correlation. A layer whose distances are largely tied, as
            those of one-hot rows are, needs that, and is refused under `"spearman"` and `"rho_a"`:
            the slope would break the ties alike on both sides.
        distance, features, ranking, max_bytes: As for `rsa`.

    >>> x, y, inputs = jax.random.normal(jax.random.key(0), (3, 300, 32))
    >>> print(f"{abs(drsa(x, y, inputs)):.1f} {drsa(x, y, inputs, intercept=False):.1f}")
    0.0 0.4
    """
    measure = DRSA(
        distance=distance,
        correlation=correlation,
        intercept=intercept,
        features=features,
        ranking=ranking,
        max_bytes=max_bytes,
    )
    return measure(x, y, inputs, inputs_y)
