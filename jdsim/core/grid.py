"""Which cells a result has, and their labels."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jdsim.core.arguments import check_choice

if TYPE_CHECKING:
    import xarray

# (name,) on a flat side, and (model, layer) on a nested one.
Label = tuple[Hashable, ...]


Match = Literal["layer", "depth"] | Mapping[Hashable, Hashable] | None
# "layer" for layers of one name, or each layer of x with its partner in y.
Pairing = Literal["layer"] | tuple[tuple[Hashable, Hashable], ...] | None


class Grid(NamedTuple):
    x: tuple[Label, ...]
    y: tuple[Label, ...]
    match: Pairing

    @classmethod
    def of(cls, x: list[Label], y: list[Label], match: Match) -> Grid:
        """The grid of those labels, less the ones that `match` leaves without a partner."""
        if match is None:
            return cls(tuple(x), tuple(y), None)
        if isinstance(match, Mapping):
            pairs = _given_pairs(match, _layers(x), _layers(y))
        else:
            check_choice("match", match, ["layer", "depth"], ", a mapping of layers, or None")
            pairs = _namesakes(_layers(x), _layers(y)) if match == "layer" else _by_depth(x, y)
        paired_x = tuple(label for label in x if label[-1] in pairs)
        paired_y = tuple(label for label in y if label[-1] in pairs.values())
        return cls(paired_x, paired_y, "layer" if match == "layer" else tuple(pairs.items()))

    @property
    def partners(self) -> dict[Hashable, Hashable]:
        """The layer of y that each layer of x is matched with."""
        return (
            dict(self.match) if isinstance(self.match, tuple) else {a: a for a in _layers(self.x)}
        )

    def wanted(self) -> Bool[np.ndarray, "x y"]:
        if self.match is None:
            return np.ones((len(self.x), len(self.y)), bool)
        numbers, partners = {layer: i for i, layer in enumerate(_layers(self.y))}, self.partners
        sought = [numbers.get(partners[label[-1]], -1) for label in self.x]
        return np.equal.outer(sought, [numbers[label[-1]] for label in self.y])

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
        result = xarray.DataArray(values, coords, list(coords), name=attrs["measure"], attrs=attrs)
        if not isinstance(self.match, tuple):
            return result
        partners = _index([self.partners[layer] for layer in _layers(self.x)])
        return result.assign_coords(x=("layer", coords["layer"]), y=("layer", partners))


def _layers(labels: Sequence[Label]) -> list[Hashable]:
    return _distinct(label[-1] for label in labels)


def _nearest(name: Hashable, names: list[Hashable]) -> list[str]:
    return difflib.get_close_matches(str(name), map(str, names), cutoff=0)


def _namesakes(x: list[Hashable], y: list[Hashable]) -> dict[Hashable, Hashable]:
    if not (pairs := {layer: layer for layer in x if layer in y}):
        raise ValueError(
            "match='layer' compares layers of one name, but xs and ys have none in common. The "
            f"nearest to {x[0]!r} in ys are {_nearest(x[0], y)}. Pass a mapping, or 'depth'."
        )
    return pairs


def _given_pairs(match: Mapping, x: list[Hashable], y: list[Hashable]) -> dict[Hashable, Hashable]:
    if not match:
        raise ValueError("match is empty. Map each layer of xs to its partner in ys.")
    for side, given, layers in (("xs", match.keys(), x), ("ys", match.values(), y)):
        if missing := [name for name in given if name not in layers]:
            raise ValueError(
                f"match names {missing[0]!r}, but {side} has no such layer. The nearest names are "
                f"{_nearest(missing[0], layers)}."
            )
    return {layer: match[layer] for layer in x if layer in match}


def _by_depth(x: list[Label], y: list[Label]) -> dict[Hashable, Hashable]:
    """The i-th of m layers lies at depth i / m, so the last layers always meet."""
    for side, labels in (("xs", x), ("ys", y)):
        if len(labels) != len(_distinct(label[:-1] for label in labels)) * len(_layers(labels)):
            raise ValueError(
                f"match='depth' needs the same layers in every model of {side}. Sweep each "
                "architecture by itself, or pass a mapping."
            )
    ours, theirs = _layers(x), _layers(y)
    gaps = np.subtract.outer(
        np.arange(1, len(ours) + 1) * len(theirs), np.arange(1, len(theirs) + 1) * len(ours)
    )
    return {layer: theirs[j] for layer, j in zip(ours, abs(gaps).argmin(1), strict=True)}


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
