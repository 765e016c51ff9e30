"""One compiled pass through an NNX or Linen model. It runs on a copy."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, PRNGKeyArray

from jdsim.capturing.axes import Axes, example_axis, stated_axes
from jdsim.capturing.batches import Batch, Pass, Wanted, other_rows
from jdsim.capturing.grids import Picture, count_extra_tokens
from jdsim.capturing.harvest import harvest, inner_jaxprs, tag, tags
from jdsim.capturing.pooling import pooled
from jdsim.capturing.selection import Output, Selection, part_names
from jdsim.core.arguments import as_array

# It is part of JAX's cache keys, so a jit inside the model is traced again, with tags.
_tagger = jax.make_user_context()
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
    wanted: Wanted
    rows: int
    picture: Picture


def run(model: nnx.Module | linen.Module, wanted: Wanted, batch: Batch) -> Pass:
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
    program = _Program(graph, module, mutable, wanted, batch.rows, _picture(wanted, state, batch))
    # A GPU would otherwise round products to TF32. A training step keeps the user's own speed.
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    is_chosen = wanted.update_state or precision is not None
    with contextlib.nullcontext() if is_chosen else jax.default_matmul_precision("highest"):
        output, layers, changed, training = _compiled(program, state, batch.pool_mask)
    if wanted.update_state and scope:
        for collection, variables in changed.items():
            for name, value in variables.items():
                scope.put_variable(collection, name, value)
    elif wanted.update_state:
        nnx.update(model, changed)
    return Pass(output, layers, training.causes)


def _picture(wanted: Wanted, state: nnx.State, batch: Batch) -> Picture:
    if wanted.pool not in ("patches", "positions"):
        return Picture(None, 0, None)
    leaves = jax.tree.leaves_with_path(state)
    shapes = ((jax.tree_util.keystr(path), jnp.shape(leaf)) for path, leaf in leaves)
    return Picture(batch.image_shape[1:3] or None, count_extra_tokens(shapes), wanted.grid)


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
    wanted, rows = program.wanted, program.rows
    tagger, traced, shapes = _trace(program, state)
    trial = _trial_shapes(program, state, traced)

    def keep(output: Output, value: Array) -> Array | None:
        axes = stated_axes(wanted.layouts, output.module, value.shape, rows)
        if axes is None:
            examples = example_axis(
                output.module, value.shape, rows, trial.get((output, value.shape))
            )
            if examples is None:
                return None
            # Flax has its channels last, unless the examples are.
            axes = Axes(examples, value.ndim - 1 - (examples == value.ndim - 1))
        return pooled(jnp, output.module, value, axes, wanted.pool, pool_mask, program.picture)

    results, kept = harvest(traced, keep)
    output, changed = jax.tree.unflatten(jax.tree.structure(shapes), results)
    causes = {"dropout": _draws(traced), "batch statistics": tagger.used_batch_statistics}
    training = _Training(tuple(cause for cause, found in causes.items() if found))
    return output, tagger.selection.name(kept), changed, training


def _trace(
    program: _Program, state: nnx.State, change: Callable[[Batch], Batch] = lambda batch: batch
) -> tuple["_Tagger", Any, Any]:
    """The pass as a jaxpr with tags, and the shapes of its results."""
    wanted, tagger = program.wanted, _Tagger(program.wanted)

    def forward() -> tuple[Any, Any]:
        holder, *arguments = nnx.merge(program.graph, state, copy=True)
        args, kwargs, _ = change(Batch(arguments[0], arguments[1], None))
        with _tagger(tagger), linen.intercept_methods(_intercept_linen):
            if program.linen_module is None:
                output, changed = _call_nnx(holder, args, kwargs)
            else:
                output, changed = _call_linen(program, holder, args, kwargs)
        return output if wanted.return_output else None, changed if wanted.update_state else None

    return tagger, *jax.make_jaxpr(forward, return_shape=True)()


def _trial_shapes(program: _Program, state: nnx.State, traced: Any) -> dict[tuple, tuple]:
    """Each tagged array's shape for another number of examples, and that number.

    Tracing is slow, so this is done only if the count of examples also turns up on a later axis.
    """
    found, rows = list(tags(traced.eqns)), program.rows
    arguments = jax.tree.leaves(nnx.merge(program.graph, state)[1:])
    shapes = [*(shape for _, shape in found), *map(jnp.shape, filter(_is_array, arguments))]
    if rows > 1 and not any(rows in shape[1:] for shape in shapes):
        return {}
    # A model may insist on its batch size. Its shapes must then speak for themselves.
    with contextlib.suppress(Exception):
        other = tags(_trace(program, state, Batch.with_other_rows)[1].eqns)
        return {
            key: (shape, other_rows(rows)) for key, (_, shape) in zip(found, other, strict=True)
        }
    return {}


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array)


def _draws(jaxpr: Any) -> bool:
    """Whether it draws random numbers, in whatever module."""
    return any(
        e.primitive.name == "random_bits" or any(map(_draws, inner_jaxprs(e))) for e in jaxpr.eqns
    )


class _Tagger:
    """Stands around the call of every module."""

    def __init__(self, wanted: Wanted) -> None:
        self.selection = Selection(wanted.selectors)
        self._count = 1 if wanted.main_output else None
        self.used_batch_statistics = False
        # The name of the NNX module that is running, which a Linen module inside it goes under.
        self.outer = ""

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
        arrays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)][: self._count]
        for i, part in zip(arrays, part_names([found[i][0] for i in arrays]), strict=True):
            leaves[i] = tag(leaves[i], Output(name, part, selectors))
        return jax.tree.unflatten(structure, leaves)


def _call_nnx(copy: Any, args: tuple, kwargs: dict) -> tuple[Any, Any]:
    for path, module in list(nnx.iter_modules(copy)):
        if callable(module):
            name = ".".join(map(str, path))
            object.__setattr__(module, "__class__", _tagging(type(module), name))
    return copy(*args, **kwargs), nnx.state(copy, _STATE)


@functools.cache
def _tagging(kind: type, name: str) -> type:
    """A subclass, since it survives the splits and merges of transforms inside the model."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        tagger = _tagger.value
        outer, tagger.outer = tagger.outer, name
        result = tagger(name, self, functools.partial(kind.__call__, self), args, kwargs)
        tagger.outer = outer
        return result

    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _intercept_linen(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    if context.method_name != "__call__" or context.module.scope is None:
        return call(*args, **kwargs)
    name = ".".join(filter(None, [_tagger.value.outer, *context.module.path]))
    return _tagger.value(name, context.module, call, args, kwargs)


def _call_linen(program: _Program, holder: tuple[dict, dict], args: tuple, kwargs: dict) -> Any:
    assert program.linen_module is not None
    variables, rngs = holder
    mutable = program.mutable or []
    return program.linen_module.apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
