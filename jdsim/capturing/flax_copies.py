"""Random copies of NNX and bound Linen models. They work under `jit` and `vmap`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, Float, PRNGKeyArray

from jdsim.capturing import flax_pass
from jdsim.capturing.default_init import mean_and_std, warn_kept

Weights = Float[Array, "..."]
Model = nnx.Module | linen.Module

# The kernels of Linen's attention have their input axis first, and two output axes.
_ATTENTION_INPUTS = ("query", "key", "value")


def std(weights: Weights) -> Float[Array, ""]:
    return weights.std()


def normal(like: Weights, key: PRNGKeyArray, std: float | Float[Array, ""]) -> Weights:
    # Drawn flat, so that arrays of one size share a compilation.
    noise = jax.random.normal(key, (like.size,), like.dtype).reshape(like.shape)
    return (std * noise).astype(like.dtype)


def shuffled(weights: Weights, key: PRNGKeyArray) -> Weights:
    return jax.random.permutation(key, weights.ravel()).reshape(weights.shape)


def with_parameters(
    model: Model, key: PRNGKeyArray, change: Callable[[Weights, PRNGKeyArray], Weights]
) -> Model:
    """A copy in which `change` has replaced each parameter."""

    def changed(parameters: Any) -> Any:
        return _redraw(parameters, key, lambda names, weights, key: change(weights, key))

    if isinstance(model, linen.Module):
        variables = dict(model.variables)
        return _rebind(model, variables | {"params": changed(variables.get("params", {}))})
    graph, parameters, *rest = nnx.split(model, nnx.Param, ...)
    return nnx.merge(graph, changed(parameters), *rest, copy=True)


def untrained(model: Model, key: PRNGKeyArray, args: tuple, kwargs: dict[str, Any]) -> Model:
    if isinstance(model, linen.Module):
        made = flax_pass.initial_variables(model, key, args, kwargs) if args or kwargs else {}
        return _untrained_linen(model, key, made)
    graph, learned, *rest = nnx.split(model, (nnx.Param, nnx.BatchStat), ...)
    modules = {tuple(map(str, path)): module for path, module in nnx.iter_modules(model)}

    def draw(names: tuple[str, ...], old: Weights, key: PRNGKeyArray) -> Weights:
        module = modules.get(names[:-1])
        if callable(initializer := getattr(module, f"{names[-1]}_init", None)):
            return initializer(key, old.shape, old.dtype)
        if isinstance(module, nnx.LayerNorm | nnx.RMSNorm | nnx.BatchNorm | nnx.GroupNorm):
            # Their arrays gain an axis where layers are stacked for a scan.
            return jnp.full_like(old, names[-1] in ("scale", "var"))
        return _by_rule(names, old, key, _nnx_fan_in(module) if names[-1] == "kernel" else None)

    warn_kept(_float_names(rest[0]))
    return nnx.merge(graph, _redraw(learned, key, draw), *rest, copy=True)


def _nnx_fan_in(module: nnx.Module | None) -> int | None:
    """A kernel's shape alone cannot tell a stack of layers from a window or from heads."""
    if isinstance(module, nnx.Conv | nnx.ConvTranspose):
        inputs = module.in_features // getattr(module, "feature_group_count", 1)
        return inputs * math.prod(module.kernel_size)  # type: ignore[arg-type]
    if isinstance(module, nnx.LinearGeneral):
        return math.prod(module.in_features)
    return module.in_features if isinstance(module, nnx.Linear) else None


def _untrained_linen(model: linen.Module, key: PRNGKeyArray, made: Any) -> linen.Module:
    """`made` holds what the module's own `init` gave, if it could be called."""
    initial = {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(made)}
    kept = []

    def draw(names: tuple[str, ...], old: Weights, key: PRNGKeyArray) -> Weights:
        if names in initial:
            return _placed_like(old, initial[names].astype(old.dtype))
        if names[0] not in ("params", "batch_stats"):
            kept.extend([".".join(names)] if _is_float(old) else [])
            return old
        is_attention = names[-2] in _ATTENTION_INPUTS and old.ndim == 3
        return _by_rule(names, old, key, len(old) if is_attention else None)

    variables = _redraw(dict(model.variables), key, draw)
    warn_kept(kept)
    return _rebind(model, variables)


def _by_rule(
    names: tuple[str, ...], old: Weights, key: PRNGKeyArray, fan_in: int | None
) -> Weights:
    if not _is_float(old):
        raise TypeError(
            f"{'.'.join(names)} has dtype {old.dtype}, so it cannot be drawn anew. Pass the model "
            "as it was before it was quantised."
        )
    mean, spread = mean_and_std(names[-1], old.shape, fan_in or math.prod(old.shape[:-1]))
    return _placed_like(old, normal(old, key, spread) if spread else jnp.full_like(old, mean))


def _placed_like(old: Weights, new: Weights) -> Weights:
    is_traced = isinstance(old, jax.core.Tracer) or isinstance(new, jax.core.Tracer)
    is_placed = not is_traced and isinstance(old, jax.Array) and old.committed
    return jax.device_put(new, old.sharding) if is_placed else new


def _redraw(tree: Any, key: PRNGKeyArray, draw: Callable[..., Weights]) -> Any:
    """Replace each array by `draw(its names from the root, the array, a key of its own)`."""
    found, structure = jax.tree.flatten_with_path(tree)
    keyed = zip(found, jax.random.split(key, len(found)), strict=True)
    return jax.tree.unflatten(structure, [draw(_names(path), a, k) for (path, a), k in keyed])


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The keys of the dicts on a path. What follows them is a variable's wrapper."""
    return tuple(str(step.key) for step in path if isinstance(step, jax.tree_util.DictKey))


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def _float_names(tree: Any) -> list[str]:
    return [".".join(_names(path)) for path, a in jax.tree.leaves_with_path(tree) if _is_float(a)]


def _rebind(model: linen.Module, variables: Any) -> linen.Module:
    assert model.scope is not None
    # New dicts, as a mutable scope writes into those that it is given.
    own = jax.tree.map(lambda leaf: leaf, variables)
    rngs: Any = model.scope.rngs
    return model.unbind()[0].bind(own, rngs=rngs, mutable=model.scope.mutable)
