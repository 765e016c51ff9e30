"""Find the column of a table that holds the examples, and read its cells."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from jaxtyping import Int
from PIL import Image

from jdsim.comparing.media import Embedded
from jdsim.comparing.text_tables import Column, cell_type, read_text_table, tidy
from jdsim.io.table_columns import is_id

_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet"


def is_table(data: Any) -> bool:
    if isinstance(data, Path):
        return data.suffix.lower() in _SUFFIXES and not data.is_dir()
    is_dataset = hasattr(data, "with_format") and hasattr(data, "shape") and hasattr(data, "format")
    return is_dataset or isinstance(data, pandas.DataFrame)


class Table:
    """A file, a DataFrame or a Hugging Face `Dataset`. The last is read only where needed."""

    def __init__(self, data: Any, column: Column) -> None:
        is_file = isinstance(data, Path)
        self._name = str(data) if is_file else f"the {type(data).__name__}"
        # Paths in a table start from its own folder.
        self._folder = data.parent if is_file else Path()
        try:
            self._rows, self.gaps = _read(data, column) if is_file else (data, ())
        except UnicodeDecodeError:
            raise ValueError(f"{data} is not UTF-8. Save it as such, as by 'CSV UTF-8'.") from None
        except ValueError as error:
            raise ValueError(f"cannot read {data} as a table: {error}") from None

    def __len__(self) -> int:
        return len(self._rows)

    def choose(self, column: Column, inspected: Int[np.ndarray, " rows"]) -> Any:
        """The name of the column that was asked for, or else of the only one that fits."""
        sample = self._take(inspected)
        if not sample.columns.is_unique:
            raise ValueError(f"two columns of {self._name} have one name. Rename one of them.")
        contents = {name: _content(name, cells) for name, cells in sample.items()}
        listed = ", ".join(f"{name!r} ({content})" for name, content in contents.items())
        if column is None:
            fitting = [n for n in contents if contents[n] in ("text", "files", "images")]
            fitting = fitting or [name for name in contents if contents[name] == "labels"]
            if len(fitting) != 1:
                raise ValueError(
                    f"{self._name} has {len(fitting) or 'no'} columns of text, images or sound. "
                    f"Choose one with column= or --column. Its columns are {listed}."
                )
            return fitting[0]
        names = {str(place): name for place, name in enumerate(contents)}
        names |= {str(name): name for name in contents}
        if str(column) not in names or contents[names[str(column)]] in ("numbers", "other"):
            raise ValueError(
                f"{self._name} has no column {column!r} of text, images or sound. Its columns "
                f"are {listed}."
            )
        return names[str(column)]

    def cells(self, column: Any, numbers: Int[np.ndarray, " rows"]) -> list:
        cells = self._take(numbers)[column]
        are_files = _content(column, cells) == "files"
        places = (
            f"row {number + 1} of the column {column!r} of {self._name}" for number in numbers
        )
        return [self._example(*both, are_files) for both in zip(cells, places, strict=True)]

    def _take(self, numbers: Int[np.ndarray, " rows"]) -> pandas.DataFrame:
        if isinstance(self._rows, pandas.DataFrame):
            return self._rows.iloc[numbers]
        # In this format, images and sounds stay encoded.
        return self._rows.with_format("arrow")[numbers.tolist()].to_pandas()

    def _example(self, cell: Any, place: str, is_file: bool) -> Any:
        if _is_empty(cell):
            raise ValueError(f"{place} is empty. Fill it in, or remove that row.")
        if _is_stored_file(cell):
            cell, is_file = cell.get("bytes") or cell["path"], True
        if isinstance(cell, bytes):
            return Embedded(cell, place)
        if isinstance(cell, Image.Image | np.ndarray | Path):
            return cell
        return self._folder / cell.strip() if is_file else tidy(str(cell))


def _is_stored_file(cell: Any) -> bool:
    """As Hugging Face's data sets store an image or a sound."""
    return isinstance(cell, dict) and bool(cell.get("bytes") or cell.get("path"))


def _is_empty(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pandas.isna(cell) is True


def _content(title: Any, column: pandas.Series) -> str:
    """What a column holds, in one word."""
    if pandas.api.types.is_numeric_dtype(column):
        return "numbers"
    cells = [cell for cell in column if not _is_empty(cell)]
    first = cells[0] if cells else None
    if _is_stored_file(first) or isinstance(first, bytes | Path):
        return "files"
    if isinstance(first, Image.Image) or getattr(first, "ndim", 0) > 1:
        return "images"
    if len(texts := [cell for cell in cells if isinstance(cell, str)]) <= len(cells) / 2:
        return "other"
    types = list(map(cell_type, texts))
    if common := next((a for a in ("file", "number") if types.count(a) > len(cells) / 2), None):
        return f"{common}s"
    is_class = len(set(texts)) <= len(texts) / 2 and "sentence" not in types
    return "labels" if is_class or is_id(str(title)) else "text"


def _read(path: Path, column: Column) -> tuple[pandas.DataFrame, tuple[int, ...]]:
    if (suffix := path.suffix.lower()) == ".parquet":
        try:
            return pandas.read_parquet(path), ()
        except ImportError:
            raise ValueError("Parquet needs pyarrow: install jdsim's extra [data].") from None
    text = path.read_text(encoding="utf-8-sig").strip("\n")
    if not text.strip():
        raise ValueError("it is empty.")
    if "json" in suffix:
        # A .json file may also hold one record on each line.
        lines = text[0] != "[" and (suffix != ".json" or "\n{" in text)
        return pandas.read_json(io.StringIO(text), lines=lines, dtype=False), ()
    return read_text_table(text, "\t" if suffix == ".tsv" else "\t;,", column)
