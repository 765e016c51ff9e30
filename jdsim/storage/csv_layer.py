"""One layer as a table in text: a row for each example, and a column for each feature."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas
from jaxtyping import Float

from jdsim.storage.readers import Unsupported, pass_over
from jdsim.storage.table_columns import is_id, is_no_feature, refuse_unnamed_ids, row_labels

SUFFIXES = ".csv", ".tsv", ".txt"

# Digits with separators or units that `float` does not take, as in 1,5 or 12 %.
_SPELLED_NUMBER = re.compile(r"\W*\d[\d\W_]*([eE][-+]?\d+)?")
_WHOLE = re.compile(r"[-+]?\d+")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)
# np.savetxt puts this before its header and its footer.
_COMMENT = "# "
# So many numbers are in rising order by chance once in 5,040 times.
_MIN_RISING = 7


def read_table(path: Path, names: Sequence[str], header: bool | None) -> pandas.DataFrame:
    """The columns of numbers, or the named ones, with the ids as index if there are any."""
    lines, cells, is_marked = _cells(path, header)
    titles = [str(number) for number in range(1, cells.shape[1] + 1)]
    if has_header := is_marked or (_has_header(cells) if header is None else header):
        titles, lines, cells = list(cells[0]), lines[1:], cells[1:]
    elif names:
        raise Unsupported("it has no header, so its columns cannot be picked by name.")
    if missing := [name for name in names if name not in titles]:
        raise Unsupported(f"it has no column {missing[0]!r}.")

    text = [i for i, column in enumerate(cells.T) if _is_text(column)]
    others = [i for i, name in enumerate(titles) if i in text or is_no_feature(name)]
    kept = [i for i, name in enumerate(titles) if (name in names if names else i not in others)]
    if not kept or not len(cells):
        raise Unsupported(
            "it has no column of numbers. The first line must name every feature or hold numbers, "
            "with no title above it. Layers may also be arrays, as in .npy or .safetensors."
        )
    values = np.column_stack([_numbers(cells[:, i], titles[i], lines) for i in kept])
    _refuse_summary(values, cells[:, others], lines)
    if not names:
        refuse_unnamed_ids(values, [titles[i] for i in kept])
        pass_over(path, "columns of ids or labels", [titles[i] or "the first" for i in others])
    ids = [i for i in others if i not in kept and (i in text or is_id(titles[i]))]
    index = row_labels([(titles[i], list(cells[:, i])) for i in ids])
    # The header of a square table may label the same examples, as that of an RDM does.
    columns = [titles[i] for i in kept]
    is_labelled = has_header and len(columns) == len(values)
    is_labelled &= index is None or not set(columns).isdisjoint(index)
    is_count = columns == list(map(str, range(len(columns))))
    return pandas.DataFrame(values, index, columns if is_labelled and not is_count else None)


def _cells(path: Path, header: bool | None) -> tuple[list[int], np.ndarray, bool]:
    """Each row's line number and cells, and whether the first is a comment that names columns."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise Unsupported("it is not UTF-8. Save it as 'CSV UTF-8'.") from None
    filled = [i for i, line in enumerate(lines) if line.strip(" \t,;") and line[:2] != _COMMENT]
    if not filled:
        raise Unsupported("it is empty.")
    start, end = filled[0], filled[-1] + 1
    # With either of the first two between the cells, a comma is part of a number.
    last = re.sub('"[^"]*"', "", lines[end - 1].strip())
    marks = "\t;, " if path.suffix.lower() == ".txt" else "\t;,"
    delimiter = next((mark for mark in marks if mark in last), ",")

    rows = _split(lines[start:end], delimiter, start)
    width = len(rows[max(rows)])
    # An empty line is an empty cell only in a table of one column.
    rows = {line: row for line, row in rows.items() if row[1:] or any(row) or width == 1}
    if empty := next((line for line, row in rows.items() if not any(row)), None):
        raise Unsupported(
            f"line {empty} is an empty row, and skipping it would shift the examples after it. "
            "Fill it in, or delete that example from every file."
        )
    could_be_decimals = delimiter == "," and width == 2 and all(map(_is_decimal, rows.values()))
    if odd := next((line for line, row in rows.items() if len(row) != width), None):
        raise Unsupported(
            f"line {odd} has {len(rows[odd])} cells, but the last has {width}. Keep one header at "
            "most, and a full row for each example, with numbers such as 1234.5, not 1234,5."
        )
    is_marked = False
    if header is not False and start and lines[start - 1].startswith(_COMMENT):
        comment = lines[start - 1].removeprefix(_COMMENT)
        titles = _split([comment], delimiter if delimiter in comment else " ", 0)[1]
        is_named = any(_is_text(cell[:1]) and not _is_text(cell[1:]) for cell in _columns(rows))
        if is_marked := len(titles) == width and not is_named:
            rows = {start: titles} | rows
    pass_over(path, "comments", [line for line in lines[: start - is_marked] if _COMMENT in line])
    if could_be_decimals and header is None and not is_marked:
        raise Unsupported(
            f"line {max(rows)} has {lines[end - 1].strip()}, which could be two numbers, or "
            "one with a decimal comma. Write decimals with a point or, for two columns, pass "
            "header=False (--no-header), or header=True (--header) if the first row names them."
        )
    cells = np.array(list(rows.values()), object)
    return list(rows), cells[:, (cells != "").any(0)], is_marked


