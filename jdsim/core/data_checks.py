"""Refuse values that a measure would score, but wrongly. Traced values are taken as declared.

A check is a statistic of one array and a limit. Each statistic is written for NumPy and JAX alike,
so that it runs where the data is, and only one number leaves an accelerator.
"""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jdsim.core.row_labels import indexes, some
from jdsim.linalg.devices import to_numpy
from jdsim.linalg.routes import platform
from jdsim.linalg.sharding import on_automatic_axes

# From an array, in which a row with NaN does not count, and some options, to one number.
Statistic = Callable[..., Any]

_ROWS_FOR_MEDIAN = 15


def refuse_if(
    array: Any,
    statistic: Statistic,
    message: Callable[[float], str],
    *options: Hashable,
    above: float = 0,
    mask: Any = None,
) -> Any:
    """`array`, unless its statistic is above the limit. A traced array is not looked at."""
    with jax.ensure_compile_time_eval():
        mask = None if isinstance(mask, jax.core.Tracer) else mask
        found = evaluate(statistic, array, *options, mask=mask) if is_concrete(array) else 0
        if found > above:
            raise ValueError(message(float(found)))
    return array


def refuse_massive(
    array: Any, message: Callable[[float], str], *, in_span: bool, above: float, mask: Any
) -> Any:
    """The same for an `excess` that float32 cannot hold. A traced array is then made infinite."""
    if not isinstance(array, jax.core.Tracer):
        return refuse_if(array, excess, message, in_span, above=above, mask=mask)
    return jnp.where(evaluate(excess, array, in_span, mask=mask) > above, jnp.inf, array)


def evaluate(statistic: Statistic, array: Any, *options: Hashable, mask: Any = None) -> Any:
    """The statistic on the rows that `mask` keeps. It is 0 for an array that cannot be read."""
    if not isinstance(array, jax.core.Tracer):
        if not is_concrete(array):
            return 0
        if isinstance(array, np.ndarray) or _is_on_one_cpu(array):
            mask = None if mask is None else to_numpy(mask)
            with np.errstate(all="ignore"):
                return statistic(_masked(np.asarray(array), mask), *options)
    return _on_device(statistic, options, jax.lax.stop_gradient(array), mask)


def is_concrete(array: Any) -> bool:
    """Whether its values can be looked at: it is not traced, and no placeholder for a shape."""
    if isinstance(array, jax.Array):
        return not isinstance(array, jax.core.Tracer)
    return any(array.strides)


def _is_on_one_cpu(array: jax.Array) -> bool:
    """NumPy reads such an array in place, which saves compiling."""
    return [platform(device.platform).is_host for device in array.devices()] == [True]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_device(statistic: Statistic, options: tuple, array: jax.Array, mask: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return on_automatic_axes(lambda a, m: statistic(_masked(a, m), *options), array, mask)


def _masked(array: Any, mask: Any) -> Any:
    if mask is None:
        return array
    return library(array).where(mask.reshape(-1, *[1] * (array.ndim - 1)), floats(array), np.nan)


def library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def floats(array: Any) -> Any:
    """In float32, or in float64 where the dtype is that wide."""
    dtype = np.float64 if array.dtype.itemsize > 4 and library(array) is np else np.float32
    return array if array.dtype == np.float64 else array.astype(dtype, copy=False)


def spaced(length: int, most: int) -> slice:
    """At most that many places, evenly spread."""
    return slice(None, None, -(-length // most))


def some_rows(rows: Float[Any, "n p"], counts: Bool[Any, " n"], most: int) -> Int[Any, " some"]:
    """The places of rows that count, evenly spaced along one direction. Their order has no say."""
    xp, size = library(rows), min(most, len(rows))
    direction = np.random.RandomState(0).normal(size=rows.shape[1]).astype(rows.dtype)
    order = xp.argsort(xp.where(counts, xp.einsum("ij,j", rows, direction), np.nan))
    return order[((np.arange(size) + 0.5) / size * counts.sum()).astype(np.int32)]


def deviations(x: Any) -> tuple[Float[Any, "n p"], Bool[Any, " n"]]:
    """The rows less a typical one, and which rows count. Those that do not are zero."""
    xp, rows = library(x), floats(x).reshape(len(x), -1)
    # A row of zeros may be padding.
    counts = xp.isfinite(rows).all(1) & rows.any(1)
    sample = xp.sort(rows[some_rows(rows, counts, _ROWS_FOR_MEDIAN)], axis=0)
    return xp.where(counts[:, None], rows - sample[(len(sample) - 1) // 2], 0), counts


def quantile(values: Any, counts: Any, share: float = 0.5) -> Any:
    """Along the first axis, one of the entries that count. Infinite if none does."""
    xp = library(values)
    place = (share * xp.maximum(counts.sum() - 1, 0)).astype(np.int32)
    return xp.sort(xp.where(counts, values, np.inf), axis=0)[place]


def excess(x: Any, in_span: bool) -> Any:
    """How many times the typical one the largest row is.

    With `in_span`, only weak directions are at stake. A massive column then counts too, and rows
    do not if there are as many large ones as columns.
    """
    xp, sizes = library(x), abs(deviations(x)[0])
    rows, columns = sizes.max(1), sizes.max(0)
    typical = quantile(rows, rows > 0)
    if not in_span:
        return rows.max() / typical
    typical = xp.maximum(typical, xp.sort(rows)[-min(sizes.shape)])
    # Most of a network's units may be nearly dead, so a typical column is among the largest.
    return xp.maximum(rows.max() / typical, columns.max() / quantile(columns, columns > 0, 0.9))


def warn_of_nan_columns(array: Any, given: Any, name: str) -> None:
    """Name the columns that are NaN in every row. `given` may have labels for them."""
    if array.ndim < 2 or len(array) < 2 or array.dtype.kind in "biu" or not is_concrete(array):
        return
    # If the first row has no NaN, no column is all NaN.
    found = evaluate(_starts_with_nan, array)
    if isinstance(found, jax.core.Tracer) or not found:
        return
    is_missing = np.asarray(evaluate(_is_nan_in_all_rows, array))
    if 0 < len(missing := np.flatnonzero(is_missing)) < is_missing.size:
        labels = indexes(given)[1:]
        columns: Any = labels[0][missing] if len(labels) == 1 and labels[0] is not None else missing
        warnings.warn(
            f"{name} is NaN in every row of column{'s' * (len(missing) > 1)} "
            f"{some(columns.tolist())}, so its scores are NaN. Drop such columns, as with "
            "x[:, ~np.isnan(x).all(0)].",
            RuntimeWarning,
            stacklevel=2,
        )


def _is_nan_in_all_rows(x: Any) -> Any:
    return library(x).isnan(x).all(0)


def _starts_with_nan(x: Any) -> Any:
    return library(x).isnan(x[0]).any()
