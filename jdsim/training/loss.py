"""dCKA as a training loss."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.core import checks, steps
from jdsim.core.arguments import CheckedMask, Data, as_array, known
from jdsim.core.confounders import map_members, once_each
from jdsim.core.conversion import for_device
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.sharding import AxisName, gather_rows
from jdsim.measures.dcka import DCKA


@on_own_device
def dcka_loss(
    x: Data,
    y: Data,
    inputs: Data = None,
    inputs_y: Data = None,
    *,
    target: float | Float[Array, ""] = 1.0,
    measure: Measure | None = None,
    mask: Data = None,
    axis_name: AxisName | None = None,
    **options: Any,
) -> Float[Array, ""]:
    """`|dCKA - target|`, to hold a representation at a chosen similarity to another.

    A batch is a sample, so the score is debiased: it estimates the dCKA of the whole data, and a
    target means the same at any batch size. `debiased=False` gives the paper's score of the batch.

    Where the score is undefined, as for a collapsed layer, the loss is the largest that any score
    could have, with a zero gradient, so that collapse is not rewarded. NaN or inf in the data gives
    NaN. Gradients reach `x`, `y` and the confounders: stop those that should stay fixed.

    Args:
        x, y, inputs, inputs_y: As for `dcka`, and at the same cost.
        target: 1 pulls the two together, 0 pushes them apart, and a value between holds them
            there (Cui et al. 2022, section 5). It may be traced.
        measure: Any measure that has a gradient, in place of dCKA and `options`.
        mask: The real rows of a padded batch. Fewer than the measure needs, which is 4 by default,
            are an error, or an undefined score if the mask is traced.
        axis_name: Inside `shard_map`, the mesh axis that the rows are split over. Every shard then
            gets the whole batch's loss: `dcka_regularizer` shows how to reduce the gradients.
            Sharded arrays under plain `jit` need nothing.
        options: Those of `dcka`, such as `kernel`, except that `debiased` is True by default.

    >>> x, teacher, inputs = jax.random.normal(jax.random.key(0), (3, 64, 8))
    >>> loss, gradient = jax.value_and_grad(dcka_loss)(x, teacher, inputs)
    >>> bool(dcka_loss(x - gradient, teacher, inputs) < loss)
    True
    """
    measure = chosen_measure(measure, options)
    check_target(measure, target)
    refuse_torch_gradients(x=x, y=y, inputs=inputs, inputs_y=inputs_y)
    x, y, inputs, inputs_y, mask = whole_batch(axis_name, x, y, inputs, inputs_y, mask)
    *arrays, mask = checks.pair(measure, x, y, inputs, inputs_y, mask)
    check_real_rows(measure, mask)
    score, finite = steps.score_pair(measure, *arrays, mask)
    return distance_to_target(measure, score, finite, target)


def chosen_measure(measure: Measure | None, options: Mapping[str, Any]) -> Measure:
    if measure is None:
        return partial(DCKA, debiased=True)(**options)
    checks.check_measure(measure)
    if options:
        raise ValueError(f"measure replaces the options {list(options)}. Give them to the measure.")
    return measure


def check_real_rows(measure: Measure, mask: CheckedMask) -> None:
    if (real := known(mask)) is not None and real.sum() < measure.min_rows:
        raise ValueError(
            f"{measure} needs at least {measure.min_rows} rows, but mask keeps {real.sum()}. "
            "Leave the penalty out for this batch."
        )


def refuse_torch_gradients(**arguments: Data) -> None:
    for name, value in arguments.items():
        if any(getattr(leaf, "requires_grad", False) for leaf in jax.tree.leaves(value)):
            raise TypeError(
                f"{name} holds a torch tensor that needs gradients, but the loss is a JAX array, "
                "which cannot pass them back. Train in JAX, or detach it to get only the value."
            )


def whole_batch(axis_name: AxisName | None, *shards: Data) -> list[Data]:
    """The rows of all shards. One array given twice stays one array."""

    def gather(shard: Data) -> Data:
        if axis_name is None or isinstance(shard, PreparedInputs):
            return shard
        rows = for_device(as_array(shard, "a shard"), "a shard")
        return gather_rows(jnp.asarray(rows), axis_name)

    return once_each(lambda shard: map_members(gather, shard), shards)


def distance_to_target(
    measure: Measure, score: Float[Array, "*pairs"], finite: Bool[Array, "*pairs"], target: Data
) -> Float[Array, "*pairs"]:
    goal = jnp.asarray(target, score.dtype)
    undefined = jnp.isnan(score)
    gap = jnp.abs(jnp.where(undefined, 0, score) - goal)
    # The loss must stay finite, so a measure without bounds is taken to score from 0 to 1.
    lowest, highest = measure.score_range
    lowest, highest = 0 if math.isinf(lowest) else lowest, 1 if math.isinf(highest) else highest
    worst = jax.lax.stop_gradient(jnp.maximum(goal - lowest, highest - goal))
    return jnp.where(finite, jnp.where(undefined, worst, gap), jnp.nan)


def check_target(measure: Measure, target: Data) -> None:
    lowest, highest = measure.score_range
    value = as_array(target, "target")
    if value.ndim:
        raise ValueError(f"target has shape {value.shape}, but must be one number.")
    if not isinstance(value, jax.core.Tracer) and not lowest <= float(value) <= highest:
        raise ValueError(
            f"target is {value}, but the score lies between {lowest:g} and {highest:g}."
        )
