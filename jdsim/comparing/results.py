"""How a comparison's result is laid out: its labels, its matched layers, its table of models."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray
from jaxtyping import Int

from jdsim.capturing.baseline import gram_factor
from jdsim.comparing.loading import Model
from jdsim.comparing.passes import Capture
from jdsim.core.grid import Grid, Match
from jdsim.core.sources import Source


@dataclass(frozen=True)
class Side:
    """The models along `x` or along `y`, and the further confounders that all of them have."""

    models: Mapping[Model, Capture]
    further: Sequence[Source]

    @cached_property
    def names(self) -> list[Hashable]:
        return [model.name for model in self.models]

    @cached_property
    def by_model(self) -> list[list[Hashable]]:
        return [list(capture.layers) for capture in self.models.values()]

    @cached_property
    def owners(self) -> Int[np.ndarray, " layers"]:
        """Each layer's model, by its place in `models`."""
        return np.repeat(range(len(self.models)), list(map(len, self.by_model)))

    @cached_property
    def layers(self) -> list[Hashable]:
        return [layer for layers in self.by_model for layer in layers]

    @cached_property
    def labels(self) -> list[Hashable]:
        named = (f"{self.names[i]}: {a}" for i, a in zip(self.owners, self.layers, strict=True))
        return list(named) if self.names[1:] else self.layers


class Layout:
    """Two models are one on each side. Many are all on both, or `against` one of them on `y`.

    Attributes:
        match: Each label of `x` with its partner in `y`, if the result needs no other cells.
    """

    def __init__(self, x: Side, y: Side, match: Match) -> None:
        self.x, self.y, self.groups = x, y, next(iter(x.models.values())).groups
        self._sides, is_many = {"x": x, "y": y}, len(x.models) > 1
        self._picks: dict[str, xarray.DataArray] = {}
        self.match: dict[Hashable, Hashable] | None = None
        self.is_all_pairs = len(y.models) > 1
        is_against = is_many and not self.is_all_pairs
        if is_against and match is None:
            match = "layer" if all(layers == y.layers for layers in x.by_model) else "depth"
        if match is None:
            return
        leader = max(y.by_model if is_against else x.by_model, key=len)

        def partners(layers: list[Hashable]) -> dict:
            return Grid.of([(a,) for a in leader], [(a,) for a in layers], match).partners

        ys = list(map(partners, y.by_model))
        xs = list(map(partners, x.by_model)) if is_many else [{name: name for name in leader}]
        if not (common := [name for name in leader if all(name in one for one in ys)]):
            raise ValueError("match='layer' found no layer that all models have. Use 'depth'.")
        for (dim, side), each in zip(self._sides.items(), (xs, ys), strict=True):
            place = {pair: i for i, pair in enumerate(zip(side.owners, side.layers, strict=True))}
            picks = [[place[owner, one[name]] for name in common] for owner, one in enumerate(each)]
            coords = {f"{dim}_model": side.names, "layer": common}
            table = xarray.DataArray(picks, coords, list(coords))
            self._picks[dim] = table if each[1:] else table.squeeze(f"{dim}_model", drop=True)
        down, across = (picks.values.ravel() for picks in xarray.broadcast(*self._picks.values()))
        pairs = {(x.labels[i], y.labels[j]) for i, j in zip(down, across, strict=True)}
        self.match = dict(pairs) if len(dict(pairs)) == len(pairs) else None
        if is_against:
            are_steps = all(isinstance(name, numbers.Real) for name in x.names)
            self._picks["x"] = self._picks["x"].rename(x_model="step" if are_steps else "model")

    def as_table(self, cells: xarray.DataArray) -> xarray.DataArray:
        """A sweep's result over `x` and `y`. With `match`, a row holds its one score throughout."""
        if not self.match:
            return cells
        rows = cells.drop_vars(["x", "y"]).rename(layer="x").reindex(x=self.x.labels)
        return rows.expand_dims(y=self.y.labels, axis=rows.dims.index("x") + 1)

    def arranged(self, cells: Any) -> Any:
        """Variables over `x` and `y`, on the matched layers alone if there is a match."""
        if not self._picks:
            return cells
        named = cells.assign_coords(x=self.x.layers, y=self.y.layers)
        return named.isel(self._picks).transpose(..., "layer")

    def top_shares(self) -> xarray.Dataset:
        """The share of each layer that one direction holds."""
        result, shares = xarray.Dataset(), dict[Source, float]()
        for dim, side in self._sides.items():
            layers = [one for capture in side.models.values() for one in capture.layers.values()]
            shares |= {layer: _top_share(layer) for layer in layers if layer not in shares}
            result[f"{dim}_top_share"] = dim, [shares[layer] for layer in layers]
            result.coords[dim] = side.labels
        return self.arranged(result)

    def with_model_names(self, result: xarray.Dataset) -> xarray.Dataset:
        """So that `.sel(model_of_x=..., model_of_y=...)` picks one pair of many models."""
        for dim, side in self._sides.items() if self.is_all_pairs and not self._picks else ():
            names = [side.names[owner] for owner in side.owners]
            coords = {f"model_of_{dim}": (dim, names), f"layer_of_{dim}": (dim, side.layers)}
            result = result.assign_coords(coords).set_xindex(f"model_of_{dim}")
        return result

    def best_in_each_model(self, dim: str, cells: xarray.DataArray) -> xarray.DataArray:
        """The highest of each model's cells along that dim."""
        best = np.fmax.reduceat(cells.values, self._starts, cells.dims.index(dim))
        return xarray.DataArray(best, dims=cells.dims)

    def between_models(self, in_y: xarray.DataArray, in_x: xarray.DataArray) -> xarray.DataArray:
        """For each two models, the mean over the layers of both of the best score in the other."""

        def sums(value: Any) -> np.ndarray:
            down = np.add.reduceat(value(in_y.values), self._starts, 0)
            return down + np.add.reduceat(value(in_x.values), self._starts, 1)

        counts, names = sums(lambda best: 1 * ~np.isnan(best)), self.x.names
        mean = sums(np.nan_to_num) / np.where(counts, counts, np.nan)
        return xarray.DataArray(mean, [("x_model", names), ("y_model", names)])

    @property
    def _starts(self) -> Int[np.ndarray, " models"]:
        return np.flatnonzero(np.diff(self.x.owners, prepend=-1))


def _top_share(layer: Source) -> float:
    """As in `diagnose`, but in NumPy, which compiles nothing for each width."""
    factor = gram_factor(layer.read(), layer.name)
    if not 0 < abs(factor).max() < np.inf:
        return np.nan
    squares = np.linalg.eigvalsh(factor.T @ factor) ** 2
    return float(squares.max() / squares.sum())
