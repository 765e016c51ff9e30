"""Precomputed distances as brain researchers hold them: square or condensed, or beside features."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim.core.arguments import (
    Checked,
    Data,
    as_filled,
    as_matrix,
    as_rows,
    check_fits,
    is_concrete,
)
from jdsim.core.conversion import for_device
from jdsim.core.data_kinds import Features, Indices, leading_block
from jdsim.core.matrices import condensed_rows, could_be_stack, is_stack
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.distances import angular_distances, squared_distances
from jdsim.linalg.guards import sqrt_or_zero
from jdsim.linalg.normalize import Flag, Mask, zero_unless_finite

Distance = Literal["sqeuclidean", "euclidean", "cosine", "correlation", "precomputed"]

# Shorter vectors are too often features.
_MIN_CONDENSED_ROWS = 8
_TIE_SAMPLE_ROWS = 48
# The chance that two distances are equal, above which ties bias Spearman after a regression.
_MANY_TIES = 0.05


def scaled_distances(
    x: Rows, distance: Distance
) -> tuple[Float[Array, "n n"], Float[Array, "1 1"] | float, Bool[Array, " n"]]:
    """The distances between the rows of `x * scale`, that scale, and which rows have any."""
    if distance in ("cosine", "correlation") and not isinstance(x, ColumnSum):
        matrix, has_direction = angular_distances(x, center_rows=distance == "correlation")
        return matrix, 1.0, has_direction
    squared, scale = (x.matrix, x.scale) if isinstance(x, ColumnSum) else squared_distances(x)
    matrix = sqrt_or_zero(squared) if distance == "euclidean" else squared
    return matrix, scale, jnp.ones(len(matrix), bool)


@dataclass(frozen=True)
class Distances(Features):
    """n×n distances, of which only the strict upper triangle is read. NaN marks a missing pair."""

    # The distance between the rows of an array that is neither square nor condensed.
    features: Distance | None
    max_bytes: float

    is_square = True

    def accept(self, value: Data, name: str) -> Checked:
        array = as_filled(value, name)
        if array.shape == (len(array), len(array)):
            return array
        # MATLAB has no vectors, only matrices of one row.
        is_vector = array.ndim == 1 or array.shape == (1, array.size)
        n = condensed_rows(array.size) if is_vector else self.features and len(array)
        if not is_vector and is_stack(self, value):
            raise ValueError(
                f"{name} has shape {array.shape}, a stack of {len(array)} RDMs, but one is needed "
                f"here. Pass one, as {name}[0], or for a score each give the stack to pairwise."
            )
        if not n:
            stacked = " If each row is one subject's RDM, give pairwise a list of the rows."
            raise ValueError(
                f"{name} has shape {array.shape}, but must be a precomputed n×n matrix, or its "
                "n(n - 1) / 2 entries above the diagonal. If it holds features, name their "
                "distance, as in features='correlation'."
                + stacked
                * could_be_stack(self, array.shape)
            )
        check_fits(f"the distances of {name}", n, 12 * n * n, self.max_bytes, "fewer rows")
        if not isinstance(array, jax.Array) and not is_concrete(array):
            return np.broadcast_to(np.zeros((), array.dtype), (n, n))
        if is_vector:
            return _square(array.ravel(), n)
        array = as_rows(value, name)
        is_euclidean = self.features in ("sqeuclidean", "euclidean")
        return _of_features(for_device(array, name, ignores_offsets=is_euclidean), self.features)

    def clean(self, x: Float[Array, "n n"], mask: Mask) -> tuple[Float[Array, "n n"], Flag]:
        upper = jnp.triu(x, 1)
        finite = ~jnp.isinf(upper).any()
        return jnp.where(finite, upper, 0), finite

    def take_rows(self, x: Any, rows: Indices) -> Any:
        return x[rows[:, None].clip(max=rows), rows[:, None].clip(min=rows)]

    def warn_about(self, array: Checked, name: str) -> None:
        block = leading_block(array)
        above = np.triu_indices(len(block), 1)
        upper, lower = block[above], block.T[above]
        present = np.isfinite(upper) & np.isfinite(lower)
        size = np.abs(upper[present]).max(initial=0)
        if lower[present].any() and (abs(upper[present] - lower[present]) > 1e-3 * size).any():
            warnings.warn(
                f"{name} is not symmetric, and only its upper triangle is read. To use both "
                "halves, pass its mean with its transpose.",
                stacklevel=2,
            )
        elif np.mean(np.diagonal(block)[above[0]] > np.maximum(upper, 0)) > 0.9:
            warnings.warn(
                f"{name} is largest on its diagonal, so it looks like similarities, which score "
                "about -1 against the distances they stand for. Pass 1 minus it.",
                stacklevel=2,
            )


def _square(condensed: Checked, n: int) -> Checked:
    places = np.zeros((n, n), np.int64 if n > 2**15 else np.int32)
    places[np.triu_indices(n, 1)] = np.arange(len(condensed))
    xp = jnp if isinstance(condensed, jax.Array) else np
    return xp.where(np.eye(n, dtype=bool), condensed.dtype.type(0), condensed[places + places.T])


@partial(jax.jit, static_argnums=1)
def _of_features(x: Checked, distance: Distance) -> Float[Array, "n n"]:
    rows, finite = zero_unless_finite(as_matrix(x))
    matrix, _, usable = scaled_distances(rows, distance)
    # NaN would only mark these pairs as missing.
    return jnp.where(finite & usable.all(), matrix, jnp.inf)


def warn_if_condensed(array: Checked, name: str) -> None:
    is_long_vector = array.ndim == 1 and condensed_rows(len(array)) >= _MIN_CONDENSED_ROWS
    if is_long_vector and not (np.asarray(array) < 0).any():
        warnings.warn(
            f"{name} is read as {len(array)} examples of one feature, but could be the condensed "
            f"distances of {condensed_rows(len(array))}. If so pass distance='precomputed', and if "
            f"not {name}[:, None].",
            stacklevel=2,
        )


def warn_if_tied(array: Checked, name: str, *, is_square: bool) -> None:
    """Judged on a few rows."""
    rows = np.arange(0, len(array), -(-len(array) // _TIE_SAMPLE_ROWS))
    sample, above = np.asarray(array)[rows], np.triu_indices(len(rows), 1)
    if is_square:
        values = sample[:, rows][above]
    else:
        flat = sample.reshape(len(rows), -1).astype(np.float64)
        with np.errstate(all="ignore"):
            values = np.concatenate(
                [((flat[i + 1 :] - row) ** 2).sum(1) for i, row in enumerate(flat)]
            )
    counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
    if len(counts) > 1 and np.sum(counts * (counts - 1)) > _MANY_TIES * counts.sum() ** 2:
        warnings.warn(
            f"many distances of {name} are equal. The confounder breaks those ties alike on both "
            "sides, so Spearman after the regression invents correlation. Use "
            "correlation='partial_spearman'.",
            stacklevel=2,
        )
