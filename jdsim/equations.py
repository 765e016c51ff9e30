"""The method of Cui et al. (2022): Eq. 3 to 12, in the paper's order and with its names.

K is a layer's matrix over the n examples, its Gram or its distances, and K⁰ is the inputs'. Each is
a `Form`: dense, or a factor that stands for it. Eq. 3 to 8 concern one layer alone, and so does the
norm in Eq. 10. That leaves one inner product for each pair of layers.

Debiased dCKA is jdsim's own. On few rows a Gram is mostly its diagonal, and all diagonals are
alike, so it keeps them out of the slope and out of the score. With U for U-centring:

1. α = max(0, ⟨U(K), U(K⁰)⟩ / ⟨U(K⁰), U(K⁰)⟩), which is `debiased_slope`.
2. A⁺ is the `positive_part` of the `residual` K - αK⁰, on the ordinary centred Grams.
3. The score is the `alignment` of the two U(A⁺), from `centered(debiased=True)`.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg import psd_eigh, psd_lowrank, psd_polynomial
from jdsim.linalg.centering import double_center, u_center
from jdsim.linalg.forms import Dense, Diagonal, Factor, Form, Normed, densify, inner, squared_norm
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero, with_gradient_of
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.psd_lowrank import InputBasis
from jdsim.linalg.ranks import ranks
from jdsim.linalg.regression import subtract
from jdsim.linalg.routes import Solver, platform

Scalar = Float[Array, ""]
Matrix = Float[Array, "n n"]


def residual(k: Form, k0: Form, alpha: Scalar | None = None) -> Form:
    """Eq. 3: dK = K - αK⁰, what the inputs leave unexplained. By default α is their `slope`."""
    return subtract(k, slope(k, k0) if alpha is None else alpha, k0)


def slope(k: Form, k0: Form | Diagonal) -> Scalar:
    """Eq. 4 and 5: the least-squares α = ⟨K⁰, K⟩ / ⟨K⁰, K⁰⟩, or 0 if K⁰ is zero."""
    return divide_or_zero(inner(k, k0), squared_norm(k0))


def debiased_slope(k: Form, u0: Normed, mask: Mask) -> Scalar:
    """The slope of U(K) on `u0`, which is U(K⁰), or 0 if that is negative.

    Adding K⁰ would give the projection directions that the layer does not have.
    """
    return jnp.maximum(inner(u_center(k, mask), u0.form) * u0.weight**2, 0)


def positive_part(dk: Matrix, solver: Solver, rank: int) -> Matrix:
    """Eq. 7: QΛ₊Qᵀ, which is dK without its negative eigenvalues. At most `rank` are positive."""
    by_eigh = partial(psd_eigh.project, rank=rank)
    solvers: dict[str, Callable] = {"eigh": by_eigh, "polynomial": psd_polynomial.project}
    if solver != "auto":
        return solvers[solver](dk)
    # Left until lowering, so that a program which is exported for another platform suits that one.
    on_cpu, elsewhere = (
        solvers["polynomial" if len(dk) <= platform(name).max_polynomial_rows else "eigh"]
        for name in ("cpu", "gpu")
    )
    if on_cpu is elsewhere:
        return on_cpu(dk)
    return jax.lax.platform_dependent(dk, cpu=on_cpu, default=elsewhere)


def positive_residual(
    k: Factor, k0: Form, basis: InputBasis, solver: Solver, alpha: Scalar | None = None
) -> tuple[Factor, Scalar]:
    """Eq. 3 to 7 with no n×n array: QΛ₊Qᵀ as a factor of the layer's width, and ‖K‖².

    A change of basis keeps inner products and eigenvalues, and makes both matrices small.
    """
    small = psd_lowrank.in_basis(k, basis, solver)
    if alpha is None:
        alpha = with_gradient_of(slope(small.k, small.k0), slope(k, k0))
    return psd_lowrank.positive_part(solver, k, alpha, k0, small), squared_norm(small.k)


def rho(dk: Matrix, positive: Matrix) -> Scalar:
    """Eq. 8: ρ = |tr Λ / tr Λ₊|. A score leaves out the factor ρ², which cancels in Eq. 10."""
    return jnp.abs(divide_or_zero(jnp.trace(dk), jnp.trace(positive)))


def centered(k: Form, mask: Mask = None, *, debiased: bool = False) -> Form:
    """HKH, so that tr(KHLH) in Eq. 9 is an inner product. The debiased estimator U-centres K."""
    return u_center(k, mask) if debiased else Dense(double_center(densify(k), mask))


def hsic(k: Dense, l: Dense, *, debiased: bool = False) -> Scalar:  # noqa: E741
    """Eq. 9: tr(KHLH) / (n - 1)². A score leaves out the divisor, which cancels in Eq. 10."""
    n = float(len(k.matrix))
    product = inner(centered(k, debiased=debiased), centered(l, debiased=debiased))
    return product / (n * (n - 3) if debiased else (n - 1) ** 2)


def normed(k: Form, own_hsic: Scalar, defined: Flag, finite: Flag = True) -> Normed:
    """A centred K with its share of the divisor in Eq. 10, the root of `own_hsic` = ⟨K, K⟩."""
    weight = divide_or_zero(1.0, sqrt_or_zero(jnp.where(defined, own_hsic, 0)))
    return Normed(k, jnp.where(finite, weight, jnp.nan))


def alignment(a: Normed, b: Normed, product: Array | None = None) -> Float[Array, "*cells"]:
    """Eq. 6, 10 and 11: ⟨A, B⟩ / (‖A‖‖B‖). That is CKA on Grams, and dCKA on their positive parts.

    A table passes the `product` ⟨A, B⟩ of all its cells, which is cheaper to sum together.
    """
    cosine = (inner(a.form, b.form) if product is None else product) * a.weight * b.weight
    # Distances that lack different pairs cannot be compared.
    return cosine if a.pattern is None else jnp.where(a.pattern == b.pattern, cosine, jnp.nan)


def centered_ranks(
    triangle: Float[Array, "i j"], present: Bool[Array, "i j"] | None, *, use_host: bool
) -> Float[Array, "i j"]:
    """Eq. 12: Spearman's ρ of two upper triangles is the `alignment` of their centred ranks.

    They run from -0.5 to 0.5, and are 0 for the pairs that are not `present`.
    """
    if present is None:
        return ranks(triangle, use_host=use_host) / float(triangle.size - 1) - 0.5
    ranked = ranks(jnp.where(present, triangle, jnp.inf), use_host=use_host)
    last = jnp.maximum(present.sum() - 1, 1).astype(triangle.dtype)
    return jnp.where(present, (ranked - last / 2) / last, 0)
