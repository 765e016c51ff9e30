"""A confounder's leading directions, and the negative part of a residual on those alone.

Both take only thin products with the data, so they suit any shape and need no n×n array.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.decompose import eigh, unbatched_on_cpu
from jdsim.linalg.guards import divide_or_zero, scrambled, sqrt_or_zero
from jdsim.linalg.products import matmul

_SUBSPACE_ROUNDS = 2
# Random vectors that measure what the leading directions leave out.
_PROBES = 16
_MAX_RITZ_ROUNDS = 6
# A mix of unit vectors whose squared length is under this is too near to dependent to be kept.
_DEPENDENT = 1e-3


class Leading(NamedTuple):
    """A Gram K⁰ as ZZᵀ + E, where Z is the `factor` and the norm of E is about `dropped`."""

    factor: Float[Array, "n r"]
    dropped: Float[Array, ""]


def orthonormal(columns: Float[Array, "n r"]) -> Float[Array, "n r"]:
    return unbatched_on_cpu(jnp.linalg.qr, columns)[0]


def leading(z: Float[Array, "n p"], rank: int) -> Leading:
    """Subspace iteration from random signs, in O(np rank)."""
    if z.shape[1] <= rank:
        return Leading(z, jnp.zeros((), z.dtype))
    signs = 2 * (scrambled((len(z), rank + _PROBES)) >> 31).astype(z.dtype) - 1
    probes = signs[:, rank:]

    def iterate(_: Array, both: Float[Array, "n columns"]) -> Float[Array, "n columns"]:
        # The probes go along, since a pass of their own over the data would cost more.
        seen = _across(z, jnp.hstack([both[:, :rank], probes]))
        return matmul(z, jnp.hstack([orthonormal(seen[:, :rank]), seen[:, rank:]]))

    factor, image = jnp.split(jax.lax.fori_loop(0, _SUBSPACE_ROUNDS, iterate, signs), [rank], 1)
    missed = image - matmul(factor, _across(factor, probes))
    return Leading(factor, jnp.sqrt(jnp.sum(missed**2) / _PROBES))


def _across(wide: Float[Array, "n p"], thin: Float[Array, "n r"]) -> Float[Array, "p r"]:
    """`wide.T @ thin`, in the order that has only thin arrays to transpose."""
    return matmul(thin.T, wide).T


def negative_part(
    x: Float[Array, "n p"],
    z: Float[Array, "n r"],
    span: Float[Array, "n r"],
    squared_norm: Float[Array, ""],
    tolerance: float,
) -> tuple[Float[Array, "n r"], Float[Array, ""]]:
    """N for which A + NNᵀ is the PSD part of A = XXᵀ - ZZᵀ, and the norm of its Ritz residual.

    A has at most r negative eigenvalues. Rayleigh-Ritz looks for them from an orthonormal `span`
    of Z, which each round widens by its residuals. It stops once those are under `tolerance` of
    the PSD part, whose size follows from A's `squared_norm`. The first round usually does.
    """
    rank = span.shape[1]

    def times_a(vectors: Float[Array, "n r"]) -> Float[Array, "n r"]:
        return matmul(x, _across(x, vectors)) - matmul(z, _across(z, vectors))

    def widen(state: tuple) -> tuple:
        rounds, vectors, image, _, _ = state
        added = _beyond(image - matmul(vectors, _across(vectors, image)), vectors)
        vectors, image = jnp.hstack([vectors, added]), jnp.hstack([image, times_a(added)])
        values, rotation = eigh(_across(vectors, image))
        values, rotation = values[:rank], rotation[:, :rank]
        vectors, image = matmul(vectors, rotation), matmul(image, rotation)
        errors = jnp.linalg.norm(image - vectors * values, axis=0)
        # A pair that is positive so far matters only by how far it may still fall below zero.
        error = jnp.linalg.norm(jnp.maximum(errors - jnp.maximum(values, 0), 0))
        return rounds + 1, vectors, image, jnp.minimum(values, 0), error

    def is_rough(state: tuple) -> Array:
        rounds, _, _, values, error = state
        allowed = tolerance * sqrt_or_zero(squared_norm - jnp.sum(values**2))
        return (rounds == 0) | (rounds < _MAX_RITZ_ROUNDS) & (error > allowed)

    zeros = jnp.zeros_like(x, shape=rank)
    start = 0, span, times_a(span), zeros, zeros[0]
    _, vectors, _, values, error = jax.lax.while_loop(is_rough, widen, start)
    return vectors * sqrt_or_zero(-values), error


def _beyond(columns: Float[Array, "n r"], known: Float[Array, "n r"]) -> Float[Array, "n r"]:
    """An orthonormal basis of what `columns` add to `known`, filled up with zeros."""
    columns = divide_or_zero(columns, jnp.linalg.norm(columns, axis=0))
    columns -= matmul(known, _across(known, columns))
    values, rotation = eigh(_across(columns, columns))
    lengths = sqrt_or_zero(jnp.where(values > _DEPENDENT, values, 0))
    return matmul(columns, divide_or_zero(rotation, lengths))
