"""The figures of what `jdsim.compare` returns."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import xarray
from matplotlib.axes import Axes

from jdsim.core.arguments import check_choice
from jdsim.plot.cells import as_calibrated, each_of, limits_of
from jdsim.plot.heatmaps import add_colorbar, draw_cells, draw_side_by_side, in_a_row
from jdsim.plot.lines import draw_lines
from jdsim.stats.verdicts import measures_of, verdict


def comparison(
    result: xarray.Dataset, axes: Sequence[Axes] | None = None, *, calibrated: bool = False
) -> list[Axes]:
    """Draw each measure of `jdsim.compare`, or of any selection of its result.

    A table of layers is a heatmap, in which cells that are not above chance have a dot. The
    matched layers of two models are a line against depth, with chance as a band. Those of many
    models are a heatmap with a row for each pair, and those of checkpoints are lines by step.
    With `calibrated`, it draws the scores in which 0 is chance.
    """
    if isinstance(result, xarray.DataArray) or "calibrated" in result:
        results = each_of(result, None, 0.95, share=False)
    else:
        results = [verdict(result, name) for name in measures_of(result)]
        results = list(map(as_calibrated, results)) if calibrated else results
    if "step" not in results[0].dims and results[0]["score"].dims != ("layer",):
        return draw_side_by_side(results, axes)
    axes = in_a_row(axes, len(results), (1, 0))
    for ax, cells in zip(axes, results, strict=True):
        draw_lines(ax, [cells], has_legend=ax is axes[-1])
    plt.setp(
        axes, ylim=(min(ax.get_ylim()[0] for ax in axes), max(ax.get_ylim()[1] for ax in axes))
    )
    return axes


def models(result: xarray.Dataset, ax: Axes | None = None, *, measure: str | None = None) -> Axes:
    """Draw how alike each two models of `jdsim.compare` are, beside the tree that orders them.

    The tree is that of average linkage on 1 - score. `measure` is a name such as `"CKA"`, and by
    default the first one.
    """
    names = [str(name).removesuffix("_models") for name in result if str(name).endswith("_models")]
    if not names:
        raise ValueError(
            "models draws what compare gives for a mapping of models. For two, use comparison."
        )
    check_choice("measure", name := measure or names[0], names)
    table = result[f"{name}_models"]
    table = table.expand_dims([dim for dim in ("x_model", "y_model") if dim not in table.dims])
    ax = ax or plt.subplots(figsize=(7.6, 5.6), layout="constrained")[1]
    is_whole = len(table) > 1 and np.array_equal(table["x_model"], table["y_model"])
    tree = _tree(table.values) if is_whole else None
    table = table.isel(x_model=tree["leaves"], y_model=tree["leaves"]) if tree else table
    title = result.get(name, table).attrs.get("title", name)
    title += ", calibrated" * (name not in result or f"{name}_calibrated" in result)
    cells = table.to_dataset(name="score").assign_attrs(title=f"{title}, between models")
    draw_cells(ax, cells, limits_of([table]))
    if tree:
        beside = ax.inset_axes((1.02, 0, 0.22, 1))
        for heights, places in zip(tree["dcoord"], tree["icoord"], strict=True):
            # SciPy puts the leaves at 5, 15, 25 and so on.
            beside.plot(heights, (np.array(places) - 5) / 10, color="0.3", linewidth=1.2)
        beside.set(xlim=(0, None), ylim=ax.get_ylim())
        beside.set_axis_off()
    add_colorbar([ax])
    return ax


def _tree(scores: np.ndarray) -> dict:
    from scipy.cluster import hierarchy

    alike = np.nan_to_num(scores + scores.T) / 2
    distances = (max(1, alike.max()) - alike)[np.triu_indices(len(alike), 1)]
    links = hierarchy.linkage(distances, "average", optimal_ordering=True)
    return hierarchy.dendrogram(links, no_plot=True)
