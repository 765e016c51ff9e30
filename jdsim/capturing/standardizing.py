"""Give every feature of a layer mean 0 and variance 1 over the rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jdsim.core.arguments import working_dtype
from jdsim.linalg.sharding import on_automatic_axes

# A constant feature can differ by this many roundings between batches of different sizes.
_CONSTANT_ROUNDINGS = 16
_BLOCK_ENTRIES = 2**22


def standardized(layer: Shaped[Array | np.ndarray, "n ..."]) -> Float[Array | np.ndarray, "n ..."]:
    if isinstance(layer, jax.Array):
        return on_automatic_axes(_compiled, layer, spec=jax.typeof(layer).sharding.spec)
    copy = np.array(as_floats(layer), order="C")
    standardize_in_place(copy)
    return copy


def as_floats(layer: Shaped[Array | np.ndarray, "n ..."]) -> Float[Array | np.ndarray, "n ..."]:
    return layer if layer.dtype == np.float64 else layer.astype(working_dtype(layer), copy=False)


def standardize_in_place(layer: Float[np.ndarray, "n ..."]) -> None:
    """A block of columns at a time, so that a memory map is never loaded whole."""
    flat, step = layer.reshape(len(layer), -1), max(1, _BLOCK_ENTRIES // len(layer))
    with np.errstate(invalid="ignore"):
        for start in range(0, flat.shape[1], step):
            block = flat[:, start : start + step]
            block[...] = _scores(np, block.astype(np.float64), np.finfo(layer.dtype).eps)


@jax.jit
def _compiled(layer: Shaped[Array, "n ..."]) -> Float[Array, "n ..."]:
    floats = as_floats(layer)
    return _scores(jnp, floats, jnp.finfo(floats.dtype).eps)


def _scores(xp: Any, x: Float[Any, "n ..."], eps: Any) -> Float[Any, "n ..."]:
    """`xp` is NumPy or `jax.numpy`. A feature that holds NaN or inf becomes NaN."""
    # Subtracting a row is exact under a large offset, and halves cannot overflow.
    shifted = x / 2 - x[0] / 2
    reach = xp.abs(shifted).max(0)
    is_constant = reach <= _CONSTANT_ROUNDINGS * eps * xp.abs(x[0] / 2)
    near_one = xp.where(is_constant, 0, shifted) / xp.where(is_constant, 1, reach)
    centered = near_one - near_one.mean(0)
    return centered / xp.sqrt(xp.where(is_constant, 1, (centered**2).mean(0)))
