"""Each row's nearest others by cosine, with ties that do not depend on rounding."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jdsim.linalg.decompose import unbatched_on_cpu
from jdsim.linalg.distances import BLURRED
from jdsim.linalg.guards import divide_or_zero, eps, redo_if, sqrt_or_zero
from jdsim.linalg.normalize import Mask, count_rows, keep_rows, rescale
from jdsim.linalg.products import matmul

Neighbours = Int[Array, "n k"]

# Rows meet all others in blocks of about this many pairs.
_BLOCK_PAIRS = 2**22
# Equal distances come out up to about 3 roundings apart, on binary rows and counts of any width.
_TIE_ROUNDINGS = 8
# A share of rows whose neighbours may be blurred without a slower second search.
_FEW_BLURRED = 1e-3


def unit_rows(x: Float[Array, "n p"]) -> Float[Array, "n p"]:
    """Rows of length 1, or 0 if they were."""
    rows = rescale(x, axis=1)
    return divide_or_zero(rows, sqrt_or_zero(jnp.sum(rows**2, axis=1, keepdims=True)))


def nearest_neighbours(unit: Float[Array, "n p"], k: int, mask: Mask) -> Neighbours:
    """The `k` nearest others of each unit row, or -1 for a masked one. Ties go to the earlier row.

    All are -1 if a row is zero, or if for most rows the k-th ties with the (2k + 1)-th.
    """
    counted = jnp.ones(len(unit), bool) if mask is None else mask
    # Under `vmap`, XLA would sort whole rows, and search all layers again if one needs that.
    neighbours, is_clear = unbatched_on_cpu(
        lambda unit, mask: _search(unit, k, mask), jax.lax.stop_gradient(unit), mask
    )
    defined = (unit.any(1) | ~counted).all() & (2 * (is_clear & counted).sum() > counted.sum())
    return jnp.where(defined & counted[:, None], neighbours, -1)


def _search(unit: Float[Array, "n p"], k: int, mask: Mask) -> tuple[Neighbours, Bool[Array, " n"]]:
    """Each row's neighbours, and whether they stand out from the rows that come next."""
    # Distances between unit rows order as cosines do, and keep more digits once centred.
    n, points = (
        len(unit),
        keep_rows(unit - unit.sum(0) / jnp.maximum(count_rows(unit, mask), 1), mask),
    )
    half_norms, rounding = jnp.sum(points**2, axis=1) / 2, _TIE_ROUNDINGS * eps(unit)
    hidden = 0 if mask is None else jnp.where(mask, 0, jnp.inf).astype(unit.dtype)
    looked_at = min(2 * k + 1, n - 1)
    last = looked_at - 1 if mask is None else jnp.minimum(looked_at, mask.sum() - 1) - 1

    def nearest(
        rows: Int[Array, " block"], nearness: Float[Array, "block n"], size: Array
    ) -> tuple:
        """An entry v of a row of `nearness` is rounded as a number of `size` - v would be."""
        nearness = jnp.where(rows[:, None] == jnp.arange(n), -jnp.inf, nearness - hidden)
        # Without the barrier XLA merges the slices below into a full sort.
        values = jax.lax.optimization_barrier(jax.lax.top_k(nearness, looked_at)[0])
        kth = values[:, k - 1]
        margin = rounding * (size - kth)
        # Once the ties with the k-th are exact, `top_k` takes the earliest of them.
        is_tied = jnp.abs(nearness - kth[:, None]) <= margin[:, None]
        indices = jax.lax.top_k(jnp.where(is_tied, kth[:, None], nearness), k)[1]
        return indices, kth - values[:, last] > margin, kth

    def of_block(rows: Int[Array, " block"]) -> tuple[Array, Array]:
        def by_subtracting(_: tuple) -> tuple[Array, Array]:
            squared = jax.lax.map(lambda row: jnp.sum((unit - row) ** 2, axis=1), unit[rows])
            return nearest(rows, -squared, jnp.full_like(own, rounding))[:2]

        own, nearness = half_norms[rows], matmul(points[rows], points.T) - half_norms
        indices, is_clear, kth = nearest(rows, nearness, 2 * own + eps(unit))
        # A product blurs neighbours that are far nearer to each other than to the middle.
        is_blurred = own - kth < BLURRED * own
        return redo_if(is_blurred.mean() > _FEW_BLURRED, by_subtracting, (indices, is_clear))

    blocks = -(-n * n // _BLOCK_PAIRS)
    # The last block is filled up with repeats of the last row.
    padded = jnp.minimum(jnp.arange(blocks * -(-n // blocks)), n - 1).reshape(blocks, -1)
    neighbours, is_clear = jax.lax.map(of_block, padded)
    return neighbours.reshape(-1, k)[:n], is_clear.ravel()[:n]
