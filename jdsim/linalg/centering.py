"""The two centrings of a Gram matrix: HSIC's, and the debiased estimator's."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jdsim.linalg.forms import Dense, Factor, Form
from jdsim.linalg.normalize import Mask, count_rows, keep_pairs, keep_rows
from jdsim.linalg.products import matmul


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
        n = jnp.maximum(count_rows(form.left, mask), 3)
        diagonal = jnp.sum(form.left**2, axis=1, keepdims=True)
        mean = diagonal.sum() / n
        removed = jnp.sqrt(n / (n - 2)) * (diagonal - mean) + jnp.sqrt(n / (n - 1)) * mean
        return Factor(form.left, removed=keep_rows(removed, mask)[:, 0])
    n = jnp.maximum(count_rows(form.matrix, mask), 3)
    off_diagonal = ~jnp.eye(len(form.matrix), dtype=bool)
    k = jnp.where(off_diagonal, form.matrix, 0)
    effect = _row_effects(k.sum(1), n)
    return Dense(keep_pairs(jnp.where(off_diagonal, k - (effect[:, None] + effect), 0), mask))


def u_centered_rows(form: Factor, rows: Int[np.ndarray, " m"]) -> Float[Array, "m n"]:
    """Some rows of the U-centred matrix of a factor whose columns are centred."""
    n = len(form.left)
    effect = _row_effects(-jnp.sum(form.left**2, axis=1), n)
    entries = matmul(form.left[rows], form.left.T) - (effect[rows, None] + effect)
    return jnp.where(rows[:, None] == jnp.arange(n), 0, entries)


def _row_effects(sums: Float[Array, " n"], n: Float[Array, ""] | int) -> Float[Array, " n"]:
    """What U-centring takes from each row, given the row sums without the diagonal."""
    return (sums - sums.sum() / (2 * (n - 1))) / (n - 2)
