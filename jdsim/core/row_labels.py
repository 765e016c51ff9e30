"""Rows are matched by position. Whatever carries row labels too is checked against the others."""

import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jdsim.core.confounders import map_named

_ADVICE = (
    "Match the rows by label with jdsim.align, or --align on the command line. To match them by "
    "position, pass plain arrays."
)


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
    """Labels are compared as text, since a file holds 7 as "7"."""
    labels = index.tolist()
    return [str(int(a) if isinstance(a, float) and a.is_integer() else a) for a in labels]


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
        if any(index.equals(old) and is_default(index) >= is_default(old) for _, old in self._seen):
            return
        for old_name, old in self._seen:
            _compare(old_name, old, name, index)
        self._seen.append((name, index))


def _compare(a_name: str, a_index: Any, b_name: str, b_index: Any) -> None:
    a, b = as_text(a_index), as_text(b_index)
    if a == b:
        return
    in_a, in_b = set(a), set(b)
    if in_a == in_b and len(a) == len(b):
        row = next(i for i in range(len(a)) if a[i] != b[i])
        raise ValueError(
            f"{a_name} and {b_name} have the same labels in different orders: row {row} is "
            f"{a[row]!r} in the one and {b[row]!r} in the other. {_ADVICE}"
        )
    overlap, has_default = not in_a.isdisjoint(in_b), is_default(a_index) or is_default(b_index)
    if overlap and in_a != in_b and not has_default:
        differences = [_only(a_name, a, in_b), _only(b_name, b, in_a)]
        raise ValueError(
            f"the labels of {a_name} and {b_name} only partly agree: "
            f"{', and '.join(filter(None, differences))}. {_ADVICE}"
        )
    # These may be right, as for a sentence and its translation. Unequal lengths are refused later.
    if len(a) == len(b) and (overlap or not has_default):
        row = next(i for i in range(len(a)) if a[i] != b[i])
        warnings.warn(
            f"{a_name} and {b_name} have different labels, and their rows are matched by position: "
            f"row {row} is {a[row]!r} in the one and {b[row]!r} in the other. If that is right, "
            "pass plain arrays.",
            stacklevel=2,
        )


def _only(name: str, labels: Sequence[str], others: set[str]) -> str:
    own = [label for label in dict.fromkeys(labels) if label not in others]
    return f"only {name} has {some(own)}" if own else ""
