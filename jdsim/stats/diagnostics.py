"""How well the deconfounding model fits one representation (Cui et al. 2022, section 3.1)."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jdsim.core import steps
from jdsim.core.arguments import Data, check_fits
from jdsim.core.checks import Operand, check_measure
from jdsim.core.measure import Measure
from jdsim.core.sources import in_memory
from jdsim.equations import residual, slope
from jdsim.linalg.centering import double_center, u_center, u_centered_rows
from jdsim.linalg.decompose import eigh
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.distances import unfold_triangle
from jdsim.linalg.forms import Dense, Factor, Form, densify, inner, squared_norm, trace
from jdsim.linalg.guards import above_noise, divide_or_zero
from jdsim.linalg.normalize import rescale
from jdsim.linalg.products import dot, matmul, outer
from jdsim.linalg.regression import Regression, regressor, subtract_mean
from jdsim.linalg.sharding import compiled
from jdsim.measures.dcka import DCKA
from jdsim.stats.records import describe, is_known
from jdsim.sweeps.draws import DrawnPair

# Under this, float32 no longer gives a score to 1e-5.
LITTLE_KEPT = 0.01
# Over this, a score says little about anything but one direction.
LARGE_TOP_SHARE = 0.9
_DEGREES = 3
_PLOTTED_ENTRIES = 4096
# How many n×n arrays the fits hold at their peak.
_DENSE_ARRAYS = 10
# At most this many entries of a narrow layer's Gram are built.
_BUILT_ENTRIES = 2**22
_MIN_BUILT_ROWS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` returns, for a layer's matrix K, the inputs' K⁰ and the residual A.

    Attributes:
        alpha: The slope of Eq. 5, with Grams scaled to a trace of 1 and distances to a mean of 1.
            For the linear kernel and squared distances that is the paper's normalisation.
        r2: The share of ‖K‖² that the inputs explain. It is about K's mean only with an
            intercept, so without one it is high for any distances or RBF Grams.
        kept: The norm of all that the score rests on, which is A once projected and centred,
            over ‖K‖.
        dropped_mass: The share of the absolute eigenvalues of A that the projection drops, or 0
            where there is no projection.
        bic: N ln(1 - r2) + terms · ln N for polynomials in K⁰ of degree 1, 2 and 3. Lower is
            better. The N entries are not independent, so it favours even a tiny gain.
        polynomial_r2: The r2 of those polynomials, which tells whether the gain matters.
        durbin_watson: Over A's strict upper triangle in row order. 2 means no autocorrelation.
        points: Up to 4,096 entries of K⁰ and of A, for `jdsim.plot.residuals`.
        slopes: The slope of each member of `Confounders`, scaled as `alpha` is. K⁰ is then their
            fitted sum.
        top_share: The share of ‖K‖² in its leading direction, once K is centred. Near 1, a score
            tells only whether two layers share that direction, such as sentence length.
    """

    alpha: Float[Array, ""]
    r2: Float[Array, ""]
    kept: Float[Array, ""]
    dropped_mass: Float[Array, ""]
    bic: Float[Array, " degrees"]
    polynomial_r2: Float[Array, " degrees"]
    durbin_watson: Float[Array, ""]
    points: Float[Array, "2 entries"] = field(repr=False)
    slopes: Float[Array, " members"]
    top_share: Float[Array, ""]

    def __repr__(self) -> str:
        if is_known(self.kept) and (self.kept < LITTLE_KEPT).any():
            return (
                f"{describe(self)}\nAlmost no residual is left: a score would rest on under "
                f"{LITTLE_KEPT:.0%} of this layer's structure."
            )
        return describe(self)


