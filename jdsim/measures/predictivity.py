"""How well one representation predicts another, on examples that the fit has not seen."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jdsim.core.data_kinds import CenteredFeatures, Indices
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.guards import NOISE_ROUNDINGS, divide_or_zero, eps, with_gradient_of
from jdsim.linalg.normalize import Flag, Mask, count_rows, keep_rows, unit_centered
from jdsim.linalg.products import dot, matmul
from jdsim.linalg.subspaces import svd

# The search tries these powers of ten, and then steps either way from the best so far.
_EXPONENTS = range(-10, 3)
_STEPS = (-0.5, 0.5), (-0.25, 0.25)
# Far below any resolved variance, so it gives the limit: least squares of the least norm.
_NO_RIDGE = 1e-20
_OUTLIERS = 32
# Errors within this many roundings of each other are equally good.
_TIE_ROUNDINGS = 4


class _Axes(NamedTuple):
    """A layer of norm 1 along its principal axes."""

    scores: Float[Array, "n k"]
    values: Float[Array, " k"]
    # What each row's leverage lacks of 1, with the intercept and no ridge.
    slack: Float[Array, " n"]
    # The rows of the highest leverage, and how the others' residuals give theirs.
    outliers: Int[Array, " m"]
    from_others: Float[Array, "m n"]


class _ManyAxes(FiniteEmbeddings):
    def is_defined(self, value: _Axes) -> Flag:
        return value.values[0] > 0

    def reordering(self, value: _Axes, n: int) -> Reorder:
        def reordered(order: Indices) -> _Axes:
            outliers = jnp.argsort(order)[value.outliers].astype(value.outliers.dtype)
            rows = value.scores[order], value.values, value.slack[order]
            return _Axes(*rows, outliers, value.from_others[:, order])

        return reordered


@dataclass(frozen=True, kw_only=True, repr=False)
class Predictivity(Measure):
    """The leave-one-out R² of y from x, by ridge regression with an intercept. It is asymmetric.

    The features of y weigh by their variance. The score is at most 1, and about 0 or below for
    independent layers of any width. It is NaN for a constant layer. A layer costs one SVD, and a
    pair O(nk²), where k is the width, or n if that is less. It has first-order
    gradients, and takes a mask. Its error is up to eps times the ratio of x's largest singular
    value to its least, if that is more than 1e-5.

    Args:
        ridge: The penalty as a multiple of ‖X‖² for centred X, which frees it of the data's scale:
            scikit-learn's `alpha` is `ridge * ‖X‖²`. 0 is least squares. By default it is the one
            with the least leave-one-out error among 17 tried, from 1e-10 to 100.

    >>> x = jax.random.normal(jax.random.key(0), (500, 4))
    >>> print(f"{Predictivity()(x, x[:, :2]):.1f} {Predictivity()(x[:, :2], x):.1f}")
    1.0 0.5
    """

    ridge: float | None = None

    score_range = -math.inf, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        ridge = 0 if self.ridge is None else self.ridge
        if not (isinstance(ridge, numbers.Real) and 0 <= float(ridge) < math.inf):
            raise ValueError(f"ridge is {ridge!r}, but must be a number from 0 up, or None.")

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> _Axes:
        unit, _ = unit_centered(x, mask)
        found = svd(unit)
        left, values, right = (jnp.where(found.resolved, part, 0) for part in found)
        scores = with_gradient_of(keep_rows(left * values, mask), matmul(unit, right))
        return _Axes(scores, values, *_leverage(left, mask))

    def score(self, a: _Axes, b: _Axes) -> Float[Array, ""]:
        fit = _Fit(a, b.scores)
        ridge = fit.best_ridge() if self.ridge is None else max(self.ridge, _NO_RIDGE)
        return 1 - fit.error(ridge, a.scores, b.scores)

    def own_traits(self) -> Traits:
        return Traits(reads=CenteredFeatures(), makes=_ManyAxes(), takes_mask=True)


def _leverage(basis: Float[Array, "n k"], mask: Mask) -> tuple[Array, Array, Array]:
    """The last three fields of `_Axes`.

    An outlier's leverage is so near 1 that the difference is rounding. But a projection P has
    Pᵢᵢ(1 - Pᵢᵢ) = Σ Pᵢⱼ² over the other rows j, and that sum keeps its digits.
    """
    share, noise = 1 / jnp.maximum(count_rows(basis, mask), 1), NOISE_ROUNDINGS * eps(basis)
    leverage = share + jnp.sum(basis**2, axis=1)
    slack = jnp.where(1 - leverage > noise, 1 - leverage, 0)
    own, outliers = jax.lax.top_k(leverage, min(len(basis), _OUTLIERS))
    projection = keep_rows(matmul(basis, basis[outliers].T) + share, mask).T
    others = jnp.where(outliers[:, None] == jnp.arange(len(basis)), 0, projection)
    exact = jnp.sum(others**2, axis=1) / own
    slack = slack.at[outliers].set(jnp.where(exact > noise**2, exact, 0))
    return slack, outliers, -others / own[:, None]


class _Fit:
    """Ridge regression of y on x for any ridge.

    With H the hat matrix, row i's left-out residual is ((I - H)y)ᵢ / (I - H)ᵢᵢ. Both are built from
    what the ridge holds back, and never as a difference, which would cancel on wide layers.
    """

    def __init__(self, x: _Axes, y: Float[Array, "n l"]) -> None:
        self._x, self._y = jax.lax.stop_gradient((x, y))
        self._basis = divide_or_zero(self._x.scores, self._x.values)
        self._parts = self._split(self._y)

    def _split(self, columns: Float[Array, "n l"]) -> tuple[Array, Array]:
        """Their coordinates in the span of x, and what lies outside it."""
        inside = matmul(self._basis.T, columns)
        outside = columns - matmul(self._basis, inside)
        # An outlier's own difference has cancelled, but the projection of the others' gives it.
        outside = outside.at[self._x.outliers].set(matmul(self._x.from_others, outside))
        return inside, jnp.where(self._x.slack[:, None] > 0, outside, 0)

    def _shrinking(self, ridge: Float[Array, ""] | float) -> tuple[Array, Array]:
        """The share of each axis that the ridge holds back, and the diagonal of I - H."""
        held_back = ridge / (self._x.values**2 + ridge)
        return held_back, self._x.slack + matmul(self._basis**2, held_back)

    def _residual(self, parts: tuple[Array, Array], held_back: Float[Array, " k"]) -> Array:
        inside, outside = parts
        return outside + matmul(self._basis, held_back[:, None] * inside)

    def error(
        self, ridge: Float[Array, ""] | float, x: Float[Array, "n k"], y: Float[Array, "n l"]
    ) -> Float[Array, ""]:
        """The sum of the squared left-out residuals. `x` and `y` come again for their gradients."""
        values = self._x.values
        held_back, diagonal = self._shrinking(ridge)
        residual = self._residual(self._parts, held_back)

        # I - H moves by -(EWᵀ + WEᵀ), with E = (I - H) dX and W = X(XᵀX + ridge)⁻¹.
        e, w = self._residual(self._split(x), held_back), self._x.scores / (values**2 + ridge)
        moved = matmul(e, matmul(w.T, self._y)) + matmul(w, matmul(e.T, self._y))
        residual = with_gradient_of(residual, self._residual(self._split(y), held_back) - moved)
        diagonal = with_gradient_of(diagonal, -2 * jnp.sum(e * w, axis=1))

        # Scaled first, as the square of a tiny diagonal would underflow in the gradient.
        scale = jax.lax.stop_gradient(divide_or_zero(1.0, diagonal))
        left_out = divide_or_zero(residual * scale[:, None], (diagonal * scale)[:, None])
        return dot(left_out, left_out)

    def best_ridge(self) -> Float[Array, ""]:
        """Each error costs a product, so it is computed only where its bounds leave a doubt."""
        bounds = jax.vmap(self._bounds())
        tried = jnp.array(_EXPONENTS, self._y.dtype)
        known = self._settled(tried, bounds(tried))
        for steps in _STEPS:
            more = tried[known[:, 1].argmin()] + jnp.array(steps, tried.dtype)
            tried = jnp.append(tried, more)
            known = self._settled(tried, jnp.vstack([known, bounds(more)]))
        return 10 ** tried[known[:, 1].argmin()]

    def _bounds(self) -> Callable[[Float[Array, ""]], Float[Array, " 2"]]:
        """From a ridge's exponent to the least and the most that its error can be, in O(nk).

        A row's residual is its part outside the span plus the part d that the ridge holds back.
        Only the rows' own ‖d‖² need a product. Their sum is known, and is given the lowest and the
        highest of the rows' weights.
        """
        inside, outside = self._parts
        crossed = self._basis * matmul(outside, inside.T)
        outside_squares, inside_squares = jnp.sum(outside**2, 1), jnp.sum(inside**2, 1)

        def of(exponent: Float[Array, ""]) -> Float[Array, " 2"]:
            held_back, diagonal = self._shrinking(10**exponent)
            weights = divide_or_zero(1.0, diagonal) ** 2
            exact = jnp.sum(weights * (outside_squares + 2 * matmul(crossed, held_back)))
            extremes = jnp.array([weights.min(), weights.max()])
            bounds = exact + extremes * jnp.sum(held_back**2 * inside_squares)
            return jnp.where(
                jnp.isfinite(bounds).all(), bounds, jnp.array([0, jnp.inf], bounds.dtype)
            )

        return of

    def _settled(
        self, tried: Float[Array, " m"], known: Float[Array, "m 2"]
    ) -> Float[Array, "m 2"]:
        """The bounds, closed one by one until the least upper bound is that of the least error."""

        def doubts(known: Float[Array, "m 2"]) -> Bool[Array, " m"]:
            low, high = known.T
            could_win = low < high.min() * (1 - _TIE_ROUNDINGS * eps(known))
            return could_win & (low < high) & could_win.at[high.argmin()].set(False).any()

        def close(known: Float[Array, "m 2"]) -> Float[Array, "m 2"]:
            i = jnp.where(doubts(known), known[:, 0], jnp.inf).argmin()
            return known.at[i].set(self.error(10 ** tried[i], self._x.scores, self._y))

        return jax.lax.while_loop(lambda known: doubts(known).any(), close, known)
