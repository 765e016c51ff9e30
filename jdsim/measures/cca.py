"""Canonical correlation analysis, with its truncated and its weighted variant."""

import numbers
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jdsim.core.arguments import check_flags
from jdsim.core.data_kinds import CenteredFeatures
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.guards import divide_or_zero, eps
from jdsim.linalg.normalize import Flag, Mask, count_rows, rescale, unit_centered
from jdsim.linalg.products import matmul, outer
from jdsim.linalg.subspaces import basis, following, singular_values, svd


class _Span(NamedTuple):
    """An orthonormal basis of a layer, filled up with zero columns, and for PWCCA its features."""

    basis: Float[Array, "n k"]
    # 0 where the score is undefined.
    rank: Int[Array, ""]
    # The directions that centred rows have, less the rank.
    unused: Float[Array, ""]
    coordinates: Float[Array, "k p"] | None


class _Spans(FiniteEmbeddings):
    def is_defined(self, value: _Span) -> Flag:
        return value.rank > 0

    def reordering(self, value: _Span, n: int) -> Reorder:
        return lambda order: value._replace(basis=value.basis[order])


@dataclass(frozen=True, kw_only=True, repr=False)
class CCA(Measure):
    """The mean of the canonical correlations, as many as the lower rank. It lies in [0, 1].

    A layer that spans all n - 1 centred directions would score 1 against anything, so it gives NaN.
    Without `variance` that is any layer of n - 1 columns or more. Well short of that width,
    independent layers already score about the root of width / n. Directions weaker than 100 eps of
    the strongest do not count. A layer costs one SVD, and a pair O(nk² + k³) for a width of k. It
    has first-order gradients, and takes a mask.

    Args:
        variance: SVCCA (Raghu et al. 2017): first keep the fewest principal components that reach
            this share of the variance, such as 0.99. Use it under `Deconfounded`, where the weakest
            directions are mostly rounding.
        weighted: PWCCA (Morcos et al. 2018): weigh each correlation by the summed absolute products
            of its variate with the centred features of x. The score is then asymmetric. It is NaN
            if the two ranks add up to more than n, which forces ties and leaves the variates open.

    >>> x = jax.random.normal(jax.random.key(0), (100, 4))
    >>> print(f"{CCA()(x, x.cumsum(1)):.2f}")
    1.00
    """

    variance: float | None = None
    weighted: bool = False

    score_range = 0.0, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(weighted=self.weighted)
        share = 1 if self.variance is None else self.variance
        if not (isinstance(share, numbers.Real) and 0 < float(share) <= 1):
            raise ValueError(f"variance is {share!r}, but must be a share such as 0.99, or None.")

    @property
    def symmetric(self) -> bool:  # type: ignore[override]
        return not self.weighted

    def own_traits(self) -> Traits:
        return Traits(
            reads=CenteredFeatures(),
            makes=_Spans(),
            takes_mask=True,
            scores_in_batches=True,
            weighs_rows_by_scale=not self.weighted,
        )

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> _Span:
        unit, _ = unit_centered(x, mask)
        # The span does not depend on each column's scale, so a weak column need not be lost.
        spanning = rescale(unit, axis=0) if self.variance is None else unit
        found = svd(spanning)
        kept = found.resolved
        if self.variance is not None:
            shares = found.values**2
            kept &= shares.cumsum() - shares < self.variance * shares.sum()
        vectors, rank = basis(spanning, found, kept), kept.sum()
        # Duplicated rows lower the rank of a wide layer, which still spans all that there is.
        size = unit.any(0).sum() if self.variance is None else rank
        directions = count_rows(x, mask) - 1
        coordinates = matmul(vectors.T, unit) if self.weighted else None
        return _Span(vectors, rank * (size < directions), directions - rank, coordinates)

    def score(self, a: _Span, b: _Span) -> Float[Array, ""]:
        cross = matmul(a.basis.T, b.basis)
        correlations = singular_values(cross)
        weights = (jnp.arange(len(correlations)) < jnp.minimum(a.rank, b.rank)).astype(cross.dtype)
        if a.coordinates is not None:
            weights *= jnp.abs(matmul(_variates(cross).T, a.coordinates)).sum(1)
        mean = jnp.minimum(divide_or_zero(jnp.sum(weights * correlations), weights.sum()), 1)
        return jnp.where(self.weighted & (b.rank > a.unused + 1), jnp.nan, mean)


def _variates(cross: Float[Array, "k l"]) -> Float[Array, "k m"]:
    """The left singular vectors, with their gradient."""
    rows, columns = cross.shape
    # The derivative needs the directions of x that have no partner too.
    square = jnp.pad(cross, ((0, 0), (0, max(0, rows - columns))))
    found = svd(square)
    in_basis = outer(matmul(found.left.T, square))
    is_apart = jnp.abs(found.values - found.values[:, None]) > 8 * eps(cross)
    return following(found.left, found.values**2, in_basis, is_apart)[:, :columns]
