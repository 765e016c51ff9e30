"""From any models and any examples to scores with a chance level, in one call."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import xarray

from jdsim.capturing.loader_items import warn_if_shuffled
from jdsim.core.arguments import Data, check_choice, check_count, check_fits, width
from jdsim.core.checks import check_measure
from jdsim.core.confounders import map_named, members_of
from jdsim.core.costs import parse_memory
from jdsim.core.draws import check_resamples
from jdsim.core.engine import Precision, check_precision
from jdsim.core.measure import Measure
from jdsim.core.options import name_of
from jdsim.core.version import __version__
from jdsim.hub.passes import Architecture, Passes
from jdsim.hub.results import Captured, Comparison, Side, matched_layers
from jdsim.hub.subject import BATCH_SIZE, ONE_ROW_POOLS, ROWS, Options, Subject, versions
from jdsim.hub.user_data import Preprocess, UserData
from jdsim.linalg.devices import current_device
from jdsim.measures.cka import CKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.stats.levels import check_level, draws_needed
from jdsim.storage.grid import Match
from jdsim.storage.sources import Archive

Layers = str | type | Iterable[str | type] | None
Pool = Literal["mean", "first", "last", "patches", "none", "tokens", "words", "positions"]

NETWORKS = 8
# Pooled image features have a few strong directions, which make chance wide unless they go.
IMAGE_DIRECTIONS = 5
_MIN_ROWS = 10


def compare(
    a: Any,
    b: Any = None,
    data: Any = None,
    *,
    preprocess: Preprocess | Sequence[Preprocess | None] | Mapping[Any, Preprocess] | None = None,
    measures: Sequence[Measure] | Mapping[str, Measure] | None = None,
    directions: int | None = None,
    inputs: Data = None,
    inputs_y: Data = None,
    match: Match = None,
    rows: int = ROWS,
    layers: Layers | Mapping[Any, Layers] = None,
    layers_y: Layers = None,
    pool: Pool = "mean",
    pool_mask: Callable | None = None,
    grid: Sequence[int] | None = None,
    axes: str | Mapping[str, str] | None = None,
    standardize: bool | None = None,
    image_size: int | None = None,
    networks: int = NETWORKS,
    null: int | None = None,
    resamples: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    device: str | None = None,
    memory: float | str | None = None,
    store: str | os.PathLike | None = None,
    precision: Precision = "exact",
    progress: bool = True,
) -> xarray.Dataset:
    """Score every block of one model against every block of another, or of many, with chance.

    Each model's confounder is the `baseline` of its architecture. Chance is the range of the scores
    between the untrained copies in those baselines, each left out of any baseline that it meets.
    That costs one pass for each model, and `networks` for each architecture. One model is loaded
    at a time.

    Args:
        a, b: PyTorch, NNX or bound Linen modules. Or timm or transformers models by Hub name or
            folder, which need the extra `[hub]` and run no remote code. Without `b`, `a` meets
            itself, or is a mapping `{name: model}`, of which every pair is scored.
        data: A folder of images or sounds, a UTF-8 file with one example a line, a list of
            examples, an array or tensor, a tokenizer's output, or a data loader.
        preprocess: From a list of examples, or a batch of an array or loader, to a model's
            arguments: an array, a tuple or a dict. One function for all, a pair for `a` and `b`, or
            a mapping by name. A model by name has its own for images, text and sound.
        measures: By default CKA and dCKA. A mapping's keys name the results.
        directions: As for `Deconfounded`, in the default dCKA: 5 for pooled images, or else 0.
        inputs, inputs_y: Further confounders beside the baselines, such as each sentence's length:
            an array with a row for each example of `data`, or `Confounders`.
        match: As for `sweep`. Of many models, `"layer"` takes the names that all have, and
            `"depth"` matches each model to the one with the most layers.
        rows: Use at most this many examples: evenly spaced, or a loader's first.
        layers, layers_y: Names, patterns or types for `a` and for `b`. For many models, `layers`
            serves all or is a mapping by name. By default each model's repeated blocks, or else
            the modules that it calls itself.
        pool, pool_mask, grid, axes, standardize: As for `capture`. An `attention_mask` serves as
            `pool_mask`, and text and sound are standardised.
        image_size: The side of the images for models by name, in place of their own.
        networks: The untrained copies in each baseline, at least 2. Models that share one get 3.
        null: Also run this many further untrained pairs, at least 19, for p-values.
        resamples, level: Add each score's interval, from this many halves of the examples.
        seed: Draws the untrained copies and the halves.
        batch_size: How many examples a model runs at a time.
        device: Where torch runs the models. By default an object stays where it is, and a model by
            name goes to an accelerator if there is one.
        memory, progress: As for `sweep`.
        store: A folder that keeps every capture and score, so that no work is done twice.
        precision: As for `sweep`. `"fast"` also runs a PyTorch model in bfloat16, if its device has
            that type in hardware and a check on the first examples shows that its scores will move
            by under 0.01.

    Returns:
        Over `x` and `y`, for each measure such as `DCKA`: itself, `DCKA_chance_low`,
        `DCKA_chance_high`, `DCKA_above_chance`, and `DCKA_calibrated`, which is 0 at or below
        chance. `null` adds `DCKA_pvalue` and `DCKA_adjusted_pvalue`, and `resamples` adds
        `DCKA_low` and `DCKA_high`. `x_top_share` and `y_top_share` are as in `diagnose`. Its
        `attrs` record every choice and version. `jdsim.plot.comparison` draws it.

        For a mapping, `x` and `y` hold the layers of all models in turn, and
        `.sel(model_of_x=..., model_of_y=...)` gives one pair. `DCKA_models`, over `x_model` and
        `y_model`, sums up each pair in one calibrated score. `jdsim.plot.models` draws it.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(8, 9, rngs=rngs), nnx.relu, nnx.Linear(9, 9, rngs=rngs))
    >>> result = compare(model, model, jax.random.normal(jax.random.key(0), (50, 8)), networks=3)
    >>> print(f"{result.DCKA_calibrated.sel(x='layers.2', y='layers.2'):.2f}")
    1.00
    """
    is_many = isinstance(a, Mapping)
    if is_many and data is None:
        b, data = None, b
    if is_many and (extra := _first_given(b=b, layers_y=layers_y, inputs_y=inputs_y)):
        raise ValueError(f"{extra} is for a second model, but a is a mapping of all the models.")
    if data is None:
        raise TypeError("compare needs data: a path, an array, a list of examples or a loader.")
    _check(networks, null, resamples, match, is_many)
    check_level(level)
    check_precision(precision)
    _titled(measures, directions, 0)
    chosen = UserData(data, rows, batch_size)
    if chosen.count < _MIN_ROWS:
        raise ValueError(
            f"{chosen.description} gives {chosen.count} examples. Use {_MIN_ROWS} or more."
        )
    if inputs is not None or inputs_y is not None:
        warn_if_shuffled(data)
    shared = Options(
        pool=pool,
        pool_mask=pool_mask,
        grid=grid,
        axes=axes,
        standardize=standardize,
        image_size=image_size,
        device=device,
        precision=precision,
        progress=progress,
    )
    if is_many:
        subjects = _many(a, layers, preprocess, chosen, shared)
    else:
        subjects = _two(a, b, layers, layers_y, preprocess, chosen, shared)

    with tempfile.TemporaryDirectory(prefix="jdsim-", ignore_cleanup_errors=True) as scratch:
        # The trained models go first, so that a mistake shows before most of the work.
        passes = Passes(Path(store or scratch), seed, chosen, progress)
        trained, each_groups, architectures = zip(*passes.trained(subjects), strict=True)
        groups = _same_rows(subjects, trained, each_groups, pool)
        _check_fits(trained, networks, parse_memory(memory, [current_device()]))
        layer_names = list(map(list, trained))
        matched = matched_layers(layer_names, match, is_pair=not is_many) if match else None
        on_rows = partial(chosen.for_rows, groups=groups)
        further = members_of(map_named(on_rows, inputs, "inputs"))
        further_y = members_of(map_named(on_rows, inputs_y, "inputs_y")) or further

        if is_many or architectures[0] is architectures[1]:
            # Within one architecture, a pair leaves two copies out of its baseline.
            networks = max(networks, 3)
        copies = passes.untrained(networks, null or 0, Path(scratch))
        names = list(a) if is_many else [subject.name for subject in subjects]
        models = list(map(Captured, names, trained, map(copies.__getitem__, architectures)))
        is_pooled_images = subjects[0].setup.kind == "images" and pool in ONE_ROW_POOLS
        titled = _titled(measures, directions, IMAGE_DIRECTIONS if is_pooled_images else 0)
        resampling = {"resamples": resamples, "key": jax.random.key(seed), "groups": groups}
        result = Comparison(
            Side("x", models if is_many else models[:1], further),
            Side("y", models if is_many else models[1:], further_y),
            matched=matched,
            options={"memory": memory, "precision": precision, "progress": progress},
            resampling=resampling if resamples else {},
            level=level,
            store=store,
        ).result(titled)

    first = subjects[0].setup
    return result.assign_attrs(
        data=chosen.description,
        data_sha256=first.data_checksum,
        n=chosen.count,
        available=chosen.available,
        pool=pool,
        grid=json.dumps(grid),
        axes=json.dumps(axes),
        standardize=int(first.capturing["standardize"]),
        confounder="baseline",
        further_confounders=len(further),
        chance="untrained",
        networks=networks,
        null=null or 0,
        resamples=resamples or 0,
        level=level,
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        measures=json.dumps({title: repr(measure) for title, measure in titled.items()}),
        **_model_attrs(subjects, architectures, is_many),
        device=first.device,
        jdsim_version=__version__,
        **versions(),
    )


def _first_given(**arguments: Any) -> str | None:
    return next((name for name, value in arguments.items() if value is not None), None)


def _check(
    networks: int, null: int | None, resamples: int | None, match: Match, is_many: bool
) -> None:
    check_count("networks", networks)
    if networks < 2:
        raise ValueError("networks is 1, but chance leaves each copy out in turn. Use at least 2.")
    if null is not None:
        check_count("null", null)
        if null < draws_needed(0.95):
            raise ValueError(
                f"null is {null}, but a p-value of 0.05 takes {draws_needed(0.95)} pairs."
            )
    if resamples is not None:
        check_resamples(resamples)
    if match is not None and (is_many or not isinstance(match, Mapping) or not match):
        others = "" if is_many else ", or a mapping of layers"
        check_choice("match", match, ["layer", "depth"], others)


def _two(
    a: Any, b: Any, layers: Any, layers_y: Any, preprocess: Any, chosen: UserData, shared: Options
) -> list[Subject]:
    if b is None:
        b, layers_y = a, layers_y or layers
    functions = preprocess if isinstance(preprocess, Sequence) else [preprocess] * 2
    if len(functions) != 2 or any(isinstance(one, Mapping) for one in (preprocess, layers)):
        raise ValueError(
            "for two models, preprocess is one function or a pair, and the layers go in layers and "
            "layers_y. Mappings by name are for a mapping of models."
        )

    def subject(model: Any, own: Any, function: Preprocess | None) -> Subject:
        name = str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        return Subject(
            name, lambda: model, chosen, replace(shared, layers=_listed(own), preprocess=function)
        )

    return list(map(subject, (a, b), (layers, layers_y), functions))


def _many(
    models: Mapping, layers: Any, preprocess: Any, chosen: UserData, shared: Options
) -> list[Subject]:
    """The mapping may load each model only when it is asked for it."""
    if len(set(map(str, models))) < max(2, len(models)):
        raise ValueError(f"compare needs two or more models, named apart, but got {list(models)}.")
    if isinstance(preprocess, Sequence):
        raise ValueError(
            "for a mapping of models, preprocess is one function or a mapping by name."
        )

    def by_name(argument: str, given: Any, convert: Callable = lambda value: value) -> list:
        if not isinstance(given, Mapping):
            return [convert(given)] * len(models)
        for name in given:
            check_choice(f"a key of {argument}", name, list(models))
        return [convert(given.get(name)) for name in models]

    each = zip(
        models, by_name("layers", layers, _listed), by_name("preprocess", preprocess), strict=True
    )
    return [
        Subject(
            str(name),
            partial(models.__getitem__, name),
            chosen,
            replace(shared, layers=own, preprocess=function),
        )
        for name, own, function in each
    ]


def _listed(layers: Layers) -> list | None:
    return [layers] if isinstance(layers, str | type) else list(layers or []) or None


def _same_rows(
    subjects: Sequence[Subject], trained: Sequence[Archive], groups: Sequence[Any], pool: str
) -> np.ndarray | None:
    """Each row's example, if an example has several. All layers must then have the same rows."""
    if groups[0] is None:
        return None
    for subject, layers, own in zip(subjects, trained, groups, strict=True):
        odd = [name for name in layers if len(layers[name]) != len(own)]
        if odd or not np.array_equal(own, groups[0]):
            other = f"its own layer {odd[0]}" if odd else subjects[0].name
            raise ValueError(
                f"with pool={pool!r}, {subject.name} cuts the examples into other rows than "
                f"{other} does. For text 'words' lines them up, and for images 'positions'."
            )
    return groups[0]


