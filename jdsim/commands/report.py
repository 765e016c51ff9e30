"""Results as the command line prints, saves and draws them."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import xarray
from rich import box
from rich.console import Console
from rich.table import Table

from jdsim import io
from jdsim.commands.files import Diagnosed
from jdsim.core.measure import Measure
from jdsim.stats.diagnostics import Diagnosis
from jdsim.stats.intervals import sweep_intervals
from jdsim.storage.atomic import replacing

_UNLIMITED_WIDTH = 10**6


def sweeps(
    results: dict[Measure, xarray.DataArray], level: float, out: Path | None, plot: Path | None
) -> None:
    table = [column for one, scores in results.items() for column in _columns(scores, one, level)]
    _print_scores(table)
    if out:
        io.save(table[0] if len(table) == 1 else xarray.Dataset({c.name: c for c in table}), out)
    if plot:
        save_picture(list(results.values()), plot, level)


def calibrations(results: dict[str, xarray.Dataset], out: Path | None, plot: Path | None) -> None:
    """What `jdsim.stats.calibrate` returns for each measure, by its title."""
    table = [
        one[name].rename(f"{title}_{name}".removesuffix("_score")).assign_attrs(one.attrs)
        for title, one in results.items()
        for name in ("score", "threshold", "calibrated", "pvalue", "adjusted_pvalue")
    ]
    _console().print(_cells(table))
    for title, one in results.items():
        _console().print(
            f"the best {title} is {one['summary']:.4f}: "
            f"calibrated {one['summary_calibrated']:.4f}, p = {one['summary_pvalue']:.4f}"
        )
    if out:
        io.save(xarray.Dataset({column.name: column for column in table}), out)
    if plot:
        with _drawing(plot) as pictures:
            pictures.side_by_side({f"{title}, calibrated": one for title, one in results.items()})


def comparison(
    result: xarray.Dataset, out: Path | None, plot: Path | None, tree_of: str | None = None
) -> None:
    """What `jdsim.compare` returns. CSV has no place for its choices, so they go beside it.

    Many models are drawn by one measure: that titled `tree_of`, or else the last.
    """
    console, is_many = _console(), "x_model" in result.dims
    for title in json.loads(result.attrs["measures"]):
        if is_many:
            console.print(_between_models(result[f"{title}_models"]))
        elif "layer" in result.dims or f"{title}_low" in result:
            suffixes = "", "_low", "_high", "_chance_high", "_calibrated"
            names = (title + suffix for suffix in suffixes)
            console.print(_cells([result[name].rename(name) for name in names if name in result]))
        else:
            marks = np.where(result[f"{title}_above_chance"], "*", "")
            marks[result[f"{title}_chance_high"].isnull() & result[title].notnull()] = "?"
            console.print(_matrix(_with_short_columns(result[title]), digits=2, marks=marks))
    if is_many:
        console.print("the mean of each layer's best score in the other model, where 0 is chance")
    elif "layer" not in result.dims and not result.attrs["resamples"]:
        console.print("* above every pair of untrained networks, ? those gave no score")
    console.print(f"on {result.attrs['n']} examples")
    if out and out.suffix.lower() == ".csv":
        # Each row, which is two layers, also gets the score of their two models.
        owners = {f"{s}_model": result[f"model_of_{s}"] for s in "xy" if f"model_of_{s}" in result}
        io.save(result.sel(owners).drop_vars(owners), out)
        with replacing(out.with_name(f"{out.name}.json")) as path:
            path.write_text(json.dumps(result.attrs, indent=1), encoding="utf-8")
    elif out:
        io.save(result, out)
    if plot:
        with _drawing(plot) as pictures:
            if is_many:
                pictures.models(result, measure=tree_of)
            else:
                pictures.comparison(result)


def _with_short_columns(scores: xarray.DataArray) -> xarray.DataArray:
    """Without the path that all columns share, a model's blocks fit across a terminal."""
    names = scores["y"].values.tolist()
    parts = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = ".".join(one[0] for one in itertools.takewhile(lambda one: len(set(one)) == 1, parts))
    short = [f"…{name.removeprefix(shared)}" for name in names[1:]]
    return scores.assign_coords(y=[names[0], *short]) if shared else scores


def _between_models(scores: xarray.DataArray) -> Table:
    """Models have long names, so the columns go by the numbers of the rows."""
    numbers = range(1, len(scores) + 1)
    rows = list(map("{} {}".format, numbers, scores["x_model"].values))
    return _matrix(scores.assign_coords(x_model=rows, y_model=numbers), digits=2)


