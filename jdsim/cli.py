"""The `jdsim` command: its flags, and what each one is handed to."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import platformdirs
import typer
from typer import Argument, Option

import jdsim
from jdsim import io
from jdsim.commands import files, models, report
from jdsim.commands.measure_flags import NAMES, build_measures
from jdsim.stats.levels import check_level

app = typer.Typer(
    help="How alike are two neural networks, beyond what their inputs explain?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _flag(panel: str, text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel=panel, show_default=False, **settings)


_MODELS, _FILES = "Models, with --data", "Files, without --data"
_MEASURES, _SWEEP = "Options of the measures", "Options of the sweep"
_MODEL = "a timm or transformers model, by Hub name or folder"

_DATA = "A folder of images or sounds, or a text file of one example a line."
_POOLS = "mean (the default), first, last, patches or none. Or rows of tokens, words or positions."

Layers = Annotated[list[str] | None, Option(help="A layer's name or a pattern. May be repeated.")]
Rows = Annotated[int | None, _flag(_MODELS, "Use this many examples, evenly spaced: 500.")]
Pool = Annotated[str | None, _flag(_MODELS, _POOLS)]
Grid = Annotated[
    tuple[int, int] | None, _flag(_MODELS, "The cells down and across, for --pool positions.")
]
ImageSize = Annotated[int | None, _flag(_MODELS, "The images' side, in place of a model's own.")]
Axes = Annotated[str | None, _flag(_MODELS, "The layers' axes, as BCHW, if they cannot be told.")]
Standardize = Annotated[bool | None, _flag(_MODELS, "Standardise features: by default for text.")]
BatchSize = Annotated[int | None, _flag(_MODELS, "Examples in memory at a time: 32.")]
Device = Annotated[str | None, _flag(_MODELS, "Where torch runs: by default a GPU, if any.")]
Progress = Annotated[bool, Option(help="Show progress on a terminal.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds all that is random.")]


def main() -> None:
    """The installed command. It keeps compiled programs on disk, so a second run starts sooner."""
    # JAX would take most of a GPU at once, and leave too little for a PyTorch model.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = platformdirs.user_cache_path("jdsim") / "programs"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    app(prog_name="jdsim")


@app.command()
def compare(
    sources: Annotated[
        list[str],
        Argument(
            metavar="A [B] [MORE]...",
            help=f"Each is a file or folder of activations or, with --data, {_MODEL}. Without B, "
            "A is compared with itself. Of more than two models, every pair is compared.",
        ),
    ],
    data: Annotated[Path | None, Option(help=_DATA)] = None,
    layers: Layers = None,
    layers_y: Annotated[
        list[str] | None, Option(help="The same for B, which otherwise uses --layers.")
    ] = None,
    measure: Annotated[list[str] | None, Option(help=f"{NAMES} May be repeated.")] = None,
    out: Annotated[Path | None, Option(help="Write the scores as .csv or .nc.")] = None,
    plot: Annotated[Path | None, Option(help="Draw them as .png, .pdf or .svg.")] = None,
    inputs: Annotated[
        list[str] | None,
        Option(
            help="A confounder: one array, or for files one for each name in A. Models have it "
            "beside their baselines. FILE:NAME picks an array. May be repeated.",
        ),
    ] = None,
    inputs_y: Annotated[list[str] | None, Option(help="The same for B, if it has its own.")] = None,
    header: Annotated[
        bool | None,
        Option(help="Whether a table's first row names its columns, if that cannot be told."),
    ] = None,
    match: Annotated[
        str | None, Option(help="Compare only the layers of one name ('layer') or at one 'depth'.")
    ] = None,
    resamples: Annotated[
        int | None, Option(help="Add intervals, from this many half-samples.")
    ] = None,
    level: Annotated[float, Option(help="That of the intervals and of --permutations.")] = 0.95,
    seed: Seed = 0,
    progress: Progress = True,
    rows: Rows = None,
    pool: Pool = None,
    grid: Grid = None,
    image_size: ImageSize = None,
    axes: Axes = None,
    standardize: Standardize = None,
    batch_size: BatchSize = None,
    device: Device = None,
    networks: Annotated[int | None, _flag(_MODELS, "Untrained copies in each baseline: 8.")] = None,
    null: Annotated[
        int | None, _flag(_MODELS, "Add p-values, from this many more pairs.", metavar="PAIRS")
    ] = None,
    align: Annotated[
        bool, _flag(_FILES, "Keep the rows whose labels all files have, in A's order.")
    ] = False,
    mesh: Annotated[bool, _flag(_FILES, "Use all devices, not one.")] = False,
    permutations: Annotated[
        int | None, _flag(_FILES, "Add calibrated scores and p-values, from this many shuffles.")
    ] = None,
    diagnostics: Annotated[bool, _flag(_FILES, "Show how the regression fits each layer.")] = False,
    diagnostics_out: Annotated[
        Path | None, _flag(_FILES, "Also write that as .csv or .nc.")
    ] = None,
    kernel: Annotated[str | None, _flag(_MEASURES, "linear, rbf or precomputed.")] = None,
    bandwidth: Annotated[float | None, _flag(_MEASURES, "The width of the RBF kernel.")] = None,
    debiased: Annotated[bool | None, _flag(_MEASURES, "Use U-centred matrices.")] = None,
    psd: Annotated[bool | None, _flag(_MEASURES, "Project dCKA's residuals.")] = None,
    intercept: Annotated[bool | None, _flag(_MEASURES, "Fit a constant too.")] = None,
    method: Annotated[str | None, _flag(_MEASURES, "auto, eigh, lowrank or polynomial.")] = None,
    distance: Annotated[
        str | None, _flag(_MEASURES, "sqeuclidean, euclidean, cosine, correlation or precomputed.")
    ] = None,
    features: Annotated[
        str | None, _flag(_MEASURES, "The distance for features beside precomputed ones.")
    ] = None,
    correlation: Annotated[
        str | None, _flag(_MEASURES, "spearman, pearson, rho_a or partial_spearman.")
    ] = None,
    variance: Annotated[float | None, _flag(_MEASURES, "The share that SVCCA keeps.")] = None,
    weighted: Annotated[bool | None, _flag(_MEASURES, "Make CCA into PWCCA.")] = None,
    k: Annotated[
        int | None, _flag(_MEASURES, "How many neighbours mutual-knn and cknna take.")
    ] = None,
    ridge: Annotated[float | None, _flag(_MEASURES, "The penalty of predictivity.")] = None,
    directions: Annotated[
        int | None, _flag(_MEASURES, "First remove this many leading directions of the confounder.")
    ] = None,
    memory: Annotated[str | None, _flag(_SWEEP, "The budget of each device, such as 8GiB.")] = None,
    store: Annotated[
        Path | None, _flag(_SWEEP, "A folder for finished work, to resume from.")
    ] = None,
    precision: Annotated[
        str | None, _flag(_SWEEP, "exact (the default), or fast: bfloat16, to within 0.001.")
    ] = None,
) -> None:
    """Score every layer of A against every layer of B."""
    options = _given(kernel=kernel, bandwidth=bandwidth, debiased=debiased, psd=psd, method=method)
    options |= _given(intercept=intercept, distance=distance, features=features, k=k, ridge=ridge)
    options |= _given(correlation=correlation, variance=variance, weighted=weighted)
    of_models = _given(rows=rows, pool=pool, axes=axes, standardize=standardize, device=device)
    of_models |= _given(batch_size=batch_size, networks=networks, null=null)
    of_models |= _given(grid=grid, image_size=image_size)
    of_files = _given(mesh=mesh or None, diagnostics=diagnostics or diagnostics_out)
    of_files |= _given(permutations=permutations, align=align or None)
    settings: dict[str, Any] = {"memory": memory, "store": store, "progress": progress}
    settings |= _given(precision=precision)
    with _plain_messages():
        if misplaced := [name.replace("_", "-") for name in (of_files if data else of_models)]:
            raise ValueError(
                f"--{misplaced[0]} is for {'files, without' if data else 'models, with'} --data."
            )
        check_level(level)
        for path in filter(None, (out, diagnostics_out)):
            io.check_output(path, io.SCORE_FORMATS)
        if plot:
            io.check_output(plot, io.PICTURE_FORMATS)

        if data:
            settings |= of_models | {"seed": seed, "resamples": resamples, "level": level}
            settings |= {"layers": layers, "layers_y": layers_y, "match": match}
            settings["inputs"] = files.read_confounders(inputs, header)
            settings["inputs_y"] = files.read_confounders(inputs_y, header)
            if measure or options:
                options |= _given(directions=directions)
                settings["measures"] = build_measures(measure or ["cka", "dcka"], options)
            else:
                settings["directions"] = directions
            models.compare(sources, data, settings, out, plot)
            return

        if sources[2:]:
            raise ValueError(
                "more than two are for models, with --data. Put the files of many models in one "
                "folder, and name that."
            )
        a, b = sources[0], sources[1] if sources[1:] else None
        measures = build_measures(measure or ["dcka"], options | _given(directions=directions))
        is_deconfounded = any(one.deconfounded for one in measures.values())
        if is_deconfounded and not inputs:
            raise ValueError(
                "deconfounding needs --inputs FILE, or --data for models. Or use --measure cka."
            )
        if "diagnostics" in of_files and not is_deconfounded:
            raise ValueError(
                "--diagnostics checks a regression, which only dcka and its like have."
            )
        of_sweep = _given(match=match, resamples=resamples, mesh=mesh or None, store=store)
        if permutations is not None and (of_sweep := of_sweep | _given(precision=precision)):
            raise ValueError(f"--{min(of_sweep)} does not go with --permutations. Run them apart.")
        xs = files.load(a, layers, header)
        ys = files.load(b or a, layers_y or layers, header) if b or layers_y else None
        own, theirs = (files.load_confounders(one, header) for one in (inputs, inputs_y))
        if align:
            xs, ys, own, theirs = jdsim.align(xs, ys, own, theirs)
        settings |= {"match": match, "inputs": own, "inputs_y": theirs}
        if mesh:
            settings["mesh"] = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
        if resamples is not None:
            settings |= {"resamples": resamples, "key": jax.random.key(seed)}
        # Diagnosing comes first, as it may refuse rows that the sweep would take.
        found = files.diagnose_all(xs, ys, measures, settings) if "diagnostics" in of_files else []
        if permutations is None:
            results = {
                one: jdsim.sweep(xs, ys, measure=one, **settings).rename(title)
                for title, one in measures.items()
            }
            report.sweeps(results, level, out, plot)
        else:
            shuffling = {name: settings[name] for name in ("inputs", "inputs_y")}
            shuffling |= {"key": jax.random.key(seed), "permutations": permutations, "level": level}
            calibrate = partial(jdsim.stats.calibrate, xs, ys or xs, **shuffling)
            report.calibrations({t: calibrate(measure=m) for t, m in measures.items()}, out, plot)
        report.diagnoses(found, diagnostics_out)


@app.command()
def capture(
    model: Annotated[str, Argument(help=f"{_MODEL[0].upper()}{_MODEL[1:]}.")],
    data: Annotated[Path, Option(help=_DATA)],
    out: Annotated[Path, Option(help="A folder for the layers, which compare reads.")],
    layers: Layers = None,
    rows: Rows = None,
    pool: Pool = None,
    grid: Grid = None,
    image_size: ImageSize = None,
    axes: Axes = None,
    standardize: Standardize = None,
    batch_size: BatchSize = None,
    device: Device = None,
    progress: Progress = True,
) -> None:
    """Write the layers of a published model on your examples to a folder."""
    from jdsim.hub.subject import capture_published

    with _plain_messages():
        options = _given(
            rows=rows, batch_size=batch_size, pool=pool, grid=grid, image_size=image_size
        )
        options |= {"layers": layers, "axes": axes, "standardize": standardize, "device": device}
        report.shapes(capture_published(model, data, out, progress=progress, **options))


@app.command()
def demo(
    plot: Annotated[Path, Option(help="Where to save the heatmap.")] = Path("jdsim-demo.png"),
    seed: Seed = 0,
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


@app.command()
def selftest(
    small: Annotated[bool, Option(help="Time only small sizes, which suits a CPU.")] = False,
) -> None:
    """Check every measure, route and gradient against float64 on this device, and time them."""
    from jdsim.selftest.run import run

    raise typer.Exit(0 if run(small=small) else 1)


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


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
