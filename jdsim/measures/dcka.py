"""Deconfounded centred kernel alignment."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim import equations
from jdsim.core.arguments import DEFAULT_MAX_BYTES, Data, check_choice, check_flags, width
from jdsim.core.confounders import Confounders, members_of
from jdsim.core.costs import Cost
from jdsim.core.protocol import Traits, cost_option
from jdsim.linalg import psd_eigh
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.forms import Dense, Factor, Form, Normed, densify, shape_of, squared_norm, trace
from jdsim.linalg.guards import above_noise, divide_or_zero
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.psd_lowrank import InputBasis, input_basis
from jdsim.linalg.regression import Regression, fitted_mixture, regressor, varies
from jdsim.linalg.routes import Method, Route, choose
from jdsim.measures.cka import NARROWER, Kernel, KernelMeasure


class InputGrams(NamedTuple):
    """One confounder's Gram, or `Confounders` of them, and work on it that layers can share."""

    grams: Form | Confounders
    basis: InputBasis | None = None
    u_centered: Normed | None = None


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
    intercept: bool = True
    method: Method = cost_option("auto")

    deconfounded = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags(psd=self.psd, intercept=self.intercept)
        check_choice("method", self.method, get_args(Method))
        if self.method == "lowrank" and self.kernel != "linear":
            raise ValueError(
                f"method='lowrank' needs the linear kernel, but kernel={self.kernel!r}. "
                "Use method='auto'."
            )

    def embed(self, x: Rows, confounder: InputGrams, mask: Mask = None) -> Normed:  # type: ignore[override]
        k, finite = self.gram(x, mask)
        rest, source = self.residual(k, confounder, mask)
        centered = self._compared(rest, mask)
        size = squared_norm(centered)
        defined = above_noise(size, source)
        if self.kernel != "linear":
            # A constant layer leaves a residual here, but it is all the confounder's.
            defined &= varies(densify(k), mask)
        return equations.normed(centered, size, defined, finite)

    def residual(
        self, k: Form, confounder: InputGrams, mask: Mask, *, as_factor: bool = False
    ) -> tuple[Form, Float[Array, ""]]:
        """What the confounder leaves of `k`, projected if `psd`, and the squared norm of `k`.

        `as_factor` asks for its principal axes.
        """
        k0, _ = self._confounder_of(k, confounder, mask)
        (n, p), (_, p0) = shape_of(k), shape_of(k0)
        route, alpha = self._route(n, p, p0), self._debiased_slope(k, k0, confounder, mask)
        if route.is_factored and route.solver:
            basis = confounder.basis or input_basis(k0, route.solver)
            solver = "eigh" if as_factor and route.solver == "polynomial" else route.solver
            return equations.positive_residual(cast(Factor, k), k0, basis, solver, alpha)
        if route.is_factored:
            rest = equations.residual(self._center(k, mask), self._center(k0, mask))
            return rest, squared_norm(k)

        k, k0 = Dense(densify(k)), Dense(densify(k0))
        rest = equations.residual(self._in_residual(k, mask), self._in_residual(k0, mask), alpha)
        if self._has_intercept:
            # With nothing to regress on, K less its mean would still be changed by the projection.
            rest = Dense(jnp.where(k0.matrix.any(), densify(rest), k.matrix))
        if as_factor:
            rest = Factor(psd_eigh.factor(densify(rest), p))
        elif route.solver:
            rest = Dense(equations.positive_part(densify(rest), route.solver, p))
        return rest, squared_norm(k)

    def slopes(self, k: Form, confounder: InputGrams, mask: Mask) -> Float[Array, " members"]:
        """How much of each member of the confounder the `residual` takes away."""
        k0, weights = self._confounder_of(k, confounder, mask)
        return weights * self._slope(k, k0, confounder, mask)

    def _slope(self, k: Form, k0: Form, confounder: InputGrams, mask: Mask) -> Float[Array, ""]:
        if (alpha := self._debiased_slope(k, k0, confounder, mask)) is not None:
            return alpha
        return equations.slope(self._in_residual(k, mask), self._in_residual(k0, mask))

    def _debiased_slope(
        self, k: Form, k0: Form, confounder: InputGrams, mask: Mask
    ) -> Float[Array, ""] | None:
        """None where α is the ordinary slope of the two matrices in the residual."""
        if not (self.debiased and self.psd):
            return None
        return equations.debiased_slope(k, confounder.u_centered or self._normed(k0, mask), mask)

    def _in_residual(self, k: Form, mask: Mask) -> Form:
        """Projecting U-centred Grams would bring their diagonals back, so those only fit α."""
        is_apart = self.debiased and self.psd
        return self._double_centered(k, mask) if is_apart else self._as_fitted(k, mask)

    def _route(self, n: int, p: int, p0: int) -> Route:
        return choose(n, p, p0, method=self.method, psd=self.psd, is_linear=self.kernel == "linear")

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[InputGrams, Flag]:
        grams, finite = self.input_grams(inputs, mask)
        return self.shared_work(grams, members_of(inputs)[0].shape[0], width(inputs), mask), finite

    def input_grams(self, inputs: Any, mask: Mask) -> tuple[Form | Confounders, Flag]:
        grams, finite = zip(*(self.gram(z, mask) for z in members_of(inputs)), strict=True)
        if self.kernel != "linear":
            # A constant confounder explains nothing, though its Gram is not zero.
            grams = tuple(Dense(jnp.where(varies(k, mask), k, 0)) for k in map(densify, grams))
        together = Confounders(*grams) if isinstance(inputs, Confounders) else grams[0]
        return together, jnp.array(finite).all()

    def shared_work(self, grams: Form | Confounders, n: int, p0: int, mask: Mask) -> InputGrams:
        # Each layer has its own mixture of several confounders, so those have no basis in common.
        if isinstance(grams, Confounders) or not self.psd:
            return InputGrams(grams)
        route = self._route(n, 1, p0)
        return InputGrams(
            grams,
            input_basis(grams, route.solver) if route.is_factored else None,
            self._normed(grams, mask) if self.debiased else None,
        )

    def _compared(self, rest: Form, mask: Mask) -> Form:
        """Without the projection, a debiased residual is U-centred already."""
        return rest if self.debiased and not self.psd else self._center(rest, mask)

    def _confounder_of(
        self, k: Form, confounder: InputGrams, mask: Mask
    ) -> tuple[Form, Float[Array, " members"]]:
        # Negative slopes could leave more positive eigenvalues than the layer has columns.
        as_fitted = partial(self._as_fitted, mask=mask)
        return fitted_mixture(k, confounder.grams, as_fitted, non_negative=True)

    def _as_fitted(self, k: Form, mask: Mask) -> Form:
        """A Gram as the regression sees it. One that centring leaves nothing of becomes zero."""
        if not self.debiased:
            return Dense(regressor(densify(k), True, mask)) if self._has_intercept else k
        centered = self._center(k, mask)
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
        rest, source = self.residual(k, confounder, None)
        return Regression(
            k,
            members_of(confounder.grams),
            k0,
            weights,
            is_triangle=False,
            intercept=self._has_intercept,
            u_centered=self.debiased,
            kept=squared_norm(self._compared(rest, None)),
            dropped_mass=self._dropped_mass(k, k0, confounder, rest) if self.psd else 0.0,
            usable=finite & (source > 0 if self.kernel == "linear" else varies(densify(k))),
        )

    def _dropped_mass(
        self, k: Form, k0: Form, confounder: InputGrams, positive: Form
    ) -> Float[Array, ""]:
        """The negative eigenvalues' share of the sizes of all the residual's eigenvalues."""
        alpha = self._slope(k, k0, confounder, None)
        k, k0 = self._in_residual(k, None), self._in_residual(k0, None)
        dropped = jnp.maximum(trace(positive) - (trace(k) - alpha * trace(k0)), 0)
        return divide_or_zero(dropped, trace(positive) + dropped)

    def own_traits(self) -> Traits:
        traits = self._kernel_traits(self._cost)
        # Of the solvers, only the polynomial can be sharded.
        can_split = not self.psd or self.method in ("auto", "polynomial")
        return traits._replace(
            splits_rows=traits.splits_rows and can_split,
            inputs_kind=(DCKA, self.kernel, self.bandwidth),
        )

    def _cost(self, n: int, p: int, p0: int) -> Cost:
        route = self._route(n, p, p0)
        # Without p0 this is a confounder, whose Gram is a factor on any route.
        if self.kernel == "linear" and max(p, p0) < n and (not p0 or route.is_factored):
            copies = 8 if self.psd and not self.debiased else 14
            return Cost(8 * (p + p0) ** 2, copies, is_dense=False, instead=NARROWER)
        # Beside an outlier, U-centred factors keep digits that a centred Gram loses.
        keeps_digits = self.debiased and not self.psd
        return self._dense_cost(n, 7, takes_any_width=self.method == "auto" and not keeps_digits)

    @property
    def min_rows(self) -> int:
        return 4 if self.debiased else 3

    @property
    def _lowest(self) -> float:
        return 0.0 if self.psd and not self.debiased else -1.0


