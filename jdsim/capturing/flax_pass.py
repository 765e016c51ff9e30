"""One compiled pass through an NNX or Linen model. It runs on a copy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.extend.core import jaxprs_in_params
from jaxtyping import Array, PRNGKeyArray

from jdsim.capturing.batches import Batch, Pass
from jdsim.capturing.harvest import harvest, tag
from jdsim.capturing.pooling import Pool, pooled
from jdsim.capturing.selection import Output, Selection, Selector, part_names
from jdsim.core.arguments import as_array

# It is part of JAX's cache keys, so a jit inside the model is traced again, with tags.
_tagger = jax.make_user_context()
_PATH = "_jdsim_path"
# What a forward pass may change.
_STATE = nnx.All(nnx.Variable, nnx.Not(nnx.Param))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Training:
    causes: tuple[str, ...]


@dataclass(frozen=True)
class _Call:
    """A model and its arguments, less their arrays. They may hold lists, which do not hash."""

    graph: nnx.GraphDef = field(hash=False)
    linen_module: linen.Module | None = field(hash=False)


@dataclass(frozen=True)
class _Program(_Call):
    """All that decides the compilation of a pass."""

    mutable: Any = field(hash=False)
    selectors: tuple[Selector, ...]
    pool: Pool
    rows: int
    return_output: bool
    update_state: bool


def run(
    model: nnx.Module | linen.Module,
    batch: Batch,
    selectors: tuple[Selector, ...],
    pool: Pool,
    *,
    return_output: bool,
    update_state: bool,
) -> Pass:
    batch = _without_tensors(batch)
    module = scope = None
    holder: Any = model
    if isinstance(model, linen.Module):
        scope = model.scope
        assert scope is not None
        module, variables = model.unbind()
        holder = variables, scope.rngs
    graph, state = nnx.split((holder, batch.args, batch.kwargs))
    mutable = scope.mutable if scope else None
    options = selectors, pool, batch.rows, return_output, update_state
    output, layers, changed, training = _compiled(
        _Program(graph, module, mutable, *options), state, batch.pool_mask
    )
    if update_state and scope:
        for collection, variables in changed.items():
            for name, value in variables.items():
                scope.put_variable(collection, name, value)
    elif update_state:
        nnx.update(model, changed)
    return Pass(output, layers, training.causes)


def initial_variables(model: linen.Module, key: PRNGKeyArray, args: tuple, kwargs: dict) -> Any:
    """What a bound Linen module's own `init` makes for those arguments. It is compiled once."""
    assert model.scope is not None
    graph, state = nnx.split((model.scope.rngs, *_without_tensors((args, kwargs))))
    return _initialize(_Call(graph, model.unbind()[0]), key, state)


@functools.partial(jax.jit, static_argnums=0)
def _initialize(call: _Call, key: PRNGKeyArray, state: nnx.State) -> Any:
    assert call.linen_module is not None
    rngs, args, kwargs = nnx.merge(call.graph, state)
    return call.linen_module.init({**rngs, "params": key}, *args, **kwargs)


def _without_tensors(tree: Any) -> Any:
    return jax.tree.map(lambda a: as_array(a, "args") if hasattr(a, "detach") else a, tree)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(program: _Program, state: nnx.State, pool_mask: Array | None) -> tuple:
    tagger = _Tagger(program.selectors)

    def forward() -> tuple[Any, Any]:
        holder, args, kwargs = nnx.merge(program.graph, state, copy=True)
        with _tagger(tagger):
            if program.linen_module is None:
                output, changed = _call_nnx(holder, args, kwargs)
            else:
                output, changed = _call_linen(program, holder, args, kwargs)
        return output if program.return_output else None, changed if program.update_state else None

    def keep(output: Output, value: Array) -> Array | None:
        if value.shape[:1] != (program.rows,):
            return None
        return pooled(jnp, output.module, value, program.pool, pool_mask)

    traced, shapes = jax.make_jaxpr(forward, return_shape=True)()
    results, kept = harvest(traced, keep)
    output, changed = jax.tree.unflatten(jax.tree.structure(shapes), results)
    causes = {"dropout": _draws(traced), "batch statistics": tagger.used_batch_statistics}
    training = _Training(tuple(cause for cause, found in causes.items() if found))
    return output, tagger.selection.name(kept), changed, training


def _draws(jaxpr: Any) -> bool:
    """Whether it draws random numbers, in whatever module."""
    return any(
        e.primitive.name == "random_bits" or any(map(_draws, jaxprs_in_params(e.params)))
        for e in jaxpr.eqns
    )


class _Tagger:
    """Stands around the call of every module."""

    def __init__(self, selectors: tuple[Selector, ...]) -> None:
        self.selection = Selection(selectors)
        self.used_batch_statistics = False

    def __call__(self, name: str, module: Any, call: Callable, args: tuple, kwargs: dict) -> Any:
        if isinstance(module, nnx.BatchNorm | linen.BatchNorm):
            flags = *args[1:2], kwargs.get("use_running_average"), module.use_running_average
            self.used_batch_statistics |= not next((f for f in flags if f is not None), False)
        with self.selection.calling(name, module) as selectors:
            result = call(*args, **kwargs)
        if not selectors:
            return result
        found, structure = jax.tree.flatten_with_path(result)
        leaves = [leaf for _, leaf in found]
        arrays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        for i, part in zip(arrays, part_names([found[i][0] for i in arrays]), strict=True):
            leaves[i] = tag(leaves[i], Output(name, part, selectors))
        return jax.tree.unflatten(structure, leaves)


def _call_nnx(copy: Any, args: tuple, kwargs: dict) -> tuple[Any, Any]:
    for path, module in list(nnx.iter_modules(copy)):
        if callable(module):
            setattr(module, _PATH, ".".join(map(str, path)))
            object.__setattr__(module, "__class__", _tagging(type(module)))
    return copy(*args, **kwargs), nnx.state(copy, _STATE)


@functools.cache
def _tagging(kind: type) -> type:
    """A subclass, since it survives the splits and merges of transforms inside the model."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(kind.__call__, self)
        return _tagger.value(getattr(self, _PATH), self, own, args, kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _call_linen(program: _Program, holder: tuple[dict, dict], args: tuple, kwargs: dict) -> Any:
    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        if context.method_name != "__call__" or context.module.scope is None:
            return call(*args, **kwargs)
        return _tagger.value(".".join(context.module.path), context.module, call, args, kwargs)

    assert program.linen_module is not None
    variables, rngs = holder
    with linen.intercept_methods(intercept):
        return program.linen_module.apply(
            variables, *args, rngs=rngs, mutable=program.mutable or [], **kwargs
        )
