"""The compiled programs of a sweep: the core's steps and its table engine, laid over a mesh."""

from functools import partial
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from jdsim.core import engine, steps
from jdsim.core.arguments import Checked
from jdsim.core.measure import Measure
from jdsim.core.prepared import Inputs, Prepared, PreparedInputs
from jdsim.linalg.normalize import Mask
from jdsim.sweeps.hosts import AXIS

# A loaded array, and its inputs unless those are shared with other entries.
Item = tuple[Any, Any]

# The measure and the mesh are static.
_mesh_program = partial(jax.jit, static_argnums=(0, 1))
_shard_map = partial(jax.shard_map, check_vma=False)

concatenate = jax.jit(engine.concatenate)


@_mesh_program
def prepare_each(
    measure: Measure,
    mesh: Mesh | AbstractMesh,
    items: list[Item],
    shared: PreparedInputs | None,
) -> list[Prepared]:
    """Each device prepares a batch of arrays, with the inputs beside each or the `shared` ones."""

    def on_device(items: list[Item], shared: PreparedInputs | None) -> list[Prepared]:
        def prepare(x: Checked, own: Inputs) -> Prepared:
            return steps.prepare(measure, x, shared if own is None else own, None)

        items = items if mesh.size == 1 else jax.tree.map(lambda leaf: leaf[0], items)
        if len(items) == 1:
            return [engine.stack_of_one(prepare(*items[0]))]
        stack = jax.vmap(prepare)(*steps.stacked(items))
        return [engine.part(stack, index) for index in range(len(items))]

    if mesh.size == 1:
        return on_device(items, shared)
    return _shard_map(on_device, mesh=mesh, in_specs=(P(AXIS), P()), out_specs=P(AXIS))(
        items, shared
    )


@_mesh_program
def prepare_split(
    measure: Measure, mesh: Mesh | AbstractMesh, x: Checked, inputs: Inputs, mask: Mask
) -> Prepared:
    """One representation whose n×n matrices are sharded by rows."""
    return jax.tree.map(
        lambda leaf: jax.lax.with_sharding_constraint(leaf, by_rows(mesh, leaf.ndim - 1, None)),
        engine.stack_of_one(steps.prepare(measure, x, inputs, mask)),
    )


@_mesh_program
def compare(
    measure: Measure,
    mesh: Mesh | AbstractMesh | None,
    left: list[Prepared],
    right: list[Prepared] | None,
    wanted: Bool[Array, "M N"] | None,
) -> Float[Array, "M N"]:
    """The engine's table. With a `mesh`, each of its devices holds a part of every stack."""

    def on_device(*arguments: Any) -> Float[Array, "M N"]:
        return jax.lax.all_gather(engine.table(measure, *arguments, axis=AXIS), AXIS, tiled=True)

    if mesh is None or mesh.size == 1:
        return engine.table(measure, left, right, wanted)
    return _shard_map(on_device, mesh=mesh, in_specs=P(AXIS), out_specs=P())(left, right, wanted)


def by_rows(mesh: Mesh | AbstractMesh, ndim: int, *leading: None) -> NamedSharding:
    """Rows over the devices for a matrix, and a copy on each for anything smaller."""
    return NamedSharding(mesh, P(*leading, AXIS) if ndim >= 2 else P())
