"""Whether two layers share more than their confounders explain, which shuffles cannot tell.

Two layers that both follow a confounder keep some of it in their prepared values, and a shuffle
destroys that too. Their U-centred residuals A and B, with no projection, have a product of 0 on
average unless more is shared. That product is a U-statistic: with hᵢ = Σⱼ AᵢⱼBᵢⱼ, the standard
error of mean(h) is at most 2 sd(h) / √n. The tests here are written as measures, so that tables of
p-values are computed as tables of scores are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.core.arguments import known
from jdsim.core.confounders import Confounders
from jdsim.core.draws import Shuffles
from jdsim.core.embeddings import FiniteEmbeddings
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.centering import row_effects, u_center
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.distances import unfold_triangle
from jdsim.linalg.forms import Dense, Factor, Form, densify, diagonal, shape_of
from jdsim.linalg.normalize import Flag, Mask, rescale
from jdsim.linalg.products import matmul
from jdsim.linalg.regression import fitted_mixture, subtract, subtract_mean
from jdsim.measures.cka import KernelMeasure
from jdsim.measures.rsa import DRSA
from jdsim.sweeps.draws import Drawn

# A layer follows its confounder if the p-value of their product is under this.
_FOLLOWS = 0.01


def valid_test(drawn: Drawn, shuffles: Shuffles) -> tuple[Shuffles, Any]:
    """The shuffles to make, and any further p-value that each cell must reach."""
    measure, groups = drawn.measure, drawn.groups
    if not measure.deconfounded:
        return shuffles, None
    of_row = tuple(groups.of_row.tolist()) if groups else None
    if _has_test(measure):
        return shuffles, drawn.scores(None, _Beyond(measure, of_row))[0]

    # Shuffles alone are exact for a side that is unrelated to the confounder.
    flags = drawn.scores(None, _Follows(measure, of_row))[0]
    x_follows, y_follows = flags % 2 == 1, flags >= 2
    if known(flags) is None:
        return shuffles, jnp.where(y_follows, jnp.nan, 0)
    if x_follows.any() and y_follows.any():
        x = drawn.names[0][np.atleast_2d(x_follows).any(1).argmax()]
        y = drawn.names[1][np.atleast_2d(y_follows).any(0).argmax()]
        raise ValueError(
            f"{x} and {y} both follow the confounder, so under {measure} they would beat shuffled "
            "rows even if they shared nothing else. Judge them against untrained networks, with "
            "jdsim.compare or jdsim.stats.null_test, or pass a measure that has a test for this, "
            "such as DCKA() or DRSA()."
        )
    return replace(shuffles, of_x=bool(y_follows.any())), None


def _has_test(measure: Measure) -> bool:
    if isinstance(measure, DRSA):
        # These drop each row's norm from the confounder, and two layers may share just that.
        return not {measure.distance, measure.features} & {"cosine", "correlation"}
    return isinstance(getattr(measure, "measure", measure), KernelMeasure)


def _is_linear(measure: Measure) -> bool:
    """Whether adding noise to the confounder gives a matrix that is linear in the confounder's."""
    if isinstance(measure, DRSA):
        return measure.distance == "sqeuclidean" and measure.correlation != "partial_spearman"
    return getattr(measure, "kernel", "linear") == "linear"


class _AlwaysDefined(FiniteEmbeddings):
    """Where the measure's own score is undefined, so is the p-value of its shuffles."""

    def is_defined(self, value: Any) -> Flag:
        return jnp.array(True)


