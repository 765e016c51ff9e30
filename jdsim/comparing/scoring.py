"""The sweeps of a comparison: the models' own table, and the tables of its two nulls."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import xarray
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from jdsim.comparing.baselines import Confounding
from jdsim.comparing.loading import Model
from jdsim.comparing.results import Layout, Side
from jdsim.core.confounders import Confounders
from jdsim.core.draws import draws_needed
from jdsim.core.groups import Groups
from jdsim.core.measure import Measure
from jdsim.core.sources import Archive
from jdsim.stats.chance import Network, null_tables
from jdsim.stats.judging import best_chance, judge, prediction_bound
from jdsim.stats.permutations import shuffled
from jdsim.sweeps.store.place import Place
from jdsim.sweeps.sweep import sweep

Nulls = list[xarray.DataArray]


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """One measure on the layers of a layout. The options are those of `compare`."""

    measure: Measure
    layout: Layout
    confounding: Mapping[Model, Confounding]
    networks: int
    null: int | None
    level: float
    key: PRNGKeyArray
    store: Place | None
    memory: float | str | None
    precision: Any
    progress: bool

    def variables(self, resamples: int | None, chance: bool) -> dict[str, xarray.DataArray]:
        """The `score`, and what is known of its chance, on the dims of the result."""
        halves: Any = {"resamples": resamples, **self._drawing} if resamples else {}
        options = self._options | halves | {"precision": self.precision, "store": self.store}
        layout = self.layout
        resampled = layout.as_table(sweep(**self._trained, **options))
        scores = resampled.isel(resample=0, drop=True, missing_dims="ignore")
        found = {"score": layout.arranged(resampled)}
        if chance:
            return found | self._verdict(scores.drop_attrs())
        if layout.is_all_pairs:
            found["models"] = layout.between_models(
                *(layout.best_in_each_model(dim, scores) for dim in "yx")
            )
        return found

    def _verdict(self, scores: xarray.DataArray) -> dict[str, xarray.DataArray]:
        layout, (lowest, highest) = self.layout, self.measure.score_range
        untrained, shuffles = self._untrained(), self._shuffled()

        def judged(how: Any, arrange: Any) -> Any:
            ranked, few = (untrained + shuffles, []) if self.null else (shuffles, untrained)
            nulls, options = map(arrange, ranked), {"level": self.level, "highest": highest}
            return how(arrange(scores), *nulls, few=list(map(arrange, few)), **options)

        found = dict(judged(judge, layout.arranged))
        lows = (
            null.min("draw") if self.null else prediction_bound(null, 1 - self.level)
            for null in map(layout.arranged, untrained)
        )
        found["chance_low"] = reduce(np.minimum, lows).clip(lowest, highest).astype(scores.dtype)
        found |= judged(best_chance, layout.arranged)
        if layout.is_all_pairs:
            each = (judged(judge, partial(layout.best_in_each_model, dim)) for dim in "yx")
            found["models"] = layout.between_models(*(one["calibrated"] for one in each))
        return found

    def _untrained(self) -> Nulls:
        """The models of x against the copies of y's, and the copies of x's against the models of y.

        In draw i both sides leave copy i out of their baselines. A number has the same key in every
        architecture, so nothing depends on the order of the models.
        """
        x, y = self.layout.x, self.layout.y
        numbers = (
            range(self.networks + self.null)[-self.null :] if self.null else range(self.networks)
        )
        options = self._options | {"precision": self.precision, "store": self._store_of_nulls}

        def null(x_is_copy: bool) -> xarray.DataArray:
            # Models of one architecture have the same copies, which are scored once.
            down = self._representatives(x) if x_is_copy else x.labels
            across = y.labels if x_is_copy else self._representatives(y)
            bar = tqdm(numbers, "chance", leave=False, disable=None if self.progress else True)
            pairs = (
                (self._network(x, down, i, x_is_copy), self._network(y, across, i, not x_is_copy))
                for i in bar
            )
            match = self.layout.match and {k: v for k, v in self.layout.match.items() if k in down}
            tables = null_tables(pairs, **options | {"match": match, "progress": False})
            tables = self.layout.as_table(tables).reindex(x=down, y=across)
            return tables.assign_coords(x=x.labels, y=y.labels)

        first = null(x_is_copy=False)
        return [first, _mirrored(first) if self._is_mirrored else null(x_is_copy=True)]

    def _shuffled(self) -> Nulls:
        """With y shuffled and, unless the measure itself tells the sides apart, with x shuffled."""
        if not _can_shuffle(self.layout.groups):
            return []
        options = self._trained | self._options | self._drawing
        options.update(
            store=self._store_of_nulls, permutations=self.null or draws_needed(self.level)
        )
        sides = [False, True] if self.measure.symmetric and not self._is_mirrored else [False]
        nulls = [self.layout.as_table(shuffled(**options, of_x=of_x)) for of_x in sides]
        return nulls + [_mirrored(null) for null in nulls if self._is_mirrored]

    def _network(
        self, side: Side, labels: Sequence[Hashable], draw: int | None = None, is_copy: bool = False
    ) -> Network:
        """Those layers of a side's models, or of their copies, with their confounders."""
        left_out = draw if draw is not None and draw < self.networks else None
        each: list[tuple] = []
        for model, trained in side.models.items():
            confounding = self.confounding[model]
            capture = confounding.architecture.copies[draw or 0] if is_copy else trained
            if self.measure.deconfounded:
                each += confounding.of(capture, side.further, left_out)
            else:
                each += zip(capture.layers.values())
        by_label = dict(zip(side.labels, each, strict=True))
        columns = zip(*(by_label[label] for label in labels), strict=True)
        layers, *zs = (Archive(dict(zip(labels, column, strict=True))) for column in columns)
        return Network(layers, Confounders(*zs) if zs[1:] else next(iter(zs), None))

    def _representatives(self, side: Side) -> list[Hashable]:
        """For each layer, the label of the first that has the same copies and the same partner."""
        first: dict[Hashable, Hashable] = {}
        places = (
            (self.confounding[model], place)
            for model, capture in side.models.items()
            for place in range(len(capture.layers))
        )
        partners = self.layout.match if self.layout.match and side is self.layout.x else {}
        return [
            first.setdefault((place, partners.get(label)), label)
            for place, label in zip(places, side.labels, strict=True)
        ]

    @property
    def _trained(self) -> dict[str, Any]:
        x, y = (self._network(side, side.labels) for side in (self.layout.x, self.layout.y))
        ys, inputs_y = (None, None) if self.layout.y is self.layout.x else y
        return {"xs": x.layers, "ys": ys, "inputs": x.inputs, "inputs_y": inputs_y}

    @property
    def _is_mirrored(self) -> bool:
        """Whether the table of the other direction is this one's transpose."""
        return self.measure.symmetric and self.layout.y is self.layout.x and not self.layout.match

    @property
    def _options(self) -> dict[str, Any]:
        shared = {"memory": self.memory, "progress": self.progress}
        return {"measure": self.measure, "match": self.layout.match} | shared

    @property
    def _drawing(self) -> dict[str, Any]:
        return {"key": self.key, "groups": self.layout.groups}

    @property
    def _store_of_nulls(self) -> Place | None:
        """A store of their own keeps them out of what `load_store` joins."""
        return self.store and self.store / "chance"


def _mirrored(null: xarray.DataArray) -> xarray.DataArray:
    return null.rename(x="y", y="x").transpose(*null.dims)


def _can_shuffle(groups: np.ndarray | None) -> bool:
    """Only examples with as many rows can change places, and a few sentences may all differ."""
    try:
        if groups is not None:
            Groups.of(groups, len(groups)).check_for_permutations()
    except ValueError:
        return False
    return True
