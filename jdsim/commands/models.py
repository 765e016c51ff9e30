"""`jdsim compare` on models and examples."""

from pathlib import Path
from typing import Any

import xarray

import jdsim
from jdsim.commands import report
from jdsim.commands.files import FURTHER_INPUTS, takes_directions, warn_ruled
from jdsim.stats.diagnostics import LARGE_TOP_SHARE


def compare(
    names: list[str], data: Path, settings: dict[str, Any], out: Path | None, plot: Path | None
) -> None:
    if len(names) <= 2:
        settings["layers_y"] = settings["layers_y"] or settings["layers"]
        result = jdsim.compare(names[0], names[-1], data, **settings)
    elif given := [name for name in ("layers_y", "inputs_y") if settings[name] is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} is for the second of two models.")
    elif repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is named twice.")
    else:
        result = jdsim.compare({name: name for name in names}, data=data, **settings)
    report.comparison(result, out, plot)

    measures = settings.get("measures", {}).values()
    remedies = ["use --standardize"] * (not result.attrs["standardize"])
    if not measures or any(measure.deconfounded for measure in measures):
        remedies += [FURTHER_INPUTS] + ["raise --directions"] * all(map(takes_directions, measures))
    warn_ruled(_ruled(result), remedies or ["use a deconfounded --measure with --directions"])


def _ruled(result: xarray.Dataset) -> list[str]:
    """The layers that one direction rules, each with its model."""
    found = []
    for side in "xy":
        shares = result[f"{side}_top_share"]
        model = shares.coords.get(f"{side}_model", result.attrs.get(f"{side}_model", ""))
        labels = xarray.apply_ufunc("{} {}".format, model, shares[side], vectorize=True)
        found += labels.transpose(*shares.dims).values[shares > LARGE_TOP_SHARE].tolist()
    return [label.strip() for label in found]
