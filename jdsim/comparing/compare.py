"""From any models and any examples to scores with a chance level, in one call."""

import json
import os
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np
import xarray
from tqdm.auto import tqdm

from jdsim.capturing.copy_layers import Randomize
from jdsim.capturing.loader_items import check_not_shuffled
from jdsim.capturing.random_copies import untrained
from jdsim.comparing.passes import Model, Trained, versions
from jdsim.comparing.results import Layout, Side
from jdsim.comparing.scoring import Scoring
from jdsim.comparing.text_tables import Column
from jdsim.comparing.user_data import BATCH_SIZE, ROWS, Preprocess, UserData
from jdsim.core.arguments import Data, check_choice, check_count, check_fits, check_flags, width
from jdsim.core.checks import check_measure
from jdsim.core.confounders import map_named, members_of
from jdsim.core.draws import check_level, check_permutations, check_resamples
from jdsim.core.engine import Precision, check_precision
from jdsim.core.measure import Measure
from jdsim.core.memory import parse_memory
from jdsim.core.options import name_of, title
from jdsim.linalg.devices import current_device
from jdsim.measures.cka import CKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.sweeps.grid import Match
from jdsim.sweeps.place import Place
from jdsim.sweeps.sources import in_memory
from jdsim.sweeps.store import Store

Layers = str | type | Iterable[str | type] | None
Pool = Literal["mean", "first", "last", "patches", "none", "tokens", "words", "positions"]
Confounder = Literal["baseline", "inputs", "previous"]

# Pooled image features have a few strong directions, which make chance wide unless they go.
_IMAGE_DIRECTIONS = 5
_MIN_ROWS = 10
_CONFOUNDER_NAMES = {
    "baseline": "untrained baseline",
    "inputs": "inputs as confounder",
    "previous": "previous layer as confounder",
}


