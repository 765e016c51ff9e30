"""Reduce a layer's positions to rows, in JAX or in torch."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Int

from jdsim.capturing.axes import Axes
from jdsim.capturing.grids import Picture, cell_weights, patch_layout
from jdsim.core.arguments import Data, as_array, check_choice, check_count

PoolName = Literal["mean", "first", "last", "patches", "tokens", "words", "positions"]
Pool = PoolName | Callable[..., Any] | None
# These give several rows for each example.
SEVERAL_ROWS = "tokens", "words", "positions"
_NO_PICTURE = Picture(None, 0, None)


def check_pool(pool: Pool, has_mask: bool, grid: Any = None) -> None:
    if pool is not None and not callable(pool):
        check_choice("pool", pool, get_args(PoolName), ", a function, or None")
    if has_mask and pool is None:
        raise ValueError("pool_mask has no effect without pool.")
    if grid is not None and pool != "positions":
        raise ValueError("grid is for pool='positions'.")
    if pool == "positions":
        if not isinstance(grid, tuple | list) or not grid:
            raise ValueError(f"pool='positions' needs a grid such as (7, 7), but grid is {grid}.")
        for cells in grid:
            check_count("grid", cells)


def needs_channels(pool: Pool, ndim: int) -> bool:
    return isinstance(pool, str) and ndim > 2


def pooled(
    xp: ModuleType,
    name: str,
    layer: Any,
    axes: Axes,
    pool: Pool,
    mask: Any,
    picture: Picture = _NO_PICTURE,
) -> Any:
    """`xp` is `jax.numpy` or `torch`, which agree on all that is used here.

    The pools of several rows give (examples, rows, channels) here, as shapes must be known before
    a pass. `real_rows` then drops the padding.
    """
    if needs_channels(pool, layer.ndim):
        layer = xp.moveaxis(layer, (axes.examples, axes.channels), (0, -1))
    elif axes.examples:
        layer = xp.moveaxis(layer, axes.examples, 0)
    if callable(pool):
        result = pool(layer) if mask is None else pool(layer, mask)
        if tuple(getattr(result, "shape", ()))[:1] != (len(layer),):
            raise ValueError(
                f"pool must keep one row per example, but turned {name}, of shape "
                f"{tuple(layer.shape)}, into {getattr(result, 'shape', type(result).__name__)}."
            )
        return result
    if not needs_channels(pool, layer.ndim):
        return layer
    if mask is not None and tuple(mask.shape) != tuple(layer.shape[:-1]):
        raise ValueError(
            f"pool_mask has shape {tuple(mask.shape)}, but {name} has positions of shape "
            f"{tuple(layer.shape[:-1])}. Choose layers that the mask fits."
        )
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
    if mask is not None:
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
    if mask is None:
        return rows, np.arange(len(rows)) // size
    marks = np.asarray(as_array(mask, "pool_mask")).reshape(len(layer), size)
    examples, places = np.nonzero(marks)
    if pool == "words":
        places = marks[examples, places].astype(int) - 1
    kept = np.unique(examples * size + places)
    return rows[kept], kept // size
