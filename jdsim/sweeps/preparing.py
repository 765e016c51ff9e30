"""Read this host's entries one at a time, and prepare them in batches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.core import checks
from jdsim.core.arguments import Checked, Data, width
from jdsim.core.confounders import map_members, map_named
from jdsim.core.costs import Sizes
from jdsim.core.data_checks import library
from jdsim.core.entries import Entry
from jdsim.core.prepared import Prepared, PreparedInputs
from jdsim.core.sources import Source, placeholder
from jdsim.measures.approximate import Approximation, is_too_rough, refine, with_threads_for
from jdsim.sweeps.cache import Cache, PreparedLayers
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.placement import Placement, Spread
from jdsim.sweeps.programs import Item
from jdsim.sweeps.run import Run
from jdsim.sweeps.store.keys import confounder_checksum, key_for


class TooRough(Exception):
    """No approximation keeps the precision on the entry of this name, so all must be exact."""


class _Job(NamedTuple):
    entry: Entry
    key: str
    sizes: Sizes
    group: int


class Preparer:
    """Entries of one shape wait until each device has a batch. The next are read meanwhile."""

    def __init__(
        self, run: Run, indices: list[int], placement: Placement, layers: PreparedLayers
    ) -> None:
        self._run, self._placement, self._plan, self._layers = (
            run,
            placement,
            placement.plan,
            layers,
        )
        # These four are by the origin of a confounder. Of one that is prepared, `_inputs` has only
        # the shape.
        self._uses_left = Counter(run.request.entries[i].inputs.origin for i in indices)
        self._inputs: dict[Hashable, Data] = {}
        self._checksums: dict[Hashable, str] = {}
        self._confounders = Cache(self._plan.waiting_bytes / 2, run.scratch)
        # By the origin of their shared confounder, if any, and by their shapes.
        self._waiting: dict[tuple, dict[_Job, Item]] = defaultdict(dict)
        self._running: dict[_Job, tuple[Prepared, Any]] = {}
        # The latest confounder of each finer way, and the place among the ways of the finest used.
        self._finer_inputs: dict[Approximation, tuple[Hashable, PreparedInputs | None]] = {}
        self.finest = 0

    def visit(
        self, indices: list[int], group_if_needed: Callable[[int, str, Sizes], int | None]
    ) -> list[tuple[int, str, Sizes, str]]:
        """Read those entries, and prepare the ones that are needed.

        Returns the index, the key and the sizes of each, and its confounder's checksum.
        """
        visits = []
        try:
            for index in self._run.bar("preparing", "layer", iterable=indices) if indices else []:
                visits.append(self._visit(index, partial(group_if_needed, index)))
            for batch in list(self._waiting):
                self._start(batch)
        finally:
            # A store keeps what was under way when an entry could not be read.
            self._collect()
        return visits

    def _visit(
        self, index: int, group_if_needed: Callable[[str, Sizes], int | None]
    ) -> tuple[int, str, Sizes, str]:
        entry, plan = self._run.request.entries[index], self._plan
        data, sizes = self._placement.together(lambda: self._read(entry))
        inputs = self._checksums.get(entry.inputs.origin, "")
        key = (
            key_for(plan.measure, plan.precision, sizes, data, inputs)
            if self._run.store
            else str(index)
        )
        started = (job.key for jobs in (self._running, *self._waiting.values()) for job in jobs)
        if key not in started and (group := group_if_needed(key, sizes)) is not None:
            self._enqueue(_Job(entry, key, sizes, group), data)
        return index, key, sizes, inputs

    def _read(self, entry: Entry) -> tuple[Checked, Sizes]:
        source, origin = entry.inputs, entry.inputs.origin
        if origin not in self._inputs:
            # Only one raw confounder is in memory at a time.
            self._inputs = {k: z for k, z in self._inputs.items() if k in self._confounders}
            self._inputs[origin] = given = source.read()
            if self._run.store and not (source.is_in_memory and origin in self._checksums):
                self._checksums[origin] = confounder_checksum(
                    self._plan.measure, given, source.name
                )
        data, sizes = self._run.inspector.inspect(entry, entry.data.read(), self._inputs[origin])
        if self._plan.ways and not self._plan.fits(sizes):
            raise TooRough(entry.data.name)
        self._plan.check(entry.data.name, *sizes)
        return data, sizes

    def _enqueue(self, job: _Job, data: Checked) -> None:
        plan, origin = self._plan, job.entry.inputs.origin
        padded = next((p for p in plan.widths if p >= job.sizes.p), None)
        sizes = job.sizes._replace(p=padded or job.sizes.p)
        batch_size = plan.batch_size(sizes)
        self._layers.cache.make_room(plan.cache_bytes(batch_size * plan.needed_bytes(*sizes)))
        self._uses_left[origin] -= 1
        own = None if origin in self._confounders else self._own_confounder(job.entry.inputs)

        item = _filled_up(self._load(data, job.entry.data), padded), own
        leaves, structure = jax.tree.flatten(item)
        batch = origin if own is None else None, structure, *((a.shape, a.dtype) for a in leaves)
        self._waiting[batch][job] = item
        is_full = len(self._waiting[batch]) >= batch_size * self._placement.devices
        is_last = not self._uses_left[origin]
        for other in list(self._waiting):
            if (is_full and other == batch) or (is_last and other[0] == origin):
                self._start(other)
        held = {batch: _bytes([*jobs.values()]) for batch, jobs in self._waiting.items()}
        while sum(held.values()) > plan.waiting_bytes / 2 * self._placement.devices:
            self._start(largest := max(held, key=held.__getitem__))
            del held[largest]
        if is_last:
            self._confounders.take(origin)
            del self._inputs[origin]

    def _own_confounder(self, source: Source) -> Any:
        """One that serves a single entry is prepared with it. Any other is prepared now."""
        origin = source.origin
        inputs = checks.confounder(self._plan.measure, self._inputs[origin], source.name)
        if not isinstance(inputs, PreparedInputs | None):
            self._inputs[origin] = map_members(lambda z: placeholder(z.shape, z.dtype), inputs)
            inputs = self._load(inputs, source)
            if not self._uses_left[origin]:
                return inputs
        self._confounders.make_room()
        self._confounders.put(origin, self._placement.prepare_inputs(inputs))
        return None

    def _load(self, value: Any, source: Source) -> Any:
        loaded = map_named(self._placement.load, value, source.name)
        # A lazy mapping may write its next value into the same buffer.
        return loaded if source.is_in_memory else jax.tree.map(_own_copy, loaded)

    def _start(self, batch: tuple) -> None:
        jobs, origin = self._waiting.pop(batch), batch[0]
        jax.block_until_ready([value for value, _ in self._running.values()])
        if origin is not None and origin not in self._confounders.held:
            self._confounders.make_room()
            self._confounders.put(origin, self._confounders[origin])
        shared = self._confounders.held.get(origin)
        prepare = partial(self._placement.prepare, list(jobs.values()), shared)
        values = with_threads_for(self._plan.way, prepare)
        self._collect()
        for (job, (x, _)), value in zip(jobs.items(), values, strict=True):
            # An approximation may have to prepare the layer again.
            self._running[job] = value, x if self._plan.ways else None

    def _collect(self) -> None:
        """Wait for the entries that are being prepared, and keep them."""
        running, self._running = self._running, {}
        for job, (value, x) in running.items():
            if self._plan.ways:
                value = refine(value, self._plan.ways[1:], partial(self._prepare_finer, job, x))
                if is_too_rough(value).any():
                    raise TooRough(job.entry.data.name)
            self._layers.put(job.key, value, job.sizes, job.group)

    def _prepare_finer(self, job: _Job, x: Checked, way: Approximation) -> Prepared:
        """One layer again, on one device, with more of its confounder's directions."""
        plan, source = replace(self._plan, ways=(way,)), job.entry.inputs
        if not plan.fits(job.sizes):
            raise TooRough(job.entry.data.name)
        self._layers.cache.make_room(plan.cache_bytes(plan.needed_bytes(*job.sizes)))
        self.finest = max(self.finest, self._plan.ways.index(way))
        alone = Spread(plan, Hosts(self._placement.hosts.local[:1]))
        if way not in self._finer_inputs or self._finer_inputs[way][0] != source.origin:
            inputs = self._load(checks.confounder(plan.measure, source.read(), source.name), source)
            self._finer_inputs[way] = source.origin, alone.prepare_inputs(inputs)
        shared = self._finer_inputs[way][1]
        return with_threads_for(way, partial(alone.prepare, [(x, None)], shared))[0]


def _filled_up(x: Checked, columns: int | None) -> Checked:
    if columns is None:
        return x
    flat, xp = x.reshape(len(x), -1), library(x)
    return xp.pad(flat, ((0, 0), (0, columns - width(x)))) if columns > width(x) else flat


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _own_copy(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else np.array(leaf)
