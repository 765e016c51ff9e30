"""Chance: what two untrained networks score, when neither is in a baseline that they meet."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray
from jaxtyping import Float

from jdsim.capturing.baseline import Baselines
from jdsim.core.arguments import Data
from jdsim.core.confounders import Confounders
from jdsim.core.measure import Measure
from jdsim.storage.sources import Archive, Source
from jdsim.sweeps.sweep import sweep


class Network(NamedTuple):
    """Layers and their confounder, as one side of a sweep takes them."""

    layers: Mapping
    inputs: Data


def joined(
    parts: Iterable[tuple[Any, Mapping[str, Source]]],
    further: tuple[Data, ...],
    labels: Iterable[Hashable] | None = None,
) -> Network:
    """Several archives of layers, each with its baseline, as one side. By default it is numbered.

    `further` holds the confounders that all layers have beside their baseline.
    """
    each = [(layers.sources[name], baseline[name]) for layers, baseline in parts for name in layers]
    names = list(labels or range(len(each)))
    layers, own = (Archive(dict(zip(names, one, strict=True))) for one in zip(*each, strict=True))
    return Network(layers, Confounders(own, *further) if further else own)


def table(x: Network, y: Network, **options: Any) -> xarray.DataArray:
    """Each layer of `x` against each of `y`, with the options of `sweep`."""
    if x is y:
        return sweep(x.layers, inputs=x.inputs, **options)
    return sweep(x.layers, y.layers, inputs=x.inputs, inputs_y=y.inputs, **options)


def pair_tables(pairs: Iterable[tuple[Network, Network]], **options: Any) -> xarray.DataArray:
    """The table of each pair of random networks, along a first dim `pair`."""
    scores = xarray.concat(list(itertools.starmap(partial(table, **options), pairs)), "pair")
    return scores.assign_coords(pair=np.arange(scores.sizes["pair"]))


def scores_of_copies(
    xs: Sequence[Baselines],
    ys: Sequence[Baselines],
    further: tuple[Data, ...],
    further_y: tuple[Data, ...],
    *,
    measure: Measure,
    track: Callable[[list], Iterable],
    **options: Any,
) -> dict[tuple[Baselines, Baselines], Float[np.ndarray, "pairs x y"]]:
    """For each architecture of x and each of y, the tables of the copies in their baselines.

    That takes no further pass. A copy is left out of its own baseline. Within one architecture a
    pair is two different copies, and its baseline leaves out both. `track` shows the progress.
    """
    found, is_mirrored = {}, further is further_y
    if not measure.deconfounded or len({*xs, *ys}) > 1:
        x = _each_left_out(xs, further)
        y = x if xs == ys and is_mirrored else _each_left_out(ys, further_y)
        whole = table(x, y, measure=measure, **options).values
        for a, rows in zip(xs, np.split(whole, _ends(xs)), strict=False):
            for b, block in zip(ys, np.split(rows, _ends(ys), axis=1), strict=False):
                counts = len(a.copies), len(b.copies)
                tables = block.reshape(counts[0], -1, counts[1], len(b.copies[0])).swapaxes(1, 2)
                found[a, b] = tables[~np.eye(*counts, dtype=bool) | (a is not b)]
    if not measure.deconfounded:
        return found

    is_mirrored &= measure.symmetric
    choose = itertools.combinations if is_mirrored else itertools.permutations
    for shared in (one for one in xs if one in ys):
        numbers = track(list(choose(range(len(shared.copies)), 2)))
        pairs = (_both_left_out(shared, i, j, further, further_y) for i, j in numbers)
        tables = pair_tables(pairs, measure=measure, **options | {"progress": False}).values
        found[shared, shared] = np.concatenate([tables, tables.mT]) if is_mirrored else tables
    return found


def _each_left_out(architectures: Sequence[Baselines], further: tuple[Data, ...]) -> Network:
    parts = ((copy, one.without(i)) for one in architectures for i, copy in enumerate(one.copies))
    return joined(parts, further)


def _both_left_out(
    shared: Baselines, i: int, j: int, further: tuple[Data, ...], further_y: tuple[Data, ...]
) -> tuple[Network, Network]:
    rest = shared.without(i, j)
    x, y = ([(shared.copies[number], rest)] for number in (i, j))
    return joined(x, further), joined(y, further_y)


def _ends(architectures: Sequence[Baselines]) -> np.ndarray:
    return np.cumsum([sum(map(len, one.copies)) for one in architectures])
