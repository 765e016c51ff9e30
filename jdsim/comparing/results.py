"""How a comparison's result is laid out: its labels, its matched layers, its table of models."""

import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import xarray
from jaxtyping import Float, Int

from jdsim.comparing.passes import Trained
from jdsim.stats.diagnostics import top_share
from jdsim.stats.judging import calibrated_score
from jdsim.sweeps.grid import Grid, Match
from jdsim.sweeps.sources import Source

Table = Float[np.ndarray, "x y"]


@dataclass(frozen=True)
class Side:
    """The models along `x` or along `y`, and the further confounders that all of them have."""

    models: Sequence[Trained]
    further: Sequence[Source]

    @property
    def owners(self) -> Int[np.ndarray, " layers"]:
        """Each layer's model, by its place in `models`."""
        return np.repeat(range(len(self.models)), [len(m.capture.layers) for m in self.models])

    @property
    def layers(self) -> list[Hashable]:
        return [layer for model in self.models for layer in model.capture.layers]

    @property
    def labels(self) -> list[Hashable]:
        named = [f"{m.name}: {layer}" for m in self.models for layer in m.capture.layers]
        return list(named) if self.models[1:] else self.layers


class Layout:
    """Two models are one on each side. Many are all on both, or `against` one of them on `y`."""

    def __init__(self, x: Side, y: Side, match: Match) -> None:
        self.x, self.y, self.is_many = x, y, len(x.models) > 1
        self._sides = {"x": x, "y": y}
        self._picks: dict[str, xarray.DataArray] = {}
        self.is_against = self.is_many and not y.models[1:]
        if self.is_against and match is None:
            is_alike = all(list(model.capture.layers) == y.layers for model in x.models)
            match = "layer" if is_alike else "depth"
        if match is None:
            return
        leaders = y.models if self.is_against else x.models
        leader = max((list(model.capture.layers) for model in leaders), key=len)

        def partners(model: Trained) -> dict:
            own: list[tuple] = [(name,) for name in model.capture.layers]
            return Grid.of([(name,) for name in leader], own, match).partners

        ys = list(map(partners, y.models))
        xs = list(map(partners, x.models)) if self.is_many else [{name: name for name in leader}]
        if not (common := [name for name in leader if all(name in one for one in ys)]):
            raise ValueError("match='layer' found no layer that all models have. Use 'depth'.")
        for (dim, side), each in zip(self._sides.items(), (xs, ys), strict=True):
            place = {pair: i for i, pair in enumerate(zip(side.owners, side.layers, strict=True))}
            picks = [[place[owner, one[name]] for name in common] for owner, one in enumerate(each)]
            coords = {f"{dim}_model": [model.name for model in side.models], "layer": common}
            table = xarray.DataArray(picks, coords, list(coords))
            self._picks[dim] = table if each[1:] else table.squeeze(f"{dim}_model", drop=True)
        if self.is_against:
            are_steps = all(isinstance(model.name, numbers.Real) for model in x.models)
            self._picks["x"] = self._picks["x"].rename(x_model="step" if are_steps else "model")

    def arranged(self, cells: Any) -> Any:
        """Variables over `x` and `y`, on the matched layers alone if there is a match."""
        if not self._picks:
            return cells
        named = cells.assign_coords(x=self.x.layers, y=self.y.layers)
        return named.isel(self._picks).transpose(..., "layer")

    def empty_result(self) -> xarray.Dataset:
        """The coordinates, and the share of each layer that one direction holds."""
        result, shares = xarray.Dataset(), dict[Source, float]()
        for dim, side in self._sides.items():
            layers = [one for m in side.models for one in m.capture.layers.sources.values()]
            # As in a sweep, so that JAX compiles the Gram of each width only once.
            with jax.set_mesh(None):
                shares |= {s: top_share(s.read(), s.name) for s in layers if s not in shares}
            result[f"{dim}_top_share"] = dim, [shares[layer] for layer in layers]
            result.coords[dim] = side.labels
        return self.arranged(result)

    def with_model_names(self, result: xarray.Dataset) -> xarray.Dataset:
        """So that `.sel(model_of_x=..., model_of_y=...)` picks one pair of many models."""
        for dim, side in self._sides.items() if self.is_many and not self._picks else ():
            names = [side.models[owner].name for owner in side.owners]
            coords = {f"model_of_{dim}": (dim, names), f"layer_of_{dim}": (dim, side.layers)}
            result = result.assign_coords(coords).set_xindex(f"model_of_{dim}")
        return result

    def between_models(self, scores: Table, chance: Table, highest: float) -> xarray.DataArray:
        """The mean over both models' layers of each one's best score in the other, calibrated."""
        starts = np.flatnonzero(np.diff(self.x.owners, prepend=-1))

        def sums(scores: Table, chance: Table) -> tuple[np.ndarray, np.ndarray]:
            best, threshold = (np.fmax.reduceat(a, starts, 1) for a in (scores, chance))
            best = calibrated_score(best, threshold, highest)
            total = np.add.reduceat(np.nan_to_num(best), starts)
            return total, np.add.reduceat(1 * ~np.isnan(best), starts)

        (down, count), (across, count_y) = sums(scores, chance), sums(scores.T, chance.T)
        counts = count + count_y.T
        names = {f"{dim}_model": [model.name for model in self.x.models] for dim in "xy"}
        mean = (down + across.T) / np.where(counts, counts, np.nan)
        return xarray.DataArray(mean, names, list(names))
