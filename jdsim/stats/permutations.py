"""Whether a score is higher than shuffled examples give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jdsim.core.arguments import Data
from jdsim.core.checks import two_operands
from jdsim.core.draws import as_key, check_draws, check_permutations
from jdsim.core.grid import Match
from jdsim.core.measure import Measure
from jdsim.linalg.devices import on_own_device
from jdsim.measures.dcka import DCKA
from jdsim.stats import judging
from jdsim.stats.beyond import valid_test
from jdsim.stats.records import describe
from jdsim.sweeps.draws import DrawnPair, DrawnTable
from jdsim.sweeps.run import started
from jdsim.sweeps.store.place import Where

if TYPE_CHECKING:
    import xarray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class PermutationTest:
    """What `permutation_test` returns.

    Attributes:
        value: The score.
        pvalue: The share of all orders tried, the real one included, that score at least as high.
            For dCKA and dRSA, the larger of that and the p-value of the test on their residuals.
        samples: The score of each random order.
    """

    value: Float[Array, ""]
    pvalue: Float[Array, ""]
    samples: Float[Array, " resamples"] = field(repr=False)

    __repr__ = describe


@on_own_device
def permutation_test(
    x: Data,
    y: Data,
    inputs: Data = None,
    inputs_y: Data = None,
    *,
    measure: Measure = DCKA(),
    key: PRNGKeyArray,
    resamples: int = 999,
    groups: Data = None,
    memory: float | str | None = None,
) -> PermutationTest:
    """Test, on one side, whether `y` is related to `x`, and if deconfounded, beyond the inputs.

    The rows of `y` are shuffled while all else stays, `inputs_y` too. The p-value is
    (1 + orders that score at least as high) / (1 + orders): never 0. Orders whose score is
    undefined are left out. It is NaN if all are, as for distances with missing pairs.

    Where both sides follow the confounder, shuffles alone would find them related. So dCKA and dRSA
    must also pass a test of their residuals. Other deconfounded measures, and cosine and
    correlation distances, have no such test and are refused there. If only `y` follows the
    confounder they shuffle `x`, or under `jit` give a p-value of NaN. Whether training made two
    networks alike is another question, which `jdsim.compare` and `jdsim.stats.null_test` answer.

    A plain or a debiased measure prepares `y` once and reorders the result, in at most O(n²) an
    order. The other deconfounded measures prepare `y` again each time.

    Args:
        x, y, inputs, inputs_y: As for the measure. Confounders may be raw or prepared.
        measure: Any measure, with its options.
        key: Draws the orders.
        resamples: How many orders to try, from 19 to a million.
        groups: One label for each row, such as a token's sentence. Whole groups of equal size then
            change places, each with its rows in their order. By default the groups are those of a
            capture, or row labels that repeat. False takes the rows as independent.
        memory: The budget that chunks of orders keep to, as for `sweep`.

    >>> inputs, noise = jax.random.normal(jax.random.key(0), (2, 100, 4))
    >>> result = permutation_test(inputs**2, inputs**2 + noise, inputs, key=jax.random.key(1))
    >>> print(f"{result.pvalue:.3f}")
    0.001
    """
    key = as_key(key)
    check_permutations(resamples, 0.95, "resamples")
    pair = DrawnPair(measure, two_operands(x, y, inputs, inputs_y), memory, groups)
    shuffles, beyond = valid_test(pair, pair.shuffles(key, resamples))
    return _result(pair.scores(shuffles), 0.0 if beyond is None else beyond)


@jax.jit
def _result(scores: Float[Array, " 1+resamples"], beyond: Float[Array, ""]) -> PermutationTest:
    value, samples = scores[0], judging.with_ties(scores[0], scores[1:])
    pvalue = jnp.maximum(judging.pvalue(value, samples), beyond)
    return PermutationTest(value, pvalue.astype(value.dtype), samples)


def shuffled(
    xs: Mapping,
    ys: Mapping | None,
    *,
    inputs: Data,
    inputs_y: Data,
    measure: Measure,
    match: Match,
    of_x: bool,
    key: PRNGKeyArray,
    permutations: int,
    groups: Data,
    memory: float | str | None,
    store: Where | None,
    progress: bool,
) -> xarray.DataArray:
    """The null of `calibrate`: the table of `sweep` under each shuffle, along a last dim `draw`."""
    check_draws("permutations", permutations, 1, "for a null")
    with started((xs, ys, inputs, inputs_y), measure, match, None, memory, store, progress) as run:
        drawn = DrawnTable(run, groups)
        shuffles = replace(drawn.shuffles(key, permutations), of_x=of_x)
        return drawn.labelled(drawn.scores(shuffles)[1:])