def compare(
    a: Any,
    b: Any = None,
    data: Any = None,
    *,
    column: Column = None,
    data_y: Any = None,
    column_y: Column = None,
    against: Hashable = None,
    preprocess: Preprocess | Sequence[Preprocess | None] | Mapping[Any, Preprocess] | None = None,
    measures: Sequence[Measure] | Mapping[str, Measure] | None = None,
    confounder: Confounder = "baseline",
    directions: int | None = None,
    inputs: Data = None,
    inputs_y: Data = None,
    match: Match = None,
    rows: int = ROWS,
    layers: Layers | Mapping[Any, Layers] = None,
    layers_y: Layers = None,
    pool: Pool = "mean",
    pool_mask: Callable | Literal[False] | None = None,
    grid: Sequence[int] | None = None,
    axes: str | Mapping[str, str] | None = None,
    standardize: bool | None = None,
    image_size: int | None = None,
    networks: int = 8,
    randomize: Randomize = untrained,
    same_architecture: bool = False,
    null: int | None = None,
    resamples: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    batch_args: int | None = None,
    device: str | None = None,
    memory: float | str | None = None,
    store: str | os.PathLike | None = None,
    precision: Precision = "exact",
    progress: bool = True,
) -> xarray.Dataset:
    """Score every block of one model against every block of another, or of many, with chance.

    A score is above chance if it beats both pairs of untrained copies of the two models, and the
    models themselves on shuffled examples. That costs one pass for each model, and `networks` for
    each architecture. One model is loaded at a time. `jdsim.stats.summary` sums up the result.

    Args:
        a, b: PyTorch, NNX or bound Linen modules. Or timm or transformers models by Hub name or
            folder, which need the extra `[hub]` and run no remote code. Without `b`, `a` meets
            itself, or is a mapping `{name: model}`, of which every pair is scored.
        data: A folder of images or sounds, a UTF-8 file with one example a line, a table,
            a list of examples, an array or tensor, a tokenizer's output, or a data loader.
        column: The one with the text, images or sounds, by name or position, unless only one fits.
            A table is a CSV, TSV, JSON Lines or Parquet file, a DataFrame or a `datasets.Dataset`.
        data_y, column_y: The examples of `b`, row for row, such as translations or captions.
        against: A key of the mapping `a`. Each model meets only that one, layer by layer: by name
            if all have the same layers, and otherwise by depth.
        preprocess: From a list of examples, or a batch of an array or loader, to a model's
            arguments: an array, a tuple or a dict. One function for all, a pair for `a` and `b`, or
            a mapping by name. A model by name has its own for images, text and sound.
        measures: By default debiased dCKA, then debiased CKA. A mapping's keys name the results.
        confounder: What a deconfounded measure removes from a layer: its `"baseline"`, the
            `"inputs"` as the model is fed them, or the `"previous"` captured layer, which for the
            first is the inputs. For text the inputs are the model's own word embeddings, pooled
            as the layers are. `"inputs"` with `measures=[DCKA()]` is the paper's Eq. 11.
        directions: As for `Deconfounded`, in the default dCKA. By default 5 for a model of pooled
            images, and otherwise 0.
        inputs, inputs_y: Further confounders, such as each sentence's length: an array with a row
            for each example of `data`, or `Confounders`.
        match: As for `sweep`. Of many models, `"layer"` takes the names that all have, and
            `"depth"` matches each model to the one with the most layers.
        rows: Use at most this many examples: one from each stretch of them, or a loader's first.
        layers, layers_y: Names, patterns or types for `a` and for `b`, which otherwise takes those
            of `layers` that it has. For many models, `layers` serves all or is a mapping by name.
            By default each model's repeated blocks, or else the modules that it calls itself.
        pool, pool_mask, grid, axes, standardize, batch_args: As for `capture`. Text and sound are
            standardised by default.
        image_size: The side of the images for models by name, in place of their own.
        networks: The untrained copies of each architecture, at least 3.
        randomize: Makes such a copy from a model and a key, as for `baseline`.
        same_architecture: Give all models the copies of the first, layer by layer in order, as
            suits a model beside itself with an adapter.
        null: Take chance from this many further untrained pairs, at least 19, and add p-values.
        resamples: Add each score's interval, from this many halves of the examples.
        level: That of chance and of the intervals.
        seed: Draws the rows, the untrained copies, the shuffles and the halves.
        batch_size: How many examples a model runs at a time.
        device: Where torch runs the models. By default an object stays where it is, and a model by
            name goes to an accelerator if there is one.
        memory, progress: As for `sweep`.
        store: Keeps captures and scores for later calls. An object's own pass always runs again.
        precision: As for `sweep`. `"fast"` also runs a PyTorch model in bfloat16, if its device has
            that type in hardware and a check on the first examples shows that its scores will move
            by under 0.01.

    Returns:
        Over `x` and `y`, for each measure such as `DCKA`: itself, with its variant in
        `attrs["title"]`, `DCKA_above_chance` where it is over `DCKA_chance_high`, `DCKA_chance_low`
        for the low end of untrained pairs, and `DCKA_calibrated`, which is 0 at or below chance.
        `null` adds `DCKA_pvalue` and `DCKA_adjusted_pvalue`, and `resamples` adds `DCKA_low` and
        `DCKA_high`. `x_top_share` and `y_top_share` are as in `diagnose`. Its `attrs` record every
        choice and version. `jdsim.plot.comparison` draws it.

        For a mapping, `x` and `y` hold the layers of all models in turn, and
        `.sel(model_of_x=..., model_of_y=...)` gives one pair. `DCKA_models`, over `x_model` and
        `y_model`, sums up each pair in one calibrated score. `jdsim.plot.models` draws it.
        With `against`, the dims are `step` and `layer`, or `model` and `layer` if the keys are not
        numbers. `jdsim.plot.depth` draws that.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(8, 9, rngs=rngs), nnx.relu, nnx.Linear(9, 9, rngs=rngs))
    >>> tuned = models.add_noise(model, jax.random.key(1), std=0.001)
    >>> result = compare(model, tuned, jax.random.normal(jax.random.key(0), (50, 8)))
    >>> print(f"{result.DCKA_calibrated.sel(x='layers.2', y='layers.2'):.2f}")
    1.00
    """
    is_many = isinstance(a, Mapping)
    if is_many and data is None:
        b, data = None, b
    for_b = dict(b=b, layers_y=layers_y, inputs_y=inputs_y, data_y=data_y, column_y=column_y)  # noqa: C408
    for name, value in for_b.items():
        if is_many and value is not None:
            raise ValueError(f"{name} is for a second model, but a is a mapping of all the models.")
    if against is not None:
        _check_key("against", against, a if is_many else {})
    if data is None:
        raise TypeError("compare needs data: a path, an array, a list of examples or a loader.")
    check_choice("confounder", confounder, get_args(Confounder))
    check_flags(same_architecture=same_architecture)
    check_precision(precision)
    _check(networks, null, resamples, level, match, is_many)
    titled = _titled(measures, directions)
    # A pair of the null leaves two copies out of its baseline.
    networks = max(networks, 3)
    if inputs is not None or inputs_y is not None:
        check_not_shuffled(data)
    examples = examples_y = UserData(data, rows, batch_size, column, seed)
    if data_y is not None or column_y is not None:
        examples_y = examples.paired(data_y, rows, column_y, column)
    if examples.count < _MIN_ROWS:
        raise ValueError(
            f"{examples.description} gives {examples.count} examples. Use {_MIN_ROWS} or more."
        )
    model = partial(
        Model,
        pool=pool,
        pool_mask=pool_mask,
        batch_args=batch_args,
        grid=grid,
        axes=axes,
        standardize=standardize,
        image_size=image_size,
        device=device,
        confounder=confounder,
        randomize=randomize,
        precision=precision,
        progress=progress,
    )
    if is_many:
        given = _many(a, layers, preprocess, examples)
    else:
        given = _two(a, b, layers, layers_y, preprocess, [examples, examples_y])
    place = None if store is None else Place(store)
    if place:
        Store(place).begin()

    with tempfile.TemporaryDirectory(prefix="jdsim-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        captures = place or Place(scratch)
        # The trained models go first, so that a mistake shows before most of the work.
        trained: list[Trained] = []
        first_of: dict[str, Model] = {}
        for own in tqdm(given, "models", disable=None if progress else True, leave=False):
            trained.append((one := model(**own)).trained(captures, scratch))
            first_of.setdefault(trained[-1].architecture, one)
        trained = list(_as_the_first(trained)) if same_architecture else trained
        _check_rows(trained, pool, networks, memory)

        def side(models: list[Trained], further: Data, name: str) -> Side:
            on_rows = partial(examples.for_rows, groups=trained[0].groups)
            members = members_of(map_named(on_rows, further, name))
            return Side(models, [in_memory(name, member) for member in members])

        x = y = side(trained if is_many else trained[:1], inputs, "inputs")
        if len(trained) > len(x.models) or inputs_y is not None:
            y = side(trained[-1:], inputs if inputs_y is None else inputs_y, "inputs_y")
        if against is not None:
            y = Side([one for one in trained if one.name == against], x.further)
        layout = Layout(x, y, match)

        image_directions = 0
        if measures is None and directions is None:
            if all(one.is_pooled_images for one in trained):
                titled = default_measures(_IMAGE_DIRECTIONS)
            elif any(one.is_pooled_images for one in trained):
                image_directions = _IMAGE_DIRECTIONS
        scoring = Scoring(
            layout=layout,
            untrained=lambda kind, keys: first_of[kind].untrained(keys, captures, scratch),
            confounder=confounder,
            image_directions=image_directions,
            networks=networks,
            null=null,
            resamples=resamples,
            level=level,
            key=jax.random.key(seed),
            store=place,
            scratch=scratch,
            memory=memory,
            precision=precision,
            progress=progress,
        )
        removed = _CONFOUNDER_NAMES[confounder]
        removed += " and further confounders" if x.further or y.further else ""
        removed += f", {image_directions} directions removed from images" * (image_directions > 0)
        result = layout.empty_result()
        for name, measure in titled.items():
            found = scoring.judged(measure)
            found[""].attrs["title"] = title(measure, removed)
            result.update(found.rename({suffix: f"{name}{suffix}" for suffix in found}))

    each = [one.attrs for one in trained]
    pair = {f"{s}_{k}": v for s, i in (("x", 0), ("y", -1)) for k, v in each[i].items()}
    return layout.with_model_names(result).assign_attrs(
        {"models": json.dumps(each)} if is_many else pair,
        **({} if against is None else {"against": str(against), "y_model": str(against)}),
        data=examples.description,
        data_y=examples_y.description,
        n=examples.count,
        available=examples.available,
        pool=pool,
        grid=json.dumps(grid),
        axes=json.dumps(axes),
        standardize=min(own["standardize"] for own in each),
        confounder=confounder,
        further_confounders=len(x.further),
        networks=networks,
        copies_drawn=", and ".join(dict.fromkeys(own["copies_drawn"] for own in each)),
        same_architecture=int(same_architecture),
        null=null or 0,
        resamples=resamples or 0,
        level=level,
        seed=seed,
        batch_size=batch_size,
        precision=precision,
        measures=json.dumps({name: repr(measure) for name, measure in titled.items()}),
        **versions(),
    )


def default_measures(directions: int = 0) -> dict[str, Measure]:
    """The examples are a sample, so these estimate the scores of the whole data."""
    plain = CKA(debiased=True)
    return {"DCKA": Deconfounded(plain, directions=directions), "CKA": plain}


def _titled(measures: Any, directions: int | None) -> dict[str, Measure]:
    if measures is None:
        return default_measures(0 if directions is None else directions)
    if directions is not None:
        raise ValueError("directions is for the default measures. Give it to Deconfounded.")
    for measure in measures.values() if isinstance(measures, Mapping) else measures:
        check_measure(measure)
    titled = dict(measures) if isinstance(measures, Mapping) else {name_of(m): m for m in measures}
    if not titled or len(titled) < len(measures):
        raise ValueError("measures is empty, or has two of one name. Pass a mapping from titles.")
    return titled


def _check(
    networks: int, null: int | None, resamples: int | None, level: float, match: Match, many: bool
) -> None:
    check_count("networks", networks)
    if networks < 2:
        raise ValueError("networks is 1, but chance compares copies in pairs. Use 3 or more.")
    check_level(level)
    if null is not None:
        check_permutations(null, level, "null")
    if resamples is not None:
        check_resamples(resamples)
    if match is not None and (many or not isinstance(match, Mapping) or not match):
        check_choice("match", match, ["layer", "depth"], "" if many else ", or a mapping of layers")


def _two(
    a: Any, b: Any, layers: Any, layers_y: Any, preprocess: Any, data: list[UserData]
) -> list[dict[str, Any]]:
    """What is each model's own, once only if the two are alike in all of it."""
    functions = preprocess if isinstance(preprocess, Sequence) else [preprocess] * 2
    if len(functions) != 2 or any(isinstance(one, Mapping) for one in (preprocess, layers)):
        raise ValueError(
            "for two models, preprocess is one function or a pair, and the layers go in layers and "
            "layers_y. Mappings by name are for a mapping of models."
        )

    def own(model: Any, side: int, **layers: Any) -> dict[str, Any]:
        name = str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        if a is b and data[0].description != data[1].description:
            name += f" on {Path(data[side].description).name}"
        fed = {"data": data[side], "preprocess": functions[side]}
        return {"name": name, "get": lambda: model, **fed, **layers}

    b, layers, layers_y = a if b is None else b, _listed(layers), _listed(layers_y)
    first = own(a, 0, layers=layers)
    if (
        a is b
        and layers_y in (None, layers)
        and functions[0] is functions[1]
        and data[0] is data[1]
    ):
        return [first]
    return [first, own(b, 1, layers=layers_y, layers_of_other=layers)]


def _many(models: Mapping, layers: Any, preprocess: Any, data: UserData) -> list[dict[str, Any]]:
    """What is each model's own. The mapping may load a model only when it is asked for it."""
    if len(set(map(str, models))) < max(2, len(models)):
        raise ValueError(f"compare needs two or more models, named apart, but got {list(models)}.")
    if isinstance(preprocess, Sequence):
        raise ValueError("for a mapping of models, preprocess is one function or a mapping.")

    def by_name(argument: str, given: Any, convert: Callable = lambda value: value) -> dict:
        if not isinstance(given, Mapping):
            return dict.fromkeys(models, convert(given))
        for name in given:
            _check_key(f"a key of {argument}", name, models)
        return {name: convert(given.get(name)) for name in models}

    chosen, functions = by_name("layers", layers, _listed), by_name("preprocess", preprocess)
    return [
        {"name": name, "get": partial(models.__getitem__, name), "data": data}
        | {"layers": chosen[name], "preprocess": functions[name]}
        for name in models
    ]


def _check_key(argument: str, key: Hashable, models: Mapping) -> None:
    if key not in list(models):
        choices = f"Choose from {list(models)}" if models else "Pass the models as a mapping"
        raise ValueError(f"{argument}={key!r} is not known. {choices}.")


def _listed(layers: Layers) -> list | None:
    return [layers] if isinstance(layers, str | type) else list(layers or []) or None


def _as_the_first(models: list[Trained]) -> Iterator[Trained]:
    first = models[0]
    for model in models:
        if (count := len(model.capture.layers)) != len(first.capture.layers):
            raise ValueError(
                f"same_architecture pairs the layers in order, but {first.name} has "
                f"{len(first.capture.layers)} and {model.name} has {count}. Name the layers."
            )
        drawn = {"copies_drawn": first.attrs["copies_drawn"]}
        yield model._replace(architecture=first.architecture, attrs=model.attrs | drawn)


def _check_rows(models: list[Trained], pool: str, networks: int, memory: Any) -> None:
    """All layers must have the same rows, and few enough of them."""
    groups: Any = models[0].groups
    for model in models if groups is not None else ():
        own: Any = model.groups
        odd = [name for name, layer in model.capture.layers.items() if len(layer) != len(own)]
        if odd or not np.array_equal(own, groups):
            other = f"its own layer {odd[0]}" if odd else models[0].name
            raise ValueError(
                f"with pool={pool!r}, {model.name} cuts the examples into other rows than "
                f"{other} does. For text 'words' lines them up, and for images 'positions'."
            )
    previews = [one.preview for model in models for one in model.capture.layers.sources.values()]
    n, columns = len(previews[0]), networks * max(map(width, previews))
    # A baseline that is an n×n matrix takes about ten of those to remove.
    needed, budget = 10 * 4 * n * min(n, columns), parse_memory(memory, [current_device()])
    check_fits("compare", n, needed, budget, "fewer rows", "memory")
