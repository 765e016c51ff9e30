"""Check the arguments of one call against each other and against the measure."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from jdsim.core.arguments import (
    Checked,
    CheckedMask,
    Data,
    as_mask,
    check_same_rows,
    known,
    width,
    working_dtype,
)
from jdsim.core.confounders import map_named, members_of, once_each
from jdsim.core.costs import Sizes
from jdsim.core.matrices import check_not_condensed
from jdsim.core.prepared import Inputs, Prepared, PreparedInputs
from jdsim.core.protocol import Protocol
from jdsim.core.row_labels import RowLabels


class Operand(NamedTuple):
    """A representation and its confounder, with the names that errors give them."""

    name: str
    data: Data
    inputs_name: str
    inputs: Data


def check_measure(measure: object) -> None:
    if not isinstance(measure, Protocol):
        raise TypeError(f"measure is {measure!r}, but must be an object such as DCKA() or RSA().")
    try:
        hash(measure)
    except TypeError as error:
        raise TypeError(
            f"{type(measure).__name__} has an option of an {error}. Use numbers, text, None or "
            "tuples."
        ) from None


def shapes(
    measure: Protocol, given: Sequence[Operand], mask: Data, labels: RowLabels | None = None
) -> tuple[list[Operand], CheckedMask]:
    """The operands as arrays that fit each other. Those that shared a confounder still share it."""
    check_measure(measure)
    kind, labels = measure.data_kind, labels or RowLabels()
    for operand in given:
        labels.check(operand.data, operand.name, square=kind.is_square)
        if measure.deconfounded:
            labels.check(operand.inputs, operand.inputs_name, square=kind.is_square)
    labels.check(mask, "mask")
    arrays = {o.name: kind.accept(o.data, o.name) for o in given}
    confounders = once_each(
        lambda o: (o.inputs_name, confounder(measure, o.inputs, o.inputs_name)),
        given,
        attrgetter("inputs"),
    )
    mask = _shared_rows(measure, arrays | dict(confounders), mask)
    # Beside a matrix that has as many rows, a vector can only be a feature.
    members = [m for _, z in confounders if z is not None for m in members_of(z)]
    are_vectors = all(len(value.shape) == 1 for value in [*arrays.values(), *members])
    if are_vectors and measure.traits.compares_distances:
        check_not_condensed(arrays[given[0].name], given[0].name)
    arrays = {
        name: measure.check_layer(kind.check_values(array, name, mask), name, mask)
        for name, array in arrays.items()
    }
    confounders = once_each(
        lambda named: (named[0], _check_values(measure, named[1], named[0], mask)), confounders
    )
    named = zip(given, confounders, strict=True)
    return [Operand(o.name, arrays[o.name], *inputs) for o, inputs in named], mask


def _check_values(measure: Protocol, inputs: Inputs, name: str, mask: CheckedMask) -> Inputs:
    if isinstance(inputs, PreparedInputs):
        return inputs
    return map_named(partial(measure.data_kind.check_values, mask=mask), inputs, name)


def operands(
    measure: Protocol, given: Sequence[Operand], mask: Data
) -> tuple[list[Operand], CheckedMask]:
    """The same, within the measure's limits and ready for the device."""
    checked, mask = shapes(measure, given, mask)
    return on_device(measure, checked, mask), mask


def on_device(measure: Protocol, checked: Sequence[Operand], mask: CheckedMask) -> list[Operand]:
    for operand in checked:
        check_size(measure, operand.data, operand.inputs)
    ready = once_each(
        lambda o: _for_device(measure, o.inputs, o.inputs_name, mask), checked, attrgetter("inputs")
    )
    return [
        o._replace(data=measure.data_kind.for_device(o.data, o.name, mask), inputs=inputs)
        for o, inputs in zip(checked, ready, strict=True)
    ]


def sizes_of(x: Checked, inputs: Inputs) -> Sizes:
    arrays = [a for a in (x, *members_of(inputs)) if hasattr(a, "dtype")]
    itemsize = max(working_dtype(array).itemsize for array in arrays)
    return Sizes(len(x), width(x), width(inputs), itemsize)


def two_operands(x: Data, y: Data, inputs: Data, inputs_y: Data) -> list[Operand]:
    own = inputs if inputs_y is None else inputs_y
    return [Operand("x", x, "inputs", inputs), Operand("y", y, "inputs_y", own)]


