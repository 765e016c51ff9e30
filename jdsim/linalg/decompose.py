"""Eigendecompositions and orthonormal bases, arranged to run fast."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.guards import eps
from jdsim.linalg.products import matmul, outer

_ALIASING_STRIDE = 128
_ALIASING_PAD = 16
_QR_BLOCK_ROWS = 8192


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


def qr(a: Float[Array, "n p"]) -> tuple[Float[Array, "n p"], Float[Array, "p p"]]:
    """The thin QR of a tall matrix. Blocks of rows keep a very tall one's cost linear in n."""
    n, p = a.shape
    blocks = n // max(_QR_BLOCK_ROWS, 8 * p)
    if blocks < 2:
        return jnp.linalg.qr(a)
    # Zero rows can enter the basis only where `a` is rank-deficient, and then carry no weight.
    stacked = jnp.pad(a, ((0, -n % blocks), (0, 0))).reshape(blocks, -1, p)
    local_q, local_r = jax.lax.map(jnp.linalg.qr, stacked)
    q, r = jnp.linalg.qr(local_r.reshape(-1, p))
    return jax.vmap(matmul)(local_q, q.reshape(blocks, p, p)).reshape(-1, p)[:n], r


def moment_root(a: Float[Array, "n p"]) -> Float[Array, "p p"]:
    """An invertible lower-triangular L with LLᵀ = AᵀA up to rounding, whatever A's rank."""
    moments = outer(a.T)
    diagonal = jnp.diagonal(moments)
    # Data is scaled near 1, so this floor is far below what rounding leaves of any live column.
    ridge = jnp.diag(jnp.maximum(diagonal, eps(a) ** 2))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        size = state[0]
        return 4 * size, jax.lax.linalg.cholesky(moments + size * ridge, symmetrize_input=False)

    def failed(state: tuple[Array, Array]) -> Array:
        size, root = state
        return jnp.isnan(jnp.diagonal(root)).any() & (size < 1)

    start = jnp.full_like(diagonal[0], eps(a) / 4), jnp.full_like(moments, jnp.nan)
    return jax.lax.while_loop(failed, attempt, start)[1]
