"""The two centrings of a Gram matrix: HSIC's, and the debiased estimator's."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jdsim.linalg.forms import Dense, Factor, Form, diagonal, squared_norm
from jdsim.linalg.normalize import Mask, count_rows, keep_pairs, keep_rows
from jdsim.linalg.products import matmul

# A row is an outlier if its squared norm is this many times the mean.
_OUTLIER = 4
# The diagonal's share of a squared norm above which it cannot be subtracted.
_SPIKY = 0.8


def double_center(k: Float[Array, "n n"], mask: Mask = None) -> Float[Array, "n n"]:
    """HKH, for a matrix that is zero outside the mask."""
    n = jnp.maximum(count_rows(k, mask), 1)
    k = keep_pairs(k - k.sum(0) / n, mask)
    return keep_pairs(k - k.sum(1, keepdims=True) / n, mask)


def u_center(form: Form, mask: Mask = None) -> Form:
    """Project onto the matrices whose diagonal and row sums are zero (Székely and Rizzo, 2014).

    A dense form must be symmetric, and a factor's columns centred.
    """
    if isinstance(form, Factor):
        return _u_centered_factor(form.left, mask)
    n = jnp.maximum(count_rows(form.matrix, mask), 3)
    off_diagonal = ~jnp.eye(len(form.matrix), dtype=bool)
    k = jnp.where(off_diagonal, form.matrix, 0)
    effect = row_effects(k.sum(1), n)
    return Dense(keep_pairs(jnp.where(off_diagonal, k - (effect[:, None] + effect), 0), mask))


def _u_centered_factor(centered: Float[Array, "n p"], mask: Mask) -> Factor:
    # U-centring removes any shift of the rows. One outlier drags the mean far from all others, and
    # that shift would have to cancel. So start from the mean of the ordinary rows.
    n = jnp.maximum(count_rows(centered, mask), 3)

    def without_outliers(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, ordinary = state
        norms = jnp.where(ordinary, jnp.sum(x**2, axis=1), 0)
        ordinary &= norms * ordinary.sum() <= _OUTLIER * norms.sum()
        weights = ordinary.astype(x.dtype)
        return keep_rows(x - matmul(weights, x) / jnp.maximum(weights.sum(), 1), mask), ordinary

    counted = jnp.ones_like(centered[:, 0], bool) & (mask is None or mask)
    x, _ = jax.lax.fori_loop(0, 2, without_outliers, (centered, counted))

    # For each entry, the sum of the rest of its column. Taking a huge entry off the column's sum
    # would leave only rounding, so there the others are summed without it.
    is_huge = jnp.abs(x) > 0.75 * jnp.abs(x).sum(0)
    others = jnp.where(is_huge, jnp.where(is_huge, 0, x).sum(0), x.sum(0) - x)
    sums = jnp.sum(x * others, axis=1, keepdims=True)
    mean = sums.sum() / n
    removed = jnp.sqrt(2 / (n - 2)) * (sums - mean) + mean / jnp.sqrt(n - 1)
    on_diagonal = jnp.sum(diagonal(Factor(x)) ** 2)
    spiky = on_diagonal > _SPIKY * squared_norm(Factor(x))
    return Factor(x, removed=keep_rows(removed, mask)[:, 0], spiky=spiky)


def u_centered_rows(form: Factor, rows: Int[np.ndarray, " m"]) -> Float[Array, "m n"]:
    """Some rows of the U-centred matrix of a factor whose columns are centred."""
    n = len(form.left)
    effect = row_effects(-jnp.sum(form.left**2, axis=1), n)
    entries = matmul(form.left[rows], form.left.T) - (effect[rows, None] + effect)
    return jnp.where(rows[:, None] == jnp.arange(n), 0, entries)


def row_effects(sums: Float[Array, " n"], n: Float[Array, ""] | int) -> Float[Array, " n"]:
    """What U-centring takes from each row, given the row sums without the diagonal."""
    return (sums - sums.sum() / (2 * (n - 1))) / (n - 2)
