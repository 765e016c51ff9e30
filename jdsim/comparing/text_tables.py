"""CSV and TSV files of sentences, with or without a header.

Unlike a layer's numbers, sentences hold delimiters, quotes and line breaks. pandas would fill up or
join the rows where those are not quoted properly, so the cells come from the strict `csv` reader.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas

from jdsim.comparing.media import IMAGES, SOUNDS
from jdsim.core.row_labels import is_count

# A name, or a position from 0.
Column = str | int | None

_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_WORDS = re.compile(r"[\w.:#/-]{1,30}( [\w.:#/-]{1,15})?")
_USUAL_TITLE = re.compile(r"(text|sentence|caption|label|id|image|file_name)\d?", re.IGNORECASE)


def cell_type(cell: str) -> str:
    """One or two short words could name a column or a class, which a sentence could not."""
    if cell.strip().lower().endswith(IMAGES + SOUNDS):
        return "file"
    return "number" if _NUMBER.fullmatch(cell) else "word" if _WORDS.fullmatch(cell) else "sentence"


def tidy(text: str) -> str:
    """Some programs save an accent apart from its letter, which tokenizers then cut differently."""
    return unicodedata.normalize("NFC", text.strip())


def gaps_in(is_filled: Sequence[bool]) -> tuple[int, ...]:
    """For each empty row between the examples, how many of them come before it."""
    counts = np.cumsum(is_filled)
    return tuple(counts[~np.array(is_filled) & (counts > 0) & (counts < counts[-1])].tolist())


def read_text_table(
    text: str, delimiters: str, column: Column
) -> tuple[pandas.DataFrame, tuple[int, ...]]:
    """The rows of examples, and the gaps between them."""
    if stated := re.match(r'"?sep=(.).*', text):
        text, delimiters = text[stated.end() :], stated[1]
    lines = _split(text, delimiters)
    rows, numbers = list(lines.values()), list(lines)
    filled = [i for i, row in enumerate(rows) if any(row)]
    if not filled:
        raise ValueError("it is empty.")
    width = _width(rows)
    # Titles above the table do not reach its last column. Nor does a row that lacks a value there.
    last = max(i for row in rows if len(row) == width for i, cell in enumerate(row) if cell)
    start = next(i for i in filled if any(rows[i][last:]))
    has_header = _has_header([rows[i] for i in filled if i >= start], column)
    if not has_header and any(rows[start - 1]):
        start = filled[0]
    if odd := [i for i in filled if i >= start and len(rows[i]) != width]:
        raise ValueError(
            f"line {numbers[odd[0]]} has {len(rows[odd[0]])} cells, and most have {width}. Remove "
            "titles and notes, and quote text that holds the delimiter. If each line is one "
            "example, name the file .txt."
        )
    if not (body := list(filter(any, rows[start + has_header :]))):
        raise ValueError("it has a header and no rows.")
    if last and re.fullmatch(r"(grand )?totals?:?", body[-1][0], re.IGNORECASE):
        raise ValueError("its last row is a total, and no example. Delete it.")
    table = pandas.DataFrame(body, columns=rows[start] if has_header else None)
    return table.iloc[:, : last + 1], gaps_in(list(map(any, rows[start + has_header :])))


def _split(text: str, delimiters: str) -> dict[int, list[str]]:
    """Each row by its line number, with the delimiter that cuts the most rows alike."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Many TSV files quote nothing, so a quote in them is part of the text.
    dialects = [(mark, csv.QUOTE_MINIMAL) for mark in delimiters]
    dialects[1:1] = [("\t", csv.QUOTE_NONE)] * ("\t" in delimiters)
    best, best_share, one_column = None, 0.5, None
    for mark, quoting in dialects:
        options: dict = {"delimiter": mark, "quoting": quoting, "skipinitialspace": True}
        reader = csv.reader(io.StringIO(text), strict=True, **options)
        try:
            rows = {reader.line_num: list(map(str.strip, row)) for row in reader}  # noqa: B035
        except csv.Error as error:
            if best is None and (mark, quoting) == dialects[-1]:
                raise ValueError(f"a quote is amiss by line {reader.line_num}: {error}.") from None
            continue
        one_column = rows if quoting == csv.QUOTE_MINIMAL else one_column or rows
        width = _width(list(rows.values()))
        share = np.mean([len(row) == width > 1 for row in rows.values() if any(row)] or [False])
        if share > best_share:
            best, best_share = rows, float(share)
    return best or one_column or {}


def _width(rows: list[list[str]]) -> int:
    return int(np.bincount([len(row) for row in rows if any(row)] or [0]).argmax())


def _has_header(rows: list[list[str]], column: Column) -> bool:
    top, is_position = rows[0], str(column).isdigit()
    titles = list(filter(None, top))
    # pandas numbers the columns that have no names.
    if is_count(titles, starts=[0]):
        return True
    if (column in top and not is_position) or any(map(_USUAL_TITLE.fullmatch, top)):
        return True
    like_data = any(cell_type(cell) != "word" for cell in titles)
    columns = (list(map(cell_type, cells)) for cells in zip(*rows[:1000], strict=False))
    like_header = any(types[0] == "word" and "word" not in types[1:] for types in columns)
    if like_data == like_header and column is None:
        raise ValueError(
            f"its first row, {top}, may or may not be a header. As column= or --column, give the "
            "name of the examples' column if it is, and otherwise its position from 0."
        )
    return like_header and not like_data
