"""A sweep's entries on half of their rows, with each of the user's arrays made only once."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jdsim.core.arguments import Checked, Data
from jdsim.core.draws import check_halvable, check_raw
from jdsim.core.measure import Measure
from jdsim.core.row_labels import RowLabels
from jdsim.storage.sources import Source, stand_in, to_disk, together
from jdsim.sweeps.entries import Entry, Request


def rereadable(request: Request, measure: Measure, labels: RowLabels, folder: Path) -> Request:
    """The same entries, checked for halving. Those not in memory wait in `folder` once read."""
    return _with_sources(request, lambda source: _rereadable(source, measure, labels, folder))


def on_rows(request: Request, measure: Measure, rows: Int[np.ndarray, " half"]) -> Request:
    """The same entries on those rows alone."""

    def restrict(source: Source) -> Source:
        def read() -> Checked:
            return measure.data_kind.take_rows(source.read(), rows)

        if source.is_opaque:
            return replace(source, read=read)
        like = measure.data_kind.accept(source.preview, source.name)
        others = rows.shape if measure.data_kind.is_square else like.shape[1:]
        return replace(source, read=read, preview=stand_in((len(rows), *others), like.dtype))

    return _with_sources(request, restrict)


def _rereadable(source: Source, measure: Measure, labels: RowLabels, folder: Path) -> Source:
    def check(value: Data) -> Checked:
        check_raw(source.name, value)
        labels.check(value, source.name, square=measure.data_kind.is_square)
        array = measure.data_kind.accept(value, source.name)
        check_halvable(source.name, len(array))
        return array

    reread: Callable[[], Data] | None = None

    def read() -> Checked:
        nonlocal reread
        if reread:
            return check(reread())
        value = source.read()
        array = check(value)
        if value is source.preview or isinstance(value, np.memmap):
            reread = source.read
        else:
            reread = to_disk(np.asarray(array), folder)
        return array

    if not source.is_opaque:
        check(source.preview)
    return replace(source, read=read)


def _with_sources(request: Request, change: Callable[[Source], Source]) -> Request:
    """Entries that shared a confounder still share it, and so do `Confounders` their members."""
    singles = (one for entry in request.entries for one in entry.inputs.members or [entry.inputs])
    distinct = {one.origin: one for one in singles if one.is_opaque or one.preview is not None}
    changed = {origin: change(one) for origin, one in distinct.items()}

    def confounder(old: Source) -> Source:
        new = [changed.get(one.origin, one) for one in old.members or [old]]
        return together(old.name, new) if old.members else new[0]

    entries = [Entry(e.label, change(e.data), confounder(e.inputs)) for e in request.entries]
    return request._replace(entries=entries)
