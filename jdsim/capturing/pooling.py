"""Reduce a layer's positions to one row per example, in JAX or in torch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, get_args

import numpy as np

from jdsim.capturing.axes import Axes
from jdsim.core.arguments import Data, as_array, check_choice

PoolName = Literal["mean", "first", "last", "tokens"]
Pool = PoolName | Callable[..., Any] | None


def check_pool(pool: Pool, has_mask: bool) -> None:
    if pool is not None and not callable(pool):
        check_choice("pool", pool, get_args(PoolName), ", a function, or None")
    if has_mask and pool is None:
        raise ValueError("pool_mask has no effect without pool.")


def needs_channels(pool: Pool, ndim: int) -> bool:
    return isinstance(pool, str) and ndim > 2


def pooled(xp: ModuleType, name: str, layer: Any, axes: Axes, pool: Pool, mask: Any) -> Any:
    """`xp` is `jax.numpy` or `torch`, which agree on all that is used here.

    `"tokens"` keeps every position here, as the count of real ones is not known before a pass.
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
    positions = layer.reshape(len(layer), -1, layer.shape[-1])
    if pool == "tokens":
        return positions
    if pool != "mean" and mask is None:
        return positions[:, 0 if pool == "first" else -1]
    # A sum in half precision would lose the mean's digits.
    positions = xp.asarray(positions, dtype=xp.promote_types(layer.dtype, xp.float32))
    if mask is None:
        return positions.mean(1)
    kept = mask.reshape(len(layer), -1, 1) != 0
    if pool != "mean":
        kept = kept & (kept.cumsum(1) == (1 if pool == "first" else kept.sum(1)[:, None]))
    # A row that is all padding gives zeros, which leave gradients finite.
    return xp.where(kept, positions, 0).sum(1) / kept.sum(1).clip(1)


def real_tokens(layer: Any, mask: Data) -> Any:
    """One row for each position that the mask keeps, example by example."""
    if layer.ndim < 3:
        return layer
    rows = layer.reshape(-1, layer.shape[-1])
    return rows if mask is None else rows[np.flatnonzero(as_array(mask, "pool_mask"))]
