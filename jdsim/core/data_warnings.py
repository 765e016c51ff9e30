"""Warnings about features that any measure would score, though not as the user means."""

import warnings
from typing import Any

import jax
import numpy as np

from jdsim.core.matrices import holds_pairs
from jdsim.core.row_labels import indexes, some


def warn_of_nan_columns(array: Any, given: Any, name: str) -> None:
    """Name the columns that are NaN in every row. `given` may have labels for them."""
    if array.ndim < 2 or len(array) < 2 or array.dtype.kind in "biu":
        return
    # Nearly always one row settles it, and an accelerator then sends no more.
    part = array.addressable_data(0) if isinstance(array, jax.Array) else array
    if isinstance(part, jax.Array) and next(iter(part.devices())).platform != "cpu":
        with jax.ensure_compile_time_eval():
            part = part[:1]
    if not np.isnan(np.asarray(part)[:1]).any():
        return
    is_missing = np.isnan(np.asarray(array)).all(0)
    if 0 < len(missing := np.flatnonzero(is_missing)) < is_missing.size:
        labels = indexes(given)[1:]
        columns: Any = labels[0][missing] if len(labels) == 1 and labels[0] is not None else missing
        warnings.warn(
            f"{name} is NaN in every row of column{'s' * (len(missing) > 1)} "
            f"{some(columns.tolist())}, so its scores are NaN. Drop such columns, as with "
            "x[:, ~np.isnan(x).all(0)].",
            RuntimeWarning,
            stacklevel=2,
        )


def warn_if_pairs(array: Any, name: str) -> None:
    if holds_pairs(array):
        warnings.warn(
            f"{name} is read as features, but is square and symmetric, as RDMs and Grams are. For "
            "those, use RSA with distance='precomputed', or CKA with kernel='precomputed'.",
            stacklevel=2,
        )
