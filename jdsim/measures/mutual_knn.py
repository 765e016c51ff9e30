"""Whether two representations give each example the same nearest neighbours."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.core.arguments import Checked, check_count, check_positive
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits, cost_option
from jdsim.linalg.guards import NOISE_ROUNDINGS, divide_or_zero, eps, refuse_gradient, sqrt_or_zero
from jdsim.linalg.neighbours import Neighbours, nearest_neighbours, unit_rows
from jdsim.linalg.normalize import Flag, Mask

_NO_GRADIENT = "MutualKNN has no gradient, because neighbours are piecewise constant."


class _NeighbourLists(FiniteEmbeddings):
    """Each row's neighbours, or -1 for a row that does not count."""

    def is_defined(self, value: Neighbours) -> Flag:
        return (value >= 0).any()

    def reordering(self, value: Neighbours, n: int) -> Reorder:
        positions = jnp.arange(n, dtype=value.dtype)
        return lambda order: jnp.zeros_like(positions).at[order].set(positions)[value[order]]


@dataclass(frozen=True, kw_only=True, repr=False)
class NeighbourMeasure(Measure):
    k: int = 10
    max_rows: float = cost_option(100_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("k", self.k)
        check_positive("max_rows", self.max_rows)

    def check_layer(self, layer: Checked, name: str, mask: Mask) -> Checked:
        # No n×n array is held, so no limit on memory would stop a search that runs for hours.
        if len(layer) > self.max_rows:
            raise ValueError(
                f"{self} searches all pairs of rows, which is slow beyond {self.max_rows:,}, and "
                f"{name} has {len(layer):,}. Use a sample of the rows, or raise max_rows."
            )
        return layer


@dataclass(frozen=True, kw_only=True, repr=False)
class MutualKNN(NeighbourMeasure):
    """The mean share of an example's `k` nearest neighbours in common (Huh et al. 2024).

    Neighbours are by the cosine of the rows as given, leaving out the example itself. Cosines that
    differ only by rounding tie, and ties go to the earlier row. Independent layers score
    k / (n - 1). The score is NaN if a row is zero, or if most rows have no clear neighbours because
    their k-th is as near as their (2k + 1)-th, as in a constant layer or one-hot labels. A layer
    costs O(n²p) time and needs no n×n array. More than `max_rows` rows are refused. It takes a
    mask, and has no gradient.

    >>> x = jax.random.normal(jax.random.key(0), (100, 4))
    >>> print(f"{MutualKNN(k=5)(x, 3 * x[:, ::-1]):.2f}")
    1.00
    """

    symmetric = True
    score_range = 0.0, 1.0

    @property
    def min_rows(self) -> int:
        # With k + 1 rows, every other row is a neighbour, and the score is always 1.
        return self.k + 2

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> Neighbours:
        return nearest_neighbours(unit_rows(refuse_gradient(x, _NO_GRADIENT)), self.k, mask)

    def score(self, a: Neighbours, b: Neighbours) -> Float[Array, ""]:
        shared = (a[:, :, None] == b[:, None, :]).any(2) & (a >= 0)
        return shared.sum() / jnp.maximum((a >= 0).sum(), 1)

    def own_traits(self) -> Traits:
        return Traits(makes=_NeighbourLists(), takes_mask=True)


class _Graph(NamedTuple):
    """The entries of a Gram at each row's neighbours. All its other entries count as zero."""

    neighbours: Neighbours
    entries: Float[Array, "n k"]
    # Whether that neighbour has the row among its own.
    is_mutual: Bool[Array, "n k"]


class _Graphs(_NeighbourLists):
    def is_defined(self, value: _Graph) -> Flag:  # type: ignore[override]
        return value.entries.any()

    def reordering(self, value: _Graph, n: int) -> Reorder:  # type: ignore[override]
        renumbered = super().reordering(value.neighbours, n)
        return lambda order: _Graph(renumbered(order), value.entries[order], value.is_mutual[order])


@dataclass(frozen=True, kw_only=True, repr=False)
class CKNNA(NeighbourMeasure):
    """CKA on the pairs of rows that are nearest neighbours in both layers (Huh et al. 2024).

    K and L are the Grams of unit rows, and M marks the pairs (i, j) where j is among the `k`
    nearest to i in both. The score is the unbiased HSIC of M∘K and M∘L, over the root of the same
    for each layer with itself, cut to [-1, 1]. That is platonic-rep's, less its absolute epsilon.
    M is not symmetric, so swapping x and y moves the score a little.

    Neighbours, ties, the cost and masks are as for `MutualKNN`. The score is NaN where that one is,
    or where a layer's HSIC with itself is not positive. Its gradient holds the neighbours fixed.

    >>> x = jax.random.normal(jax.random.key(0), (100, 4))
    >>> print(f"{CKNNA(k=5)(x, 3 * x[:, ::-1]):.2f}")
    1.00
    """

    score_range = -1.0, 1.0

    @property
    def min_rows(self) -> int:
        return max(self.k + 2, 4)

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> _Graph:
        unit = unit_rows(x)
        neighbours = nearest_neighbours(unit, self.k, mask)
        cosines = jax.lax.map(lambda column: jnp.sum(unit * unit[column], axis=1), neighbours.T).T
        is_mutual = (neighbours[neighbours] == jnp.arange(len(x))[:, None, None]).any(2)
        graph = _Graph(neighbours, jnp.where(neighbours >= 0, cosines, 0), is_mutual)
        size = _shared_hsic(graph, graph)
        size = jnp.where(size > NOISE_ROUNDINGS * eps(x) * jnp.sum(graph.entries**2), size, 0)
        return graph._replace(entries=divide_or_zero(graph.entries, sqrt_or_zero(size)))

    def score(self, a: _Graph, b: _Graph) -> Float[Array, ""]:
        return jnp.clip(_shared_hsic(a, b), -1, 1)

    def own_traits(self) -> Traits:
        return Traits(makes=_Graphs(), takes_mask=True)


def _shared_hsic(a: _Graph, b: _Graph) -> Float[Array, ""]:
    """n(n - 3) times the unbiased HSIC of A and B, the two Grams on their shared neighbours."""
    is_shared = a.neighbours[:, :, None] == b.neighbours[:, None, :]

    def at_neighbours_of_a(values: Float[Array, "n k"]) -> Float[Array, "n k"]:
        return jnp.where(is_shared, values[:, None, :], 0).sum(2)

    in_a, in_b = jnp.where(is_shared.any(2), a.entries, 0), at_neighbours_of_a(b.entries)
    # A Gram is symmetric, so B has the same entry at (j, i) if that pair is shared too.
    transposed_b = a.is_mutual * at_neighbours_of_a(b.is_mutual * b.entries)
    n = jnp.maximum((a.neighbours[:, 0] >= 0).sum(), 3).astype(in_a.dtype)
    return (
        jnp.sum(in_a * transposed_b)
        + in_a.sum() * in_b.sum() / ((n - 1) * (n - 2))
        - 2 * jnp.sum(in_a * in_b.sum(1)[a.neighbours]) / (n - 2)
    )
