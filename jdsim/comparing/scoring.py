"""From the captures of some models and of their untrained copies to scores, judged by chance."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm.auto import tqdm

from jdsim.capturing.baseline import mean_grams
from jdsim.capturing.copy_layers import copy_key
from jdsim.comparing.passes import Capture, Trained
from jdsim.comparing.results import Layout, Side
from jdsim.core.arguments import as_matrix, width, working_dtype
from jdsim.core.confounders import Confounders
from jdsim.core.draws import draws_needed
from jdsim.core.groups import Groups
from jdsim.core.measure import Measure
from jdsim.linalg.forms import Factor
from jdsim.linalg.normalize import unit_centered
from jdsim.linalg.subspaces import without
from jdsim.measures.cka import CKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.stats.chance import Network, predicted, untrained_null
from jdsim.stats.intervals import sweep_intervals
from jdsim.stats.judging import judge
from jdsim.stats.permutations import shuffled
from jdsim.sweeps.place import Place
from jdsim.sweeps.sources import Archive, Source, stand_in, to_disk
from jdsim.sweeps.sweep import sweep

# Places in a pair of untrained copies. Models with equal weights both take the first.
_FIRST, _SECOND = 0, 1


@dataclass(kw_only=True)
class Scoring:
    """The options are those of `compare`.

    Copies are numbered, and a number has the same key in every architecture. So no score depends
    on the order of the models, and like models get like baselines. The first `networks` copies
    make the baselines, and any others are for `null`.
    """

    layout: Layout
    # From an architecture and some keys to the captures of those copies.
    untrained: Callable[[str, list[PRNGKeyArray]], list[Capture]]
    confounder: str
    # For models of pooled images, where others are compared too and the measure removes none.
    image_directions: int
    networks: int
    null: int | None
    resamples: int | None
    level: float
    key: PRNGKeyArray
    store: Place | None
    scratch: Path
    memory: float | str | None
    precision: Any
    progress: bool

    def __post_init__(self) -> None:
        x, y, count = self.layout.x, self.layout.y, self.networks
        self._pairs = [(i, (i + 1) % count) for i in range(count)]
        if self.null:
            self._pairs = [(count + 2 * i, count + 2 * i + 1) for i in range(self.null)]
        weights = ([m.attrs["weights_sha256"] for m in side.models] for side in (x, y))
        self._is_itself = np.equal.outer(*weights)
        places = [_FIRST] * self._is_itself.any().item()
        places += [_SECOND] * (self.layout.is_many or not self._is_itself.all())
        # A null's table has these along its two sides, with one model for each architecture.
        self._rows = {(m.architecture, _FIRST): m for m in x.models}
        self._columns = {(m.architecture, place): m for m in y.models for place in places}

        wanted = {architecture: set(range(count)) for architecture, _ in self._rows | self._columns}
        for architecture, place in self._rows | self._columns:
            wanted[architecture] |= {pair[place] for pair in self._pairs}
        self._copies = {}
        for architecture, numbers in wanted.items():
            captures = self.untrained(architecture, [self._key(number) for number in numbers])
            self._copies[architecture] = dict(zip(numbers, captures, strict=True))
        self._baseline = cache(self._make_baseline)
        self._narrowed = cache(lambda layer: self._mean_gram([layer]))

    def judged(self, measure: Measure) -> xarray.Dataset:
        """One measure's variables, each named by what follows the measure's title."""
        layout, highest = self.layout, measure.score_range[1]
        x, y = (
            self._network(measure, side, [(m, m.capture) for m in side.models], (), side.labels)
            for side in (layout.x, layout.y)
        )
        y = Network(None, None) if layout.y is layout.x else y  # type: ignore[arg-type]
        options: dict[str, Any] = {"inputs": x.inputs, "inputs_y": y.inputs, "measure": measure}
        options |= {"memory": self.memory, "progress": self.progress}
        groups = layout.x.models[0].groups
        drawing: dict[str, Any] = {"key": self.key, "groups": groups}
        halves: Any = drawing | {"resamples": self.resamples} if self.resamples else {}
        resampled = sweep(
            x.layers, y.layers, store=self.store, precision=self.precision, **options, **halves
        )
        scores = resampled.isel(resample=0, missing_dims="ignore").reset_coords(drop=True)

        # A store of their own keeps the nulls out of what `load_store` joins.
        store = self.store and self.store / "chance"
        untrained, apart = self._untrained_nulls(measure, store)
        shuffles = []
        if _can_shuffle(groups):
            options |= drawing | {"permutations": self.null or draws_needed(self.level)}
            shuffles = [shuffled(x.layers, y.layers, store=store, **options)]

        cells, *nulls = map(layout.arranged, [scores, untrained, *shuffles])
        verdict = judge(cells, *nulls, level=self.level, highest=highest)
        found = {"": cells, "_chance_low": nulls[0].min("draw"), "_chance_high": verdict["chance"]}
        names = ["above_chance", "calibrated"] + ["pvalue", "adjusted_pvalue"] * bool(self.null)
        found |= {f"_{name}": verdict[name] for name in names}
        if self.resamples:
            ends = sweep_intervals(resampled, level=self.level).clip(*measure.score_range)
            for end in ("low", "high"):
                found[f"_{end}"] = layout.arranged(ends[end].astype(scores.dtype))
        if layout.is_many and not layout.is_against:
            chance = judge(scores, apart, *shuffles, level=self.level, highest=highest)["chance"]
            found["_models"] = layout.between_models(scores.values, chance.values, highest)
        return xarray.Dataset(found).drop_vars("effective_groups", errors="ignore")

    def _untrained_nulls(self, measure: Measure, store: Place | None) -> list[xarray.DataArray]:
        """The null of every cell, and the same as if no two models had equal weights."""
        x, y = self.layout.x, self.layout.y

        def network(side: Side, members: dict, pair: tuple[int, int]) -> Network:
            parts = [(m, self._copies[m.architecture][pair[p]]) for (_, p), m in members.items()]
            # A copy must not be in the baseline that deconfounds it, or its partner.
            return self._network(measure, side, parts, pair)

        bar = tqdm(self._pairs, "chance", leave=False, disable=None if self.progress else True)
        pairs = ((network(x, self._rows, p), network(y, self._columns, p)) for p in bar)
        options = {"memory": self.memory, "precision": self.precision, "store": store}
        null = untrained_null(pairs, measure=measure, **options)
        if not self.null:
            null = predicted(null, self.level).clip(*measure.score_range).astype(null.dtype)

        rows = _positions(self._rows, x, _FIRST)[:, None]
        first, second = (_positions(self._columns, y, place) for place in (_FIRST, _SECOND))
        is_itself = self._is_itself[np.ix_(x.owners, y.owners)]
        values, coords = null.transpose("draw", ...).values, {"x": x.labels, "y": y.labels}
        return [
            xarray.DataArray(values[:, rows, columns], coords, ("draw", "x", "y"))
            for columns in (np.where(is_itself, first, second), second)
        ]

    def _network(
        self,
        measure: Measure,
        side: Side,
        parts: Iterable[tuple[Trained, Capture]],
        left_out: tuple[int, ...],
        labels: Sequence[Hashable] = (),
    ) -> Network:
        """Several captures, each with its confounders, as one side of a sweep."""
        each: list[tuple[Source, ...]] = []
        for model, capture in parts:
            layers = list(capture.layers.sources.values())
            if not measure.deconfounded:
                each += zip(layers)
                continue
            if capture.inputs is None:
                own = self._baseline(model.architecture, frozenset(left_out) & self._in_baseline)
            else:
                previous = [capture.inputs, *layers[:-1]]
                own = previous if self.confounder == "previous" else previous[:1] * len(layers)
            count = self.image_directions * model.is_pooled_images
            for layer, confounder in zip(layers, own, strict=True):
                each.append(_less_directions(count, layer, confounder, *side.further))
        names = labels or range(len(each))
        xs, *zs = (Archive(dict(zip(names, one, strict=True))) for one in zip(*each, strict=True))
        return Network(xs, Confounders(*zs) if zs[1:] else next(iter(zs), None))

    @property
    def _in_baseline(self) -> frozenset[int]:
        return frozenset(range(self.networks))

    def _key(self, number: int) -> PRNGKeyArray:
        """That of `baseline`, or after those, of `random_network_scores`."""
        further = number - self.networks
        return copy_key(self.key, number) if further < 0 else jax.random.fold_in(self.key, further)

    def _make_baseline(self, architecture: str, left_out: frozenset[int]) -> list[Source]:
        kept = (self._copies[architecture][number] for number in self._in_baseline - left_out)
        # Each layer is in many baselines, so a wide one is first reduced to n columns.
        return [
            self._mean_gram([self._narrowed(a) if _is_wide(a) else a for a in layers])
            for layers in zip(*(copy.layers.sources.values() for copy in kept), strict=True)
        ]

    def _mean_gram(self, layers: list[Source]) -> Source:
        name = f"the baseline of {layers[0].name}"
        factor = mean_grams(({name: layer.read()} for layer in layers), len(layers))[name]
        return Source(name, to_disk(factor, self.scratch), stand_in(factor.shape, factor.dtype))


def _is_wide(layer: Source) -> bool:
    return width(layer.preview) > 2 * len(layer.preview)


def _positions(members: dict[tuple[str, int], Trained], side: Side, place: int) -> np.ndarray:
    """Where a null's table has each layer of a side."""
    sizes = [len(model.capture.layers) for model in members.values()]
    starts = dict(zip(members, np.cumsum([0, *sizes]), strict=False))
    return np.concatenate(
        [
            starts.get((model.architecture, place), 0) + np.arange(len(model.capture.layers))
            for model in side.models
        ]
    )


def _can_shuffle(groups: np.ndarray | None) -> bool:
    """Only examples with as many rows can change places, and a few sentences may all differ."""
    try:
        if groups is not None:
            Groups.of(groups, len(groups)).check_for_permutations()
    except ValueError:
        return False
    return True


def _less_directions(count: int, layer: Source, *confounders: Source) -> tuple[Source, ...]:
    """The layer and its confounders, as `Deconfounded(directions=count)` would see them."""
    if not count:
        return layer, *confounders

    @cache
    def directions() -> Float[Array, "n count"]:
        inputs = Confounders(*(one.read() for one in confounders))
        prepared: Any = Deconfounded(CKA(), directions=count).prepare_inputs(inputs)
        return prepared.content.directions

    def read(source: Source) -> Float[np.ndarray, "n p"]:
        features, finite = unit_centered(as_matrix(source.read()))
        return np.where(finite, without(Factor(features), directions()).left, np.nan)  # type: ignore[union-attr]

    def projected(source: Source) -> Source:
        like = source.preview
        preview = stand_in((len(like), width(like)), working_dtype(like))
        return Source(source.name, partial(read, source), preview)

    return tuple(map(projected, (layer, *confounders)))
