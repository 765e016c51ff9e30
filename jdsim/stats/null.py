"""Judge each layer's score against the scores of random networks."""

import xarray

from jdsim.stats.arguments import check_level
from jdsim.stats.labelled import PAIR, pairs_by_layer


def null_band(null: xarray.DataArray, level: float) -> tuple[xarray.DataArray, xarray.DataArray]:
    """The central range of each layer's null scores. NaN where fewer than two are defined."""
    check_level(level)
    pairs = pairs_by_layer(null, "null")
    usable = pairs.count(PAIR) > 1
    # A layer of NaN alone would make NumPy warn.
    ends = pairs.where(usable, 0).quantile([(1 - level) / 2, (1 + level) / 2], PAIR).where(usable)
    return ends.isel(quantile=0, drop=True), ends.isel(quantile=1, drop=True)
