"""How well one representation predicts another, on examples that the fit has not seen."""

import math
import numbers
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.core.arguments import Checked, Data, working_dtype
from jdsim.core.data_kinds import CenteredFeatures, Indices
from jdsim.core.embeddings import FiniteEmbeddings, Reorder
from jdsim.core.groups import group_numbers
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits, later_option
from jdsim.core.row_labels import RowLabels
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.ridge import Axes, Block, Fit, GroupFit, group_blocks, principal_axes

# Far below any resolved variance, so it gives the limit: least squares of the least norm.
_NO_RIDGE = 1e-20
# In float32, a row this many times the others spoils the third digit: alone, and in a group.
_MASSIVE, _MASSIVE_IN_GROUP = 5e4, 100
# Near-duplicates are sought for this many rows, and judged against this far a neighbour.
_PROBES, _NEIGHBOUR = 128, 32
# Fewer features cannot learn single rows by heart, and have close rows by chance.
_MIN_WIDTH = 8


class _Grouped(NamedTuple):
    axes: Axes
    blocks: list[Block]


class _ManyAxes(FiniteEmbeddings):
    def is_defined(self, value: Axes | _Grouped) -> Flag:
        return (value.axes if isinstance(value, _Grouped) else value).values[0] > 0

    def reordering(self, value: Axes | _Grouped, n: int) -> Reorder | None:
        if isinstance(value, _Grouped):
            return None

        def reordered(order: Indices) -> Axes:
            outliers = jnp.argsort(order)[value.outliers].astype(value.outliers.dtype)
            rows = value.scores[order], value.values, value.slack[order]
            return Axes(*rows, outliers, value.from_others[:, order])

        return reordered


class _Groups(tuple):
    """Each row's group as a number. Unlike what it was `given` as, it can be hashed."""

    given: Any = None

    def __repr__(self) -> str:
        return f"<{max(self) + 1} groups of {len(self)} rows>"


@dataclass(frozen=True)
class _GroupedFeatures(CenteredFeatures):
    """Features whose row labels must agree with those of a Series of groups."""

    groups: Any = field(compare=False)

    def accept(self, value: Data, name: str) -> Checked:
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
            left out. Without it, repeats of a row give that row away, and there is a warning.

    >>> x = jax.random.normal(jax.random.key(0), (500, 4))
    >>> print(f"{Predictivity()(x, x[:, :2]):.1f} {Predictivity()(x[:, :2], x):.1f}")
    1.0 0.5
    """

    ridge: float | None = None
    groups: Data = later_option(None)

    score_range = -math.inf, 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        ridge = 0 if self.ridge is None else self.ridge
        if not (isinstance(ridge, numbers.Real) and 0 <= float(ridge) < math.inf):
            raise ValueError(f"ridge is {ridge!r}, but must be a number from 0 up, or None.")
        if not isinstance(self.groups, _Groups | None):
            groups = _Groups(group_numbers(self.groups, np.size(self.groups)).tolist())
            if not any(groups):
                raise ValueError("groups has only one label, so no rows are left to fit on.")
            groups.given = self.groups
            object.__setattr__(self, "groups", groups)

    def embed(self, x: Float[Array, "n p"], mask: Mask = None) -> Axes | _Grouped:
        axes = principal_axes(x, mask)
        if self.groups is None:
            return axes
        if len(self.groups) != len(x):
            raise ValueError(
                f"groups has {len(self.groups)} labels, but the layer has {len(x)} rows. It needs "
                "one label a row, so it cannot score the halves that an interval takes."
            )
        return _Grouped(axes, group_blocks(axes, np.array(self.groups), mask))

    def score(self, a: Any, b: Any) -> Float[Array, ""]:
        x, y = (getattr(side, "axes", side) for side in (a, b))
        fit = Fit(x, y.scores) if self.groups is None else GroupFit(x, y.scores, a.blocks)
        ridge = fit.best_ridge() if self.ridge is None else max(self.ridge, _NO_RIDGE)
        return 1 - fit.error(ridge, x.scores, y.scores)

    def own_traits(self) -> Traits:
        reads = CenteredFeatures() if self.groups is None else _GroupedFeatures(self.groups.given)
        return Traits(reads=reads, makes=_ManyAxes(), takes_mask=True)

    def warn_about(self, layer: Checked, name: str) -> None:
        rows = np.asarray(layer, np.float64).reshape(len(layer), -1)
        # Rows of NaN or of zeros may be padding, which a mask leaves out.
        rows = rows[np.isfinite(rows).all(1) & rows.any(1)]
        if len(rows) < self.min_rows:
            return
        rows = rows - np.median(rows[:: -(-len(rows) // 15)], axis=0)
        sizes = np.abs(rows).max(1)
        excess = sizes.max() / np.median(sizes[sizes > 0]) if sizes.any() else 0
        limit = _MASSIVE if self.groups is None else _MASSIVE_IN_GROUP
        if working_dtype(layer) == np.float32 and excess > limit:
            warnings.warn(
                f"a row of {name} is {excess:,.0f} times the others, so float32 cannot give its "
                "predictivity. Drop that row, or use float64 with jax_enable_x64.",
                stacklevel=2,
            )
        if self.groups is None and _has_repeats(rows):
            warnings.warn(
                f"many rows of {name} nearly repeat. A row that is left out is then predicted from "
                "its repeats, so unrelated layers score high. Pass Predictivity(groups=...) with "
                "each row's stimulus, or average the repeats.",
                stacklevel=2,
            )


def _has_repeats(rows: Float[np.ndarray, "n p"]) -> bool:
    """Whether a fifth of the rows have a neighbour far nearer than their other neighbours."""
    # One-hot labels repeat by design.
    if rows.shape[1] < _MIN_WIDTH or (np.count_nonzero(rows, axis=1) <= 2).all():
        return False
    # Beside one massive column, all rows would lie on a line, and so be close by chance.
    # A column's size is taken from below its top, which one massive row would set.
    high, largest = np.quantile(np.abs(rows), [0.9, 1], axis=0, method="lower")
    rows = rows / np.select([high > 0, largest > 0], [high, largest], 1)
    probes, norms = slice(None, None, -(-len(rows) // _PROBES)), np.sum(rows**2, axis=1)
    squared = norms[probes, None] + norms - 2 * rows[probes] @ rows.T
    far = max(1, min(_NEIGHBOUR, len(rows) // 2))
    nearest, usual = np.partition(squared, [1, far])[:, [1, far]].T
    return np.mean(nearest + 1e-12 < 0.1 * usual) > 0.2
