"""Work on many matrices of one shape, stacked along a first axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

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

    It has no reverse-mode derivative of its own.
    """
    chunked = jax.custom_batching.custom_vmap(function)

    @chunked.def_vmap
    def rule(count: int, is_batched: list, *arguments: Any) -> tuple[Any, Any]:
        (leaves, structure), flags = jax.tree.flatten(arguments), jax.tree.leaves(is_batched)
        stacks = {i: leaf for i, leaf in enumerate(leaves) if flags[i]}

        def of_item(own: dict[int, Array]) -> Any:
            return function(
                *jax.tree.unflatten(structure, (dict(enumerate(leaves)) | own).values())
            )

        size = max(1, _CACHED_BYTES * count // max(stack.nbytes for stack in stacks.values()))
        results = jax.lax.platform_dependent(
            stacks, cpu=partial(jax.lax.map, of_item, batch_size=size), default=jax.vmap(of_item)
        )
        return results, jax.tree.map(lambda _: True, results)

    return chunked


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
