"""What the regression needs beyond the paper: several confounders, an intercept, and factors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.decompose import unbatched_on_cpu
from jdsim.linalg.forms import Dense, Factor, Form, densify, inner
from jdsim.linalg.guards import above_noise, divide_or_zero, eps, sqrt_or_zero
from jdsim.linalg.normalize import Flag, Mask, count_rows, keep_pairs
from jdsim.linalg.products import dot, matmul, outer

_RIDGE = 1e-3
# A confounder is left out if others explain all but this many roundings of its squared norm.
_DEPENDENT_ROUNDINGS = 32
_MAX_PIVOTS_EACH = 20


class Regression(NamedTuple):
    """A layer's matrix and its confounders', before any centring that the fit applies."""

    k: Form
    members: Sequence[Form]
    # What the fit regresses on: the one member, or the fitted mixture of several.
    k0: Form
    # The weight of each member in that mixture.
    weights: Float[Array, " members"]
    # Whether the matrices are folded triangles of distances, and not Grams.
    is_triangle: bool
    intercept: bool
    u_centered: bool
    # The squared norm of what the score rests on, and the share that a projection dropped.
    kept: Float[Array, ""]
    dropped_mass: Float[Array, ""] | float
    usable: Flag


def fitted_mixture(
    k: Form, confounder: Any, as_fitted: Callable[[Form], Form], *, non_negative: bool
) -> tuple[Form, Float[Array, " members"]]:
    """The one matrix to regress `k` on, and each member's weight in it.

    Of several `Confounders` that is their fitted sum, on which the slope is 1. So all routes take
    it as they take a single one. `as_fitted` applies the centring that the fit has.
    """
    if isinstance(confounder, Form):
        return confounder, jnp.ones(1)
    members = confounder.members
    weights = _slopes(as_fitted(k), list(map(as_fitted, members)), non_negative=non_negative)
    return _mixture(members, weights), weights


def _slopes(k: Form, members: Sequence[Form], *, non_negative: bool) -> Float[Array, " m"]:
    """The least-squares weight of each member. It is 0 for one that adds nothing to the others."""
    count = len(members)
    upper = {(i, j): inner(members[i], members[j]) for j in range(count) for i in range(j + 1)}
    moments = jnp.array([[upper[min(i, j), max(i, j)] for j in range(count)] for i in range(count)])
    scale = divide_or_zero(1.0, sqrt_or_zero(jnp.diagonal(moments)))
    moments = moments * scale * scale[:, None]
    target = jnp.array([inner(k, member) for member in members]) * scale
    used = _positive_set(moments, target) if non_negative else jnp.ones(count, bool)
    weights = _solve_on(used, moments, target) * scale
    return jnp.maximum(weights, 0) if non_negative else weights


def _solve_on(
    used: Bool[Array, " m"], moments: Float[Array, "m m"], target: Float[Array, " m"]
) -> Float[Array, " m"]:
    """Gauss-Jordan elimination over the `used` members, except those that depend on others."""

    def eliminate(rows: Array, i: Array) -> tuple[Array, Array]:
        is_pivot = used[i] & (rows[i, i] > _DEPENDENT_ROUNDINGS * eps(rows))
        pivot_row = rows[i] / jnp.where(is_pivot, rows[i, i], 1)
        reduced = (rows - rows[:, i, None] * pivot_row).at[i].set(pivot_row)
        return jnp.where(is_pivot, reduced, rows), is_pivot

    start = jnp.column_stack([moments, target])
    rows, solved = jax.lax.scan(eliminate, start, jnp.arange(len(target)))
    return jnp.where(solved, rows[:, -1], 0)


def _positive_set(moments: Float[Array, "m m"], target: Float[Array, " m"]) -> Bool[Array, " m"]:
    """The members that non-negative least squares uses, by Murty's least-index pivoting."""
    moments, target = jax.lax.stop_gradient((moments, target))
    tolerance = 4 * eps(target) * jnp.abs(target).max()

    def pivot(state: tuple) -> tuple:
        steps, used, _ = state
        weights = _solve_on(used, moments, target)
        wrong = jnp.where(used, weights < 0, target - (moments * weights).sum(1) > tolerance)
        return steps + 1, used ^ (wrong & (wrong.cumsum() == 1)), wrong.any()

    start = 0, target > tolerance, tolerance > 0
    limit = _MAX_PIVOTS_EACH * len(target)
    return jax.lax.while_loop(lambda state: state[2] & (state[0] < limit), pivot, start)[1]


