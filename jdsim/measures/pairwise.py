"""Many representations against many: one preparation each, then products."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jdsim.core import checks, engine, stacking, steps
from jdsim.core.arguments import Data, as_array, from_cuda
from jdsim.core.checks import Operand, check_measure
from jdsim.core.confounders import identity
from jdsim.core.engine import Precision
from jdsim.core.entries import for_each
from jdsim.core.matrices import is_stack
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared
from jdsim.core.row_labels import indexes
from jdsim.core.stacking import PreparedStack
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.guards import is_traced
from jdsim.linalg.normalize import Mask
from jdsim.measures.approximate import is_too_rough, within_bound
from jdsim.measures.dcka import DCKA
from jdsim.measures.precision import Job, Ways, is_within_max_bytes, quickest_ways

Collection = Sequence[Data] | Mapping[Hashable, Data] | Data

_stacked = jax.jit(steps.stacked)


@on_own_device
def pairwise(
    xs: Collection,
    ys: Collection = None,
    *,
    inputs: Collection = None,
    inputs_y: Collection = None,
    measure: Measure = DCKA(),
    mask: Data = None,
    precision: Precision = "exact",
) -> Float[Array, "M N"]:
    """The score of each of M representations against each of N.

    Each representation and each distinct confounder is prepared once, so the cost is M + N
    preparations, not M·N. All prepared values are held at once. An undefined layer gives NaN in
    its own cells only. It works under `jit`, `vmap` and `grad`.

    Args:
        xs, ys: Sequences or mappings of arrays of any widths, or one stacked array of shape
            (M, n, ...). Without `ys`, `xs` is compared with itself.
        inputs: One confounder for all, raw or prepared, or a list, tuple or mapping with one for
            each of `xs`. A plain measure ignores it.
        inputs_y: The same for `ys`, which otherwise use `inputs`.
        measure: Any measure, with its options.
        mask: Which rows count, for the CKA family.
        precision: The most by which a score may be off, as for `sweep`. Traced arrays are scored
            exactly, since the quickest way depends on their values: see `fingerprint`.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> layers = [jnp.tanh(inputs), inputs**2, jax.nn.relu(inputs[:, :5])]
    >>> pairwise(layers[:2], layers, inputs=inputs).shape
    (2, 3)
    """
    check_measure(measure)
    bound = engine.bound_of(precision)
    if not measure.deconfounded:
        inputs = inputs_y = None
    given = _operands(measure, "xs", xs, "inputs", inputs)
    count = len(given)
    if ys is not None or inputs_y is not None:
        confounder = ("inputs", inputs) if inputs_y is None else ("inputs_y", inputs_y)
        borrows = inputs_y is None and isinstance(xs, Mapping) and isinstance(ys, Mapping)
        given += _operands(
            measure, "ys", xs if ys is None else ys, *confounder, list(xs) if borrows else ()
        )
    operands, mask = checks.shapes(measure, given, mask)
    if bound and not is_traced([mask, *((o.data, o.inputs) for o in operands)]):
        ways = _quickest_ways(measure, bound, operands, count)
        if ways and (stacks := _within_bound(ways, operands, mask)):
            return _table(ways[0], stacks, count)
    return _table(measure, _prepare(measure, operands, mask, count), count)


def _prepare(
    measure: Measure, operands: list[Operand], mask: Mask, split: int = 0
) -> list[PreparedStack]:
    ready = checks.on_device(measure, operands, mask)
    return stacking.prepare(
        measure, stacking.with_prepared_inputs(measure, ready, mask), mask, split
    )


def _quickest_ways(measure: Measure, bound: float, operands: list[Operand], count_x: int) -> Ways:
    layers = [checks.sizes_of(o.data, o.inputs) for o in operands]
    cells = count_x * (len(operands) - count_x) or count_x**2 / 2
    job = Job(layers, len({identity(o.inputs) for o in operands}), cells)

    def fits(way: Measure) -> bool:
        return all(is_within_max_bytes(way, sizes) for sizes in set(layers))

    ways = quickest_ways(measure, bound, job, [o.inputs for o in operands], fits)
    return tuple(filter(fits, ways))


def _within_bound(ways: Ways, operands: list[Operand], mask: Mask) -> list[PreparedStack]:
    """Each layer by the first way that keeps the bound, or nothing if some layer has none."""
    ready = checks.on_device(ways[0], operands, mask)
    values = {}
    for members in stacking.groups(identity(operand.inputs) for operand in ready):
        inputs = ready[members[0]].inputs
        confounder = cache(lambda way, inputs=inputs: steps.prepare_inputs(way, inputs, mask))
        for index in members:
            value = within_bound(ways, ready[index].data, confounder, mask)
            if is_traced(value) or is_too_rough(value):
                return []
            values[index] = value
    alike = stacking.groups(str(jax.tree.map(np.shape, values[i])) for i in range(len(ready)))
    return [PreparedStack(own, _stacked([values[i] for i in own])) for own in alike]


def _operands(
    measure: Measure,
    name: str,
    many: Collection,
    inputs_name: str,
    inputs: Collection,
    listed_for: Sequence = (),
) -> list[Operand]:
    """Each representation with its confounder."""
    if not isinstance(many, Mapping | Sequence):
        # The members of a labelled stack keep their labels.
        many = many if indexes(many) else as_array(from_cuda(many), name)
        if many.ndim < 3 and not is_stack(measure.data_kind, many):
            raise ValueError(
                f"{name} has shape {many.shape}, but must be a list of representations or a stack "
                f"of shape (M, n, ...). For one representation, pass [{name}]."
            )
    named = dict(many if isinstance(many, Mapping) else enumerate(many))
    if not named:
        raise ValueError(f"{name} is empty. Pass at least one representation.")
    confounders = for_each(inputs, inputs_name, name, list(named), listed_for)
    pairs = zip(named.items(), confounders, strict=True)
    return [Operand(f"{name}[{key!r}]", x, *confounder) for (key, x), confounder in pairs]


class _Members(NamedTuple):
    measure: Measure
    # The number of the operand in each place of each stack. Those under `count_x` are the xs.
    members: tuple[tuple[int, ...], ...]
    count_x: int


def _table(measure: Measure, stacks: list[PreparedStack], count_x: int) -> Float[Array, "M N"]:
    members, values = zip(*stacks, strict=True)
    return _compiled_table(_Members(measure, members, count_x), list(values))


@steps.step
def _compiled_table(layout: _Members, stacks: list[Prepared]) -> Float[Array, "M N"]:
    measure, members, count = layout
    left, right = [], []
    for stack, own in zip(stacks, members, strict=True):
        xs = sum(index < count for index in own)
        left += [engine.part(stack, 0, xs)] if xs else []
        right += [engine.part(stack, xs, len(own) - xs)] if xs < len(own) else []
    scores = engine.table(measure, left, right or None)
    order = np.concatenate(members)
    rows, columns = np.argsort(order[order < count]), np.argsort(order[order >= count])
    return scores[np.ix_(rows, columns if right else rows)]
