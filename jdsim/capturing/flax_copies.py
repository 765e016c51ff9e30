"""Random copies of NNX and bound Linen models. They work under `jit` and `vmap`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, Float, PRNGKeyArray

from jdsim.capturing import flax_pass
from jdsim.capturing.default_init import mean_and_std, refuse_stored
from jdsim.capturing.stacks import names_of, shapes_of, stacks

Weights = Float[Array, "..."]
Model = nnx.Module | linen.Module

# The kernels of Linen's attention have their input axis first, and two output axes.
_ATTENTION_INPUTS = ("query", "key", "value")
# What a pass leaves behind, and no later one learns from.
_OF_A_PASS = nnx.Intermediate, nnx.Cache, nnx.Perturbation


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
    graph, learned, *rest = nnx.split(model, (nnx.Param, nnx.BatchStat), _OF_A_PASS, ...)
    modules = {tuple(map(str, path)): module for path, module in nnx.iter_modules(model)}
    stacked = {path for paths in stacks(shapes_of(learned)).values() for path in paths}

    def draw(names: tuple[str, ...], old: Weights, key: PRNGKeyArray) -> Weights:
        module = modules.get(names[:-1])
        shape = _nnx_shape(module, names[-1]) or old.shape[names in stacked :]
        if callable(initializer := getattr(module, f"{names[-1]}_init", None)):
            if shape == old.shape:
                return initializer(key, shape, old.dtype)
            keys = jax.random.split(key, old.size // math.prod(shape))
            return jax.vmap(lambda key: initializer(key, shape, old.dtype))(keys).reshape(old.shape)
        if isinstance(module, nnx.LayerNorm | nnx.RMSNorm | nnx.BatchNorm | nnx.GroupNorm):
            return jnp.full_like(old, names[-1] in ("scale", "var"))
        return _by_rule(names, old, key, shape, _nnx_fan_in(module, names[-1]))

    for path, array in jax.tree.leaves_with_path(rest[-1]):
        _unless_float(names_of(path), array)
    return nnx.merge(graph, _redraw(learned, key, draw), *rest, copy=True)


def _unless_float(names: tuple[str, ...], stored: Any) -> Any:
    """Counters, indices and random keys stay as they are."""
    return refuse_stored(".".join(names)) if _is_float(stored) else stored


def _nnx_shape(module: nnx.Module | None, name: str) -> tuple[int, ...] | None:
    """The shape of one layer's kernel, where the module says it. A stack has more axes."""
    if name != "kernel":
        return None
    if isinstance(module, nnx.Linear):
        return module.in_features, module.out_features
    return tuple(module.kernel_shape) if isinstance(module, nnx.Einsum | nnx.Conv) else None


def _nnx_fan_in(module: nnx.Module | None, name: str) -> int | None:
    """For the kernels whose inputs are not all of their axes but the last."""
    if name == "kernel" and isinstance(module, nnx.ConvTranspose):
        return module.in_features * math.prod(module.kernel_size)  # type: ignore[arg-type]
    if name == "kernel" and isinstance(module, nnx.LinearGeneral):
        return math.prod(module.in_features)
    return None


def _untrained_linen(model: linen.Module, key: PRNGKeyArray, made: Any) -> linen.Module:
    """`made` holds what the module's own `init` gave, if it could be called."""
    initial = {names_of(path): leaf for path, leaf in jax.tree.leaves_with_path(made)}
    found = stacks(shapes_of(model.variables.get("params", {}))).values()
    # A kernel alone may as well be a convolution's.
    stacked = {("params", *path) for paths in found if len(paths) > 1 for path in paths}

    def draw(names: tuple[str, ...], old: Weights, key: PRNGKeyArray) -> Weights:
        if names in initial:
            return _placed_like(old, initial[names].astype(old.dtype))
        if names[0] in ("intermediates", "cache", "perturbations"):
            return old
        if names[0] not in ("params", "batch_stats"):
            return _unless_float(names, old)
        shape = old.shape[names in stacked :]
        is_attention = names[-2] in _ATTENTION_INPUTS and len(shape) == 3
        return _by_rule(names, old, key, shape, shape[0] if is_attention else None)

    return _rebind(model, _redraw(dict(model.variables), key, draw))


def _by_rule(
    names: tuple[str, ...], old: Weights, key: PRNGKeyArray, shape: tuple, fan_in: int | None
) -> Weights:
    """`shape` is that of one layer's array, if `old` is a stack of them."""
    if not _is_float(old):
        raise TypeError(
            f"{'.'.join(names)} has dtype {old.dtype}, so it cannot be drawn anew. Pass the model "
            "as it was before it was quantised."
        )
    mean, spread = mean_and_std(names[-1], shape, fan_in or math.prod(shape[:-1]))
    return _placed_like(old, normal(old, key, spread) if spread else jnp.full_like(old, mean))


def _placed_like(old: Weights, new: Weights) -> Weights:
    is_traced = isinstance(old, jax.core.Tracer) or isinstance(new, jax.core.Tracer)
    is_placed = not is_traced and isinstance(old, jax.Array) and old.committed
    return jax.device_put(new, old.sharding) if is_placed else new


def _redraw(tree: Any, key: PRNGKeyArray, draw: Callable[..., Weights]) -> Any:
    """Replace each array by `draw(its names from the root, the array, a key of its own)`."""
    found, structure = jax.tree.flatten_with_path(tree)
    keyed = zip(found, jax.random.split(key, len(found)), strict=True)
    return jax.tree.unflatten(structure, [draw(names_of(path), a, k) for (path, a), k in keyed])


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def _rebind(model: linen.Module, variables: Any) -> linen.Module:
    assert model.scope is not None
    # New dicts, as a mutable scope writes into those that it is given.
    own = jax.tree.map(lambda leaf: leaf, variables)
    rngs: Any = model.scope.rngs
    return model.unbind()[0].bind(own, rngs=rngs, mutable=model.scope.mutable)
