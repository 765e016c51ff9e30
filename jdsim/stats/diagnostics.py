"""How well the deconfounding model fits one representation (Cui et al. 2022, section 3.1)."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim.linalg.forms import Dense, densify, squared_norm
from jdsim.linalg.guards import above_noise, divide_or_zero
from jdsim.linalg.normalize import Flag, rescale
from jdsim.linalg.products import dot
from jdsim.linalg.regression import residual, slope, subtract_mean, varies
from jdsim.measures import steps
from jdsim.measures.arguments import Data, check_fits, working_dtype
from jdsim.measures.base import Measure, check_measure
from jdsim.measures.checks import Side
from jdsim.measures.dcka import DCKA
from jdsim.measures.rsa import DRSA, unfold_triangle
from jdsim.stats.loading import Loader
from jdsim.stats.records import describe, is_known

# Under this, float32 no longer gives a score to 1e-5.
LITTLE_KEPT = 0.01
_DEGREES = 3
_PLOTTED_ENTRIES = 4096
# How many n×n arrays the fits hold at their peak.
_DENSE_ARRAYS = 10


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
    """

    alpha: Float[Array, ""]
    r2: Float[Array, ""]
    kept: Float[Array, ""]
    dropped_mass: Float[Array, ""]
    bic: Float[Array, " degrees"]
    polynomial_r2: Float[Array, " degrees"]
    durbin_watson: Float[Array, ""]
    points: Float[Array, "2 entries"] = field(repr=False)

    def __repr__(self) -> str:
        if is_known(self.kept) and (self.kept < LITTLE_KEPT).any():
            return (
                f"{describe(self)}\nAlmost no residual is left: a score would rest on under "
                f"{LITTLE_KEPT:.0%} of this layer's structure."
            )
        return describe(self)


def diagnose(
    x: Data, inputs: Data, *, measure: Measure = DCKA(), memory: float | str | None = None
) -> Diagnosis:
    """Check the regression behind dCKA or dRSA: what it explains, what it leaves, how it fits.

    Look at `kept` first. Under 0.01 the score rests on almost no residual, and the result says so
    when printed. Everything is NaN for a constant layer, or data with NaN or inf. Where the inputs
    explain all of a layer, what describes the residual is NaN. It builds n×n arrays whatever the
    widths, and for dCKA takes O(n³) time, so pass a sample of many rows.

    Args:
        x: One row per example. Further axes are flattened.
        inputs: The confounder, raw or prepared.
        measure: `DCKA()` or `DRSA()`, with their options.
        memory: Refuse work that would need more than this, as `sweep` does.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> for x in (jnp.tanh(inputs / 20), inputs**2):
    ...     result = diagnose(x, inputs)
    ...     print(f"{result.r2:.1f} {result.kept:.1f}")
    1.0 0.0
    0.0 1.0
    """
    check_measure(measure)
    if not isinstance(measure, DCKA | DRSA):
        raise ValueError(f"{measure} has no regression to diagnose. Pass DCKA() or DRSA().")
    loader = Loader(measure, [Side("x", x, "inputs", inputs)], memory)
    (side,) = loader.sides
    needed = _DENSE_ARRAYS * loader.n**2 * working_dtype(side.data).itemsize
    check_fits("diagnose", loader.n, needed, loader.limit, "a sample of the rows")
    return _diagnose(measure, loader.load(side.data, "x"), loader.load(side.inputs, "inputs"))


class _Regression(NamedTuple):
    """The two matrices as the measure regresses them, and ‖K‖² before any U-centring."""

    k: Float[Array, "i j"]
    k0: Float[Array, "i j"]
    intercept: bool
    source: Float[Array, ""]
    usable: Flag


