"""The PSD part of A = XXᵀ - αZZᵀ as a factor B of X's width, exactly and with no n×n array.

In an orthonormal basis of Z, extended by what X adds to it, A is a small matrix WWᵀ - αM.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.decompose import Reflections, eigh, qr, ridged_root, solve_triangular
from jdsim.linalg.eigenpairs import (
    Eigenpairs,
    resolve_directly,
    resolve_iteratively,
    top_eigenpairs,
)
from jdsim.linalg.forms import Dense, Factor, Form, densify, inner
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.products import dot, matmul, outer
from jdsim.linalg.regression import slope
from jdsim.linalg.routes import worth_iterating


class InputBasis(NamedTuple):
    """ZZᵀ is `moments` in the first k columns of `q`, and diagonal in those times `rotation`.

    Wide inputs have no `q` or `moments`, and `rotation` holds their eigenvectors. Under `jit`, the
    parts that no layer needs are never computed.
    """

    spectrum: Float[Array, " k"]
    rotation: Float[Array, "k k"]
    q: Reflections | None
    moments: Float[Array, "k k"] | None


def input_basis(k0: Form) -> InputBasis:
    k0 = jax.lax.stop_gradient(k0)
    q = moments = None
    if isinstance(k0, Factor):
        # Pixels are too ill-conditioned for a basis built from ZᵀZ to be orthonormal.
        q, r = qr(k0.left)
        moments = outer(r)
    spectrum, rotation = eigh(densify(k0) if moments is None else moments)
    return InputBasis(jnp.maximum(spectrum, 0), rotation, q, moments)


class _Extension(NamedTuple):
    """What X adds to tall inputs: `rest` in the last columns of `q`, with the basis rest root⁻ᵀ."""

    q: Reflections
    rest: Float[Array, "n-k p"]
    root: Float[Array, "p p"]


class _Frame(NamedTuple):
    """m orthonormal columns that span Z and X, which are applied but never formed."""

    rotation: Float[Array, "k k"] | None
    extension: _Extension | None

    def lift(self, coordinates: Float[Array, "m j"]) -> Float[Array, "n j"]:
        added = 0 if self.extension is None else len(self.extension.root)
        head, tail = jnp.split(coordinates, [len(coordinates) - added])
        head = head if self.rotation is None else matmul(self.rotation, head)
        if self.extension is None:
            return head
        q, rest, root = self.extension
        tail = matmul(rest, solve_triangular(root, tail, lower=True, trans="T"))
        return q.apply(jnp.vstack([head, tail]))

    def coordinates(self, a: Float[Array, "n j"]) -> Float[Array, "m j"]:
        if self.extension is None:
            return self.rotate(a)
        q, rest, root = self.extension
        head, tail = jnp.split(q.apply(a, transpose=True), [len(q.rows)])
        tail = solve_triangular(root, matmul(rest.T, tail), lower=True)
        return jnp.vstack([self.rotate(head), tail])

    def rotate(self, head: Float[Array, "k j"]) -> Float[Array, "k j"]:
        return head if self.rotation is None else matmul(self.rotation.T, head)


def _express(
    x: Float[Array, "n p"], q: Reflections | None, rotation: Float[Array, "k k"] | None
) -> tuple[_Frame, Float[Array, "m p"]]:
    """A frame, and X's coordinates W in it."""
    if q is None:
        frame = _Frame(rotation, None)
        return frame, frame.rotate(x)
    head, rest = jnp.split(q.apply(x, transpose=True), [len(q.rows)])
    # Moments are accurate enough here, unlike for Z: all of the rest survives the projection.
    root = ridged_root(outer(rest.T))
    frame = _Frame(rotation, _Extension(q, rest, root))
    return frame, jnp.vstack([frame.rotate(head), root.T])


class _Solution(NamedTuple):
    """All eigenpairs of the small matrix, or the top p of WWᵀ - diag(d) if `d` is there."""

    frame: _Frame
    w: Float[Array, "m p"]
    d: Float[Array, " m"] | None
    pairs: Eigenpairs


def _solve(x: Float[Array, "n p"], basis: InputBasis) -> tuple[_Solution, Float[Array, ""]]:
    """The small problem solved, and ‖XXᵀ‖²."""
    (n, p), k = x.shape, len(basis.spectrum)
    chex.assert_shape(basis.rotation, (k, k))
    extra = p if k < n else 0
    if worth_iterating(k + extra, p):
        frame, w = _express(x, basis.q, basis.rotation)
        explained = jnp.sum(basis.spectrum * jnp.sum(w[:k] ** 2, axis=1))
        alpha = divide_or_zero(explained, jnp.sum(basis.spectrum**2))
        d = jnp.pad(alpha * basis.spectrum, (0, extra))
        moments = outer(w.T)
        return _Solution(frame, w, d, top_eigenpairs(w, d)), dot(moments, moments)
    frame, w = _express(x, basis.q, basis.rotation if basis.q is None else None)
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
