"""A folder of finished work. Its format is described in docs/store.md."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from jdsim.core.measure import Measure
from jdsim.core.options import options, unkeyed_option
from jdsim.storage.atomic import replacing
from jdsim.storage.grid import Grid, Label

FORMAT = 1
_MARKER = "jdsim-store.json"

Record = dict[str, Any]


class Store:
    """Records are written once and named by their content, so writers need no lock."""

    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder = Path(folder)
        # Prepared values are a cache: a release that lays them out anew takes another folder.
        self.prepared = self.folder / "prepared-1"
        if self.folder.exists() and not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is a file, but a store is a folder.")
        self._marked = self._parse(self.folder / _MARKER) is not None

    def begin(self) -> list[Record]:
        """Make the store if it is new, and return the scores that it holds."""
        scores = list(self.records("scores"))
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self._marked:
            with replacing(self.folder / _MARKER) as path:
                path.write_text(json.dumps({"format": FORMAT}))
        for name in ("scores", "sweeps"):
            (self.folder / name).mkdir(exist_ok=True)
        return scores

    def write(self, kind: str, record: Record) -> None:
        text = json.dumps({"format": FORMAT, **record}, allow_nan=False).encode()
        with replacing(self.folder / kind / f"{hashlib.sha256(text).hexdigest()}.json") as path:
            path.write_bytes(text)

    def records(self, kind: str) -> Iterator[Record]:
        for path in sorted((self.folder / kind).glob("*.json")):
            if record := self._parse(path, checksum=path.stem):
                yield record

    def _parse(self, path: Path, checksum: str | None = None) -> Record | None:
        """The file's record, or None if it is missing or damaged."""
        try:
            text = path.read_bytes()
            record = json.loads(text)
            version = int(record["format"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if version > FORMAT:
            raise ValueError(
                f"{path} has format {version}, from a newer jdsim: this one reads up to {FORMAT}. "
                "Upgrade jdsim, or use another folder."
            )
        return record if checksum in (None, hashlib.sha256(text).hexdigest()) else None

    def write_labels(
        self,
        grid: Grid,
        x_keys: list[str],
        y_keys: list[str],
        attrs: dict,
        dtype: str,
        confounders: list[str],
        precision: str,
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
        }
        record["inputs"] = hashlib.sha256(" ".join(confounders).encode()).hexdigest()
        self.write("sweeps", record | sides)


def key_for(measure: Measure, precision: str, dtype: np.dtype, *digests: str) -> str:
    """The name of a prepared representation, from all that decides its scores."""
    marks = [] if precision == "exact" else [precision]
    text = json.dumps([options(measure), dtype.name, *digests, *marks], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def folder_of_half(folder: str | os.PathLike, rows: Int[np.ndarray, " half"]) -> Path:
    """A half-sample has a store of its own, so that it never joins the scores of all rows."""
    return Path(folder, "halves", hashlib.sha256(rows.astype("<i8").tobytes()).hexdigest())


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


def is_store(path: Path) -> bool:
    return (path / _MARKER).is_file()
