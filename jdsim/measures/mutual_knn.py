"""Whether two representations give each example the same nearest neighbours."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jdsim.core.arguments import check_count
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.distances import BLURRED
from jdsim.linalg.guards import divide_or_zero, eps, redo_if, refuse_gradient
from jdsim.linalg.normalize import Flag, Mask, count_rows, keep_rows, rescale
from jdsim.linalg.products import matmul

Neighbours = Int[Array, "n k"]

# Rows meet all others in blocks of about this many pairs.
_BLOCK_PAIRS = 2**22
_TIE_ROUNDINGS = 8
# A share of rows whose neighbours may be blurred without a slower second search.
_FEW_BLURRED = 1e-3
_NO_GRADIENT = "MutualKNN has no gradient, because neighbours are piecewise constant."


class _NeighbourLists(FiniteEmbeddings):
    """Each row's neighbours, or -1 for a row that does not count."""

    def is_defined(self, value: Neighbours) -> Flag:
        return (value >= 0).any()

    def reordering(self, value: Neighbours, n: int) -> Reorder:
        positions = jnp.arange(n, dtype=value.dtype)
        return lambda order: jnp.zeros_like(positions).at[order].set(positions)[value[order]]


@dataclass(frozen=True, kw_only=True, repr=False)
class MutualKNN(Measure):
    """The mean share of an example's `k` nearest neighbours in common (Huh et al. 2024).

    Neighbours are by the cosine of the rows as given, leaving out the example itself, and ties go
    to the earlier row. Independent layers score k / (n - 1). The score is NaN if a row is zero, or
    if most rows have no clear neighbours because their k-th is as near as their (2k + 1)-th, as in
    a constant layer or one-hot labels. A layer costs O(n²p) time and needs no n×n array. It takes a
    mask, and has no gradient.

    >>> x = jax.random.normal(jax.random.key(0), (100, 4))
    >>> print(f"{MutualKNN(k=5)(x, 3 * x[:, ::-1]):.2f}")
    1.00
    """

    k: int = 10

    symmetric = True
    score_range = 0.0, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("k", self.k)

    @property
    def min_rows(self) -> int:
        # With one row fewer, all others are neighbours.
        return self.k + 2

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> Neighbours:
        counted = jnp.ones(len(x), bool) if mask is None else mask
        rows = rescale(refuse_gradient(x, _NO_GRADIENT), axis=1)
        lengths = jnp.sqrt(jnp.sum(rows**2, axis=1, keepdims=True))
        unit, count = divide_or_zero(rows, lengths), count_rows(x, mask)
        neighbours, is_clear = self._nearest(unit, mask)
        defined = ((lengths[:, 0] > 0) | ~counted).all() & (2 * (is_clear & counted).sum() > count)
        return jnp.where(defined & counted[:, None], neighbours, -1)

    def _nearest(
        self, unit: Float[Array, "n p"], mask: Mask
    ) -> tuple[Neighbours, Bool[Array, " n"]]:
        """Each row's neighbours, and whether they stand out from the rows that come next."""
        # Distances between unit rows order as cosines do, and keep more digits once centred.
        n, points = (
            len(unit),
            keep_rows(unit - unit.sum(0) / jnp.maximum(count_rows(unit, mask), 1), mask),
        )
        half_norms = jnp.sum(points**2, axis=1) / 2
        hidden = 0 if mask is None else jnp.where(mask, 0, jnp.inf).astype(unit.dtype)
        looked_at = min(2 * self.k + 1, n - 1)
        last = looked_at - 1 if mask is None else jnp.minimum(looked_at, mask.sum() - 1) - 1

        def nearest(rows: Int[Array, " block"], nearness: Float[Array, "block n"]) -> tuple:
            nearness = jnp.where(rows[:, None] == jnp.arange(n), -jnp.inf, nearness - hidden)
            # Without the barrier XLA merges the slices below into a full sort.
            values, indices = jax.lax.optimization_barrier(jax.lax.top_k(nearness, looked_at))
            return indices[:, : self.k], values[:, self.k - 1], values[:, last]

        def of_block(rows: Int[Array, " block"]) -> tuple[Array, Array]:
            def by_subtracting(_: tuple) -> tuple[Array, Array]:
                squared = jax.lax.map(lambda row: jnp.sum((unit - row) ** 2, axis=1), unit[rows])
                indices, kth, further = nearest(rows, -squared)
                rounding = _TIE_ROUNDINGS * eps(unit)
                return indices, kth - further > rounding * (rounding - kth)

            indices, kth, further = nearest(rows, matmul(points[rows], points.T) - half_norms)
            is_clear = kth - further > _TIE_ROUNDINGS * eps(unit) * (half_norms[rows] + eps(unit))
            # A product blurs neighbours that are far nearer to each other than to the middle.
            is_blurred = half_norms[rows] - kth < BLURRED * half_norms[rows]
            return redo_if(is_blurred.mean() > _FEW_BLURRED, by_subtracting, (indices, is_clear))

        blocks = -(-n * n // _BLOCK_PAIRS)
        # The last block is filled up with repeats of the last row.
        padded = jnp.minimum(jnp.arange(blocks * -(-n // blocks)), n - 1).reshape(blocks, -1)
        neighbours, is_clear = jax.lax.map(of_block, padded)
        return neighbours.reshape(-1, self.k)[:n], is_clear.ravel()[:n]

    def score(self, a: Neighbours, b: Neighbours) -> Float[Array, ""]:
        shared = (a[:, :, None] == b[:, None, :]).any(2) & (a >= 0)
        return shared.sum() / jnp.maximum((a >= 0).sum(), 1)

    def own_traits(self) -> Traits:
        return Traits(makes=_NeighbourLists(), takes_mask=True)
