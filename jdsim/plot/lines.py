"""Scores against depth or training step, and the residuals of a regression."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jdsim.plot.cells import Nulls, each_of, limits_of
from jdsim.plot.labels import MAX_TICKS, TEXT, both_models, set_ticks, set_title, without_prefix
from jdsim.stats.diagnostics import Diagnosis

_MAX_LEGEND_ENTRIES = 12
_GROUPS = 20

Legend = list[tuple[Artist, str]]


def depth(
    scores: Any,
    ax: Axes | None = None,
    *,
    along: Hashable | None = None,
    null: Nulls = None,
    ceiling: Iterable[float] | None = None,
    level: float = 0.95,
) -> Axes:
    """Draw the score against the layer, or `along` another dim, such as that of the training steps.

    `scores` is a result of `sweep` or of `compare`, or a list or mapping of them. By default the
    dim is `step` if there is one, or else the matched layers, or else those of `x`. Labels of
    `along` or of `step` that are numbers get a true scale. Each result has a line for each value of
    its other dims. A result with intervals or resamples gets error bars.

    `null` holds the scores of random networks, as one array or a list with one for each result. A
    band runs from the lowest of them up to chance, as `null_test` finds it at `level`. For two
    architectures, sweep with `match="depth"` or a mapping, and pass the whole null. Hollow points
    are not above chance.

    `ceiling` is what `noise_ceiling` returns, or its two bounds, and is drawn as a band too.
    """
    results = each_of(scores, null, level, share=True)
    ax = ax or plt.subplots(figsize=(7.5, 4.4), layout="constrained")[1]
    draw_lines(ax, results, along, ceiling)
    return ax


def draw_lines(
    ax: Axes,
    results: list[xarray.Dataset],
    along: Hashable | None = None,
    ceiling: Iterable[float] | None = None,
    *,
    has_legend: bool = True,
) -> None:
    first = results[0]
    dim = along or next((d for d in ("step", "x_layer", "x") if d in first.dims), "layer")
    for cells in results:
        if dim not in cells.dims or ("band" in cells.attrs and dim != "layer"):
            needed = "layer" if "band" in cells.attrs else dim
            raise ValueError(
                f"depth needs the dim {needed!r}, but scores has {cells['score'].dims}. Sweep with "
                "match='layer', or without a null name a dim as along."
            )
    is_scale = (along or dim == "step") and all(one[dim].dtype.kind in "iuf" for one in results)
    labels = list(dict.fromkeys(name for one in results for name in one[dim].values.tolist()))
    is_crowded = sum(one["score"].size // one.sizes[dim] for one in results) > _MAX_LEGEND_ENTRIES
    bands = sum("chance" in one for one in results)
    legend: Legend = []
    for number, cells in enumerate(one.sortby(dim) if is_scale else one for one in results):
        places = [name if is_scale else labels.index(name) for name in cells[dim].values.tolist()]
        lines, names, pattern = _draw_result(ax, cells, dim, places)
        title = cells.title if results[1:] else ""
        if not results[1:] and "layer" in cells.dims and dim != "layer" and len(cells.dims) == 2:
            colours: Any = plt.get_cmap("viridis")(np.linspace(0, 0.9, len(lines)))
        else:
            colours = [f"C{number}"] * len(lines) if is_crowded else None
        _decorate(ax, cells, dim, places, lines, colours)
        if is_crowded and isinstance(colours, list):
            legend += [(lines[0], title)]
            plt.setp(lines, alpha=0.5, linewidth=1)
        else:
            step = -(-len(lines) // _MAX_LEGEND_ENTRIES)
            named = [(a, f"{title} {b}".strip()) for a, b in zip(lines, names, strict=True)]
            legend += named[::-1][::step][::-1]
        if "chance" in cells and cells["chance"].dims == (dim,):
            colour = lines[0].get_color() if bands > 1 else "0.4"
            bottom = cells.get("chance_low", 0)
            band = ax.fill_between(places, bottom, cells["chance"], fc=colour, alpha=0.2)
            legend += [(band, f"{title * (bands > 1)} {cells.attrs.get('band', 'chance')}".strip())]
    if any("above_chance" in one for one in results):
        legend += [(Line2D([], [], ls="", marker="o", ms=4, c="0.4", mfc="w"), "not above chance")]
    shown: list[Any] = [
        one[name] for one in results for name in ("score", "low", "high", "chance") if name in one
    ]
    if ceiling is not None:
        shown += [bounds := list(map(float, ceiling))]
        legend += [
            (ax.axhspan(bounds[0], bounds[1], fc="0.85", ec="0.5", ls="--"), "noise ceiling")
        ]

    models = "" if results[1:] else both_models(first)
    if is_scale:
        ax.set_xlabel(f"{dim}, {models}" if models else str(dim), **TEXT)
    else:
        set_ticks(ax.xaxis, range(len(labels)), labels, models or str(along or "layer"))
    low, high = limits_of(shown)
    ax.set(ylabel="similarity", ylim=(low - 0.03, high + 0.03))
    ax.spines[["top", "right"]].set_visible(False)
    set_title(ax, "" if results[1:] else first.title)
    if has_legend and (entries := [entry for entry in legend if entry[1]]):
        style: dict[str, Any] = {"frameon": False, "fontsize": "small", "title_fontsize": "small"}
        box = ax.legend(
            *zip(*entries, strict=True),
            title=pattern,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            **style,
        )
        plt.setp([box.get_title(), *box.get_texts()], **TEXT)


def _columns(values: xarray.DataArray, like: xarray.DataArray, dim: Hashable) -> np.ndarray:
    """One column for each line."""
    return values.transpose(*like.dims).transpose(dim, ...).values.reshape(like.sizes[dim], -1)


def _draw_result(
    ax: Axes, cells: xarray.Dataset, dim: Hashable, places: list
) -> tuple[list[Line2D], list[str], str]:
    """Its lines, their names, and the prefixes that those names have lost."""
    scores = cells["score"]
    size = 4 if len(places) <= MAX_TICKS else 2
    lines = ax.plot(places, _columns(scores, scores, dim), marker="o", markersize=size)
    others = [without_prefix(cells[other].values.tolist()) for other in scores.dims if other != dim]
    names = map(", ".join, itertools.product(*(own for own, _ in others)))
    return lines, list(names), ", ".join(prefix for _, prefix in others if prefix)


def _decorate(
    ax: Axes, cells: xarray.Dataset, dim: Hashable, places: list, lines: list[Line2D], colours: Any
) -> None:
    """Colour the lines, and add their error bars and their hollow points."""
    found = {
        name: _columns(cells[name], cells["score"], dim)
        for name in ("score", "low", "high", "above_chance")
        if name in cells
    }
    for i, line in enumerate(lines):
        line.set_color(colour := line.get_color() if colours is None else colours[i])
        if "low" in found:
            ax.vlines(places, found["low"][:, i], found["high"][:, i], colour, alpha=0.6)
        if "above_chance" in found:
            hollow = np.where(found["above_chance"][:, i] == 0, found["score"][:, i], np.nan)
            ax.scatter(places, hollow, line.get_markersize() ** 2 + 2, "w", ec=colour, zorder=3)


def residuals(diagnosis: Diagnosis, ax: Axes | None = None) -> Axes:
    """Draw what `diagnose` left of a layer's matrix against the inputs' matrix, entry by entry.

    The line joins the means of equal groups. If the regression fits, it stays near 0.
    """
    if not isinstance(diagnosis, Diagnosis):
        raise TypeError(f"residuals takes what diagnose returns, not a {type(diagnosis).__name__}.")
    ax = ax or plt.subplots(figsize=(6.4, 4.4), layout="constrained")[1]
    points = np.asarray(diagnosis.points)
    groups = np.array_split(points[:, np.argsort(points[0])], min(_GROUPS, points.shape[1]), axis=1)
    ax.axhline(0, color="0.4", linewidth=0.8)
    ax.scatter(points[0], points[1], s=4, alpha=0.3, linewidths=0)
    ax.plot(*np.transpose([group.mean(1) for group in groups]), color="C1")
    ax.ticklabel_format(scilimits=(-2, 3))
    ax.set(xlabel="entry of the inputs' matrix", ylabel="residual")
    ax.set_title(
        f"r² {diagnosis.r2:.2f}, kept {diagnosis.kept:.2g}, "
        f"Durbin–Watson {diagnosis.durbin_watson:.2f}"
    )
    return ax
