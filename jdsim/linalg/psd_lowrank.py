"""The PSD part of A = XXᵀ - αZZᵀ as a factor B of X's width, exactly and with no n×n array.

In an orthonormal basis of Z, extended by what X adds to it, A is a small matrix WWᵀ - αM.
"""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg import psd_polynomial
from jdsim.linalg.decompose import Reflections, eigh, qr, ridged_root, solve_triangular
from jdsim.linalg.eigenpairs import (
    Eigenpairs,
    resolve_directly,
    resolve_iteratively,
    top_eigenpairs,
)
from jdsim.linalg.forms import Dense, Diagonal, Factor, Form, densify, inner
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.leading import orthonormal
from jdsim.linalg.products import matmul, outer
from jdsim.linalg.routes import Solver


class InputBasis(NamedTuple):
    """ZZᵀ is `moments` in the first k columns of `q`, and diagonal in those times `rotation`.

    Wide inputs have no `q`, and either their eigenvectors or their whole Gram as `moments`. Under
    `jit`, the parts that no layer needs are never computed.
    """

    spectrum: Float[Array, " k"] | None
    rotation: Float[Array, "k k"] | None
    q: Reflections | None
    moments: Float[Array, "k k"] | None


def input_basis(k0: Form, solver: Solver | None) -> InputBasis:
    k0 = jax.lax.stop_gradient(k0)
    q = moments = None
    if isinstance(k0, Factor):
        # Pixels are too ill-conditioned for a basis built from ZᵀZ to be orthonormal.
        q, r = qr(k0.left)
        moments = outer(r)
    gram = densify(k0) if moments is None else moments
    if solver == "polynomial":
        return InputBasis(None, None, q, gram)
    spectrum, rotation = eigh(gram)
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


class Small(NamedTuple):
    """XXᵀ and ZZᵀ in a frame: each in the form that the solver takes."""

    frame: _Frame
    k: Form
    k0: Dense | Diagonal


def in_basis(k: Factor, basis: InputBasis, solver: Solver) -> Small:
    """Both matrices in a frame of m = p + p₀ columns, or n on wide inputs. It has no gradient."""
    x = jax.lax.stop_gradient(k.left)
    added = 0, 0 if basis.q is None else x.shape[1]
    if solver == "iteration" and basis.spectrum is not None:
        frame, w = _express(x, basis.q, basis.rotation)
        return Small(frame, Factor(w), Diagonal(jnp.pad(basis.spectrum, added)))
    frame, w = _express(x, basis.q, basis.rotation if basis.q is None else None)
    input_gram = jnp.diag(cast(Array, basis.spectrum)) if basis.moments is None else basis.moments
    gram = Factor(w) if solver == "polynomial" else Dense(outer(w))
    return Small(frame, gram, Dense(jnp.pad(input_gram, added)))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def positive_part(
    solver: Solver, k: Factor, alpha: Float[Array, ""], k0: Form, small: Small
) -> Factor:
    """B with BBᵀ = A⁺. It is unique only up to rotation, so only BBᵀ has a gradient.

    Its columns are principal axes, unless the solver is the polynomial.
    """
    if solver != "polynomial":
        return _forward(solver, k, alpha, k0, small)[0]
    w, removed = cast(Factor, small.k).left, alpha * cast(Dense, small.k0).matrix
    return Factor(small.frame.lift(_root_by_products(w, removed)))


def _root_by_products(w: Float[Array, "m p"], removed: Float[Array, "m m"]) -> Float[Array, "m p"]:
    """A factor of the PSD part of WWᵀ - `removed`, with no eigh.

    Every positive eigenvector has a part along W, so the PSD part times W spans them all. A second
    product sharpens the weak ones.
    """
    positive = psd_polynomial.project(outer(w) - removed)
    span = jax.lax.fori_loop(0, 2, lambda _, span: orthonormal(matmul(positive, span)), w)
    within = matmul(span.T, matmul(positive, span))
    return matmul(span, ridged_root(within, jnp.diagonal(within).max()))


def _forward(
    _: Solver, k: Factor, alpha: Float[Array, ""], k0: Form, small: Small
) -> tuple[Factor, tuple]:
    """The gradient needs eigenpairs, whatever the solver."""
    if isinstance(small.k0, Diagonal):
        pairs = top_eigenpairs(cast(Factor, small.k).left, alpha * small.k0.entries)
    else:
        pairs = Eigenpairs(*eigh(densify(small.k) - alpha * small.k0.matrix))
    values, vectors = pairs.top(k.left.shape[1])
    factor = small.frame.lift(vectors * sqrt_or_zero(values))
    return Factor(factor), (k, alpha, k0, small, pairs, factor)


def _backward(_: Solver, saved: tuple, of_factor: Factor) -> tuple[Factor, Array, Form, None]:
    """Ā = V(VᵀGV)Vᵀ + VYᵀ + YVᵀ with yᵢ = λᵢ(λᵢ - A)⁻¹(I - VVᵀ)Gvᵢ, for the cotangent G of A⁺."""
    k, alpha, k0, (frame, small_k, small_k0), pairs, factor = saved
    top = pairs.top(factor.shape[1])
    inverse_roots = divide_or_zero(1.0, sqrt_or_zero(top.values))
    v, gv = factor * inverse_roots, of_factor.left * inverse_roots / 2
    vectors = jnp.where(inverse_roots > 0, top.vectors, 0)

    g = frame.coordinates(gv)
    along = matmul(vectors, matmul(vectors.T, g))
    across = (
        resolve_iteratively(small_k.left, alpha * small_k0.entries, pairs, g)
        if isinstance(small_k0, Diagonal)
        else resolve_directly(pairs, top.values, g - along)
    )
    # A is zero outside the frame, so there yᵢ is Gvᵢ itself.
    cotangent = Factor(v, 2 * gv + frame.lift(along + 2 * (across - g)))

    def pairing(k: Factor, alpha: Float[Array, ""], k0: Form) -> Float[Array, ""]:
        return inner(cotangent, k) - alpha * inner(cotangent, k0)

    of_k, of_alpha, of_k0 = jax.grad(pairing, argnums=(0, 1, 2))(k, alpha, k0)
    return of_k, of_alpha, of_k0, None


positive_part.defvjp(_forward, _backward)
