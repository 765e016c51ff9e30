"""Deconfounded centred kernel alignment."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast, get_args

import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.centering import u_center
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.forms import Dense, Factor, Form, densify, squared_norm
from jdsim.linalg.guards import above_noise
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.psd_lowrank import InputBasis, input_basis, positive_factor
from jdsim.linalg.regression import factored_residual, residual, varies
from jdsim.linalg.routes import Method, project_dense, stays_factored
from jdsim.measures.arguments import (
    DEFAULT_MAX_BYTES,
    Data,
    check_choice,
    check_flags,
)
from jdsim.measures.base import Embedding
from jdsim.measures.cka import Kernel, KernelMeasure


class _InputGram(NamedTuple):
    gram: Form
    basis: InputBasis | None


@dataclass(frozen=True, kw_only=True, repr=False)
class DCKA(KernelMeasure):
    """The options of `dcka` as an object, to prepare once and compare many times.

    >>> inputs = jax.random.normal(jax.random.key(0), (100, 8))
    >>> measure = DCKA()
    >>> confounder = measure.prepare_inputs(inputs)
    >>> a = measure.prepare(inputs**2, confounder)
    >>> b = measure.prepare(-3 * inputs**2, confounder)
    >>> print(f"{measure.compare(a, b):.2f}")
    1.00
    """

    psd: bool = True
    intercept: bool = False
    method: Method = "auto"

    deconfounded: ClassVar[bool] = True
    _cost_options: ClassVar[tuple[str, ...]] = ("max_bytes", "method")
    _input_options: ClassVar[tuple[str, ...]] = ("kernel", "bandwidth")
    _dense_arrays: ClassVar[int] = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(psd=self.psd, intercept=self.intercept)
        check_choice("method", self.method, get_args(Method))
        if self.debiased and self.psd:
            raise ValueError(
                "debiased=True needs psd=False: projecting a U-centred Gram would bring back "
                "the diagonal that biases the score."
            )
        if self.method == "lowrank" and self.kernel != "linear":
            raise ValueError(
                f"method='lowrank' needs the linear kernel, but kernel={self.kernel!r}. "
                "Use method='auto'."
            )

    def _embed_inputs(self, z: Rows, mask: Mask) -> tuple[_InputGram, Flag]:
        k0, finite = self._gram(z, mask)
        if self.kernel != "linear":
            # A constant confounder explains nothing, though its Gram is not zero.
            k0 = Dense(jnp.where(varies(densify(k0), mask), densify(k0), 0))
        needs_basis = self.psd and self._stays_factored(z.shape[0], 1, z.shape[1])
        return _InputGram(k0, input_basis(k0) if needs_basis else None), finite

    def _embed(self, x: Rows, confounder: _InputGram, mask: Mask) -> Embedding:
        k, finite = self._gram(x, mask)
        k0, basis = confounder
        n, p = x.shape
        if isinstance(k, Dense) or not self._stays_factored(n, p, _width(k0)):
            form, source = self._dense_residual(densify(k), densify(k0), p, mask)
        elif self.psd:
            factor, source = positive_factor(k.left, k0, basis or input_basis(k0))
            form = Factor(factor)
        else:
            both = cast(list[Factor], [self._center(k, mask), self._center(k0, mask)])
            form, source = factored_residual(*both), squared_norm(k)
        size = squared_norm(form)
        defined = above_noise(size, source)
        if self.kernel != "linear":
            # A constant layer leaves a residual here, but it is all the confounder's.
            defined &= varies(densify(k), mask)
        return Embedding(form, size, defined, finite)

    def _dense_residual(
        self, k: Float[Array, "n n"], k0: Float[Array, "n n"], p: int, mask: Mask
    ) -> tuple[Form, Float[Array, ""]]:
        """The centred residual, and the squared norm of `k`."""
        source = squared_norm(Dense(k))
        if self.debiased:
            return Dense(residual(*self._u_centered(k, k0, mask))), source
        linear = self.kernel == "linear"
        rest = residual(k, k0, intercept=self.intercept and not linear, mask=mask)
        return self._center(Dense(self._project(rest, p)), mask), source

    def _u_centered(
        self, k: Float[Array, "n n"], k0: Float[Array, "n n"], mask: Mask
    ) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
        centered, centered0 = (densify(u_center(Dense(a), mask)) for a in (k, k0))
        usable = above_noise(squared_norm(Dense(centered0)), squared_norm(Dense(k0)))
        return centered, jnp.where(usable, centered0, 0)

    def _project(self, rest: Float[Array, "n n"], p: int) -> Float[Array, "n n"]:
        rank = min(p, len(rest)) if self.kernel == "linear" else len(rest)
        return project_dense(rest, self.method, rank) if self.psd else rest

    def _stays_factored(self, n: int, p: int, p0: int) -> bool:
        return self.kernel == "linear" and stays_factored(self.method, n, p, p0, psd=self.psd)

    def _is_dense(self, n: int, p: int, p0: int) -> bool:
        return p0 >= n or not self._stays_factored(n, p, p0) if p0 else super()._is_dense(n, p, p0)

    @property
    def _min_rows(self) -> int:
        return 4 if self.debiased else 3

    @property
    def _lowest_score(self) -> float:
        return 0.0 if self.psd else -1.0


def _width(k: Form) -> int:
    return (k.left if isinstance(k, Factor) else k.matrix).shape[1]


def dcka(
    x: Data,
    y: Data,
    inputs: Data,
    inputs_y: Data = None,
    *,
    kernel: Kernel = "linear",
    bandwidth: float = 1.0,
    psd: bool = True,
    intercept: bool = False,
    debiased: bool = False,
    method: Method = "auto",
    mask: Data = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, ""]:
    """Deconfounded CKA: what two representations share beyond the structure of their inputs.

    Each Gram K loses the part that the inputs' Gram K⁰ explains, A = K - αK⁰, and then its
    negative eigenvalues. The score is the CKA of the two results (Cui et al. 2022, Eq. 3 to 11).

    With kept = ‖A⁺‖ / ‖K‖, the error is up to max(1e-5, eps / kept), or 1e-4 by `"polynomial"`
    or RBF. The score is NaN where kept is under 100 eps, as for a constant layer or one equal to
    the inputs, and where the data holds NaN or inf. A constant confounder gives plain CKA.

    Every route has first-order reverse-mode gradients, for `x`, `y` and the confounders.
    `"eigh"` has forward mode too, and `psd=False` has every mode and order.

    Args:
        x, y: One row per example, in the same order. Further axes are flattened.
        inputs: The confounder, usually what the networks were fed. Raw or prepared.
        inputs_y: A confounder of its own for `y`, such as its previous layer.
        kernel, bandwidth, mask, max_bytes: As for `cka`. The inputs get the same kernel.
        psd: False skips the projection. That is another number, in [-1, 1]: with the linear
            kernel and one confounder, the partial correlation of three CKAs.
        intercept: Also fit a constant. The paper does not, which is harmless for the linear
            kernel, but lets independent data score well above 0 under RBF.
        debiased: Regress and compare U-centred Grams. Needs `psd=False`.
        method: The route to the projection, which changes only the cost. `"eigh"` is O(n³).
            `"lowrank"` is O(n(p + p₀)²), for the linear kernel, with no n×n array when
            n > p + p₀. `"polynomial"` is O(n³) in matrix products, for accelerators.

    Two unrelated distortions of one input look alike to CKA, and not to dCKA:

    >>> inputs, noise_x, noise_y = jax.random.normal(jax.random.key(0), (3, 500, 10))
    >>> x, y = inputs + noise_x / 2, inputs + noise_y / 2
    >>> print(f"{cka(x, y):.1f} {dcka(x, y, inputs):.1f}")
    0.6 0.1
    """
    measure = DCKA(
        kernel=kernel,
        bandwidth=bandwidth,
        psd=psd,
        intercept=intercept,
        debiased=debiased,
        method=method,
        max_bytes=max_bytes,
    )
    return measure(x, y, inputs, inputs_y, mask=mask)
