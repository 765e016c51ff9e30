"""An SVD that keeps the weak directions beside a few massive rows or columns."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.guards import NOISE_ROUNDINGS, eps, redo_if
from jdsim.linalg.normalize import Mask, count_rows, keep_rows
from jdsim.linalg.products import matmul
from jdsim.linalg.subspaces import Svd, svd

# A second pass is taken if this share of the directions is this much weaker than the strongest.
_MANY, _WEAK = 0.1, 1e-3
# It then leaves out the directions that are at least this strong.
_STRONG = 1e-2


def graded_svd(x: Float[Array, "n p"], mask: Mask) -> Svd:
    """That of centred `x`, with zeros for the directions that rounding alone would give.

    One pass errs by eps times the strongest direction. But a massive row or column rounds only
    itself, so projecting the strong directions out of both sides takes their rounding along. A
    second pass on the rest then errs by eps times that.
    """
    x = jax.lax.stop_gradient(x)

    def is_real(found: Svd) -> Bool[Array, " k"]:
        """Whether a direction stands above the rounding of the entries that it is made of."""
        size = jnp.sum(found.left**2 * matmul(x**2, found.right**2), axis=0) * max(x.shape)
        return found.values > NOISE_ROUNDINGS * eps(x) * jnp.sqrt(size)

    def again(_: Svd) -> Svd:
        is_strong = first.values > _STRONG * first.values[0]
        strong = _only(first, is_strong)
        left, right = strong.left, strong.right

        def without_strong(columns: Float[Array, "n l"]) -> Float[Array, "n l"]:
            columns = keep_rows(columns - columns.sum(0) / count_rows(x, mask), mask)
            return columns - matmul(left, matmul(left.T, columns))

        others = without_strong(x)
        rest = svd(without_strong(others - matmul(matmul(others, right), right.T)))
        rest = _only(rest._replace(left=without_strong(rest.left)), rest.resolved & is_real(rest))
        # The weak directions follow the strong ones.
        weak = (jnp.roll(part, is_strong.sum(), axis=-1) for part in rest)
        return Svd(*(jnp.where(is_strong, a, b) for a, b in zip(first, weak, strict=True)))

    first = svd(x)
    is_weak = is_real(first) & (first.values < _WEAK * first.values[0])
    return redo_if(is_weak.mean() > _MANY, again, _only(first, first.resolved))


def _only(found: Svd, kept: Bool[Array, " k"]) -> Svd:
    return Svd(*(jnp.where(kept, part, 0) for part in found))
