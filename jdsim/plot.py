"""Pictures of scores and diagnoses. Each function takes and returns matplotlib axes."""

import itertools
import json
import math
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.patches import Rectangle

from jdsim.core.arguments import check_choice
from jdsim.stats.diagnostics import Diagnosis
from jdsim.stats.intervals import sweep_intervals
from jdsim.stats.labelled import PAIR
from jdsim.stats.levels import draws_needed
from jdsim.stats.null import null_band, null_for

__all__ = ["comparison", "depth", "heatmap", "models", "residuals", "side_by_side"]

Several = Mapping[Any, Any] | Sequence[Any]
Nulls = xarray.DataArray | Sequence[xarray.DataArray] | None

_MAX_TICKS = 17
_MAX_ANNOTATED = 8
_MAX_NAME_LENGTH = 28
_MAX_LEGEND_ENTRIES = 12
_GROUPS = 20
# Names are the user's text, never TeX.
_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def heatmap(
    scores: xarray.DataArray | xarray.Dataset,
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
    it lies above their central range at `level`, which is the band that `depth` draws. A null of
    too few pairs for that level gets a warning.

    Of what `jdsim.stats.calibrate` returns, it draws the calibrated scores, and hatches those of 0.
    """
    is_calibrated, scores = isinstance(scores, xarray.Dataset), _drawn(scores)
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
        pairs = null_for(scores, null)
        is_chance = scores <= null_band(pairs, level)[1]
        if (count := int(pairs.count(PAIR).max())) < draws_needed(level):
            warnings.warn(
                f"null has {count} pairs, so chance alone often leaves a cell unhatched. "
                f"level={level} takes at least {draws_needed(level)}.",
                stacklevel=2,
            )
        _hatch(ax, is_chance.transpose(*x_dims, *y_dims).values.reshape(rows, -1))
    elif is_calibrated:
        _hatch(ax, matrix == 0, "shuffled examples")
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
    axes = _in_a_row(axes, len(titled))
    limits = _limits([_drawn(one).isel(resample=0, missing_dims="ignore") for _, one in titled])
    for ax, (title, one), own in itertools.zip_longest(axes, titled, nulls):
        heatmap(one, ax, limits=limits, colorbar=False, null=own, level=level)
        ax.set_title(title, **_TEXT)
    axes[-1].figure.colorbar(axes[-1].images[-1], ax=list(axes), shrink=0.8)
    return list(axes)


def comparison(
    result: xarray.Dataset, axes: Sequence[Axes] | None = None, *, calibrated: bool = False
) -> list[Axes]:
    """Draw a heatmap for each measure of `jdsim.compare`, hatched where it is not above chance.

    The matched layers of two models become a line against depth, with chance as a band.
    With `calibrated`, it draws the scores in which 0 is chance.
    """
    if "calibrated" in result:
        return side_by_side([result], axes)
    names = list(json.loads(result.attrs["measures"]))
    suffix = "_calibrated" if calibrated else ""
    is_line = result[names[0]].dims == ("layer",)
    drawn = [result[name + suffix] for name in names]
    axes = _in_a_row(axes, len(names)) if is_line else side_by_side(drawn, axes)
    for ax, name, scores in zip(axes, names, drawn, strict=True):
        if is_line:
            _line_with_chance(ax, scores, result, name)
            continue
        is_chance = result[name] <= result[f"{name}_chance_high"]
        _hatch(ax, is_chance.values.reshape(ax.images[-1].get_size()))
        if "x_model" in result.attrs:
            ax.set_ylabel(result.attrs["x_model"], **_TEXT)
            ax.set_xlabel(f"{result.attrs['y_model']}\n{ax.get_xlabel()}", **_TEXT)
    return axes


def models(result: xarray.Dataset, ax: Axes | None = None, *, measure: str | None = None) -> Axes:
    """Draw how alike each two models of `jdsim.compare` are, beside the tree that orders them.

    The tree is that of average linkage on 1 - score. `measure` is a title such as `"CKA"`, and by
    default the last one.
    """
    from scipy.cluster import hierarchy

    titles = [str(name).removesuffix("_models") for name in result if str(name).endswith("_models")]
    if not titles:
        raise ValueError(
            "models draws what compare gives for a mapping of models. For two, use comparison."
        )
    check_choice("measure", measure or titles[-1], titles)
    title = measure or titles[-1]
    table = result[f"{title}_models"]
    alike = np.nan_to_num(table.values + table.values.T) / 2
    distances = (max(1, alike.max()) - alike)[np.triu_indices(len(alike), 1)]
    links = hierarchy.linkage(distances, "average", optimal_ordering=True)
    tree = hierarchy.dendrogram(links, no_plot=True)

    ordered = table.isel(x_model=tree["leaves"], y_model=tree["leaves"])
    ax = heatmap(
        ordered, ax or plt.subplots(figsize=(7.6, 5.6), layout="constrained")[1], colorbar=False
    )
    ax.set_title(f"{_title(table.rename(title))} between models, 0 is chance", **_TEXT)
    beside = ax.inset_axes((1.02, 0, 0.22, 1))
    for heights, places in zip(tree["dcoord"], tree["icoord"], strict=True):
        # SciPy puts the leaves at 5, 15, 25 and so on.
        beside.plot(heights, (np.array(places) - 5) / 10, color="0.3", linewidth=1.2)
    beside.set(xlim=(0, None), ylim=ax.get_ylim())
    beside.set_axis_off()
    ax.figure.colorbar(ax.images[-1], ax=ax, shrink=0.8)
    return ax


def depth(
    scores: xarray.DataArray | Several,
    ax: Axes | None = None,
    *,
    along: Hashable | None = None,
    null: Nulls = None,
    ceiling: Iterable[float] | None = None,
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

    `ceiling` is what `noise_ceiling` returns, or its two bounds, and is drawn as a band too.
    """
    titled = [(title, _drawn(one)) for title, one in _titled(scores)]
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
        labels = itertools.product(*(map(_shorten, one[other].values) for other in others))
        handles += lines[:1] if crowded else lines
        names += [title] if crowded else [f"{title} {', '.join(pair)}".strip() for pair in labels]
        if number < len(bands):
            colour = lines[0].get_color() if len(bands) > 1 else "0.4"
            bottom, top = bands[number]
            handles.append(ax.fill_between(positions, bottom, top, fc=colour, alpha=0.2))
            names.append(f"{title if len(bands) > 1 else ''} random networks".strip())
    if ceiling is not None:
        lower, upper = (xarray.DataArray(float(bound)) for bound in ceiling)
        handles.append(ax.axhspan(lower.item(), upper.item(), fc="0.85", ec="0.5", ls="--"))
        names.append("noise ceiling")
        bands.append((lower, upper))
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


def _in_a_row(axes: Sequence[Axes] | None, count: int) -> list[Axes]:
    if axes is None:
        size = 4.4 * count + 1, 4.8
        return list(plt.subplots(1, count, figsize=size, layout="constrained", squeeze=False)[1][0])
    if len(axes) != count:
        raise ValueError(f"there are {count} results to draw, but {len(axes)} axes.")
    return list(axes)


def _line_with_chance(
    ax: Axes, scores: xarray.DataArray, result: xarray.Dataset, name: str
) -> None:
    places = list(range(len(scores)))
    ax.plot(places, scores, marker="o", markersize=4, label="trained")
    shown = [scores]
    if scores.name == name:
        shown += [result[f"{name}_chance_{end}"] for end in ("low", "high")]
        ax.fill_between(places, shown[1], shown[2], fc="0.4", alpha=0.2, label="random networks")
        if f"{name}_low" in result:
            ax.vlines(places, result[f"{name}_low"], result[f"{name}_high"], "C0", alpha=0.6)
    _set_ticks(ax.xaxis, places, list(scores["layer"].values))
    ax.set_title(_title(scores), **_TEXT)
    low, high = _limits(shown)
    ax.set(ylabel="similarity", ylim=(low - 0.03, high + 0.03))
    ax.set_xlabel(
        f"{result.attrs['x_model']} against\n{result.attrs['y_model']}", fontsize="small", **_TEXT
    )
    ax.legend(frameon=False, fontsize="small")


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


def _hatch(ax: Axes, cells: np.ndarray, chance: str = "random networks") -> None:
    style: dict[str, Any] = {"fill": False, "hatch": "///", "edgecolor": "0.55", "linewidth": 0}
    for row, column in np.argwhere(cells):
        ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, **style))
    ax.set_xlabel(f"hatched: not above {chance}", fontsize="small")


