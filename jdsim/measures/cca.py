"""Canonical correlation analysis, with its truncated and its weighted variant."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int

from jdsim.core.arguments import Checked, check_flags, check_positive, known, width
from jdsim.core.data_checks import deviations, library, refuse_if
from jdsim.core.data_kinds import CenteredFeatures
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits, cost_option
from jdsim.linalg.decompose import eigh
from jdsim.linalg.guards import divide_or_zero, eps, is_traced, sqrt_or_zero
from jdsim.linalg.normalize import Flag, Mask, count_rows, rescale, unit_centered
from jdsim.linalg.products import matmul, outer
from jdsim.linalg.subspaces import basis, following, singular_values, span, svd

# Correlations within this many roundings of each other are tied.
_TIE_ROUNDINGS = 32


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

    A layer that keeps k directions on n rows scores up to √(k / (n - 1)) against an independent
    one, so it is refused where that is high. Directions weaker than 100 eps of the strongest do not
    count. A layer costs at most one SVD, and a pair O(nk² + k³). It has first-order gradients,
    and takes a mask.

    Args:
        variance: SVCCA (Raghu et al. 2017): first keep the fewest principal components that reach
            this share of the variance, such as 0.99. Use it under `Deconfounded`, where the weakest
            directions are mostly rounding.
        weighted: PWCCA (Morcos et al. 2018): weigh each correlation by the summed absolute products
            of its variate with the centred features of x. Tied correlations get the mean weight
            over all their possible variates. The score is asymmetric. It is NaN if the two ranks
            add up to more than n, which forces correlations of 1.
        max_chance: The highest √(k / (n - 1)) that is allowed. 1 allows all layers, as is right
            where scores are read against a null, such as that of `permutation_test`. One that spans
            all n - 1 centred directions would score 1 against anything, and gives NaN.

    >>> x = jax.random.normal(jax.random.key(0), (100, 4))
    >>> print(f"{CCA()(x, x.cumsum(1)):.2f}")
    1.00
    """

    variance: float | None = None
    weighted: bool = False
    max_chance: float = cost_option(0.65)

    score_range = 0.0, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(weighted=self.weighted)
        check_positive("max_chance", self.max_chance)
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
        found = span(spanning) if self.variance is None else svd(spanning)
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
            weights *= _weights(cross, a)
        mean = jnp.minimum(divide_or_zero(jnp.sum(weights * correlations), weights.sum()), 1)
        return jnp.where(self.weighted & (b.rank > a.unused + 1), jnp.nan, mean)

    def check_layer(self, layer: Checked, name: str, mask: Mask) -> Checked:
        rows = len(layer) if (kept := known(mask)) is None else np.count_nonzero(kept)
        if self.max_chance >= 1 or width(layer) <= self.max_chance**2 * (rows - 1):
            return layer

        def message(chance: float) -> str:
            return (
                f"{self} keeps so many directions of {name}, for its {rows} rows, that chance "
                f"alone scores up to {chance:.2f}. Use more rows, a lower variance or CKA. To "
                "score it anyway pass CCA(max_chance=1), or on the command line --max-chance 1."
            )

        if is_traced(layer) and self.variance is None:
            # Its rank cannot be looked at, so it is taken to be as high as its shape allows.
            raise ValueError(message(min(width(layer) / (rows - 1), 1) ** 0.5))
        return refuse_if(layer, _chance, message, self.variance, above=self.max_chance, mask=mask)


def _chance(x: Any, variance: float | None) -> Any:
    """From the rank that `embed` will find. A Gram tells that several times as quickly."""
    xp, (x, counts) = library(x), deviations(x)
    x = x.astype(np.float64) if xp is np else x
    largest = abs(x).max(0 if variance is None else None)
    x = x / xp.where(largest > 0, largest, 1)
    x = xp.where(counts[:, None], x - x.sum(0) / xp.maximum(counts.sum(), 1).astype(x.dtype), 0)
    gram = x.T @ x if x.shape[1] < len(x) else x @ x.T
    shares = (np.linalg.eigvalsh(gram) if xp is np else eigh(gram)[0])[::-1]
    is_kept = shares > max(1e-10, 10 * np.finfo(x.dtype).eps) * shares[0]
    if variance is not None:
        is_kept &= shares.cumsum() - shares < variance * shares.sum()
    return xp.sqrt(is_kept.sum() / xp.maximum(counts.sum() - 1, 1))


def _weights(cross: Float[Array, "k l"], x: _Span) -> Float[Array, " m"]:
    """The summed absolute products of each variate of x with its features.

    Tied correlations fix only the span of their variates. Each then gets the mean over all unit
    vectors u in that span of m directions: E|u·c| = ‖c‖ Γ(m/2) / (√π Γ((m + 1)/2)).
    """
    assert x.coordinates is not None
    rows, columns = cross.shape
    # Ties and the derivative need the directions of x that have no partner too.
    square = jnp.pad(cross, ((0, 0), (0, max(0, rows - columns))))
    found = svd(square)
    is_step = -jnp.diff(found.values, prepend=found.values[:1]) > _TIE_ROUNDINGS * eps(cross)
    tie = is_step.cumsum()
    in_basis = outer(matmul(found.left.T, square))
    variates = following(found.left, found.values**2, in_basis, tie != tie[:, None])
    squares = jax.ops.segment_sum(matmul(variates.T, x.coordinates) ** 2, tie, rows)
    # The zero columns of the basis tie with correlations of 0, but are no directions of x.
    m = jnp.maximum(jnp.bincount(tie, (jnp.arange(rows) < x.rank) * 1, length=rows), 1).astype(
        cross.dtype
    )
    mean = jnp.exp(gammaln(m / 2) - gammaln((m + 1) / 2)) / math.sqrt(math.pi)
    return (mean * sqrt_or_zero(squares).sum(1))[tie[:columns]]
