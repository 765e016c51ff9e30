"""Which columns of a table are features, and which one labels the rows."""

import fnmatch
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas
from jaxtyping import Bool, Float

from jdsim.core.row_labels import is_count
from jdsim.io.readers import Unsupported

# The titles that declare a column of whole numbers to be no features: row numbers, ids, classes.
_TITLES = re.compile(
    r"(?P<row>|unnamed: 0.*|level_0|idx|index|row|#)|(?P<id>(.*[ _.-])?(u?id|idx|index))"
    r"|labels?|class|category|target",
    re.IGNORECASE,
)


class Choices(NamedTuple):
    """The arguments of `jdsim.io.load`, which describes them."""

    names: Sequence[str] = ()
    header: bool | None = None
    keep: Sequence[str] = ()
    drop: Sequence[str] = ()


def is_id(name: str, kinds: Sequence[str] = ("row", "id")) -> bool:
    return getattr(_TITLES.fullmatch(name), "lastgroup", None) in kinds


def feature_columns(
    names: Sequence[str],
    values: Float[np.ndarray, "n p"],
    is_text: Bool[np.ndarray, " p"],
    is_flag: Bool[np.ndarray, " p"],
    choices: Choices,
) -> list[int]:
    """The places of the features. `values` has NaN for text, and 1 and 0 for True and False."""
    if missing := [name for name in choices.names if name not in names]:
        raise Unsupported(f"it has no column {missing[0]!r}.")

    def among(patterns: Sequence[str]) -> Bool[np.ndarray, " p"]:
        return np.array([any(a == p or fnmatch.fnmatchcase(a, p) for p in patterns) for a in names])

    is_whole, is_kept = ((values == values.round()) | np.isnan(values)).all(0), among(choices.keep)
    # The index that pandas writes has no title, and may hold floats.
    is_label = (is_whole & [bool(_TITLES.fullmatch(name)) for name in names]) | np.isin(names, [""])
    is_feature = ~is_text & ~among(choices.drop) & (is_kept | ~is_label)
    if choices.names:
        is_feature = np.isin(names, choices.names)
    if not is_feature.any() or not len(values):
        raise Unsupported(
            "it has no column of numbers. Layers may also be arrays, as in .npy or .safetensors."
        )
    # In an RDM, some distances are whole and others are not.
    features = values[:, is_feature]
    is_rdm = features.shape[0] == features.shape[1] and len(np.unique(features.diagonal())) == 1
    if not choices.names and is_feature.sum() > 1 and not is_rdm:
        whole = _could_be_ids(values, is_feature & is_whole & ~is_flag, is_feature & ~is_whole)
        doubts = dict.fromkeys(_rising(values, is_feature), "only rises, as ids and times do")
        doubts |= dict.fromkeys(whole, "holds whole numbers, as ids and labels do")
        for name, doubt in ((names[i], doubt) for i, doubt in doubts.items() if not is_kept[i]):
            raise Unsupported(
                f"column {name} {doubt}, and so may be no feature. Leave it out with "
                f"drop={name!r}, or take it with keep={name!r}, which on the command line are "
                "--drop and --keep. Head it 'id' if it names the rows."
            )
    return np.flatnonzero(is_feature).tolist()


def _rising(values: Float[np.ndarray, "n p"], among: Bool[np.ndarray, " p"]) -> list[int]:
    """The columns that rise in every row, if there are too many rows for that to be chance."""
    is_telling = math.factorial(min(len(values), 20)) > 1000 * values.shape[1]
    with np.errstate(invalid="ignore"):
        return np.flatnonzero(among & is_telling & (np.diff(values, axis=0) > 0).all(0)).tolist()


def _could_be_ids(
    values: Float[np.ndarray, "n p"],
    is_whole: Bool[np.ndarray, " p"],
    is_float: Bool[np.ndarray, " p"],
) -> list[int]:
    """The columns of whole numbers that are the odd ones out, or that count the rows."""
    # A dead unit is whole too, but changes no score.
    varying = [int(i) for i in np.flatnonzero(is_whole) if np.ptp(values[:, i]) > 0]
    if len(varying) <= is_float.sum():
        return varying
    distinct = [i for i in varying if len(np.unique(values[:, i])) == len(values) > 2]
    return [i for i in distinct if is_float.any() or np.ptp(values[:, i]) == len(values) - 1]


def row_labels(columns: Sequence[tuple[str, Sequence[str]]]) -> pandas.Index | None:
    """The best of these named columns of ids or text, if any can label the rows."""

    def rank(column: tuple[str, Sequence[str]]) -> int:
        name, cells = column
        if len(set(cells)) < len(cells):
            return 3 if is_id(name) else 5
        if is_id(name, ["row"]):
            return 4 if is_count(cells, starts=[0]) else 2
        return 0 if is_id(name) else 1

    # Best are ids, then other distinct text, reordered row numbers, repeated ids, and a mere count.
    best = min(columns, key=rank, default=None)
    if best is None or rank(best) > 3:
        return None
    name, cells = best
    # An id may have gone through a float, as 7.0 or 7.000e+00.
    if all(re.fullmatch(r"\d+\.0+|\d\.\d+e\+\d+", cell) for cell in cells):
        cells = [f"{float(cell):.17g}" for cell in cells]
    # Row numbers that are left from a larger table become numbers again, as pandas had them. R's
    # count from 1 tells of no such table.
    are_numbers = all(re.fullmatch(r"0|[1-9]\d{0,15}", cell) for cell in cells)
    is_left = are_numbers and is_id(name, ["row"]) and not is_count(cells, starts=[1])
    return pandas.Index(list(map(int if is_left else str, cells)))
