"""The top p eigenpairs of H = WWᵀ - diag(d), for W of shape (m, p) and d ≥ 0, in O(mp²) a round.

No others can be positive. Both iterations here finish with a dense eigh if they do not converge.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.decompose import eigh, unbatched_on_cpu
from jdsim.linalg.guards import divide_or_zero, eps, redo_if
from jdsim.linalg.products import matmul

MAX_ROUNDS = {"float32": 8, "float64": 20}
MAX_SOLVER_STEPS = 60


class Eigenpairs(NamedTuple):
    """Ascending eigenvalues, and their vectors as columns."""

    values: Float[Array, " k"]
    vectors: Float[Array, "m k"]

    def top(self, count: int) -> "Eigenpairs":
        return Eigenpairs(self.values[-count:], self.vectors[:, -count:])


def top_eigenpairs(w: Float[Array, "m p"], d: Float[Array, " m"]) -> Eigenpairs:
    """Rayleigh-Ritz, widened each round by the map v → (λ + d)⁻¹ ∘ WWᵀv that fixes eigenvectors."""
    p = w.shape[1]
    strengths, directions = eigh(matmul(w.T, w))
    norm = jnp.sqrt(jnp.sum(strengths**2))
    floor = eps(w) * jnp.maximum(norm, eps(w))

    def orthonormal(span: Float[Array, "m p"]) -> Float[Array, "m p"]:
        return unbatched_on_cpu(jnp.linalg.qr, span)[0]

    def rayleigh_ritz(q: Float[Array, "m k"]) -> tuple[Eigenpairs, Array, Bool[Array, ""]]:
        """The best pairs in the span of `q`, their corrections, and whether they need those."""
        seen = matmul(w.T, q)
        values, rotation = Eigenpairs(*eigh(matmul(seen.T, seen) - matmul(q.T * d, q))).top(p)
        vectors, image = matmul(q, rotation), matmul(w, matmul(seen, rotation))
        shifted = d[:, None] + jnp.maximum(values, floor)
        squared_residual = (image - (d[:, None] + values) * vectors) ** 2
        kept = jnp.sqrt(jnp.sum(jnp.maximum(values, 0) ** 2))
        # Rounding alone leaves up to half of this.
        allowed = eps(w) * (80 * kept + 3 * norm)
        # Pairs near zero converge slowly, but matter only by how far they may still rise.
        reach = values + jnp.sum(squared_residual / (shifted + allowed), axis=0)
        squared_error = jnp.minimum(squared_residual.sum(0), jnp.maximum(reach, 0) ** 2).sum()
        unconverged = squared_error > allowed**2  # false for NaN, which ends the loop
        return Eigenpairs(values, vectors), image / shifted - vectors, unconverged

    def widen(state: tuple) -> tuple:
        rounds, (_, vectors), corrections, _ = state
        # A QR of the new columns alone takes a third of the time of one of all. It fills up
        # dependent columns with any others, so they lose their part along the vectors again.
        added = _deflate(orthonormal(_deflate(corrections, vectors)), vectors)
        return rounds + 1, *rayleigh_ritz(jnp.hstack([vectors, added]))

    # The eigenpairs of WWᵀ, mapped once, start a round ahead of span(W).
    start = matmul(w, directions) / (d[:, None] + jnp.maximum(strengths, floor))
    _, pairs, _, unconverged = jax.lax.while_loop(
        lambda state: state[-1] & (state[0] < MAX_ROUNDS[w.dtype.name]),
        widen,
        (0, *rayleigh_ritz(orthonormal(start))),
    )
    return redo_if(unconverged, lambda _: _all_eigenpairs(w, d).top(p), pairs)


def _deflate(a: Float[Array, "m p"], vectors: Float[Array, "m p"]) -> Float[Array, "m p"]:
    return a - matmul(vectors, matmul(vectors.T, a))


def _all_eigenpairs(w: Float[Array, "m p"], d: Float[Array, " m"]) -> Eigenpairs:
    return Eigenpairs(*eigh(matmul(w, w.T) - jnp.diag(d)))


def resolve_directly(
    spectrum: Eigenpairs, top: Float[Array, " p"], g: Float[Array, "m p"]
) -> Float[Array, "m p"]:
    """Columns λᵢ(λᵢ - H)⁻¹gᵢ for the eigenvalues `top`, where g has no positive part."""
    values, vectors = spectrum
    top = jnp.maximum(top, 0)
    weights = divide_or_zero(top, top - jnp.minimum(values, 0)[:, None])
    return matmul(vectors, weights * matmul(vectors.T, g))


def resolve_iteratively(
    w: Float[Array, "m p"], d: Float[Array, " m"], pairs: Eigenpairs, g: Float[Array, "m p"]
) -> Float[Array, "m p"]:
    """The same from the top eigenpairs alone, by conjugate gradients, once g is deflated."""
    positive = pairs.values > 0
    vectors = jnp.where(positive, pairs.vectors, 0)
    # An eigenvalue that rounding cannot tell from zero would leave its system singular.
    shifts = jnp.maximum(pairs.values, 30 * eps(w) * jnp.maximum(pairs.values[-1], eps(w)))
    diagonal = d[:, None] + shifts

    def precondition(residual: Float[Array, "m p"]) -> tuple[Array, Float[Array, " p"]]:
        scaled = residual / diagonal
        return _deflate(scaled, vectors), jnp.sum(scaled * residual, axis=0)

    # A column's energy is about what its error adds to the squared error of the gradient.
    allowed = eps(w) * jnp.sum(shifts * jnp.sum(g**2, axis=0))
    finished = allowed / g.shape[1]

    def step(state: tuple) -> tuple:
        steps, solution, residual, direction, energy = state
        image = _deflate(diagonal * direction - matmul(w, matmul(w.T, direction)), vectors)
        # Finished columns stay as they are: another step would divide noise by noise.
        length = divide_or_zero(energy, jnp.sum(direction * image, axis=0)) * (energy > finished)
        residual = residual - length * image
        descent, new_energy = precondition(residual)
        turned = descent + divide_or_zero(new_energy, energy) * direction
        return steps + 1, solution + length * direction, residual, turned, new_energy

    g = _deflate(g, vectors)
    target = g * jnp.where(positive, shifts, 0)
    _, solution, _, _, energy = jax.lax.while_loop(
        lambda state: (state[-1].sum() > allowed) & (state[0] < MAX_SOLVER_STEPS),
        step,
        (0, jnp.zeros_like(target), target, *precondition(target)),
    )
    return redo_if(
        energy.sum() > allowed,
        lambda _: resolve_directly(_all_eigenpairs(w, d), pairs.values, g),
        solution,
    )
