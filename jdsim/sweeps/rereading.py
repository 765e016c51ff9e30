"""A sweep's entries for work that reads them more than once. Each is made only once."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jdsim.core.arguments import Data
from jdsim.core.prepared import PreparedInputs
from jdsim.sweeps.entries import Entry, Request
from jdsim.sweeps.sources import Source, to_disk, together

Accept = Callable[[Data, str], Data]


def rereadable(request: Request, accept: Accept, folder: Path) -> Request:
    """The same entries, which give what `accept` makes of each array and its name.

    Those that are neither in memory nor mapped from a file wait in `folder` once read. Entries that
    shared a confounder still share it, and so do `Confounders` their members.
    """
    singles = (one for entry in request.entries for one in entry.inputs.members or [entry.inputs])
    distinct = {one.origin: one for one in singles if one.is_opaque or one.preview is not None}
    changed = {origin: _rereadable(one, accept, folder) for origin, one in distinct.items()}

    def confounder(old: Source) -> Source:
        new = [changed.get(one.origin, one) for one in old.members or [old]]
        return together(old.name, new) if old.members else new[0]

    entries = [
        Entry(entry.label, _rereadable(entry.data, accept, folder), confounder(entry.inputs))
        for entry in request.entries
    ]
    return request._replace(entries=entries)


def _rereadable(source: Source, accept: Accept, folder: Path) -> Source:
    from_disk: Callable[[], Data] | None = None

    def read() -> Data:
        nonlocal from_disk
        if from_disk:
            return from_disk()
        value = source.read()
        # A mapping is no array, which the check of the whole entry says more clearly.
        if isinstance(value, PreparedInputs | Mapping):
            return value
        array = accept(value, source.name)
        if value is not source.preview and not _is_mapped(value):
            from_disk = to_disk(np.asarray(array), folder)
        return array

    return replace(source, read=read)


def _is_mapped(value: Data) -> bool:
    return isinstance(value, np.memmap) or (
        isinstance(value, np.ndarray) and _is_mapped(value.base)
    )
