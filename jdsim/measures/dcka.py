"""Deconfounded centred kernel alignment."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self, cast, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core.arguments import DEFAULT_MAX_BYTES, Data, check_choice, check_flags, width
from jdsim.core.confounders import Confounders, members_of
from jdsim.core.costs import Cost
from jdsim.core.protocol import Embedded, cost_option
from jdsim.linalg import psd_eigh
from jdsim.linalg.centering import u_center
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.forms import Dense, Factor, Form, column_count, densify, squared_norm, trace
from jdsim.linalg.guards import above_noise
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.psd_lowrank import input_basis, positive_factor
from jdsim.linalg.regression import Regression, factored_residual, regressor, residual, varies
from jdsim.linalg.routes import Method, dense_seconds, project_dense, stays_factored
from jdsim.measures.cka import Kernel, KernelMeasure
from jdsim.measures.cosine import normed
from jdsim.measures.deconfounding import InputGrams, confounder_of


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
    method: Method = cost_option("auto")

    deconfounded = True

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

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[InputGrams, Flag]:
        grams, finite = self.input_grams(inputs, mask)
        return self.with_basis(grams, members_of(inputs)[0].shape[0], width(inputs)), finite

    def input_grams(self, inputs: Any, mask: Mask) -> tuple[Form | Confounders, Flag]:
        grams, finite = zip(*(self.gram(z, mask) for z in members_of(inputs)), strict=True)
        if self.kernel != "linear":
            # A constant confounder explains nothing, though its Gram is not zero.
            grams = tuple(Dense(jnp.where(varies(k, mask), k, 0)) for k in map(densify, grams))
        together = Confounders(*grams) if isinstance(inputs, Confounders) else grams[0]
        return together, jnp.array(finite).all()

    def with_basis(self, grams: Form | Confounders, n: int, p0: int) -> InputGrams:
        return InputGrams.of(grams, needs_basis=self.psd and self._stays_factored(n, 1, p0))

    def embed_rows(self, x: Rows, confounder: InputGrams, mask: Mask) -> Embedded:
        k, finite = self.gram(x, mask)
        rest, source = self._residual(k, confounder, mask)
        form = self._compared(rest, mask)
        size = squared_norm(form)
        defined = above_noise(size, source)
        if self.kernel != "linear":
            # A constant layer leaves a residual here, but it is all the confounder's.
            defined &= varies(densify(k), mask)
        return normed(form, size, defined, finite)

    def positive_factor(
        self, k: Form, confounder: InputGrams, mask: Mask
    ) -> tuple[Float[Array, "n k"], Float[Array, ""]]:
        """B with BBᵀ the PSD part of the linear Gram's residual, and the squared norm of `k`."""
        rest, source = self._residual(k, confounder, mask, as_factor=True)
        return cast(Factor, rest).left, source

    def _residual(
        self, k: Form, confounder: InputGrams, mask: Mask, *, as_factor: bool = False
    ) -> tuple[Form, Float[Array, ""]]:
        """What the confounder leaves of `k`, projected if `psd`, and the squared norm of `k`."""
        k0, _ = self._confounder_of(k, confounder, mask)
        n = len(k.left if isinstance(k, Factor) else k.matrix)
        if isinstance(k, Factor) and self._stays_factored(n, column_count(k), column_count(k0)):
            if self.psd:
                factor, source = positive_factor(k.left, k0, confounder.basis or input_basis(k0))
                return Factor(factor), source
            both = cast(list[Factor], [self._center(k, mask), self._center(k0, mask)])
            return factored_residual(*both), squared_norm(k)

        dense, dense0, rank = Dense(densify(k)), Dense(densify(k0)), column_count(k)
        rest = residual(*(densify(self._as_fitted(a, mask)) for a in (dense, dense0)))
        if as_factor:
            return Factor(psd_eigh.factor(rest, rank)), squared_norm(dense)
        projected = project_dense(rest, self.method, rank) if self.psd else rest
        return Dense(projected), squared_norm(dense)

    def _compared(self, rest: Form, mask: Mask) -> Form:
        return rest if self.debiased else self._center(rest, mask)

    def _confounder_of(
        self, k: Form, confounder: InputGrams, mask: Mask
    ) -> tuple[Form, Float[Array, " members"]]:
        # Free slopes could leave more positive eigenvalues than the layer has columns.
        return confounder_of(
            k, confounder.grams, lambda a: self._as_fitted(a, mask), non_negative=True
        )

    def _as_fitted(self, k: Form, mask: Mask) -> Form:
        """A Gram as the regression sees it. One that centring leaves nothing of becomes zero."""
        if not self.debiased:
            return Dense(regressor(densify(k), True, mask)) if self._has_intercept else k
        centered = u_center(k, mask)
        usable = above_noise(squared_norm(centered), squared_norm(k))
        return jax.tree.map(lambda leaf: jnp.where(usable, leaf, jnp.zeros_like(leaf)), centered)

    @property
    def _has_intercept(self) -> bool:
        """The entries of linear and of U-centred Grams sum to zero, so there it does nothing."""
        return self.intercept and self.kernel != "linear" and not self.debiased

    def fit_regression(self, x: Rows, confounder: InputGrams) -> Regression:
        return self.fit_gram(*self.gram(x, None), confounder)

    def fit_gram(self, k: Form, finite: Flag, confounder: InputGrams) -> Regression:
        k0, weights = self._confounder_of(k, confounder, None)
        rest, source = self._residual(k, confounder, None)
        return Regression(
            k,
            members_of(confounder.grams),
            k0,
            weights,
            is_triangle=False,
            intercept=self.intercept and not self.debiased,
            u_centered=self.debiased,
            kept=squared_norm(self._compared(rest, None)),
            positive_trace=trace(rest) if self.psd else None,
            usable=finite & (source > 0 if self.kernel == "linear" else varies(densify(k))),
        )

    def _stays_factored(self, n: int, p: int, p0: int) -> bool:
        return self.kernel == "linear" and stays_factored(self.method, n, p, p0, psd=self.psd)

    def estimate_cost(self, n: int, p: int, p0: int) -> Cost:
        is_narrow = self.kernel == "linear" and max(p, p0) < n
        is_factored = is_narrow and (not p0 or self._stays_factored(n, p, p0))
        copies = 8 if self.psd else 14
        return self._cost(n, p + p0, dense_arrays=0 if is_factored else 7, copies=copies)

    def dense_seconds(self, n: int) -> float:
        if self.method != "auto":
            return math.inf
        return super().dense_seconds(n) + (dense_seconds(n) if self.psd else 0)

    def on_split_rows(self) -> Self | None:
        if callable(self.kernel) or (self.psd and self.method in ("eigh", "lowrank")):
            return None
        return replace(self, method="polynomial") if self.psd else self

    def on_moments(self) -> Self | None:
        return super().on_moments() and replace(self, method="lowrank")

    @property
    def inputs_kind(self) -> Hashable:
        return DCKA, self.kernel, self.bandwidth

    @property
    def min_rows(self) -> int:
        return 4 if self.debiased else 3

    @property
    def _lowest_cosine(self) -> float:
        return 0.0 if self.psd else -1.0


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
        inputs: The confounder, such as a `baseline` or what the networks were fed, or
            `Confounders` of several. Raw or prepared.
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
