"""One compiled step for halves and shuffles: a table of scores under each of many row indices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jdsim.core import engine, stacking
from jdsim.core.checks import Operand
from jdsim.core.confounders import map_members
from jdsim.core.draws import Draws, Halves, Shuffles
from jdsim.core.embeddings import Embeddings
from jdsim.core.prepared import Inputs, Prepared
from jdsim.core.protocol import Protocol
from jdsim.linalg.centering import u_center
from jdsim.linalg.forms import Dense, Factor, Normed
from jdsim.linalg.products import matmul
from jdsim.linalg.stacks import map_stack


class Layout(NamedTuple):
    """What a program must know of its layers, beside their shapes."""

    measure: Protocol
    # The place of each x and of each y among the layers, and of each layer's confounder.
    xs: tuple[int, ...]
    ys: tuple[int, ...]
    confounders: tuple[int, ...]
    # Whether to reorder prepared factors as n×n matrices.
    as_matrices: bool
    # The size of the work of preparing for one draw, as `map_stack` takes it.
    elements: int


def reordered_as(measure: Protocol) -> Embeddings | None:
    """The kind of embedding that a shuffle may reorder, or None if y must be prepared again.

    Deconfounding leaves a mark on every layer through the Grams' diagonals, which reordering would
    move away from the other side's. A debiased measure leaves those diagonals out.
    """
    plain: Any = getattr(measure, "measure", measure) if measure.deconfounded else measure
    if measure.deconfounded and not (
        plain.traits.from_cosine and getattr(plain, "debiased", False)
    ):
        return None
    kind = plain.traits.makes
    return None if type(kind).reordering is Embeddings.reordering else kind


def tables(
    block: Layout,
    layers: list[Any],
    confounders: list[Inputs],
    draws: Draws | None,
    indices: Int[Array, " draws"],
) -> Float[Array, "draws xs ys"]:
    """The table under each of those draws or, without `draws`, the one table of all rows.

    A half takes its rows from every array. A shuffle reorders one side, while confounders stay.
    """
    measure, take_rows = block.measure, block.measure.data_kind.take_rows

    def operands(layers: list[Any], confounders: list[Inputs]) -> list[Operand]:
        pairs = zip(layers, block.confounders, strict=True)
        given = [Operand("", x, "", confounders[place]) for x, place in pairs]
        return stacking.with_prepared_inputs(measure, given, None)

    def prepare(given: Sequence[Operand]) -> list[stacking.PreparedStack]:
        stacks = stacking.prepare(measure, list(given), None)
        if block.as_matrices:
            return [stack._replace(values=_as_matrices(stack.values)) for stack in stacks]
        return stacks

    def sides(
        given: list[Operand],
    ) -> tuple[list[stacking.PreparedStack], list[stacking.PreparedStack]]:
        left = prepare([given[i] for i in block.xs])
        return left, left if block.xs == block.ys else prepare([given[i] for i in block.ys])

    def of_half(index: Array) -> Float[Array, "xs ys"]:
        def half(array: Any) -> Any:
            return take_rows(array, rows)

        assert draws
        rows = draws.rows(index)
        halved = operands(list(map(half, layers)), [map_members(half, z) for z in confounders])
        return _table(measure, *sides(halved))

    def of_shuffle(index: Array) -> Float[Array, "xs ys"]:
        assert isinstance(draws, Shuffles)
        order = draws.rows(index)
        side, prepared = (block.xs, left) if draws.of_x else (block.ys, right)
        moved = (kind and _reordered(kind, prepared, order)) or prepare(
            [whole[i]._replace(data=take_rows(whole[i].data, order)) for i in side]
        )
        return _table(measure, moved, right) if draws.of_x else _table(measure, left, moved)

    if isinstance(draws, Halves):
        return map_stack(of_half, indices, block.elements)
    whole, kind = operands(layers, confounders), reordered_as(measure)
    left, right = sides(whole)
    if draws is None:
        return _table(measure, left, right)[None]
    if not kind:
        return map_stack(of_shuffle, indices, block.elements)
    # Under `vmap`, reordering is slower, and U-centred factors always take their path for outliers.
    shuffled = jax.lax.map(of_shuffle, indices)
    # Reordering makes distances with missing pairs NaN, so draw 0 is scored without it.
    return jnp.where(indices[:, None, None] == 0, _table(measure, left, right), shuffled)


def _table(
    measure: Protocol, left: list[stacking.PreparedStack], right: list[stacking.PreparedStack]
) -> Float[Array, "xs ys"]:
    others = None if right is left else [stack.values for stack in right]
    scores = engine.table(measure, [stack.values for stack in left], others)
    rows, columns = (np.concatenate([stack.members for stack in side]) for side in (left, right))
    return scores[np.ix_(rows.argsort(), columns.argsort())]


def _reordered(
    kind: Embeddings, stacks: list[stacking.PreparedStack], order: Int[Array, " n"]
) -> list[stacking.PreparedStack] | None:
    """None if these values have no short cut after all."""

    def reorder(one: Prepared) -> Any:
        short_cut = kind.reordering(one.value, one.rows)
        return short_cut and replace(one, value=short_cut(order))

    moved = [stack._replace(values=jax.vmap(reorder)(stack.values)) for stack in stacks]
    return moved if all(stack.values for stack in moved) else None


def _as_matrices(stack: Prepared) -> Prepared:
    def dense(form: Factor) -> Any:
        left, right = form.columns
        matrix = Dense(matmul(left, right.T))
        return matrix if form.removed is None else u_center(matrix)

    value = stack.value
    if not (isinstance(value, Normed) and isinstance(value.form, Factor)):
        return stack
    return replace(stack, value=value._replace(form=jax.vmap(dense)(value.form)))
