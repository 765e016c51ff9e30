"""Read this host's entries one at a time, and put their prepared values on the shelf."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jdsim.core import checks
from jdsim.core.arguments import Checked, Data, check_same_rows, width, working_dtype
from jdsim.core.confounders import identity, map_named, members_of
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.core.row_labels import RowLabels
from jdsim.storage.sources import Source, digest, handle
from jdsim.storage.store import key_for
from jdsim.sweeps.entries import Entry
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.plan import Sizes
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


class _Inputs:
    """A confounder that has been read. It is hashed and prepared only if that is asked for."""

    def __init__(self, source: Source, placement: Placement) -> None:
        self.source, self._placement = source, placement
        self.given = value = source.read()
        self.is_raw = value is not None and not isinstance(value, PreparedInputs)
        self.value = checks.confounder(placement.plan.measure, value, source.name)

    @cached_property
    def digest(self) -> str:
        return "" if self.value is None else digest(self.value)

    def load(self) -> Any:
        if not self.is_raw:
            return self.value
        return map_named(self._placement.load, self.value, self.source.name)

    @cached_property
    def prepared(self) -> PreparedInputs | None:
        return self._placement.prepare_inputs(self.load())


class Preparer:
    """Equal shapes wait for each other, to be prepared in one batch. Nothing else is kept."""

    def __init__(
        self,
        entries: dict[int, Entry],
        placement: Placement,
        shelf: Shelf,
        inspector: Inspector,
        *,
        by_content: bool,
    ) -> None:
        self._entries, self._placement, self._shelf = entries, placement, shelf
        self._plan, self._inspector, self._by_content = placement.plan, inspector, by_content
        self._uses = Counter(identity(handle(entry.inputs)) for entry in entries.values())
        self._counts = Counter(
            np.shape(entry.data.preview) for entry in entries.values() if not entry.data.is_opaque
        )
        self._inputs: _Inputs | None = None
        self._waiting: dict[Hashable, dict[str, tuple[Any, Any]]] = defaultdict(dict)
        # The digest of each visited entry's confounder, which a store records.
        self.confounders: dict[int, str] = {}
        self._sizes: dict[str, Sizes] = {}
        self._batches: dict[Hashable, int] = {}
        self._compiled: set[Hashable] = set()

    def visit(self, index: int, is_needed: Callable[[str], bool]) -> tuple[str, Sizes]:
        """Read an entry, and prepare it if its key is needed and is not on the shelf."""
        entry = self._entries[index]
        self._change_inputs(entry.inputs)
        inputs, data, sizes = self._placement.together(lambda: self._read(entry))
        key = str(index)
        self.confounders[index] = inputs.digest if self._by_content else ""
        if self._by_content:
            key = key_for(self._plan.measure, sizes.dtype, digest(data), inputs.digest)
        waiting = any(key in batch for batch in self._waiting.values())
        if is_needed(key) and not waiting and not self._shelf.find(key, sizes):
            self._enqueue(key, entry, data, inputs, sizes)
        return key, sizes

    def flush(self) -> None:
        for group in list(self._waiting):
            self._prepare(group)

    def _change_inputs(self, source: Source) -> None:
        """Let go of the last confounder, unless it is this one too."""
        if self._inputs and identity(handle(self._inputs.source)) != identity(handle(source)):
            if self._is_shared(self._inputs):
                self.flush()
            self._inputs = None

    def _read(self, entry: Entry) -> tuple[_Inputs, Checked, Sizes]:
        self._inputs = self._inputs or _Inputs(entry.inputs, self._placement)
        data, sizes = self._inspector.inspect(entry, entry.data.read(), self._inputs.given)
        self._plan.check(entry.data.name, *sizes)
        return self._inputs, data, sizes

    def _is_shared(self, inputs: _Inputs) -> bool:
        """A confounder of one entry alone is prepared in that entry's batch, on its device."""
        return not inputs.is_raw or self._uses[identity(handle(inputs.source))] > 1

    def _enqueue(
        self, key: str, entry: Entry, data: Checked, inputs: _Inputs, sizes: Sizes
    ) -> None:
        own = None if self._is_shared(inputs) else inputs.load()
        item = self._placement.load(data, entry.data.name), own
        leaves, structure = jax.tree.flatten(item)
        group = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        self._sizes[key] = sizes
        devices = self._placement.devices
        self._batches.setdefault(
            group, self._plan.batch(self._counts[data.shape] or 1, devices, *sizes)
        )
        self._waiting[group][key] = item
        if len(self._waiting[group]) == self._batches[group] * devices:
            self._prepare(group)
        else:
            # A lazy mapping may write its next value into the same buffer.
            self._waiting[group][key] = jax.tree.map(_own_copy, item)
        while (
            self._waiting
            and sum(map(self._bytes, self._waiting)) > self._plan.waiting_bytes * devices
        ):
            self._prepare(max(self._waiting, key=self._bytes))

    def _bytes(self, group: Hashable) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self._waiting[group]))

    def _prepare(self, group: Hashable) -> None:
        assert self._inputs is not None
        batch = self._waiting.pop(group)
        items = list(batch.values())
        if group not in self._compiled:
            # The first batch fixes the size that later ones are padded to.
            self._batches[group] = -(-len(items) // self._placement.devices)
            self._compiled.add(group)
        shared = self._inputs.prepared if items[0][1] is None else None
        prepared = self._placement.prepare(items, shared, self._batches[group])
        for key, value in zip(batch, prepared, strict=True):
            self._shelf.put(key, value, self._sizes[key])


def _own_copy(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else leaf.copy()