def _drawn(scores: xarray.DataArray | xarray.Dataset) -> xarray.DataArray:
    if not isinstance(scores, xarray.Dataset):
        return scores
    if "calibrated" not in scores:
        raise TypeError(
            f"scores holds the variables {list(scores)}. Pick one, or for what compare returns use "
            "comparison or models."
        )
    return scores["calibrated"].rename(f"{scores.attrs['measure']}_calibrated")


def _titled(scores: xarray.DataArray | Several) -> list[tuple[str, xarray.DataArray]]:
    if isinstance(scores, xarray.DataArray) or "calibrated" in getattr(scores, "data_vars", ()):
        scores = [scores]
    if isinstance(scores, Mapping):
        return [(str(title), one) for title, one in scores.items()]
    return [(_title(_drawn(one)), one) for one in scores]


def _title(scores: xarray.DataArray) -> str:
    name = str(scores.name or "")
    if name.endswith("_calibrated"):
        return f"{_title(scores.rename(name.removesuffix('_calibrated')))}, calibrated"
    spelt = {"DCKA": "dCKA", "DRSA": "dRSA", "DCKNNA": "dCKNNA", "Deconfounded(CKA)": "dCKA"}
    return spelt.get(name, name)


def _limits(results: list[xarray.DataArray]) -> tuple[float, float]:
    return min(float(np.nanmin(one.values, initial=0)) for one in results), max(
        float(np.nanmax(one.values, initial=1)) for one in results
    )


def _label_axis(axis: Axis, scores: xarray.DataArray, dims: list[Hashable]) -> None:
    """Name each layer, or where there are too many of several models, each model."""
    cells = list(itertools.product(*(scores[dim].values for dim in dims)))
    if f"model_of_{dims[0]}" in scores.coords:
        owners = list(scores[f"model_of_{dims[0]}"].values)
    else:
        owners = [cell[0] if cell[1:] else "" for cell in cells]
    counts = {model: len(list(own)) for model, own in itertools.groupby(owners)}
    ends = np.cumsum(list(counts.values()))
    if len(counts) > 1 and len(cells) > _MAX_TICKS / 2:
        _set_ticks(axis, list(ends - (np.array(list(counts.values())) + 1) / 2), list(counts))
    else:
        _set_ticks(axis, list(range(len(cells))), [" / ".join(map(str, cell)) for cell in cells])
    if len(cells) > len(counts) and len(counts) <= _MAX_TICKS:
        draw = axis.axes.axhline if axis is axis.axes.yaxis else axis.axes.axvline
        for end in ends[:-1]:
            draw(end - 0.5, color="white", linewidth=0.6)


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
