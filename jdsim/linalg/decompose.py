"""Eigendecompositions and orthonormal bases, arranged to run fast."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.guards import eps
from jdsim.linalg.products import matmul, outer

_ALIASING_STRIDE = 128
_ALIASING_PAD = 16


def unbatched_on_cpu(factorize: Callable[..., Any], *arrays: Array | None) -> Any:
    """`factorize(*arrays)`, which `vmap` turns into a loop on a CPU.

    A batched LAPACK call holds one of XLA's threads while it waits for the others, so two at once
    can wait for ever.
    """
    looped = jax.custom_batching.sequential_vmap(lambda *arrays: factorize(*arrays))
    return jax.lax.platform_dependent(*arrays, cpu=looped, default=factorize)


def solve_triangular(
    a: Float[Array, "k k"], b: Float[Array, "k p"], **options: Any
) -> Float[Array, "k p"]:
    return unbatched_on_cpu(partial(jax.scipy.linalg.solve_triangular, **options), a, b)


def eigh(a: Float[Array, "n n"]) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """Ascending eigenvalues and their vectors, of a symmetric matrix."""

    def plain(a: Float[Array, "n n"]) -> tuple[Array, Array]:
        # LAPACK wants columns, so passing the transpose saves making one.
        vectors, values = unbatched_on_cpu(
            partial(jax.lax.linalg.eigh, symmetrize_input=False), a.T
        )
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


class Reflections(NamedTuple):
    """The n×n orthogonal matrix I - V coupling⁻¹ Vᵀ, a product of k Householder reflections.

    Forming it would double the cost of a QR, and JAX's `ormqr` states no precision on a TPU.
    """

    rows: Float[Array, "k n"]
    coupling: Float[Array, "k k"]

    def apply(self, a: Float[Array, "n p"], *, transpose: bool = False) -> Float[Array, "n p"]:
        weights = solve_triangular(self.coupling, matmul(self.rows, a), trans=int(transpose))
        return a - matmul(weights.T, self.rows).T


def qr(a: Float[Array, "n k"]) -> tuple[Reflections, Float[Array, "k k"]]:
    n, k = a.shape
    packed, factors = unbatched_on_cpu(partial(jnp.linalg.qr, mode="raw"), a)
    # A factor of 0 means that a column needed no reflection.
    active = factors != 0
    rows = jnp.where(active[:, None], jnp.triu(packed, 1) + jnp.eye(k, n, dtype=a.dtype), 0)
    coupling = jnp.triu(outer(rows), 1) + jnp.diag(1 / jnp.where(active, factors, 1))
    return Reflections(rows, coupling), jnp.tril(packed[:, :k]).T


def ridged_root(
    moments: Float[Array, "p p"], scale: Float[Array, ""] | float = 0.0
) -> Float[Array, "p p"]:
    """An invertible lower-triangular L with LLᵀ = moments up to rounding, whatever their rank.

    Each entry is taken to be rounded at its own size, or at `scale` if that is larger.
    """
    diagonal = jnp.diagonal(moments)
    # Data is scaled near 1, so this floor is far below what rounding leaves of any live column.
    ridge = jnp.diag(jnp.maximum(jnp.maximum(diagonal, scale), eps(moments) ** 2))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        size = state[0]
        cholesky = partial(jax.lax.linalg.cholesky, symmetrize_input=False)
        return 4 * size, unbatched_on_cpu(cholesky, (moments + size * ridge).T)

    def failed(state: tuple[Array, Array]) -> Array:
        size, root = state
        return jnp.isnan(jnp.diagonal(root)).any() & (size < 1)

    start = jnp.full_like(diagonal[0], eps(moments) / 4), jnp.full_like(moments, jnp.nan)
    return jax.lax.while_loop(failed, attempt, start)[1]
