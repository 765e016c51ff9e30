"""How nearly each example points the same way in two layers of one width."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core.embeddings import Embedded, Judged, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.normalize import Mask, count_rows, rescale, spread
from jdsim.linalg.products import dot


class _Directions(Judged):
    def reordering(self, value: Float[Array, "n p"], n: int) -> Reorder:
        return lambda order: value[order]


@dataclass(frozen=True, kw_only=True, repr=False)
class Cosine(Measure):
    """The mean over the examples of xᵢ·yᵢ / (‖xᵢ‖‖yᵢ‖). It lies in [-1, 1], and costs O(np).

    It matches feature with feature and centres nothing. So it suits layers in one basis, such as
    the blocks of a residual stream or a model and its fine-tune, and the widths must be equal. It
    is NaN for a constant layer, or one with a row of zeros. It has gradients, and takes a mask.

    >>> print(f"{Cosine()([[1, 0], [0, 2], [0, 1]], [[3, 0], [1, 0], [0, 5]]):.2f}")
    0.67
    """

    symmetric = True
    score_range = -1.0, 1.0

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> Embedded:
        rows = rescale(x, axis=1)
        squares, n = jnp.sum(rows**2, axis=1, keepdims=True), count_rows(x, mask)
        defined = (jnp.count_nonzero(squares) == n) & (spread(x, mask) > 0)
        return Embedded(divide_or_zero(rows, sqrt_or_zero(n * squares)), defined)

    def score(self, a: Float[Array, "n p"], b: Float[Array, "n p"]) -> Float[Array, ""]:
        if a.shape != b.shape:
            raise ValueError(
                f"Cosine matches feature with feature, but one layer has {a.shape[1]} and the "
                f"other {b.shape[1]}. Choose layers of one width, as with match='layer', or use "
                "CKA()."
            )
        return jnp.clip(dot(a, b), -1, 1)

    def own_traits(self) -> Traits:
        return Traits(makes=_Directions(), takes_mask=True, scores_in_batches=True)
