"""Rows are matched by position. Whatever carries row labels too is checked against the others."""

import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jdsim.core.confounders import map_named

_ADVICE = (
    "Match the rows by label with jdsim.align, or --align on the command line. To match them by "
    "position on purpose, as for translations, pass np.asarray(x), or for files labels=False or "
    "--no-labels."
)
_FILE_TYPE = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|wav|flac|mp3|mp4|txt)$", re.IGNORECASE)


class CondensedRDMs(np.ndarray):
    """One condensed RDM, or one in each row, with the labels that a file gave its conditions.

    A row of it keeps the labels. Anything else made from it may be in another order, and has none.
    """

    conditions: Any = None

    @classmethod
    def of(cls, distances: np.ndarray, conditions: Any) -> "CondensedRDMs":
        labelled = distances.view(cls)
        labelled.conditions = conditions
        return labelled

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        is_row = self.ndim == 2 and isinstance(key, numbers.Integral)
        return self.of(part, self.conditions) if is_row else part


def indexes(value: Any) -> list:
    """The pandas index of each axis, or None for one that has no labels."""
    if isinstance(value, CondensedRDMs):
        return [value.conditions]
    library = type(value).__module__.partition(".")[0]
    if library == "xarray" and hasattr(value, "indexes"):
        return [value.indexes.get(dim) for dim in value.dims]
    return list(getattr(value, "axes", [])) if library == "pandas" else []


def as_text(index: Any) -> list[str]:
    """Labels in one spelling, as files vary: 7 as "7", "cat.jpg" as "cat", and accents composed."""
    whole = (int(a) if isinstance(a, float) and a.is_integer() else a for a in index.tolist())
    labels = [unicodedata.normalize("NFC", str(label)) for label in whole]
    stems = [_FILE_TYPE.sub("", label) for label in labels]
    return stems if len(set(stems)) == len(set(labels)) else labels


def is_default(index: Any) -> bool:
    """Whether it is the 0, 1, 2 and so on that pandas gives rows without labels."""
    return getattr(index, "start", None) == 0 and index.step == 1


def some(labels: Iterable[str]) -> str:
    """The first few, for a message."""
    labels = list(labels)
    return ", ".join(map(repr, labels[:5])) + (f" and {len(labels) - 5} more" if labels[5:] else "")


class RowLabels:
    """The labels seen so far in one call."""

    def __init__(self) -> None:
        self._seen: list[tuple[str, Any]] = []

    def check(self, value: Any, name: str, *, square: bool = False) -> None:
        """`value` may be a DataFrame, a Series, a DataArray or `Confounders`. Others pass."""

        def check_one(member: Any, name: str) -> Any:
            for axis, index in enumerate(indexes(member)[: 1 + square]):
                if index is not None:
                    self._add(f"the columns of {name}" if axis else name, index)
            return member

        map_named(check_one, value, name)

    def _add(self, name: str, index: Any) -> None:
        if any(index.equals(old) and _role(index) == _role(old) for _, old in self._seen):
            return
        for old_name, old in self._seen:
            _compare(old_name, old, name, index)
        self._seen.append((name, index))


def _is_row_numbers(index: Any) -> bool:
    """Whether it is pandas' default index, or what slicing or filtering leaves of that."""
    return index.name is None and index.dtype.kind in "iu"


def _role(index: Any) -> tuple[bool, bool]:
    return is_default(index), _is_row_numbers(index)


def is_count(labels: Sequence[str], starts: Iterable[int] = (0, 1)) -> bool:
    """Whether they only number the rows or the columns, from one of those `starts`."""
    return any(list(labels) == [str(start + i) for i in range(len(labels))] for start in starts)


def _compare(a_name: str, a_index: Any, b_name: str, b_index: Any) -> None:
    a, b = as_text(a_index), as_text(b_index)
    in_a, in_b = set(a), set(b)
    has_default, are_disjoint = is_default(a_index) or is_default(b_index), in_a.isdisjoint(in_b)
    # Unequal numbers of rows are refused later, with a clearer error.
    if a == b or (len(a) != len(b) and (has_default or are_disjoint or in_a == in_b)):
        return
    # A default index cannot conflict with real ids. It can with the row numbers of another slice.
    only_counts = has_default or (are_disjoint and (is_count(a) or is_count(b)))
    if in_a != in_b and only_counts and not all(map(_is_row_numbers, (a_index, b_index))):
        return
    if in_a != in_b and not are_disjoint:
        differences = [_only(a_name, a, in_b), _only(b_name, b, in_a)]
        raise ValueError(
            f"the labels of {a_name} and {b_name} only partly agree: "
            f"{', and '.join(filter(None, differences))}. {_ADVICE}"
        )
    row = next(i for i in range(len(a)) if a[i] != b[i])
    fault = "different labels" if are_disjoint else "the same labels in different orders"
    raise ValueError(
        f"{a_name} and {b_name} have {fault}: row {row} is {a[row]!r} in the one and {b[row]!r} in "
        f"the other. {_ADVICE}"
    )


def _only(name: str, labels: Sequence[str], others: set[str]) -> str:
    own = [label for label in dict.fromkeys(labels) if label not in others]
    return f"only {name} has {some(own)}" if own else ""
