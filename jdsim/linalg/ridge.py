"""Ridge regression's error on rows or groups that it has not seen, from one SVD."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jdsim.linalg.decompose import eigh, solve_triangular, unbatched_on_cpu
from jdsim.linalg.graded_svd import graded_svd
from jdsim.linalg.guards import NOISE_ROUNDINGS, divide_or_zero, eps, with_gradient_of
from jdsim.linalg.normalize import Mask, count_rows, keep_rows, unit_centered
from jdsim.linalg.products import dot, matmul, outer

# The search tries these powers of ten, and then steps either way from the best so far.
_EXPONENTS = range(-10, 3)
_STEPS = (-0.5, 0.5), (-0.25, 0.25)
_OUTLIERS = 32
# Errors within this many roundings of each other are equally good.
_TIE_ROUNDINGS = 4

Ridge = Float[Array, ""] | float


class PrincipalAxes(NamedTuple):
    """A layer of norm 1 along its principal axes."""

    scores: Float[Array, "n k"]
    values: Float[Array, " k"]
    # What each row's leverage lacks of 1, with the intercept and no ridge.
    slack: Float[Array, " n"]
    # The rows of the highest leverage, and how the others' residuals give theirs.
    outliers: Int[Array, " m"]
    from_others: Float[Array, "m n"]


class GroupBlock(NamedTuple):
    """What `slack` is to a row, for groups of m rows: the eigenpairs of their blocks of I - H."""

    # Smaller groups are filled up with the row number n, which stands for zeros.
    rows: Int[Array, "groups m"]
    slack: Float[Array, "groups m"]
    vectors: Float[Array, "groups m m"]


def principal_axes(x: Float[Array, "n p"], mask: Mask) -> PrincipalAxes:
    unit, _ = unit_centered(x, mask)
    left, values, right = graded_svd(unit, mask)
    scores = with_gradient_of(keep_rows(left * values, mask), matmul(unit, right))
    return PrincipalAxes(scores, values, *_leverage(left, mask))


def group_blocks(x: PrincipalAxes, groups: Int[np.ndarray, " n"], mask: Mask) -> list[GroupBlock]:
    """Groups of like size share a block, so that filling up at most doubles the rows."""
    basis = jax.lax.stop_gradient(divide_or_zero(x.scores, x.values))
    constant = jnp.ones_like(basis[:, :1]) / jnp.sqrt(jnp.maximum(count_rows(basis, mask), 1))
    span = jnp.hstack([basis, keep_rows(constant, mask)])
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    blocks = []
    for bits in sorted({len(one).bit_length() for one in members}):
        alike = [one for one in members if len(one).bit_length() == bits]
        m = max(map(len, alike))
        rows = jnp.array(np.array([[*one, *[len(groups)] * (m - len(one))] for one in alike], "i4"))
        leverage, vectors = jax.vmap(lambda own: eigh(outer(own)))(_take(span, rows))
        slack = jnp.where(1 - leverage > NOISE_ROUNDINGS * eps(basis), 1 - leverage, 0)
        blocks.append(GroupBlock(rows, slack, vectors))
    return blocks


def _take(columns: Float[Array, "n l"], rows: Int[Array, "..."]) -> Float[Array, "... l"]:
    return columns.at[rows].get(mode="fill", fill_value=0)


def _leverage(basis: Float[Array, "n k"], mask: Mask) -> tuple[Array, Array, Array]:
    """The last three fields of `PrincipalAxes`.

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


