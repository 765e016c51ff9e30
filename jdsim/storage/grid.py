"""Which cells a result has, and their labels."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

if TYPE_CHECKING:
    import xarray

# (name,) on a flat side, and (model, layer) on a nested one.
Label = tuple[Hashable, ...]


class Grid(NamedTuple):
    x: tuple[Label, ...]
    y: tuple[Label, ...]
    match: str | None

    @classmethod
    def of(cls, x: list[Label], y: list[Label], match: str | None) -> Grid:
        """The grid of those labels, less the ones that `match` leaves without a partner."""
        if match is None:
            return cls(tuple(x), tuple(y), None)
        x_layers, y_layers = (_distinct(label[-1] for label in side) for side in (x, y))
        if not (common := set(x_layers) & set(y_layers)):
            nearest = difflib.get_close_matches(str(x_layers[0]), map(str, y_layers), cutoff=0)
            raise ValueError(
                "match='layer' compares layers of one name, but xs and ys have none in common. "
                f"The nearest to {x_layers[0]!r} in ys are {nearest}."
            )
        paired_x, paired_y = (tuple(a for a in side if a[-1] in common) for side in (x, y))
        return cls(paired_x, paired_y, match)

    def wanted(self) -> Bool[np.ndarray, "x y"]:
        if self.match is None:
            return np.ones((len(self.x), len(self.y)), bool)
        layers = {layer: i for i, layer in enumerate(_distinct(a[-1] for a in self.x + self.y))}
        return np.equal.outer(*([layers[a[-1]] for a in side] for side in (self.x, self.y)))

    def _axes(self) -> dict[str, tuple[str, int]]:
        """For each dim, the side and the part of its labels that it runs over."""
        axes = {}
        for side in ("x", "y"):
            nested = len(getattr(self, side)[0]) == 2
            if nested:
                axes[f"{side}_model"] = side, 0
            if self.match is None:
                axes[f"{side}_layer" if nested else side] = side, -1
        return axes if self.match is None else axes | {"layer": ("x", -1)}

    def coordinates(self) -> dict[str, list[Hashable]]:
        return {
            dim: _distinct(label[part] for label in getattr(self, side))
            for dim, (side, part) in self._axes().items()
        }

    def cells(self) -> tuple[Int[np.ndarray, "2 cells"], tuple[Int[np.ndarray, " cells"], ...]]:
        """Each wanted cell's place in the table of x by y, and its index in the result."""
        places = np.array(np.nonzero(self.wanted()))
        index = []
        for names, (side, part) in zip(
            self.coordinates().values(), self._axes().values(), strict=True
        ):
            position = {name: i for i, name in enumerate(names)}
            along = np.array([position[label[part]] for label in getattr(self, side)])
            index.append(along[places["xy".index(side)]])
        return places, tuple(index)

    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coordinates().values()))

    def arrange(self, table: Float[np.ndarray, "x y"]) -> Float[np.ndarray, "..."]:
        """The table on the result's dims. A layer that a model lacks is NaN."""
        (rows, columns), index = self.cells()
        values = np.full(self.shape(), np.nan, table.dtype)
        values[index] = table[rows, columns]
        return values

    def label(self, values: Float[np.ndarray, "..."], attrs: dict) -> xarray.DataArray:
        import xarray

        coords = {dim: _index(names) for dim, names in self.coordinates().items()}
        return xarray.DataArray(values, coords, list(coords), name=attrs["measure"], attrs=attrs)


def warn_undefined(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"the score is undefined, and NaN, for {', '.join(dict.fromkeys(names))}. Such a layer "
            "is constant, is all explained by the inputs, has NaN or inf in it or its inputs, or "
            "is one that the measure cannot score, as one wider than it is tall under CCA.",
            RuntimeWarning,
            stacklevel=3,
        )


def _distinct(names: Iterable[Hashable]) -> list[Hashable]:
    return list(dict.fromkeys(names))


def _index(names: list[Hashable]) -> np.ndarray:
    """The names as they are: NumPy alone would turn [1, "final"] into two strings."""
    if len(set(map(type, names))) == 1 and np.isscalar(names[0]):
        return np.array(names)
    return np.fromiter(names, object, len(names))
