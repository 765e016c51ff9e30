"""Tables of scores in which 0 is what shuffled examples give."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import xarray
from jax.sharding import Mesh
from jaxtyping import Float, PRNGKeyArray

from jdsim.core.arguments import Data, check_choice
from jdsim.core.draws import as_key, check_permutations
from jdsim.core.grid import Match, warn_undefined
from jdsim.core.measure import Measure
from jdsim.measures.dcka import DCKA
from jdsim.stats.beyond import valid_test
from jdsim.stats.judging import best_chance, judge
from jdsim.sweeps.draws import DrawnTable
from jdsim.sweeps.run import started
from jdsim.sweeps.store.place import Where

Summary = Callable[[np.ndarray], Any]

_SUMMARIES: dict[str, Summary] = {"max": np.nanmax, "mean": np.nanmean}


def calibrate(
    xs: Mapping,
    ys: Mapping | None = None,
    *,
    inputs: Data = None,
    inputs_y: Data = None,
    measure: Measure = DCKA(),
    match: Match = None,
    key: PRNGKeyArray,
    permutations: int = 199,
    level: float = 0.95,
    groups: Data = None,
    summary: Literal["max", "mean"] | Summary = "max",
    mesh: Mesh | None = None,
    memory: float | str | None = None,
    store: Where | None = None,
    progress: bool = True,
) -> xarray.Dataset:
    """The table of `sweep`, on a scale where 0 is chance (Gröger, Wen and Brbić 2026).

    Wide layers score high on unrelated data, and so does the best of many pairs. Here the rows of
    all `ys` are shuffled by one order, K times over. With τ the ⌈level (K + 1)⌉-th smallest of a
    cell's shuffled scores, a score s becomes max(0, (s - τ) / (1 - τ)). For a measure with no
    highest score it becomes max(0, s - τ).

    The test is that of `permutation_test`, with its costs and its refusals. So under dCKA and dRSA,
    a cell is above chance only if something is shared beyond the confounder. Otherwise τ is at
    least s. Whether training made two networks alike is the question of `jdsim.compare`.

    Args:
        xs, ys, inputs, inputs_y, measure, match, memory, progress: As for `sweep`.
        key: Draws the orders, which are those of `permutation_test`.
        permutations: How many orders to try: at least 19 at the default `level`.
        level: One less the share of unrelated pairs that get a calibrated score above 0.
        groups: As for `permutation_test`.
        summary: One number for the table, judged against that of each shuffled table. `"max"` and
            `"mean"` leave out undefined cells. A function gets a NumPy array of `score`'s shape.
        mesh: As for `sweep`. Its devices share out the orders. Every host reads every entry.
        store: A folder that keeps the shuffled scores for later calls.

    Returns:
        `score`, `threshold` (τ), `above_chance`, `calibrated` and `pvalue` for each cell, and an
        `adjusted_pvalue` that bounds the chance of a false positive in any cell. The numbers are
        NaN where the score is. `chance_best` is what the best score in each row must beat.
        `summary`, `summary_calibrated` and `summary_pvalue` are for the table.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40, 100))
    >>> ys = {"related": x + noise / 2, "unrelated": noise}
    >>> result = calibrate({"x": x}, ys, measure=CKA(), key=jax.random.key(0))
    >>> print(result.score.values.round(1), result.calibrated.values.round(1))
    [[0.9 0.7]] [[0.8 0. ]]
    """
    key = as_key(key)
    check_permutations(permutations, level)
    if not callable(summary):
        check_choice("summary", summary, _SUMMARIES, ", or a function of the table")
    with started((xs, ys, inputs, inputs_y), measure, match, mesh, memory, store, progress) as run:
        drawn = DrawnTable(run, groups)
        shuffles, beyond = valid_test(drawn, drawn.shuffles(key, permutations))
        tables = drawn.scores(shuffles)
    warn_undefined(drawn.undefined(tables[0]))

    scores, highest = drawn.labelled(tables), measure.score_range[1]
    score, null = scores.isel(draw=0), scores.isel(draw=slice(1, None))
    other_test = None if beyond is None else drawn.grid.arrange(np.asarray(beyond))
    options: Any = {"level": level, "highest": highest, "other_test": other_test}
    cells = judge(score, null, **options).assign(best_chance(score, null, **options))

    # A cell that cannot be judged is left out of every table alike.
    judged = scores.where(cells["calibrated"].notnull()).transpose("draw", ...).values
    values = xarray.DataArray([_summarised(table, summary) for table in judged], dims="draw")
    # The highest summary is that of a perfect table, unless the function does not rise with scores.
    perfect = np.where(np.isnan(judged[0]), np.nan, highest)
    top = _summarised(perfect, summary) if math.isfinite(highest) else math.inf
    if other_test is not None:
        other_test = np.fmin.reduce(other_test * int(score.count()), axis=None, initial=1)
    top = top if top >= values[0] else math.inf
    whole = judge(values[0], values[1:], level=level, highest=top, other_test=other_test)
    result = cells.rename(chance="threshold").assign(
        score=score.drop_attrs(deep=False),
        summary=values[0],
        summary_calibrated=whole["calibrated"],
        summary_pvalue=whole["pvalue"],
    )
    return result.assign_attrs(
        score.attrs,
        null="permutation",
        permutations=permutations,
        level=level,
        summary=getattr(summary, "__name__", str(summary)),
    )


def _summarised(table: Float[np.ndarray, "*cells"], summary: str | Summary) -> Any:
    if np.isnan(table).all():
        return table.dtype.type(np.nan)
    value = np.asarray(summary(table) if callable(summary) else _SUMMARIES[summary](table))
    if value.ndim or value.dtype.kind not in "biuf":
        raise ValueError(
            f"summary must return one real number, but gave {value.dtype} of shape {value.shape}."
        )
    return table.dtype.type(value)
