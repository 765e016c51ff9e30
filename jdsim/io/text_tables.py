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
# One or two short words could name a column or a class, which a sentence or a file name could not.
WORDS = re.compile(r"(?!.+\.[A-Za-z]\w{1,3}$)[\w.:#/-]{1,30}( [\w.:#/-]{1,15})?")

DECIMAL_COMMA = r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?"
# With a tab or a semicolon between the cells, a comma is part of a number. So those come first.
_DELIMITERS = "\t;,"
# Digits with separators or units, as in 1'500 or 12 %.
_SPELLED_NUMBER = re.compile(r"\W*\d[\d\W_]*([eE][-+]?\d+)?")
_USUAL_TITLE = re.compile(r"(text|sentence|caption|label|id|image|file_name)\d?", re.IGNORECASE)
# How many rows are held against a possible header.
_HEAD = 500


class TextTable(NamedTuple):
    # As text, by line number. Without a header, the columns are numbered from 0.
    cells: pandas.DataFrame
    has_header: bool
    # The lines of the empty rows between the others, and whether each has its delimiters.
    empty: dict[int, bool]


class UnclearHeader(Unsupported):
    """The first row could be a header or an example. The caller adds what settles it."""


def read_table(
    path: Path, header: bool | None = None, *, column: str | None = None, of_numbers: bool = False
) -> TextTable:
    """A first row that has the title `column` is a header.

    A table `of_numbers` may have comments, and in a .txt file spaces between its cells.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Unsupported("it is not UTF-8. Save it as 'CSV UTF-8'.") from None
    marks = "\t" if path.suffix.lower() == ".tsv" and not of_numbers else _DELIMITERS
    if stated := re.match(r'"?sep=(.).*', text):
        text, marks = text[stated.end() :], stated[1]
    # np.savetxt writes its header and its footer as comments.
    lines = enumerate(text.split("\n") if of_numbers else [], 1)
    comments = {line: a[2:] for line, a in lines if a.startswith("# ")}
    text = re.sub(r"(?m)^# .*", "", text) if comments else text
    rows, lengths = _split(text, marks, spaces=of_numbers and path.suffix.lower() == ".txt")
    is_filled = rows != ""
    if not len(filled := rows.index[is_filled.any(axis=1)]):
        raise Unsupported("it is empty.")

    # Titles above the table do not reach its last column.
    usual = lengths[filled].mode().max()
    width = 1 + np.flatnonzero(is_filled[lengths == usual].any())[-1]
    start = is_filled.iloc[:, width - 1 :].any(axis=1).idxmax()
    above, cells = rows.loc[filled[filled < start]], rows.loc[filled[filled >= start]]
    titles = re.split(r" *[\t;, ] *", comments.get(start - 1, "").strip())
    if header is not False and len(titles) == width and titles[0] and _has_numbers(cells[:1]):
        header, cells = True, pandas.concat([pandas.DataFrame([titles], [start - 1]), cells])
        del comments[start - 1]
    cells = cells.iloc[:, :width]
    if header is None:
        header = column in list(cells.iloc[0]) or _has_header(cells.values[:_HEAD])
    if not header and (_has_numbers(above) or (start - 1 in filled and not of_numbers)):
        # Those rows are then examples that lack their last value.
        above, cells = above[:0], rows.loc[filled].iloc[:, :width]
    is_odd = (lengths < width) | is_filled.iloc[:, width:].any(axis=1)
    if len(odd := cells.index.intersection(filled[is_odd[filled]])):
        raise Unsupported(
            f"line {odd[0]} has {lengths[odd[0]]} cells, and most have {width}. Remove titles "
            "and notes, and quote text that holds the delimiter. If each line is one text, name "
            "the file .txt."
        )
    passed = [*(" ".join(row).strip() for row in above.to_numpy()), *comments.values()]
    pass_over(path, "titles and comments", list(filter(None, passed)))

    cells = cells.loc[:, (cells != "").any()]
    cells = cells.iloc[1:].set_axis(list(cells.iloc[0]), axis=1) if header else cells
    if cells.empty:
        raise Unsupported("it has a header and no rows.")
    is_all_text = not _has_numbers(cells[:1]) and _has_numbers(cells[1:2])
    if header and is_all_text and _titles_text(cells.values[:_HEAD]):
        raise Unsupported(f"line {cells.index[0]} is a second header. Keep one.")
    empty = rows.loc[cells.index[0] : cells.index[-1]].index.difference([*filled, *comments])
    return TextTable(cells, header, dict(lengths[empty] > 1))


def _split(text: str, marks: str, *, spaces: bool) -> tuple[pandas.DataFrame, pandas.Series]:
    """The cells by line number, and how many each line has. The delimiter cuts the most alike."""

    def opening(mark: str) -> str:
        return f'"(?:(?<![^\n{re.escape(mark)}]")|(?<={re.escape(mark)} "))'

    def unquoted(mark: str) -> str:
        return re.sub(
            f'{opening(mark)}[^"]*+(?:""[^"]*+)*+" *(?![^\n{re.escape(mark)}])', "…", text
        )

    def agreeing(mark: str) -> int:
        counts = Counter(a.count(mark) for a in unquoted(mark).split("\n") if a.strip(marks + " "))
        return next((n for count, n in counts.items() if count and 2 * n > counts.total()), 0)

    mark = max(filter(agreeing, marks), key=agreeing, default=marks[-1])
    if marks == "\t" and not agreeing(mark) and re.match(r"(\w*[,;])+\w+\n", text):
        raise Unsupported("its header has commas or semicolons, and no tabs. Then name it .csv.")
    if spaces and not agreeing(mark):
        return _split(re.sub(r"(?<=\S) +(?=\S)", "\t", text), "\t", spaces=False)
    # pandas would join the rows between two stray quotes. Many TSV files quote nothing.
    if (stray := re.search(opening(mark), plain := unquoted(mark))) and mark != "\t":
        line = 1 + plain.count("\n", 0, stray.end())
        raise Unsupported(f"a quote is amiss in line {line}.")
    lengths = pandas.Series([1 + a.count(mark) for a in (text if stray else plain).split("\n")])
    rows = pandas.read_csv(
        io.StringIO(text + "\n"),
        sep=mark,
        names=range(lengths.max()),
        dtype=object,
        na_filter=False,
        quoting=csv.QUOTE_NONE if stray else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    lengths.index += 1
    stripped = np.frompyfunc(str.strip, 1, 1)(rows.to_numpy())
    return pandas.DataFrame(stripped, lengths.index, dtype=object), lengths


def _has_numbers(rows: pandas.DataFrame) -> bool:
    return bool(numbers_in(rows.to_numpy(object))[1].any())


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
    """Text above a column of numbers is a title, and a number there is not."""
    (values, is_number), top = numbers_in(cells), cells[0]
    numeric = ~holds_text(cells[1:], is_number[1:])
    numbers = list(top[numeric & ~holds_text(cells[:1], is_number[:1])])
    is_whole = (values[1:] == values[1:].round()).all(0)
    # pandas numbers the columns that have no names, and leaves the title of its index empty.
    is_numbered = is_count(list(filter(None, top)), [0]) and not is_whole[top != ""].all()
    is_index = top[0].lower() in ("", "id", "index") and top[0] not in cells[1:, 0]
    if is_numbered or (is_index and (is_whole[0] or not numeric[0])):
        return True
    by_text = _titles_text(cells[:, ~numeric])
    # A word among numbers could be a missing value, as n/a is.
    has_words = len(numbers) < numeric.sum()
    if by_text is False and not has_words:
        return False
    if not numbers and (by_text or numeric.sum() > (by_text is False)):
        return True
    if numbers and is_count(numbers) and (has_words or not is_whole[numeric].all()):
        return True
    if is_count(numbers) or has_words or by_text or _is_first_unusual(numbers, values[:, numeric]):
        raise UnclearHeader(
            f"its first row, {', '.join(top[:3])}…, could be a header or an example."
        )
    return False


def _titles_text(cells: np.ndarray) -> bool | None:
    """Whether columns of text have titles, or None if their first cells could be either."""
    is_word = np.frompyfunc(WORDS.fullmatch, 1, 1)(cells).astype(bool)
    if (~is_word[0] & (cells[0] != "") & ~is_word[1:].all(0)).any():
        return False
    for (title, *below), has_words in zip(cells.T, is_word[1:].any(0), strict=True):
        counts = Counter(below)
        is_title = not has_words or min(counts.values()) > 1 or _USUAL_TITLE.fullmatch(title)
        if is_title and title not in counts:
            return True
    return False if (cells[0] == cells[1:]).any() else None


def _is_first_unusual(first: list[str], values: Float[np.ndarray, "n p"]) -> bool:
    """Whether the first row is unlike all others, as the numbers of units or times are."""
    with np.errstate(invalid="ignore"):
        steps, width, top = np.diff(values), values.shape[1], values[1:].max(0)
        is_whole = (values == values.round()).all(1) & (steps.any(1) | (width == 1))
        is_rising = np.asarray((steps > 0).all(1))
        is_even = is_rising & np.isclose(steps, steps[:, :1], rtol=1e-2).all(1)
        is_whole &= all(cell.lstrip("+-").isdigit() for cell in first)
        is_far = np.mean(values[0] - top > top - values[1:].min(0)) > 0.5
    # Seven numbers are in rising order by chance once in 5,040 times.
    traits = is_whole, is_rising & (width >= 7), is_even & (width > 2)
    is_alone = any(trait[0] and not trait[1:].any() for trait in traits)
    return is_alone or (is_far and len(values) > 4 and (is_whole[0] or is_rising[0]))
