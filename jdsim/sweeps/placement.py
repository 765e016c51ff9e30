"""The two ways to use a mesh: a representation on each device, or each one's rows over all."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from jdsim.core import steps
from jdsim.core.arguments import Checked
from jdsim.core.columns import sum_columns
from jdsim.core.prepared import Prepared, PreparedInputs
from jdsim.linalg.devices import off_mesh
from jdsim.measures.approximate import with_threads_for
from jdsim.sweeps import programs
from jdsim.sweeps.hosts import AXIS, Hosts
from jdsim.sweeps.plan import Plan
from jdsim.sweeps.programs import Item

T = TypeVar("T")


def load(plan: Plan, array: Checked, name: str) -> Any:
    """An array as one device takes it: whole, or as its n×n matrix."""
    kind, n, array = plan.way.data_kind, len(array), off_mesh(array)
    if not plan.reads_in_blocks(n, array.size // n):
        return kind.for_device(array, name)
    return sum_columns(kind, array, name, plan.block_columns(n), pad=plan.is_uniform)


class Spread:
    """Each device holds whole representations. Hosts prepare apart, and compare together."""

    def __init__(self, plan: Plan, hosts: Hosts) -> None:
        self.plan, self.hosts = plan, hosts
        # Each host holds the entries that it prepared, and spreads them over its own devices.
        self.holders, self.holder, self.devices = hosts.count, hosts.rank, len(hosts.local)
        self._local_mesh = Mesh(np.array(hosts.local), (AXIS,))

    def together(self, read: Callable[[], T]) -> T:
        """Hosts read apart, so one that fails holds up no other."""
        return read()

    def load(self, array: Checked, name: str) -> Any:
        return load(self.plan, array, name)

    def prepare_inputs(self, loaded: Any) -> PreparedInputs | None:
        if isinstance(loaded, PreparedInputs | None):
            loaded = off_mesh(loaded)
        else:
            way, raw = self.plan.way, self.put(loaded, 0)
            loaded = with_threads_for(way, lambda: steps.prepare_inputs(way, raw, None))
        if self.devices == 1:
            return self.put(loaded, 0)
        return jax.device_put(loaded, NamedSharding(self._local_mesh, P()))

    def prepare(self, items: Sequence[Item], shared: PreparedInputs | None) -> list[Prepared]:
        """Start on items of one shape, dealt out to the devices. Each gives a stack of one."""
        measure, mesh, devices = self.plan.way, self._local_mesh, self.devices
        # Repeats fill each device's batch up to a power of two, so that few sizes are compiled.
        size = 1 << ((len(items) - 1) // devices).bit_length()
        filled = [items[index % len(items)] for index in range(size * devices)]
        if devices == 1:
            return programs.prepare_each(measure, mesh, self.put(filled, 0), shared)[: len(items)]
        stacked = jax.tree.map(lambda leaf: leaf[None], filled)
        parts = [self.put(stacked[device::devices], device) for device in range(devices)]
        stacks = programs.prepare_each(measure, mesh, _from_parts(parts, mesh), shared)
        return [
            jax.tree.map(lambda a, i=i: a.addressable_data(i % devices), stacks[i // devices])
            for i in range(len(items))
        ]

    def put(self, tree: T, device: int) -> T:
        return jax.device_put(tree, self.hosts.local[device])

    def join(self, parts: list[Prepared]) -> Prepared:
        """One stack over the whole mesh, from a part on each of this host's devices."""
        return parts[0] if self.hosts.mesh.size == 1 else _from_parts(parts, self.hosts.mesh)

    def compare(
        self, left: list[Prepared], right: list[Prepared] | None, wanted: Bool[np.ndarray, "M N"]
    ) -> Float[Array, "M N"]:
        mesh = self.hosts.mesh
        rows = None if wanted.all() else _sharded(wanted, NamedSharding(mesh, P(AXIS)))
        return programs.compare(self.plan.way, mesh, left, right, rows)


class Split:
    """All devices share the rows of each matrix, so all hosts do the same work in step."""

    # The whole mesh acts as one host with one device.
    holders, holder, devices = 1, 0, 1

    def __init__(self, plan: Plan, hosts: Hosts, n: int) -> None:
        self.plan, self.hosts = plan, hosts
        self._padding = -n % plan.shards
        self._mask = None
        if self._padding:
            self._mask = _sharded(np.arange(n + self._padding) < n, programs.by_rows(hosts.mesh, 1))

    def together(self, read: Callable[[], T]) -> T:
        """The next step needs every host, so all must learn if one could not read."""
        return self.hosts.own(read)

    def load(self, array: Checked, name: str) -> Any:
        kind, array = self.plan.measure.data_kind, off_mesh(array)

        def place(block: Checked) -> Checked:
            columns = self._padding if kind.is_square else 0
            padded = np.pad(block, ((0, self._padding), (0, columns)))
            return _sharded(padded, programs.by_rows(self.hosts.mesh, 2))

        if kind.is_square:
            return place(kind.for_device(array, name))
        columns = self.plan.block_columns(len(array))
        return sum_columns(kind, array, name, columns, place, self._mask)

    def prepare_inputs(self, loaded: Any) -> PreparedInputs | None:
        if isinstance(loaded, PreparedInputs):
            raise ValueError("the inputs' matrix must be sharded too. Pass them raw, not prepared.")
        return steps.prepare_inputs(self.plan.measure, loaded, self._mask)

    def prepare(self, items: Sequence[Item], shared: PreparedInputs | None) -> list[Prepared]:
        ((x, own),) = items
        inputs = shared if own is None else own
        return [programs.prepare_split(self.plan.measure, self.hosts.mesh, x, inputs, self._mask)]

    def put(self, stack: Prepared, device: int) -> Prepared:
        """A stack that was read from a file has only this host's rows."""

        def shard(leaf: Any) -> jax.Array:
            sharding = programs.by_rows(self.hosts.mesh, leaf.ndim - 1, None)
            return jax.make_array_from_process_local_data(sharding, leaf)

        return stack if isinstance(stack.defined, jax.Array) else jax.tree.map(shard, stack)

    def join(self, parts: list[Prepared]) -> Prepared:
        return parts[0]

    def compare(
        self, left: list[Prepared], right: list[Prepared] | None, wanted: Bool[np.ndarray, "1 1"]
    ) -> Float[Array, "1 1"]:
        return programs.compare(self.plan.measure, None, left, right, None)


Placement = Spread | Split


def _from_parts(parts: list[T], mesh: Mesh) -> T:
    """Stacks on this host's devices as its shards of one longer stack. Nothing is copied."""

    def join(*leaves: jax.Array) -> jax.Array:
        shape = mesh.size * len(leaves[0]), *leaves[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, P(AXIS)), leaves)

    return jax.tree.map(join, *parts)


def _sharded(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """An array that every host has, of which each takes only its own devices' parts."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
