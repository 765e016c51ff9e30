"""Judge each layer's score against the scores of random networks."""

import numpy as np
import xarray

from jdsim.core.draws import check_level, draws_needed
from jdsim.stats.judging import judge
from jdsim.stats.labelled import labels, pairs_by, require_dims, select


def null_test(
    scores: xarray.DataArray, null: xarray.DataArray, *, level: float = 0.95
) -> xarray.Dataset:
    """Test, layer by layer, whether two networks are more alike than two random ones.

    Random networks share their inputs and their architecture and nothing else, so this asks what
    a permutation test cannot. Both arguments must come from the same examples and measure.

    The correction for many layers is Westfall and Young's. Each layer is standardised over the
    random pairs and the real one, and a score is ranked among each pair's highest layer. Unlike
    Bonferroni's, it allows for layers that move together and needs no more pairs for more layers.

    Args:
        scores: Over `layer`, or over the layers of `x` and of `y`, where every cell then counts as
            a layer. Further dims are kept, with no correction across them.
        null: Pairs of random networks, over the same layers and any other dims, as from
            `jdsim.models.random_network_scores`. No network should be in two pairs. NaN cells
            are left out.
        level: One less the rate of false positives that `threshold` allows.

    Returns:
        `pvalue`, which is (1 + pairs that score at least as high) / (1 + pairs), and
        `adjusted_pvalue`, which bounds the chance of a false positive in any layer. Both are NaN
        where the score is, or all its null scores are. A score is `above_chance` if its `pvalue`
        is at most 1 - level, and so if it is over `threshold`. That is NaN where
        `count`, of the defined pairs, is too low for any to pass.

    >>> null = xarray.DataArray([np.arange(39) / 100], {"layer": ["conv"]}, ("layer", "pair"))
    >>> result = null_test(xarray.DataArray([0.5], {"layer": ["conv"]}), null)
    >>> print(result.threshold.item(), result.pvalue.item())
    0.37 0.025
    """
    check_level(level)
    scores = require_dims(scores, "scores")
    pairs = null_for(scores, null)
    if pairs.sizes["draw"] < draws_needed(level):
        raise ValueError(
            f"null has {pairs.sizes['draw']} pairs, but level={level} needs at least "
            f"{draws_needed(level)}. Draw more, or lower the level."
        )
    judged = judge(scores, pairs, level=level).drop_vars("calibrated")
    return judged.rename(chance="threshold").assign(count=pairs.count("draw"))


def null_for(scores: xarray.DataArray, null: xarray.DataArray) -> xarray.DataArray:
    """The null's scores on the layers that `scores` has, with all its pairs along `draw`."""
    null = require_dims(null, "null")
    is_table = "layer" not in null.dims and {"x", "y"} <= set(null.dims)
    if is_table and "layer" in scores.dims and {"x", "y"} <= set(scores.coords):
        # These scores were selected from a table, and their coordinates name the cells.
        for side in "xy":
            null = select(null, "null", side, scores[side].values.tolist())
        cells = xarray.DataArray(np.arange(scores.sizes["layer"]), dims="layer")
        null = null.isel(x=cells, y=cells).assign_coords(layer=scores["layer"].values)
    elif is_table:
        dims = {side: side if side in scores.dims else f"{side}_layer" for side in "xy"}
        if not set(dims.values()) <= set(scores.dims):
            raise ValueError(
                f"null is over the layers of x and y, but scores has the dims {scores.dims}. "
                "Sweep without match=."
            )
        return _on_labels_of(scores, null.rename(dims), *dims.values())
    return _on_labels_of(scores, null, "layer")


def _on_labels_of(scores: xarray.DataArray, null: xarray.DataArray, *dims: str) -> xarray.DataArray:
    pairs = pairs_by(null, "null", *dims)
    for dim in dims:
        require_dims(scores, "scores", dim)
        pairs = select(pairs, "null", dim, labels(scores, dim))
    return pairs
