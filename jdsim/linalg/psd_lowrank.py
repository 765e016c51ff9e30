"""The PSD part of A = XXᵀ - αZZᵀ as a factor B of X's width, exactly and with no n×n array.

In an orthonormal basis of Z, extended by what X adds to it, A is a small matrix WWᵀ - αM.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jdsim.linalg.decompose import eigh, qr, ridged_root
from jdsim.linalg.eigenpairs import (
    Eigenpairs,
    resolve_directly,
    resolve_iteratively,
    top_eigenpairs,
)
from jdsim.linalg.forms import Dense, Factor, Form, inner
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.products import dot, matmul, outer
from jdsim.linalg.regression import slope
from jdsim.linalg.routes import worth_iterating


class InputBasis(NamedTuple):
    """Two orthonormal bases of Z: ZZᵀ is `moments` in `q @ mix`, and diagonal in `q @ rotation`.

    Wide inputs are diagonalised at once, in `q` itself. Under `jit`, the parts that no layer needs
    are never computed.
    """

    q: Float[Array, "n k"]
    spectrum: Float[Array, " k"]
    rotation: Float[Array, "k k"] | None = None
    moments: Float[Array, "k k"] | None = None
    mix: Float[Array, "k k"] | None = None


def input_basis(k0: Form) -> InputBasis:
    k0 = jax.lax.stop_gradient(k0)
    if isinstance(k0, Dense):
        spectrum, q = eigh(k0.matrix)
        return InputBasis(q, jnp.maximum(spectrum, 0))
    # Pixels are too ill-conditioned for the eigenvectors of ZᵀZ to give an orthonormal basis.
    q, mix, r = qr(k0.left)
    moments = outer(r)
    spectrum, vectors = eigh(moments)
    return InputBasis(q, jnp.maximum(spectrum, 0), matmul(mix, vectors), moments, mix)


class _Frame(NamedTuple):
    """The orthonormal columns [q @ rotation, rest root⁻ᵀ], which are applied but never formed."""

    q: Float[Array, "n k"]
    rotation: Float[Array, "k k"] | None
    rest: Float[Array, "n p"] | None
    root: Float[Array, "p p"] | None

    def lift(self, coordinates: Float[Array, "m j"]) -> Float[Array, "n j"]:
        head, tail = jnp.split(coordinates, [self.q.shape[1]])
        lifted = matmul(self.q, head if self.rotation is None else matmul(self.rotation, head))
        if self.rest is None or self.root is None:
            return lifted
        return lifted + matmul(self.rest, solve_triangular(self.root, tail, lower=True, trans="T"))

    def coordinates(self, a: Float[Array, "n j"]) -> Float[Array, "m j"]:
        head = matmul(self.q.T, a)
        head = head if self.rotation is None else matmul(self.rotation.T, head)
        if self.rest is None or self.root is None:
            return head
        return jnp.vstack([head, solve_triangular(self.root, matmul(self.rest.T, a), lower=True)])


def _express(
    x: Float[Array, "n p"], q: Float[Array, "n k"], rotation: Float[Array, "k k"] | None
) -> tuple[_Frame, Float[Array, "m p"]]:
    """A frame that spans Q and X, and X's coordinates W in it."""
    frame = _Frame(q, rotation, None, None)
    head = frame.coordinates(x)
    if rotation is None:
        return frame, head
    # Moments are accurate enough here, unlike for Z: all of the rest survives the projection.
    rest = x - frame.lift(head)
    root = ridged_root(outer(rest.T))
    return _Frame(q, rotation, rest, root), jnp.vstack([head, root.T])


class _Solution(NamedTuple):
    """All eigenpairs of the small matrix, or the top p of WWᵀ - diag(d) if `d` is there."""

    frame: _Frame
    w: Float[Array, "m p"]
    d: Float[Array, " m"] | None
    pairs: Eigenpairs


def _solve(x: Float[Array, "n p"], basis: InputBasis) -> tuple[_Solution, Float[Array, ""]]:
    """The small problem solved, and ‖XXᵀ‖²."""
    (n, p), k = x.shape, len(basis.spectrum)
    chex.assert_shape(basis.q, (n, k))
    extra = p if k < n else 0
    if worth_iterating(k + extra, p):
        frame, w = _express(x, basis.q, basis.rotation)
        explained = jnp.sum(basis.spectrum * jnp.sum(w[:k] ** 2, axis=1))
        alpha = divide_or_zero(explained, jnp.sum(basis.spectrum**2))
        d = jnp.pad(alpha * basis.spectrum, (0, extra))
        moments = outer(w.T)
        return _Solution(frame, w, d, top_eigenpairs(w, d)), dot(moments, moments)
    frame, w = _express(x, basis.q, basis.mix)
    gram = outer(w)
    input_gram = jnp.diag(basis.spectrum) if basis.moments is None else basis.moments
    input_gram = jnp.pad(input_gram, (0, extra))
    pairs = Eigenpairs(*eigh(gram - slope(Dense(gram), Dense(input_gram)) * input_gram))
    return _Solution(frame, w, None, pairs), dot(gram, gram)


@jax.custom_vjp
def positive_factor(
    x: Float[Array, "n p"], k0: Form, basis: InputBasis
) -> tuple[Float[Array, "n p"], Float[Array, ""]]:
    """B with BBᵀ = A⁺, and ‖XXᵀ‖² to judge it by, which carries no gradient.

    B is unique only up to rotation, so it has a gradient only through functions of BBᵀ.
    """
    return _forward(x, k0, basis)[0]


def _forward(x: Float[Array, "n p"], k0: Form, basis: InputBasis) -> tuple[tuple, tuple]:
    solution, source = _solve(x, basis)
    values, vectors = solution.pairs.top(x.shape[1])
    factor = solution.frame.lift(vectors * sqrt_or_zero(values))
    return (factor, source), (x, k0, solution, factor)


def _backward(saved: tuple, cotangents: tuple[Array, Array]) -> tuple[Array, Form, None]:
    """Ā = V(VᵀGV)Vᵀ + VYᵀ + YVᵀ with yᵢ = λᵢ(λᵢ - A)⁻¹(I - VVᵀ)Gvᵢ, for the cotangent G of A⁺."""
    x, k0, (frame, w, d, pairs), factor = saved
    top = pairs.top(x.shape[1])
    inverse_roots = divide_or_zero(1.0, sqrt_or_zero(top.values))
    v, gv = factor * inverse_roots, cotangents[0] * inverse_roots / 2
    vectors = jnp.where(inverse_roots > 0, top.vectors, 0)

    g = frame.coordinates(gv)
    along = matmul(vectors, matmul(vectors.T, g))
    across = (
        resolve_directly(pairs, top.values, g - along)
        if d is None
        else resolve_iteratively(w, d, pairs, g)
    )
    # A is zero outside the frame, so there yᵢ is Gvᵢ itself.
    cotangent = Factor(v, 2 * gv + frame.lift(along + 2 * (across - g)))

    def pairing(x: Float[Array, "n p"], k0: Form) -> Float[Array, ""]:
        k = Factor(x)
        return inner(cotangent, k) - slope(k, k0) * inner(cotangent, k0)

    x_bar, k0_bar = jax.grad(pairing, argnums=(0, 1))(x, k0)
    return x_bar, k0_bar, None


positive_factor.defvjp(_forward, _backward)
