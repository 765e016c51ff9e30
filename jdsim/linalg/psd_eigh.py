"""The PSD part of a dense matrix by its definition (Cui et al. 2022, Eq. 7)."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.decompose import eigh
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.products import matmul, outer


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def project(a: Float[Array, "n n"], rank: int) -> Float[Array, "n n"]:
    """`a` without its negative eigenvalues, given that at most `rank` are positive."""
    return _assemble(*eigh(a), rank)


def _assemble(
    values: Float[Array, " n"], vectors: Float[Array, "n n"], rank: int
) -> Float[Array, "n n"]:
    return outer(vectors[:, -rank:] * sqrt_or_zero(values[-rank:]))


@project.defjvp
def _project_jvp(
    rank: int, primals: tuple[Float[Array, "n n"]], tangents: tuple[Float[Array, "n n"]]
) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """The Daleckii-Krein rule. JAX's own divides by eigenvalue gaps, which may be zero."""
    (a,), (da,) = primals, tangents
    values, vectors = eigh(a)
    top, positive = vectors[:, -rank:], jnp.maximum(values[-rank:], 0)
    # Ωᵢⱼ = (λᵢ⁺ + λⱼ⁺) / (|λᵢ| + |λⱼ|) is this plus its transpose, which needs only `rank` columns.
    weights = divide_or_zero(positive, jnp.abs(values)[:, None] + positive)
    half = matmul(matmul(vectors, weights * matmul(vectors.T, matmul(da, top))), top.T)
    return _assemble(values, vectors, rank), half + half.T
