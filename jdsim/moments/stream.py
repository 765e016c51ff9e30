"""Exact linear CKA and dCKA over an iterator of batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Bool, Float
from tqdm.auto import tqdm

from jdsim.core.arguments import DEFAULT_MAX_BYTES, Checked
from jdsim.core.conversion import fits_float32, for_device, offsets, without
from jdsim.core.grid import Match, warn_undefined
from jdsim.core.measure import Measure
from jdsim.core.options import attributes
from jdsim.linalg.devices import to_numpy
from jdsim.measures.dcka import DCKA
from jdsim.moments import accumulate
from jdsim.moments.scores import Contents, scores

if TYPE_CHECKING:
    import xarray

_CHUNK_ROWS = 2048


def stream(
    batches: Iterable[tuple],
    *,
    measure: Measure = DCKA(),
    match: Match = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
    progress: bool = True,
) -> xarray.DataArray:
    """What `sweep` would give for all the rows, in one pass, with memory that does not grow with n.

    It merges moments, and never averages the scores of batches. With kept as for `dcka`, the
    error is usually under max(1e-5, eps / kept²), and up to 4 times that with one huge row. The
    score is NaN where kept² is under 100 eps. `jdsim.moments` has the same steps as pure
    functions.

    Args:
        batches: Tuples `(xs, ys[, inputs[, inputs_y]])` of any numbers of rows. Each part is as
            for `sweep`, except that `xs` and `ys` may also be lists or single arrays.
        measure: `CKA()` or `DCKA()`, with the linear kernel and not debiased.
        match, progress: As for `sweep`.
        max_bytes: Refuse moments that would need more than this. They grow with the widths squared.

    >>> x, y = np.array([1, 2, 3, 4]), np.array([1, 3, 2, 4])
    >>> print(f"{stream([(x[:3], y[:3]), (x[3:], y[3:])], measure=CKA()).item():.2f}")
    0.64
    """
    accumulate.check_streamable(measure)
    shown = tqdm(
        batches, desc="streaming", unit="batch", leave=False, disable=None if progress else True
    )
    remaining = map(_as_tuple, shown)
    if (first := next(remaining, None)) is None:
        raise ValueError("batches is empty. If it is a generator, was it used up already?")
    state = accumulate.init(*first, measure=measure, match=match, max_bytes=max_bytes)
    contents, n = state.contents, 0
    for arrays, mask in _chunks(
        itertools.chain([first], remaining), contents, state.moments.rows.value.dtype
    ):
        # Waiting keeps chunks from queueing up in memory.
        state = jax.block_until_ready(accumulate.add_rows(state, arrays, mask))
        n += int(mask.sum())
    if n < measure.min_rows:
        raise ValueError(f"{measure} needs at least {measure.min_rows} rows, but batches has {n}.")

    with np.errstate(invalid="ignore"):
        values, defined = scores(jax.device_get(state.moments), contents)
    warn_undefined([name for name, is_defined in defined.items() if not is_defined])
    return contents.grid.label(np.array(values), attributes(measure, n))


def _as_tuple(batch: object) -> tuple:
    if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
        length = f" of length {len(batch)}" if isinstance(batch, Sized) else ""
        raise TypeError(
            f"a batch is a {type(batch).__name__}{length}, but must be a tuple "
            "(xs, ys[, inputs[, inputs_y]]), where ys may be None."
        )
    return tuple(batch)


def _chunks(
    batches: Iterable[tuple], contents: Contents, dtype: np.dtype
) -> Iterator[tuple[list[Float[np.ndarray, "rows _"]], Bool[np.ndarray, " rows"]]]:
    """The rows cut anew to one size, so that batches of any sizes share one compilation."""
    chunk, filled = [np.zeros((_CHUNK_ROWS, p), dtype) for p in contents.widths], 0
    shifts: dict[str, np.ndarray] = {}

    def converted(array: Checked, name: str) -> np.ndarray:
        array = to_numpy(array)
        # All batches lose the offsets of the first, which float32 would otherwise round.
        if name not in shifts:
            shifts[name] = np.zeros(()) if fits_float32(array) else offsets(array)
        return np.asarray(for_device(without(array, shifts[name]), name))

    for batch in batches:
        given = accumulate.batch_arrays(contents, *batch)
        arrays = list(map(converted, given, contents.names)) if len(given[0]) else given
        start = 0
        while count := min(_CHUNK_ROWS - filled, len(arrays[0]) - start):
            for buffer, array in zip(chunk, arrays, strict=True):
                buffer[filled : filled + count] = array[start : start + count].reshape(count, -1)
            start, filled = start + count, (filled + count) % _CHUNK_ROWS
            if not filled:
                yield chunk, np.ones(_CHUNK_ROWS, bool)
    if filled:
        yield chunk, np.arange(_CHUNK_ROWS) < filled
