"""From the passes of some models to their scores, with chance, as one labelled result."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from jdsim.capturing.baseline import Baselines
from jdsim.core.arguments import Data
from jdsim.core.measure import Measure
from jdsim.hub.passes import Untrained
from jdsim.stats.chance import Network, joined, pair_tables, scores_of_copies, table
from jdsim.stats.diagnostics import top_share
from jdsim.stats.intervals import sweep_intervals
from jdsim.stats.levels import calibrated_score
from jdsim.stats.null import null_test
from jdsim.storage.grid import Grid, Match
from jdsim.storage.sources import Archive

Table = Float[np.ndarray, "x y"]


class Captured(NamedTuple):
    """The passes of one model."""

    name: Hashable
    layers: Archive
    untrained: Untrained

    @property
    def baselines(self) -> Baselines:
        return self.untrained.baselines


class Side:
    """The layers of one or more models along the dim `x` or `y`, with further confounders."""

    def __init__(self, dim: str, models: Sequence[Captured], further: tuple[Data, ...]) -> None:
        self.dim, self.models, self.further = dim, models, further
        self.architectures = list(dict.fromkeys(model.baselines for model in models))
        self.pairs = len(models[0].untrained.null[dim])
        # Each layer's model, by its place in `models`.
        self.owners = np.repeat(range(len(models)), [len(model.layers) for model in models])
        self.layers = [layer for model in models for layer in model.layers]
        names = (models[owner].name for owner in self.owners)
        self.labels = list(map("{}: {}".format, names, self.layers)) if models[1:] else self.layers

    def trained(self) -> Network:
        whole = {one: one.without() for one in self.architectures}
        parts = [(model.layers, whole[model.baselines]) for model in self.models]
        return joined(parts, self.further, self.labels)

    def untrained(self, pair: int) -> Network:
        """One network of the null for each architecture."""
        null = {model.baselines: model.untrained.null[self.dim][pair] for model in self.models}
        return joined([(copy, one.without()) for one, copy in null.items()], self.further)

    def places_in_untrained(self) -> Int[np.ndarray, " layers"]:
        starts = np.cumsum([0, *(len(one.copies[0]) for one in self.architectures)])
        start = dict(zip(self.architectures, starts, strict=False))
        return np.concatenate([start[m.baselines] + np.arange(len(m.layers)) for m in self.models])


def matched_layers(
    models: Sequence[Sequence[Hashable]], match: Match, *, is_pair: bool
) -> list[list[Hashable]]:
    """The names that meet, as one list for each model. Of many, the deepest model leads."""
    leader = models[0] if is_pair else max(models, key=len)
    partners = [
        Grid.of([(name,) for name in leader], [(name,) for name in own], match).partners
        for own in (models[1:] if is_pair else models)
    ]
    if not (common := [name for name in leader if all(name in one for one in partners)]):
        raise ValueError("match='layer' found no layer that all models have. Use match='depth'.")
    return [common] * is_pair + [[one[name] for name in common] for one in partners]


@dataclass(frozen=True)
class Comparison:
    x: Side
    y: Side
    # From `matched_layers`, or None for every pair of layers.
    matched: list[list[Hashable]] | None
    # For every sweep, and for that of the trained models alone.
    options: dict[str, Any]
    resampling: dict[str, Any]
    level: float
    store: str | os.PathLike | None

    @property
    def _is_many(self) -> bool:
        return len(self.x.models) > 1

    def result(self, measures: dict[str, Measure]) -> xarray.Dataset:
        result = xarray.Dataset(coords={side.dim: side.labels for side in (self.x, self.y)})
        captures = {id(model.layers): model.layers for model in (*self.x.models, *self.y.models)}
        # As in a sweep, so that JAX compiles the Gram of each width only once.
        with jax.set_mesh(None):
            shares = {
                key: [top_share(one[n], str(n)) for n in one] for key, one in captures.items()
            }
        for side in (self.x, self.y):
            own = [share for model in side.models for share in shares[id(model.layers)]]
            result[f"{side.dim}_top_share"] = side.dim, own
        result = self._arranged(result)
        for title, measure in measures.items():
            found = self._judged(measure)
            result.update(found.rename({name: f"{title}{name}" for name in found}))
        if self._is_many and self.matched is None:
            for side in (self.x, self.y):
                names = [side.models[owner].name for owner in side.owners]
                coords = {f"model_of_{side.dim}": names, f"layer_of_{side.dim}": side.layers}
                result = result.assign_coords({k: (side.dim, v) for k, v in coords.items()})
                result = result.set_xindex(f"model_of_{side.dim}")
        return result

    def _judged(self, measure: Measure) -> xarray.Dataset:
        """One measure's variables, each named by what follows the measure's title."""
        x, options = self.x.trained(), self.options | {"measure": measure}
        y = x if self._is_many else self.y.trained()
        resampled = table(x, y, store=self.store, **options, **self.resampling)
        scores = resampled.isel(resample=0, missing_dims="ignore").reset_coords(drop=True)
        # A store of their own keeps these out of what `load_store` joins.
        options["store"] = self.store and Path(self.store, "chance")
        low, high = self._chance_range(options)
        highest = measure.score_range[1]
        cells = {"_chance_low": low, "_chance_high": high, "_above_chance": scores.values > high}
        cells["_calibrated"] = calibrated_score(scores.values, high, highest)
        if self.resampling:
            ends = sweep_intervals(resampled, level=self.level).clip(*measure.score_range)
            cells |= {f"_{end}": ends[end].values.astype(scores.dtype) for end in ("low", "high")}
        found = xarray.Dataset({"": scores} | {k: (("x", "y"), v) for k, v in cells.items()})
        found = self._arranged(found)
        if self.x.pairs:
            found.update(self._pvalues(found[""], options))
        if self._is_many:
            found["_models"] = self._between_models(scores.values, high, highest)
        return found

    def _chance_range(self, options: dict[str, Any]) -> list[Table]:
        x, y, quiet = self.x, self.y, None if options["progress"] else True
        track = partial(tqdm, desc="chance", unit="pair", disable=quiet, leave=False)
        tables = scores_of_copies(
            x.architectures, y.architectures, x.further, y.further, track=track, **options
        )
        return [
            np.block(
                [[end.reduce(tables[a.baselines, b.baselines]) for b in y.models] for a in x.models]
            )
            for end in (np.fmin, np.fmax)
        ]

    def _pvalues(self, scores: xarray.DataArray, options: dict[str, Any]) -> xarray.Dataset:
        x, y = self.x, self.y
        pairs = ((x.untrained(i), y.untrained(i)) for i in range(x.pairs))
        null = pair_tables(pairs, **options).isel(
            x=x.places_in_untrained(), y=y.places_in_untrained()
        )
        if self._is_many:
            # Whether a model is like itself needs no test.
            null = null.where(np.not_equal.outer(x.owners, y.owners))
        null = self._arranged(null).transpose(*scores.dims, "pair").values
        # As one list of cells, all count toward the correction.
        test = null_test(
            xarray.DataArray(scores.values.ravel(), dims="layer"),
            xarray.DataArray(null.reshape(scores.size, -1), dims=("layer", "pair")),
        )
        names = "pvalue", "adjusted_pvalue"
        return xarray.Dataset(
            {f"_{n}": (scores.dims, test[n].values.reshape(scores.shape)) for n in names}
        )

    def _between_models(self, scores: Table, high: Table, highest: float) -> xarray.DataArray:
        """Each layer's best score in the other model, against the best of any untrained pair."""
        starts = np.flatnonzero(np.diff(self.x.owners, prepend=-1))

        def sums(scores: Table, high: Table) -> tuple[np.ndarray, np.ndarray]:
            own, chance = (np.fmax.reduceat(a, starts, 1) for a in (scores, high))
            best = calibrated_score(own, chance, highest)
            total = np.add.reduceat(np.nan_to_num(best), starts)
            return total, np.add.reduceat(1 * ~np.isnan(best), starts)

        (down, count), (across, count_y) = sums(scores, high), sums(scores.T, high.T)
        counts = count + count_y.T
        mean = (down + across.T) / np.where(counts, counts, np.nan)
        return xarray.DataArray(mean, self._model_names(), ("x_model", "y_model"))

    def _model_names(self) -> dict[str, list[Hashable]]:
        return {f"{side}_model": [model.name for model in self.x.models] for side in "xy"}

    def _arranged(self, cells: Any) -> Any:
        """Variables over `x` and `y`, on the matched layers alone if there is a match."""
        if self.matched is None:
            return cells
        models, picks = self.x.models if self._is_many else [*self.x.models, *self.y.models], []
        for number, (model, names) in enumerate(zip(models, self.matched, strict=True)):
            start = np.searchsorted(self.x.owners, number) if self._is_many else 0
            picks.append([start + list(model.layers).index(name) for name in names])
        if self._is_many:
            leader = max(range(len(models)), key=lambda number: len(models[number].layers))
            places = {s: xarray.DataArray(picks, dims=(f"{s}_model", "layer")) for s in "xy"}
            coords = self._model_names() | {"layer": self.matched[leader]}
        else:
            places = {
                s: xarray.DataArray(own, dims="layer") for s, own in zip("xy", picks, strict=True)
            }
            coords = {"layer": self.matched[0]}
        named = cells.assign_coords(x=self.x.layers, y=self.y.layers)
        return named.isel(places).assign_coords(coords).transpose(..., "layer")
