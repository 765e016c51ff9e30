"""The PSD part of a dense matrix from matrix products alone, by a Newton-Schulz sign iteration."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.guards import divide_or_zero, eps, redo_if, sqrt_or_zero
from jdsim.linalg.normalize import unit_scale
from jdsim.linalg.products import dot, square_matmul

# Eigenvalues below this share of the largest stay unresolved after the first pass.
_FIRST_PASS_FLOOR = 2e-5
# They can be ignored while the PSD part keeps this share of the matrix.
_MIN_KEPT = 0.05
# The optimal step sends the largest eigenvalue to nearly zero, where rounding could flip it.
_CUSHION = 0.03
# Eigenvalues up to this many roundings of the largest are those of the null space.
_NULL_ROUNDINGS = 0.5
# The gradient treats eigenvalues over this share of the largest apart from the others.
_LARGE = 0.1
_FILTER_FLOOR = 0.3


def _gains(floor: float, tolerance: float) -> list[float]:
    """Gains g whose steps x → 1.5gx - 0.5(gx)³ take all of [floor, 1] near 1 (Chen and Chow)."""
    gains = []
    while 1 - floor > tolerance:
        low = max(floor, _CUSHION)
        gain = math.sqrt(3 / (1 + low + low**2))
        floor = 1.5 * gain * floor - 0.5 * (gain * floor) ** 3
        gains.append(gain)
    return gains


def _sharpen(x: Float[Array, "n n"], floor: float) -> Float[Array, "n n"]:
    """Send each eigenvalue of size between `floor` and 1 to its sign."""

    def step(x: Float[Array, "n n"], gain: Float[Array, ""]) -> tuple[Float[Array, "n n"], None]:
        x = 1.5 * gain * x - 0.5 * gain**3 * square_matmul(x, square_matmul(x, x))
        return (x + x.T) / 2, None

    return jax.lax.scan(step, x, jnp.asarray(_gains(floor, 8 * eps(x)), x.dtype))[0]


def _shrink(a: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Float[Array, "1 1"]]:
    """`a` divided by an upper bound on its eigenvalues, ‖A²‖^½, and that bound."""
    scale = unit_scale(a)
    square = square_matmul(a * scale, a * scale)
    bound = sqrt_or_zero(sqrt_or_zero(dot(square, square)))
    return a * scale * divide_or_zero(1.0, bound), bound / scale


def _projector(sign: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return (jnp.eye(len(sign), dtype=sign.dtype) + sign) / 2


@jax.custom_vjp
def project(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The symmetric matrix `a` without its negative eigenvalues."""
    return _forward(a)[0]


def _forward(a: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    a, bound = _shrink(a)

    def resolve(x: Float[Array, "n n"], floor: float) -> tuple[Array, Array]:
        sign = _sharpen(x, floor)
        # PAP rather than AP: large negative eigenvalues then leak in only to second order.
        return sign, square_matmul(_projector(sign), square_matmul(a, _projector(sign)))

    sign, positive = resolve(a, _FIRST_PASS_FLOOR)
    # Whoever asks for float64 wants the small eigenvalues too.
    too_coarse = (dot(positive, positive) < _MIN_KEPT**2) | (a.dtype == jnp.float64)
    _, positive = redo_if(
        too_coarse, lambda state: resolve(state[0], eps(a) / _FIRST_PASS_FLOOR), (sign, positive)
    )
    return (positive + positive.T) / 2 * bound, a


def _backward(a: Float[Array, "n n"], cotangent: Float[Array, "n n"]) -> tuple[Float[Array, "n n"]]:
    """The projection's derivative is its own transpose, so forward mode serves, and stores nothing.

    Between small eigenvalues the derivative divides by their gaps, which would magnify the rounding
    of the large ones. So the small ones are split off, and treated at their own scale.
    """
    (_, small), (of_large, moved) = jax.jvp(_split, (a,), ((cotangent + cotangent.T) / 2,))
    return (of_large + _derivative(small / _LARGE, moved),)


def _split(a: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """The PSD part of `a` as that of its large eigenvalues, and a rest that is yet to be projected.

    With a filter f from 0 to 1, λ⁺ = (1 - f³)λ⁺ + (f³λ)⁺. So the filter need not be sharp.
    """
    rough = _sharpen(a, _LARGE)
    identity = jnp.eye(len(a), dtype=a.dtype)
    low_pass = _projector(_sharpen(identity - 2 * square_matmul(rough, rough), _FILTER_FLOOR))
    # The first product rounds at the scale of `a`. Filtering its result on both sides keeps that
    # rounding out of the directions of the large eigenvalues.
    small = square_matmul(low_pass, square_matmul(square_matmul(low_pass, a), low_pass))
    small = (small + small.T) / 2
    large = square_matmul(_projector(_sharpen(rough, _FILTER_FLOOR)), a - small)
    return (large + large.T) / 2, small


def _derivative(a: Float[Array, "n n"], tangent: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The Daleckii-Krein rule, from the projector P onto the positive eigenvectors.

    It keeps PGP, and weighs what joins λᵢ > 0 to λⱼ ≤ 0 by λᵢ / (λᵢ - λⱼ). P's own derivative
    divides by that gap.
    """

    def projector(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
        # The shift makes the null space count as negative, where it would never converge.
        shift = _NULL_ROUNDINGS * eps(a) / _LARGE
        shifted = (a - shift * jnp.eye(len(a), dtype=a.dtype)) / (1 + shift)
        return _projector(_sharpen(shifted, shift / 8))

    p = projector(a)
    rows = square_matmul(p, tangent)
    within = square_matmul(rows, p)
    across = square_matmul(a, rows - within)
    return within + jax.jvp(projector, (a,), (across + across.T,))[1]


project.defvjp(_forward, _backward)
