"""The scores known so far, between representations that are named by keys."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

_AS_Y = " as y"


def as_y(key: str, *, symmetric: bool) -> str:
    """The key of a representation on the side of y. An asymmetric measure has one for each side."""
    return key if symmetric else key + _AS_Y


def without_side(key: str) -> str:
    return key.removesuffix(_AS_Y)


class Table:
    """A score fills its cell, and also its mirror image where both keys are on both sides."""

    def __init__(self, x_keys: Sequence[str], y_keys: Sequence[str]) -> None:
        self._x_keys, self._y_keys = x_keys, y_keys
        self._rows = {key: i for i, key in enumerate(dict.fromkeys(x_keys))}
        self._columns = {key: i for i, key in enumerate(dict.fromkeys(y_keys))}
        # The last row and column take whatever belongs to no cell.
        self._scores = np.full((len(self._rows) + 1, len(self._columns) + 1), np.nan)
        self._known = np.zeros(self._scores.shape, bool)
        self._wanted = np.zeros(self._scores.shape, bool)
        self.undefined: set[str] = set()

    def _places(self, x: Sequence[str], y: Sequence[str]) -> tuple[Int[np.ndarray, "..."], ...]:
        return np.ix_([self._rows.get(k, -1) for k in x], [self._columns.get(k, -1) for k in y])

    def want(self, wanted: Bool[np.ndarray, "x y"]) -> None:
        np.logical_or.at(self._wanted, self._places(self._x_keys, self._y_keys), wanted)

    def missing(self, x: Sequence[str], y: Sequence[str]) -> Bool[np.ndarray, "x y"]:
        """The wanted cells of that block that have no score yet, each unordered pair once."""
        places = self._places(x, y)
        missing = self._wanted[places] & ~self._known[places]
        x_order, y_order = ({key: i for i, key in enumerate(keys)} for keys in (x, y))
        both = [key for key in x_order if key in y_order]
        square = np.ix_([x_order[key] for key in both], [y_order[key] for key in both])
        if both:
            missing[square] &= ~np.tril(missing[square].T, -1)
        return missing

    def expect(self, x: Sequence[str], y: Sequence[str], cells: Bool[np.ndarray, "x y"]) -> None:
        """Count those cells as known, since their scores are on the way."""
        self._known[self._places(x, y)] |= cells
        self._known[self._places(y, x)] |= cells.T

    def unfinished(self) -> set[str]:
        """The representations that some missing cell needs."""
        missing = self._wanted & ~self._known
        rows = {key for key, i in self._rows.items() if missing[i].any()}
        return rows | {without_side(key) for key, j in self._columns.items() if missing[:, j].any()}

    def absorb(self, record: dict[str, Any]) -> None:
        """Take in a record of scores, in which null is NaN."""
        if not record["cells"]:
            return
        i, j, scores = np.array(record["cells"], float).T
        x, y = (
            np.array(record["x"], object)[i.astype(int)],
            np.array(record["y"], object)[j.astype(int)],
        )
        for first, second in ((x, y), (y, x)):
            rows, columns = (place.ravel() for place in self._places(first, second))
            self._scores[rows, columns], self._known[rows, columns] = scores, True
        self.undefined.update(record["undefined"])

    def block(
        self, x: Sequence[str], y: Sequence[str]
    ) -> tuple[Float[np.ndarray, "x y"], Bool[np.ndarray, "x y"]]:
        """The scores between those keys, and which of them are known."""
        return self._scores[self._places(x, y)], self._known[self._places(x, y)]

    def scores(self) -> Float[np.ndarray, "x y"]:
        return self._scores[self._places(self._x_keys, self._y_keys)]


def record(
    x: Sequence[str],
    y: Sequence[str],
    scores: Float[np.ndarray, "x y"],
    computed: Bool[np.ndarray, "x y"],
    undefined: set[str],
) -> dict[str, Any]:
    """The computed cells of a block, in a form that suits JSON."""
    cells = [
        [i, j, None if np.isnan(scores[i, j]) else float(scores[i, j])]
        for i, j in np.argwhere(computed).tolist()
    ]
    here = undefined & {*map(without_side, [*x, *y])}
    return {"x": list(x), "y": list(y), "cells": cells, "undefined": sorted(here)}
