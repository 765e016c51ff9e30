"""One layer as CSV or TSV: a row for each example, and a column for each feature."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas
from jaxtyping import Float

from jdsim.storage.readers import Unsupported, pass_over

SUFFIXES = ".csv", ".tsv"

_ID = re.compile(r"|unnamed: 0|(.*[ _.-])?(id|idx|index|uid)|row|#", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class|category|target", re.IGNORECASE)
# Digits with separators or units that `float` does not take, as in 1,5 or 12 %.
_SPELLED_NUMBER = re.compile(r"\W*\d[\d\W_]*([eE][-+]?\d+)?")


def read_table(path: Path, names: Sequence[str] = ()) -> pandas.DataFrame:
    """The columns of numbers, or the named ones, with the ids as index if there are any."""
    lines, cells = _cells(path)
    header = [str(number) for number in range(1, cells.shape[1] + 1)]
    if _has_header(cells):
        header, lines, cells = list(cells[0]), lines[1:], cells[1:]
    elif names:
        raise Unsupported("it has no header, so its columns cannot be picked by name.")
    if missing := [name for name in names if name not in header]:
        raise Unsupported(f"it has no column {missing[0]!r}.")

    ids = [i for i, name in enumerate(header) if _ID.fullmatch(name) and name not in names]
    text = [i for i, column in enumerate(cells.T) if _is_text(column)]
    labels = [i for i, name in enumerate(header) if _LABEL.fullmatch(name)]
    others = sorted({*ids, *text, *labels})
    kept = [i for i, name in enumerate(header) if (name in names if names else i not in others)]
    if not kept or not len(cells):
        raise Unsupported(
            "it has no column of numbers. The first line must name every feature or hold numbers, "
            "with no title above it."
        )
    values = np.column_stack([_numbers(cells[:, i], header[i], lines) for i in kept])
    if not names:
        _refuse_unnamed_ids(values, [header[i] for i in kept])
        pass_over(path, "columns of ids or labels", [header[i] or "the first" for i in others])
    index = next((cells[:, i] for i in [*ids, *text] if len(set(cells[:, i])) == len(cells)), None)
    return pandas.DataFrame(values, index)


def _cells(path: Path) -> tuple[list[int], np.ndarray]:
    """The line number of each row that is not blank, and the text of its cells."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Unsupported("it is not UTF-8. Save it as 'CSV UTF-8'.") from None
    last = text.strip().rpartition("\n")[2]
    # With either of the first two between the cells, a comma is part of a number.
    delimiter = next((mark for mark in "\t;" if mark in re.sub('"[^"]*"', "", last)), ",")
    reader = csv.reader(text.splitlines(keepends=True), delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise Unsupported(f"near line {reader.line_num}: {error}.") from None
    if not (rows := {line: row for line, row in numbered if any(row)}):
        raise Unsupported("it is empty.")
    width = len(rows[max(rows)])
    if odd := next((line for line, row in rows.items() if len(row) != width), None):
        raise Unsupported(
            f"line {odd} has {len(rows[odd])} cells, but the last has {width}. Keep one header at "
            "most, and a full row for each example."
        )
    cells = np.array(list(rows.values()), object)
    return list(rows), cells[:, (cells != "").any(0)]


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _is_text(column: Sequence[str]) -> bool:
    """A column with even one number is a feature, so that its other cells are reported."""
    return not any(_is_number(cell) or _SPELLED_NUMBER.fullmatch(cell) for cell in column)


def _has_header(cells: np.ndarray) -> bool:
    first = [column[0] for column in cells.T if not _is_text(column[1:])]
    if not all(_is_number(cell) or _SPELLED_NUMBER.fullmatch(cell) for cell in first):
        # One empty cell among numbers is a missing value, unless it heads a column of ids.
        return first[0] == "" or any(cell and _is_text([cell]) for cell in first)
    # pandas numbers the columns that have no names.
    counts = ([str(start + i) for i in range(len(first))] for start in (0, 1))
    if first not in counts or not first:
        return False
    if not any("." in cell for cell in cells[1:].ravel()):
        raise Unsupported(
            f"its first row, {', '.join(first[:3])}…, could be a header or an example. Give the "
            "columns names that are not numbers."
        )
    return True


def _numbers(column: np.ndarray, name: str, lines: list[int]) -> Float[np.ndarray, " n"]:
    try:
        return column.astype(np.float64)
    except ValueError:
        line, cell = next(
            pair for pair in zip(lines, column, strict=True) if not _is_number(pair[1])
        )
        raise Unsupported(
            f"line {line} has {cell!r} in column {name}, which is not a number such as 1234.5."
        ) from None


def _refuse_unnamed_ids(values: Float[np.ndarray, "n p"], names: list[str]) -> None:
    is_whole = (values == values.round()).all(0)
    for column, name in zip(values.T[is_whole], np.array(names)[is_whole], strict=True):
        distinct = len(np.unique(column)) == len(column) > 2
        is_counting = np.ptp(column) == len(column) - 1
        if distinct and len(names) > 1 and (is_counting or not is_whole.all()):
            raise Unsupported(
                f"column {name} holds a different whole number in every row, as ids do. Head it "
                "'id' to leave it out, or pick the columns by name."
            )
