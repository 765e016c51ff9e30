"""Tables of scores as coloured cells, in which those at chance are marked."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray
from matplotlib.axes import Axes

from jdsim.core.draws import draws_needed
from jdsim.plot.cells import Nulls, Several, cells_of, each_of, limits_of
from jdsim.plot.labels import TEXT, both_models, label_cells, model_of, set_title, without_prefix
from jdsim.stats.judging import dims_of

_MAX_ANNOTATED = 8
_MAX_NAMED_PAIRS = 66
_AT_CHANCE = "not above chance"


def heatmap(
    scores: Any,
    ax: Axes | None = None,
    *,
    limits: tuple[float, float] | None = None,
    colorbar: bool = True,
    null: xarray.DataArray | None = None,
    level: float = 0.95,
) -> Axes:
    """Draw the layers of `x` down and those of `y` across. NaN is white, with a cross.

    `scores` is what `sweep` returns, or the plain array of `pairwise`. Matched layers go across,
    with any models down. Of resamples it draws the score of all rows. Of what `calibrate` returns
    it draws the calibrated scores, and of what `compare` returns the first measure.

    `limits` are the ends of the colour scale: by default 0, or the lowest score if less, and 1.

    Cells that are not above chance have a dot. For plain scores, chance comes from `null`, which
    holds the scores of random networks, and is judged at `level` as by `null_test`.
    """
    cells = cells_of(scores, null, level)
    _check_judged(cells, level)
    ax = ax or plt.subplots(figsize=(6.4, 5.4), layout="constrained")[1]
    draw_cells(ax, cells, limits or limits_of([cells["score"]]))
    if colorbar:
        add_colorbar([ax])
    return ax


def side_by_side(
    scores: Several, axes: Sequence[Axes] | None = None, *, null: Nulls = None, level: float = 0.95
) -> list[Axes]:
    """Draw a heatmap for each result, on one colour scale. A mapping's keys are the titles.

    `null` is as for `heatmap`, in a list with one for each result.
    """
    results = each_of(scores, null, level, share=False)
    for cells in results:
        _check_judged(cells, level)
    return draw_side_by_side(results, axes)


def draw_side_by_side(results: list[xarray.Dataset], axes: Sequence[Axes] | None) -> list[Axes]:
    # Pairs of models need room for their names.
    rows = _as_table(results[0])[0].sizes.get("pair", 0)
    axes = in_a_row(axes, len(results), (3.0 * bool(rows), 0.16 * min(rows, _MAX_NAMED_PAIRS)))
    limits = limits_of([cells["score"] for cells in results])
    for ax, cells in zip(axes, results, strict=True):
        draw_cells(ax, cells, limits)
    for ax in axes[1:]:
        if _rows_named(ax) == _rows_named(axes[0]):
            ax.tick_params(labelleft=False)
            ax.yaxis.label.set_visible(False)
    add_colorbar(axes)
    return axes


def in_a_row(axes: Sequence[Axes] | None, count: int, more: tuple = (0, 0)) -> list[Axes]:
    if axes is None:
        size = 3.7 * count + 1.6 + more[0], max(4.4, 2 + more[1])
        return list(plt.subplots(1, count, figsize=size, layout="constrained", squeeze=False)[1][0])
    if len(axes) != count:
        raise ValueError(f"there are {count} results to draw, but {len(axes)} axes.")
    return list(axes)


def draw_cells(ax: Axes, cells: xarray.Dataset, limits: tuple[float, float]) -> None:
    cells, down, across = _as_table(cells)
    shape = -1, np.prod([cells.sizes[dim] for dim in across])
    matrix = cells["score"].transpose(*down, *across).values.reshape(shape)
    is_chance = np.zeros(matrix.shape, bool)
    if "above_chance" in cells:
        is_chance = cells["above_chance"].transpose(*down, *across).values.reshape(shape) == 0
        is_chance &= ~np.isnan(matrix)

    low, high = limits
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    ax.imshow(matrix, "viridis", vmin=low, vmax=high, **style)
    size, has_numbers = min(30, 3000 / max(matrix.shape) ** 2), max(matrix.shape) <= _MAX_ANNOTATED
    if is_chance.any():
        rows, columns = np.nonzero(is_chance)
        # Under the cell's number, if it has one.
        dots = columns, rows + 0.3 * has_numbers, size / 2
        ax.scatter(*dots, "white", edgecolors="0.2", linewidths=size / 60, label=_AT_CHANCE)
    if np.isnan(matrix).any():
        rows, columns = np.nonzero(np.isnan(matrix))
        ax.scatter(columns, rows, size, "0.6", marker="x", linewidths=0.8)
    if has_numbers:
        for (i, j), value in np.ma.ndenumerate(np.ma.masked_invalid(matrix)):
            colour = "white" if value < low + 0.6 * (high - low) else "black"
            ax.text(
                j, i, f"{value:.2f}", ha="center", va="center", color=colour, fontsize="x-small"
            )

    if down == ["pair"] and len(matrix) <= _MAX_NAMED_PAIRS:
        ax.set_yticks(range(len(matrix)), cells["pair"].values, fontsize="x-small", **TEXT)
    else:
        label_cells(ax.yaxis, cells, down, "step" if down == ["step"] else model_of(cells, "x"))
    model = both_models(cells) if across == ["layer"] else model_of(cells, "y")
    label_cells(ax.xaxis, cells, across, model)
    set_title(ax, cells.title)


def add_colorbar(axes: Sequence[Axes]) -> None:
    has_dots = any(one.get_label() == _AT_CHANCE for ax in axes for one in ax.collections)
    bar = axes[-1].figure.colorbar(axes[-1].images[0], ax=list(axes), shrink=0.7)
    bar.set_label(f"cells with a dot are {_AT_CHANCE}" * has_dots, fontsize="small")


def _rows_named(ax: Axes) -> list[str]:
    return [label.get_text() for label in (ax.yaxis.label, *ax.get_yticklabels())]


def _check_judged(cells: xarray.Dataset, level: float) -> None:
    if "band" in cells.attrs and "above_chance" not in cells:
        raise ValueError(
            f"null has too few pairs to tell chance: level={level} needs at least "
            f"{draws_needed(level)}. Draw more, or lower the level."
        )


def _as_table(cells: xarray.Dataset) -> tuple[xarray.Dataset, list, list]:
    """The cells with at least one dim to draw down and one to draw across, and those dims."""
    down: list
    across: list
    if "layer" in cells.dims or ("layer" in cells.coords and "x_model" not in cells.coords):
        cells = cells if "layer" in cells.dims else cells.expand_dims("layer")
        if {"x_model", "y_model"} <= set(cells.dims):
            cells = _by_pair(cells)
        down = [dim for dim in cells.dims if dim in ("pair", "step", "model", "x_model", "y_model")]
        if len(cells.dims) == 1:
            cells, down = cells.expand_dims(model=[""]), ["model"]
        across = ["layer"]
    else:
        # A selection of one label has dropped its dim.
        for side in "xy":
            names = (f"{side}_model",) if "layer" in cells.coords else (side, f"{side}_layer")
            lost = [name for name in names if name in cells.coords and name not in cells.dims]
            cells = cells.expand_dims(lost, axis=[*range(-len(lost), 0)])
        down, across = (dims_of(cells["score"], side) for side in "xy")
    if not down or not across or len(down + across) != cells["score"].ndim:
        raise ValueError(
            f"heatmap needs the dims that sweep gives, but scores has {cells['score'].dims}. "
            "Select one value of the others with .sel, or draw lines with depth."
        )
    return cells, down, across


def _by_pair(cells: xarray.Dataset) -> xarray.Dataset:
    """One row for each pair of models. In a symmetric table, each pair of two is drawn once."""
    x, y = (cells[dim].values.tolist() for dim in ("x_model", "y_model"))
    scores = cells["score"].transpose("x_model", "y_model", "layer").values
    wanted = np.ones((len(x), len(y)), bool)
    if x == y and len(x) > 1 and np.allclose(scores, scores.swapaxes(0, 1), 0, 1e-4, True):
        wanted = np.triu(wanted, 1)
    i, j = np.nonzero(wanted)
    names, _ = without_prefix(x + y)
    places = {"x_model": xarray.Variable("pair", i), "y_model": xarray.Variable("pair", j)}
    pairs = [f"{names[a]} – {names[len(x) + b]}" for a, b in zip(i, j, strict=True)]
    return cells.isel(places).assign_coords(pair=pairs)
