"""One compiled pass through an NNX or Linen model. It runs on a copy."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, PRNGKeyArray

from jdsim.capturing.axes import (
    Axes,
    TokensFirstError,
    check_token_order,
    example_axis,
    stated_axes,
)
from jdsim.capturing.batches import Batch, Pass, Wanted, other_rows
from jdsim.capturing.grids import Picture, count_extra_tokens
from jdsim.capturing.harvest import flattened, harvest, tag, tags
from jdsim.capturing.libraries import own_methods
from jdsim.capturing.loader_items import padding_mask, real_positions
from jdsim.capturing.pooling import Mask, pooled
from jdsim.capturing.selection import Output, Selection, Unclear
from jdsim.core.arguments import as_array

# It is part of JAX's cache keys, so a jit inside the model is traced again, with tags.
_tagger = jax.make_user_context()
# What a forward pass may change.
_STATE = nnx.All(nnx.Variable, nnx.Not(nnx.Param))
_EVALUATE = (
    "Call the model as for evaluation, as with model_kwargs={'train': False}. In a training step, "
    "or to take the pass as it is, pass update_state=True."
)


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
    mask = batch.pool_mask
    if mask is None and wanted.own_mask:
        mask = real_positions(padding_mask(model, batch.args, batch.kwargs), batch.rows)
    # A GPU would otherwise round products to TF32. A training step keeps the user's own speed.
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    is_chosen = wanted.update_state or precision is not None
    with contextlib.nullcontext() if is_chosen else jax.default_matmul_precision("highest"):
        output, layers, changed = _compiled(program, batch.pool_mask is not None, state, mask)
    if wanted.update_state and scope:
        for collection, variables in changed.items():
            for name, value in variables.items():
                scope.put_variable(collection, name, value)
    elif wanted.update_state:
        nnx.update(model, changed)
    return Pass(output, layers, dict.fromkeys(layers, mask))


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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(
    program: _Program, is_mask_given: bool, state: nnx.State, real: Array | None
) -> tuple:
    wanted, rows = program.wanted, program.rows
    mask = None if real is None else Mask(real, is_mask_given)
    tagger, traced, shapes = _trace(program, state)
    if not wanted.update_state:
        _check_not_random(traced, state)
    trial = _trial_shapes(program, state, traced)
    unclear = []

    def keep(output: Output, value: Array) -> Array | None:
        name = output.module + output.part
        axes = stated_axes(wanted.layouts, output, value.shape, rows)
        if axes is None:
            examples = example_axis(name, value.shape, rows, trial.get((output, value.shape)))
            if examples is None:
                return None
            # Flax has its channels last, unless the examples are.
            axes = Axes(examples, value.ndim - 1 - (examples == value.ndim - 1))
        try:
            return pooled(jnp, name, value, axes, rows, wanted.pool, mask, program.picture)
        except Unclear as problem:
            unclear.append((output, problem))
            return None

    results, kept = harvest(traced, keep)
    output, changed = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return output, tagger.selection.name(kept, unclear), changed


def _trace(
    program: _Program, state: nnx.State, change: Callable[[Batch], Batch] = lambda batch: batch
) -> tuple["_Tagger", Any, Any]:
    """The pass as a jaxpr with tags, and the shapes of its results."""
    wanted, tagger = program.wanted, _Tagger(program.wanted)

    def forward() -> tuple[Any, Any]:
        holder, *arguments = nnx.merge(program.graph, state, copy=True)
        args, kwargs, _ = batch = change(Batch(arguments[0], arguments[1], None))
        tagger.rows = batch.rows
        with _tagger(tagger), linen.intercept_methods(_intercept_linen):
            if program.linen_module is None:
                if not wanted.update_state:
                    holder.eval()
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
    try:
        other = tags(_trace(program, state, Batch.with_other_rows)[1].eqns)
        return {
            key: (shape, other_rows(rows)) for key, (_, shape) in zip(found, other, strict=True)
        }
    except TokensFirstError:
        raise
    except Exception:
        # A model may insist on its batch size. Its axes are then told from this pass alone.
        return {}


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array)


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key) or value.dtype == jnp.uint32


def _check_not_random(traced: Any, state: nnx.State) -> None:
    """A model that holds no key can only draw constants, such as a fixed projection."""
    if not any(map(_is_key, jax.tree.leaves(state))):
        return
    equations = flattened(traced.eqns)
    later = itertools.dropwhile(lambda one: one.primitive.name != "random_bits", equations)
    for output, _ in tags(list(later)):
        raise ValueError(
            f"the model draws random numbers before {output.module}, as dropout does, which would "
            f"lower that layer's scores. {_EVALUATE}"
        )


class _Tagger:
    """Stands around every call of a module or of its methods."""

    def __init__(self, wanted: Wanted) -> None:
        self.selection = Selection(wanted.selectors, wanted.main_output)
        self._is_training = wanted.update_state
        self.rows = 0
        # The name of the NNX module that is running, which a Linen module inside it goes under.
        self.outer = ""

    def __call__(
        self, name: str, module: Any, method: str, call: Callable, args: tuple, kwargs: dict
    ) -> Any:
        method = "" if method == "__call__" else method
        leaves = jax.tree.leaves((args, list(kwargs.values())), lambda a: isinstance(a, nnx.Pytree))
        arrays = [leaf for leaf in leaves if _is_array(leaf) and not _is_key(leaf)]
        if method and not arrays:
            return call(*args, **kwargs)
        self._check(name, module, args, kwargs)
        with self.selection.calling(name, module, bool(method)) as selectors:
            if arrays and not method and (output := self.selection.input(name, selectors)):
                tag(arrays[0], output)
            result = call(*args, **kwargs)
        return self._tagged(name, method, selectors, result)

    def sow(self, owner: str, sow: Callable, *args: Any, **kwargs: Any) -> Any:
        """A sown value counts as the output of a child that is named after its key."""
        given = dict(zip(("kind", "name", "value"), args, strict=False)) | kwargs
        name = f"{owner}.{given['name']}" if owner else given["name"]
        with self.selection.calling(name, None) as selectors:
            self._tagged(name, "", selectors, given["value"])
        return sow(*args, **kwargs)

    def _tagged(self, name: str, method: str, selectors: tuple, result: Any) -> Any:
        if not selectors:
            return result
        found, structure = jax.tree.flatten_with_path(result)
        leaves = [leaf for _, leaf in found]
        places = [i for i, leaf in enumerate(leaves) if _is_array(leaf)]
        arrays = [found[i] for i in places]
        for number, output in self.selection.outputs(name, method, selectors, arrays):
            leaves[places[number]] = tag(leaves[places[number]], output)
        return jax.tree.unflatten(structure, leaves)

    def _check(self, name: str, module: Any, args: tuple, kwargs: dict) -> None:
        check_token_order(name, module, args, self.rows)
        if isinstance(module, nnx.BatchNorm | linen.BatchNorm) and not self._is_training:
            flags = *args[1:2], kwargs.get("use_running_average"), module.use_running_average
            if not next((flag for flag in flags if flag is not None), False):
                raise ValueError(
                    f"{name} uses the batch's statistics, so each example's layers would depend on "
                    f"the others. {_EVALUATE}"
                )


def _call_nnx(copy: Any, args: tuple, kwargs: dict) -> tuple[Any, Any]:
    for path, module in list(nnx.iter_modules(copy)):
        if callable(module) or own_methods(type(module), nnx.Module):
            name = ".".join(map(str, path))
            object.__setattr__(module, "__class__", _tagging(type(module), name))
    return copy(*args, **kwargs), nnx.state(copy, _STATE)


@functools.cache
def _tagging(kind: Any, name: str) -> type:
    """A subclass, since it survives the splits and merges of transforms inside the model."""

    def watching(method: str) -> Callable:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            tagger, own = _tagger.value, functools.partial(getattr(kind, method), self)
            outer, tagger.outer = tagger.outer, name
            result = tagger(name, self, method, own, args, kwargs)
            tagger.outer = outer
            return result

        return call

    def sow(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _tagger.value.sow(name, functools.partial(kind.sow, self), *args, **kwargs)

    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    methods = ["__call__"] * is_callable + list(own_methods(kind, nnx.Module))
    own = {method: watching(method) for method in methods}
    return type(kind)(kind.__name__, (kind,), own | {"sow": sow, "__module__": kind.__module__})


def _intercept_linen(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    module, method, tagger = context.module, context.method_name, _tagger.value
    if module.scope is None or (method[0] == "_" and method != "__call__"):
        return call(*args, **kwargs)
    name = ".".join(filter(None, [tagger.outer, *module.path]))
    # Linen does not intercept `sow`. This module is a clone that lasts for one pass.
    vars(module)["sow"] = functools.partial(tagger.sow, name, type(module).sow.__get__(module))
    return tagger(name, module, method, call, args, kwargs)


def _call_linen(program: _Program, holder: tuple[dict, dict], args: tuple, kwargs: dict) -> Any:
    assert program.linen_module is not None
    variables, rngs = holder
    mutable = program.mutable or []
    return program.linen_module.apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