def _mixture(members: Sequence[Form], weights: Float[Array, " m"]) -> Form:
    """The weighted sum. It is a factor if all members are, with fewer than n columns in all."""
    factors = [member.left for member in members if isinstance(member, Factor)]
    if len(factors) == len(members) and sum(z.shape[1] for z in factors) < len(factors[0]):
        roots = sqrt_or_zero(weights)
        return Factor(jnp.hstack([root * z for root, z in zip(roots, factors, strict=True)]))
    terms = [weight * densify(member) for weight, member in zip(weights, members, strict=True)]
    return Dense(sum(terms[1:], start=terms[0]))


def subtract_mean(k: Float[Array, "i j"], mask: Mask = None) -> Float[Array, "i j"]:
    count = float(k.size) if mask is None else jnp.maximum(count_rows(k, mask), 1) ** 2
    return keep_pairs(k - k.sum(1).sum() / count, mask)


def varies(k: Float[Array, "i j"], mask: Mask = None) -> Bool[Array, ""]:
    """Whether the entries differ by more than rounding."""
    deviations = subtract_mean(k, mask)
    return above_noise(dot(deviations, deviations), dot(k, k))


def regressor(k0: Float[Array, "i j"], intercept: bool, mask: Mask = None) -> Float[Array, "i j"]:
    """What a fit sees of `k0`. With an intercept that is nothing, if `k0` is constant."""
    return jnp.where(varies(k0, mask), subtract_mean(k0, mask), 0) if intercept else k0


def subtract(k: Form, alpha: Float[Array, ""], k0: Form) -> Form:
    """K - αK⁰, which stays a factor if both are."""
    if isinstance(k, Factor) and isinstance(k0, Factor):
        return _subtract_factors(k, alpha, k0)
    return Dense(densify(k) - alpha * densify(k0))


def _subtract_factors(k: Factor, alpha: Float[Array, ""], k0: Factor) -> Factor:
    """XXᵀ - αZZᵀ as a factor, in O(n(p + p₀)²).

    For any C it equals Z(XCᵀ - αZ)ᵀ + (X - ZC)Xᵀ. With X ≈ ZC both terms shrink as the residual
    does, where XXᵀ and αZZᵀ would cancel only inside the score, at twice the loss of digits.
    """
    is_plain = k.removed is None or k0.removed is None
    x, z = k.left, k0.left
    moments = outer(z.T)
    norm = sqrt_or_zero(dot(moments, moments))
    ridged = moments + jnp.where(norm > 0, _RIDGE * norm, 1) * jnp.eye(len(moments), dtype=z.dtype)
    ridged, target = jax.lax.stop_gradient((ridged, matmul(z.T, x)))
    c = unbatched_on_cpu(partial(jax.scipy.linalg.solve, assume_a="pos"), ridged, target)
    if not is_plain:
        # A fit would spread an outlier of x over all rows, where U-centring could not drop it.
        c = jnp.where(k.spiky & ~k0.spiky, 0, c)  # type: ignore[operator]
    return Factor(
        left=jnp.hstack([z, x - matmul(z, c)]),
        right=jnp.hstack([matmul(x, c.T) - alpha * z, x]),
        removed=None if is_plain else k.removed - alpha * k0.removed,  # type: ignore[operator]
        spiky=None if is_plain else k.spiky | k0.spiky,  # type: ignore[operator]
    )
