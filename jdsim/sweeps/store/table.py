"""The scores known so far, between layers that are named by keys, and their records in a store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

Record = dict[str, Any]

_AS_Y = " as y"


def without_side(key: str) -> str:
    return key.removesuffix(_AS_Y)


class Block(NamedTuple):
    """The scores between some keys, of which only those in `cells` count."""

    x: list[str]
    y: list[str]
    cells: Bool[np.ndarray, "x y"]
    scores: Float[np.ndarray, "*draws x y"]


class ScoreTable:
    """A score fills its cell, and also its mirror image where both keys are on both sides.

    If scores are not `symmetric`, the keys of `y` are marked, so that no key is on both sides.
    With a number of `draws`, each cell has that many scores.
    """

    def __init__(
        self,
        x: Sequence[str],
        y: Sequence[str],
        wanted: Bool[np.ndarray, "x y"] | bool = False,
        *,
        symmetric: bool = True,
        draws: int | None = None,
    ) -> None:
        self._mark = "" if symmetric else _AS_Y
        self.x, self.y = list(x), self.as_y(y)
        self._rows = {key: i for i, key in enumerate(dict.fromkeys(self.x))}
        self._columns = {key: i for i, key in enumerate(dict.fromkeys(self.y))}
        # The last row and column take whatever belongs to no cell.
        shape = len(self._rows) + 1, len(self._columns) + 1
        self._scores = np.full(shape if draws is None else (draws, *shape), np.nan)
        self._known, self._wanted = np.zeros((2, *shape), bool)
        np.logical_or.at(self._wanted, self._places(self.x, self.y), wanted)
        self.undefined: set[str] = set()

    def as_y(self, keys: Sequence[str]) -> list[str]:
        return [key + self._mark for key in keys]

    def _places(self, x: Sequence[str], y: Sequence[str]) -> tuple[Int[np.ndarray, "..."], ...]:
        return np.ix_([self._rows.get(k, -1) for k in x], [self._columns.get(k, -1) for k in y])

    def missing(self, x: Sequence[str], y: Sequence[str]) -> Bool[np.ndarray, "x y"]:
        """The wanted cells of that block that have no score yet, each unordered pair once."""
        places = self._places(x, y)
        missing = self._wanted[places] & ~self._known[places]
        x_order, y_order = ({key: i for i, key in enumerate(keys)} for keys in (x, y))
        if both := [key for key in x_order if key in y_order]:
            square = np.ix_([x_order[key] for key in both], [y_order[key] for key in both])
            missing[square] &= ~np.tril(missing[square].T, -1)
        return missing

    def count_missing(self) -> int:
        return int(self.missing(list(self._rows), list(self._columns)).sum())

    def unfinished(self) -> tuple[set[str], set[str]]:
        """The keys of x and of y that some missing cell needs."""
        missing = self._wanted & ~self._known
        rows, columns = missing.sum(1), missing.sum(0)
        return (
            {key for key, i in self._rows.items() if rows[i]},
            {without_side(key) for key, j in self._columns.items() if columns[j]},
        )

    def put(self, block: Block) -> None:
        i, j = np.nonzero(block.cells)
        for x, y, down, across in ((block.x, block.y, i, j), (block.y, block.x, j, i)):
            rows, columns = (place.ravel() for place in self._places(x, y))
            self._scores[..., rows[down], columns[across]] = block.scores[..., i, j]
            self._known[rows[down], columns[across]] = True

    def expect(self, x: list[str], y: list[str], cells: Bool[np.ndarray, "x y"]) -> None:
        """Count those cells as known, since their scores are on the way."""
        self.put(Block(x, y, cells, np.full(cells.shape, np.nan)))

    def between(self, x: list[str], y: list[str]) -> Block:
        rows, columns = self._places(x, y)
        return Block(x, y, self._known[rows, columns], self._scores[..., rows, columns])

    def scores(self) -> Float[np.ndarray, "*draws x y"]:
        return self.between(self.x, self.y).scores

    def record(self, block: Block) -> Record:
        """A block in a form that suits JSON, with null for NaN."""
        x, y, cells, scores = block
        listed = np.ma.masked_invalid(scores).tolist()
        if scores.ndim == 3:
            return {"x": x, "y": list(map(without_side, y)), "scores": listed}
        return {
            "x": x,
            "y": y,
            "cells": [[i, j, listed[i][j]] for i, j in np.argwhere(cells).tolist()],
            "undefined": sorted(self.undefined & {*map(without_side, x + y)}),
        }

    def absorb(self, record: Record) -> None:
        x, y = record["x"], record["y"]
        cells = np.full((len(x), len(y)), "scores" in record)
        if "scores" in record:
            return self.put(Block(x, self.as_y(y), cells, np.array(record["scores"], float)))
        i, j, found = np.array(record["cells"], float).reshape(-1, 3).T
        places, scores = (i.astype(int), j.astype(int)), np.empty(cells.shape)
        cells[places], scores[places] = True, found
        self.undefined.update(record["undefined"])
        return self.put(Block(x, y, cells, scores))
