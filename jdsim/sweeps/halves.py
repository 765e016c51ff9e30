"""A sweep's entries on half of their rows, with each of the user's arrays made only once."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Int

from jdsim.measures.arguments import Checked, Data, as_rows
from jdsim.measures.base import Measure
from jdsim.sweeps.draws import check_halvable, check_raw
from jdsim.sweeps.entries import Entry, Request
from jdsim.sweeps.sources import Source, identity, stand_in


def rereadable(request: Request, folder: Path) -> Request:
    """The same entries, checked for halving. Those not in memory wait in `folder` once read."""
    paths = (folder / f"entry-{number}" for number in itertools.count())
    return _with_sources(request, lambda source: _rereadable(source, next(paths)))


def on_rows(request: Request, measure: Measure, rows: Int[np.ndarray, " half"]) -> Request:
    """The same entries on those rows alone."""

    def restrict(source: Source) -> Source:
        def read() -> Checked:
            return measure._take_rows(source.read(), rows)

        if source.is_opaque:
            return replace(source, read=read)
        like = as_rows(source.preview, source.name)
        others = rows.shape if measure._precomputed else like.shape[1:]
        return Source(source.name, read, stand_in((len(rows), *others), like.dtype))

    return _with_sources(request, restrict)


def _rereadable(source: Source, path: Path) -> Source:
    def check(value: Data) -> Checked:
        check_raw(source.name, value)
        array = as_rows(value, source.name)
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
            reread = _write(np.asarray(array), path)
        return array

    if not source.is_opaque:
        check(source.preview)
    return replace(source, read=read)


def _write(array: np.ndarray, path: Path) -> Callable[[], np.ndarray]:
    """Raw bytes, since `.npy` has no bfloat16. Each read maps them anew, so no file stays open."""
    array.tofile(path)
    dtype, shape = array.dtype, array.shape
    return lambda: np.memmap(path, dtype, "r", shape=shape)


def _with_sources(request: Request, change: Callable[[Source], Source]) -> Request:
    """Entries that shared a confounder still share it."""
    confounders = {identity(entry.inputs): entry.inputs for entry in request.entries}
    changed = {
        key: change(source) if source.is_opaque or source.preview is not None else source
        for key, source in confounders.items()
    }
    entries = [Entry(e.label, change(e.data), changed[identity(e.inputs)]) for e in request.entries]
    return request._replace(entries=entries)
