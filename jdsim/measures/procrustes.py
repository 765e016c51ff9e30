"""How well a rotation takes one representation onto another."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core.data_kinds import CenteredFeatures
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.normalize import Flag, Mask, unit_centered
from jdsim.linalg.products import matmul
from jdsim.linalg.subspaces import no_wider_than_tall, singular_values


class _Points(FiniteEmbeddings):
    """Centred rows with a norm of 1 in all, or zeros for a constant layer."""

    def is_defined(self, value: Float[Array, "n k"]) -> Flag:
        return value.any()

    def reordering(self, value: Float[Array, "n k"], n: int) -> Reorder:
        return lambda order: value[order]


@dataclass(frozen=True, kw_only=True, repr=False)
class Procrustes(Measure):
    """The nuclear norm of XᵀY over ‖X‖‖Y‖, for centred columns. It lies in [0, 1].

    This is the Bures similarity of the two Grams, and its arccosine is the angular shape distance
    (Williams et al. 2021). It is NaN for a constant layer. A pair costs O(nk² + k³), where k is the
    width, or n if that is less. It has first-order gradients, and takes a mask.

    >>> print(f"{Procrustes()([1, 2, 3, 4], [1, 3, 2, 4]):.2f}")
    0.80
    """

    symmetric = True
    score_range = 0.0, 1.0

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> Float[Array, "n k"]:
        return no_wider_than_tall(unit_centered(x, mask)[0])

    def score(self, a: Float[Array, "n k"], b: Float[Array, "n l"]) -> Float[Array, ""]:
        return jnp.minimum(singular_values(matmul(a.T, b)).sum(), 1)

    def own_traits(self) -> Traits:
        return Traits(
            reads=CenteredFeatures(),
            makes=_Points(),
            takes_mask=True,
            scores_in_batches=True,
            weighs_rows_by_scale=True,
        )
