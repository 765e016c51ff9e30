"""How well one representation predicts another, on examples that the fit has not seen."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.core import data_checks
from jdsim.core.arguments import Checked, Data, width, working_dtype
from jdsim.core.data_checks import deviations, library, quantile, some_rows, spaced
from jdsim.core.data_kinds import CenteredFeatures, Indices
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.groups import carried_groups, group_numbers
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.core.row_labels import RowLabels
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.ridge import (
    Fit,
    GroupBlock,
    GroupFit,
    PrincipalAxes,
    group_blocks,
    principal_axes,
)

# Far below any resolved variance, so it gives the limit: least squares of the least norm.
_NO_RIDGE = 1e-20
# In float32, a row this many times the others spoils the third digit: alone, in a group, and in a
# group under a fixed ridge, which may be far too small for it.
_MASSIVE, _MASSIVE_IN_GROUP, _MASSIVE_AT_FIXED_RIDGE = 5e4, 1000, 100
# Repeats are sought for this many rows, among their nearest neighbours, in this many columns.
_PROBES, _NEIGHBOURS, _COLUMNS = 128, 32, 2048
# With fewer features than this, or than this share of the rows, a fit cannot memorise rows.
_MIN_WIDTH, _MIN_SHARE = 8, 0.01
# By chance, about a tenth of the rows seem to have a repeat.
_MAX_REPEATED = 0.3
_ADVICE = (
    "A row that is left out is then predicted from its repeats, so unrelated layers score high. "
    "Pass Predictivity(groups=...) with each row's stimulus, or its stretch of a time series, or "
    "groups=False if the rows are separate examples. On the command line those are --groups and "
    "--no-groups."
)


class _Grouped(NamedTuple):
    axes: PrincipalAxes
    blocks: list[GroupBlock]


class _ManyAxes(FiniteEmbeddings):
    def is_defined(self, value: PrincipalAxes | _Grouped) -> Flag:
        return (value.axes if isinstance(value, _Grouped) else value).values[0] > 0

    def reordering(self, value: PrincipalAxes | _Grouped, n: int) -> Reorder | None:
        if isinstance(value, _Grouped):
            return None

        def reordered(order: Indices) -> PrincipalAxes:
            outliers = jnp.argsort(order)[value.outliers].astype(value.outliers.dtype)
            rows = value.scores[order], value.values, value.slack[order]
            return PrincipalAxes(*rows, outliers, value.from_others[:, order])

        return reordered


class _Groups(tuple):
    """Each row's group as a number. Unlike what it was `given` as, it can be hashed."""

    given: Any = None

    def __repr__(self) -> str:
        return f"<{max(self) + 1} groups of {len(self)} rows>"


@dataclass(frozen=True)
class _GroupedFeatures(CenteredFeatures):
    """Features whose row labels must agree with those of a Series of groups, or not repeat."""

    groups: Any = field(compare=False)

    def accept(self, value: Data, name: str) -> Checked:
        if self.groups is None and carried_groups(value) is not None:
            raise ValueError(f"the rows of {name} are labelled as repeats or groups. {_ADVICE}")
        labels = RowLabels()
        labels.check(value, name)
        labels.check(self.groups, "groups")
        return super().accept(value, name)


