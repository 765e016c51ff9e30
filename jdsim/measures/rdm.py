"""Precomputed distances as brain researchers hold them: square or condensed, or beside features."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim.core.arguments import (
    Checked,
    CheckedMask,
    Data,
    as_filled,
    as_matrix,
    as_rows,
    check_fits,
)
from jdsim.core.conversion import for_device
from jdsim.core.data_checks import is_concrete
from jdsim.core.data_kinds import Features, Indices
from jdsim.core.matrices import check_matrix, condensed_rows, could_be_stack, is_stack
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.distances import angular_distances, squared_distances
from jdsim.linalg.guards import sqrt_or_zero
from jdsim.linalg.normalize import Flag, Mask, zero_unless_finite
from jdsim.linalg.sharding import compiled

Distance = Literal["sqeuclidean", "euclidean", "cosine", "correlation", "precomputed"]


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

    def check_values(self, array: Checked, name: str, mask: CheckedMask) -> Checked:
        return check_matrix(array, name, None, holds_distances=True)


def _square(condensed: Checked, n: int) -> Checked:
    places = np.zeros((n, n), np.int64 if n > 2**15 else np.int32)
    places[np.triu_indices(n, 1)] = np.arange(len(condensed))
    xp = jnp if isinstance(condensed, jax.Array) else np
    return xp.where(np.eye(n, dtype=bool), condensed.dtype.type(0), condensed[places + places.T])


@compiled(1)
def _of_features(x: Checked, distance: Distance) -> Float[Array, "n n"]:
    rows, finite = zero_unless_finite(as_matrix(x))
    matrix, _, usable = scaled_distances(rows, distance)
    # NaN would only mark these pairs as missing.
    return jnp.where(finite & usable.all(), matrix, jnp.inf)
