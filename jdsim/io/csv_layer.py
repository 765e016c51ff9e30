"""One layer as a table in text: a row for each example, and a column for each feature."""

import csv
import io
import itertools
import re
from pathlib import Path

import numpy as np
import pandas
from jaxtyping import Bool, Float

from jdsim.core.row_labels import is_count
from jdsim.io.readers import Unsupported, pass_over
from jdsim.io.table_columns import Choices, feature_columns, is_id, row_labels

SUFFIXES = ".csv", ".tsv", ".txt"

# With a tab or a semicolon between the cells, a comma is part of a number. So those come first.
_DELIMITERS = "\t;,"
_INSPECTED_ROWS = 100
# np.savetxt puts this before its header and its footer.
_COMMENT = "# "
_FLAGS = {"true": 1.0, "false": 0.0}
_DECIMAL_COMMA = r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?"
# Digits with separators or units, as in 1'500 or 12 %.
_SPELLED_NUMBER = re.compile(r"\W*\d[\d\W_]*([eE][-+]?\d+)?")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)
# So many numbers are in rising order by chance once in 5,040 times.
_MIN_RISING = 7


def read_lines(path: Path) -> dict[int, str]:
    """The lines of a text file, by their numbers."""
    try:
        return dict(enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1))
    except UnicodeDecodeError:
        raise Unsupported("it is not UTF-8. Save it as 'CSV UTF-8'.") from None


def split_cells(lines: dict[int, str], delimiters: str = _DELIMITERS) -> pandas.DataFrame:
    """All cells as text, by line number. Short rows are filled up with empty cells."""
    first = next(iter(lines), 0)
    if stated := re.match(r'"?sep=(.)', lines.get(first, "")):
        lines, delimiters = {i: line for i, line in lines.items() if i != first}, stated[1]
    filled = [i for i, line in lines.items() if line.strip(" \t,;")]
    if not filled:
        raise Unsupported("it is empty.")
    lines = {i: line.strip(" ") for i, line in lines.items() if filled[0] <= i <= filled[-1]}

    def splits_most_rows(mark: str) -> bool:
        rows = csv.reader(filter(None, lines.values()), delimiter=mark)
        is_split = [len(row) > 1 for row in itertools.islice(rows, _INSPECTED_ROWS)]
        return 2 * sum(is_split) > len(is_split)

    try:
        mark = next(filter(splits_most_rows, delimiters), None)
        # An empty line is an empty cell only in a table of one column.
        lines = {i: line for i, line in lines.items() if line or not mark}
        cells = pandas.read_csv(
            io.StringIO("\n".join(lines.values())),
            sep=mark or ",",
            names=range(1 + max(line.count(mark or ",") for line in lines.values())),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).map(str.strip)
    except (csv.Error, pandas.errors.ParserError) as error:
        raise Unsupported(f"a quote is not closed, or it is no table: {error}") from None
    return cells.set_axis(list(lines)[: len(cells)]).loc[:, (cells != "").any()]


def read_table(path: Path, choices: Choices) -> pandas.DataFrame:
    """The columns that are features, with the ids as index if there are any."""
    lines = read_lines(path)
    comments = {i: line[len(_COMMENT) :] for i, line in lines.items() if line.startswith(_COMMENT)}
    delimiters = _DELIMITERS + " " * (path.suffix.lower() == ".txt")
    table = split_cells({i: line for i, line in lines.items() if i not in comments}, delimiters)
    values, is_number = _numbers(table)
    start = _first_row(table.to_numpy(), is_number)
    above = [lines[i].strip(" \t,;") for i in table.index[:start]]
    used = (table.iloc[start:] != "").any().to_numpy()
    numbers, cells = list(table.index[start:]), table.to_numpy()[start:, used]
    values, is_number = values[start:, used], is_number[start:, used]

    titles, header = None, choices.header
    if header is not False and (comment := comments.get(numbers[0] - 1, "").strip(" \t,;")):
        words = list(split_cells({0: comment}, _DELIMITERS + " ").iloc[0])
        if len(words) == cells.shape[1] and is_number[0].any():
            titles = words
            del comments[numbers[0] - 1]
    pass_over(path, "titles and comments", list(filter(None, [*above, *comments.values()])))
    if titles is None and header is None:
        _refuse_lone_decimals([lines[i] for i in numbers], numbers[-1], cells.shape[1])
        header = _has_header(cells, values, is_number)
    if titles is None and header:
        titles, numbers = list(cells[0]), numbers[1:]
        cells, values, is_number = cells[1:], values[1:], is_number[1:]
    if empty := [i for i, row in zip(numbers, cells, strict=True) if not any(row)]:
        raise Unsupported(
            f"line {empty[0]} is an empty row, and skipping it would shift the examples after it. "
            "Fill it in, or delete that example from every file."
        )

    names = titles or [str(number) for number in range(1, cells.shape[1] + 1)]
    is_text = _is_text(cells, is_number)
    is_flag = np.array([any(cell.lower() in _FLAGS for cell in column[:1]) for column in cells.T])
    kept = feature_columns(names, values, is_text, is_flag, choices)
    if len(odd := np.argwhere(~is_number[:, kept])):
        row, column = odd[0, 0], kept[odd[0, 1]]
        raise Unsupported(
            f"line {numbers[row]} has {cells[row, column]!r} in column {names[column]}, which is "
            "not a number such as 1234.5. Every row needs all its cells, under one header at most."
        )
    others = [i for i in range(len(names)) if i not in kept]
    _refuse_summary(values[:, kept], cells[:, others], numbers)
    if not choices.names:
        pass_over(path, "columns of ids or labels", [names[i] or "the first" for i in others])
    ids = [i for i in others if is_text[i] or is_id(names[i])]
    index = row_labels([(names[i], list(cells[:, i])) for i in ids])
    # The header of a square table may label the same examples, as that of an RDM does.
    columns = [names[i] for i in kept]
    is_labelled = titles is not None and len(columns) == len(values)
    is_labelled &= index is None or not set(columns).isdisjoint(map(str, index))
    labels = columns if is_labelled and not is_count(columns, starts=[0]) else None
    return pandas.DataFrame(values[:, kept], index, labels)


