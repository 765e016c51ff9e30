"""Representational similarity analysis, plain and deconfounded."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.column_sums import ColumnSum, Rows, sum_squared_distances
from jdsim.linalg.distances import angular_distances, fold_triangle, squared_distances
from jdsim.linalg.forms import Dense, Form, densify
from jdsim.linalg.guards import above_noise, sqrt_or_zero
from jdsim.linalg.normalize import Mask, rescale
from jdsim.linalg.products import dot
from jdsim.linalg.ranks import ranks
from jdsim.linalg.regression import residual, subtract_mean, varies
from jdsim.measures.arguments import (
    DEFAULT_MAX_BYTES,
    Data,
    check_choice,
    check_flags,
)
from jdsim.measures.base import Embedding, Indices, Measure, Permuter

Distance = Literal["sqeuclidean", "euclidean", "cosine", "correlation", "precomputed"]
Correlation = Literal["spearman", "pearson"]
Ranking = Literal["auto", "device"]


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


def unfold_triangle(folded: Float[Array, "i j"], n: int) -> Float[Array, "n n"]:
    """The strict upper triangle that `fold_triangle` took, with zeros elsewhere."""
    square = jax.ShapeDtypeStruct((n, n), folded.dtype)
    return jax.linear_transpose(fold_triangle, square)(folded)[0]


@dataclass(frozen=True, kw_only=True, repr=False)
class _DistanceMeasure(Measure):
    distance: Distance = "sqeuclidean"
    correlation: Correlation = "spearman"
    ranking: Ranking = "auto"

    _cost_options: ClassVar[tuple[str, ...]] = ("max_bytes", "ranking")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("distance", self.distance, get_args(Distance))
        check_choice("correlation", self.correlation, get_args(Correlation))
        check_choice("ranking", self.ranking, get_args(Ranking))

    def _triangle(self, x: Rows) -> tuple[Float[Array, "i j"], Bool[Array, ""]]:
        """The distances above the diagonal at a scale near 1, and whether all of them exist."""
        if self.distance == "precomputed" and not isinstance(x, ColumnSum):
            return rescale(fold_triangle(x)), jnp.array(True)
        matrix, _, has_distances = scaled_distances(x, self.distance)
        return fold_triangle(matrix), has_distances.all()

    def _standardize(
        self, values: Float[Array, "i j"], source: Float[Array, "i j"], usable: Bool[Array, ""]
    ) -> Embedding:
        """Rank and centre `values`, which are what is left of the distances `source`."""
        centered = subtract_mean(values)
        defined = usable & above_noise(dot(centered, centered), dot(source, source))
        if self.correlation == "spearman":
            ranked = ranks(values, use_host=self.ranking == "auto")
            centered = ranked / float(values.size - 1) - 0.5
        return Embedding(Dense(centered), dot(centered, centered), defined)

    def _sum_columns(self, block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
        return sum_squared_distances(block, mask)

    def _take_rows(self, x: Any, rows: Indices) -> Any:
        if not self._precomputed:
            return super()._take_rows(x, rows)
        # Only the upper triangle need hold distances.
        return x[rows[:, None].clip(max=rows), rows[:, None].clip(min=rows)]

    @property
    def _sums_over_columns(self) -> bool:
        return self.distance in ("sqeuclidean", "euclidean")

    @property
    def _counts_pairs(self) -> bool:
        return self.correlation == "spearman"

    @property
    def _precomputed(self) -> bool:
        return self.distance == "precomputed"


@dataclass(frozen=True, kw_only=True, repr=False)
class RSA(_DistanceMeasure):
    """The options of `rsa` as an object, to prepare once and compare many times.

    >>> measure = RSA(distance="euclidean", correlation="pearson")
    >>> a, b = measure.prepare([0, 1, 3]), measure.prepare([0, 2, 3])
    >>> print(f"{measure.compare(a, b):.2f}")
    0.50
    """

    def _embed(self, x: Rows, confounder: None, mask: Mask) -> Embedding:
        distances, usable = self._triangle(x)
        return self._standardize(distances, distances, usable)

    def _permuter(self, form: Form, n: int) -> Permuter:
        upper = unfold_triangle(densify(form), n)
        matrix = upper + upper.T
        return lambda order: Dense(fold_triangle(matrix[order][:, order]))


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

    deconfounded: ClassVar[bool] = True
    _input_options: ClassVar[tuple[str, ...]] = ("distance",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(intercept=self.intercept)

    def _embed_inputs(self, z: Rows, mask: Mask) -> tuple[Float[Array, "i j"], Bool[Array, ""]]:
        return self._triangle(z)

    def _embed(self, x: Rows, confounder: Float[Array, "i j"], mask: Mask) -> Embedding:
        distances, usable = self._triangle(x)
        rest = residual(distances, confounder, intercept=self.intercept)
        # Equal distances leave a residual, but it is all the confounder's.
        return self._standardize(rest, distances, usable & varies(distances))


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
        correlation: `"spearman"`, where ties get their average rank, or `"pearson"`. Only
            Pearson has gradients.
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
        inputs: The confounder, usually what the networks were fed. Raw or prepared.
        inputs_y: A confounder of its own for `y`, such as its previous layer.
        intercept: Also fit a constant. The paper does not, so both residuals keep a share of
            -D⁰, and **independent data scores far above 0**. Pass True unless you need the
            paper's number.
        distance, correlation, ranking, max_bytes: As for `rsa`.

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
