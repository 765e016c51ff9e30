"""Check a sweep's entries against each other, and keep those that must be read again."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jdsim.core import checks
from jdsim.core.arguments import Checked, Data, check_same_rows
from jdsim.core.confounders import map_named
from jdsim.core.costs import Sizes
from jdsim.core.entries import Entry, Request
from jdsim.core.files import to_disk
from jdsim.core.groups import Groups, carried_groups
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.core.row_labels import RowLabels
from jdsim.core.sources import Source, together
from jdsim.linalg.devices import spans_hosts, to_numpy
from jdsim.sweeps.hosts import Hosts


class Inspector:
    """Checks entries, from their data or their previews, and that all have the same rows."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._labels = RowLabels()
        self._first: dict[str, tuple[int, ...]] = {}
        self._groups: dict[str, Any] = {}

    def inspect(self, entry: Entry, data: Data, inputs: Data) -> tuple[Checked, Sizes]:
        given = checks.Operand(entry.data.name, data, entry.inputs.name, inputs)
        (checked,), mask = checks.shapes(self._measure, [given], None, self._labels)
        if mask is not None:
            raise ValueError(
                f"{entry.inputs.name} was prepared with a mask. Select the rows first."
            )
        self._first = self._first or {checked.name: checked.data.shape}
        check_same_rows(self._first | {checked.name: checked.data.shape})
        self._note_groups(data, entry.data.name)
        map_named(self._note_groups, inputs, entry.inputs.name)
        return checked.data, checks.sizes_of(checked.data, checked.inputs)

    def sizes(self, entry: Entry, data: Data) -> Sizes:
        """A lazy confounder is taken to have the entry's own shape."""
        inputs = data if entry.inputs.is_opaque else entry.inputs.preview
        return self.inspect(entry, data, inputs)[1]

    def bare(self, value: Data, name: str) -> Checked:
        """The array alone. Its row labels are checked, and its groups remembered."""
        kind = self._measure.data_kind
        self._labels.check(value, name, square=kind.is_square)
        return kind.accept(self._note_groups(value, name), name)

    def groups(self, given: Data, n: int) -> Groups | None:
        """Those given, or else those that came with the arrays."""
        named = self._groups if given is None else {"groups": given}
        return None if given is False else Groups.agreed(named, n, self._labels)

    def _note_groups(self, value: Data, name: str) -> Data:
        if (groups := carried_groups(value)) is not None:
            self._groups[name] = groups
        return value


def read_once(
    request: Request, kept: Collection[int], inspector: Inspector, hosts: Hosts, folder: Path
) -> Request:
    """The same entries, of which this host can read the `kept` ones again, by itself, at no cost.

    Those that are computed on demand, or lie on several hosts, wait in `folder`. All hosts read
    all entries in step, since reading one may take them all.
    """
    sources = (source for index in kept for source in request.entries[index][1:])
    wanted = {one.origin for source in sources for one in source.members or [source]}
    done: dict[Hashable, Source] = {}

    def keep(source: Source, value: Data) -> Source:
        # A mapping is no array, which the check of the whole entry says more clearly.
        is_at_hand = source.is_in_memory or _is_mapped(value) or isinstance(value, Mapping)
        if is_at_hand and not spans_hosts(value):
            return source
        bare = value if isinstance(value, PreparedInputs) else inspector.bare(value, source.name)
        whole = jax.tree.map(to_numpy, bare)
        if source.origin not in wanted:
            return source
        return replace(source, read=to_disk(whole, folder), is_in_memory=False)

    def local(source: Source) -> Source:
        if source.members:
            return together(source.name, list(map(local, source.members)))
        if source.origin not in done:
            # All hosts learn of a failure before they wait for each other's parts.
            value = hosts.own(source.read)
            done[source.origin] = hosts.own(partial(keep, source, value))
        return replace(done[source.origin], name=source.name)

    entries = [Entry(e.label, local(e.data), local(e.inputs)) for e in request.entries]
    return request._replace(entries=entries, spans_hosts=False)


def _is_mapped(value: Data) -> bool:
    return isinstance(value, np.memmap) or (
        isinstance(value, np.ndarray) and _is_mapped(value.base)
    )
