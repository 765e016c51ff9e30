"""Tie-averaged ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import Buffer, buffer_callback
from jaxtyping import Array, Float, Int

from jdsim.linalg.guards import refuse_gradient

_NO_GRADIENT = (
    "Spearman correlation has no gradient, because ranks are piecewise constant. "
    "Use correlation='pearson', or dcka_loss."
)
# Fewer values than this are sorted sooner than a thread starts.
_MIN_SHARED_SORT = 2**17


def ranks(values: Float[Array, "i j"], *, use_host: bool) -> Float[Array, "i j"]:
    """The rank of each finite value among all of them, from 0. Ties get their average.

    XLA sorts slowly on a CPU, so there `use_host` hands the work to NumPy.
    """
    flat = refuse_gradient(values, _NO_GRADIENT).ravel()
    if use_host:
        ranked = jax.lax.platform_dependent(flat, cpu=_ranks_by_callback, default=_ranks_on_device)
    else:
        ranked = _ranks_on_device(flat)
    return ranked.reshape(values.shape)


def _ranks_on_device(values: Float[Array, " m"]) -> Float[Array, " m"]:
    positions = jnp.arange(len(values), dtype=jnp.int32)
    ordered, order = jax.lax.sort_key_val(values, positions, is_stable=False)
    steps = ordered[1:] != ordered[:-1]
    first = jax.lax.cummax(jnp.where(jnp.pad(steps, (1, 0)), positions, 0))
    last = jax.lax.cummin(jnp.where(jnp.pad(steps, (0, 1)), positions, positions[-1]), reverse=True)
    average = (first.astype(values.dtype) + last.astype(values.dtype)) / 2
    return jnp.zeros_like(values).at[order].set(average, unique_indices=True)


def _ranks_by_callback(values: Float[Array, " m"]) -> Float[Array, " m"]:
    # `pure_callback` would first copy the values on one of XLA's threads, and wait for ever if
    # none is free, as on a single core.
    def write_ranks(context: object, out: Buffer, given: Buffer) -> None:
        np.asarray(out)[...] = _ranks_on_host(np.asarray(given))

    result = jax.ShapeDtypeStruct(values.shape, values.dtype)
    ranked = buffer_callback(write_ranks, result, vmap_method="sequential")(values)
    # Under `shard_map`, the zeros tell JAX that the ranks differ between devices.
    return ranked + jnp.zeros_like(values)


def _ranks_on_host(values: Float[np.ndarray, " m"]) -> Float[np.ndarray, " m"]:
    ordered, order = _sort_on_host(values)
    bounds = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    average = (bounds[:-1] + bounds[1:] - 1).astype(values.dtype) / 2
    ranked = np.empty(len(order), values.dtype)
    ranked[order] = np.repeat(average, np.diff(bounds))
    return ranked


def _sort_on_host(values: Float[np.ndarray, " m"]) -> tuple[np.ndarray, np.ndarray]:
    """Keys in ascending order, equal where the values are, and the position each came from."""
    if values.dtype != np.float32:
        order = np.argsort(values)
        return values[order], order
    # Sorting (key, position) as one 64-bit word is several times faster than an argsort.
    bits = (values + np.float32(0)).view(np.int32)  # adding 0 turns -0.0 into 0.0
    words = np.empty((len(values), 2), "<i4")
    words[:, 0] = np.arange(len(values), dtype=np.int32)
    words[:, 1] = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    _sort_in_place(words.view("<i8").ravel(), threads=os.cpu_count() or 1)
    return words[:, 1], words[:, 0]


def _sort_in_place(words: Int[np.ndarray, " m"], threads: int) -> None:
    """NumPy sorts on one core, so the lower and the upper half each get their own."""
    if threads < 2 or len(words) < _MIN_SHARED_SORT:
        words.sort()
        return
    words.partition(middle := len(words) // 2)
    with ThreadPoolExecutor(1) as pool:
        lower = pool.submit(_sort_in_place, words[:middle], threads // 2)
        _sort_in_place(words[middle:], threads // 2)
        lower.result()
