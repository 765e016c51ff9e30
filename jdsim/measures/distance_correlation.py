"""Székely's distance correlation."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim import equations
from jdsim.core.arguments import check_flags
from jdsim.core.costs import Cost
from jdsim.core.data_kinds import EuclideanFeatures
from jdsim.core.embeddings import Matrices
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.distances import squared_distances
from jdsim.linalg.forms import Dense, Normed, squared_norm
from jdsim.linalg.guards import above_noise, sqrt_or_zero
from jdsim.linalg.normalize import Mask, keep_pairs


@dataclass(frozen=True, kw_only=True, repr=False)
class DistanceCorrelation(Measure):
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

    symmetric = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(debiased=self.debiased)

    def embed(self, x: Rows, mask: Mask = None) -> Normed:
        squared = x.matrix if isinstance(x, ColumnSum) else squared_distances(x, mask)[0]
        raw = Dense(keep_pairs(sqrt_or_zero(squared), mask))
        centered = equations.centered(raw, mask, debiased=self.debiased)
        size = squared_norm(centered)
        return equations.normed(centered, size, above_noise(size, squared_norm(raw)))

    def score(self, a: Normed, b: Normed) -> Float[Array, ""]:
        return self._from_cosine(equations.alignment(a, b))

    def _from_cosine(self, cosine: Float[Array, "*cells"]) -> Float[Array, "*cells"]:
        return jnp.clip(cosine, -1, 1) if self.debiased else sqrt_or_zero(jnp.minimum(cosine, 1))

    def own_traits(self) -> Traits:
        return Traits(
            reads=EuclideanFeatures(),
            makes=Matrices(),
            takes_mask=True,
            cost=lambda n, p, p0: Cost(4 * n * n),
            from_cosine=self._from_cosine,
        )

    @property
    def min_rows(self) -> int:
        return 4 if self.debiased else 3

    @property
    def score_range(self) -> tuple[float, float]:
        return -1.0 if self.debiased else 0.0, 1.0
