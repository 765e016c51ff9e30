"""Scores as the command line shows them."""

import itertools
from pathlib import Path

import numpy as np
import xarray
from rich import box
from rich.console import Console
from rich.table import Table

from jdsim.sweeps.atomic import replacing

_UNLIMITED_WIDTH = 10**6


def print_scores(results: list[xarray.DataArray]) -> None:
    """Each result as a matrix if that fits the terminal, and otherwise all of them a cell a row."""
    # Names are the user's text, never markup.
    console = Console(markup=False, emoji=False, highlight=False)
    available, console.width = console.width, _UNLIMITED_WIDTH
    tables = [_matrix(scores) for scores in results if scores.dims == ("x", "y")]
    if not tables or any(console.measure(table).maximum > available for table in tables):
        tables = [_cells(results)]
    for table in tables:
        console.print(table)


def _table(*headers: object) -> Table:
    return Table(*map(_printable, headers), box=box.SIMPLE_HEAD, pad_edge=False)


def _printable(name: object) -> str:
    return str(name) if str(name).isprintable() else repr(str(name))


def _matrix(scores: xarray.DataArray) -> Table:
    table = _table(scores.name, *scores["y"].values)
    for name, row in zip(scores["x"].values, scores.values, strict=True):
        table.add_row(_printable(name), *(f"{value:.4f}" for value in row))
    return table


def _cells(results: list[xarray.DataArray]) -> Table:
    dims = results[0].dims
    table = _table(*dims, *(scores.name for scores in results))
    labels = itertools.product(*(results[0][dim].values for dim in dims))
    rows = np.transpose([scores.values.ravel() for scores in results])
    for names, values in zip(labels, rows, strict=True):
        table.add_row(*map(_printable, names), *(f"{value:.4f}" for value in values))
    return table


def save_picture(results: list[xarray.DataArray], path: Path) -> None:
    """Scores against depth if layers were matched, and otherwise heatmaps."""
    import matplotlib.pyplot as plt

    from jdsim import plot

    plt.switch_backend("agg")
    _ = plot.depth(results) if "layer" in results[0].dims else plot.side_by_side(results)
    with replacing(path) as partial_file:
        plt.savefig(partial_file, format=path.suffix[1:], dpi=110)
    plt.close()
