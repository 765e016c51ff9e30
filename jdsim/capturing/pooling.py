"""Reduce a layer's positions to one row per example, in JAX or in torch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

from jdsim.core.arguments import check_choice

Pool = Literal["mean", "first"] | Callable[[Any], Any] | None


def check_pool(pool: Pool, has_mask: bool) -> None:
    if pool is not None and not callable(pool):
        check_choice("pool", pool, ["mean", "first"], ", a function, or None")
    if has_mask and not isinstance(pool, str):
        raise ValueError("pool_mask has no effect unless pool is 'mean' or 'first'.")


def pooled(
    xp: ModuleType, name: str, layer: Any, pool: Pool, mask: Any, channel_axis: int = -1
) -> Any:
    """`xp` is `jax.numpy` or `torch`, which agree on all that is used here."""
    if callable(pool):
        result = pool(layer)
        if tuple(getattr(result, "shape", ()))[:1] != (len(layer),):
            raise ValueError(
                f"pool must keep one row per example, but turned {name}, of shape "
                f"{tuple(layer.shape)}, into {getattr(result, 'shape', type(result).__name__)}."
            )
        return result
    if pool is None or layer.ndim < 3:
        return layer
    layer = xp.moveaxis(layer, channel_axis, -1)
    if mask is not None and tuple(mask.shape) != tuple(layer.shape[:-1]):
        raise ValueError(
            f"pool_mask has shape {tuple(mask.shape)}, but {name} has positions of shape "
            f"{tuple(layer.shape[:-1])}. Choose layers that the mask fits."
        )
    positions = layer.reshape(len(layer), -1, layer.shape[-1])
    if pool == "first" and mask is None:
        return positions[:, 0]
    # A sum in half precision would lose the mean's digits.
    positions = xp.asarray(positions, dtype=xp.promote_types(layer.dtype, xp.float32))
    if mask is None:
        return positions.mean(1)
    kept = mask.reshape(len(layer), -1, 1) != 0
    if pool == "first":
        kept = kept & (kept.cumsum(1) == 1)
    # A row that is all padding gives zeros, which leave gradients finite.
    return xp.where(kept, positions, 0).sum(1) / kept.sum(1).clip(1)
