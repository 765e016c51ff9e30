"""Which columns of a table are features, and which one labels the rows."""

import re
from collections.abc import Sequence

import numpy as np
import pandas
from jaxtyping import Float

from jdsim.storage.readers import Unsupported

# What pandas, R and spreadsheets call a column that only numbers the rows.
_ROW_NUMBER = re.compile(r"|unnamed: 0(\.\d+)?|level_0|idx|index|row|#", re.IGNORECASE)
_ID = re.compile(r"(.*[ _.-])?(id|idx|index|uid)", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class|category|target", re.IGNORECASE)
# An id that went through a float, as 7.0 or 7.000e+00.
_FLOAT_SPELLING = re.compile(r"\d+\.0+|\d\.\d+e\+\d+")


def is_id(name: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch(name) or _ID.fullmatch(name))


def is_no_feature(name: str) -> bool:
    return is_id(name) or bool(_LABEL.fullmatch(name))


def row_labels(columns: Sequence[tuple[str, Sequence[str]]]) -> pandas.Index | None:
    """The best of these named columns of ids or text, if any can label the rows."""

    def rank(column: tuple[str, Sequence[str]]) -> int:
        name, cells = column
        if len(set(cells)) < len(cells):
            return 3 if is_id(name) else 5
        if not _ROW_NUMBER.fullmatch(name):
            return 0 if is_id(name) else 1
        return 4 if list(cells) == list(map(str, range(len(cells)))) else 2

    # Best are ids, then other distinct text, reordered row numbers, repeated ids, and a mere count.
    best = min(columns, key=rank, default=None)
    if best is None or rank(best) > 3:
        return None
    is_float = all(map(_FLOAT_SPELLING.fullmatch, best[1]))
    return pandas.Index([f"{float(a):.17g}" for a in best[1]] if is_float else list(best[1]))


def refuse_unnamed_ids(values: Float[np.ndarray, "n p"], names: Sequence[str]) -> None:
    is_whole = (values == values.round()).all(0)
    for column, name in zip(values.T[is_whole], np.array(names)[is_whole], strict=True):
        distinct = len(np.unique(column)) == len(column) > 2
        is_counting = np.ptp(column) == len(column) - 1
        if distinct and len(names) > 1 and (is_counting or not is_whole.all()):
            raise Unsupported(
                f"column {name} holds a different whole number in every row, as ids do. Head it "
                "'id' to leave it out, or pick the columns by name."
            )
