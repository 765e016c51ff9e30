"""The `jdsim` command."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import typer
import xarray
from typer import Argument, Option

from jdsim import Confounders, Measure, diagnose, io, sweep
from jdsim.commands.measure_flags import NAMES, build_measures
from jdsim.commands.report import columns, print_diagnoses, print_scores, save_picture
from jdsim.stats.diagnostics import LITTLE_KEPT, Diagnosis
from jdsim.stats.levels import check_level
from jdsim.storage.sources import Archive, in_memory
from jdsim.sweeps.entries import gather
from jdsim.sweeps.preparing import Inspector

app = typer.Typer(
    help="How alike are two neural networks, beyond what their inputs explain?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

_OF_MEASURES: dict[str, Any] = {"rich_help_panel": "Options of the measures", "show_default": False}
_OF_SWEEP: dict[str, Any] = {"rich_help_panel": "Options of the sweep"}
_OF_STATISTICS: dict[str, Any] = {"rich_help_panel": "Statistics"}


@app.command()
def compare(
    a: Annotated[Path, Argument(help="A .npy, .npz or .safetensors file, or a folder of them.")],
    b: Annotated[
        Path | None, Argument(help="A second such path. Without it, A is compared with itself.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        Option(help="A confounder: one array, or one for each name in A. May be repeated."),
    ] = None,
    inputs_y: Annotated[
        list[Path] | None, Option(help="The same for B, if it has its own.")
    ] = None,
    measure: Annotated[list[str] | None, Option(help=f"{NAMES} May be repeated.")] = None,
    out: Annotated[Path | None, Option(help="Write the scores as .csv or .nc.")] = None,
    plot: Annotated[Path | None, Option(help="Draw them as .png, .pdf or .svg.")] = None,
    kernel: Annotated[
        str | None, Option(help="linear, rbf or precomputed.", **_OF_MEASURES)
    ] = None,
    bandwidth: Annotated[float | None, Option(help="Of the RBF kernel.", **_OF_MEASURES)] = None,
    debiased: Annotated[bool | None, Option(help="Use U-centred Grams.", **_OF_MEASURES)] = None,
    psd: Annotated[bool | None, Option(help="Project dCKA's residuals.", **_OF_MEASURES)] = None,
    intercept: Annotated[bool | None, Option(help="Fit a constant too.", **_OF_MEASURES)] = None,
    method: Annotated[
        str | None, Option(help="auto, eigh, lowrank or polynomial.", **_OF_MEASURES)
    ] = None,
    distance: Annotated[
        str | None,
        Option(help="sqeuclidean, euclidean, cosine, correlation or precomputed.", **_OF_MEASURES),
    ] = None,
    correlation: Annotated[
        str | None, Option(help="spearman, pearson, rho_a or partial_spearman.", **_OF_MEASURES)
    ] = None,
    variance: Annotated[
        float | None, Option(help="The share that SVCCA keeps.", **_OF_MEASURES)
    ] = None,
    weighted: Annotated[bool | None, Option(help="Make CCA into PWCCA.", **_OF_MEASURES)] = None,
    k: Annotated[int | None, Option(help="Neighbours, for mutual-knn.", **_OF_MEASURES)] = None,
    ridge: Annotated[float | None, Option(help="Of predictivity.", **_OF_MEASURES)] = None,
    directions: Annotated[
        int | None,
        Option(
            help="Remove this many of the confounder's leading directions first.", **_OF_MEASURES
        ),
    ] = None,
    match: Annotated[
        str | None, Option(help="'layer' compares only layers of one name.", **_OF_SWEEP)
    ] = None,
    memory: Annotated[str | None, Option(help="A budget a device, as 8GiB.", **_OF_SWEEP)] = None,
    store: Annotated[Path | None, Option(help="A folder to resume from.", **_OF_SWEEP)] = None,
    mesh: Annotated[bool, Option(help="Use all devices, not one.", **_OF_SWEEP)] = False,
    progress: Annotated[bool, Option(help="Show progress on a terminal.", **_OF_SWEEP)] = True,
    resamples: Annotated[
        int | None, Option(help="Add intervals, from this many half-samples.", **_OF_STATISTICS)
    ] = None,
    level: Annotated[float, Option(help="Of the intervals.", **_OF_STATISTICS)] = 0.95,
    seed: Annotated[
        int, Option(min=0, max=2**31 - 1, help="Draws the half-samples.", **_OF_STATISTICS)
    ] = 0,
    diagnostics: Annotated[
        bool, Option(help="Show how the regression fits each layer.", **_OF_STATISTICS)
    ] = False,
) -> None:
    """Score every layer in A against every layer in B."""
    options = {
        "kernel": kernel,
        "bandwidth": bandwidth,
        "debiased": debiased,
        "psd": psd,
        "intercept": intercept,
        "method": method,
        "distance": distance,
        "correlation": correlation,
        "variance": variance,
        "weighted": weighted,
        "k": k,
        "ridge": ridge,
        "directions": directions,
    }
    with _plain_messages():
        titled = build_measures(measure or ["dcka"], options)
        measures = list(titled.values())
        if not inputs and any(one.deconfounded for one in measures):
            raise ValueError("deconfounding needs --inputs FILE. Without one, use --measure cka.")
        if diagnostics and not any(one.deconfounded for one in measures):
            raise ValueError(
                "--diagnostics checks a regression, which only dcka and its like have."
            )
        check_level(level)
        for path, formats in ((out, io.SCORE_FORMATS), (plot, io.PICTURE_FORMATS)):
            if path:
                io.check_output(path, formats)
        xs, ys = io.load(a), None if b is None else io.load(b)
        settings: dict[str, Any] = {
            "inputs": _load_confounders(inputs),
            "inputs_y": _load_confounders(inputs_y),
            "match": match,
            "mesh": jax.sharding.Mesh(np.array(jax.devices()), ("devices",)) if mesh else None,
            "memory": memory,
            "store": store,
            "progress": progress,
        }
        if resamples is not None:
            settings |= {"resamples": resamples, "key": jax.random.key(seed)}
        # Diagnosing comes first, as it may refuse rows that the sweep would take.
        diagnoses = _diagnose_all(xs, ys, measures, settings) if diagnostics else []
        results = {
            one: sweep(xs, ys, measure=one, **settings).rename(title)
            for title, one in titled.items()
        }
        table = [
            column for one, scores in results.items() for column in columns(scores, one, level)
        ]
        print_scores(table)
        if diagnoses:
            print_diagnoses(diagnoses)
        if out:
            io.save(
                table[0] if len(table) == 1 else xarray.Dataset({c.name: c for c in table}), out
            )
        if plot:
            save_picture(list(results.values()), plot, level)


@app.command()
def demo(
    plot: Annotated[Path, Option(help="Where to save the heatmap.")] = Path("jdsim-demo.png"),
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds the split and the weights.")] = 0,
) -> None:
    """Train small networks on handwritten digits, and compare them with random ones."""
    with _plain_messages():
        io.check_output(plot, io.PICTURE_FORMATS)
        try:
            from jdsim.commands.demo import run
        except ModuleNotFoundError as error:
            raise ValueError(
                f"the demo needs {error.name}: install jdsim's extra [demo]."
            ) from None
        run(plot, seed)


def _diagnose_all(
    xs: Mapping, ys: Mapping | None, measures: list[Measure], settings: dict[str, Any]
) -> list[tuple[str, Measure, Diagnosis]]:
    """Each layer that the sweep compares, under each deconfounded measure."""
    found = []
    for measure in (one for one in measures if one.deconfounded):
        request = gather(
            xs, ys, settings["inputs"], settings["inputs_y"], measure, settings["match"]
        )
        inspector = Inspector(measure)
        for entry in request.entries:
            inputs = entry.inputs.read()
            # Its errors name the files.
            data, _ = inspector.inspect(entry, entry.data.read(), inputs)
            diagnosis = diagnose(data, inputs, measure=measure, memory=settings["memory"])
            found.append((entry.data.name, measure, diagnosis))
    if thin := [name for name, _, diagnosis in found if diagnosis.kept < LITTLE_KEPT]:
        names = ", ".join(dict.fromkeys(thin))
        warnings.warn(f"the scores of {names} rest on almost no residual.", stacklevel=1)
    return found


def _load_confounders(paths: list[Path] | None) -> Any:
    members = [_load_confounder(path) for path in paths or []]
    return Confounders(*members) if members[1:] else next(iter(members), None)


def _load_confounder(path: Path) -> Any:
    """A file's only array serves every layer. Several are matched by name."""
    loaded = io.load(path)
    assert isinstance(loaded, Archive)
    first, *others = loaded.sources.values()
    return in_memory(str(path), loaded) if others or isinstance(first.preview, Mapping) else first


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    """Show each warning, and a user's mistake, as one line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except (OSError, ValueError, TypeError) as error:
            typer.echo(f"jdsim: {' '.join(str(error).split())}", err=True)
            raise typer.Exit(1) from None
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        typer.echo(f"jdsim: warning: {message}", err=True)
