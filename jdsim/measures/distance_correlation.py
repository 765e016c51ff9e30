"""Székely's distance correlation."""

from dataclasses import dataclass

from jaxtyping import Array, Float

from jdsim.core.arguments import check_flags
from jdsim.core.costs import Cost
from jdsim.core.data_kinds import EuclideanFeatures
from jdsim.core.protocol import Embedded, Permuter
from jdsim.linalg.centering import double_center, u_center
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.distances import squared_distances
from jdsim.linalg.forms import Dense, Normed, squared_norm
from jdsim.linalg.guards import above_noise, sqrt_or_zero
from jdsim.linalg.normalize import Mask, keep_pairs
from jdsim.measures.cosine import CosineMeasure, normed, reordering


@dataclass(frozen=True, kw_only=True, repr=False)
class DistanceCorrelation(CosineMeasure):
    """The root of the cosine of the doubly centred Euclidean distances (Székely et al. 2007).

    It lies in [0, 1], and is NaN for a constant layer. A layer costs O(n²p) time and O(n²) memory.
    It has gradients, and takes a mask.

    Args:
        debiased: Use U-centred distances (Székely and Rizzo 2014). The score then estimates the
            *square*, is near 0 for independent data of any width, and may be negative.

    >>> print(f"{DistanceCorrelation()([1, 2, 3, 4], [1, 3, 2, 4]):.2f}")
    0.83
    """

    debiased: bool = False

    data_kind = EuclideanFeatures()
    mask_obstacle = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(debiased=self.debiased)

    def embed_rows(self, x: Rows, confounder: None, mask: Mask) -> Embedded:
        squared = x.matrix if isinstance(x, ColumnSum) else squared_distances(x, mask)[0]
        raw = Dense(keep_pairs(sqrt_or_zero(squared), mask))
        centered = u_center(raw, mask) if self.debiased else Dense(double_center(raw.matrix, mask))
        size = squared_norm(centered)
        return normed(centered, size, above_noise(size, squared_norm(raw)))

    def _from_cosine(self, cosine: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        clipped = super()._from_cosine(cosine)
        return clipped if self.debiased else sqrt_or_zero(clipped)

    def permuter(self, value: Normed, n: int) -> Permuter:
        return reordering(value)

    def estimate_cost(self, n: int, p: int, p0: int) -> Cost:
        return Cost(4 * n * n)

    @property
    def min_rows(self) -> int:
        return 4 if self.debiased else 3

    @property
    def _lowest_cosine(self) -> float:
        return -1.0 if self.debiased else 0.0
