"""Linear Grams and squared distances add up over blocks of columns."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.distances import squared_distances
from jdsim.linalg.guards import divide_or_zero
from jdsim.linalg.normalize import (
    Flag,
    Mask,
    center,
    from_anchor,
    keep_rows,
    scale_for,
    spread,
    zero_unless_finite,
)
from jdsim.linalg.products import outer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ColumnSum:
    """One of those matrices, for the data times `scale`. A measure takes it for the data."""

    matrix: Float[Array, "n n"]
    scale: Float[Array, ""]
    finite: Flag

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.matrix.dtype

    def __len__(self) -> int:
        return len(self.matrix)


Rows = Float[Array, "n p"] | ColumnSum


def sum_gram(block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
    scale = scale_for(spread(block, mask))
    centered, finite = center(block, scale, mask)
    return ColumnSum(outer(centered), scale, finite)


def sum_anchored_gram(block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
    """About a typical row. One outlier drags the mean away, and would round off the other rows."""
    scale = scale_for(spread(block, mask))
    shifted, finite = zero_unless_finite(from_anchor(block, mask) * scale)
    return ColumnSum(outer(shifted), scale, finite)


def sum_squared_distances(block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
    block, finite = zero_unless_finite(keep_rows(block, mask))
    squared, scale = squared_distances(block, mask)
    return ColumnSum(squared, scale[0, 0], finite)


def add(a: ColumnSum, b: ColumnSum) -> ColumnSum:
    # Constant columns have no scale, and must not impose one.
    scales = [jnp.where(s.matrix.max() > 0, s.scale, jnp.finfo(s.matrix.dtype).max) for s in (a, b)]
    scale = jnp.minimum(*scales)
    weight_a, weight_b = (divide_or_zero(scale, own) ** 2 for own in scales)
    return ColumnSum(weight_a * a.matrix + weight_b * b.matrix, scale, a.finite & b.finite)
