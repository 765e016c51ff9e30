"""The records of a store: its scores, and the labels of its sweeps."""

import errno
import json
import time

import numpy as np

from jdsim.core.checksum import checksum
from jdsim.core.files import STORE_MARKER
from jdsim.core.grid import Grid, Label
from jdsim.core.measure import Measure
from jdsim.core.options import unkeyed_option
from jdsim.sweeps.store.keys import program_of
from jdsim.sweeps.store.place import Place, Where
from jdsim.sweeps.store.table import Record

FORMAT = 1


class Store:
    """Records are written once and named by their content, so writers need no lock."""

    def __init__(self, where: Where) -> None:
        self.place = Place(where)
        # Prepared values are a cache: a release that lays them out anew takes another folder.
        self.prepared = self.place / "prepared-1"
        if self.place.is_file():
            raise NotADirectoryError(f"{self.place} is a file, but a store is a folder.")
        marker = self.place / STORE_MARKER
        self._marked = _parse(marker, marker.read() or b"") is not None
        self._refusal: OSError | None = None

    def begin(self) -> list[Record]:
        """Make the store if it is new, and return the scores that it holds."""
        scores = self.records("scores")
        if not self._marked:
            # Without its marker, only a store's records tell whether it has a newer format.
            self.records("sweeps")
            with (self.place / STORE_MARKER).writing() as path:
                path.write_text(json.dumps({"format": FORMAT}))
            self._marked = True
        return scores

    def write(self, kind: str, record: Record) -> None:
        if self._refusal:
            raise self._refusal
        text = json.dumps({"format": FORMAT, **record}, allow_nan=False).encode()
        with (self.place / kind / _file_name(text)).writing() as path:
            path.write_bytes(text)

    def records(self, kind: str) -> list[Record]:
        """Those that are whole. A damaged one is passed over, so its work is done again."""
        folder = self.place / kind
        files = folder.read_all(".json").items()
        parsed = (_parse(folder / name, text) for name, text in files if name == _file_name(text))
        return [record for record in parsed if record]

    def write_labels(
        self,
        measure: Measure,
        grid: Grid,
        x_keys: list[str],
        y_keys: list[str],
        attrs: dict,
        dtype: str,
        confounders: list[str],
        precision: str | float,
    ) -> None:
        sides = {
            name: [[_plain(label), key] for label, key in zip(labels, keys, strict=True)]
            for name, labels, keys in (("x", grid.x, x_keys), ("y", grid.y, y_keys))
        }
        match = list(map(_plain, grid.match)) if isinstance(grid.match, tuple) else grid.match
        # Never earlier than a record that is already there, whatever the clocks say.
        order = max([time.time_ns() // 1000, *(r["order"] + 1 for r in self.records("sweeps"))])
        record = {
            "order": order,
            "attrs": attrs,
            "dtype": dtype,
            "match": match,
            "precision": precision,
            "program": program_of(measure),
        }
        record["inputs"] = checksum(" ".join(confounders))
        try:
            self.write("sweeps", record | sides)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise
            # A read-only store serves what it holds. The error waits until there is a new score.
            self._refusal = error


def _file_name(text: bytes) -> str:
    return f"{checksum(text)}.json"


def _parse(file: Place, text: bytes) -> Record | None:
    """The record in a file's text, or None if that is damaged."""
    try:
        record = json.loads(text)
        version = record["format"]
    except (ValueError, KeyError, TypeError):
        return None
    if version != FORMAT:
        raise ValueError(
            f"{file} has format {version}, from a newer jdsim: this one reads up to {FORMAT}. "
            "Upgrade jdsim, or use another folder."
        )
    return record


def check_storable(measure: Measure, grid: Grid) -> None:
    if (option := unkeyed_option(measure)) is not None:
        what = "kernel function" if callable(option) else type(option).__name__
        raise ValueError(
            f"a store cannot tell one {what} from another, and might return stale scores. Use "
            "options that are numbers, text, None or tuples, as with kernel='precomputed', or "
            "leave store out."
        )
    for label in grid.x + grid.y:
        _plain(label)


def _plain(label: Label) -> list[str | int | float]:
    names = [name.item() if isinstance(name, np.generic) else name for name in label]
    for name in names:
        if not isinstance(name, str | int | float):
            raise TypeError(f"a store keeps names that are text or numbers, but one is {name!r}.")
    return names  # type: ignore[return-value]
