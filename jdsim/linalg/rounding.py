"""Keep a normed matrix in bfloat16, where that moves none of its cosines by 1e-3.

The numbers are held as their 16 bits, since JAX 0.10 on a CPU widens a whole bfloat16 array before
it cuts out a part.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt

from jdsim.linalg.forms import Dense, Normed
from jdsim.linalg.products import dot

# Rounding moves a number by up to 2⁻⁷ of itself, and so a cosine by that times the number's share
# of the matrix. One row's share may be this large, and its error then stays under 1e-3.
_MAX_SHARE = 0.1
# The errors of many rows add up as random ones do. At this typical share 1e-3 is some five times
# their standard deviation.
_MAX_TYPICAL_SHARE = 0.035


def can_round(value: Normed) -> bool:
    """Indefinite and U-centred factors stand for differences, in which rounding would grow."""
    form = value.form
    return isinstance(form, Dense) or (form.right is None and form.removed is None)


def rounded(value: Normed) -> tuple[Normed, Bool[Array, ""]]:
    """The value in bfloat16, and whether its cosines then keep the bound."""
    form, unit = value.form, value.weight**2
    entries = form.matrix if isinstance(form, Dense) else form.left
    short = _to_bfloat16(entries)
    squares, new_squares = entries**2, numbers(short).astype(entries.dtype) ** 2
    if isinstance(form, Dense):
        squared_shares, growth = squares * unit, (new_squares - squares).sum(1).sum()
    else:
        # An entry counts by its own size times that of its column.
        columns = squares.sum(0)
        squared_shares = jnp.sum(squares * columns, axis=1, keepdims=True) * unit
        # Only the diagonal of BᵀB is corrected, as the errors of its other entries cancel better.
        growth = jnp.sum(2 * columns * (new_squares - squares).sum(0))
    is_spread = dot(squared_shares, squared_shares) <= _MAX_TYPICAL_SHARE**2 * squared_shares.sum()
    result = value._replace(form=type(form)(short), weight=value.weight * (1 - growth * unit / 2))
    return result, is_spread & (squared_shares.max() <= _MAX_SHARE**2)


def is_rounded(entries: Array) -> bool:
    return entries.dtype == jnp.uint16


def numbers(entries: Array) -> Float[Array, "..."]:
    """The entries of a form, whether or not it was rounded."""
    return jax.lax.bitcast_convert_type(entries, jnp.bfloat16) if is_rounded(entries) else entries


def scrambled(shape: tuple[int, ...]) -> UInt[Array, "..."]:
    """32 bits for each position, which look random and are the same in every call."""
    mixed = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
    return mixed ^ (mixed >> 16)


def _to_bfloat16(x: Float[Array, "i j"]) -> UInt[Array, "i j"]:
    """Round up or down at random, and right on average, so that the errors cancel in a sum.

    Rounding to the nearest would move all equal entries alike, as those of one-hot labels are.
    """
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    return ((bits + (scrambled(x.shape) >> 16)) >> 16).astype(jnp.uint16)
