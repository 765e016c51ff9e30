"""The compiled steps that every entry point is made of. Their arguments are already checked."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.forms import inner
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.sharding import on_automatic_axes
from jdsim.linalg.stacks import inner_table, map_stack
from jdsim.measures.arguments import Checked, as_matrix
from jdsim.measures.prepared import Confounder, Prepared, PreparedInputs

if TYPE_CHECKING:
    from jdsim.measures.base import Measure


def compiled(step: Callable) -> Any:
    """`jit` for a step whose first argument is the measure."""

    @wraps(step)
    def sharded(measure: Measure, *args: Any) -> Any:
        return on_automatic_axes(partial(step, measure), *args)

    return jax.jit(sharded, static_argnums=0)


def _load(measure: Measure, x: Checked | ColumnSum, mask: Mask) -> tuple[Rows, Flag]:
    return (x, x.finite) if isinstance(x, ColumnSum) else measure._clean(as_matrix(x), mask)


@compiled
def prepare_inputs(measure: Measure, inputs: Confounder, mask: Mask) -> PreparedInputs | None:
    if inputs is None or isinstance(inputs, PreparedInputs):
        return inputs
    z, finite = _load(measure, inputs, mask)
    content, usable = measure._embed_inputs(z, mask)
    return PreparedInputs(content, finite & usable, mask, z.shape, measure._input_kind)


@compiled
def prepare(measure: Measure, x: Checked, inputs: Confounder, mask: Mask) -> Prepared:
    rows, finite = _load(measure, x, mask)
    content, confounder = None, prepare_inputs(measure, inputs, mask)
    if confounder is not None:
        dtype = jnp.result_type(*jax.tree.leaves((rows, confounder.content)))
        rows, content = jax.tree.map(lambda a: a.astype(dtype), (rows, confounder.content))
        finite &= confounder.finite
        if mask is not None:
            # Traced masks could not be compared when the arguments were checked.
            finite &= (mask == confounder.mask).all()

    embedding = measure._embed(rows, content, mask)
    finite &= embedding.finite
    defined = embedding.defined & finite
    if mask is not None:
        defined &= mask.sum() >= measure._min_rows
    weight = divide_or_zero(1.0, sqrt_or_zero(jnp.where(defined, embedding.squared_norm, 0)))
    return Prepared(embedding.form, weight, finite, x.shape[0], measure._kind)


@compiled
def prepare_stack(
    measure: Measure, arrays: list[Checked], inputs: PreparedInputs | None, mask: Mask
) -> Prepared:
    """Representations of one shape, prepared by one compilation and stacked."""
    n = len(arrays[0])
    elements = n * max(n, arrays[0].size // n)
    return map_stack(lambda x: prepare(measure, x, inputs, mask), jnp.stack(arrays), elements)


def _cosine(
    measure: Measure,
    product: Float[Array, "*shape"],
    weight_a: Float[Array, "*#shape"],
    weight_b: Float[Array, "*#shape"],
) -> Float[Array, "*shape"]:
    """The score from an inner product. Where it is NaN its gradient is zero."""
    cosine = jnp.clip(product * weight_a * weight_b, measure._lowest_score, 1)
    return jnp.where((weight_a > 0) & (weight_b > 0), cosine, jnp.nan)


@compiled
def compare(measure: Measure, a: Prepared, b: Prepared) -> Float[Array, ""]:
    return _cosine(measure, inner(a.form, b.form), a.weight, b.weight)


@compiled
def compare_stacks(
    measure: Measure, a: Prepared, b: Prepared, wanted: Bool[Array, "M N"] | None = None
) -> Float[Array, "M N"]:
    """All pairs. Cells that are not `wanted` may hold anything."""
    return _cosine(measure, inner_table(a.form, b.form, wanted), a.weight[:, None], b.weight)


@compiled
def score_pair(
    measure: Measure, x: Checked, y: Checked, inputs: Confounder, inputs_y: Confounder, mask: Mask
) -> tuple[Float[Array, ""], Flag]:
    """The score, and whether the data was finite."""
    shared = prepare_inputs(measure, inputs, mask)
    a = prepare(measure, x, shared, mask)
    b = prepare(measure, y, shared if inputs_y is None else inputs_y, mask)
    return compare(measure, a, b), a.finite & b.finite
