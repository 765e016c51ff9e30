"""Read this host's entries one at a time, and put their prepared values on the shelf."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.core import checks
from jdsim.core.arguments import Checked, Data, check_same_rows, width
from jdsim.core.confounders import map_members, map_named
from jdsim.core.costs import Sizes
from jdsim.core.data_checks import library
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared, PreparedInputs
from jdsim.core.row_labels import RowLabels
from jdsim.measures.approximate import StandIn, is_too_rough, refine, with_threads_for
from jdsim.sweeps.entries import Entry
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.keys import key_for
from jdsim.sweeps.placement import Placement, Spread
from jdsim.sweeps.programs import Item
from jdsim.sweeps.shelf import Shelf
from jdsim.sweeps.sources import Source, digest, stand_in, to_disk


class TooRough(Exception):
    """No stand-in can hold the entry of this name to the precision, so the sweep must be exact."""


class Inspector:
    """Checks entries, from their data or their previews, and that all have the same rows."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._labels = RowLabels()
        self._first: dict[str, tuple[int, ...]] = {}

    def inspect(self, entry: Entry, data: Data, inputs: Data) -> tuple[Checked, Sizes]:
        given = checks.Operand(entry.data.name, data, entry.inputs.name, inputs)
        (checked,), mask = checks.shapes(self._measure, [given], None, self._labels)
        if mask is not None:
            raise ValueError(
                f"{entry.inputs.name} was prepared with a mask. Select the rows first."
            )
        self._first = self._first or {checked.name: checked.data.shape}
        check_same_rows(self._first | {checked.name: checked.data.shape})
        return checked.data, checks.sizes_of(checked.data, checked.inputs)

    def sizes(self, entry: Entry, data: Data) -> Sizes:
        """A lazy confounder is taken to have the entry's own shape."""
        inputs = data if entry.inputs.is_opaque else entry.inputs.preview
        return self.inspect(entry, data, inputs)[1]


@dataclass
class _Confounder:
    # As it was read and, once it is prepared, only its shape.
    given: Data
    digest: str
    is_prepared: bool = False
    on_devices: PreparedInputs | None = None
    # Brings it back from disk, if it had to make room.
    reload: Callable[[], PreparedInputs] | None = None


class _Job(NamedTuple):
    """What the shelf needs to know of an entry."""

    entry: int
    key: str
    sizes: Sizes
    group: Hashable


