"""Whatever the figures take, as one kind of Dataset: a `score`, and what is known of its chance."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray

from jdsim.core.draws import draws_needed
from jdsim.stats.intervals import sweep_intervals
from jdsim.stats.judging import judge
from jdsim.stats.null import null_for
from jdsim.stats.verdicts import verdict

Several = Mapping[Any, Any] | Sequence[Any]
Nulls = xarray.DataArray | Sequence[xarray.DataArray] | None

# For scores that have lost their `title`, as arithmetic may drop attrs.
_SPELT = {"DCKA": "dCKA", "DRSA": "dRSA", "DCKNNA": "dCKNNA"}


def cells_of(scores: Any, null: xarray.DataArray | None, level: float) -> xarray.Dataset:
    """With the variables of `verdict` that apply, and the attrs `title` and perhaps `null`."""
    if isinstance(scores, xarray.Dataset):
        cells = verdict(scores)
        return as_calibrated(cells) if "calibrated" in scores else cells
    if not isinstance(scores, xarray.DataArray):
        if np.ndim(scores) != 2:
            raise ValueError(
                f"scores has shape {np.shape(scores)}, but must be a table, as from pairwise."
            )
        scores = xarray.DataArray(np.asarray(scores), dims=("x", "y"))
    name = str(scores.name or "")
    title = scores.attrs.get("title") or _SPELT.get(name, name)
    title += ", calibrated" * (name.endswith("_calibrated") and "calibrated" not in title)
    if "resample" in scores.dims:
        cells = sweep_intervals(scores, level=level).rename(value="score")
    else:
        cells = scores.to_dataset(name="score")
    if null is not None:
        draws = null_for(cells["score"], null)
        judged = judge(cells["score"], draws, level=level)
        cells = cells.assign(
            # Too few pairs let no score pass. A band can still show their range.
            chance=judged["chance"].fillna(draws.reduce(np.fmax.reduce, "draw")),
            chance_low=draws.reduce(np.fmin.reduce, "draw"),
        )
        if (count := draws.sizes["draw"]) >= draws_needed(level):
            cells["above_chance"] = judged["above_chance"]
        name = "random networks" if "above_chance" in cells else f"range of {count} random pairs"
        cells = cells.assign_attrs(band=name)
    return cells.assign_attrs(title=title)


def as_calibrated(cells: xarray.Dataset) -> xarray.Dataset:
    """On the scale where chance is 0."""
    if "calibrated" not in cells:
        raise ValueError(f"result has no calibrated scores for {cells.title}.")
    kept = cells[[name for name in ("calibrated", "above_chance") if name in cells]]
    return kept.rename(calibrated="score").assign_attrs(title=f"{cells.title}, calibrated")


def each_of(scores: Any, null: Nulls, level: float, *, share: bool) -> list[xarray.Dataset]:
    """One result or several, where a mapping's keys are the titles. They may `share` one null."""
    is_one = not isinstance(scores, Mapping | Sequence) or isinstance(scores, xarray.Dataset)
    named = scores if isinstance(scores, Mapping) and not is_one else {}
    results = [scores] if is_one else list(named.values() or scores)
    nulls: list = [null] if isinstance(null, xarray.DataArray) else list(null or [])
    if len(nulls) not in (0, int(share), len(results)):
        raise ValueError(f"there are {len(results)} results, but {len(nulls)} nulls.")
    nulls += [None] * (len(results) - len(nulls))
    found = [cells_of(one, own, level) for one, own in zip(results, nulls, strict=True)]
    return [
        one.assign_attrs(title=str(key)) for one, key in zip(found, named, strict=False)
    ] or found


def limits_of(arrays: Sequence[Any]) -> tuple[float, float]:
    """0 and 1, or further where the values go further."""
    values = np.concatenate([np.ravel(array) for array in arrays])
    return float(np.nanmin(values, initial=0)), float(np.nanmax(values, initial=1))
