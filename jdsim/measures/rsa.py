"""Representational similarity analysis, plain and deconfounded."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.core.arguments import DEFAULT_MAX_BYTES, Data, check_choice, check_flags
from jdsim.core.confounders import Confounders, members_of
from jdsim.core.costs import Cost
from jdsim.core.data_kinds import Distances, EuclideanFeatures, Features
from jdsim.core.protocol import Embedded, Permuter, cost_option
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.distances import (
    angular_distances,
    fold_triangle,
    squared_distances,
    unfold_triangle,
)
from jdsim.linalg.forms import Dense, Form, densify
from jdsim.linalg.guards import above_noise, sqrt_or_zero
from jdsim.linalg.normalize import Flag, Mask, rescale
from jdsim.linalg.products import dot
from jdsim.linalg.ranks import ranks
from jdsim.linalg.regression import Regression, regressor, residual, subtract_mean, varies
from jdsim.measures.cosine import CosineMeasure, Normed, normed
from jdsim.measures.deconfounding import confounder_of

Distance = Literal["sqeuclidean", "euclidean", "cosine", "correlation", "precomputed"]
Correlation = Literal["spearman", "pearson", "rho_a", "partial_spearman"]
Ranking = Literal["auto", "device"]
Triangle = Float[Array, "i j"]


def scaled_distances(
    x: Rows, distance: Distance
) -> tuple[Float[Array, "n n"], Float[Array, "1 1"] | float, Bool[Array, " n"]]:
    """The distances between the rows of `x * scale`, that scale, and which rows have any."""
    if distance in ("cosine", "correlation") and not isinstance(x, ColumnSum):
        matrix, has_direction = angular_distances(x, center_rows=distance == "correlation")
        return matrix, 1.0, has_direction
    squared, scale = (x.matrix, x.scale) if isinstance(x, ColumnSum) else squared_distances(x)
    matrix = sqrt_or_zero(squared) if distance == "euclidean" else squared
    return matrix, scale, jnp.ones(len(matrix), bool)


@dataclass(frozen=True, kw_only=True, repr=False)
class _DistanceMeasure(CosineMeasure):
    distance: Distance = "sqeuclidean"
    correlation: Correlation = "spearman"
    ranking: Ranking = cost_option("auto")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("distance", self.distance, get_args(Distance))
        check_choice("correlation", self.correlation, get_args(Correlation))
        check_choice("ranking", self.ranking, get_args(Ranking))
        if self.correlation == "partial_spearman" and not self.deconfounded:
            raise ValueError(
                "correlation='partial_spearman' regresses out a confounder, which RSA has none of. "
                "Use DRSA, or correlation='spearman'."
            )

    def _triangle(self, x: Rows) -> tuple[Float[Array, "i j"], Bool[Array, ""]]:
        """The distances above the diagonal at a scale near 1, and whether all of them exist."""
        if self.distance == "precomputed" and not isinstance(x, ColumnSum):
            return rescale(fold_triangle(x)), jnp.array(True)
        matrix, _, has_distances = scaled_distances(x, self.distance)
        return fold_triangle(matrix), has_distances.all()

    def _ranks(self, values: Triangle) -> Triangle:
        """From -0.5 to 0.5."""
        return ranks(values, use_host=self.ranking == "auto") / float(values.size - 1) - 0.5

    def _standardize(self, values: Triangle, source: Triangle, usable: Flag) -> Embedded:
        """Rank and centre `values`, which are what is left of the distances `source`."""
        centered = subtract_mean(values)
        defined = usable & above_noise(dot(centered, centered), dot(source, source))
        if self.correlation in ("spearman", "rho_a"):
            centered = self._ranks(values)
        size = dot(centered, centered)
        if self.correlation == "rho_a":
            # The squared norm of ranks without ties.
            size = jnp.full_like(size, values.size * (values.size + 1) / (values.size - 1) / 12)
        return normed(Dense(centered), size, defined)

    @property
    def data_kind(self) -> Features:
        if self.distance in ("sqeuclidean", "euclidean"):
            return EuclideanFeatures()
        return Distances() if self.distance == "precomputed" else Features()

    def estimate_cost(self, n: int, p: int, p0: int) -> Cost:
        return Cost(6 * n * n, counts_pairs=self.correlation != "pearson")


@dataclass(frozen=True, kw_only=True, repr=False)
class RSA(_DistanceMeasure):
    """The options of `rsa` as an object, to prepare once and compare many times.

    >>> measure = RSA(distance="euclidean", correlation="pearson")
    >>> a, b = measure.prepare([0, 1, 3]), measure.prepare([0, 2, 3])
    >>> print(f"{measure.compare(a, b):.2f}")
    0.50
    """

    def embed_rows(self, x: Rows, confounder: None, mask: Mask) -> Embedded:
        distances, usable = self._triangle(x)
        return self._standardize(distances, distances, usable)

    def permuter(self, value: Normed, n: int) -> Permuter:
        upper = unfold_triangle(densify(value.form), n)
        matrix = upper + upper.T
        return lambda order: value._replace(form=Dense(fold_triangle(matrix[order][:, order])))


@dataclass(frozen=True, kw_only=True, repr=False)
class DRSA(_DistanceMeasure):
    """The options of `drsa` as an object, to prepare once and compare many times.

    >>> inputs = jax.random.normal(jax.random.key(0), (100, 8))
    >>> measure = DRSA(intercept=True)
    >>> a = measure.prepare(inputs**2, measure.prepare_inputs(inputs))
    >>> print(f"{measure.compare(a, a):.2f}")
    1.00
    """

    intercept: bool = False

    deconfounded = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(intercept=self.intercept)

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[Dense | Confounders, Flag]:
        triangles, usable = zip(*map(self._regressed, members_of(inputs)), strict=True)
        members = list(map(Dense, triangles))
        together = Confounders(*members) if isinstance(inputs, Confounders) else members[0]
        return together, jnp.array(usable).all()

    def embed_rows(self, x: Rows, confounder: Dense | Confounders, mask: Mask) -> Embedded:
        fit, rest = self._fit(x, confounder)
        return self._standardize(rest, densify(fit.k), fit.usable)

    def fit_regression(self, x: Rows, confounder: Dense | Confounders) -> Regression:
        return self._fit(x, confounder)[0]

    def _fit(self, x: Rows, confounder: Dense | Confounders) -> tuple[Regression, Triangle]:
        """The regression, and its residual."""
        distances, usable = self._regressed(x)
        intercept = self.intercept or self._ranks_first

        def as_fitted(form: Form) -> Form:
            return Dense(regressor(densify(form), intercept))

        k0, weights = confounder_of(Dense(distances), confounder, as_fitted, non_negative=False)
        rest = residual(distances, densify(k0), intercept=intercept)
        fit = Regression(
            Dense(distances),
            members_of(confounder),
            k0,
            weights,
            is_triangle=True,
            intercept=intercept,
            u_centered=False,
            kept=dot(subtract_mean(rest), subtract_mean(rest)),
            positive_trace=None,
            # Equal distances leave a residual, but it is all the confounder's.
            usable=usable & varies(distances),
        )
        return fit, rest

    def _regressed(self, x: Rows) -> tuple[Triangle, Flag]:
        distances, usable = self._triangle(x)
        if not self._ranks_first:
            return distances, usable
        # Ranks would turn the rounding among equal distances into an order.
        return jnp.where(varies(distances), self._ranks(distances) + 0.5, 0), usable

    @property
    def _ranks_first(self) -> bool:
        return self.correlation == "partial_spearman"

    @property
    def inputs_kind(self) -> Hashable:
        return DRSA, self.distance, self._ranks_first


def rsa(
    x: Data,
    y: Data,
    *,
    distance: Distance = "sqeuclidean",
    correlation: Correlation = "spearman",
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
            `"precomputed"`: all arrays are n×n, and their strict upper triangles are used.
        correlation: `"spearman"`, where ties get their average rank, `"pearson"`, or `"rho_a"`,
            which is Spearman's mean over all ways to break ties. Only Pearson has gradients.
        ranking: On a CPU, `"auto"` sorts in NumPy through a callback, which is many times faster
            but cannot be exported for that CPU. `"device"` stays in XLA.
        max_bytes: Refuse work whose n×n arrays would need more than this.

    >>> print(f"{rsa([0, 1, 3], [0, 2, 3]):.2f}")
    0.50
    """
    measure = RSA(distance=distance, correlation=correlation, ranking=ranking, max_bytes=max_bytes)
    return measure(x, y)


def drsa(
    x: Data,
    y: Data,
    inputs: Data,
    inputs_y: Data = None,
    *,
    distance: Distance = "sqeuclidean",
    correlation: Correlation = "spearman",
    intercept: bool = False,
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
        intercept: Also fit a constant. The paper does not, so both residuals keep a share of
            -D⁰, and **independent data scores far above 0**. Pass True unless you need the
            paper's number.
        correlation: As for `rsa`, or `"partial_spearman"`: rank all distances, regress with an
            intercept, and take Pearson's correlation. Use it where many distances are tied.
        distance, ranking, max_bytes: As for `rsa`.

    >>> x, y, inputs = jax.random.normal(jax.random.key(0), (3, 300, 32))
    >>> print(f"{drsa(x, y, inputs):.1f} {abs(drsa(x, y, inputs, intercept=True)):.1f}")
    0.4 0.0
    """
    measure = DRSA(
        distance=distance,
        correlation=correlation,
        intercept=intercept,
        ranking=ranking,
        max_bytes=max_bytes,
    )
    return measure(x, y, inputs, inputs_y)
