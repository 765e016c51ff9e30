"""The table engine. `pairwise`, sweeps, streams and permutation tests all score through it."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jdsim.core.arguments import check_choice
from jdsim.core.prepared import Prepared
from jdsim.core.protocol import Protocol
from jdsim.core.steps import as_score, compare
from jdsim.equations import alignment
from jdsim.linalg import rounding
from jdsim.linalg.guards import with_gradient_of
from jdsim.linalg.inner_table import Order, inner_table
from jdsim.linalg.sharding import pass_round
from jdsim.linalg.stacks import cell_table

Precision = Literal["exact", "fast"]
Table = Float[Array, "M N"]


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
    if defined.size == 1 and not (from_cosine and any(map(_is_rounded, left + others))):
        # One score needs no order, and this way its matrices may be sharded by rows.
        pair = jax.tree.map(lambda leaf: leaf[0], (left[0], others[0]))
        return compare(measure, *pair).reshape(1, 1)
    if from_cosine is None:
        in_rows = measure.traits.scores_in_batches and wanted is None and not is_mirrored
        if wanted is not None:
            defined &= wanted | wanted.T if is_mirrored else wanted
        scores = _cell_by_cell(measure, left, others, defined, axis, is_mirrored, in_rows)
    else:
        a, b = ([stack.value.form for stack in side] for side in (left, others))
        norms = each_cell(lambda stack: stack.value._replace(form=None, present=None))
        scores = from_cosine(alignment(*norms, inner_table(a, b if right else None, axis, order)))
    scores = jnp.where(defined, scores, jnp.nan)
    return jnp.where(np.tri(len(scores), dtype=bool), scores.T, scores) if is_mirrored else scores


def fast_table(measure: Protocol, left: list[Prepared], right: list[Prepared] | None) -> Table:
    """`table` in bfloat16, if the platform gains by that and all values keep the bound.

    This is for traced values. A sweep rounds each value once it is prepared.
    """
    exact, stacks = partial(table, measure, left, right), left + (right or [])
    if not all(can_round(measure, stack) for stack in stacks):
        return exact()

    def on_accelerator() -> Table:
        short, keeps_bound = zip(*map(rounded, jax.lax.stop_gradient(stacks)), strict=True)
        sides = list(short[: len(left)]), right and list(short[len(left) :])
        return jax.lax.cond(
            jnp.concatenate(keeps_bound).all(),
            lambda: with_gradient_of(table(measure, *sides), exact()),
            exact,
        )

    return jax.lax.platform_dependent(cpu=exact, default=on_accelerator)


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


def check_precision(precision: object) -> None:
    check_choice("precision", precision, get_args(Precision))


def can_round(measure: Protocol, value: Prepared) -> bool:
    return measure.traits.from_cosine is not None and rounding.can_round(value.value)


def rounded(stack: Prepared) -> tuple[Prepared, Bool[Array, " m"]]:
    """The stack in bfloat16, and which of its values then keep the bound of `"fast"`."""
    value, keeps_bound = jax.vmap(rounding.rounded)(stack.value)
    return replace(stack, value=value), keeps_bound


def _is_rounded(stack: Prepared) -> bool:
    return any(map(rounding.is_rounded, jax.tree.leaves(stack.value.form)))