@dataclass(frozen=True, kw_only=True, repr=False)
class Predictivity(Measure):
    """The leave-one-out R² of y from x, by ridge regression with an intercept. It is asymmetric.

    The features of y weigh by their variance. The score is at most 1, and about 0 or below for
    independent layers of any width. It is NaN for a constant layer. A layer costs one SVD, and a
    pair O(nk²), where k is the width, or n if that is less. It has first-order
    gradients, and takes a mask. Its error is up to eps times the ratio of x's largest singular
    value to its least, if that is more than 1e-5. A few massive columns do not add to it, and a
    row 10,000 times the others adds up to 1e-3.

    Args:
        ridge: The penalty as a multiple of ‖X‖² for centred X, which frees it of the data's scale:
            scikit-learn's `alpha` is `ridge * ‖X‖²`. 0 is least squares. By default it is the one
            with the least leave-one-out error among 17 tried, from 1e-10 to 100.
        groups: One label for each row, such as its stimulus or its sentence. Whole groups are then
            left out. Without it a layer whose rows nearly repeat is refused, as the repeats of a
            row would give it away. False leaves out single rows even so.

    >>> x = jax.random.normal(jax.random.key(0), (500, 4))
    >>> print(f"{Predictivity()(x, x[:, :2]):.1f} {Predictivity()(x[:, :2], x):.1f}")
    1.0 0.5
    """

    ridge: float | None = None
    groups: Data = None

    score_range = -math.inf, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        ridge = 0 if self.ridge is None else self.ridge
        if not (isinstance(ridge, numbers.Real) and 0 <= float(ridge) < math.inf):
            raise ValueError(f"ridge is {ridge!r}, but must be a number from 0 up, or None.")
        if self.groups is not False and not isinstance(self.groups, _Groups | None):
            groups = _Groups(group_numbers(self.groups, np.size(self.groups)).tolist())
            if not any(groups):
                raise ValueError("groups has only one label, so no rows are left to fit on.")
            groups.given = self.groups
            object.__setattr__(self, "groups", groups)

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> PrincipalAxes | _Grouped:
        axes = principal_axes(x, mask)
        if not self.groups:
            return axes
        if len(self.groups) != len(x):
            raise ValueError(
                f"groups has {len(self.groups)} labels, but the layer has {len(x)} rows. It needs "
                "one label a row, so it cannot score the halves that an interval takes."
            )
        return _Grouped(axes, group_blocks(axes, np.array(self.groups), mask))

    def score(self, a: Any, b: Any) -> Float[Array, ""]:
        x, y = (getattr(side, "axes", side) for side in (a, b))
        fit = GroupFit(x, y.scores, a.blocks) if self.groups else Fit(x, y.scores)
        ridge = fit.best_ridge() if self.ridge is None else max(self.ridge, _NO_RIDGE)
        return 1 - fit.error(ridge, x.scores, y.scores)

    def own_traits(self) -> Traits:
        reads = _GroupedFeatures(self.groups and self.groups.given)
        return Traits(reads=reads, makes=_ManyAxes(), takes_mask=True)

    def check_layer(self, layer: Checked, name: str, mask: Mask) -> Checked:
        def is_massive(ratio: float) -> str:
            return (
                f"a row of {name} is {ratio:,.0f} times the others, so float32 cannot give its "
                "predictivity. Drop that row, or use float64 with jax_enable_x64."
            )

        def repeats(share: float) -> str:
            return f"{share:.0%} of the rows of {name} nearly repeat. {_ADVICE}"

        if self.groups is None and width(layer) >= max(_MIN_WIDTH, _MIN_SHARE * len(layer)):
            layer = data_checks.refuse_if(
                layer, _share_repeated, repeats, above=_MAX_REPEATED, mask=mask
            )
        if working_dtype(layer) == np.float64:
            return layer
        in_group = _MASSIVE_IN_GROUP if self.ridge is None else _MASSIVE_AT_FIXED_RIDGE
        limit = in_group if self.groups else _MASSIVE
        return data_checks.refuse_massive(layer, is_massive, in_span=False, above=limit, mask=mask)


def _share_repeated(x: Any) -> Any:
    """The share of rows whose few nearest neighbours are set apart from all the next ones."""
    xp, flat = library(x), x.reshape(len(x), -1)
    rows, counts = deviations(flat[:, spaced(flat.shape[1], _COLUMNS)])
    probes = some_rows(rows, counts, _PROBES)
    # Beside one massive column, all rows would lie on a line, so such columns are scaled down.
    sizes = xp.sort(abs(rows[probes]), axis=0)
    usual = quantile(sizes[-1], sizes[-1] > 0)
    rows = rows / xp.maximum(sizes[len(sizes) * 9 // 10 - 1], usual)
    norms = xp.where(counts, (rows**2).sum(1), np.inf)
    # Smaller distances are mostly rounding.
    floor = 1e-5 * norms[probes, None]
    squared = xp.maximum(norms[probes, None] + norms - 2 * rows[probes] @ rows.T, floor)

    last = max(2, min(_NEIGHBOURS, len(x) // 2))
    nearest = xp.sort(xp.partition(squared, last, axis=1)[:, : last + 1], axis=1)
    # A larger set of close rows is a cluster, unless they are equal.
    inner, outer = nearest[:, 1 : last // 2 + 1], nearest[:, 2 : last // 2 + 2]
    equals = ((squared <= floor) & (norms[probes, None] == norms)).sum(1)
    is_copy = (inner <= 0.01 * outer).any(1) | (equals > last // 2)
    # Noisy repeats are not much nearer than the others, but a gap follows them. Fewer neighbours
    # leave wider gaps by chance.
    rest = (nearest[:, -1:] - outer) * (_NEIGHBOURS / last) ** 2
    is_repeated = (is_copy | (outer - inner > rest)[:, :-1].any(1)) & xp.isfinite(nearest[:, -1])
    # One-hot labels repeat by design, and a constant layer has no score in any case.
    is_exempt = ((flat[probes] != 0).sum(1) <= 2).all() | (norms[probes] == 0).all()
    # In a smooth series a row has two equally near neighbours, and the next are clearly further.
    first, second, third = (nearest[:, min(place, last)] for place in (1, 2, 3))
    is_in_series = (second < 1.5 * first) & (third > 1.5 * second) & xp.isfinite(third)
    return ~is_exempt * xp.maximum(is_repeated.mean(), is_in_series.mean())