def pair(
    measure: Protocol, x: Data, y: Data, inputs: Data, inputs_y: Data, mask: Data
) -> tuple[Checked, Checked, Inputs, Inputs, CheckedMask]:
    """The same arguments ready for the device. `inputs_y` is None where y shares `inputs`."""
    (a, b), mask = operands(measure, two_operands(x, y, inputs, inputs_y), mask)
    return a.data, b.data, a.inputs, None if b.inputs is a.inputs else b.inputs, mask


def inputs_alone(measure: Protocol, inputs: Data, mask: Data) -> tuple[Inputs, CheckedMask]:
    labels = RowLabels()
    labels.check(inputs, "inputs", square=measure.data_kind.is_square)
    labels.check(mask, "mask")
    checked = confounder(measure, inputs, "inputs")
    mask = _shared_rows(measure, {"inputs": checked}, mask)
    checked = _check_values(measure, checked, "inputs", mask)
    for member in () if isinstance(checked, PreparedInputs) else members_of(checked):
        check_size(measure, member, None)
    return _for_device(measure, checked, "inputs", mask), mask


def check_size(measure: Protocol, x: Checked, inputs: Inputs) -> None:
    """Refuse, from shapes alone, work that would pass the measure's `max_bytes`."""
    cost = measure.estimate_cost(len(x), width(x), width(inputs))
    cost.check(repr(measure), len(x), working_dtype(x).itemsize, measure.max_bytes)


def comparable(measure: Protocol, **values: Prepared) -> None:
    for name, value in values.items():
        if not isinstance(value, Prepared):
            raise TypeError(
                f"{name} is a {type(value).__name__}, but compare takes what prepare returns."
            )
        if value.kind != measure.prepared_kind:
            raise ValueError(f"{name} was prepared by another measure. Prepare it by {measure}.")
        if np.ndim(value.defined):
            raise ValueError(f"{name} is a stack of prepared values. Map compare with jax.vmap.")
    check_same_rows({name: (value.rows,) for name, value in values.items()})


def confounder(measure: Protocol, inputs: Data, name: str) -> Inputs:
    if not measure.deconfounded:
        return None
    if inputs is None:
        plain = getattr(measure, "measure", f"{type(measure).__name__.removeprefix('D')}()")
        raise ValueError(
            f"{measure} regresses out the network's inputs, but {name} is None. "
            f"Pass them, or use {plain} to compare without deconfounding."
        )
    if isinstance(inputs, PreparedInputs):
        if inputs.kind != measure.traits.inputs_kind:
            raise ValueError(f"{name} was prepared by another measure. Prepare it by {measure}.")
        return inputs

    def as_member(member: Data, name: str) -> Checked:
        if isinstance(member, PreparedInputs):
            raise TypeError(f"{name} is prepared. Pass raw members, and prepare the Confounders.")
        if isinstance(member, Mapping):
            raise TypeError(f"{name} is a mapping, but there is only one layer. Pass its array.")
        return measure.data_kind.accept(member, name)

    return map_named(as_member, inputs, name)


def _for_device(measure: Protocol, inputs: Inputs, name: str, mask: CheckedMask) -> Inputs:
    if isinstance(inputs, PreparedInputs):
        return inputs
    return map_named(partial(measure.data_kind.for_device, mask=mask), inputs, name)


def _shared_rows(measure: Protocol, values: Mapping[str, Inputs], mask: Data) -> CheckedMask:
    """Check that all values have the same rows, and enough. Returns the mask in force."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, value in values.items():
        map_named(lambda member, name: shapes.setdefault(name, member.shape), value, name)
    check_same_rows(shapes)
    first, (rows, *_) = next(iter(shapes.items()))
    if mask is not None and not measure.traits.takes_mask:
        raise ValueError(f"{measure} takes no mask. Select the rows first, as in x[mask].")
    mask = as_mask(mask, rows)

    prepared = {name: v for name, v in values.items() if isinstance(v, PreparedInputs)}
    if mask is None:
        mask = next((v.mask for v in prepared.values() if v.mask is not None), None)
    for name, value in prepared.items():
        ours, theirs = known(mask), known(value.mask)
        differs = ours is not None and theirs is not None and (ours != theirs).any()
        if differs or (mask is not None and value.mask is None):
            raise ValueError(
                f"{name} was prepared on other rows than the mask keeps. "
                "Pass the same mask to prepare_inputs."
            )

    if rows < measure.min_rows:
        raise ValueError(
            f"{measure} needs at least {measure.min_rows} rows, but {first} has {rows}."
        )
    return mask