@on_own_device
def diagnose(
    x: Data, inputs: Data, *, measure: Measure = DCKA(), memory: float | str | None = None
) -> Diagnosis:
    """Check the regression behind a score: what it explains, what it leaves, and how it fits.

    Look at `kept` first. Under 0.01 the score rests on almost no residual, and the result says so
    when printed. Everything is NaN for a constant layer, or data with NaN or inf. Where the inputs
    explain all of a layer, what describes the residual is NaN.

    It builds n×n arrays, and takes O(n³) time, only where the measure builds them too. Elsewhere,
    past 2,048 examples, the polynomials and `durbin_watson` are estimated from evenly spaced rows
    of the Gram.

    Args:
        x: One row per example. Further axes are flattened.
        inputs: The confounder, or `Confounders` of several. Raw or prepared.
        measure: `DCKA()`, `DRSA()` or `Deconfounded(...)`, with their options.
        memory: Refuse work that would need more than this, as `sweep` does.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> for x in (jnp.tanh(inputs / 20), inputs**2):
    ...     result = diagnose(x, inputs)
    ...     print(f"{result.r2:.1f} {result.kept:.1f}")
    1.0 0.0
    0.0 1.0
    """
    check_measure(measure)
    if not measure.deconfounded:
        raise ValueError(
            f"{measure} has no regression to diagnose. Pass DCKA(), DRSA() or Deconfounded(...)."
        )
    entry = DrawnPair(measure, [Operand("x", x, "inputs", inputs)], memory, groups=False)
    (n, p, p0, itemsize), limit = entry.sizes[0], min(entry.plan.memory, measure.max_bytes)
    entry.plan.check("x", n, p, p0, itemsize)
    if measure.estimate_cost(n, p, p0).is_dense:
        needed, limits = _DENSE_ARRAYS * n**2 * itemsize, "memory and the measure's max_bytes"
        check_fits("diagnose", n, needed, limit, "a sample of the rows", limits)
    return _diagnose(measure, *map(entry.load, (in_memory("x", x), in_memory("inputs", inputs))))


