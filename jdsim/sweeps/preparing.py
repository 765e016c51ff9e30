"""Read this host's entries one at a time, and put their prepared values on the shelf."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.measures import checks
from jdsim.measures.arguments import Checked, Data, as_array, check_same_rows, width, working_dtype
from jdsim.measures.base import Measure
from jdsim.measures.prepared import PreparedInputs
from jdsim.sweeps.entries import Entry
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.shelf import Shelf
from jdsim.sweeps.sources import Source, digest, identity
from jdsim.sweeps.store import key_for


class Sizes(NamedTuple):
    n: int
    p: int
    p0: int
    itemsize: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"f{self.itemsize}")


class Inspector:
    """Checks entries, from their data or their previews, and that all have the same rows."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._first: dict[str, tuple[int, ...]] = {}

    def inspect(self, entry: Entry, data: Data, inputs: Data) -> tuple[Checked, Sizes]:
        given = checks.Side(entry.data.name, data, entry.inputs.name, inputs)
        (side,), mask = checks.shapes(self._measure, [given], None)
        if mask is not None:
            raise ValueError(
                f"{entry.inputs.name} was prepared with a mask. Select the rows first."
            )
        self._first = self._first or {side.name: side.data.shape}
        check_same_rows(self._first | {side.name: side.data.shape})
        arrays = [a for a in (side.data, side.inputs) if hasattr(a, "dtype")]
        itemsize = max(working_dtype(array).itemsize for array in arrays)
        sizes = Sizes(len(side.data), width(side.data), width(side.inputs), itemsize)
        return side.data, sizes


class _Inputs:
    """A confounder that has been read. It is hashed and prepared only if that is asked for."""

    def __init__(self, source: Source, placement: Placement) -> None:
        self.source, self._placement = source, placement
        value = source.read()
        is_array = value is not None and not isinstance(value, PreparedInputs)
        self.value = as_array(value, source.name) if is_array else value

    @cached_property
    def digest(self) -> str:
        return "" if self.value is None else digest(self.value)

    def load(self) -> Any:
        if self.value is None or isinstance(self.value, PreparedInputs):
            return self.value
        return self._placement.load(self.value, self.source.name)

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
        self._uses = Counter(identity(entry.inputs) for entry in entries.values())
        self._counts = Counter(
            np.shape(entry.data.preview) for entry in entries.values() if not entry.data.is_opaque
        )
        self._inputs: _Inputs | None = None
        self._waiting: dict[Hashable, dict[str, tuple[Any, Any]]] = defaultdict(dict)
        self._batches: dict[Hashable, int] = {}
        self._compiled: set[Hashable] = set()

    def visit(self, index: int, is_needed: Callable[[str], bool]) -> tuple[str, Sizes]:
        """Read an entry, and prepare it if its key is needed and is not on the shelf."""
        entry = self._entries[index]
        inputs = self._read_inputs(entry.inputs)
        data, sizes = self._inspector.inspect(entry, entry.data.read(), inputs.value)
        self._plan.check(entry.data.name, *sizes)
        key = str(index)
        if self._by_content:
            key = key_for(self._plan.measure, sizes.dtype, digest(data), inputs.digest)
        waiting = any(key in batch for batch in self._waiting.values())
        if is_needed(key) and not waiting and not self._shelf.find(key):
            self._enqueue(key, entry, data, inputs, sizes)
        return key, sizes

    def flush(self) -> None:
        for group in list(self._waiting):
            self._prepare(group)

    def _read_inputs(self, source: Source) -> _Inputs:
        if self._inputs is None or identity(self._inputs.source) != identity(source):
            if self._inputs is not None and self._is_shared(self._inputs):
                self.flush()
            self._inputs = None
            self._inputs = _Inputs(source, self._placement)
        return self._inputs

    def _is_shared(self, inputs: _Inputs) -> bool:
        """If not, it is batched with its one entry, so that all devices have work."""
        is_raw = inputs.value is not None and not isinstance(inputs.value, PreparedInputs)
        return not is_raw or self._uses[identity(inputs.source)] > 1

    def _enqueue(
        self, key: str, entry: Entry, data: Checked, inputs: _Inputs, sizes: Sizes
    ) -> None:
        own = None if self._is_shared(inputs) else inputs.load()
        item = self._placement.load(data, entry.data.name), own
        group = own is None, *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(item))
        lanes = self._placement.lanes
        self._batches.setdefault(
            group, self._plan.batch(self._counts[data.shape] or 1, lanes, *sizes)
        )
        self._waiting[group][key] = item
        if len(self._waiting[group]) == self._batches[group] * lanes:
            self._prepare(group)
        else:
            # A lazy mapping may write its next value into the same buffer.
            self._waiting[group][key] = jax.tree.map(lambda leaf: leaf.copy(), item)
        while (
            self._waiting
            and sum(map(self._bytes, self._waiting)) > self._plan.waiting_bytes * lanes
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
            self._batches[group] = -(-len(items) // self._placement.lanes)
            self._compiled.add(group)
        shared = self._inputs.prepared if items[0][1] is None else None
        prepared = self._placement.prepare(items, shared, self._batches[group])
        for key, value in zip(batch, prepared, strict=True):
            self._shelf.put(key, value)