def _numbers(table: pandas.DataFrame) -> tuple[Float[np.ndarray, "n p"], Bool[np.ndarray, "n p"]]:
    """Each cell as a number, or NaN, and whether it is one. `nan` is, and so are True and False."""
    cells = pandas.Series(table.to_numpy().ravel(), dtype=object)
    values = pandas.to_numeric(cells, errors="coerce").astype(np.float64)
    rest = cells[values.isna()].str.lower()
    commas = rest[rest.str.fullmatch(_DECIMAL_COMMA).astype(bool)]
    # In 1,234 the comma could separate thousands, as could a point in a file of decimal commas.
    if len(commas) and not commas.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
        values = values.mask(cells.str.contains(".", regex=False))
        values[commas.index] = commas.str.replace(",", ".").astype(np.float64)
    values = values.fillna(rest.map(_FLAGS))
    is_number = values.notna() | cells.index.isin(rest.index[rest == "nan"])
    return values.to_numpy().reshape(table.shape), is_number.to_numpy().reshape(table.shape)


def _first_row(cells: np.ndarray, is_number: Bool[np.ndarray, "n p"]) -> int:
    """Where the table begins, below any titles. A title does not fill all the columns."""
    is_filled = cells != ""
    needed = is_filled[len(cells) // 2 :].all(0) & is_number[-1]
    # pandas leaves the first cell of a header empty.
    needed[0] = False
    start = int(is_filled[:, needed].all(1).argmax())
    # Above a header anything is a title. Otherwise a short row of numbers lacks some.
    has_header = not is_number[start, needed].any() or not cells[start, 0]
    return start if has_header or not is_number[:start].any() else 0


def _refuse_lone_decimals(lines: list[str], last: int, width: int) -> None:
    if width == 2 and all(re.fullmatch(rf"\s*(-?\d+|{_DECIMAL_COMMA})\s*", a) for a in lines):
        raise Unsupported(
            f"line {last} has {lines[-1].strip()}, which could be two numbers, or one with a "
            "decimal comma. Write decimals with a point or, for two columns, pass header=False "
            "(--no-header), or header=True (--header) if the first row names them."
        )


def _is_text(cells: np.ndarray, is_number: Bool[np.ndarray, "n p"]) -> Bool[np.ndarray, " p"]:
    """Those with no number, or mostly distinct words. In others, a word is reported as a fault."""

    def of(column: np.ndarray, numeric: np.ndarray) -> bool:
        words = [cell for cell in column[~numeric] if not _SPELLED_NUMBER.fullmatch(cell)]
        return len(words) == len(column) or len(set(words)) > max(len(column) / 2, 2)

    return np.array(list(map(of, cells.T, is_number.T)))


def _has_header(
    cells: np.ndarray, values: Float[np.ndarray, "n p"], is_number: Bool[np.ndarray, "n p"]
) -> bool:
    numeric = ~_is_text(cells[1:], is_number[1:])
    is_word = numeric & _is_text(cells[:1], is_number[:1])
    if not (first := list(cells[0, numeric & ~is_word])):
        return bool(is_word.any())
    # Numbers after the heading of a column of ids are a header, unless that word is one of the ids.
    holds_ids = not numeric[0] or (values[1:, 0] == values[1:, 0].round()).all()
    if holds_ids and cells[0, 0] not in cells[1:, 0] and cells[0, 0].lower() in ("", "id", "index"):
        return True
    # pandas numbers the columns that have no names.
    is_numbered = is_count(first)
    if is_numbered and (is_word.any() or (values[1:] != values[1:].round())[:, numeric].any()):
        return True
    # A word among numbers could be a missing value, as n/a is.
    is_whole = all(cell.lstrip("+-").isdigit() for cell in first)
    if is_numbered or is_word.any() or _is_first_unusual(values[:, numeric], is_whole):
        raise Unsupported(
            f"its first row, {', '.join(cells[0, :3])}…, could be a header or an example. Pass "
            "header=True or header=False, which on the command line are --header and --no-header."
        )
    return False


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


def _refuse_summary(values: Float[np.ndarray, "n p"], labels: np.ndarray, lines: list[int]) -> None:
    """A spreadsheet may end in a few rows such as Total, Mean and SD."""
    for row in range(max(1, len(values) - 3), len(values)):
        above, word = values[:row], next(filter(_SUMMARY.fullmatch, labels[row]), None)
        # The word may also name an example.
        gaps = (abs(values[row] / count - above.mean(0)) for count in (1, row))
        if word and any(np.mean(gap <= 0.1 * above.std(0)) > 0.5 for gap in gaps):
            raise Unsupported(f"line {lines[row]} is a {word!r} row, and no example. Delete it.")
    with np.errstate(invalid="ignore"):
        is_sum = np.allclose(values[-1], values[:-1].sum(0), rtol=1e-4, atol=0)
    if is_sum and len(values) > 4 and np.count_nonzero(values[-1]) > 1:
        raise Unsupported(
            f"line {lines[-1]} is the total of the others, and no example. Delete it."
        )
