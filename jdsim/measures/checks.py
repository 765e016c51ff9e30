"""Check the arguments of one call against each other and against the measure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jdsim.measures.arguments import (
    Checked,
    CheckedMask,
    Data,
    as_mask,
    as_rows,
    check_same_rows,
    for_device,
    known,
)
from jdsim.measures.prepared import Confounder, Prepared, PreparedInputs

if TYPE_CHECKING:
    from jdsim.measures.base import Measure


class Side(NamedTuple):
    """A representation and its confounder, with the names that errors give them."""

    name: str
    data: Data
    inputs_name: str
    inputs: Data


def shapes(measure: Measure, given: Sequence[Side], mask: Data) -> tuple[list[Side], CheckedMask]:
    """The sides as arrays that fit each other. Those that shared a confounder still share it."""
    arrays = {s.name: as_rows(s.data, s.name, square=measure._precomputed) for s in given}
    names = {id(side.inputs): side.inputs_name for side in reversed(given)}
    confounders = {
        side.inputs_name: confounder(measure, side.inputs, side.inputs_name)
        for side in given
        if names[id(side.inputs)] == side.inputs_name
    }
    mask = _shared_rows(measure, {**arrays, **confounders}, mask)
    checked = [
        Side(s.name, arrays[s.name], names[id(s.inputs)], confounders[names[id(s.inputs)]])
        for s in given
    ]
    return checked, mask


def sides(measure: Measure, given: Sequence[Side], mask: Data) -> tuple[list[Side], CheckedMask]:
    """The same, within the measure's limits and ready for the device."""
    checked, mask = shapes(measure, given, mask)
    for side in checked:
        measure._check_size(side.data, side.inputs)
    distinct = {side.inputs_name: side.inputs for side in checked}
    ready = {name: _for_device(inputs, name, mask) for name, inputs in distinct.items()}
    return [
        s._replace(data=for_device(s.data, s.name, mask), inputs=ready[s.inputs_name])
        for s in checked
    ], mask


def pair(
    measure: Measure, x: Data, y: Data, inputs: Data, inputs_y: Data, mask: Data
) -> tuple[Checked, Checked, Confounder, Confounder, CheckedMask]:
    """The same arguments ready for the device. `inputs_y` is None where y shares `inputs`."""
    own = inputs if inputs_y is None else inputs_y
    given = [Side("x", x, "inputs", inputs), Side("y", y, "inputs_y", own)]
    (a, b), mask = sides(measure, given, mask)
    return a.data, b.data, a.inputs, None if b.inputs is a.inputs else b.inputs, mask


def inputs_alone(measure: Measure, inputs: Data, mask: Data) -> tuple[Confounder, CheckedMask]:
    checked = confounder(measure, inputs, "inputs")
    mask = _shared_rows(measure, {"inputs": checked}, mask)
    if checked is not None and not isinstance(checked, PreparedInputs):
        measure._check_size(checked, None)
    return _for_device(checked, "inputs", mask), mask


def by_name(
    inputs: Mapping | Sequence, inputs_name: str, side: str, names: list, needed: Iterable
) -> Mapping:
    """One confounder for each of a side's `names`, as a mapping with all that are `needed`."""
    if isinstance(inputs, Sequence):
        if len(inputs) != len(names):
            raise ValueError(
                f"{inputs_name} lists {len(inputs)} confounders, but {side} has {len(names)} "
                "entries. Pass one for each, or one array for all."
            )
        return dict(zip(names, inputs, strict=True))
    keys = list(inputs)  # `in` would make a lazy mapping compute the value
    if missing := [name for name in needed if name not in keys]:
        raise ValueError(
            f"{inputs_name} has no confounder for {side}[{missing[0]!r}]. Its keys are {keys}."
        )
    return inputs


def comparable(measure: Measure, **values: Prepared) -> None:
    for name, value in values.items():
        if not isinstance(value, Prepared):
            raise TypeError(
                f"{name} is a {type(value).__name__}, but compare takes what prepare returns."
            )
        if value.kind != measure._kind:
            raise ValueError(f"{name} was prepared by another measure. Prepare it by {measure}.")
        if np.ndim(value.weight):
            raise ValueError(f"{name} is a stack of prepared values. Map compare with jax.vmap.")
    check_same_rows({name: (value.rows,) for name, value in values.items()})


def confounder(measure: Measure, inputs: Data, name: str) -> Confounder:
    if not measure.deconfounded:
        return None
    if inputs is None:
        plain = type(measure).__name__.removeprefix("D")
        raise ValueError(
            f"{measure} regresses out the network's inputs, but {name} is None. "
            f"Pass them, or use {plain}() to compare without deconfounding."
        )
    if not isinstance(inputs, PreparedInputs):
        return as_rows(inputs, name, square=measure._precomputed)
    if inputs.kind != measure._input_kind:
        raise ValueError(f"{name} was prepared by another measure. Prepare it by {measure}.")
    return inputs


def _for_device(inputs: Confounder, name: str, mask: CheckedMask) -> Confounder:
    if inputs is None or isinstance(inputs, PreparedInputs):
        return inputs
    return for_device(inputs, name, mask)


def _shared_rows(measure: Measure, values: dict[str, Confounder], mask: Data) -> CheckedMask:
    """Check that all values have the same rows, and enough. Returns the mask in force."""
    shapes = {name: value.shape for name, value in values.items() if value is not None}
    check_same_rows(shapes)
    first, (rows, *_) = next(iter(shapes.items()))
    if mask is not None and measure._mask_obstacle:
        raise ValueError(f"{measure._mask_obstacle}. Select the rows first, as in x[mask].")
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

    if rows < measure._min_rows:
        raise ValueError(
            f"{measure} needs at least {measure._min_rows} rows, but {first} has {rows}."
        )
    return mask
