"""Reduce a layer's positions to rows, in JAX or in torch."""

import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Int

from jdsim.capturing.axes import Axes, ask_for_axes, take_rows
from jdsim.capturing.grids import Picture, cell_weights, patch_layout
from jdsim.capturing.selection import Unclear
from jdsim.core.arguments import Data, as_array, check_choice, check_count
from jdsim.linalg.devices import to_numpy

PoolName = Literal["mean", "first", "last", "patches", "tokens", "words", "positions"]
Pool = PoolName | Callable[..., Any] | None
# These give several rows for each example.
SEVERAL_ROWS = "tokens", "words", "positions"


class Mask(NamedTuple):
    """Which positions of each example are not padding."""

    real: Any
    # Whether it is the user's `pool_mask`, and not the one that the model was called with.
    is_given: bool


def check_pool(pool: Pool, grid: Any = None) -> None:
    if pool is not None and not callable(pool):
        check_choice("pool", pool, get_args(PoolName), ", a function, or None")
    if grid is not None and pool != "positions":
        raise ValueError("grid is for pool='positions'.")
    if pool == "positions":
        if not isinstance(grid, tuple | list) or not grid:
            raise ValueError(f"pool='positions' needs a grid such as (7, 7), but grid is {grid}.")
        for cells in grid:
            check_count("grid", cells)


def pooled(
    xp: ModuleType,
    name: str,
    layer: Any,
    axes: Axes,
    rows: int,
    pool: Pool,
    mask: Mask | None,
    picture: Picture,
) -> Any:
    """`xp` is `jax.numpy` or `torch`, which agree on all that is used here.

    The pools of several rows give (examples, rows, channels) here, as shapes must be known before
    a pass. `real_rows` then drops the padding.
    """
    if isinstance(pool, str) and axes.channels is None and layer.ndim > 2:
        raise Unclear(
            f"cannot tell which axis of {name}, of shape {tuple(layer.shape)}, holds the channels. "
            f"{ask_for_axes(name)}"
        )
    layer, axes = _examples_first(xp, layer, axes, rows)
    if pool is None:
        return _without_padding(xp, name, layer, axes, mask)
    if callable(pool):
        if mask and (mask.is_given or _needs_two_arguments(pool)):
            result = pool(layer, mask.real)
        else:
            result = pool(_without_padding(xp, name, layer, axes, mask))
        if tuple(getattr(result, "shape", ()))[:1] != (rows,):
            raise ValueError(
                f"pool must keep one row per example, but turned {name}, of shape "
                f"{tuple(layer.shape)}, into {getattr(result, 'shape', type(result).__name__)}."
            )
        return result
    if layer.ndim < 3:
        return layer
    masked = _masked_axes(name, layer.shape, axes, mask) if mask else []
    if mask and not masked:
        _check_unneeded(name, layer, mask)
    positions = [axis for axis in range(layer.ndim) if axis != axes.channels]
    layer = xp.moveaxis(layer, axes.channels, -1)
    if not (mask and masked):
        return _by_name(xp, name, layer, pool, None, picture)
    # Further axes, such as Gemma 3n's streams, are averaged at each token.
    if others := tuple(i for i, axis in enumerate(positions) if axis not in (0, *masked)):
        layer = _widened(xp, layer).mean(others)
    return _by_name(xp, name, layer, pool, mask.real, picture)


def _examples_first(xp: ModuleType, layer: Any, axes: Axes, rows: int) -> tuple[Any, Axes]:
    """Where each example has several entries along their axis, those get an axis of their own."""
    layer = xp.moveaxis(layer, axes.examples, 0)
    if is_split := len(layer) != rows:
        layer = layer.reshape(rows, -1, *layer.shape[1:])
    channels, tokens = (a if a is None else a + (a < axes.examples) + is_split for a in axes[1:])
    return layer, Axes(0, channels, tokens)


def _masked_axes(name: str, shape: tuple, axes: Axes, mask: Mask) -> list[int]:
    """The axes that the mask lies along, after the examples'. There are none if it does not fit."""
    sizes = tuple(mask.real.shape[1:])
    positions = [axis for axis in range(1, len(shape)) if axis != axes.channels]
    if tuple(shape[axis] for axis in positions) == sizes:
        return positions
    fitting = [a for a in positions if (shape[a],) == sizes and axes.tokens in (None, a)]
    if len(fitting) > 1:
        raise Unclear(
            f"cannot tell which axis of {name}, of shape {tuple(shape)} with the examples first, "
            f"holds the {sizes[0]} tokens. {ask_for_axes(name)}"
        )
    return fitting


def _without_padding(xp: ModuleType, name: str, layer: Any, axes: Axes, mask: Mask | None) -> Any:
    """With zeros where the mask marks padding. A layer that has no tokens stays as it is."""
    if mask is None:
        return layer
    if axes.tokens is None and (axes.channels is None or layer.ndim > mask.real.ndim + 1):
        # As in an attention map, which has its queries before its keys.
        axes = Axes(0, layer.ndim - 1)
    if not (masked := _masked_axes(name, layer.shape, axes, mask)):
        return layer
    shape = [size if axis in (0, *masked) else 1 for axis, size in enumerate(layer.shape)]
    return xp.where(mask.real.reshape(shape) != 0, layer, xp.zeros_like(layer))