def _split(lines: list[str], delimiter: str, skipped: int) -> dict[int, list[str]]:
    """The cells of each row, by its line number."""
    trimmed = (f"{line.strip() if delimiter == ' ' else line}\n" for line in lines)
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise Unsupported(f"near line {skipped + reader.line_num}: {error}.") from None
    return dict(numbered)


def _columns(rows: dict[int, list[str]]) -> list[tuple[str, ...]]:
    return list(zip(*rows.values(), strict=True))


def _is_decimal(row: list[str]) -> bool:
    return bool(re.fullmatch(r"-?\d+(,\d+([eE][-+]?\d+)?)?", ",".join(row)))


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
    is_text = np.array([_is_text(column[1:]) for column in cells.T])
    first = list(cells[0, ~is_text])
    if any(_is_text([cell]) for cell in first):
        # One empty cell among numbers is a missing value, unless it heads a column of ids.
        return first[0] == "" or any(cell and _is_text([cell]) for cell in first)
    if not first:
        return False
    if is_text[0] and re.fullmatch("|id|index", cells[0, 0], re.IGNORECASE):
        # Unless the column is one of labels, in which that word is the first.
        return cells[0, 0] not in cells[1:, 0] or _ask_if_unusual(cells[:, ~is_text])
    # pandas numbers the columns that have no names.
    if first in ([str(start + i) for i in range(len(first))] for start in (0, 1)):
        if not any("." in cell for cell in cells[1:].ravel()):
            raise _header_question(first)
        return True
    return _ask_if_unusual(cells[:, ~is_text])


def _ask_if_unusual(cells: np.ndarray) -> bool:
    """Refuse a first row of numbers that is unlike all others, as unit numbers or times are."""
    try:
        values = cells.astype(np.float64)
    except ValueError:
        return False
    with np.errstate(invalid="ignore"):
        steps, width = np.diff(values), values.shape[1]
        is_whole = np.array([all(map(_WHOLE.fullmatch, row)) for row in cells])
        is_rising = np.asarray((steps > 0).all(1))
        is_even = is_rising & np.isclose(steps, steps[:, :1], rtol=1e-2).all(1)
        top = values[1:].max(0)
        is_far = np.mean(values[0] - top > top - values[1:].min(0)) > 0.5
    traits = [
        is_whole & (steps.any(1) | (width == 1)),
        is_rising & (width >= _MIN_RISING),
        is_even & (width > 2),
    ]
    is_alone = any(trait[0] and not trait[1:].any() for trait in traits)
    if is_alone or (is_far and len(values) > 4 and (is_whole[0] or is_rising[0])):
        raise _header_question(list(cells[0]))
    return False


def _header_question(first: list[str]) -> Unsupported:
    return Unsupported(
        f"its first row, {', '.join(first[:3])}…, could be a header or an example. Pass "
        "header=True or header=False, which on the command line are --header and --no-header."
    )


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


def _refuse_summary(values: Float[np.ndarray, "n p"], labels: np.ndarray, lines: list[int]) -> None:
    """A spreadsheet may end in a few rows such as Total, Mean and SD."""
    for line, row in zip(lines[-3:], labels[-3:], strict=True):
        if word := next(filter(_SUMMARY.fullmatch, row), None):
            raise Unsupported(f"line {line} is a {word!r} row, and no example. Delete it.")
    with np.errstate(invalid="ignore"):
        is_sum = np.allclose(values[-1], values[:-1].sum(0), rtol=1e-4, atol=0)
    if is_sum and len(values) > 4 and np.count_nonzero(values[-1]) > 1:
        raise Unsupported(
            f"line {lines[-1]} is the total of the others, and no example. Delete it."
        )
