"""The PSD part of a dense matrix from matrix products alone, by a Newton-Schulz sign iteration.

A⁺ = A (I + sign A) / 2. The iteration leaves the signs of the smallest eigenvalues short of ±1,
which moves A⁺ by less than those eigenvalues. A second pass runs only if that is too much.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.guards import divide_or_zero, eps, redo_if, sqrt_or_zero
from jdsim.linalg.normalize import unit_scale
from jdsim.linalg.products import dot, square_matmul
from jdsim.linalg.stacks import in_cached_chunks

Matrix = Float[Array, "n n"]
State = TypeVar("State")

# The first pass finds the sign of each eigenvalue down to this share of the norm.
_FLOOR = 1e-4
# It may leave an error of this many roundings of A⁺, which is 1e-5 in float32.
_MAX_ERROR = 60
# The optimal step sends the largest eigenvalue to nearly zero, where rounding could flip it.
_CUSHION = 0.03


def _gains(floor: float, tolerance: float) -> list[float]:
    """Gains g whose steps x → 1.5gx - 0.5(gx)³ take all of [floor, 1] near 1 (Chen and Chow)."""
    gains = []
    while 1 - floor > tolerance:
        low = max(floor, _CUSHION)
        gain = math.sqrt(3 / (1 + low + low**2))
        floor = 1.5 * gain * floor - 0.5 * (gain * floor) ** 3
        gains.append(gain)
    return gains


def _iterate(step: Callable, state: State, *, again: bool) -> State:
    """One pass of `step(state, a, b)` for x → ax + bx³: the first, or the one that may follow."""
    like = jax.tree.leaves(state)[0]
    floor = eps(like) / _FLOOR if again else _FLOOR
    gains = jnp.asarray(_gains(floor, 16 * eps(like)), like.dtype)

    def once(state: State, coefficients: tuple[Array, Array]) -> tuple[State, None]:
        state = step(state, *coefficients)
        # The second pass magnifies rounding to the size of the signs, so it must stay symmetric.
        return jax.tree.map(_symmetric, state) if again else state, None

    return jax.lax.scan(once, state, (1.5 * gains, -0.5 * gains**3))[0]


def _step(x: Matrix, a: Array, b: Array) -> Matrix:
    return square_matmul(x, a * _identity(x) + b * square_matmul(x, x))


def _step_with_tangent(state: tuple[Matrix, Matrix], a: Array, b: Array) -> tuple[Matrix, Matrix]:
    """The symmetric part of x (2xt + tx) is the derivative of x³, in two products."""
    x, t = state
    half = square_matmul(x, t)
    return _step(x, a, b), _symmetric(a * t + b * square_matmul(x, 2 * half + half.T))


def _identity(like: Matrix) -> Matrix:
    return jnp.eye(len(like), dtype=like.dtype)


def _symmetric(a: Matrix) -> Matrix:
    return (a + a.T) / 2


@jax.custom_vjp
def project(a: Matrix) -> Matrix:
    """The symmetric matrix `a` without its negative eigenvalues."""
    return _forward(a)[0]


@in_cached_chunks
def _forward(a: Matrix) -> tuple[Matrix, tuple[Matrix, Bool[Array, ""]]]:
    scale = unit_scale(a)
    norm = sqrt_or_zero(dot(a * scale, a * scale))
    a = a * scale * divide_or_zero(1.0, norm)

    def projections(sign: Matrix) -> tuple[Matrix, Matrix]:
        """`a` projected onto the signs that are 1, from one side and from both."""
        projector = (_identity(a) + sign) / 2
        once = square_matmul(projector, a)
        return once, square_matmul(once, projector)

    def second_pass(state: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        sign = _iterate(_step, _symmetric(state[0]), again=True)
        # The larger part leaks into the smaller only to second order, so find the smaller.
        is_smaller = size < 0.5
        _, smaller = projections(jnp.where(is_smaller, sign, -sign))
        return sign, jnp.where(is_smaller, smaller, a - smaller)

    once, twice = projections(sign := _iterate(_step, a, again=False))
    # A true projection would change nothing the second time.
    error, size = once - twice, dot(once, once)
    is_coarse = dot(error, error) > (_MAX_ERROR * eps(a)) ** 2 * size
    # Debiasing takes a huge row away, and the score then rests on the small eigenvalues.
    is_coarse |= 4 * jnp.diagonal(once).max() ** 2 > size
    _, positive = redo_if(is_coarse, second_pass, (sign, once))
    return _symmetric(positive) * (norm / scale), (a, is_coarse)


@in_cached_chunks
def _backward(saved: tuple[Matrix, Bool[Array, ""]], cotangent: Matrix) -> tuple[Matrix]:
    """The derivative of A sign A along G is sym(G sign A), plus that of sign A along sym(AG).

    Multiplying by A first keeps the tangent small, where dividing by small gaps first would not.
    The derivative is its own transpose, so forward mode serves, and no iterate is stored.
    """
    (a, is_coarse), g = saved, _symmetric(cotangent)
    run = partial(_iterate, _step_with_tangent)
    state = run((a, _symmetric(square_matmul(a, g))), again=False)
    sign, change = redo_if(is_coarse, partial(run, again=True), state)
    return ((g + _symmetric(square_matmul(sign, g)) + change) / 2,)


project.defvjp(_forward, _backward)
