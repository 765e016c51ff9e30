"""Eigendecompositions and orthonormal bases, arranged to run fast."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jdsim.linalg.guards import eps, redo_if
from jdsim.linalg.products import matmul, outer

_ALIASING_STRIDE = 128
_ALIASING_PAD = 16
_MAX_GROWTH = 8


def eigh(a: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Ascending eigenvalues and their vectors, of a symmetric matrix."""

    def plain(a: Float[Array, "n n"]) -> tuple[Array, Array]:
        # LAPACK wants columns, so passing the transpose saves making one.
        vectors, values = jax.lax.linalg.eigh(a.T, symmetrize_input=False)
        return values, vectors

    def padded(a: Float[Array, "n n"]) -> tuple[Array, Array]:
        # The extra eigenvalues lie below all others and split off exactly.
        lowest = -2 * jnp.abs(a).sum(1).max() - jnp.finfo(a.dtype).tiny
        extra = jnp.arange(len(a), len(a) + _ALIASING_PAD)
        values, vectors = plain(jnp.pad(a, (0, _ALIASING_PAD)).at[extra, extra].set(lowest))
        return values[_ALIASING_PAD:], vectors[: len(a), _ALIASING_PAD:]

    # Columns a large power of two apart evict each other from a CPU's cache.
    if len(a) > 2 * _ALIASING_STRIDE and len(a) % _ALIASING_STRIDE == 0:
        return jax.lax.platform_dependent(a, cpu=padded, default=plain)
    return plain(a)


def qr(
    a: Float[Array, "n p"],
) -> tuple[Float[Array, "n p"], Float[Array, "p p"], Float[Array, "p p"]]:
    """The thin QR of a tall matrix, with Q left as a product: `a = (columns @ mix) @ r`.

    Two Cholesky passes cost far less than Householder's method, which takes over where `a` is
    too near rank-deficient for them. A zero column of `a` may give a zero column of Q.
    """
    identity = jnp.eye(a.shape[1], dtype=a.dtype)
    first = ridged_root(outer(a.T))
    columns = solve_triangular(first, a.T, lower=True).T
    moments = outer(columns.T)
    second = ridged_root(moments)
    inverse = solve_triangular(second, identity, lower=True)
    # The second pass multiplies its rounding by this, which is 1 for orthogonal columns.
    lengths = jnp.diagonal(moments)
    growth = jnp.sum(inverse**2, axis=0) * lengths
    orthonormal = (growth <= _MAX_GROWTH) & ((lengths == 0) | (lengths > eps(a)))

    def householder(_: object) -> tuple[Array, Array, Array]:
        q, r = jnp.linalg.qr(a)
        return q, identity, r

    result = columns, inverse.T, matmul(first, second).T
    return redo_if(~orthonormal.all(), householder, result)


def ridged_root(moments: Float[Array, "p p"]) -> Float[Array, "p p"]:
    """An invertible lower-triangular L with LLᵀ = moments up to rounding, whatever their rank."""
    diagonal = jnp.diagonal(moments)
    # Data is scaled near 1, so this floor is far below what rounding leaves of any live column.
    ridge = jnp.diag(jnp.maximum(diagonal, eps(moments) ** 2))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        size = state[0]
        return 4 * size, jax.lax.linalg.cholesky(moments + size * ridge, symmetrize_input=False)

    def failed(state: tuple[Array, Array]) -> Array:
        size, root = state
        return jnp.isnan(jnp.diagonal(root)).any() & (size < 1)

    start = jnp.full_like(diagonal[0], eps(moments) / 4), jnp.full_like(moments, jnp.nan)
    return jax.lax.while_loop(failed, attempt, start)[1]
