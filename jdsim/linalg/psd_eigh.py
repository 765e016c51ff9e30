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
    return outer(_factor(*eigh(a), rank))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def factor(a: Float[Array, "n n"], rank: int) -> Float[Array, "n rank"]:
    """B with BBᵀ = `project(a)`. It has a gradient only through functions of BBᵀ."""
    return _factor(*eigh(a), rank)


def _factor(
    values: Float[Array, " n"], vectors: Float[Array, "n n"], rank: int
) -> Float[Array, "n rank"]:
    return vectors[:, -rank:] * sqrt_or_zero(values[-rank:])


def _half_tangent(
    values: Float[Array, " n"], vectors: Float[Array, "n n"], da: Float[Array, "n n"], rank: int
) -> Float[Array, "n rank"]:
    """H for which the projection moves by HVᵀ + VHᵀ, with V the top eigenvectors.

    This is the Daleckii-Krein rule. JAX's own divides by eigenvalue gaps, which may be zero.
    """
    top, positive = vectors[:, -rank:], jnp.maximum(values[-rank:], 0)
    # Ωᵢⱼ = (λᵢ⁺ + λⱼ⁺) / (|λᵢ| + |λⱼ|) is this plus its transpose, which needs only `rank` columns.
    weights = divide_or_zero(positive, jnp.abs(values)[:, None] + positive)
    return matmul(vectors, weights * matmul(vectors.T, matmul(da, top)))


@project.defjvp
def _project_jvp(rank: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = eigh(*primals)
    half = matmul(_half_tangent(values, vectors, *tangents, rank), vectors[:, -rank:].T)
    return outer(_factor(values, vectors, rank)), half + half.T


@factor.defjvp
def _factor_jvp(rank: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = eigh(*primals)
    inverse_roots = divide_or_zero(1.0, sqrt_or_zero(values[-rank:]))
    tangent = _half_tangent(values, vectors, *tangents, rank) * inverse_roots
    return _factor(values, vectors, rank), tangent
