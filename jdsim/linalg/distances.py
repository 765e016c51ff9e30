"""Distances between rows, from one Gram matrix, with true ties kept tied."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.guards import divide_or_zero, eps, sqrt_or_zero, with_gradient_of
from jdsim.linalg.normalize import (
    Mask,
    count_rows,
    keep_pairs,
    keep_rows,
    rescale,
    shift_to_middle,
    unit_scale,
)
from jdsim.linalg.products import outer

# Rows this narrow can lie very close together, and subtracting them costs no more than a Gram.
_MAX_SUBTRACTED_WIDTH = 16
# A Gram gives the distance between equal rows as up to this many roundings of their norms.
_EQUAL_ROWS_ROUNDINGS = 4
# A squared distance under this share of its rows' squared norms has lost three digits in a Gram.
BLURRED = 2.0**-10
# Blurred pairs matter if they are this share of all, or this far out against a typical row.
_MANY_PAIRS = 0.02
_FAR_OUT = 100
_COLUMNS_AT_ONCE = 8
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
    points = jax.lax.stop_gradient(keep_rows(x / 2, mask))
    if x.shape[1] <= _MAX_SUBTRACTED_WIDTH:
        exact = _subtracted(points, scale)
    else:
        rounded = jnp.where(by_gram > _EQUAL_ROWS_ROUNDINGS * eps(x) * norms, by_gram, 0)
        rounded, own_norms = jax.lax.stop_gradient((rounded, jnp.diagonal(gram)))
        exact = _subtracted_if(_has_lost_digits(rounded, own_norms, mask), points, scale, rounded)
    return with_gradient_of(exact, by_gram), scale / 2


def _subtracted(points: Float[Array, "n k"], scale: Float[Array, "1 1"]) -> Float[Array, "n n"]:
    first, *others = (((column[:, None] - column) * scale) ** 2 for column in points.T)
    return sum(others, start=first)


def _has_lost_digits(
    by_gram: Float[Array, "n n"], norms: Float[Array, " n"], mask: Mask
) -> Bool[Array, ""]:
    """Whether rows lie in clusters so far from the middle that a Gram blurs the pairs inside them.

    A few blurred pairs among ordinary rows, such as duplicates, move no score.
    """
    is_blurred = by_gram < BLURRED * (norms[:, None] + norms)
    # Each row is that near to itself.
    counts = keep_pairs(is_blurred, mask).sum(1) - (norms > 0)
    logs = jnp.log(jnp.where(norms > 0, norms, 1))
    typical = jnp.exp(logs.sum() / jnp.maximum((norms > 0).sum(), 1))
    is_common = counts.astype(norms.dtype).sum() > _MANY_PAIRS * count_rows(by_gram, mask) ** 2
    return is_common | ((counts > 0) & (norms > _FAR_OUT * typical)).any()


def _subtracted_if(
    needed: Bool[Array, ""],
    points: Float[Array, "n p"],
    scale: Float[Array, "1 1"],
    otherwise: Float[Array, "n n"],
) -> Float[Array, "n n"]:
    """Exact, but some thirty times slower than a Gram. A loop of no trips costs nothing."""
    p = points.shape[1]

    def add_columns(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, total = state
        columns = start + jnp.arange(_COLUMNS_AT_ONCE)
        block = jnp.where(columns < p, points[:, jnp.minimum(columns, p - 1)], 0)
        return start + _COLUMNS_AT_ONCE, jnp.where(start > 0, total, 0) + _subtracted(block, scale)

    start = jnp.zeros_like(needed, jnp.int32)
    return jax.lax.while_loop(lambda s: needed & (s[0] < p), add_columns, (start, otherwise))[1]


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
