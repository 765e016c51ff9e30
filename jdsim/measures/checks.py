"""Check the arguments of one call against each other and against the measure."""

from __future__ import annotations

from collections.abc import Sequence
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


def sides(measure: Measure, given: Sequence[Side], mask: Data) -> tuple[list[Side], CheckedMask]:
    """The sides ready for the device. Those that shared a confounder still share one object."""
    arrays = {s.name: as_rows(s.data, s.name, square=measure._precomputed) for s in given}
    names: dict[int, str] = {}
    confounders: dict[str, Confounder] = {}
    for side in given:
        if id(side.inputs) not in names:
            names[id(side.inputs)] = side.inputs_name
            confounders[side.inputs_name] = _confounder(measure, side.inputs, side.inputs_name)

    mask = _shared_rows(measure, {**arrays, **confounders}, mask)
    for side in given:
        measure._check_size(arrays[side.name], confounders[names[id(side.inputs)]])

    confounders = {name: _for_device(value, name, mask) for name, value in confounders.items()}
    return [
        side._replace(
            data=for_device(arrays[side.name], side.name, mask),
            inputs=confounders[names[id(side.inputs)]],
        )
        for side in given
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
    confounder = _confounder(measure, inputs, "inputs")
    mask = _shared_rows(measure, {"inputs": confounder}, mask)
    if confounder is not None and not isinstance(confounder, PreparedInputs):
        measure._check_size(confounder, None)
    return _for_device(confounder, "inputs", mask), mask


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


def _confounder(measure: Measure, inputs: Data, name: str) -> Confounder:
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


def _for_device(confounder: Confounder, name: str, mask: CheckedMask) -> Confounder:
    if confounder is None or isinstance(confounder, PreparedInputs):
        return confounder
    return for_device(confounder, name, mask)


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