def _check_unneeded(name: str, layer: Any, mask: Mask) -> None:
    """A mask that does not fit may be passed over only if it is the model's own, and all ones."""
    shapes = f"has shape {tuple(mask.real.shape)}, but {name} has shape {tuple(layer.shape)}"
    if mask.is_given:
        raise ValueError(f"pool_mask {shapes}. Choose layers that the mask fits.")
    # JAX traces the pass, and cannot look at the values.
    if not (hasattr(mask.real, "detach") and mask.real.all()):
        raise Unclear(
            f"attention_mask {shapes}, so its padding is unknown. Pass a pool_mask that fits, or "
            "pool_mask=False if that layer has no padding."
        )


def _needs_two_arguments(function: Callable) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError) as error:
        # A built-in function has no signature, which is a ValueError.
        return isinstance(error, TypeError)
    return False


def _by_name(xp: ModuleType, name: str, layer: Any, pool: str, mask: Any, picture: Picture) -> Any:
    """`layer` has its examples first and its channels last, and `mask` has its positions."""
    if pool in ("patches", "positions") and layer.ndim == 3:
        layout = patch_layout(name, layer.shape[1], picture)
        start = layer.shape[1] - math.prod(layout)
        layer = layer[:, start:].reshape(len(layer), *layout, -1)
        mask = None if mask is None else mask[:, start:]
    if pool == "positions":
        return _cell_means(xp, name, _widened(xp, layer), mask, picture.grid or ())
    positions = layer.reshape(len(layer), -1, layer.shape[-1])
    if pool == "tokens":
        return positions
    if pool in ("first", "last") and mask is None:
        return positions[:, 0 if pool == "first" else -1]
    positions = _widened(xp, positions)
    if mask is None:
        return positions.mean(1)
    kept = mask.reshape(len(layer), -1, 1) != 0
    if pool in ("first", "last"):
        kept = kept & (kept.cumsum(1) == (1 if pool == "first" else kept.sum(1)[:, None]))
    positions = xp.where(kept, positions, 0)
    # A row that is all padding gives zeros, which leave gradients finite.
    if pool != "words":
        return positions.sum(1) / kept.sum(1).clip(1)
    words = _like(xp, np.arange(positions.shape[1])[:, None] + 1, positions)
    members = mask.reshape(len(layer), 1, -1) == words
    return (_widened(xp, members, positions) @ positions) / members.sum(2)[..., None].clip(1)


def _cell_means(xp: ModuleType, name: str, layer: Any, mask: Any, grid: tuple[int, ...]) -> Any:
    if mask is not None and not (hasattr(mask, "detach") and mask.all()):
        raise ValueError(f"pool='positions' cannot lay a grid over {name}, which is padded.")
    if len(grid) != layer.ndim - 2:
        raise ValueError(
            f"grid is {grid}, but {name} has positions of shape {tuple(layer.shape[1:-1])}. Give "
            "a number of cells for each of those axes, or choose other layers."
        )
    for axis, cells in enumerate(grid, 1):
        weights = _like(xp, cell_weights(layer.shape[axis], cells), layer)
        layer = xp.moveaxis(xp.moveaxis(layer, axis, -1) @ weights, -1, axis)
    return layer.reshape(len(layer), -1, layer.shape[-1])


def _widened(xp: ModuleType, values: Any, like: Any = None) -> Any:
    """A sum in half precision would lose the mean's digits."""
    dtype = xp.promote_types((values if like is None else like).dtype, xp.float32)
    return values.to(dtype) if hasattr(values, "to") else values.astype(dtype)


def _like(xp: ModuleType, values: np.ndarray, layer: Any) -> Any:
    is_torch = hasattr(layer, "new_tensor")
    return layer.new_tensor(values) if is_torch else xp.asarray(values, layer.dtype)


def real_rows(layer: Any, pool: Pool, mask: Data) -> tuple[Any, Int[np.ndarray, " rows"]]:
    """The rows of a pooled layer that are not padding, example by example, and their examples."""
    if pool not in SEVERAL_ROWS or layer.ndim < 3:
        return layer, np.arange(len(layer))
    rows, size = layer.reshape(-1, layer.shape[-1]), layer.shape[1]
    if mask is None or (pool != "words" and bool((mask != 0).all())):
        return rows, np.arange(len(rows)) // size
    marks = to_numpy(as_array(mask, "pool_mask")).reshape(len(layer), -1)
    examples, places = np.nonzero(marks)
    if pool == "words":
        places = marks[examples, places].astype(int) - 1
    kept = np.unique(examples * size + places)
    return take_rows(rows, kept), kept // size
