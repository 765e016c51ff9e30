"""From any models and any examples to scores with a chance level, in one call."""

import os
import tempfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import xarray

from jdsim.capturing.copy_layers import Randomize, copy_key
from jdsim.capturing.random_copies import untrained
from jdsim.comparing.baselines import Confounder, confounding
from jdsim.comparing.call import NETWORKS, Call, Layers
from jdsim.comparing.loading import Pool
from jdsim.comparing.passes import Passes
from jdsim.comparing.results import Layout
from jdsim.comparing.scoring import Scoring
from jdsim.comparing.tables import Column
from jdsim.comparing.user_data import ROWS, Preprocess
from jdsim.core.arguments import Data
from jdsim.core.engine import Precision
from jdsim.core.grid import Match
from jdsim.core.measure import Measure
from jdsim.core.memory import parse_memory
from jdsim.linalg.devices import current_device, share_the_card
from jdsim.stats.verdicts import assembled
from jdsim.sweeps.store.place import Place
from jdsim.sweeps.store.records import Store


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
    chance: bool = True,
    networks: int = NETWORKS,
    randomize: Randomize = untrained,
    same_architecture: bool = False,
    null: int | None = None,
    resamples: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    batch_size: int | None = None,
    batch_args: int | None = None,
    device: str | None = None,
    memory: float | str | None = None,
    store: str | os.PathLike | None = None,
    precision: Precision = "exact",
    progress: bool = True,
) -> xarray.Dataset:
    """Score every block of one model against every block of another, or of many, with chance.

    A score is above chance if each model is nearer to the other than an untrained copy of it would
    be, and nearer than on shuffled examples. That costs one pass for each model, and `networks` for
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
        rows: Use at most this many examples: one from each stretch of them. A stream of batches
            other than a torch DataLoader must have no more.
        layers, layers_y: Names, patterns or types for `a` and for `b`, which otherwise takes those
            of `layers` that it has. For many models, `layers` serves all or is a mapping by name.
            By default each model's repeated blocks, or else the modules that it calls itself.
        pool, pool_mask, grid, axes, standardize, batch_args: As for `capture`. Text and sound are
            standardised by default. Without `pool_mask`, `"mean"` and `"tokens"` leave out the
            first position of a causal transformers model.
        image_size: The side of the images for image models by name, in place of their own.
        chance: False leaves chance out. Copies then run only if the confounder is the baseline.
        networks: The untrained copies of each architecture, at least 3.
        randomize: Makes such a copy from a model and a key, as for `baseline`.
        same_architecture: Give all models the copies of the first, layer by layer in order, as
            suits a model beside itself quantised or with an adapter.
        null: Take chance from this many further copies, at least 19, and add p-values.
        resamples: Add each score's interval, from this many halves of the examples.
        level: That of chance and of the intervals.
        seed: Draws the rows, the untrained copies, the shuffles and the halves.
        batch_size: How many examples a model runs at a time: 32, or 8 for an image model by name
            on a CPU. A loader keeps its own batches.
        device: Where torch runs the models. By default an object stays where it is, and a model by
            name goes to an accelerator if there is one.
        memory, precision, progress: As for `sweep`.
        store: Keeps captures and scores for later calls. An object's own pass always runs again.

    Returns:
        Over `x` and `y`, for each measure such as `DCKA`: itself, with its variant in
        `attrs["title"]`, `DCKA_above_chance` where it is over `DCKA_chance_high`, `DCKA_chance_low`
        for the low end of the untrained null, and `DCKA_calibrated`, which is 0 at or below chance.
        `DCKA_chance_best`, over `x`, is what the best score in each row must beat.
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
    if isinstance(a, Mapping) and data is None:
        b, data = None, b
    share_the_card()
    call = Call(**locals())
    place = None if store is None else Place(store)
    if place:
        Store(place).begin()
    budget, key = parse_memory(memory, [current_device()]), jax.random.key(seed)

    with tempfile.TemporaryDirectory(prefix="jdsim-", ignore_cleanup_errors=True) as scratch:
        # Load and capture. The trained models go first, so that a mistake shows before most work.
        passes = Passes(
            place,
            Path(scratch),
            budget,
            with_inputs=confounder != "baseline",
            same_architecture=same_architecture,
            progress=progress,
        )
        trained = passes.trained(call.models)
        call.check_captures(trained, budget)
        layout = Layout(*call.sides(trained), match)

        # Baselines. Each copy has the key that `baseline` or `random_network_scores` gives it.
        keys = [copy_key(key, number) for number in range(call.copies)]
        keys += [jax.random.fold_in(key, number) for number in range(null or 0)]
        copies = passes.untrained(trained, keys, randomize)
        titled, image_directions = call.measures_and_directions()
        removed = confounding(copies, call.copies, passes, confounder, image_directions)

        # Sweep, and judge.
        scoring = partial(
            Scoring,
            layout=layout,
            confounding=removed,
            networks=call.copies,
            null=null,
            level=level,
            key=key,
            store=place,
            memory=memory,
            precision=precision,
            progress=progress,
        )
        found = {k: scoring(measure=m).variables(resamples, chance) for k, m in titled.items()}
        result = assembled(titled, found, call.confounder_in_words(), level)
        return layout.with_model_names(result.assign(layout.top_shares())).assign_attrs(call.attrs)
