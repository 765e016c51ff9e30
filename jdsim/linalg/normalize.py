"""Bring data of any offset and scale near 1 before anything is squared."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.products import dot

Mask = Bool[Array, " n"] | None
Flag = Bool[Array, ""] | bool


def keep_rows(x: Float[Array, "n p"], mask: Mask) -> Float[Array, "n p"]:
    return x if mask is None else jnp.where(mask[:, None], x, 0)


def keep_pairs(matrix: Float[Array, "n n"], mask: Mask) -> Float[Array, "n n"]:
    return matrix if mask is None else jnp.where(mask[:, None] & mask, matrix, matrix.dtype.type(0))


def count_rows(x: Float[Array, "n ..."], mask: Mask) -> Float[Array, ""]:
    return jnp.asarray(len(x) if mask is None else mask.sum(), x.dtype)


def zero_unless_finite(x: Float[Array, "n p"]) -> tuple[Float[Array, "n p"], Bool[Array, ""]]:
    """Carry NaN and inf as a flag, so that no solver or sort ever sees them."""
    finite = jnp.isfinite(x).all()
    return jnp.where(finite, x, 0), finite


def scale_for(largest: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The power of two that takes `largest` near 1. Scaling by it rounds nothing."""
    info = jnp.finfo(largest.dtype)
    if info.bits == 32:
        exponent = jnp.clip(-jnp.frexp(largest)[1], info.minexp, -info.minexp)
        bits = (exponent.astype(jnp.int32) + 1 - info.minexp) << info.nmant
        return jax.lax.bitcast_convert_type(bits, largest.dtype)
    # A TPU cannot take a float64 apart, so the power is multiplied up from the exponent's bits.
    usable = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 0.5)
    exponent = jnp.clip(-jnp.floor(jnp.log2(usable)) - 1, info.minexp, -info.minexp)
    places = np.arange((-info.minexp).bit_length())
    is_set = (jnp.abs(exponent).astype(jnp.int32)[..., None] >> places) % 2 == 1
    factors = jnp.where(exponent[..., None] > 0, 2.0 ** (2.0**places), 0.5 ** (2.0**places))
    return jnp.where(is_set, factors, 1).prod(-1)


def unit_scale(x: Float[Array, "n p"], axis: int | None = None) -> Float[Array, "#n #p"]:
    x = jax.lax.stop_gradient(x)
    return scale_for(jnp.maximum(x.max(axis, keepdims=True), -x.min(axis, keepdims=True)))


def rescale(x: Float[Array, "n p"], axis: int | None = None) -> Float[Array, "n p"]:
    return x * unit_scale(x, axis)


def spread(x: Float[Array, "n p"], mask: Mask = None) -> Float[Array, ""]:
    """Half the largest distance of an entry from its column's anchor. It is 0 for constant data."""
    x = _fill_masked(jax.lax.stop_gradient(x), mask)
    # Unlike the distances themselves, the columns' extremes need no copy of the data.
    return jnp.abs(jnp.stack([x.max(0), x.min(0)]) / 2 - anchor_row(x, mask) / 2).max()


def from_anchor(x: Float[Array, "n p"], mask: Mask) -> Float[Array, "n p"]:
    # Halves cannot overflow.
    return keep_rows(x / 2 - anchor_row(x, mask) / 2, mask)


def center(
    x: Float[Array, "n p"], scale: Float[Array, ""], mask: Mask = None
) -> tuple[Float[Array, "n p"], Bool[Array, ""]]:
    """Columns of mean zero, times `scale / 2`, and whether `x` was finite.

    Masked rows become zero, and all rows do if it was not.
    """
    shifted = from_anchor(x, mask) * scale
    mean = shifted.sum(0) / jnp.maximum(count_rows(x, mask), 1)
    finite = jnp.isfinite(mean).all()
    return keep_rows(jnp.where(finite, shifted - mean, 0), mask), finite


def centered_columns(
    x: Float[Array, "n p"], mask: Mask = None
) -> tuple[Float[Array, "n p"], Bool[Array, ""]]:
    """The factor of the centred Gram at a scale near 1, and whether `x` was finite."""
    return center(x, scale_for(spread(x, mask)), mask)


def unit_centered(
    x: Float[Array, "n p"], mask: Mask = None
) -> tuple[Float[Array, "n p"], Bool[Array, ""]]:
    """Centred columns with a Frobenius norm of 1, or zeros if constant, and if `x` was finite."""
    centered, finite = centered_columns(x, mask)
    return divide_or_zero(centered, sqrt_or_zero(dot(centered, centered))), finite


def anchor_row(x: Float[Array, "n p"], mask: Mask) -> Float[Array, " p"]:
    """A row to subtract before the exact mean is taken. It needs no pass, and has no gradient.

    Each column's median of three rows is an entry, so it takes off a large offset or a constant
    exactly. And it is never a lone outlier, which would round away the other rows.
    """
    if mask is None:
        a, b, c = x[0], x[len(x) // 2], x[-1]
    else:
        count = mask.cumsum()
        a, b, c = (x[jnp.argmax(count >= place)] for place in (1, count[-1] // 2 + 1, count[-1]))
    median = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
    return jax.lax.stop_gradient(median)


def _fill_masked(x: Float[Array, "n p"], mask: Mask) -> Float[Array, "n p"]:
    return x if mask is None else jnp.where(mask[:, None], x, x[mask.argmax()])


def shift_to_middle(x: Float[Array, "n p"], mask: Mask = None) -> Float[Array, "n p"]:
    """Subtract from each column its entry nearest the mean.

    Unlike the mean itself, that keeps counts and one-hot data exact, and so their ties.
    """
    values = _fill_masked(jax.lax.stop_gradient(x), mask)
    gap = jnp.abs(centered_columns(values)[0])
    middle = jnp.where(gap <= gap.min(0), values, -jnp.inf).max(0)
    return keep_rows(x - middle, mask)
