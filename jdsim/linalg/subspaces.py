"""Singular values and leading directions, with gradients that stay finite where values repeat."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.decompose import eigh, solve_triangular, unbatched_on_cpu
from jdsim.linalg.forms import Dense, Factor, Form
from jdsim.linalg.guards import (
    NOISE_ROUNDINGS,
    above_noise,
    divide_or_zero,
    eps,
    redo_if,
    sqrt_or_zero,
    with_gradient_of,
)
from jdsim.linalg.products import dot, matmul, outer

# Columns whose Gram is this near to the identity are made orthonormal by one more round.
_MAX_SQUARED_SKEW = 0.01


class Svd(NamedTuple):
    """A thin decomposition, largest first. It carries no gradient."""

    left: Float[Array, "n k"]
    values: Float[Array, " k"]
    right: Float[Array, "p k"]

    @property
    def resolved(self) -> Bool[Array, " k"]:
        """The directions that rounding alone would not give."""
        return self.values > NOISE_ROUNDINGS * eps(self.values) * self.values[0]


def svd(a: Float[Array, "n p"]) -> Svd:
    thin = partial(jnp.linalg.svd, full_matrices=False)
    left, values, right = unbatched_on_cpu(lambda a: tuple(thin(a)), jax.lax.stop_gradient(a))
    return Svd(left, values, right.T)


def span(a: Float[Array, "n p"]) -> Svd:
    """In place of `svd`, where only the span of `a` matters. `a @ right` is still `left * values`.

    Two rounds of Cholesky's factorisation take a third of the time, if `a` is well conditioned.
    """
    return svd(a) if a.shape[1] >= len(a) else unbatched_on_cpu(_span, jax.lax.stop_gradient(a))


def _span(a: Float[Array, "n p"]) -> Svd:
    is_used, identity = a.any(0).astype(a.dtype), jnp.eye(a.shape[1], dtype=a.dtype)

    def whiten(columns: Float[Array, "n p"]) -> tuple[Float[Array, "p p"], Float[Array, ""]]:
        """The matrix that makes the columns orthonormal, and how far they are from that."""
        gram = outer(columns.T) + jnp.diag(1 - is_used)
        root = jnp.linalg.cholesky(gram)
        return solve_triangular(root, identity, lower=True).T, dot(gram - identity, gram - identity)

    first, _ = whiten(a)
    second, error = whiten(nearly := matmul(a, first))
    found = Svd(matmul(nearly, second), is_used, matmul(first, second))
    # The error is NaN if a factorisation failed.
    return redo_if(~(error < _MAX_SQUARED_SKEW), lambda _: svd(a), found)


@jax.custom_jvp
def singular_values(a: Float[Array, "n p"]) -> Float[Array, " k"]:
    # LAPACK wants columns, so passing the transpose saves making one.
    return unbatched_on_cpu(jnp.linalg.svdvals, a.T)


@singular_values.defjvp
def _singular_values_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    found = svd(*primals)
    change = jnp.sum(found.left * matmul(*tangents, found.right), axis=0)
    return found.values, jnp.where(found.resolved, change, 0)


def no_wider_than_tall(x: Float[Array, "n p"]) -> Float[Array, "n k"]:
    """The rows of `x` in a basis of their own span, which leaves their Gram as it is."""
    if x.shape[1] <= len(x):
        return x
    return matmul(x, unbatched_on_cpu(jnp.linalg.qr, jax.lax.stop_gradient(x).T)[0])


def following(
    vectors: Float[Array, "m k"],
    values: Float[Array, " k"],
    in_basis: Float[Array, "k k"],
    mixing: Bool[Array, "k k"],
) -> Float[Array, "m k"]:
    """Eigenvectors with their derivative, given the matrix `in_basis` of those vectors.

    Vector j turns towards vector i only where `mixing[i, j]`, and their values differ.
    """
    gaps = values - values[:, None]
    is_apart = mixing & (jnp.abs(gaps) > eps(values) * (values + values[:, None]))
    weights = jnp.where(is_apart, 1 / jnp.where(is_apart, gaps, 1), 0)
    return with_gradient_of(vectors, matmul(vectors, weights * in_basis))


def _orthonormalized(nearly: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """One Newton-Schulz step. At orthonormal columns it has the exact derivative of their basis."""
    return 1.5 * nearly - 0.5 * matmul(nearly, outer(nearly.T))


def basis(x: Float[Array, "n p"], found: Svd, kept: Bool[Array, " k"]) -> Float[Array, "n k"]:
    """The `kept` left singular vectors of `x`, and zeros. The gradient is that of their span."""
    mixing = kept & ~kept[:, None]
    right = following(found.right, found.values**2, outer(matmul(x, found.right).T), mixing)
    scaled = matmul(x, right) * divide_or_zero(1.0, jnp.where(kept, found.values, 0))
    return with_gradient_of(jnp.where(kept, found.left, 0), _orthonormalized(scaled))


def leading_directions(k: Form, count: int) -> Float[Array, "n count"]:
    """An orthonormal basis of a Gram's top eigenvectors, with zeros for those that it lacks."""
    matrix = k.matrix if isinstance(k, Dense) else outer(k.left.T)
    values, vectors = eigh(jax.lax.stop_gradient(matrix))
    is_top = jnp.arange(len(values)) >= len(values) - count
    kept = is_top & (values > NOISE_ROUNDINGS * eps(values) * values[-1])
    in_basis = matmul(vectors.T, matmul(matrix, vectors))
    top = following(vectors, values, in_basis, kept & ~kept[:, None])[:, -count:] * kept[-count:]
    if isinstance(k, Dense):
        return top
    return _orthonormalized(divide_or_zero(matmul(k.left, top), sqrt_or_zero(values[-count:])))


def without(k: Form, directions: Float[Array, "n r"]) -> Form:
    """The Gram of the features less those directions, or zero if only rounding is left."""

    def removed(columns: Float[Array, "n p"]) -> Float[Array, "n p"]:
        return columns - matmul(directions, matmul(directions.T, columns))

    old = k.matrix if isinstance(k, Dense) else k.left
    new = removed(removed(old).T) if isinstance(k, Dense) else removed(old)
    new = jnp.where(above_noise(dot(new, new), dot(old, old)), new, 0)
    return Dense((new + new.T) / 2) if isinstance(k, Dense) else Factor(new)