@compiled(0)
def _diagnose(measure: Measure, x: Any, inputs: Any) -> Diagnosis:
    confounder = steps.prepare_inputs(measure, inputs, None)
    rows, finite = steps.clean(measure, x, None)
    fit = measure.fit_regression(*steps.with_one_dtype((rows, confounder.content)))
    n = rows.shape[0]
    is_narrow = isinstance(fit.k, Factor) and isinstance(fit.k0, Factor)
    count = min(n, max(_MIN_BUILT_ROWS, _BUILT_ENTRIES // n)) if is_narrow else n
    built = np.arange(count) * n // count
    size, size0 = _size(fit, fit.k), _size(fit, fit.k0)
    k, k0 = (
        divide_or_zero(_entries(fit, a, built), s) for a, s in ((fit.k, size), (fit.k0, size0))
    )
    source = squared_norm(fit.k) / size**2

    if count < n:
        fitted, fitted0 = (u_center(a) if fit.u_centered else a for a in (fit.k, fit.k0))
        raw_slope = slope(fitted, fitted0)
        alpha = raw_slope * size0 / size
        rest = k - alpha * k0
        linear = 1 - raw_slope * inner(fitted, fitted0) / squared_norm(fitted)
        unexplained = _polynomial_fits(k, k0, fit.intercept)
        unexplained *= divide_or_zero(jnp.maximum(linear, 0), unexplained[0])
    else:
        both = Dense(subtract_mean(k) if fit.intercept else k), Dense(regressor(k0, fit.intercept))
        rest, alpha = densify(residual(*both)), slope(*both)
        unexplained = _polynomial_fits(k, k0, fit.intercept)

    entries = float(k.size if fit.is_triangle else n * n)
    terms = jnp.arange(1, 1 + _DEGREES, dtype=k.dtype) + fit.intercept
    bic = entries * jnp.log(unexplained) + terms * math.log(entries)
    square = unfold_triangle(rest, n) if fit.is_triangle else rest
    chosen = np.random.default_rng(0).choice(k.size, min(k.size, _PLOTTED_ENTRIES), replace=False)
    places = np.unravel_index(chosen, k.shape)
    sizes = jnp.array([_size(fit, member) for member in fit.members])
    has_residual = above_noise(dot(rest, rest) * (n / count), source)
    result = Diagnosis(
        alpha=alpha,
        r2=1 - unexplained[0],
        kept=jnp.sqrt(fit.kept / squared_norm(fit.k)),
        dropped_mass=_nan_unless(has_residual, jnp.asarray(fit.dropped_mass, k.dtype)),
        bic=_nan_unless(has_residual, bic),
        polynomial_r2=1 - unexplained,
        durbin_watson=_nan_unless(has_residual, _durbin_watson(square, built)),
        points=jnp.stack([k0[places], rest[places]]),
        slopes=divide_or_zero(alpha * fit.weights * sizes, size0),
        top_share=_top_share(
            Dense(unfold_triangle(densify(fit.k), n)) if fit.is_triangle else fit.k
        ),
    )
    return _nan_unless(finite & confounder.finite & fit.usable, result)


def _size(fit: Regression, form: Form) -> Float[Array, ""]:
    """What scales a Gram to a trace of 1, or distances to a mean of 1."""
    return jnp.abs(densify(form)).mean(1).mean() if fit.is_triangle else trace(form)


def _entries(fit: Regression, form: Form, rows: Int[np.ndarray, " m"]) -> Float[Array, "i j"]:
    """Those rows of a factor's matrix, or all of a dense one, U-centred if the fit is."""
    if isinstance(form, Dense):
        raw = form.matrix
        centered = densify(u_center(form)) if fit.u_centered else raw
    else:
        raw = matmul(form.left[rows], form.left.T)
        centered = u_centered_rows(form, rows) if fit.u_centered else raw
    return jnp.where(above_noise(dot(centered, centered), dot(raw, raw)), centered, 0)


def _polynomial_fits(
    k: Float[Array, "i j"], k0: Float[Array, "i j"], intercept: bool
) -> Float[Array, " degrees"]:
    """The share of `k` that each degree leaves. Orthogonal terms can be fitted one at a time."""
    rest = subtract_mean(k) if intercept else k
    total, variable = dot(rest, rest), rescale(regressor(k0, intercept))
    term = jnp.ones_like(k)
    basis, shares = [term] if intercept else [], []
    for _ in range(_DEGREES):
        term = raised = rescale(term * variable)
        for earlier in basis:
            term = densify(residual(Dense(term), Dense(earlier)))
        # Inputs with few distinct entries have no higher terms.
        term = jnp.where(above_noise(dot(term, term), dot(raised, raised)), term, 0)
        basis.append(term)
        rest = densify(residual(Dense(rest), Dense(term)))
        shares.append(dot(rest, rest) / total)
    return jnp.stack(shares)


def _durbin_watson(rest: Float[Array, "m n"], rows: Int[np.ndarray, " m"]) -> Float[Array, ""]:
    """`rest` holds those `rows` of the residual."""
    is_upper = jnp.arange(rest.shape[1]) > rows[:, None]
    upper = jnp.where(is_upper, rest, 0)
    within_rows = jnp.where(is_upper[:, :-1], jnp.diff(rest, axis=1), 0)
    steps = dot(within_rows, within_rows)
    if len(rows) == rest.shape[1]:
        steps += jnp.sum((jnp.diagonal(rest, 1)[1:] - rest[:-2, -1]) ** 2)
    return steps / dot(upper, upper)


def _top_share(k: Form) -> Float[Array, ""]:
    """Of a factor with centred columns, or of a matrix of which one triangle will do."""
    matrix = outer(k.left.T) if isinstance(k, Factor) else double_center(k.matrix + k.matrix.T)
    squares = eigh(matrix)[0] ** 2
    return squares.max() / squares.sum()


def _nan_unless(defined: Bool[Array, ""], values: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.where(defined, leaf, jnp.nan), values)
