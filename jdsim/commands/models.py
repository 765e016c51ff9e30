"""`jdsim compare` on models and examples."""

from pathlib import Path
from typing import Any

import xarray

import jdsim
from jdsim.commands import report
from jdsim.commands.files import FURTHER_INPUTS, takes_directions, warn_ruled
from jdsim.hub.compare import IMAGE_DIRECTIONS, default_measures
from jdsim.hub.examples import read_examples
from jdsim.hub.subject import ONE_ROW_POOLS, ROWS
from jdsim.stats.diagnostics import LARGE_TOP_SHARE

# On pooled images this led dCKA in the benchmark of `docs/choosing.md`. `jdsim.compare` leaves it
# out, since programs count on its two measures, as in the two axes of `plot.comparison`.
_IMAGE_TITLE, _IMAGE_MEASURE = "DCKNNA", jdsim.Deconfounded(jdsim.CKNNA())


def compare(
    names: list[str], data: Path, settings: dict[str, Any], out: Path | None, plot: Path | None
) -> None:
    measures, first = settings.get("measures", {}).values(), None
    if not measures and settings["directions"] is None and _is_pooled_images(data, settings):
        first = _IMAGE_TITLE
        settings["measures"] = {first: _IMAGE_MEASURE} | default_measures(IMAGE_DIRECTIONS)
    if len(names) <= 2:
        settings["layers_y"] = settings["layers_y"] or settings["layers"]
        result = jdsim.compare(names[0], names[-1], data, **settings)
    elif given := [name for name in ("layers_y", "inputs_y") if settings[name] is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} is for the second of two models.")
    elif repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is named twice.")
    else:
        result = jdsim.compare({name: name for name in names}, data=data, **settings)
    report.comparison(result, out, plot, tree_of=first)

    remedies = ["use --standardize"] * (not result.attrs["standardize"])
    if not measures or any(measure.deconfounded for measure in measures):
        remedies += [FURTHER_INPUTS] + ["raise --directions"] * all(map(takes_directions, measures))
    warn_ruled(_ruled(result), remedies or ["use a deconfounded --measure with --directions"])


def _is_pooled_images(data: Path, settings: dict[str, Any]) -> bool:
    """And enough of them for each half of `--resamples` to have nearest neighbours."""
    # A file is text, and may be a pipe, which can be read only once.
    if not data.is_dir() or settings.get("pool", "mean") not in ONE_ROW_POOLS:
        return False
    examples = read_examples(data, settings.get("rows", ROWS))
    return examples.kind == "images" and len(examples.items) >= 2 * _IMAGE_MEASURE.min_rows


def _ruled(result: xarray.Dataset) -> list[str]:
    """The layers that one direction rules, each with its model."""
    found = []
    for side in "xy":
        shares = result[f"{side}_top_share"]
        model = shares.coords.get(f"{side}_model", result.attrs.get(f"{side}_model", ""))
        labels = xarray.apply_ufunc("{} {}".format, model, shares[side], vectorize=True)
        found += labels.transpose(*shares.dims).values[shares > LARGE_TOP_SHARE].tolist()
    return [label.strip() for label in found]