def diagnoses(found: list[Diagnosed], out: Path | None) -> None:
    if not found:
        return
    rows = {(name, title): _fields(diagnosis) for name, title, diagnosis in found}
    fields = list(dict.fromkeys(field for row in rows.values() for field in row))
    table = _table("layer", "measure", *fields)
    for (name, title), row in rows.items():
        cells = (f"{row.get(f, np.nan):.{0 if f == 'bic_degree' else 4}f}" for f in fields)
        table.add_row(_printable(name), title, *cells)
    _console().print(table)
    if out:
        import pandas

        frame = pandas.DataFrame.from_dict(rows, "index").rename_axis(["layer", "measure"])
        io.save(frame.to_xarray(), out)


def shapes(layers: Mapping[str, np.ndarray]) -> None:
    table = _table("layer", "shape")
    for name, layer in layers.items():
        table.add_row(_printable(name), " × ".join(map(str, layer.shape)))
    _console().print(table)


def save_picture(results: list[xarray.DataArray], path: Path, level: float = 0.95) -> None:
    """Scores against depth if layers were matched, and otherwise heatmaps."""
    with _drawing(path) as pictures:
        if "layer" in results[0].dims:
            pictures.depth(results, level=level)
        else:
            pictures.side_by_side(results)


@contextlib.contextmanager
def _drawing(path: Path) -> Iterator[ModuleType]:
    import matplotlib.pyplot as plt

    from jdsim import plot

    plt.switch_backend("agg")
    yield plot
    with replacing(path) as partial_file:
        plt.savefig(partial_file, format=path.suffix[1:], dpi=110)
    plt.close()


def _fields(d: Diagnosis) -> dict[str, float]:
    slopes = {f"slope_{i}": slope for i, slope in enumerate(d.slopes, 1) if len(d.slopes) > 1}
    fields = {
        "alpha": d.alpha,
        **slopes,
        "r2": d.r2,
        "cubic_r2": d.polynomial_r2[-1],
        "bic_degree": np.nan if np.isnan(d.bic).any() else 1 + np.argmin(d.bic),
        "kept": d.kept,
        "dropped_mass": d.dropped_mass,
        "top_share": d.top_share,
        "durbin_watson": d.durbin_watson,
    }
    return {name: float(value) for name, value in fields.items()}


def _columns(scores: xarray.DataArray, measure: Measure, level: float) -> list[xarray.DataArray]:
    """The scores of all rows and, where there are resamples, the ends of their intervals."""
    if "resample" not in scores.dims:
        return [scores]
    intervals = sweep_intervals(scores, level=level).clip(*measure.score_range)
    whole = scores.isel(resample=0, drop=True)
    return [whole] + [
        intervals[end].astype(whole.dtype).rename(f"{whole.name}_{end}").assign_attrs(level=level)
        for end in ("low", "high")
    ]


def _print_scores(results: list[xarray.DataArray]) -> None:
    """Each result as a matrix if that fits the terminal, and otherwise all of them a cell a row."""
    console = _console()
    as_matrices = all(
        scores.dims == ("x", "y") and "level" not in scores.attrs for scores in results
    )
    tables = [_matrix(scores) for scores in results if as_matrices]
    if not tables or any(console.measure(table).maximum > Console().width for table in tables):
        tables = [_cells(results)]
    for table in tables:
        console.print(table)


def _console() -> Console:
    # Names are the user's text, never markup, and are never cut short.
    return Console(markup=False, emoji=False, highlight=False, width=_UNLIMITED_WIDTH)


def _table(*headers: object) -> Table:
    return Table(*map(_printable, headers), box=box.SIMPLE_HEAD, pad_edge=False)


def _printable(name: object) -> str:
    return str(name) if str(name).isprintable() else repr(str(name))


def _matrix(scores: xarray.DataArray, digits: int = 4, marks: np.ndarray | None = None) -> Table:
    down, across = (scores[dim].values for dim in scores.dims)
    stars = np.full(scores.shape, "") if marks is None else marks
    table = _table(scores.name, *across)
    for name, row, own in zip(down, scores.values, stars, strict=True):
        table.add_row(_printable(name), *map(f"{{:.{digits}f}}{{}}".format, row, own))
    return table


def _cells(results: list[xarray.DataArray]) -> Table:
    first = results[0]
    # Matched layers of different names show both.
    partners = (
        [first["y"].broadcast_like(first).values.ravel()]
        if "y" in first.coords.keys() - set(first.dims)
        else []
    )
    table = _table(*first.dims, *["y"] * len(partners), *(scores.name for scores in results))
    labels = itertools.product(*(first[dim].values for dim in first.dims))
    rows = np.transpose([scores.values.ravel() for scores in results])
    for names, values, *partner in zip(labels, rows, *partners, strict=True):
        table.add_row(*map(_printable, (*names, *partner)), *(f"{value:.4f}" for value in values))
    return table
