"""Pictures of scores and diagnoses. Each function takes and returns matplotlib axes."""

import itertools
import json
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.patches import Rectangle

from jdsim.stats.diagnostics import Diagnosis
from jdsim.stats.intervals import sweep_intervals
from jdsim.stats.null import null_band, null_for

__all__ = ["comparison", "depth", "heatmap", "residuals", "side_by_side"]

Several = Mapping[Any, xarray.DataArray] | Sequence[xarray.DataArray]
Nulls = xarray.DataArray | Sequence[xarray.DataArray] | None

_MAX_TICKS = 17
_MAX_ANNOTATED = 8
_MAX_NAME_LENGTH = 28
_MAX_LEGEND_ENTRIES = 12
_GROUPS = 20
# Names are the user's text, never TeX.
_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def heatmap(
    scores: xarray.DataArray,
    ax: Axes | None = None,
    *,
    limits: tuple[float, float] | None = None,
    colorbar: bool = True,
    null: xarray.DataArray | None = None,
    level: float = 0.95,
) -> Axes:
    """Draw the layers of `x` down and those of `y` across. NaN is grey.

    Matched layers go across, with any models down. Of resamples it draws the score of all rows.

    `limits` are the ends of the colour scale: by default 0, or the lowest score if less, and 1.

    `null` holds the scores of random networks for every pair of layers. A cell is hatched unless
    it lies above their central range at `level`, which is the band that `depth` draws.
    """
    scores = scores.isel(resample=0, drop=True, missing_dims="ignore")
    x_dims, y_dims = ([d for d in scores.dims if str(d).split("_")[0] == side] for side in "xy")
    if "layer" in scores.dims:
        if not x_dims + y_dims:
            scores, x_dims = scores.expand_dims(x_model=[""]), ["x_model"]
        x_dims, y_dims = x_dims + y_dims, ["layer"]
    if not x_dims or not y_dims or len(x_dims + y_dims) != scores.ndim:
        raise ValueError(
            f"heatmap needs the dims that sweep gives, but scores has {scores.dims}. "
            "Select one value of the others with .sel, or draw lines with depth."
        )
    ax = ax or plt.subplots(figsize=(6.4, 5.4), layout="constrained")[1]
    rows = math.prod(scores.sizes[dim] for dim in x_dims)
    matrix = scores.transpose(*x_dims, *y_dims).values.reshape(rows, -1)
    low, high = limits or _limits([scores])
    colours = plt.get_cmap("magma").with_extremes(bad="0.75")
    aspect: Any = "equal" if max(matrix.shape) <= 2 * min(matrix.shape) else "auto"
    image = ax.imshow(matrix, colours, vmin=low, vmax=high, aspect=aspect, interpolation="nearest")
    _label_axis(ax.yaxis, scores, x_dims)
    _label_axis(ax.xaxis, scores, y_dims)
    ax.set_title(_title(scores), **_TEXT)
    if max(matrix.shape) <= _MAX_ANNOTATED:
        for (i, j), value in np.ndenumerate(matrix):
            colour = "white" if value < low + 0.65 * (high - low) else "black"
            ax.text(j, i, f"{value:.2f}", ha="center", va="center", color=colour, fontsize="small")
    if null is not None:
        is_chance = ~(scores > null_band(null_for(scores, null), level)[1]) & scores.notnull()
        _hatch(ax, is_chance.transpose(*x_dims, *y_dims).values.reshape(rows, -1))
    if colorbar:
        ax.figure.colorbar(image, ax=ax, shrink=0.8)
    return ax


def side_by_side(
    scores: Several, axes: Sequence[Axes] | None = None, *, null: Nulls = None, level: float = 0.95
) -> list[Axes]:
    """Draw a heatmap for each result, on one colour scale. A mapping's keys are the titles.

    `null` is as for `heatmap`, in a list with one for each result.
    """
    titled = _titled(scores)
    nulls = _nulls(null, len(titled), may_share=False)
    if axes is None:
        size = 4.4 * len(titled) + 1, 4.8
        axes = list(
            plt.subplots(1, len(titled), figsize=size, layout="constrained", squeeze=False)[1][0]
        )
    if len(axes) != len(titled):
        raise ValueError(f"there are {len(titled)} results to draw, but {len(axes)} axes.")
    limits = _limits([one.isel(resample=0, missing_dims="ignore") for _, one in titled])
    for ax, (title, one), own in itertools.zip_longest(axes, titled, nulls):
        heatmap(one, ax, limits=limits, colorbar=False, null=own, level=level)
        ax.set_title(title, **_TEXT)
    axes[-1].figure.colorbar(axes[-1].images[-1], ax=list(axes), shrink=0.8)
    return list(axes)


