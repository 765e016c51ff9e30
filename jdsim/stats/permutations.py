"""Whether a score is higher than shuffled examples give."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jdsim.core import engine, steps
from jdsim.core.arguments import Data
from jdsim.core.confounders import once_each
from jdsim.core.draws import as_key, check_draws
from jdsim.core.groups import Groups
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared, PreparedInputs
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.guards import eps
from jdsim.linalg.stacks import BATCH_ELEMENTS, map_stack
from jdsim.measures.dcka import DCKA
from jdsim.stats.levels import draws_needed
from jdsim.stats.loading import Loader
from jdsim.stats.records import describe

# Three rows have only six orders.
_MIN_ROWS = 4
# Orders that tie in exact arithmetic differ by up to this many roundings.
_TIE_ROUNDINGS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class PermutationTest:
    """What `permutation_test` returns.

    Attributes:
        value: The score.
        pvalue: The share of all orders tried, the real one included, that score at least as high.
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
    """Test, on one side, that `y` is unrelated to `x` and to the confounders.

    The rows of `y` are shuffled while all else stays, `inputs_y` too. The p-value is
    (1 + orders that score at least as high) / (1 + resamples): never 0. It is NaN if the score is,
    or those of most orders, as for distances with missing pairs, which a shuffle would move.

    Any two networks that saw the same inputs are related, so a small p-value does **not** show
    that they share more than the inputs explain. For that, see `jdsim.stats.null_test`.

    A plain measure prepares `y` once and reorders the result, in at most O(n²) an order or, for
    narrow data, one product of the features. A deconfounded one prepares `y` again each time.

    Args:
        x, y, inputs, inputs_y: As for the measure. Confounders may be raw or prepared.
        measure: Any measure, with its options.
        key: Draws the orders.
        resamples: How many orders to try, at least 19.
        groups: One label for each row, such as a token's sentence. Whole groups of equal size then
            change places, each with its rows in their order.
        memory: The budget that chunks of orders keep to, as for `sweep`.

    >>> inputs, noise = jax.random.normal(jax.random.key(0), (2, 50, 4))
    >>> result = permutation_test(inputs**2, inputs**2 + noise, inputs, key=jax.random.key(1))
    >>> print(f"{result.pvalue:.3f}")
    0.001
    """
    key = as_key(key)
    check_draws(resamples, draws_needed(0.95), "for the p-value to reach 0.05")
    loader = Loader.of_pair(measure, x, y, inputs, inputs_y, memory)
    (scores,) = shuffled_columns(measure, loader, 1, key, resamples, groups)
    value, samples = scores[0, 0], scores[0, 1:]
    # An order whose score is undefined counts against the result.
    pvalue = (1 + (~(samples < value)).sum(dtype=value.dtype)) / (1 + resamples)
    undefined = jnp.isnan(value) | (2 * jnp.isnan(samples).sum() > resamples)
    return PermutationTest(value, jnp.where(undefined, jnp.nan, pvalue), samples)


def shuffled_columns(
    measure: Measure, loader: Loader, xs: int, key: PRNGKeyArray, draws: int, groups: Data
) -> Iterator[Float[Array, "xs 1+draws"]]:
    """The scores of the first `xs` operands against each later one: as it is, and then shuffled.

    All of the later ones are shuffled by the same orders.
    """
    if loader.n < _MIN_ROWS:
        raise ValueError(f"a permutation test needs {_MIN_ROWS} rows, but x has {loader.n}.")
    grouped = loader.groups(groups)
    if grouped:
        grouped.check_for_permutations()
    if not measure.deconfounded:
        loader.prefer_matrices(xs)
    loader.check_held(xs)
    confounders = once_each(
        lambda o: steps.prepare_inputs(measure, loader.load(o.inputs, o.inputs_name), None),
        loader.operands,
        attrgetter("inputs"),
    )
    layers = (
        (loader.load(operand.data, operand.name), z)
        for operand, z in zip(loader.operands, confounders, strict=True)
    )
    left, places = _stacks(steps.prepare(measure, x, z, None) for x, z in islice(layers, xs))
    for y, z in layers:
        prepared = steps.prepare(measure, y, z, None)
        sizes = draws, loader.elements(loader.n)
        yield _column(measure, *sizes, key, grouped, left, prepared, y, z)[places]


def _stacks(values: Iterable[Prepared]) -> tuple[list[Prepared], Int[np.ndarray, " values"]]:
    """One stack for each shape, and the place of each value in those stacks."""
    alike: dict[Hashable, dict[int, Prepared]] = defaultdict(dict)
    for index, value in enumerate(map(engine.stack_of_one, values)):
        alike[engine.layout(value)][index] = value
    stacks = [engine.concatenate(*members.values()) for members in alike.values()]
    return stacks, np.argsort([index for members in alike.values() for index in members])


@partial(jax.jit, static_argnums=(0, 1, 2))
def _column(
    measure: Measure,
    draws: int,
    elements: int,
    key: PRNGKeyArray,
    groups: Groups | None,
    left: list[Prepared],
    b: Prepared,
    y: Any,
    inputs: PreparedInputs | None,
) -> Float[Array, "xs 1+draws"]:
    """`left` against `b`, which was prepared from `y` and `inputs`, and against its shuffles."""
    # Reordering a deconfounded value would reorder its confounder too.
    reorder = None if measure.deconfounded else measure.traits.makes.reordering(b.value, b.rows)

    def shuffled(index: Array) -> Prepared:
        own_key = jax.random.fold_in(key, index)
        order = groups.permutation(own_key) if groups else jax.random.permutation(own_key, b.rows)
        if reorder:
            return replace(b, value=reorder(order))
        return steps.prepare(measure, measure.data_kind.take_rows(y, order), inputs, None)

    def score(indices: Int[Array, " batch"]) -> Float[Array, "batch xs"]:
        return engine.table(measure, left, [map_stack(shuffled, indices, elements)]).T

    # Each batch reads all of `left`, so it takes at least as many orders as that has values.
    xs = sum(map(engine.count, left))
    batches = math.ceil(draws / max(xs, BATCH_ELEMENTS // elements))
    indices = jnp.arange(batches * math.ceil(draws / batches)).reshape(batches, -1)
    samples = jax.lax.map(score, indices).reshape(-1, xs)[:draws].T
    value = engine.table(measure, left, [engine.stack_of_one(b)])
    is_tied = jnp.abs(samples - value) <= _TIE_ROUNDINGS * eps(value) * jnp.abs(value)
    return jnp.hstack([value, jnp.where(is_tied, value, samples)])