@dataclass(frozen=True, repr=False)
class _Beyond(Measure):
    """The p-value of the product of two residuals. Each group of rows counts as one, its mean."""

    measure: Measure
    groups: tuple[int, ...] | None

    deconfounded = True
    symmetric = True

    def embed_inputs(self, inputs: Any, mask: Mask) -> tuple[Any, Flag]:
        return self.measure.embed_inputs(inputs, mask)

    def embed(self, x: Rows, confounder: Any) -> Any:  # type: ignore[override]
        k, members, removed = self._matrices(x, confounder)
        if not _is_linear(self.measure):
            # Entries depend nonlinearly on the confounder's, in both layers, so fit powers too.
            entries = [rescale(subtract_mean(densify(member))) for member in members]
            members += [Dense(one**power) for one in entries for power in (2, 3)]
        return self._residual(k, members + removed)

    def score(self, a: Any, b: Any) -> Float[Array, ""]:
        return _pvalue(a, b)

    def own_traits(self) -> Traits:
        own = self.measure.traits
        return Traits(own.reads, _AlwaysDefined(), cost=own.cost, inputs_kind=own.inputs_kind)

    def _matrices(self, x: Rows, confounder: Any) -> tuple[Form, list[Form], list[Form]]:
        """The layer's, its confounders', and the projector onto any directions that were removed.

        Removing those spreads a Gram's diagonal over that projector, in every layer alike.
        """
        fit, n = self.measure.fit_regression(x, confounder), x.shape[0]

        def square(form: Form) -> Form:
            if not fit.is_triangle:
                return form
            upper = unfold_triangle(densify(form), n)
            return Dense(upper + upper.T)

        directions = getattr(confounder, "directions", None)
        removed: list[Form] = [] if directions is None else [Factor(directions)]
        return square(fit.k), list(map(square, fit.members)), removed

    def _residual(self, k: Form, regressors: list[Form]) -> Form:
        def of_groups(form: Form) -> Form:
            if self.groups is None:
                return form
            if isinstance(form, Factor):
                return Factor(self._means(form.left))
            return Dense(self._means(self._means(form.matrix).T))

        return _residual(of_groups(k), list(map(of_groups, regressors)))

    def _means(self, rows: Float[Array, "n k"]) -> Float[Array, "groups k"]:
        groups = np.array(self.groups)
        sizes = np.bincount(groups)
        return jax.ops.segment_sum(rows, groups, len(sizes)) / sizes[:, None].astype(rows.dtype)


@dataclass(frozen=True, repr=False)
class _Follows(_Beyond):
    """Which layers follow their confounders: 1 for x, plus 2 for y."""

    symmetric = False

    def embed(self, x: Rows, confounder: Any) -> Any:  # type: ignore[override]
        k, members, removed = self._matrices(x, confounder)
        own, *others = (self._residual(form, removed) for form in (k, *members))
        return jnp.array([_pvalue(own, other) for other in others]).min() < _FOLLOWS

    def score(self, a: Any, b: Any) -> Float[Array, ""]:
        return 1.0 * a + 2.0 * b

    own_traits = _Beyond.own_traits


def _residual(k: Form, regressors: Sequence[Form]) -> Form:
    """What the regressors leave of k, U-centred. A factor's diagonal is left in, to be skipped."""
    n, columns = shape_of(k)[0], [shape_of(form)[1] for form in (k, *regressors)]
    if sum(columns) >= n:
        k, *regressors = (Dense(densify(form)) for form in (k, *regressors))
    if regressors:
        _, slopes = fitted_mixture(k, Confounders(*regressors), u_center, non_negative=False)
        if isinstance(k, Dense):
            k = Dense(
                k.matrix - sum(a * densify(z) for a, z in zip(slopes, regressors, strict=True))
            )
        else:
            # One factor of all the regressors' columns, each with its own regressor's slope.
            joint = Factor(jnp.hstack([z.left for z in regressors]))  # type: ignore[union-attr]
            k = subtract(k, jnp.repeat(slopes, np.array(columns[1:])), joint)
    if isinstance(k, Dense):
        return u_center(k)
    left, right = k.columns
    effects = row_effects(matmul(left, right.sum(0)) - diagonal(k), n)[:, None]
    ones = jnp.ones_like(effects)
    return Factor(jnp.hstack([left, effects, ones]), jnp.hstack([right, -ones, -effects]))


def _pvalue(a: Form, b: Form) -> Float[Array, ""]:
    """One-sided, for two results of `_residual`."""
    if isinstance(a, Factor) and isinstance(b, Factor):
        (a_left, a_right), (b_left, b_right) = a.columns, b.columns
        with_diagonal = jnp.sum(matmul(a_left, matmul(a_right.T, b_right)) * b_left, axis=1)
        h = with_diagonal - diagonal(a) * diagonal(b)
    else:
        h = jnp.sum(_entries(a) * _entries(b), axis=1)
    t = h.mean() / (2 * h.std(ddof=1) / len(h) ** 0.5)
    return jax.scipy.special.ndtr(-jnp.nan_to_num(t))


def _entries(form: Form) -> Float[Array, "n n"]:
    # A dense form has zeros on its diagonal, which hide those of a factor that it meets.
    return form.matrix if isinstance(form, Dense) else matmul(form.left, form.columns[1].T)