class Preparer:
    """Entries of one shape wait until each device has a batch. The next are read meanwhile."""

    def __init__(
        self,
        entries: dict[int, Entry],
        placement: Placement,
        shelf: Shelf,
        inspector: Inspector,
        scratch: Path,
        *,
        by_content: bool,
    ) -> None:
        self._entries, self._placement, self._shelf = entries, placement, shelf
        self._plan, self._inspector = placement.plan, inspector
        self._scratch, self._by_content = scratch, by_content
        self._uses_left = Counter(entry.inputs.origin for entry in entries.values())
        self._confounders: dict[Hashable, _Confounder] = {}
        self._digests: dict[Hashable, str] = {}
        # By the origin of their shared confounder, if any, and by their shapes.
        self._waiting: dict[tuple, dict[_Job, Item]] = defaultdict(dict)
        self._running: dict[_Job, tuple[Prepared, Any]] = {}
        # The latest confounder of each finer way, and the place among the ways of the finest used.
        self._finer_inputs: dict[tuple[StandIn, Hashable], PreparedInputs | None] = {}
        self.finest = 0

    def visit(
        self, index: int, group_if_needed: Callable[[str, Sizes], Hashable | None]
    ) -> tuple[str, Sizes, str]:
        """Read an entry, and prepare it if it is needed. Returns its key, sizes and confounder."""
        entry = self._entries[index]
        confounder, data, sizes = self._placement.together(lambda: self._read(entry))
        key = str(index)
        if self._by_content:
            digests = digest(data), confounder.digest
            key = key_for(self._plan.measure, self._plan.precision, sizes, *digests)
        started = (job.key for jobs in (self._running, *self._waiting.values()) for job in jobs)
        if key not in started and (group := group_if_needed(key, sizes)) is not None:
            self._enqueue(_Job(index, key, sizes, group), entry, data, confounder)
        return key, sizes, confounder.digest

    def flush(self) -> None:
        for batch in list(self._waiting):
            self._start(batch)
        self.shelve()

    def _read(self, entry: Entry) -> tuple[_Confounder, Checked, Sizes]:
        source = entry.inputs
        if source.origin not in self._confounders:
            # Only one raw confounder is in memory at a time.
            self._confounders = {k: c for k, c in self._confounders.items() if c.is_prepared}
            given = source.read()
            if self._by_content and not (source.is_in_memory and source.origin in self._digests):
                checked = checks.confounder(self._plan.measure, given, source.name)
                self._digests[source.origin] = "" if checked is None else digest(checked)
            digested = self._digests.get(source.origin, "")
            self._confounders[source.origin] = _Confounder(given, digested)
        confounder = self._confounders[source.origin]
        data, sizes = self._inspector.inspect(entry, entry.data.read(), confounder.given)
        if self._plan.ways and not self._plan.fits(sizes):
            raise TooRough(entry.data.name)
        self._plan.check(entry.data.name, *sizes)
        return confounder, data, sizes

    def _enqueue(self, job: _Job, entry: Entry, data: Checked, confounder: _Confounder) -> None:
        padded = next((p for p in self._plan.widths if p >= job.sizes.p), None)
        sizes = job.sizes._replace(p=padded or job.sizes.p)
        batch_size = self._plan.batch_size(sizes)
        self._shelf.make_room(batch_size * self._plan.needed_bytes(*sizes))
        origin, own = entry.inputs.origin, None
        self._uses_left[origin] -= 1
        if not confounder.is_prepared:
            checked = checks.confounder(self._plan.measure, confounder.given, entry.inputs.name)
            is_raw = not isinstance(checked, PreparedInputs | None)
            loaded = self._load(checked, entry.inputs) if is_raw else checked
            # A confounder of one entry alone is prepared with it, on that entry's device.
            if is_raw and not self._uses_left[origin]:
                own = loaded
            else:
                self._put_away()
                confounder.on_devices = self._placement.prepare_inputs(loaded)
                confounder.given = map_members(_shape_only, checked) if is_raw else checked
                confounder.is_prepared = True

        item = _filled_up(self._load(data, entry.data), padded), own
        leaves, structure = jax.tree.flatten(item)
        batch = origin if own is None else None, structure, *((a.shape, a.dtype) for a in leaves)
        self._waiting[batch][job] = item
        is_full = len(self._waiting[batch]) >= batch_size * self._placement.devices
        is_last = own is None and not self._uses_left[origin]
        for other in list(self._waiting):
            if (is_full and other == batch) or (is_last and other[0] == origin):
                self._start(other)
        held = {batch: _bytes([*jobs.values()]) for batch, jobs in self._waiting.items()}
        while sum(held.values()) > self._plan.waiting_bytes / 2 * self._placement.devices:
            self._start(largest := max(held, key=held.__getitem__))
            del held[largest]
        if not self._uses_left[origin]:
            del self._confounders[origin]

    def _load(self, value: Any, source: Source) -> Any:
        loaded = map_named(self._placement.load, value, source.name)
        # A lazy mapping may write its next value into the same buffer.
        return loaded if source.is_in_memory else jax.tree.map(_own_copy, loaded)

    def _start(self, batch: tuple) -> None:
        jobs, shared = self._waiting.pop(batch), None
        jax.block_until_ready([value for value, _ in self._running.values()])
        if confounder := self._confounders.get(batch[0]):
            if confounder.on_devices is None and confounder.reload:
                self._put_away()
                confounder.on_devices = confounder.reload()
            shared = confounder.on_devices
        prepare = partial(self._placement.prepare, list(jobs.values()), shared)
        values = with_threads_for(self._plan.way, prepare)
        self.shelve()
        for (job, (x, _)), value in zip(jobs.items(), values, strict=True):
            # A stand-in may have to prepare the layer again.
            self._running[job] = value, x if self._plan.ways else None

    def shelve(self) -> None:
        """Wait for the entries that are being prepared, and put them on the shelf."""
        running, self._running = self._running, {}
        for job, (value, x) in running.items():
            if self._plan.ways:
                value = refine(value, self._plan.ways[1:], partial(self._prepare_finer, job, x))
                if is_too_rough(value).any():
                    raise TooRough(self._entries[job.entry].data.name)
            self._shelf.put(job.key, value, job.sizes, job.group)

    def _prepare_finer(self, job: _Job, x: Checked, way: StandIn) -> Prepared:
        """One layer again, on one device, with more of its confounder's directions."""
        plan, entry = replace(self._plan, ways=(way,)), self._entries[job.entry]
        if not plan.fits(job.sizes):
            raise TooRough(entry.data.name)
        self._shelf.make_room(plan.needed_bytes(*job.sizes))
        self.finest = max(self.finest, self._plan.ways.index(way))
        alone, source = Spread(plan, Hosts(self._placement.hosts.local[:1])), entry.inputs
        if (way, source.origin) not in self._finer_inputs:
            self._finer_inputs = {k: z for k, z in self._finer_inputs.items() if k[0] != way}
            inputs = checks.confounder(plan.measure, source.read(), source.name)
            self._finer_inputs[way, source.origin] = alone.prepare_inputs(
                self._load(inputs, source)
            )
        shared = self._finer_inputs[way, source.origin]
        return with_threads_for(way, partial(alone.prepare, [(x, None)], shared))[0]

    def _put_away(self) -> None:
        """Before another prepared confounder comes, send those that exceed their share to disk."""
        kept = [c for c in self._confounders.values() if c.on_devices is not None]
        share = self._plan.waiting_bytes / 2 * self._plan.shards
        while _bytes([c.on_devices for c in kept]) > share:
            last = kept.pop()
            last.reload = last.reload or to_disk(last.on_devices, self._scratch)
            last.on_devices = None


def _filled_up(x: Checked, columns: int | None) -> Checked:
    if columns is None:
        return x
    flat, xp = x.reshape(len(x), -1), library(x)
    return xp.pad(flat, ((0, 0), (0, columns - width(x)))) if columns > width(x) else flat


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _shape_only(array: Checked) -> np.ndarray:
    return stand_in(array.shape, array.dtype)


def _own_copy(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else np.array(leaf)
