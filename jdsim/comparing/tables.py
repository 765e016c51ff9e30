"""Find the column of a table that holds the examples, and read its cells."""

import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from jaxtyping import Int
from PIL import Image

from jdsim.comparing.media import IMAGES, SOUNDS, FileInCell
from jdsim.io.readers import Unsupported
from jdsim.io.table_columns import is_id
from jdsim.io.text_tables import WORDS, UnclearHeader, numbers_in, read_table

# A name, or a position from 0.
Column = str | int | None

_SUFFIXES = ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet"


def tidy(text: str) -> str:
    """Some programs save an accent apart from its letter, which tokenizers then cut differently."""
    return unicodedata.normalize("NFC", text.strip())


def gaps_in(is_filled: Sequence[bool]) -> tuple[int, ...]:
    """For each empty row between the examples, how many of them come before it."""
    counts = np.cumsum(is_filled)
    return tuple(counts[~np.array(is_filled) & (counts > 0) & (counts < counts[-1])].tolist())


def is_table(data: Any) -> bool:
    if isinstance(data, Path):
        return data.suffix.lower() in _SUFFIXES and not data.is_dir()
    is_dataset = hasattr(data, "with_format") and hasattr(data, "shape") and hasattr(data, "format")
    return is_dataset or isinstance(data, pandas.DataFrame)


class ExampleTable:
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
        except (ValueError, Unsupported) as error:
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
            return FileInCell(cell, place)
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
    if sum(text.strip().lower().endswith(IMAGES + SOUNDS) for text in texts) > len(cells) / 2:
        return "files"
    if numbers_in(np.array(texts, object))[1].sum() > len(cells) / 2:
        return "numbers"
    is_class = len(set(texts)) <= len(texts) / 2 and all(map(WORDS.fullmatch, texts))
    return "labels" if is_class or is_id(str(title)) else "text"


def _read(path: Path, column: Column) -> tuple[pandas.DataFrame, tuple[int, ...]]:
    if (suffix := path.suffix.lower()) == ".parquet":
        try:
            return pandas.read_parquet(path), ()
        except ImportError:
            raise ValueError("Parquet needs pyarrow: install jdsim's extra [data].") from None
    if "json" in suffix:
        if not (text := path.read_text(encoding="utf-8-sig").strip()):
            raise ValueError("it is empty.")
        # A .json file may also hold one record on each line.
        lines = text[0] != "[" and (suffix != ".json" or "\n{" in text)
        return pandas.read_json(io.StringIO(text), lines=lines, dtype=False), ()
    is_position = str(column).isdigit()
    try:
        cells, _, empty = read_table(path, column=None if is_position else column)  # type: ignore[arg-type]
    except UnclearHeader as error:
        if not is_position:
            raise ValueError(
                f"{error} As column= or --column, give the name of the examples' column if it is a "
                "header, and otherwise its position from 0."
            ) from None
        cells, _, empty = read_table(path, header=False)
    if cells.shape[1] > 1 and re.fullmatch(r"(grand )?totals?:?", str(cells.iloc[-1, 0]), re.I):
        raise ValueError("its last row is a total, and no example. Delete it.")
    return cells, gaps_in([line not in empty for line in sorted([*cells.index, *empty])])
