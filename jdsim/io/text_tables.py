"""The one reader of tables in text, for layers, examples and groups."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas
from jaxtyping import Bool, Float

from jdsim.core.row_labels import is_count
from jdsim.io.readers import Unsupported, pass_over

SUFFIXES = ".csv", ".tsv", ".txt"
FLAGS = {"true": 1.0, "false": 0.0}
DECIMAL_COMMA = r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?"

# With a tab or a semicolon between the cells, a comma is part of a number. So those come first.
_DELIMITERS = "\t;,"
# np.savetxt puts this before its header and its footer.
_COMMENT = "# "
# Digits with separators or units, as in 1'500 or 12 %.
_SPELLED_NUMBER = re.compile(r"\W*\d[\d\W_]*([eE][-+]?\d+)?")
# One or two short words could name a column or a class, which a sentence could not.
WORDS = re.compile(r"[\w.:#/-]{1,30}( [\w.:#/-]{1,15})?")
_FILE = re.compile(r".+\.[A-Za-z]\w{1,3}")
_USUAL_TITLE = re.compile(r"(text|sentence|caption|label|id|image|file_name)\d?", re.IGNORECASE)
# So many numbers are in rising order by chance once in 5,040 times.
_MIN_RISING = 7


class TextTable(NamedTuple):
    # As text, by line number. Without a header, the columns are numbered from 0.
    cells: pandas.DataFrame
    has_header: bool
    # The cells of the empty rows between the others, by line number. A blank line has none.
    empty: dict[int, list[str]]


class UnclearHeader(Unsupported):
    """The first row could be a header or an example. The caller adds what settles it."""


def read_table(
    path: Path, header: bool | None = None, *, column: str | None = None, of_numbers: bool = False
) -> TextTable:
    """A first row that has the title `column` is a header.

    A table `of_numbers` may have comments, and in a .txt file spaces between its cells.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise Unsupported("it is not UTF-8. Save it as 'CSV UTF-8'.") from None
    marks = "\t" if path.suffix.lower() == ".tsv" and not of_numbers else _DELIMITERS
    marks += " " * (of_numbers and path.suffix.lower() == ".txt")
    if stated := re.match(r'"?sep=(.)', lines[0]):
        lines[0], marks = "", stated[1]
    comments = {i: a[2:] for i, a in enumerate(lines, 1) if of_numbers and a.startswith(_COMMENT)}
    rows = _split("\n".join("" if i in comments else a for i, a in enumerate(lines, 1)), marks)
    if not (filled := {line: row for line, row in rows.items() if any(row)}):
        raise Unsupported("it is empty.")

    # Titles above the table do not reach its last column.
    usual = _usual_length(rows)
    width = max(
        len(np.trim_zeros(list(map(len, a)), "b")) for a in filled.values() if len(a) == usual
    )
    start = next(line for line, row in filled.items() if any(row[width - 1 :]))
    body = {line: row for line, row in filled.items() if line >= start}
    above = {line: row for line, row in filled.items() if line < start}
    titles = _split(comments.get(start - 1, ""), _DELIMITERS + " ").get(1, [])
    if header is not False and len(titles) == width and numbers_in(np.array(body[start]))[1].any():
        body, header = {start - 1: titles} | body, True
        del comments[start - 1]
    cells = _rectangle(body, width)
    if header is None:
        header = column in body[start] or _has_header(cells.to_numpy())
    if above and not header:
        # Those rows then lack their last value, unless they alone have no numbers.
        is_numeric = numbers_in(np.array(body[start]))[1].mean() > 0.5
        if not is_numeric or any(numbers_in(np.array(row))[1].any() for row in above.values()):
            cells, above = _rectangle(filled, width), {}
    passed = [" ".join(row).strip() for row in above.values()]
    pass_over(path, "titles and comments", list(filter(None, [*passed, *comments.values()])))

    cells = cells.loc[:, (cells != "").any()]
    cells = cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1) if header else cells
    if cells.empty:
        arrays = " Layers may also be arrays, as in .npy or .safetensors." * of_numbers
        raise Unsupported(f"it has a header and no rows.{arrays}")
    inside = (line for line in rows if cells.index[0] < line < cells.index[-1])
    empty = {line: rows[line] for line in inside if line not in filled and line not in comments}
    return TextTable(cells, header, empty)


def _split(text: str, marks: str) -> dict[int, list[str]]:
    """Each row by its line number, with the delimiter that cuts the most rows alike.

    pandas' own parser would fill up or join the rows whose quotes are amiss.
    """
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Many TSV files quote nothing, so a quote in them is part of the text.
    dialects = [(mark, csv.QUOTE_MINIMAL) for mark in marks]
    dialects[1:1] = [("\t", csv.QUOTE_NONE)] * ("\t" in marks)
    best, best_share, one_column = None, 0.5, None
    for mark, quoting in dialects:
        options: dict = {"delimiter": mark, "quoting": quoting, "skipinitialspace": True}
        reader = csv.reader(io.StringIO(text), strict=True, **options)
        try:
            rows = {reader.line_num: list(map(str.strip, row)) for row in reader}  # noqa: B035
        except csv.Error as error:
            if best is None and (mark, quoting) == dialects[-1]:
                raise Unsupported(f"a quote is amiss by line {reader.line_num}: {error}.") from None
            continue
        one_column = rows if quoting == csv.QUOTE_MINIMAL or not one_column else one_column
        usual = _usual_length(rows)
        share = np.mean([len(row) == usual > 1 for row in rows.values() if any(row)] or [False])
        if share > best_share:
            best, best_share = rows, float(share)
    return best or one_column or {}


