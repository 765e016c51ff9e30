"""The compiled steps that every entry point is made of. Their arguments are already checked."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core.arguments import Checked, as_matrix, width
from jdsim.core.confounders import Confounders, members_of
from jdsim.core.prepared import Inputs, Prepared, PreparedInputs
from jdsim.core.protocol import Protocol
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.normalize import Flag, Mask
from jdsim.linalg.sharding import compiled
from jdsim.linalg.stacks import BATCH_ELEMENTS, map_stack

# `jit` for a function whose first argument, such as the measure, is static.
step = compiled(0)


def clean(measure: Protocol, x: Checked | ColumnSum, mask: Mask) -> tuple[Rows, Flag]:
    """The rows as `embed` takes them, and whether they were finite."""
    if isinstance(x, ColumnSum):
        return x, x.finite
    return measure.data_kind.clean(as_matrix(x), mask)


def with_one_dtype(tree: Any) -> Any:
    """All floats in the widest dtype among them."""
    floats = [a for a in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(a), jnp.floating)]
    dtype = jnp.result_type(*floats)
    return jax.tree.map(lambda a: a.astype(dtype) if any(a is f for f in floats) else a, tree)


@step
def prepare_inputs(measure: Protocol, inputs: Inputs, mask: Mask) -> PreparedInputs | None:
    if inputs is None or isinstance(inputs, PreparedInputs):
        return inputs
    members, finite = zip(*(clean(measure, z, mask) for z in members_of(inputs)), strict=True)
    cleaned = Confounders(*members) if isinstance(inputs, Confounders) else members[0]
    content, usable = measure.embed_inputs(with_one_dtype(cleaned), mask)
    shape = members[0].shape[0], width(cleaned)
    return PreparedInputs(
        content, jnp.array([*finite, usable]).all(), mask, shape, measure.traits.inputs_kind
    )


@step
def prepare(measure: Protocol, x: Checked, inputs: Inputs, mask: Mask) -> Prepared:
    rows, finite = clean(measure, x, mask)
    content, confounder = None, prepare_inputs(measure, inputs, mask)
    if confounder is not None:
        rows, content = with_one_dtype((rows, confounder.content))
        finite &= confounder.finite
        if mask is not None:
            # Traced masks could not be compared when the arguments were checked.
            finite &= (mask == confounder.mask).all()

    embedded = measure.embedded(rows, content, mask)
    finite &= embedded.finite
    defined = embedded.defined & finite
    if mask is not None:
        defined &= mask.sum() >= measure.min_rows
    return Prepared(embedded.value, defined, finite, x.shape[0], measure.prepared_kind)


@step
def prepare_stack(
    measure: Protocol,
    arrays: list[Checked],
    inputs: PreparedInputs | list[PreparedInputs] | None,
    mask: Mask,
) -> Prepared:
    """Representations of one shape, prepared by one compilation and stacked.

    `inputs` is one confounder for all, or a list with one of the same shape for each.
    """
    shared, own = (inputs[0], stacked(inputs)) if isinstance(inputs, list) else (inputs, None)
    n, p = len(arrays[0]), width(arrays[0])
    is_batched = measure.estimate_cost(n, p, width(shared)).gains_from_batching(n)
    elements = n * max(n, p) if is_batched else BATCH_ELEMENTS
    return map_stack(
        lambda one: prepare(measure, one[0], one[1] or shared, mask),
        (stacked(arrays), own),
        elements,
    )


def stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@step
def compare(measure: Protocol, a: Prepared, b: Prepared) -> Float[Array, ""]:
    """Where the score is NaN, its gradient is zero."""
    score = as_score(measure, measure.score(*_frozen_unless(a.defined & b.defined, a, b)))
    return jnp.where(a.defined & b.defined, score, jnp.nan)


def _frozen_unless(defined: Flag, *prepared: Prepared) -> Any:
    """The embeddings. A measure's derivative may be NaN where its score is, and must not spread."""
    return jax.tree.map(
        lambda leaf: jnp.where(defined, leaf, jax.lax.stop_gradient(leaf)),
        [one.value for one in prepared],
    )


def as_score(measure: Protocol, score: Any) -> Float[Array, ""]:
    score = jnp.asarray(score)
    if score.ndim or jnp.iscomplexobj(score):
        raise ValueError(
            f"{type(measure).__name__}.score must return one real number, but gave {score.dtype} "
            f"of shape {score.shape}."
        )
    return score.astype(jnp.promote_types(score.dtype, jnp.float32))


@step
def score_pair(
    measure: Protocol, x: Checked, y: Checked, inputs: Inputs, inputs_y: Inputs, mask: Mask
) -> tuple[Float[Array, ""], Flag]:
    """The score, and whether the data was finite."""
    shared = prepare_inputs(measure, inputs, mask)
    a = prepare(measure, x, shared, mask)
    b = prepare(measure, y, shared if inputs_y is None else inputs_y, mask)
    return compare(measure, a, b), a.finite & b.finite
