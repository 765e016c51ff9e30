"""Let the mathematics run unchanged on arrays whose rows are spread over devices."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Shaped

AxisName = Hashable | tuple[Hashable, ...]


def on_automatic_axes(function: Callable, *args: Any, spec: PartitionSpec | None = None) -> Any:
    """`function(*args)`, sharded by the compiler. Its results get `spec`, or are replicated.

    Explicit axes would need a sharding to be given for every product and transpose.
    """
    arrays = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args)
    result = NamedSharding(mesh, PartitionSpec() if spec is None else spec)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=result)(*args)


def compiled(*static: int) -> Callable[[Callable], Any]:
    """`jit` on automatic axes, for a function whose arguments at those places are static."""

    def decorate(function: Callable) -> Any:
        @wraps(function)
        def sharded(*args: Any) -> Any:
            def with_static(*arrays: Any) -> Any:
                return function(*(args[i] if i in static else a for i, a in enumerate(arrays)))

            arrays = (None if i in static else a for i, a in enumerate(args))
            return on_automatic_axes(with_static, *arrays)

        return jax.jit(sharded, static_argnums=static)

    return decorate


def pass_round(
    function: Callable[[Any, Any], Float[Array, "m k"]], part: Any, axis: str | None
) -> Float[Array, "m devices*k"]:
    """`function(part, device)` for the part of every device along `axis`, side by side.

    The parts go round a ring, so no device ever holds them all. Without `axis` there is one.
    """
    if axis is None:
        return function(part, 0)
    size, here = jax.lax.axis_size(axis), jax.lax.axis_index(axis)
    ring = [(device, (device - 1) % size) for device in range(size)]

    def visit(part: Any, turn: Array) -> tuple[Any, Float[Array, "m k"]]:
        return jax.lax.ppermute(part, axis, ring), function(part, (here + turn) % size)

    _, by_turn = jax.lax.scan(visit, part, jnp.arange(size))
    return jnp.roll(by_turn, here, axis=0).swapaxes(0, 1).reshape(by_turn.shape[1], -1)


def deal_columns(
    rows: Shaped[Array, "m entries"], axis: str | None
) -> Shaped[Array, "devices*m share"]:
    """From each device's own rows to one share of the columns of all devices' rows.

    Every entry is sent at most once, where a ring would send it to every device.
    """
    if axis is None:
        return rows
    padded = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % jax.lax.axis_size(axis))))
    return jax.lax.all_to_all(padded, axis, split_axis=1, concat_axis=0, tiled=True)


def gather_rows(shard: Shaped[Array, "rows ..."], axis_name: AxisName) -> Shaped[Array, "n ..."]:
    """Inside `shard_map`, the rows of all shards.

    A sum, not an `all_gather`: its result is known to be equal on all shards, and its gradient
    follows the same rule as that of a `pmean`, with or without `check_vma`.
    """
    is_own = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)
    spread = jnp.where(is_own.reshape(-1, *[1] * shard.ndim), shard, jnp.zeros((), shard.dtype))
    return jax.lax.psum(spread, axis_name).reshape(-1, *shard.shape[1:]).astype(shard.dtype)
