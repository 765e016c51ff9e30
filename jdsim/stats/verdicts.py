"""The variables of a result with several measures: write them, read them, and sum them up."""

import json
from collections.abc import Mapping

import numpy as np
import pandas
import xarray

from jdsim.core.arguments import check_choice
from jdsim.core.measure import Measure
from jdsim.core.options import title
from jdsim.stats.intervals import sweep_intervals
from jdsim.stats.judging import calibrated_score, dims_of

_PARTS = "chance", "chance_low", "chance_best", "above_chance", "calibrated", "low", "high"


def _variable(measure: str, part: str) -> str:
    suffix = {"score": "", "chance": "_chance_high"}.get(part, f"_{part}")
    return measure + suffix


def assembled(
    measures: Mapping[str, Measure],
    found: Mapping[str, Mapping[str, xarray.DataArray]],
    removed: str,
    level: float,
) -> xarray.Dataset:
    """Each measure's `score` and what `judge` gave, as variables such as `DCKA_calibrated`.

    A `score` with resamples gives intervals too. `removed` words the confounder, for the titles.
    """
    variables: dict[str, xarray.DataArray] = {}
    for name, measure in measures.items():
        parts = dict(found[name])
        if "resample" in (score := parts["score"]).dims:
            ends = sweep_intervals(score, level=level).clip(*measure.score_range)
            parts |= {end: ends[end].astype(score.dtype) for end in ("low", "high")}
            score = score.isel(resample=0, drop=True)
        parts["score"] = score.assign_attrs(title=title(measure, removed))
        variables |= {_variable(name, part): values for part, values in parts.items()}
    described = json.dumps({name: repr(measure) for name, measure in measures.items()})
    result = xarray.Dataset(variables, attrs={"level": level, "measures": described})
    return result.drop_vars("effective_groups", errors="ignore")


def summary(result: xarray.Dataset, measure: str | None = None) -> pandas.DataFrame:
    """For each layer of `x`, its best match in `y`, with that cell's score and chance.

    Args:
        result: What `jdsim.compare` or `calibrate` returns, or any selection of it.
        measure: A name such as `"CKA"`. By default the result's first measure.

    Returns:
        One row for each layer of `x`, in order. `match` is the layer with the highest `score`, and
        of many models one in another model. `chance` is what that score had to beat as the best in
        its whole row, and `calibrated` is 0 unless it did. Both are left out if the result has no
        chance. `attrs["title"]` names the measure's exact variant.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 40, 100))
    >>> ys = {"unrelated": noise, "related": x + noise / 2}
    >>> result = calibrate({"x": x}, ys, measure=CKA(), key=jax.random.key(0))
    >>> print(summary(result).round(1))  # doctest: +NORMALIZE_WHITESPACE
         match  score  chance  calibrated
    x
    x  related    0.9     0.7         0.8
    """
    found = verdict(result, measure)
    if "chance_best" in found:
        chance, highest = (
            np.maximum(found["chance"], found["chance_best"]),
            found.chance_best.highest,
        )
        calibrated = xarray.apply_ufunc(calibrated_score, found["score"], chance, highest)
        found = found.assign(chance=chance, calibrated=calibrated)
    for dim in ("x", "x_layer", "layer"):
        if dim in found.coords and dim not in found.dims and found[dim].ndim == 0:
            found = found.expand_dims(dim)
    across = dims_of(found, "y")
    down = [dim for dim in found["score"].dims if dim not in across]
    # An indexed coordinate would get no column.
    found = found.drop_indexes(["model_of_x", "model_of_y"], errors="ignore")
    cells = found.to_dataframe(dim_order=down + across).reset_index()
    for own, other in (("x_model", "y_model"), ("model_of_x", "model_of_y")):
        if {own, other} <= set(cells) and (is_other := cells[own] != cells[other]).any():
            cells = cells[is_other]

    named = across if "layer" not in down else [*across, "y" if "y" in cells else "layer"]
    names = cells[named or ["y" if "y" in cells else "y_layer"]].astype(str)
    is_one = len(names.columns) == 1
    match = cells[names.columns[0]] if is_one else names.agg(": ".join, axis=1)
    cells = cells.assign(match=match.where(cells["score"].notna()))
    best = (
        cells["score"].fillna(-float("inf")).groupby([cells[d] for d in down], sort=False).idxmax()
    )
    table = cells.loc[best].set_index(down).filter(["match", "score", "chance", "calibrated"])
    table.attrs["title"] = found.attrs["title"]
    return table


def measures_of(result: xarray.Dataset) -> list[str]:
    """The names of the measures whose scores are in a result of `compare`, the main one first."""
    if not isinstance(result, xarray.Dataset):
        raise TypeError(f"result is a {type(result).__name__}, but must be an xarray.Dataset.")
    if "calibrated" in result:
        return [result.attrs["measure"]]
    listed = json.loads(result.attrs.get("measures", "{}"))
    if not (names := [name for name in listed if name in result]):
        raise TypeError(
            f"result holds {list(result)}, and not the scores that compare or calibrate returns. "
            "Pick one variable to draw it alone."
        )
    return names


def verdict(result: xarray.Dataset, measure: str | None = None) -> xarray.Dataset:
    """One measure's variables under the names that `judge` gives them, beside its `score`."""
    names = measures_of(result)
    check_choice("measure", name := measure or names[0], names)
    if "calibrated" in result:
        names_of = {"threshold": "chance"} | {part: part for part in ("score", *_PARTS)}
        words = result.attrs.get("title", name)
    else:
        names_of = {_variable(name, part): part for part in ("score", *_PARTS)}
        words = result[name].attrs.get("title", name)
    found = xarray.Dataset({new: result[old] for old, new in names_of.items() if old in result})
    for side in "xy":
        # Without `match`, the layers of many models lie along one dim, which `x_model` is not.
        if (
            f"model_of_{side}" in found.coords
            and side in found.dims
            and f"{side}_model" in result.coords
        ):
            chosen = found[f"model_of_{side}"].isin(result[f"{side}_model"].values)
            found = found.isel({side: chosen.values})
    return found.assign_attrs(result.attrs, title=words)