def comparison(result: xarray.Dataset, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Draw what `jdsim.compare` returns, with the scores that are not above chance hatched."""
    names = list(json.loads(result.attrs["measures"]))
    axes = side_by_side([result[name] for name in names], axes)
    for ax, name in zip(axes, names, strict=True):
        _hatch(ax, (~result[f"{name}_above_chance"] & result[name].notnull()).values)
        ax.set_ylabel(result.attrs["x_model"], **_TEXT)
        ax.set_xlabel(f"{result.attrs['y_model']}\n{ax.get_xlabel()}", **_TEXT)
    return axes


def depth(
    scores: xarray.DataArray | Several,
    ax: Axes | None = None,
    *,
    along: Hashable | None = None,
    null: Nulls = None,
    level: float = 0.95,
) -> Axes:
    """Draw the score against the layer, or `along` another dim, such as that of the training steps.

    The layers are the matched ones, or else those of `x`. Labels of `along` that are numbers get a
    true scale. Each result has a line for each value of its other dims. Past a dozen in all, its
    lines share a colour.
    A result with resamples gets error bars, which are its intervals at `level`.

    `null` holds the scores of random networks, as one array or a list with one for each result.
    Their central range at `level` is drawn as a band. For two architectures, sweep with
    `match="depth"` or a mapping, and pass the whole null.
    """
    titled = _titled(scores)
    dim = along or next((d for d in ("x_layer", "x") if d in titled[0][1].dims), "layer")
    for _, one in titled:
        if dim not in one.dims or (null is not None and dim != "layer"):
            needed = dim if null is None else "layer"
            raise ValueError(
                f"depth needs the dim {needed!r}, but scores has {one.dims}. Sweep with "
                "match='layer', or without a null name a dim as along."
            )
    ax = ax or plt.subplots(figsize=(7.5, 4.4), layout="constrained")[1]
    layers = list(dict.fromkeys(name for _, one in titled for name in one[dim].values))
    is_scale = along is not None and all(one[dim].dtype.kind in "iuf" for _, one in titled)
    ordered = [(title, one.sortby(dim) if is_scale else one) for title, one in titled]
    curves = [(title, _with_ends(one, level)) for title, one in ordered]
    pairs = zip(curves, _nulls(null, len(curves), may_share=True), strict=False)
    bands = [null_band(null_for(one, own), level) for (_, (one, *_)), own in pairs]
    crowded = sum(c[0].size // c[0].sizes[dim] for _, c in curves) > _MAX_LEGEND_ENTRIES
    handles: list[Artist] = []
    names = []
    for number, (title, (one, *ends)) in enumerate(curves):
        others = [other for other in one.dims if other != dim]
        values, *limits = (
            a.transpose(dim, *others).values.reshape(one.sizes[dim], -1) for a in (one, *ends)
        )
        style: dict[str, Any] = (
            {"color": f"C{number}", "alpha": 0.5, "linewidth": 1} if crowded else {}
        )
        positions = [name if is_scale else layers.index(name) for name in one[dim].values]
        lines = ax.plot(
            positions,
            values,
            marker="o",
            markersize=4 if len(layers) <= _MAX_TICKS else 1.5,
            **style,
        )
        for i, line in enumerate(lines if limits else []):
            ax.vlines(positions, limits[0][:, i], limits[1][:, i], line.get_color(), alpha=0.6)
        models = itertools.product(*(map(_shorten, one[other].values) for other in others))
        handles += lines[:1] if crowded else lines
        names += [title] if crowded else [f"{title} {', '.join(pair)}".strip() for pair in models]
        if number < len(bands):
            colour = lines[0].get_color() if len(bands) > 1 else "0.4"
            bottom, top = bands[number]
            handles.append(ax.fill_between(positions, bottom, top, fc=colour, alpha=0.2))
            names.append(f"{title if len(bands) > 1 else ''} random networks".strip())
    if not is_scale:
        _set_ticks(ax.xaxis, list(range(len(layers))), layers)
    ax.set_xlabel(str(along or "layer"), **_TEXT)
    low, high = _limits([a for group in (*(c for _, c in curves), *bands) for a in group])
    ax.set(ylabel="similarity", ylim=(low - 0.03, high + 0.03))
    legend = ax.legend(
        handles, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small"
    )
    for text in legend.get_texts():
        text.set(**_TEXT)
    return ax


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


def _with_ends(scores: xarray.DataArray, level: float) -> list[xarray.DataArray]:
    """The scores of all rows, and the two ends of their intervals if they have resamples."""
    if "resample" not in scores.dims:
        return [scores]
    intervals = sweep_intervals(scores, level=level)
    return [intervals[name] for name in ("value", "low", "high")]


def _nulls(null: Nulls, results: int, *, may_share: bool) -> list[xarray.DataArray]:
    nulls = [null] if isinstance(null, xarray.DataArray) else list(null or [])
    if len(nulls) not in (0, 1 if may_share else 0, results):
        raise ValueError(f"there are {results} results, but {len(nulls)} nulls.")
    return nulls


def _hatch(ax: Axes, cells: np.ndarray) -> None:
    style: dict[str, Any] = {"fill": False, "hatch": "///", "edgecolor": "0.55", "linewidth": 0}
    for row, column in np.argwhere(cells):
        ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, **style))
    ax.set_xlabel("hatched: not above random networks", fontsize="small")


def _titled(scores: xarray.DataArray | Several) -> list[tuple[str, xarray.DataArray]]:
    if isinstance(scores, Mapping):
        return [(str(title), one) for title, one in scores.items()]
    return [
        (_title(one), one) for one in ([scores] if isinstance(scores, xarray.DataArray) else scores)
    ]


def _title(scores: xarray.DataArray) -> str:
    name = str(scores.name or "")
    return {"DCKA": "dCKA", "DRSA": "dRSA", "Deconfounded(CKA)": "dCKA"}.get(name, name)


def _limits(results: list[xarray.DataArray]) -> tuple[float, float]:
    return min(float(np.nanmin(one.values, initial=0)) for one in results), max(
        float(np.nanmax(one.values, initial=1)) for one in results
    )


def _label_axis(axis: Axis, scores: xarray.DataArray, dims: list[Hashable]) -> None:
    """Name each layer, or where there are too many of several models, each model."""
    *outer, layers = (scores[dim].values for dim in dims)
    models = list(outer[0]) if outer else []
    if len(models) > 1 and len(models) * len(layers) > _MAX_TICKS / 2:
        middles = len(layers) * np.arange(len(models)) + (len(layers) - 1) / 2
        _set_ticks(axis, list(middles), list(models))
    else:
        names = [" / ".join(map(str, parts)) for parts in itertools.product(*outer, layers)]
        _set_ticks(axis, list(range(len(names))), names)
    if len(layers) > 1 and len(models) <= _MAX_TICKS:
        draw = axis.axes.axhline if axis is axis.axes.yaxis else axis.axes.axvline
        for model in range(1, len(models)):
            draw(model * len(layers) - 0.5, color="white", linewidth=0.6)


def _set_ticks(axis: Axis, positions: list, names: list) -> None:
    step = math.ceil(len(names) / _MAX_TICKS)
    texts = [_shorten(name) for name in names[::step]]
    slanted = axis is axis.axes.xaxis and len(texts) * max(map(len, texts)) > 30
    turn: dict[str, Any] = {
        "rotation": 90 if len(texts) > 12 else 45,
        "ha": "right",
        "va": "center",
        "rotation_mode": "anchor",
    }
    axis.set_ticks(positions[::step], texts, fontsize="small", **_TEXT, **(turn if slanted else {}))


def _shorten(name: object) -> str:
    """Layer paths differ at their ends, so long ones lose their start."""
    text = str(name)
    return text if len(text) <= _MAX_NAME_LENGTH else f"…{text[1 - _MAX_NAME_LENGTH :]}"
