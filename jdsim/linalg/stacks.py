"""Work on many matrices of one shape, stacked along a first axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jdsim.linalg.products import spans_devices

# A vmapped batch holds about this many numbers in its intermediates.
BATCH_ELEMENTS = 2**24
# An array of this size stays in a CPU's cache, beside those that are made from it.
_CACHED_BYTES = 2**17


def map_stack(function: Callable[[Any], Any], stack: Any, elements: int) -> Any:
    """`vmap` where the work on one item holds few `elements`, and a loop where it holds many."""
    size = batch_size(len(jax.tree.leaves(stack)[0]), elements)
    return jax.lax.map(function, stack, batch_size=size if size > 1 else None)


def in_cached_chunks(function: Callable) -> Callable:
    """`function`, which `vmap` on a CPU runs on a few items at a time, that stay in its cache.

    Derivatives are those of the plain function.
    """
    chunked = jax.custom_batching.custom_vmap(function)

    @chunked.def_vmap
    def rule(count: int, is_batched: list, *arguments: Any) -> tuple[Any, Any]:
        (leaves, structure), flags = jax.tree.flatten(arguments), jax.tree.leaves(is_batched)
        stacks = {i: leaf for i, leaf in enumerate(leaves) if flags[i]}

        @jax.vmap
        def of_items(own: dict[int, Array]) -> Any:
            whole = dict(enumerate(leaves)) | own
            return function(*jax.tree.unflatten(structure, whole.values()))

        size = max(2, _CACHED_BYTES * count // max(1, *(stack.nbytes for stack in stacks.values())))
        if size < count and not any(map(spans_devices, stacks.values())):
            on_cpu = partial(_map_chunks, of_items, count=count, size=size)
            results = jax.lax.platform_dependent(stacks, cpu=on_cpu, default=of_items)
        else:
            results = of_items(stacks)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *arguments: chunked(*arguments))
    differentiable.defjvp(partial(jax.jvp, function))
    return differentiable


def _map_chunks(function: Callable[[Any], Any], stack: Any, count: int, size: int) -> Any:
    """Each step fetches the next chunk, since XLA does not vectorise work on a fresh slice."""

    def chunk(start: Array | int) -> Any:
        # The last one moves back to fit.
        return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), stack)

    def step(index: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        items, results = state
        put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0)
        return chunk((index + 1) * size), jax.tree.map(put, results, function(items))

    function = jax.jit(function)
    shapes = jax.eval_shape(function, first := chunk(0))
    empty = jax.tree.map(lambda like: jnp.zeros_like(like, shape=(count, *like.shape[1:])), shapes)
    return jax.lax.fori_loop(0, -(-count // size), step, (first, empty))[1]


def batch_size(count: int, elements: int) -> int:
    """The largest batch that fits and divides `count`. A remainder would be compiled again."""
    sizes = range(1, min(count, max(1, BATCH_ELEMENTS // elements)) + 1)
    return max(size for size in sizes if count % size == 0)


def window(
    start: Int[Array, ""], size: int, length: int
) -> tuple[Int[Array, ""], Int[Array, " size"], Bool[Array, " size"]]:
    """A slice that moves back to fit. Returns its start, its indices, and which are its own."""
    moved = jnp.minimum(start, length - size)
    indices = moved + jnp.arange(size, dtype=start.dtype)
    return moved, indices, indices >= start


def cell_table(
    function: Callable[[Any, Any], Array], a: Any, b: Any, wanted: Bool[Array, "M N"]
) -> Float[Array, "M N"]:
    """`function` of each of M stacked values with each of N, and 0 in the cells not `wanted`."""
    # One branch below needs its work and the other its shape. This traces it once for both.
    function = jax.jit(function)

    def row(one: Any, chosen: Bool[Array, " N"]) -> Float[Array, " N"]:
        # Products want `one` transposed. Entering the branch that way does it once a row.
        transposed = jax.tree.map(jnp.transpose, one)

        def cell(j: Array) -> Float[Array, ""]:
            other = jax.tree.map(lambda leaf: leaf[j], b)
            return function(jax.tree.map(jnp.transpose, transposed), other)

        def skip(j: Array) -> Float[Array, ""]:
            return jnp.zeros_like(jax.eval_shape(cell, j))

        return jax.lax.map(
            lambda j: jax.lax.cond(chosen[j], cell, skip, j), jnp.arange(len(chosen))
        )

    return jax.lax.map(lambda pair: row(*pair), (a, wanted))
