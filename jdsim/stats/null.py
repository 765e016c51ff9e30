"""Judge each layer's score against the scores of random networks."""

import numpy as np
import xarray

from jdsim.stats.labelled import PAIR, labels, pairs_by, require_dims, select
from jdsim.stats.levels import check_level, draws_needed

__all__ = ["null_test"]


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
        where the score is, or all its null scores are. A score above `threshold` has a `pvalue` of
        at most 1 - level. That is NaN where `count`, of the defined pairs, is too low for it.

    >>> null = xarray.DataArray([np.arange(39) / 100], {"layer": ["conv"]}, ("layer", "pair"))
    >>> result = null_test(xarray.DataArray([0.5], {"layer": ["conv"]}), null)
    >>> print(result.threshold.item(), result.pvalue.item())
    0.37 0.025
    """
    check_level(level)
    scores = require_dims(scores, "scores")
    pairs = null_for(scores, null)
    if pairs.sizes[PAIR] < draws_needed(level):
        raise ValueError(
            f"null has {pairs.sizes[PAIR]} pairs, but level={level} needs at least "
            f"{draws_needed(level)}. Draw more, or lower the level."
        )
    count = pairs.count(PAIR)
    pvalue = _pvalue(scores, pairs)

    # With the real pair among them, all pairs are treated alike, which keeps the test exact.
    mean = (pairs.sum(PAIR) + scores) / (count + 1)
    spread = (((pairs - mean) ** 2).sum(PAIR) + (scores - mean) ** 2) / (count + 1)
    scale = spread.where(spread > 0, 1) ** 0.5
    highest = ((pairs - mean) / scale).reduce(np.fmax.reduce, pairs.dims[:-1])
    adjusted = _pvalue((scores - mean) / scale, highest)
    adjusted = adjusted.where(adjusted > pvalue, pvalue).where(pvalue.notnull())
    result = {"pvalue": pvalue, "adjusted_pvalue": adjusted, "threshold": _threshold(pairs, level)}
    return xarray.Dataset(result | {"count": count}).transpose(*scores.dims)


def null_for(scores: xarray.DataArray, null: xarray.DataArray) -> xarray.DataArray:
    """The null's scores on the layers that `scores` has, with all its pairs along a last dim."""
    null = require_dims(null, "null")
    is_table = "layer" not in null.dims and {"x", "y"} <= set(null.dims)
    if is_table and "layer" in scores.dims and {"x", "y"} <= set(scores.coords):
        # These scores are chosen cells of a table, and still say which.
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


def null_band(pairs: xarray.DataArray, level: float) -> tuple[xarray.DataArray, xarray.DataArray]:
    """The central range of each layer's null scores. NaN where fewer than two are defined."""
    check_level(level)
    usable = pairs.count(PAIR) > 1
    # A layer of NaN alone would make NumPy warn.
    ends = pairs.where(usable, 0).quantile([(1 - level) / 2, (1 + level) / 2], PAIR).where(usable)
    return ends.isel(quantile=0, drop=True), ends.isel(quantile=1, drop=True)


def _pvalue(values: xarray.DataArray, null: xarray.DataArray) -> xarray.DataArray:
    count = null.count(PAIR)
    return ((1 + (null >= values).sum(PAIR)) / (1 + count)).where(values.notnull() & (count > 0))


def _threshold(pairs: xarray.DataArray, level: float) -> xarray.DataArray:
    """The lowest null score that a score must pass for its p-value to reach 1 - level."""
    count = pairs.count(PAIR)
    rank = np.ceil(np.round(level * (count.values + 1), 6)).astype(int)
    # NaN sorts last, so a rank past the defined scores finds one.
    ordered = np.sort(pairs.pad({PAIR: (0, 1)}).values)
    return count.copy(data=np.take_along_axis(ordered, rank[..., None] - 1, -1)[..., 0])
