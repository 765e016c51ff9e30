"""Linear CKA and dCKA from batches, as pure functions of a state of fixed size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Array, Float

from jdsim.core import checks
from jdsim.core.arguments import (
    DEFAULT_MAX_BYTES,
    Checked,
    Data,
    as_array,
    as_mask,
    as_matrix,
    as_rows,
    check_positive,
    check_same_rows,
    describe_bytes,
    width,
    working_dtype,
)
from jdsim.core.checks import check_measure
from jdsim.core.conversion import for_device
from jdsim.core.entries import Request, gather
from jdsim.core.grid import Match
from jdsim.core.measure import Measure
from jdsim.core.row_labels import RowLabels
from jdsim.core.sources import placeholder
from jdsim.linalg.normalize import Mask
from jdsim.linalg.sharding import compiled
from jdsim.measures.dcka import DCKA
from jdsim.moments import sums
from jdsim.moments.scores import Contents, scores

# A sum and its rounding, in the old state, the batch and the new state.
_STATE_COPIES = 6
_FINALIZE_COPIES = 30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """The moments of the rows seen so far. An opaque pytree."""

    moments: sums.Moments
    contents: Contents = field(metadata={"static": True})


def init(
    xs: Data,
    ys: Data = None,
    inputs: Data = None,
    inputs_y: Data = None,
    *,
    measure: Measure = DCKA(),
    match: Match = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> State:
    """An empty state for batches like this one, whose rows are not added.

    The arguments are those of `sweep`, except that `xs` and `ys` may also be lists or single
    arrays, and that a `jax.ShapeDtypeStruct` may stand for an array.
    """
    check_streamable(measure)
    check_positive("max_bytes", max_bytes)
    request = _gather(xs, ys, inputs, inputs_y, measure, match)
    arrays, groups = _read(request, measure)
    x_groups, y_groups = (tuple(groups[i] for i in side) for side in (request.xs, request.ys))
    widths = tuple(map(width, arrays.values()))
    contents = Contents(measure, request.grid, tuple(arrays), widths, x_groups, y_groups)

    dtype = np.result_type(*map(working_dtype, arrays.values()))
    numbers = _STATE_COPIES * sum(widths[i] * widths[j] for i, j in contents.pairs())
    numbers += _FINALIZE_COPIES * max(sum(widths[i] for i in group) for group in groups) ** 2
    if numbers * dtype.itemsize > max_bytes:
        raise ValueError(
            f"the moments of {len(widths)} arrays, up to {max(widths):,} columns wide, would need "
            f"about {describe_bytes(numbers * dtype.itemsize)}, over the limit of "
            f"{describe_bytes(max_bytes)}. Use pooled layers, smaller inputs, match='layer', or "
            "sweep on a sample of the rows, or raise max_bytes."
        )
    return State(sums.empty(widths, contents.pairs(), dtype), contents)


def update(
    state: State,
    xs: Data,
    ys: Data = None,
    inputs: Data = None,
    inputs_y: Data = None,
    *,
    mask: Data = None,
) -> State:
    """The state with a batch added. Rows that `mask` marks False have no effect."""
    arrays = batch_arrays(state.contents, xs, ys, inputs, inputs_y, mask)
    mask = as_mask(mask, len(arrays[0]))
    if not len(arrays[0]):
        return state
    names = state.contents.names
    return add_rows(
        state, [for_device(a, n, mask) for a, n in zip(arrays, names, strict=True)], mask
    )


def merge(a: State, b: State) -> State:
    """The state of the rows of both, which come from equal calls of `init`."""
    if a.contents != b.contents:
        raise ValueError("these states differ in their measure, names or widths, so cannot merge.")
    return State(_merge(a.moments, b.moments), a.contents)


def finalize(state: State) -> Float[Array, "..."]:
    """The scores of all the rows seen, on the dims that `sweep` would give.

    They are NaN where `dcka` is, and where the projection keeps under 0.4% of a float32 Gram.
    """
    return scores(state.moments, state.contents)[0]


def check_streamable(measure: Measure) -> None:
    check_measure(measure)
    if not measure.traits.from_moments:
        raise ValueError(
            f"{measure} is not a function of second moments, so it cannot be streamed exactly. "
            "Use CKA() or DCKA() with the linear kernel and debiased=False, or sweep."
        )


def _gather(
    xs: Data, ys: Data, inputs: Data, inputs_y: Data, measure: Measure, match: Match
) -> Request:
    def named(side: Data) -> Data:
        if side is None or isinstance(side, Mapping):
            return side
        return dict(enumerate(side if isinstance(side, list | tuple) else [side]))

    return gather(named(xs), named(ys), inputs, inputs_y, measure, match)


def _read(
    request: Request, measure: Measure, mask: Data = None
) -> tuple[dict[str, Checked], list[tuple[int, ...]]]:
    """The distinct arrays by name, and the positions of each entry's among them."""
    arrays: dict[str, Checked] = {}
    groups, labels = [], RowLabels()
    for entry in request.entries:
        confounders = entry.inputs.members or [entry.inputs]
        sources = [*confounders, entry.data] if measure.deconfounded else [entry.data]
        for source in sources:
            if source.name not in arrays:
                value = source.read()
                labels.check(value, source.name)
                if isinstance(value, jax.ShapeDtypeStruct):
                    value = placeholder(value.shape, value.dtype)
                if value is None and source is entry.inputs:
                    checks.confounder(measure, value, source.name)
                arrays[source.name] = _as_batch(value, source.name)
        groups.append(tuple(list(arrays).index(source.name) for source in sources))
    labels.check(mask, "mask")
    check_same_rows({name: array.shape for name, array in arrays.items()})
    return arrays, groups


def _as_batch(value: Data, name: str) -> Checked:
    """Unlike a whole data set, a batch may have no rows."""
    array = as_array(value, name)
    return array if array.ndim and not len(array) else as_rows(array, name)


def batch_arrays(
    contents: Contents,
    xs: Data,
    ys: Data = None,
    inputs: Data = None,
    inputs_y: Data = None,
    mask: Data = None,
) -> list[Checked]:
    """A batch's arrays in the order of the state, whatever order `jit` has put their names in."""
    match = contents.grid.match and contents.grid.partners
    request = _gather(xs, ys, inputs, inputs_y, contents.measure, match or None)
    arrays, _ = _read(request, contents.measure, mask)
    if differing := set(arrays) ^ set(contents.names):
        raise ValueError(
            f"this batch and the first differ in having {', '.join(sorted(differing))}."
        )
    for name, expected in zip(contents.names, contents.widths, strict=True):
        if width(arrays[name]) != expected:
            raise ValueError(f"{name} has {width(arrays[name])} columns, but first had {expected}.")
    return [arrays[name] for name in contents.names]


_merge = jax.jit(sums.merge)


@compiled()
def add_rows(state: State, arrays: list[Checked], mask: Mask) -> State:
    dtype = state.moments.rows.value.dtype
    matrices = [as_matrix(array).astype(dtype) for array in arrays]
    batch = sums.summarize(matrices, state.contents.pairs(), mask)
    return State(sums.merge(state.moments, batch), state.contents)
