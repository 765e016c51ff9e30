"""The null of untrained networks: what two of them score on the same examples."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import xarray

from jdsim.core.arguments import Data
from jdsim.core.draws import draws_needed
from jdsim.sweeps.sweep import sweep

# Float32 scores are right to about this, so no null is narrower.
_MIN_SPREAD = 1e-5


class Network(NamedTuple):
    """Layers and their confounder, as one side of a sweep takes them."""

    layers: Mapping
    inputs: Data


def untrained_null(pairs: Iterable[tuple[Network, Network]], **options: Any) -> xarray.DataArray:
    """The table of each pair of networks, along a first dim `draw`. The options are `sweep`'s."""
    tables = [
        sweep(x.layers, y.layers, inputs=x.inputs, inputs_y=y.inputs, progress=False, **options)
        for x, y in pairs
    ]
    return xarray.concat(tables, "draw").assign_coords(draw=np.arange(len(tables)))


def predicted(null: xarray.DataArray, level: float) -> xarray.DataArray:
    """Enough draws to judge a score at `level`, from a null that has too few.

    They are quantiles of Student's prediction for one more draw, which allows for how little a few
    draws tell of their own spread. They span its central `level`, and not its lower `level`: that
    margin is for scores that are skewed, and for pairs that share networks. A cell needs two draws.
    """
    count = null.count("draw")
    null, count = null.where(count > 1, 0), count.where(count > 1)
    spread = np.maximum(null.std("draw", ddof=1), _MIN_SPREAD) * np.sqrt(1 + 1 / count)
    ends = (1 + level) / 2, (1 - level) / 2
    shares = xarray.DataArray(np.linspace(*ends, draws_needed(level)), dims="draw")
    quantiles = xarray.apply_ufunc(scipy.special.stdtrit, count - 1, shares)
    return null.mean("draw") + spread * quantiles
