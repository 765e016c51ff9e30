"""dCKA as a training loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core import checks, steps
from jdsim.core.arguments import DEFAULT_MAX_BYTES, Data, as_array
from jdsim.core.confounders import map_members, once_each
from jdsim.core.conversion import for_device
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.normalize import Flag
from jdsim.linalg.routes import Method
from jdsim.linalg.sharding import AxisName, gather_rows
from jdsim.measures.cka import Kernel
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
    axis_name: AxisName | None = None,
    kernel: Kernel = "linear",
    bandwidth: float = 1.0,
    psd: bool = True,
    intercept: bool = False,
    debiased: bool = False,
    method: Method = "auto",
    mask: Data = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, ""]:
    """`|dCKA - target|`, to hold a representation at a chosen similarity to another.

    Where dCKA is undefined, as for a collapsed layer, the loss is max(target, 1 - target) with a
    zero gradient, so that collapse is not rewarded. NaN or inf in the data gives NaN. Gradients
    reach `x`, `y` and the confounders: stop those that should stay fixed.

    Args:
        target: 1 pulls the two together, 0 pushes them apart, and a value between holds them
            there (Cui et al. 2022, section 5). It may be traced.
        measure: Any other measure that has a gradient, in place of dCKA and its options here.
        axis_name: Inside `shard_map`, the mesh axis that the rows are split over. Every shard then
            gets the whole batch's loss: `dcka_regularizer` shows how to reduce the gradients.
            Sharded arrays under plain `jit` need nothing.
        x, y, inputs, inputs_y: As for `dcka`, like the other options, and at the same cost.

    >>> x, teacher, inputs = jax.random.normal(jax.random.key(0), (3, 64, 8))
    >>> loss, gradient = jax.value_and_grad(dcka_loss)(x, teacher, inputs)
    >>> bool(dcka_loss(x - gradient, teacher, inputs) < loss)
    True
    """
    dcka = DCKA(
        kernel=kernel,
        bandwidth=bandwidth,
        psd=psd,
        intercept=intercept,
        debiased=debiased,
        method=method,
        max_bytes=max_bytes,
    )
    if measure is not None and dcka != DCKA():
        raise ValueError(f"measure replaces the options of {dcka}. Give them to the measure.")
    measure = dcka if measure is None else measure
    checks.check_measure(measure)
    check_target(measure, target)
    refuse_torch_gradients(x=x, y=y, inputs=inputs, inputs_y=inputs_y)
    x, y, inputs, inputs_y, mask = whole_batch(axis_name, x, y, inputs, inputs_y, mask)
    score, finite = steps.score_pair(measure, *checks.pair(measure, x, y, inputs, inputs_y, mask))
    return distance_to_target(score, finite, target)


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


def distance_to_target(score: Float[Array, ""], finite: Flag, target: Data) -> Float[Array, ""]:
    goal = jnp.asarray(target, score.dtype)
    undefined = jnp.isnan(score)
    gap = jnp.abs(jnp.where(undefined, 0, score) - goal)
    worst = jax.lax.stop_gradient(jnp.maximum(goal, 1 - goal))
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
