"""Tables of scores in which 0 is what shuffled examples give."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import xarray
from jaxtyping import Float, PRNGKeyArray
from tqdm.auto import tqdm

from jdsim.core.arguments import Data, check_choice, check_count
from jdsim.core.checks import Operand, check_measure
from jdsim.core.draws import as_key
from jdsim.core.measure import Measure
from jdsim.core.options import attributes
from jdsim.linalg.devices import on_own_device
from jdsim.measures.dcka import DCKA
from jdsim.stats.levels import calibrated_score, chance_threshold, check_level, draws_needed
from jdsim.stats.loading import Loader
from jdsim.stats.null import null_test
from jdsim.stats.permutations import shuffled_columns
from jdsim.storage.grid import warn_undefined
from jdsim.sweeps.entries import Request, gather

Summary = Callable[[np.ndarray], Any]

_SUMMARIES: dict[str, Summary] = {"max": np.nanmax, "mean": np.nanmean}


@on_own_device
def calibrate(
    xs: Mapping,
    ys: Mapping,
    *,
    inputs: Data = None,
    inputs_y: Data = None,
    measure: Measure = DCKA(),
    key: PRNGKeyArray,
    permutations: int = 199,
    level: float = 0.95,
    groups: Data = None,
    summary: Literal["max", "mean"] | Summary = "max",
) -> xarray.Dataset:
    """The table of `sweep`, on a scale where 0 is chance (Gröger, Wen and Brbić 2026).

    Wide layers score high on unrelated data, and so does the best of many pairs. Here the rows of
    all `ys` are shuffled by one order, many times over. With τ the ⌈level (K + 1)⌉-th smallest of a
    score s and its K shuffled scores, the calibrated score is max(0, (s - τ) / (1 - τ)). For a
    measure with no highest score it is max(0, s - τ).

    This asks whether `ys` are related to `xs` and the confounders at all, which any two networks
    that saw the same inputs are. Whether training made them alike is the question of `null_test`.

    jdsim's plain measures prepare each layer once, and reorder the result. A deconfounded measure
    prepares `ys` again for each order, as the confounders stay in place, and so does one of your
    own. All of `xs` are held at once.

    Args:
        xs, ys, inputs, inputs_y, measure: As for `sweep`.
        key: Draws the orders, which are those of `permutation_test`.
        permutations: How many orders to try: at least 19 at the default `level`.
        level: One less the share of unrelated pairs that get a calibrated score above 0.
        groups: One label for each row, such as a token's sentence. Whole groups of equal size then
            change places.
        summary: One number for the table, judged against that of each shuffled table. `"max"` and
            `"mean"` leave out undefined cells. A function gets a NumPy array of `score`'s shape.

    Returns:
        `score`, `threshold`, `calibrated` and `pvalue` for each cell, and an `adjusted_pvalue` that
        bounds the chance of a false positive in any cell. All are NaN where the score is.
        `summary`, `summary_calibrated` and `summary_pvalue` are for the table.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40, 100))
    >>> ys = {"related": x + noise / 2, "unrelated": noise}
    >>> result = calibrate({"x": x}, ys, measure=CKA(), key=jax.random.key(0))
    >>> print(result.score.values.round(1), result.calibrated.values.round(1))
    [[0.9 0.7]] [[0.8 0. ]]
    """
    check_measure(measure)
    key = as_key(key)
    check_level(level)
    check_count("permutations", permutations)
    if permutations < draws_needed(level):
        raise ValueError(
            f"permutations is {permutations}, but level={level} needs at least "
            f"{draws_needed(level)}. Draw more, or lower the level."
        )
    if not callable(summary):
        check_choice("summary", summary, _SUMMARIES, ", or a function of the table")
    request = gather(xs, ys, inputs, inputs_y, measure, None)
    loader, grid = Loader(measure, _operands(request), None), request.grid
    columns = shuffled_columns(measure, loader, len(request.xs), key, permutations, groups)
    shown = tqdm(columns, "shuffling", len(request.ys), leave=False, disable=None, unit="layer")
    tables = np.stack([np.asarray(column) for column in shown], axis=1)
    is_undefined = np.isnan(tables[..., 0])
    names = np.array([operand.name for operand in loader.operands])
    warn_undefined(names[np.r_[is_undefined.all(1), is_undefined.all(0)]].tolist())

    scores = np.stack([grid.arrange(table) for table in np.moveaxis(tables, -1, 0)], axis=-1)
    attrs = attributes(measure, loader.n)
    score, null = grid.label(scores[..., 0], attrs), _with_undefined_orders(scores)
    highest = measure.score_range[1]
    cells = {"score": score.values} | _judged(score.values, null, level, highest)
    whole = _summarised(score.values, null, level, highest, summary)
    variables = {name: (score.dims, values) for name, values in cells.items()} | whole
    described = {
        "null": "permutation",
        "permutations": permutations,
        "level": level,
        "summary": getattr(summary, "__name__", str(summary)),
    }
    return xarray.Dataset(variables, score.coords, {**attrs, **described})


def _operands(request: Request) -> list[Operand]:
    """The xs and then the ys. Each source is read once, so a shared confounder stays shared."""
    entries = [request.entries[index] for index in request.xs + request.ys]
    sources = {s.origin: s for entry in entries for s in (entry.data, entry.inputs)}
    read = {origin: source.read() for origin, source in sources.items()}
    return [Operand(x.name, read[x.origin], z.name, read[z.origin]) for _, x, z in entries]


def _with_undefined_orders(
    scores: Float[np.ndarray, "*cells 1+K"],
) -> Float[np.ndarray, "*cells K"]:
    """The shuffled scores. A few undefined ones count as the highest, and more leave no null."""
    null, highest = scores[..., 1:], np.fmax.reduce(scores, axis=-1, keepdims=True)
    is_void = np.isnan(scores[..., :1]) | (np.isnan(null).mean(-1, keepdims=True) > 0.5)
    return np.where(is_void, np.nan, np.where(np.isnan(null), highest, null))


def _judged(
    score: Float[np.ndarray, "*cells"],
    null: Float[np.ndarray, "*cells K"],
    level: float,
    highest: float,
) -> dict[str, Float[np.ndarray, "*cells"]]:
    threshold = chance_threshold(score, null, level)
    tested = null_test(
        xarray.DataArray(score.ravel(), dims="layer"),
        xarray.DataArray(null.reshape(score.size, -1), dims=("layer", "pair")),
        level=level,
    )
    return {
        "threshold": threshold,
        "calibrated": calibrated_score(score, threshold, highest),
        "pvalue": tested.pvalue.values.reshape(score.shape),
        "adjusted_pvalue": tested.adjusted_pvalue.values.reshape(score.shape),
    }


def _summarised(
    score: Float[np.ndarray, "*cells"],
    null: Float[np.ndarray, "*cells K"],
    level: float,
    highest: float,
    summary: str | Summary,
) -> dict[str, Float[np.ndarray, ""]]:
    def of(table: Float[np.ndarray, "*cells"]) -> Float[np.ndarray, ""]:
        # A cell without a null is left out of every table alike.
        table = np.where(np.isnan(null[..., 0]), np.nan, table)
        if np.isnan(table).all():
            return np.array(np.nan)
        value = np.asarray(summary(table) if callable(summary) else _SUMMARIES[summary](table))
        if value.ndim or value.dtype.kind not in "biuf":
            raise ValueError(
                f"summary must return one real number, but gave {value.dtype} of shape "
                f"{value.shape}."
            )
        return value.astype(float)

    value, shuffled = of(score), np.array([of(table) for table in np.moveaxis(null, -1, 0)])
    # The highest summary is that of a perfect table, unless the function does not rise with scores.
    top = float(of(np.full_like(score, highest))) if math.isfinite(highest) else math.inf
    judged = _judged(value, shuffled, level, top if top >= value else math.inf)
    return {
        "summary": value,
        "summary_calibrated": judged["calibrated"],
        "summary_pvalue": judged["pvalue"],
    }
