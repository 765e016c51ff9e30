"""The one rule for "above chance". A null is a table of scores with a further dim, `draw`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jdsim.core.draws import check_level

if TYPE_CHECKING:
    import xarray

Scores = Float[np.ndarray, "*cells"]
Draws = Float[np.ndarray, "*cells draws"]

# Scores that tie in exact arithmetic differ by up to this many roundings.
_TIE_ROUNDINGS = 16
# Float32 scores are right to about this, so no null is narrower.
_MIN_SPREAD = 1e-5


def judge(
    scores: xarray.DataArray,
    *nulls: xarray.DataArray,
    few: Sequence[xarray.DataArray] = (),
    level: float = 0.95,
    highest: float = 1.0,
    other_test: Scores | None = None,
) -> xarray.Dataset:
    """Each score against the draws of one or more nulls, all of which it must beat.

    Args:
        scores: Over any dims.
        nulls: Over `draw` and the dims of `scores`, matched by position. Draws of NaN are left out.
        few: Further nulls, with too few draws to rank. A score must beat their `prediction_bound`,
            and then has no p-values.
        level: One less the rate of false positives in a cell.
        highest: The highest score that the measure can give.
        other_test: The p-values of a test without draws. A score that fails it is its own `chance`.

    Returns:
        `pvalue`, and `above_chance` where that is at most 1 - level. Those are the scores over
        `chance`, which is NaN where too few draws are defined for any score to pass. `calibrated`
        is as for `calibrated_score`. `adjusted_pvalue` allows for looking at all cells that the
        null has, but not across dims that only `scores` has.
    """
    import xarray

    check_level(level)

    def against(null: xarray.DataArray) -> xarray.Dataset:
        cells = [dim for dim in scores.dims if dim in null.dims and dim != "draw"]
        ordered = scores.transpose(..., *cells)
        draws = with_ties(ordered.values, null.transpose(*cells, "draw").values)
        score, draws = ordered.values.astype(float), draws.astype(float)
        found = {
            "chance": _chance(draws, level).astype(scores.dtype),
            "pvalue": pvalue(score, draws),
            "adjusted_pvalue": _adjusted_pvalue(score, draws, len(cells)),
        }
        return xarray.Dataset({name: (ordered.dims, a) for name, a in found.items()})

    def against_few(null: xarray.DataArray) -> xarray.Dataset:
        bound = prediction_bound(null, level).clip(max=highest).astype(scores.dtype)
        return xarray.Dataset({"chance": bound.variable})

    each: list[Any] = [*map(against, nulls), *map(against_few, few)]
    result = reduce(np.maximum, each)
    result = result.transpose(*scores.dims).assign_coords(scores.coords)
    score, chance = scores.values, result["chance"].values
    if other_test is not None:
        # Without draws, nothing tells how the cells move together. So this is Bonferroni's bound.
        adjusted = np.minimum(other_test * np.sum(~np.isnan(score)), 1)
        result["pvalue"] = np.maximum(result["pvalue"], other_test)
        result["adjusted_pvalue"] = np.maximum(result["adjusted_pvalue"], adjusted)
        chance = np.where(other_test <= 1 - level, chance, np.maximum(chance, score))
    return result.assign(
        chance=(scores.dims, chance),
        above_chance=(scores.dims, score > chance),
        calibrated=(scores.dims, calibrated_score(score, chance, highest)),
    )


def best_chance(
    scores: xarray.DataArray,
    *nulls: xarray.DataArray,
    few: Sequence[xarray.DataArray] = (),
    other_test: Scores | None = None,
    **options: float,
) -> dict[str, xarray.DataArray]:
    """What the best score in each row must beat, as `chance_best`, if the rows have a choice.

    The best of many cells is higher than one cell, so it is judged by the best of each draw's row.
    The arguments are those of `judge`.
    """
    if not (across := dims_of(scores, "y")):
        return {}

    def best(cells: xarray.DataArray) -> xarray.DataArray:
        return cells.reduce(np.fmax.reduce, across)

    if other_test is not None:
        other_test = (-best(scores.copy(data=-other_test)) * scores.count(across)).values
    judged = judge(
        best(scores), *map(best, nulls), few=list(map(best, few)), other_test=other_test, **options
    )
    return {"chance_best": judged["chance"].assign_attrs(highest=options["highest"])}


def prediction_bound(null: xarray.DataArray, share: float) -> xarray.DataArray:
    """The value that one more draw stays under with that probability, by Student's distribution.

    That allows for how little a few draws tell of their own spread. A cell needs two draws.
    """
    from scipy.special import stdtrit

    count = null.count("draw")
    null, count = null.where(count > 1, 0), count.where(count > 1)
    spread = np.maximum(null.std("draw", ddof=1), _MIN_SPREAD) * np.sqrt(1 + 1 / count)
    return null.mean("draw") + spread * stdtrit(count - 1, share)


def dims_of(cells: xarray.DataArray | xarray.Dataset, side: str) -> list[Hashable]:
    """The dims over the models and the layers of `x`, or of `y`."""
    return [dim for dim in cells.dims if str(dim).split("_")[0] == side]


def with_ties(score: Float[Any, "*cells"], draws: Float[Any, "*cells draws"]) -> Any:
    """The draws, with the score in place of those that only rounding tells from it."""
    xp, score = score.__array_namespace__(), score[..., None]
    tolerance = _TIE_ROUNDINGS * xp.finfo(score.dtype).eps * abs(score)
    return xp.where(abs(draws - score) <= tolerance, score, draws)


def pvalue(score: Float[Any, "*cells"], draws: Float[Any, "*cells draws"]) -> Any:
    """(1 + draws that are at least as high) / (1 + defined draws), in NumPy or JAX."""
    xp = draws.__array_namespace__()
    count = (~xp.isnan(draws)).sum(-1)
    share = (1 + (draws >= score[..., None]).sum(-1)) / (1 + count)
    return xp.where(xp.isnan(score) | (count == 0), xp.nan, share)


def calibrated_score(score: Scores, chance: Scores, highest: float = 1.0) -> Scores:
    """max(0, (score - chance) / (highest - chance)), after Gröger, Wen and Brbić (2026).

    It is 0 at or below chance, and 1 at the `highest` score that the measure can give. If there is
    no such limit, it is the excess over chance.
    """
    excess = np.maximum(score - chance, 0)
    return excess if math.isinf(highest) else excess / np.where(excess > 0, highest - chance, 1)


def _chance(draws: Draws, level: float) -> Scores:
    """The ⌈level (K + 1)⌉-th smallest of K draws, which a score passes when p ≤ 1 - level."""
    rank = np.ceil(np.round(level * ((~np.isnan(draws)).sum(-1) + 1), 6)).astype(int)
    # NaN sorts last, so a rank past the defined draws finds one.
    ordered = np.sort(np.concatenate([draws, np.full_like(draws[..., :1], np.nan)], -1))
    return np.take_along_axis(ordered, np.asarray(rank)[..., None] - 1, -1)[..., 0]


def _adjusted_pvalue(score: Scores, draws: Draws, dims: int) -> Scores:
    """Westfall and Young's: a standardised score against each draw's highest cell.

    Unlike Bonferroni's, it allows for cells that move together, and needs no more draws for more
    cells. The cells are the last `dims` axes of `score`.
    """
    # With the score among the draws, all are treated alike, which keeps the test exact.
    values = np.ma.masked_invalid(np.concatenate([score[..., None], draws], -1))
    spread = values.std(-1, keepdims=True).filled(0)
    standard = (values - values.mean(-1, keepdims=True)) / np.where(spread > 0, spread, 1)
    best = standard[..., 1:].max(tuple(range(-1 - dims, -1)), keepdims=True).filled(np.nan)
    return np.maximum(pvalue(standard.filled(np.nan)[..., 0], best), pvalue(score, draws))