class Fit:
    """Ridge regression of y on x for any ridge.

    With H the hat matrix, row i's left-out residual is ((I - H)y)ᵢ / (I - H)ᵢᵢ. Both are built from
    what the ridge holds back, and never as a difference, which would cancel on wide layers.
    """

    def __init__(self, x: PrincipalAxes, y: Float[Array, "n l"]) -> None:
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

    def _shrinking(self, ridge: Ridge) -> tuple[Array, Array]:
        """The share of each axis that the ridge holds back, and the diagonal of I - H."""
        held_back = ridge / (self._x.values**2 + ridge)
        return held_back, self._x.slack + matmul(self._basis**2, held_back)

    def _residual(self, parts: tuple[Array, Array], held_back: Float[Array, " k"]) -> Array:
        inside, outside = parts
        return outside + matmul(self._basis, held_back[:, None] * inside)

    def error(
        self, ridge: Ridge, x: Float[Array, "n k"], y: Float[Array, "n l"]
    ) -> Float[Array, ""]:
        """The sum of the squared left-out residuals. `x` and `y` come again for their gradients."""
        values, held_back = self._x.values, self._shrinking(ridge)[0]
        residual = self._residual(self._parts, held_back)

        # I - H moves by -(EWᵀ + WEᵀ), with E = (I - H) dX and W = X(XᵀX + ridge)⁻¹.
        e, w = self._residual(self._split(x), held_back), self._x.scores / (values**2 + ridge)
        moved = matmul(e, matmul(w.T, self._y)) + matmul(w, matmul(e.T, self._y))
        residual = with_gradient_of(residual, self._residual(self._split(y), held_back) - moved)
        return self._left_out_error(ridge, residual, e, w)

    def _left_out_error(self, ridge: Ridge, residual: Array, e: Array, w: Array) -> Array:
        diagonal = with_gradient_of(self._shrinking(ridge)[1], -2 * jnp.sum(e * w, axis=1))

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


class GroupFit(Fit):
    """The same where a whole group G is left out. Its residuals are (I - H)_GG⁻¹ ((I - H)y)_G."""

    def __init__(self, x: PrincipalAxes, y: Float[Array, "n l"], blocks: list[GroupBlock]) -> None:
        super().__init__(x, y)
        self._blocks = jax.lax.stop_gradient(blocks)

    def _left_out_error(self, ridge: Ridge, residual: Array, e: Array, w: Array) -> Array:
        root, (inside, outside) = jnp.sqrt(self._shrinking(ridge)[0]), self._parts

        def of_group(group: GroupBlock) -> Float[Array, ""]:
            def own(columns: Float[Array, "n l"]) -> Float[Array, "m l"]:
                return matmul(group.vectors.T, _take(columns, group.rows))

            # The block is FᵀF and the residual Fᵀc. Least squares on F and c keeps the digits that
            # forming the block would lose where a group's rows are nearly equal.
            slack = jnp.sqrt(group.slack)
            q, r = unbatched_on_cpu(
                lambda f: tuple(jnp.linalg.qr(f)),
                jnp.vstack([jnp.diag(slack), (own(self._basis) * root).T]),
            )
            c = jnp.vstack([divide_or_zero(own(outside), slack[:, None]), root[:, None] * inside])
            # A group that has all the rows that count leaves nothing to fit on.
            r += jnp.diag(jnp.diagonal(r) == 0)
            inverse = solve_triangular(r, jnp.eye(len(r), dtype=r.dtype))
            left_out = matmul(inverse, matmul(q.T, c))

            moved = matmul(own(e), own(w).T)
            change = own(residual) + matmul(moved + moved.T, left_out)
            left_out = with_gradient_of(left_out, matmul(inverse, matmul(inverse.T, change)))
            return dot(left_out, left_out)

        return jnp.stack([jax.lax.map(of_group, block).sum() for block in self._blocks]).sum()

    def best_ridge(self) -> Float[Array, ""]:
        """No cheap bounds are known, so every error is computed, in one loop that compiles once."""
        steps = jnp.array([*_EXPONENTS, *np.ravel(_STEPS)], self._y.dtype)
        ends = jnp.array(np.cumsum([len(_EXPONENTS), *map(len, _STEPS)]))

        def try_next(i: Int[Array, ""], state: tuple[Array, ...]) -> tuple[Array, ...]:
            origin, best, least = state
            origin = jnp.where((i == ends).any(), best, origin)
            error = self.error(10 ** (origin + steps[i]), self._x.scores, self._y)
            return origin, jnp.where(error < least, origin + steps[i], best), jnp.fmin(error, least)

        zero = jnp.zeros((), steps.dtype)
        return 10 ** jax.lax.fori_loop(0, len(steps), try_next, (zero, zero, zero + jnp.inf))[1]
