"""How far a score would move on other examples, from how far two halves of them disagree."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jdsim.core.arguments import Data, check_choice
from jdsim.core.checks import two_operands
from jdsim.core.draws import check_halvable, check_level, check_resamples
from jdsim.core.measure import Measure
from jdsim.linalg.devices import on_own_device
from jdsim.measures.dcka import DCKA
from jdsim.stats.influence import score_and_influence
from jdsim.stats.records import describe
from jdsim.sweeps.draws import DrawnPair

if TYPE_CHECKING:
    import xarray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Interval:
    """What `interval` returns.

    Attributes:
        value: The score of all rows.
        low: The interval's lower end.
        high: Its upper end.
        samples: The score of each half-sample. Biased measures score higher on fewer rows, so
            these need not lie around `value`.
        level: How often such an interval is meant to cover.
    """

    value: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    samples: Float[Array, " resamples"] = field(repr=False)
    level: float = field(metadata={"static": True})

    __repr__ = describe


@on_own_device
def interval(
    x: Data,
    y: Data,
    inputs: Data = None,
    inputs_y: Data = None,
    *,
    measure: Measure = DCKA(),
    key: PRNGKeyArray | None = None,
    level: float = 0.95,
    method: Literal["halves", "influence"] = "halves",
    resamples: int = 100,
    groups: Data = None,
    memory: float | str | None = None,
) -> Interval:
    """A confidence interval for the mean score over other sets of as many examples.

    The rows are split at random into halves, which are scored apart. Half of the gap between two
    halves varies as the full score does, so the interval is `value` ± Student's t times its root
    mean square, cut to the measure's range. It is for this n, as biased scores fall as n grows,
    and for these two networks. Rows must be independent of each other, or else `groups` must be.
    The ends are NaN if the score of any half is.

    In the manual's simulation, 95% intervals mostly cover 92 to 98%. They fall short for dRSA on
    heavy tails (90 to 94%), and for CKA with more features than rows (87 to 91%). They are too
    wide, at 99%, for dCKA on such data and for CKA near its lowest.

    Args:
        x, y, inputs, inputs_y: As for the measure. Confounders must be raw, not prepared.
        measure: Any measure, with its options.
        key: Draws the halves. They are those of `sweep` with the same key.
        level: How often the interval should cover.
        method: `"influence"` takes the standard error from one gradient, for the measures that
            `influence` takes. It is far faster, needs no key, and leaves `samples` empty.
        groups: One label for each row, such as a token's sentence. Whole groups are then drawn.
            It takes about 8 of like size. The default is as for `permutation_test`.
        resamples: How many halves to score: an even number, at least 10.
        memory: The budget that chunks of halves keep to, as for `sweep`.

    >>> inputs, noise_x, noise_y = jax.random.normal(jax.random.key(0), (3, 200, 8))
    >>> x, y = inputs**2 + noise_x, inputs**2 + noise_y
    >>> result = interval(x, y, inputs, key=jax.random.key(1))
    >>> print(f"{result.low:.1f} {result.high:.1f}")
    0.4 0.5
    """
    check_level(level)
    check_choice("method", method, ["halves", "influence"])
    pair = DrawnPair(measure, two_operands(x, y, inputs, inputs_y), memory, groups)
    grouped = pair.groups
    check_halvable("x", pair.n, grouped)
    count = grouped.effective_count if grouped else math.inf
    if method == "influence":
        value, effects = score_and_influence(x, y, inputs, inputs_y, measure)
        samples, count = effects[:0], min(count, pair.n)
        if grouped:
            effects = jax.ops.segment_sum(effects, grouped.of_row, len(grouped.sizes))
        error = jnp.sqrt(jnp.sum(effects**2) * count / (count - 1))
        reach = _critical_value(level, math.inf, count) * error
    else:
        check_resamples(resamples)
        samples = pair.scores(pair.halves(key, resamples))
        (value,) = pair.scores(None)
        error = _standard_error(samples[::2], samples[1::2])
        reach = _critical_value(level, resamples // 2, count) * error
    low, high = jnp.clip(jnp.stack([value - reach, value + reach]), *measure.score_range)
    return Interval(value, low, high, samples, level)


def sweep_intervals(scores: xarray.DataArray, *, level: float = 0.95) -> xarray.Dataset:
    """The interval of each cell of a resampled sweep, or of any difference or mean of cells.

    Every cell has the same rows in each resample, so subtract first and the noise that two cells
    share drops out. The method is that of `interval`, but the ends are not cut to any range, and
    each interval holds by itself, with no correction for looking at many.

    Args:
        scores: What `sweep(..., resamples=, key=)` returns, or arithmetic on its cells.
        level: How often each interval should cover.

    Returns:
        `value`, `low`, `high` and `standard_error`, over the other dims.

    >>> final, noise = jax.random.normal(jax.random.key(0), (2, 200, 8))
    >>> steps = {100: final + noise, 150: final + noise / 2}
    >>> key = jax.random.key(1)
    >>> scores = sweep(steps, {"final": final}, measure=CKA(), resamples=20, key=key)
    >>> gain = sweep_intervals(scores.sel(x=150) - scores.sel(x=100))
    >>> print(gain.low.item() > 0)
    True
    """
    import xarray

    from jdsim.stats.labelled import labels, require_dims

    check_level(level)
    scores = require_dims(scores, "scores", "resample")
    resamples = scores.sizes["resample"] - 1
    if labels(scores, "resample") != list(range(resamples + 1)):
        raise ValueError(
            "scores must keep the order of its resamples: 0 for all rows, then pairs of halves."
        )
    check_resamples(resamples)
    value = scores.isel(resample=0, drop=True)
    halves = scores.transpose("resample", ...).values[1:]
    error = value.copy(data=_standard_error(halves[::2], halves[1::2]))
    groups = float(scores.coords.get("effective_groups", math.inf))
    reach = _critical_value(level, resamples // 2, groups) * error
    cells = {"value": value, "low": value - reach, "high": value + reach, "standard_error": error}
    return xarray.Dataset(cells, attrs=scores.attrs | {"level": level})


def _standard_error(
    first: Float[Any, "splits *cells"], second: Float[Any, "splits *cells"]
) -> Float[Any, "*cells"]:
    """Two halves are independent, and each has twice the variance of the whole.

    Their plain spread would hold how both drift together, which is most of it near a score of 0.
    """
    return ((first - second) ** 2).mean(0) ** 0.5 / 2


def _critical_value(level: float, splits: float, groups: float) -> float:
    """Student's t. Few splits and few groups each leave the standard error uncertain."""
    from scipy.special import stdtrit

    return float(stdtrit(1 / (1 / splits + 1 / (groups - 1)), (1 + level) / 2))
