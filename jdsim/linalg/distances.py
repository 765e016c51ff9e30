"""Distances between rows, from one Gram matrix, with true ties kept tied."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.guards import divide_or_zero, eps, sqrt_or_zero, with_gradient_of
from jdsim.linalg.normalize import Mask, rescale, shift_to_middle, unit_scale
from jdsim.linalg.products import outer

# Rows this narrow can lie very close together, and subtracting them costs no more than a Gram.
_MAX_SUBTRACTED_WIDTH = 16
# A Gram gives the distance between equal rows as up to this many roundings of their norms.
_EQUAL_ROWS_ROUNDINGS = 4
# Below this, 1 - cos has lost too many digits.
_NEARLY_PARALLEL = 2.0**-6


def squared_distances(
    x: Float[Array, "n p"], mask: Mask = None
) -> tuple[Float[Array, "n n"], Float[Array, "1 1"]]:
    """Squared Euclidean distances between the rows of `x * scale`, and that power of two."""
    shifted = shift_to_middle(x / 2, mask)
    scale = unit_scale(shifted)
    gram = outer(shifted * scale)
    norms = jnp.diagonal(gram)[:, None] + jnp.diagonal(gram)
    by_gram = norms - 2 * gram
    if x.shape[1] <= _MAX_SUBTRACTED_WIDTH:
        terms = (((column[:, None] - column) * scale) ** 2 for column in x.T / 2)
        exact = sum(terms, start=jnp.zeros_like(gram))
    else:
        exact = jnp.where(by_gram > _EQUAL_ROWS_ROUNDINGS * eps(x) * norms, by_gram, 0)
    return with_gradient_of(exact, by_gram), scale / 2


def angular_distances(
    x: Float[Array, "n p"], *, center_rows: bool
) -> tuple[Float[Array, "n n"], Bool[Array, " n"]]:
    """Cosine or correlation distances, and which rows have a direction at all."""
    x = rescale(shift_to_middle(rescale(x, axis=1).T).T if center_rows else x, axis=1)
    gram = outer(jax.lax.stop_gradient(x))
    if center_rows:
        sums = x.sum(1)
        gram = x.shape[1] * gram - sums[:, None] * sums
        x = x - x.mean(1, keepdims=True)
    # On counts both sides of this ratio are exact, so equal angles round to the same float.
    squared_cosine = divide_or_zero(gram**2, jnp.diagonal(gram)[:, None] * jnp.diagonal(gram))
    by_cosine = 1 - jnp.sign(gram) * jnp.sqrt(squared_cosine)

    lengths = sqrt_or_zero(jnp.sum(x**2, axis=1, keepdims=True))
    chords, scale = squared_distances(divide_or_zero(x, lengths))
    by_chord = chords / scale / scale / 2
    # Parallel rows differ by rounding once they are normalised.
    small = jnp.where(by_chord > (_EQUAL_ROWS_ROUNDINGS * eps(x)) ** 2, by_chord, 0)
    exact = jnp.where(by_cosine < _NEARLY_PARALLEL, small, by_cosine)
    return with_gradient_of(exact, by_chord), lengths[:, 0] > 0


def fold_triangle(matrix: Float[Array, "n n"]) -> Float[Array, "rows columns"]:
    """The strict upper triangle as a rectangle: each long row, filled up with a short one.

    Slices do this with no array of indices, and leave rows to sum by.
    """
    n = len(matrix)
    rows, odd = divmod(n, 2)
    long = matrix[:rows, 1 - odd :]
    short = matrix[::-1, ::-1][odd : odd + rows, : n - 1 + odd]
    return jnp.where(jnp.tri(rows, n - 1 + odd, k=odd - 1, dtype=bool), short, long)


def unfold_triangle(folded: Float[Array, "i j"], n: int) -> Float[Array, "n n"]:
    """The strict upper triangle that `fold_triangle` took, with zeros elsewhere."""
    square = jax.ShapeDtypeStruct((n, n), folded.dtype)
    return jax.linear_transpose(fold_triangle, square)(folded)[0]
