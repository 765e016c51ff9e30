"""The table engine. `pairwise`, sweeps, streams and permutation tests all score through it."""

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jdsim.core.arguments import check_choice, check_positive
from jdsim.core.prepared import Prepared
from jdsim.core.protocol import Protocol
from jdsim.core.steps import as_score, compare
from jdsim.equations import alignment
from jdsim.linalg.inner_table import Order, inner_table
from jdsim.linalg.routes import platform
from jdsim.linalg.sharding import pass_round
from jdsim.linalg.stacks import cell_table

Precision = Literal["exact", "fast"] | float
Table = Float[Array, "M N"]

_NAMED_PRECISIONS = {"exact": 0.0, "fast": 1e-3}


def table(
    measure: Protocol,
    left: list[Prepared],
    right: list[Prepared] | None = None,
    wanted: Bool[Array, "M N"] | None = None,
    *,
    axis: str | None = None,
    order: Order | None = None,
) -> Table:
    """The score of each prepared value on the left against each one on the right.

    Args:
        left, right: Stacks of any shapes. Without `right`, `left` meets itself.
        wanted: The other cells may hold anything.
        axis: Inside `shard_map`, the devices that each hold a part of both sides. Each gets the
            rows of its own part, and the columns of all parts.
        order: For a measure that is a cosine. By default the cheaper one.
    """

    def across(*values: Array) -> Array:
        joined = jnp.concatenate(values)
        return joined if axis is None else jax.lax.all_gather(joined, axis, tiled=True)

    def each_cell(field: Callable[[Prepared], Any]) -> tuple[Any, Any]:
        """Numbers of each value, as columns for the left and as rows for the right."""
        down = jax.tree.map(lambda *values: jnp.concatenate(values)[:, None], *map(field, left))
        return down, jax.tree.map(across, *map(field, others))

    others = right or left
    defined = jnp.logical_and(*each_cell(lambda stack: stack.defined))
    is_mirrored = right is None and measure.symmetric and axis is None
    from_cosine = measure.traits.from_cosine
    if defined.size == 1:
        # A single pair goes straight to `compare`, which allows matrices sharded by rows.
        pair = jax.tree.map(lambda leaf: leaf[0], (left[0], others[0]))
        return compare(measure, *pair).reshape(1, 1)
    if from_cosine is None:
        # A batch cannot skip cells. An accelerator gains from it even so.
        is_full = wanted is None and not is_mirrored
        in_rows = measure.traits.scores_in_batches and (is_full or not platform().is_host)
        if wanted is not None:
            defined &= wanted | wanted.T if is_mirrored else wanted
        scores = _cell_by_cell(measure, left, others, defined, axis, is_mirrored, in_rows)
    else:
        a, b = ([stack.value.form for stack in side] for side in (left, others))
        norms = each_cell(lambda stack: stack.value._replace(form=None, present=None))
        scores = from_cosine(alignment(*norms, inner_table(a, b if right else None, axis, order)))
    scores = jnp.where(defined, scores, jnp.nan)
    return jnp.where(np.tri(len(scores), dtype=bool), scores.T, scores) if is_mirrored else scores


def _cell_by_cell(
    measure: Protocol,
    left: list[Prepared],
    right: list[Prepared],
    wanted: Bool[Array, "M N"],
    axis: str | None,
    is_mirrored: bool,
    in_rows: bool,
) -> Table:
    """`score` of each wanted cell. If the table `is_mirrored`, only its upper triangle.

    `in_rows` skips nothing, and scores a row of cells at a time under `vmap`.
    """

    def score(a: Any, b: Any) -> Float[Array, ""]:
        return as_score(measure, measure.score(a, b))

    def against(right: list[Prepared], device: Array | int) -> Table:
        down, across = (np.cumsum([0, *map(count, side)]) for side in (left, right))
        chosen = wanted.reshape(len(wanted), -1, across[-1])[:, device]
        chosen = jnp.triu(chosen) if is_mirrored else chosen

        def block(i: int, j: int) -> Table:
            cells = chosen[down[i] : down[i + 1], across[j] : across[j + 1]]
            if is_mirrored and i > j:
                return jnp.zeros(cells.shape, jnp.float32)
            if in_rows:
                return jax.lax.map(
                    lambda a: jax.vmap(partial(compare, measure, a))(right[j]), left[i]
                )
            return cell_table(score, left[i].value, right[j].value, cells)

        return jnp.block([[block(i, j) for j in range(len(right))] for i in range(len(left))])

    left = _merged(left)
    return pass_round(against, _merged(right), axis)


def _merged(stacks: list[Prepared]) -> list[Prepared]:
    """Neighbours of one shape as one stack, since `score` is compiled for each pair of stacks."""
    return [concatenate(*alike) for _, alike in itertools.groupby(stacks, layout)]


def concatenate(*stacks: Prepared) -> Prepared:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks)


def part(stack: Prepared, start: Int[Array, ""] | int, size: int = 1) -> Prepared:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), stack)


def stack_of_one(value: Prepared) -> Prepared:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], value)


def count(stack: Prepared) -> int:
    return np.size(stack.defined)


def layout(stack: Prepared) -> Hashable:
    """Equal for stacks that can be joined."""
    leaves, structure = jax.tree.flatten(stack)
    return structure, *((leaf.shape[1:], leaf.dtype) for leaf in leaves)


def bound_of(precision: object) -> float:
    """The most by which a score may be off at that precision."""
    if isinstance(precision, str):
        check_choice("precision", precision, _NAMED_PRECISIONS, ", or a number between 0 and 1")
        return _NAMED_PRECISIONS[precision]
    check_positive("precision", precision)
    if not (bound := float(cast(float, precision))) < 1:
        raise ValueError(f"precision is {precision}, but must lie between 0 and 1, as 0.01 does.")
    return bound


def check_precision(precision: object) -> Precision:
    """The precision by its name if it has one, so that 1e-3 and "fast" are the same."""
    bound = bound_of(precision)
    names = {own: name for name, own in _NAMED_PRECISIONS.items()}
    return cast(Precision, names.get(bound, bound))
