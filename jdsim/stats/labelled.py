"""Check and reshape labelled scores."""

from collections.abc import Hashable

import numpy as np
import xarray

_ADVICE: dict[Hashable, str] = {
    "layer": "Sweep with match='layer'.",
    "resample": "Sweep with resamples= and key=.",
}


def require_dims(values: xarray.DataArray, name: str, *dims: Hashable) -> xarray.DataArray:
    """`values` in float64, once it is known to have those dims, and no label twice on them."""
    if not isinstance(values, xarray.DataArray):
        raise TypeError(
            f"{name} is a {type(values).__name__}, but must be an xarray.DataArray "
            f"with the dims {dims}."
        )
    for dim in dims:
        if dim not in values.dims:
            advice = _ADVICE.get(dim, "Rename or concatenate.")
            raise ValueError(f"{name} needs the dim {dim!r}, but has {values.dims}. {advice}")
        if not values.get_index(dim).is_unique:
            raise ValueError(f"{name} repeats a label along {dim!r}: {labels(values, dim)}.")
    if "resample" in values.dims and "resample" not in dims:
        raise ValueError(
            f"{name} holds half-samples, which would count as cases of their own. "
            "Take the scores of all rows with .sel(resample=0)."
        )
    return values.astype(np.float64)


def labels(values: xarray.DataArray, dim: Hashable) -> list[Hashable]:
    return values.get_index(dim).tolist()


def select(
    values: xarray.DataArray, name: str, dim: Hashable, wanted: list[Hashable]
) -> xarray.DataArray:
    """The `wanted` labels in that order. Aligning would drop a missing one without a word."""
    present = labels(values, dim)
    if missing := [label for label in wanted if label not in present]:
        raise ValueError(f"{name} has no {dim} {missing[0]!r}. It has {present}.")
    return values.isel({dim: [present.index(label) for label in wanted]})


def pairs_by(scores: xarray.DataArray, name: str, *dims: str) -> xarray.DataArray:
    """The scores over `dims`, and a last dim `draw` that holds all the others."""
    scores = require_dims(scores, name, *dims).transpose(*dims, ...)
    table = scores.values.reshape(*scores.shape[: len(dims)], -1)
    return xarray.DataArray(table, {dim: scores[dim].values for dim in dims}, (*dims, "draw"))


def mean_and_error(
    values: xarray.DataArray, dims: list[Hashable]
) -> tuple[xarray.DataArray, xarray.DataArray]:
    """The mean of what is not NaN, and its standard error, which is NaN for a single value."""
    count = values.count(dims)
    mean = values.sum(dims) / count.where(count > 0)
    variance = ((values - mean) ** 2).sum(dims) / (count - 1).where(count > 1)
    return mean, (variance / count) ** 0.5