def dcka(
    x: Data,
    y: Data,
    inputs: Data,
    inputs_y: Data = None,
    *,
    kernel: Kernel = "linear",
    bandwidth: float = 1.0,
    psd: bool = True,
    intercept: bool = True,
    debiased: bool = False,
    method: Method = "auto",
    mask: Data = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, ""]:
    """Deconfounded CKA: what two representations share beyond the structure of their inputs.

    Each Gram K loses the part that the inputs' Gram K⁰ explains, A = K - αK⁰, and then its
    negative eigenvalues. The score is the CKA of the two results (Cui et al. 2022, Eq. 3 to 11).

    With kept = ‖A⁺‖ / ‖K‖, the error is up to max(1e-5, eps / kept), or 1e-4 with
    RBF. The score is NaN where kept is under 100 eps, as for a constant layer or one equal to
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
        intercept: Also fit a constant. False is the paper's literal form. It changes nothing for
            the linear kernel, or if `debiased`.
        debiased: Estimate the score of the whole data from these rows, by fitting α on U-centred
            Grams and comparing the U-centred A⁺. Independent data then scores near 0 at any
            width, and the score may be negative. This estimator is jdsim's, not the paper's.
        method: The route to the projection, which changes only the cost. `"eigh"` is O(n³).
            `"lowrank"` is O(n(p + p₀)²), for the linear kernel, with no n×n array when
            n > p + p₀. `"polynomial"` is O(n³) in matrix products, for accelerators and for
            few rows.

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
