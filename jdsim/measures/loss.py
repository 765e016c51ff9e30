"""dCKA as a training loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.routes import Method
from jdsim.measures import checks, steps
from jdsim.measures.arguments import DEFAULT_MAX_BYTES, Data, as_array
from jdsim.measures.cka import Kernel
from jdsim.measures.dcka import DCKA


def dcka_loss(
    x: Data,
    y: Data,
    inputs: Data,
    inputs_y: Data = None,
    *,
    target: float | Float[Array, ""] = 1.0,
    kernel: Kernel = "linear",
    bandwidth: float = 1.0,
    psd: bool = True,
    intercept: bool = False,
    debiased: bool = False,
    method: Method = "auto",
    mask: Data = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, ""]:
    """|dCKA - target|, to hold a representation at a chosen similarity to another.

    Where dCKA is undefined, as for a collapsed layer, the loss is max(target, 1 - target) with a
    zero gradient, so that collapse is not rewarded. NaN or inf in the data gives NaN. Gradients
    reach `x`, `y` and the confounders: stop those that should stay fixed.

    Args:
        target: 1 pulls the two together, 0 pushes them apart, and a value between holds them
            there (Cui et al. 2022, section 5). It may be traced.
        x, y, inputs, inputs_y, and the other options: As for `dcka`, with the same cost.

    >>> x, teacher, inputs = jax.random.normal(jax.random.key(0), (3, 64, 8))
    >>> loss, gradient = jax.value_and_grad(dcka_loss)(x, teacher, inputs)
    >>> bool(dcka_loss(x - gradient, teacher, inputs) < loss)
    True
    """
    measure = DCKA(
        kernel=kernel,
        bandwidth=bandwidth,
        psd=psd,
        intercept=intercept,
        debiased=debiased,
        method=method,
        max_bytes=max_bytes,
    )
    _check_target(target, measure._lowest_score)
    score, finite = steps.score_pair(measure, *checks.pair(measure, x, y, inputs, inputs_y, mask))
    goal = jnp.asarray(target, score.dtype)
    undefined = jnp.isnan(score)
    gap = jnp.abs(jnp.where(undefined, 0, score) - goal)
    worst = jax.lax.stop_gradient(jnp.maximum(goal, 1 - goal))
    return jnp.where(finite, jnp.where(undefined, worst, gap), jnp.nan)


def _check_target(target: Data, lowest: float) -> None:
    value = as_array(target, "target")
    if value.ndim:
        raise ValueError(f"target has shape {value.shape}, but must be one number.")
    if not isinstance(value, jax.core.Tracer) and not lowest <= float(value) <= 1:
        raise ValueError(f"target is {value}, but dCKA lies between {lowest:g} and 1.")
