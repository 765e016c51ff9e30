"""Regress the input's matrix out of a representation's (Cui et al. 2022, Eq. 3 and 5)."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.decompose import unbatched_on_cpu
from jdsim.linalg.forms import Dense, Factor, Form, inner, squared_norm
from jdsim.linalg.guards import above_noise, divide_or_zero, sqrt_or_zero
from jdsim.linalg.normalize import Mask, count_rows, keep_pairs
from jdsim.linalg.products import dot, matmul, outer

_RIDGE = 1e-3


def slope(k: Form, k0: Form) -> Float[Array, ""]:
    """The least-squares alpha of Eq. 5, or 0 if `k0` is zero."""
    return divide_or_zero(inner(k, k0), squared_norm(k0))


def subtract_mean(k: Float[Array, "i j"], mask: Mask = None) -> Float[Array, "i j"]:
    count = float(k.size) if mask is None else jnp.maximum(count_rows(k, mask), 1) ** 2
    return keep_pairs(k - k.sum(1).sum() / count, mask)


def varies(k: Float[Array, "i j"], mask: Mask = None) -> Bool[Array, ""]:
    """Whether the entries differ by more than rounding."""
    deviations = subtract_mean(k, mask)
    return above_noise(dot(deviations, deviations), dot(k, k))


def residual(
    k: Float[Array, "i j"], k0: Float[Array, "i j"], *, intercept: bool = False, mask: Mask = None
) -> Float[Array, "i j"]:
    """`k - alpha * k0`, less a fitted constant if there is an intercept."""
    if intercept:
        k0 = jnp.where(varies(k0, mask), subtract_mean(k0, mask), 0)
        k = subtract_mean(k, mask)
    return k - slope(Dense(k), Dense(k0)) * k0


def factored_residual(k: Factor, k0: Factor) -> Factor:
    """XXᵀ - αZZᵀ as a factor, in O(n(p + p₀)²).

    For any C it equals Z(XCᵀ - αZ)ᵀ + (X - ZC)Xᵀ. With X ≈ ZC both terms shrink as the residual
    does, where XXᵀ and αZZᵀ would cancel only inside the score, at twice the loss of digits.
    """
    x, z, alpha = k.left, k0.left, slope(k, k0)
    moments = outer(z.T)
    norm = sqrt_or_zero(dot(moments, moments))
    ridged = moments + jnp.where(norm > 0, _RIDGE * norm, 1) * jnp.eye(len(moments), dtype=z.dtype)
    ridged, target = jax.lax.stop_gradient((ridged, matmul(z.T, x)))
    c = unbatched_on_cpu(partial(jax.scipy.linalg.solve, assume_a="pos"), ridged, target)
    return Factor(
        left=jnp.hstack([z, x - matmul(z, c)]),
        right=jnp.hstack([matmul(x, c.T) - alpha * z, x]),
        removed=None if k.removed is None or k0.removed is None else k.removed - alpha * k0.removed,
    )