def _usual_length(rows: dict[int, list[str]]) -> int:
    return int(np.bincount([len(row) for row in rows.values() if any(row)] or [0]).argmax())


def _rectangle(rows: dict[int, list[str]], width: int) -> pandas.DataFrame:
    if odd := [line for line, row in rows.items() if len(row) < width or any(row[width:])]:
        raise Unsupported(
            f"line {odd[0]} has {len(rows[odd[0]])} cells, and most have {width}. Remove titles "
            "and notes, and quote text that holds the delimiter. If each line is one text, name "
            "the file .txt."
        )
    return pandas.DataFrame([row[:width] for row in rows.values()], list(rows), dtype=object)


def numbers_in(cells: np.ndarray) -> tuple[Float[np.ndarray, "*shape"], Bool[np.ndarray, "*shape"]]:
    """Each cell as a number, or NaN, and whether it is one. `nan` is, and so are True and False."""
    flat = pandas.Series(cells.ravel(), dtype=object)
    values = pandas.to_numeric(flat, errors="coerce").astype(np.float64)
    rest = flat[values.isna()].str.lower()
    commas = rest[rest.str.fullmatch(DECIMAL_COMMA).astype(bool)]
    # In 1,234 the comma could separate thousands, as could a point in a file of decimal commas.
    if len(commas) and not commas.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
        values = values.mask(flat.str.contains(".", regex=False))
        values[commas.index] = commas.str.replace(",", ".").astype(np.float64)
    values = values.fillna(rest.map(FLAGS))
    is_number = values.notna() | flat.index.isin(rest.index[rest == "nan"])
    return values.to_numpy().reshape(cells.shape), is_number.to_numpy().reshape(cells.shape)


def holds_text(cells: np.ndarray, is_number: Bool[np.ndarray, "n p"]) -> Bool[np.ndarray, " p"]:
    """The columns with no number, or mostly distinct words. In the others, a word is a fault."""

    def of(column: np.ndarray, numeric: np.ndarray) -> bool:
        words = [cell for cell in column[~numeric] if not _SPELLED_NUMBER.fullmatch(cell)]
        return len(words) == len(column) or len(set(words)) > max(len(column) / 2, 2)

    return np.array(list(map(of, cells.T, is_number.T)))


def _has_header(cells: np.ndarray) -> bool:
    """Each column tells whether its first cell is a title or a value. They must agree."""
    (values, is_number), top = numbers_in(cells), cells[0]
    numeric = ~holds_text(cells[1:], is_number[1:])
    is_word = numeric & holds_text(cells[:1], is_number[:1])
    votes = Counter(map(_first_of_text, cells.T[~numeric]))
    first = list(top[numeric & ~is_word])
    if len(top) == 1 and top[0] in cells[1:, 0]:
        return False
    # pandas numbers the columns that have no names.
    is_numbered = is_count(first) and bool(first)
    is_whole = (values[1:] == values[1:].round()).all(0)
    if is_count(list(filter(None, top)), [0]) and not is_whole[top != ""].all():
        return True
    if is_numbered and (is_word.any() or not is_whole[numeric].all()) and not votes["value"]:
        return True
    # Numbers after the heading of a column of ids are a header, unless that word is one of the ids.
    holds_ids = (not numeric[0] or is_whole[0]) and top[0] not in cells[1:, 0]
    if holds_ids and top[0].lower() in ("", "id", "index"):
        return True
    titles = is_word.sum() + votes["title"]
    if not first and (titles > votes["value"] or any(map(_USUAL_TITLE.fullmatch, top))):
        return True
    if votes["value"] and not titles:
        return False
    # A word among numbers could be a missing value, as n/a is.
    is_spelled_whole = all(cell.lstrip("+-").isdigit() for cell in first)
    if (
        not first
        or titles
        or is_numbered
        or _is_first_unusual(values[:, numeric], is_spelled_whole)
    ):
        raise UnclearHeader(
            f"its first row, {', '.join(top[:3])}…, could be a header or an example."
        )
    return False


def _first_of_text(column: np.ndarray) -> str | None:
    """Whether the first cell of a column of text is a "title" or a "value", if it shows that."""
    is_word = [bool(WORDS.fullmatch(a) and not _FILE.fullmatch(a)) for a in column[:1000]]
    if column[0] and not is_word[0]:
        return None if all(is_word[1:]) else "value"
    counts = Counter(column[1:])
    are_classes = column[0] not in counts and min(counts.values(), default=0) > 1
    return "title" if are_classes or not any(is_word[1:]) else None


def _is_first_unusual(values: Float[np.ndarray, "n p"], is_spelled_whole: bool) -> bool:
    """Whether the first row is unlike all others, as the numbers of units or times are."""
    with np.errstate(invalid="ignore"):
        steps, width = np.diff(values), values.shape[1]
        is_whole = (values == values.round()).all(1) & is_spelled_whole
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
    return is_alone or (is_far and len(values) > 4 and (is_whole[0] or is_rising[0]))
