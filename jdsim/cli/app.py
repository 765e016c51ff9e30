"""The `jdsim` command: its flags, and what each one is handed to."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import jax
import numpy as np
import platformdirs
import typer
import xarray
from typer import Argument, Option

import jdsim
from jdsim import io
from jdsim.cli import files, report
from jdsim.cli.measure_flags import NAMES, build_measures
from jdsim.cli.outputs import check_apart
from jdsim.core.draws import check_level, check_permutations
from jdsim.linalg.devices import share_the_card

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
_FOR_B = "layers_y", "inputs_y", "data_y", "column_y"
_MODEL = "a timm or transformers model, by Hub name or folder"

_DATA = (
    "A folder of images or sounds, a text file of one example a line, or a table as .csv, .tsv, "
    ".jsonl or .parquet."
)
_POOLS = "mean (the default), first, last, patches or none. Or rows of tokens, words or positions."

Layers = Annotated[list[str] | None, Option(help="A layer's name or a pattern. May be repeated.")]
Column = Annotated[str | None, _flag(_MODELS, "The table's column, by name or position from 0.")]
Rows = Annotated[int | None, _flag(_MODELS, "Use this many examples, from all over the data: 500.")]
Pool = Annotated[str | None, _flag(_MODELS, _POOLS)]
Grid = Annotated[
    tuple[int, int] | None, _flag(_MODELS, "The cells down and across, for --pool positions.")
]
ImageSize = Annotated[int | None, _flag(_MODELS, "The images' side, in place of a model's own.")]
Axes = Annotated[str | None, _flag(_MODELS, "The layers' axes, as BCHW, if they cannot be told.")]
Standardize = Annotated[bool | None, _flag(_MODELS, "Standardise features: by default for text.")]
BatchSize = Annotated[int | None, _flag(_MODELS, "Examples in memory at a time: up to 32.")]
Device = Annotated[str | None, _flag(_MODELS, "Where torch runs: by default a GPU, if any.")]
Progress = Annotated[bool, Option(help="Show progress on a terminal.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds all that is random.")]


def main() -> None:
    """The installed command. It keeps compiled programs on disk, so a second run starts sooner."""
    share_the_card()
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = platformdirs.user_cache_path("jdsim") / "programs"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    app(prog_name="jdsim")


@app.command()
def compare(
    context: typer.Context,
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
    measure: Annotated[
        list[str] | None,
        Option(help=f"{NAMES} May be repeated. By default dcka and cka, both debiased."),
    ] = None,
    full: Annotated[bool, Option(help="Print every cell, after the summary.")] = False,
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
    keep: Annotated[
        list[str] | None, Option(help="A table's column of whole numbers that is a feature.")
    ] = None,
    drop: Annotated[list[str] | None, Option(help="A table's column to leave out.")] = None,
    match: Annotated[
        str | None, Option(help="Compare only the layers of one name ('layer') or at one 'depth'.")
    ] = None,
    resamples: Annotated[
        int | None, Option(help="Add intervals, from this many half-samples.")
    ] = None,
    level: Annotated[float, Option(help="That of chance and of the intervals.")] = 0.95,
    seed: Seed = 0,
    progress: Progress = True,
    column: Column = None,
    data_y: Annotated[Path | None, _flag(_MODELS, "B's own examples, row for row.")] = None,
    column_y: Annotated[str | None, _flag(_MODELS, "B's own column.")] = None,
    against: Annotated[
        str | None, _flag(_MODELS, "Score all models against this one only, by name or step.")
    ] = None,
    rows: Rows = None,
    pool: Pool = None,
    grid: Grid = None,
    image_size: ImageSize = None,
    axes: Axes = None,
    standardize: Standardize = None,
    batch_size: BatchSize = None,
    device: Device = None,
    confounder: Annotated[
        str | None, _flag(_MODELS, "baseline (the default), inputs, or the previous layer.")
    ] = None,
    chance: Annotated[bool | None, _flag(_MODELS, "Judge the scores: by default yes.")] = None,
    networks: Annotated[int | None, _flag(_MODELS, "Untrained copies of each model: 4.")] = None,
    same_architecture: Annotated[
        bool | None, _flag(_MODELS, "Give all models the untrained copies of A.")
    ] = None,
    null: Annotated[
        int | None, _flag(_MODELS, "Add p-values, from this many more copies.", metavar="COPIES")
    ] = None,
    align: Annotated[
        bool | None, _flag(_FILES, "Keep the rows whose labels all files have, in A's order.")
    ] = None,
    labels: Annotated[
        bool | None, _flag(_FILES, "Check the rows' labels, or else match rows by position.")
    ] = None,
    groups: Annotated[
        str | None,
        _flag(_FILES, "A label for each row of A. Rows of one label stay together in all draws."),
    ] = None,
    no_groups: Annotated[
        bool | None,
        Option("--no-groups", help="Take all rows as separate examples.", rich_help_panel=_FILES),
    ] = None,
    mesh: Annotated[bool | None, _flag(_FILES, "Use all devices, not one.")] = None,
    permutations: Annotated[
        int | None, _flag(_FILES, "Add chance and p-values, from this many shuffles.")
    ] = None,
    diagnostics: Annotated[
        bool | None, _flag(_FILES, "Show how the regression fits each layer.")
    ] = None,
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
    max_chance: Annotated[
        float | None, _flag(_MEASURES, "Allow CCA where unrelated layers would score this much.")
    ] = None,
    max_ratio: Annotated[
        float | None, _flag(_MEASURES, "Allow deconfounding a feature this many times the rest.")
    ] = None,
    max_rows: Annotated[
        int | None, _flag(_MEASURES, "Allow mutual-knn and cknna this many rows.")
    ] = None,
    ridge: Annotated[float | None, _flag(_MEASURES, "The penalty of predictivity.")] = None,
    directions: Annotated[
        int | None, _flag(_MEASURES, "First remove this many leading directions of the confounder.")
    ] = None,
    memory: Annotated[str | None, _flag(_SWEEP, "The budget of each device, such as 8GiB.")] = None,
    store: Annotated[
        str | None, _flag(_SWEEP, "A folder or URL for finished work, to resume from.")
    ] = None,
    precision: Annotated[
        str | None, _flag(_SWEEP, "exact (the default), fast, or the error to allow, as 0.01.")
    ] = None,
) -> None:
    """Score every layer of A against every layer of B."""
    flags = SimpleNamespace(**locals())
    with _plain_messages():
        if misplaced := list(_in_panel(flags, _FILES if data else _MODELS)):
            raise ValueError(
                f"--{misplaced[0].replace('_', '-')} is for "
                f"{'files, without' if data else 'models, with'} --data."
            )
        check_level(level)
        _check_outputs(flags)
        result, diagnoses = (_of_models(flags), []) if data else _of_files(flags)
        is_itself = not (sources[1:] or layers_y or data_y or column_y)
        report.show(result, full=full, every_measure=bool(measure), is_itself=is_itself)
        if out:
            report.save(result, out)
        if plot:
            report.draw(result, plot)
        report.diagnoses(diagnoses, diagnostics_out)


def _in_panel(flags: SimpleNamespace, panel: str) -> dict[str, Any]:
    """The flags that were given, of those that the help lists under that heading."""
    options = flags.context.command.params
    return _given(**{o.name: getattr(flags, o.name) for o in options if o.rich_help_panel == panel})


def _check_outputs(flags: SimpleNamespace) -> None:
    outputs = {"--out": flags.out, "--diagnostics-out": flags.diagnostics_out, "--plot": flags.plot}
    for flag, path in _given(**outputs).items():
        io.check_output(path, io.PICTURE_FORMATS if flag == "--plot" else io.SCORE_FORMATS)
    if flags.data and flags.out:
        outputs["--out, for its record,"] = report.beside(flags.out)
    given = [*flags.sources, *(flags.inputs or ()), *(flags.inputs_y or ()), flags.groups]
    inputs = [files.split(str(one))[0] for one in (*given, flags.data, flags.data_y) if one]
    check_apart(outputs | {"--store": flags.store and Path(flags.store)}, inputs)


def _shared(flags: SimpleNamespace) -> dict[str, Any]:
    """The options that `sweep` and `jdsim.compare` both take."""
    options = {name: getattr(flags, name) for name in ("match", "memory", "store", "progress")}
    try:
        return options | {"precision": float(flags.precision)}
    except (TypeError, ValueError):
        return options | _given(precision=flags.precision)


def _tables(flags: SimpleNamespace) -> dict[str, Any]:
    return _given(header=flags.header, keep=flags.keep, drop=flags.drop, labels=flags.labels)


def _of_models(flags: SimpleNamespace) -> xarray.Dataset:
    names, options = flags.sources, _in_panel(flags, _MEASURES)
    if flags.measure or options.keys() - {"directions"}:
        options = {"measures": build_measures(flags.measure, options)}
    options |= _shared(flags) | _in_panel(flags, _MODELS)
    options |= {name: getattr(flags, name) for name in ("seed", "resamples", "level", "layers")}
    for name in ("inputs", "inputs_y"):
        options[name] = files.read_confounders(getattr(flags, name), _tables(flags))
    for_b = _given(**{name: getattr(flags, name) for name in _FOR_B})
    if not (names[2:] or flags.against):
        result = jdsim.compare(names[0], names[-1], flags.data, layers_y=flags.layers_y, **options)
    elif for_b:
        raise ValueError(f"--{min(for_b).replace('_', '-')} is for the second of two models.")
    elif repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is named twice.")
    else:
        models: dict[Any, str] = {name: name for name in names}
        if flags.against:
            models, options["against"] = _against(names, flags.against)
        result = jdsim.compare(models, data=flags.data, **options)
    report.warn_ruled(report.ruled_layers(result))
    return result


def _against(names: list[str], against: str) -> tuple[dict[Any, str], Any]:
    """The models by step, if all are named as checkpoint-500 is, and the key of one of them."""
    from jdsim.models.training_run import steps_in

    steps = steps_in(names)
    models: dict[Any, str] = dict(zip(steps or names, names, strict=True))
    keys = [
        key for key, name in models.items() if against == str(key) or Path(against) == Path(name)
    ]
    return dict(sorted(models.items())) if steps else models, keys[0] if keys else against


def _of_files(flags: SimpleNamespace) -> tuple[xarray.Dataset, list[files.Diagnosed]]:
    a, *b = flags.sources
    if b[1:]:
        raise ValueError(
            "more than two are for models, with --data. Put the files of many models in one "
            "folder, and name that."
        )
    options, tables = _shared(flags), _tables(flags)
    if flags.permutations is not None:
        check_permutations(flags.permutations, flags.level)
        if options.pop("precision", "exact") != "exact":
            raise ValueError("--permutations judges exact scores. Leave out --precision.")
    groups: Any = files.read_groups(flags.groups, flags.header) if flags.groups else None
    groups = False if flags.no_groups and groups is None else groups
    measures = build_measures(flags.measure, _in_panel(flags, _MEASURES), groups)
    is_drawn = flags.resamples or flags.permutations
    if flags.groups and not (is_drawn or any(hasattr(m, "groups") for m in measures.values())):
        raise ValueError("--groups is for --permutations, --resamples and predictivity.")
    is_deconfounded = any(measure.deconfounded for measure in measures.values())
    if is_deconfounded and not flags.inputs:
        raise ValueError(
            "deconfounding needs --inputs FILE, or --data for models. Or use --measure cka."
        )
    is_diagnosed = flags.diagnostics or flags.diagnostics_out
    if is_diagnosed and not is_deconfounded:
        raise ValueError("--diagnostics checks a regression, which only dcka and its like have.")

    xs, ys = files.load(a, flags.layers, tables), None
    if b or flags.layers_y:
        ys = files.load(flags.sources[-1], flags.layers_y or flags.layers, tables)
    own, theirs = (files.load_confounders(one, tables) for one in (flags.inputs, flags.inputs_y))
    if flags.align:
        xs, ys, own, theirs = jdsim.align(xs, ys, own, theirs)
    options |= {"inputs": own, "inputs_y": theirs}
    if flags.mesh:
        options["mesh"] = jax.sharding.Mesh(np.array(jax.devices()), ("devices",))
    # Diagnosing comes first, as it may refuse rows that the sweep would take.
    diagnoses = files.diagnose_all(xs, ys, measures, options) if is_diagnosed else []
    draws = {name: getattr(flags, name) for name in ("resamples", "permutations", "level")}
    drawing = {"key": jax.random.key(flags.seed), "groups": groups}
    confounders = dict.fromkeys([*(flags.inputs or ()), *(flags.inputs_y or ())])
    removed = " and ".join(Path(one).name for one in confounders) + " as confounder"
    result = files.compare(xs, ys, measures, options, drawing=drawing, removed=removed, **draws)
    return result, diagnoses


@app.command()
def capture(
    context: typer.Context,
    model: Annotated[str, Argument(help=f"{_MODEL[0].upper()}{_MODEL[1:]}.")],
    data: Annotated[Path, Option(help=_DATA)],
    out: Annotated[Path, Option(help="A folder for the layers, which compare reads.")],
    overwrite: Annotated[bool, Option(help="Replace other layers in that folder.")] = False,
    layers: Layers = None,
    column: Column = None,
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
    options = _in_panel(SimpleNamespace(**locals()), _MODELS)
    from jdsim.comparing.loading import Model
    from jdsim.comparing.user_data import UserData

    with _plain_messages():
        check_apart({"--out": out}, [data, Path(model)])
        choices = {
            key: options.pop(key) for key in options.keys() & {"column", "rows", "batch_size"}
        }
        loading = {key: options.pop(key, None) for key in ("image_size", "device")}
        options |= {"layers": layers, "progress": progress}
        one = Model(model, lambda: model, UserData(data, **choices), options, **loading)
        if image_size is not None and not (one.data.has_images and image_size > 0):
            raise ValueError("--image-size is for images, and must be above 0.")
        with one.loaded() as network:
            report.shapes(one.run(network, out, overwrite))


@app.command()
def demo(
    plot: Annotated[Path, Option(help="Where to save the heatmap.")] = Path("jdsim-demo.png"),
    seed: Seed = 0,
) -> None:
    """Train small networks on handwritten digits, and compare them with random ones."""
    with _plain_messages():
        io.check_output(plot, io.PICTURE_FORMATS)
        try:
            from jdsim.cli.demo import run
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
        except (OSError, ValueError, TypeError, ImportError) as error:
            typer.echo(f"jdsim: {' '.join(str(error).split())}", err=True)
            raise typer.Exit(1) from None
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        typer.echo(f"jdsim: warning: {message}", err=True)
