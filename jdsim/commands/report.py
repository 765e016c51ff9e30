"""Scores as the command line shows them."""

import itertools
from pathlib import Path

import numpy as np
import xarray
from rich import box
from rich.console import Console
from rich.table import Table

from jdsim.core.measure import Measure
from jdsim.core.options import name_of
from jdsim.stats.diagnostics import Diagnosis
from jdsim.stats.intervals import sweep_intervals
from jdsim.storage.atomic import replacing

_UNLIMITED_WIDTH = 10**6


def columns(scores: xarray.DataArray, measure: Measure, level: float) -> list[xarray.DataArray]:
    """The scores of all rows and, where there are resamples, the ends of their intervals."""
    if "resample" not in scores.dims:
        return [scores]
    intervals = sweep_intervals(scores, level=level).clip(*measure.score_range)
    whole = scores.isel(resample=0, drop=True)
    return [whole] + [
        intervals[end].astype(whole.dtype).rename(f"{whole.name}_{end}").assign_attrs(level=level)
        for end in ("low", "high")
    ]


def print_scores(results: list[xarray.DataArray]) -> None:
    """Each result as a matrix if that fits the terminal, and otherwise all of them a cell a row."""
    console = _console()
    available, console.width = console.width, _UNLIMITED_WIDTH
    as_matrices = all(
        scores.dims == ("x", "y") and "level" not in scores.attrs for scores in results
    )
    tables = [_matrix(scores) for scores in results if as_matrices]
    if not tables or any(console.measure(table).maximum > available for table in tables):
        tables = [_cells(results)]
    for table in tables:
        console.print(table)


def print_diagnoses(diagnoses: list[tuple[str, Measure, Diagnosis]]) -> None:
    table = _table(
        "layer",
        "measure",
        "alpha",
        "r2",
        "cubic r2",
        "BIC degree",
        "kept",
        "dropped",
        "Durbin-Watson",
    )
    for name, measure, d in diagnoses:
        degree = "nan" if np.isnan(d.bic).any() else str(1 + np.argmin(d.bic))
        fit = (f"{value:.4f}" for value in (d.alpha, d.r2, d.polynomial_r2[-1]))
        rest = (f"{value:.4f}" for value in (d.kept, d.dropped_mass, d.durbin_watson))
        table.add_row(_printable(name), name_of(measure), *fit, degree, *rest)
    console = _console()
    console.width = _UNLIMITED_WIDTH
    console.print(table)


def _console() -> Console:
    # Names are the user's text, never markup.
    return Console(markup=False, emoji=False, highlight=False)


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


def save_picture(results: list[xarray.DataArray], path: Path, level: float = 0.95) -> None:
    """Scores against depth if layers were matched, and otherwise heatmaps."""
    import matplotlib.pyplot as plt

    from jdsim import plot

    plt.switch_backend("agg")
    if "layer" in results[0].dims:
        plot.depth(results, level=level)
    else:
        plot.side_by_side([scores.isel(resample=0, missing_dims="ignore") for scores in results])
    with replacing(path) as partial_file:
        plt.savefig(partial_file, format=path.suffix[1:], dpi=110)
    plt.close()
