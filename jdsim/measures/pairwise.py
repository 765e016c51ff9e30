"""Many representations against many: one preparation each, then products."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jdsim.core import checks, engine, steps
from jdsim.core.arguments import Data, arrays_of, as_array, from_cuda, width
from jdsim.core.checks import check_measure
from jdsim.core.confounders import identity, once_each
from jdsim.core.engine import Precision
from jdsim.core.matrices import is_stack
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared
from jdsim.core.row_labels import indexes
from jdsim.linalg.devices import on_own_device
from jdsim.measures.dcka import DCKA

Collection = Sequence[Data] | Mapping[Hashable, Data] | Data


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
        precision: `"fast"` multiplies in bfloat16 on an accelerator, as `sweep` does, and moves a
            score by under 1e-3. On a CPU that gains nothing, so it is the same as `"exact"`.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> layers = [jnp.tanh(inputs), inputs**2, jax.nn.relu(inputs[:, :5])]
    >>> pairwise(layers[:2], layers, inputs=inputs).shape
    (2, 3)
    """
    check_measure(measure)
    engine.check_precision(precision)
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
    operands, mask = checks.operands(measure, given, mask)

    prepared = once_each(
        lambda z: steps.prepare_inputs(measure, z, mask), (s.inputs for s in operands)
    )
    operands = [operand._replace(inputs=z) for operand, z in zip(operands, prepared, strict=True)]

    # Operands of one shape and confounder share a program, on whichever side they are. But parting
    # its result is a copy, which n×n matrices are spared.
    groups = defaultdict(list)
    for index, (_, x, _, z) in enumerate(operands):
        is_dense = measure.estimate_cost(len(x), width(x), width(z)).is_dense
        groups[x.shape, x.dtype, identity(z), is_dense and index < count].append(index)
    # The engine is quickest with stacks of one shape next to each other.
    members = tuple(tuple(groups[key]) for key in sorted(groups, key=lambda key: key[0]))
    stacks = [
        steps.prepare_stack(measure, [operands[i].data for i in m], operands[m[0]].inputs, mask)
        for m in members
    ]
    return _table(_Layout(measure, precision, members, count), stacks)


def _operands(
    measure: Measure,
    name: str,
    many: Collection,
    inputs_name: str,
    inputs: Collection,
    listed_for: Sequence = (),
) -> list[checks.Operand]:
    """Each representation with its confounder."""
    if not isinstance(many, Mapping | Sequence):
        # The members of a labelled stack keep their labels.
        many = many if indexes(many) else as_array(from_cuda(many), name)
        if many.ndim < 3 and not is_stack(measure.data_kind, many):
            raise ValueError(
                f"{name} has shape {many.shape}, but must be a list of representations or a stack "
                f"of shape (M, n, ...). For one representation, pass [{name}]."
            )
    named = dict(arrays_of(many, name)) if isinstance(many, Mapping) else dict(enumerate(many))
    if not named:
        raise ValueError(f"{name} is empty. Pass at least one representation.")
    confounders = checks.for_each(inputs, inputs_name, name, list(named), listed_for)
    pairs = zip(named.items(), confounders, strict=True)
    return [checks.Operand(f"{name}[{key!r}]", x, *confounder) for (key, x), confounder in pairs]


class _Layout(NamedTuple):
    measure: Measure
    precision: Precision
    # The number of the operand in each place of each stack. Those under `count_x` are the xs.
    members: tuple[tuple[int, ...], ...]
    count_x: int


@steps.step
def _table(layout: _Layout, stacks: list[Prepared]) -> Float[Array, "M N"]:
    measure, precision, members, count = layout
    left, right = [], []
    for stack, own in zip(stacks, members, strict=True):
        xs = sum(index < count for index in own)
        left += [engine.part(stack, 0, xs)] if xs else []
        right += [engine.part(stack, xs, len(own) - xs)] if xs < len(own) else []
    table = engine.fast_table if precision == "fast" else engine.table
    scores = table(measure, left, right or None)
    order = np.concatenate(members)
    rows, columns = np.argsort(order[order < count]), np.argsort(order[order >= count])
    return scores[np.ix_(rows, columns if right else rows)]