@partial(jax.jit, static_argnums=0)
def _diagnose(measure: DCKA | DRSA, x: Any, inputs: Any) -> Diagnosis:
    confounder = steps.prepare_inputs(measure, inputs, None)
    rows, finite = steps._load(measure, x, None)
    n, p = rows.shape
    terms = _grams if isinstance(measure, DCKA) else _distances
    k, k0, intercept, source, usable = terms(measure, rows, confounder.content)
    rest = residual(k, k0, intercept=intercept)

    if isinstance(measure, DCKA):
        positive = measure._project(rest, p)
        compared, square = measure._center(Dense(positive), None), rest
        dropped = jnp.maximum(jnp.trace(positive - rest), 0)
        dropped_mass = divide_or_zero(dropped, jnp.trace(positive) + dropped)
    else:
        compared, square = Dense(subtract_mean(rest)), unfold_triangle(rest, n)
        dropped_mass = jnp.zeros_like(source)

    unexplained = _polynomial_fits(k, k0, intercept)
    fitted = jnp.arange(1, 1 + _DEGREES, dtype=k.dtype) + intercept
    bic = float(k.size) * jnp.log(unexplained) + fitted * math.log(k.size)
    chosen = np.random.default_rng(0).choice(k.size, min(k.size, _PLOTTED_ENTRIES), replace=False)
    places = np.unravel_index(chosen, k.shape)
    has_residual = above_noise(dot(rest, rest), source)
    result = Diagnosis(
        alpha=slope(Dense(k - rest), Dense(_regressor(k0, intercept))),
        r2=1 - unexplained[0],
        kept=jnp.sqrt(squared_norm(compared) / source),
        dropped_mass=_nan_unless(has_residual, dropped_mass),
        bic=_nan_unless(has_residual, bic),
        polynomial_r2=1 - unexplained,
        durbin_watson=_nan_unless(has_residual, _durbin_watson(square)),
        points=jnp.stack([k0[places], rest[places]]),
    )
    return _nan_unless(finite & confounder.finite & usable, result)


def _grams(measure: Any, x: Any, confounder: Any) -> _Regression:
    gram, finite = measure._gram(x, None)
    k, k0 = (divide_or_zero(a, jnp.trace(a)) for a in map(densify, (gram, confounder.gram)))
    source, usable = dot(k, k), finite & varies(k)
    if measure.debiased:
        k, k0 = measure._u_centered(k, k0, None)
    return _Regression(k, k0, measure.intercept and not measure.debiased, source, usable)


def _distances(measure: Any, x: Any, confounder: Float[Array, "i j"]) -> _Regression:
    distances, usable = measure._triangle(x)
    k, k0 = (divide_or_zero(a, jnp.abs(a).mean(1).mean()) for a in (distances, confounder))
    return _Regression(k, k0, measure.intercept, dot(k, k), usable & varies(k))


def _regressor(k0: Float[Array, "i j"], intercept: bool) -> Float[Array, "i j"]:
    return jnp.where(varies(k0), subtract_mean(k0), 0) if intercept else k0


def _polynomial_fits(
    k: Float[Array, "i j"], k0: Float[Array, "i j"], intercept: bool
) -> Float[Array, " degrees"]:
    """The share of `k` that each degree leaves. Orthogonal terms can be fitted one at a time."""
    rest = subtract_mean(k) if intercept else k
    total, variable = dot(rest, rest), rescale(_regressor(k0, intercept))
    term = jnp.ones_like(k)
    basis, shares = [term] if intercept else [], []
    for _ in range(_DEGREES):
        term = raised = rescale(term * variable)
        for earlier in basis:
            term = residual(term, earlier)
        # Inputs with few distinct entries have no higher terms.
        term = jnp.where(above_noise(dot(term, term), dot(raised, raised)), term, 0)
        basis.append(term)
        rest = residual(rest, term)
        shares.append(dot(rest, rest) / total)
    return jnp.stack(shares)


def _durbin_watson(matrix: Float[Array, "n n"]) -> Float[Array, ""]:
    upper, within_rows = jnp.triu(matrix, 1), jnp.triu(jnp.diff(matrix, axis=1), 1)
    between_rows = jnp.diagonal(matrix, 1)[1:] - matrix[:-2, -1]
    return (dot(within_rows, within_rows) + jnp.sum(between_rows**2)) / dot(upper, upper)


def _nan_unless(defined: Bool[Array, ""], values: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.where(defined, leaf, jnp.nan), values)
