"""Two published models, from their names to scores with a chance level."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import xarray
from tqdm.auto import tqdm

from jdsim.capturing.baseline import copy_key, mean_gram_factor
from jdsim.core.arguments import check_choice, check_count
from jdsim.core.checks import check_measure
from jdsim.core.engine import Precision, check_precision
from jdsim.core.measure import Measure
from jdsim.core.options import name_of
from jdsim.hub.examples import read_examples
from jdsim.hub.subject import BATCH_SIZE, POOLS, ROWS, Captures, Subject, versions
from jdsim.measures.cka import CKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.models.weights import Location
from jdsim.stats.diagnostics import top_share
from jdsim.stats.levels import draws_needed
from jdsim.stats.null import null_test
from jdsim.storage.sources import Archive, Source, stand_in
from jdsim.sweeps.sweep import sweep

Layers = dict[str, np.ndarray]

NETWORKS = 8
# Pooled image features have a few strong directions, which make chance wide unless they go.
_IMAGE_DIRECTIONS = 5
_MIN_ROWS = 10


def compare(
    a: Location,
    b: Location,
    data: str | os.PathLike,
    *,
    measures: Sequence[Measure] | Mapping[str, Measure] | None = None,
    directions: int | None = None,
    rows: int = ROWS,
    layers: str | Iterable[str] | None = None,
    layers_y: str | Iterable[str] | None = None,
    pool: Literal["mean", "first", "last", "none"] = "mean",
    axes: str | Mapping[str, str] | None = None,
    standardize: bool | None = None,
    networks: int = NETWORKS,
    null: int | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    device: str | None = None,
    memory: float | str | None = None,
    store: str | os.PathLike | None = None,
    precision: Precision = "exact",
    progress: bool = True,
) -> xarray.Dataset:
    """Score every block of one published model against every block of another, with chance.

    Each model runs with its own preprocessing, and has its own `baseline` as its confounder. No
    remote code runs. It needs the extra `[hub]`, and costs `networks` + 1 passes of each model.

    Chance is the range of the scores between the two baselines' own untrained copies, each of which
    is left out of its own confounder. Those pairs share networks, so it gives no p-value.

    Args:
        a, b: timm or transformers models, by their name on the Hugging Face Hub or their folder.
        data: A folder of images at any depth, or a UTF-8 file with one example a line.
        measures: By default CKA and dCKA. A mapping's keys name the results.
        directions: As for `Deconfounded`, in the default dCKA: 5 for pooled images, or else 0.
        rows: Use at most this many examples, evenly spaced over the data.
        layers, layers_y: Names or patterns for each model. By default its repeated blocks.
        pool, axes, standardize: As for `capture`. Padding is left out, and text is standardised.
        networks: The untrained copies in each baseline, at least 2.
        null: Also run this many further untrained pairs, at least 19, for p-values.
        seed: Draws the untrained copies.
        batch_size: How many examples are in memory at a time.
        device: Where torch runs the models. By default on an accelerator, if there is one.
        memory, precision, progress: As for `sweep`.
        store: A folder that keeps every capture and score, so that a stopped run resumes.

    Returns:
        Over `x` and `y`, for each measure such as `DCKA`: itself, `DCKA_chance_low`,
        `DCKA_chance_high` and `DCKA_above_chance`, and with `null` also `DCKA_pvalue` and
        `DCKA_adjusted_pvalue`. `x_top_share` and `y_top_share` are as in `diagnose`. Its `attrs`
        record every choice and version. `jdsim.plot.comparison` draws it.
    """
    _check(rows, pool, networks, null)
    check_precision(precision)
    examples = read_examples(Path(data), rows)
    if len(examples.items) < _MIN_ROWS:
        raise ValueError(f"{data} gives {len(examples.items)} examples. Use {_MIN_ROWS} or more.")
    titled = _titled(measures, directions, examples.kind == "images" and pool != "none")
    shared: dict[str, Any] = {"pool": pool, "axes": axes, "standardize": standardize}
    shared |= {"batch_size": batch_size, "device": device}
    subjects = [
        Subject(m, examples, layers=own, **shared) for m, own in ((a, layers), (b, layers_y))
    ]
    keys, checksum = jax.random.split(jax.random.key(seed)), examples.checksum()

    with tempfile.TemporaryDirectory(prefix="jdsim-", ignore_cleanup_errors=True) as scratch:
        captures = [
            Captures(s, Path(store or scratch, "captures"), checksum, progress) for s in subjects
        ]
        passes = 2 * (1 + networks + (null or 0))
        quiet = None if progress else True
        with tqdm(desc="networks", total=passes, unit="pass", disable=quiet, leave=False) as bar:

            def run(side: int, key: Any = None) -> Layers:
                found = captures[side].of(key)
                bar.update()
                return found

            # The trained models go first, so that a wrong name or a broken image shows at once.
            trained = [run(0), run(1)]
            copies = [[run(s, copy_key(keys[s], i)) for i in range(networks)] for s in (0, 1)]
            pairs = [
                [run(s, jax.random.fold_in(keys[s], i)) for s in (0, 1)] for i in range(null or 0)
            ]

        result = xarray.Dataset()
        for side, found in zip("xy", trained, strict=True):
            shares = [top_share(layer, name) for name, layer in found.items()]
            result[f"{side}_top_share"] = xarray.DataArray(shares, {side: list(found)})
        for title, measure in titled.items():
            score = partial(
                sweep, measure=measure, memory=memory, precision=precision, progress=progress
            )
            result.update(_judge(title, score, trained, copies, pairs, store))

    attrs: dict[str, Any] = {"data": str(data), "data_sha256": checksum, "n": len(examples.items)}
    attrs |= {"available": examples.available, "pool": pool, "confounder": "baseline"}
    attrs["precision"] = precision
    attrs |= {"standardize": int(subjects[0].options["standardize"]), "axes": json.dumps(axes)}
    attrs |= {"networks": networks, "null": null or 0, "seed": seed, "batch_size": batch_size}
    attrs |= {"measures": json.dumps({title: repr(measure) for title, measure in titled.items()})}
    for side, subject, kept in zip("xy", subjects, captures, strict=True):
        attrs[f"{side}_model"] = subject.published.name
        attrs[f"{side}_weights_sha256"] = kept.weights_checksum
        attrs[f"{side}_preprocessing"] = subject.published.preprocessing
    own_version = {"jdsim_version": result[next(iter(titled))].attrs["jdsim_version"]}
    return result.assign_attrs(attrs | {"device": subjects[0].device} | own_version | versions())


def _check(rows: int, pool: str, networks: int, null: int | None) -> None:
    check_count("networks", networks)
    # Two tokenizers cut a sentence differently, so the rows of "tokens" would not match.
    check_choice("pool", pool, POOLS)
    if networks < 2:
        raise ValueError("networks is 1, but chance leaves each copy out in turn. Use at least 2.")
    if null is not None:
        check_count("null", null)
        if null < draws_needed(0.95):
            raise ValueError(
                f"null is {null}, but a p-value of 0.05 takes {draws_needed(0.95)} pairs."
            )


def _titled(measures: Any, directions: int | None, is_pooled_images: bool) -> dict[str, Measure]:
    if measures is None:
        default = _IMAGE_DIRECTIONS if is_pooled_images else 0
        count = default if directions is None else directions
        return {"CKA": CKA(), "DCKA": Deconfounded(CKA(), directions=count)}
    if directions is not None:
        raise ValueError("directions is for the default measures. Give it to Deconfounded.")
    for measure in measures.values() if isinstance(measures, Mapping) else measures:
        check_measure(measure)
    titled = dict(measures) if isinstance(measures, Mapping) else {name_of(m): m for m in measures}
    if not titled or len(titled) < len(measures):
        raise ValueError("measures is empty, or has two of one name. Pass a mapping from titles.")
    return titled


def _judge(
    title: str,
    score: Callable[..., xarray.DataArray],
    trained: list[Layers],
    copies: list[list[Layers]],
    pairs: list[list[Layers]],
    store: str | os.PathLike | None,
) -> dict[str, xarray.DataArray]:
    """One measure's scores, and what untrained networks reach."""
    own, theirs = map(_baseline, copies)
    scores = score(*trained, inputs=own, inputs_y=theirs, store=store)
    # A store of their own keeps these out of what `load_store` joins.
    aside = store and Path(store, "chance")
    others, others_y = (
        [_baseline(side[:i] + side[i + 1 :]) for i in range(len(side))] for side in copies
    )
    xs, ys = (dict(enumerate(side)) for side in copies)
    chance = score(xs, ys, inputs=others, inputs_y=others_y, store=aside)
    chance = chance.rename(x_layer="x", y_layer="y").drop_attrs()
    low, high = (chance.reduce(end.reduce, ["x_model", "y_model"]) for end in (np.fmin, np.fmax))
    found = {"": scores, "_chance_low": low, "_chance_high": high}
    found["_above_chance"] = (scores > high).drop_attrs()
    if pairs:
        own_score = partial(score, inputs=own, inputs_y=theirs, store=aside)
        null = xarray.concat([own_score(*pair) for pair in pairs], "pair")
        test = null_test(scores, null).drop_attrs()
        found |= {f"_{name}": test[name] for name in ("pvalue", "adjusted_pvalue")}
    return {title + suffix: values for suffix, values in found.items()}


def _baseline(copies: list[Layers]) -> Archive:
    """Each layer's baseline is made when a sweep reads it, so that only one is in memory."""

    def source(name: str) -> Source:
        layers = [copy[name] for copy in copies]
        n, columns = len(layers[0]), len(layers) * layers[0][0].size
        like = stand_in((n, min(n, columns)), np.float32)
        return Source(f"the baseline of {name}", partial(mean_gram_factor, layers, name), like)

    return Archive({name: source(name) for name in copies[0]})