def _check_fits(trained: Sequence[Archive], networks: int, budget: float) -> None:
    """A baseline that is an n×n matrix takes about ten of those to remove."""
    layers = [source.preview for one in trained for source in one.sources.values()]
    n, columns = len(layers[0]), networks * max(map(width, layers))
    check_fits("compare", n, 10 * 4 * n * min(n, columns), budget, "fewer rows", "memory")


def default_measures(directions: int) -> dict[str, Measure]:
    return {"CKA": CKA(), "DCKA": Deconfounded(CKA(), directions=directions)}


def _titled(measures: Any, directions: int | None, default_directions: int) -> dict[str, Measure]:
    if measures is None:
        return default_measures(default_directions if directions is None else directions)
    if directions is not None:
        raise ValueError("directions is for the default measures. Give it to Deconfounded.")
    for measure in measures.values() if isinstance(measures, Mapping) else measures:
        check_measure(measure)
    titled = dict(measures) if isinstance(measures, Mapping) else {name_of(m): m for m in measures}
    if not titled or len(titled) < len(measures):
        raise ValueError("measures is empty, or has two of one name. Pass a mapping from titles.")
    return titled


def _model_attrs(
    subjects: Sequence[Subject], architectures: Sequence[Architecture], is_many: bool
) -> dict[str, Any]:
    each = [
        {
            "model": subject.name,
            "weights_sha256": subject.setup.weights_checksum,
            "preprocessing": subject.setup.preprocessing,
            "architecture": architecture.number,
            "bfloat16": int(subject.is_rounded),
        }
        for subject, architecture in zip(subjects, architectures, strict=True)
    ]
    if is_many:
        return {"models": json.dumps(each)}
    return {f"{side}_{k}": v for side, own in zip("xy", each, strict=True) for k, v in own.items()}
