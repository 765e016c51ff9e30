"""Rows are matched by position. Where they carry labels too, check that the two agree."""

from typing import Any

from jdsim.core.confounders import map_named


class RowLabels:
    """The labels seen so far. Other labels say nothing, but the same in another order are wrong."""

    def __init__(self) -> None:
        self._seen: dict[frozenset, tuple[str, list]] = {}

    def check(self, value: Any, name: str, *, square: bool = False) -> None:
        """`value` may be a DataFrame, a Series, a DataArray or `Confounders`. Others pass."""

        def check_one(member: Any, name: str) -> Any:
            for axis, labels in enumerate(_labels(member)[: 1 + square]):
                self._compare(labels, f"the columns of {name}" if axis else name)
            return member

        map_named(check_one, value, name)

    def _compare(self, index: Any, name: str) -> None:
        if index is None:
            return
        labels = index.tolist()
        first_name, first = self._seen.setdefault(frozenset(labels), (name, labels))
        if len(first) == len(labels) and first != labels:
            row = next(
                i for i, pair in enumerate(zip(first, labels, strict=True)) if pair[0] != pair[1]
            )
            raise ValueError(
                f"{first_name} and {name} have the same labels in different orders: row {row} is "
                f"{first[row]!r} in the one and {labels[row]!r} in the other. Put them in one "
                "order, as with .loc or .sel, or pass plain arrays."
            )


def _labels(value: Any) -> list:
    """The index of each axis, or None for one that has no labels."""
    library = type(value).__module__.partition(".")[0]
    if library == "xarray" and hasattr(value, "indexes"):
        return [value.indexes.get(dim) for dim in value.dims]
    return list(getattr(value, "axes", [])) if library == "pandas" else []
