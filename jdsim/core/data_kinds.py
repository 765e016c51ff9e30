"""What a measure reads: features, Grams or distances. The kind says how to clean and take rows."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jdsim.core.arguments import Checked, CheckedMask, Data, as_rows
from jdsim.core.conversion import for_device
from jdsim.core.matrices import check_matrix
from jdsim.linalg.centering import double_center
from jdsim.linalg.column_sums import ColumnSum, sum_anchored_gram, sum_gram, sum_squared_distances
from jdsim.linalg.guards import above_noise
from jdsim.linalg.normalize import Flag, Mask, keep_pairs, keep_rows, zero_unless_finite
from jdsim.linalg.products import dot

Indices = Int[Array | np.ndarray, " rows"]


@dataclass(frozen=True)
class Features:
    """One row per example, and a measure that needs all the columns at once."""

    # Whether the columns are the examples too.
    is_square: ClassVar[bool] = False
    # Whether an n×n `ColumnSum`, added up a block of columns at a time, can stand in for the data.
    is_summable: ClassVar[bool] = False
    # Whether adding a constant to a column changes no score.
    ignores_offsets: ClassVar[bool] = False

    def accept(self, value: Data, name: str) -> Checked:
        """What the user passed as an array of this kind, or an error."""
        return as_rows(value, name, square=self.is_square)

    def check_values(self, array: Checked, name: str, mask: CheckedMask) -> Checked:
        """Refuse a square matrix whose values are those of another kind, as `refuse_if` does."""
        return array

    def for_device(self, array: Checked, name: str, mask: CheckedMask = None) -> Checked:
        return for_device(array, name, mask, ignores_offsets=self.ignores_offsets)

    def clean(self, x: Float[Array, "n p"], mask: Mask) -> tuple[Float[Array, "n p"], Flag]:
        """`x` with zeros for its masked rows, or for all if one is not finite, and that flag."""
        return zero_unless_finite((keep_pairs if self.is_square else keep_rows)(x, mask))

    def take_rows(self, x: Any, rows: Indices) -> Any:
        """The data of those examples alone, from an array or a `ColumnSum`."""
        if isinstance(x, ColumnSum):
            return replace(x, matrix=x.matrix[rows][:, rows])
        return x[rows[:, None], rows] if self.is_square else x[rows]

    def sum_columns(self, block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
        raise TypeError("this measure needs all columns at once.")

    def becomes_square(self, n: int, p: int) -> bool:
        """Whether the measure would turn data of this shape into its n×n sum in any case."""
        return False


@dataclass(frozen=True)
class CenteredFeatures(Features):
    """Features that the measure centres."""

    ignores_offsets = True


@dataclass(frozen=True)
class LinearFeatures(CenteredFeatures):
    """Features of which only the centred linear Gram matters."""

    is_summable = True

    def clean(self, x: Float[Array, "n p"], mask: Mask) -> tuple[Float[Array, "n p"], Flag]:
        # Centring will handle the mask and NaN, which saves a copy of the data.
        return x, True

    def take_rows(self, x: Any, rows: Indices) -> Any:
        taken = super().take_rows(x, rows)
        if not isinstance(taken, ColumnSum):
            return taken
        # Fewer rows have another mean. If they are all equal, centring leaves only rounding.
        centered = double_center(taken.matrix)
        usable = above_noise(dot(centered, centered), dot(taken.matrix, taken.matrix))
        return replace(taken, matrix=jnp.where(usable, centered, 0))

    def sum_columns(self, block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
        return sum_gram(block, mask)

    def becomes_square(self, n: int, p: int) -> bool:
        return p >= n


@dataclass(frozen=True)
class UCenteredFeatures(LinearFeatures):
    """Features of which only the U-centred linear Gram matters. Its sum need not be centred."""

    def take_rows(self, x: Any, rows: Indices) -> Any:
        return Features.take_rows(self, x, rows)

    def sum_columns(self, block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
        return sum_anchored_gram(block, mask)


@dataclass(frozen=True)
class EuclideanFeatures(CenteredFeatures):
    """Features of which only the Euclidean distances between rows matter."""

    is_summable = True

    def sum_columns(self, block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
        return sum_squared_distances(block, mask)

    def becomes_square(self, n: int, p: int) -> bool:
        return True


@dataclass(frozen=True)
class Grams(Features):
    """Precomputed n×n Gram matrices."""

    is_square = True

    def check_values(self, array: Checked, name: str, mask: CheckedMask) -> Checked:
        return check_matrix(array, name, mask, holds_distances=False)
