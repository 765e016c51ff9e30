"""Prepare many representations at once, with one compiled program for all that share a shape."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdsim.core import steps
from jdsim.core.arguments import width
from jdsim.core.checks import Operand
from jdsim.core.confounders import identity
from jdsim.core.costs import Cost
from jdsim.core.prepared import Inputs, Prepared, PreparedInputs
from jdsim.core.protocol import Protocol
from jdsim.linalg.normalize import Mask
from jdsim.linalg.stacks import map_stack


class PreparedStack(NamedTuple):
    """Prepared values along a first axis, and the index of the operand in each place."""

    members: tuple[int, ...]
    values: Prepared


def groups(keys: Iterable[Hashable]) -> list[tuple[int, ...]]:
    """The indices of equal keys, in order of first appearance."""
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return list(map(tuple, indices.values()))


def with_prepared_inputs(measure: Protocol, operands: list[Operand], mask: Mask) -> list[Operand]:
    """The same operands, with each distinct confounder prepared once."""
    distinct = list({identity(operand.inputs): operand for operand in operands}.values())
    prepared: dict[Hashable, PreparedInputs | None] = {}
    for members in groups(_inputs_key(measure, operand) for operand in distinct):
        alike = [distinct[i].inputs for i in members]
        is_ready = alike[0] is None or isinstance(alike[0], PreparedInputs)
        done = alike if is_ready else _prepare_inputs(measure, alike, mask)
        prepared.update(zip(map(identity, alike), done, strict=True))
    return [operand._replace(inputs=prepared[identity(operand.inputs)]) for operand in operands]


def prepare(
    measure: Protocol, operands: list[Operand], mask: Mask, split: int = 0
) -> list[PreparedStack]:
    """Operands whose confounders are prepared, as stacks in order of shape.

    The caller means to cut the stacks at the operand `split`. A cut is a copy, so n×n matrices
    from before and after it are never stacked together.
    """
    uses = Counter((o.data.shape, identity(o.inputs)) for o in operands)

    def key(index: int, operand: Operand) -> Hashable:
        x, z = operand.data, operand.inputs
        # A confounder that serves several layers is passed once, and not copied for each.
        inputs = identity(z) if uses[x.shape, identity(z)] > 1 else _inputs_key(measure, operand)
        return x.shape, x.dtype, inputs, _cost(measure, operand).is_dense and index < split

    def stack(members: tuple[int, ...]) -> PreparedStack:
        arrays, inputs = [operands[i].data for i in members], [operands[i].inputs for i in members]
        given = inputs[0] if all(z is inputs[0] for z in inputs) else inputs
        return PreparedStack(members, steps.prepare_stack(measure, arrays, given, mask))

    alike = groups(key(index, operand) for index, operand in enumerate(operands))
    # The engine is quickest with stacks of one shape next to each other.
    return list(map(stack, sorted(alike, key=lambda members: operands[members[0]].data.shape)))


def _inputs_key(measure: Protocol, operand: Operand) -> Hashable:
    """Equal for confounders that may be stacked. Large n×n ones are not worth the copy."""
    if not _cost(measure, operand).gains_from_batching(len(operand.data)):
        return identity(operand.inputs)
    leaves, structure = jax.tree.flatten(operand.inputs)
    return structure, *((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)


def _cost(measure: Protocol, operand: Operand) -> Cost:
    return measure.estimate_cost(len(operand.data), width(operand.data), width(operand.inputs))


@steps.step
def _prepare_inputs(measure: Protocol, alike: list[Inputs], mask: Mask) -> list[Any]:
    if len(alike) == 1:
        return [steps.prepare_inputs(measure, alike[0], mask)]
    n = len(jax.tree.leaves(alike)[0])
    stack = map_stack(
        lambda z: steps.prepare_inputs(measure, z, mask),
        steps.stacked(alike),
        n * max(n, width(alike[0])),
    )
    leaves, structure = jax.tree.flatten(stack)
    return [
        jax.tree.unflatten(structure, one) for one in zip(*map(jnp.unstack, leaves), strict=True)
    ]
