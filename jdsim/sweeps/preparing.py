"""Read this host's entries one at a time, and put their prepared values on the shelf."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.core import checks, engine
from jdsim.core.arguments import Checked, Data, check_same_rows, width, working_dtype
from jdsim.core.confounders import map_members, map_named, members_of
from jdsim.core.costs import Sizes
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared, PreparedInputs
from jdsim.core.row_labels import RowLabels
from jdsim.storage.sources import Source, digest, stand_in, to_disk
from jdsim.storage.store import key_for
from jdsim.sweeps import programs
from jdsim.sweeps.entries import Entry
from jdsim.sweeps.placement import Item, Placement
from jdsim.sweeps.shelf import Shelf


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
        arrays = [a for a in (checked.data, *members_of(checked.inputs)) if hasattr(a, "dtype")]
        itemsize = max(working_dtype(array).itemsize for array in arrays)
        sizes = Sizes(len(checked.data), width(checked.data), width(checked.inputs), itemsize)
        return checked.data, sizes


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

    key: str
    sizes: Sizes
    group: Hashable


class Preparer:
    """Entries of one shape wait until each device has one. The next are read while those run."""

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

    def visit(
        self, index: int, group_if_needed: Callable[[str, Sizes], Hashable | None]
    ) -> tuple[str, Sizes, str]:
        """Read an entry, and prepare it if it is needed. Returns its key, sizes and confounder."""
        entry = self._entries[index]
        confounder, data, sizes = self._placement.together(lambda: self._read(entry))
        key = str(index)
        if self._by_content:
            digests = digest(data), confounder.digest
            key = key_for(self._plan.measure, self._plan.precision, sizes.dtype, *digests)
        started = (job.key for jobs in (self._running, *self._waiting.values()) for job in jobs)
        if key not in started and (group := group_if_needed(key, sizes)) is not None:
            self._enqueue(_Job(key, sizes, group), entry, data, confounder)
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
        self._plan.check(entry.data.name, *sizes)
        return confounder, data, sizes

    def _enqueue(self, job: _Job, entry: Entry, data: Checked, confounder: _Confounder) -> None:
        self._shelf.make_room(job.sizes)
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

        item = self._load(data, entry.data), own
        leaves, structure = jax.tree.flatten(item)
        batch = origin if own is None else None, structure, *((a.shape, a.dtype) for a in leaves)
        self._waiting[batch][job] = item
        is_last = own is None and not self._uses_left[origin]
        for other in list(self._waiting):
            is_full = len(self._waiting[other]) == self._placement.devices
            if is_full or (is_last and other[0] == origin):
                self._start(other)
        sizes = {batch: _bytes([*jobs.values()]) for batch, jobs in self._waiting.items()}
        while sum(sizes.values()) > self._plan.waiting_bytes / 2 * self._placement.devices:
            self._start(largest := max(sizes, key=sizes.__getitem__))
            del sizes[largest]
        if not self._uses_left[origin]:
            del self._confounders[origin]

    def _load(self, value: Any, source: Source) -> Any:
        loaded = map_named(self._placement.load, value, source.name)
        # A lazy mapping may write its next value into the same buffer.
        return loaded if source.is_in_memory else jax.tree.map(_own_copy, loaded)

    def _start(self, batch: tuple) -> None:
        jobs, shared = self._waiting.pop(batch), None
        jax.block_until_ready(list(self._running.values()))
        if confounder := self._confounders.get(batch[0]):
            if confounder.on_devices is None and confounder.reload:
                self._put_away()
                confounder.on_devices = confounder.reload()
            shared = confounder.on_devices
        values = self._placement.prepare(list(jobs.values()), shared)
        rounds = self._plan.may_round and engine.can_round(self._plan.measure, values[0])
        started = [(value, programs.rounded(value) if rounds else None) for value in values]
        self.shelve()
        self._running = dict(zip(jobs, started, strict=True))

    def shelve(self) -> None:
        """Wait for the entries that are being prepared, and put them on the shelf."""
        running, self._running = self._running, {}
        for job, (value, short) in running.items():
            keeps_bound = short is not None and np.asarray(short[1]).all()
            self._shelf.put(job.key, short[0] if keeps_bound else value, job.sizes, job.group)

    def _put_away(self) -> None:
        """Before another prepared confounder comes, send those that exceed their share to disk."""
        kept = [c for c in self._confounders.values() if c.on_devices is not None]
        share = self._plan.waiting_bytes / 2 * self._plan.shards
        while _bytes([c.on_devices for c in kept]) > share:
            last = kept.pop()
            last.reload = last.reload or to_disk(last.on_devices, self._scratch)
            last.on_devices = None


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _shape_only(array: Checked) -> np.ndarray:
    return stand_in(array.shape, array.dtype)


def _own_copy(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else np.array(leaf)
