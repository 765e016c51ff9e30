"""Read a wide array a block of columns at a time, and keep only its n×n matrix."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jdsim.core.arguments import Checked, as_matrix, working_dtype
from jdsim.core.data_kinds import Features
from jdsim.linalg.column_sums import ColumnSum, add
from jdsim.linalg.devices import to_numpy
from jdsim.linalg.normalize import Mask

MAX_BLOCK_COLUMNS = 4096
# Blocks that are filled up with zeros have this many.
UNIFORM_COLUMNS = 512


def sum_columns(
    kind: Features,
    array: Checked,
    name: str,
    block_columns: int = MAX_BLOCK_COLUMNS,
    place: Callable[[Checked], Checked] = lambda block: block,
    mask: Mask = None,
    *,
    pad: bool = False,
) -> ColumnSum:
    """The n×n sum that stands in for `array`. `place` takes a block to the devices.

    With `pad`, zero columns fill up the last block, so that arrays of all widths share a program.
    """
    # The order of columns changes no score, so any order that needs no copy will do.
    array = to_numpy(array) if pad else array
    flat = array.reshape(len(array), -1, order="A" if isinstance(array, np.ndarray) else "C")
    total = None
    for start in range(0, flat.shape[1], block_columns):
        block = kind.for_device(flat[:, start : start + block_columns], name)
        if pad:
            dtype = working_dtype(block)
            block = np.pad(np.asarray(block, dtype), ((0, 0), (0, block_columns - block.shape[1])))
            total = total or _empty_sum(len(block), dtype)
        # Waiting keeps blocks from queueing up in memory.
        total = jax.block_until_ready(add_block(kind, total, place(block), mask))
    assert total is not None
    return total


def _empty_sum(n: int, dtype: np.dtype) -> ColumnSum:
    """Starting from zeros, the first block needs no program of its own."""
    zeros = np.zeros((n, n), dtype), np.ones((), dtype), np.True_
    return jax.device_put(ColumnSum(*zeros))  # type: ignore[arg-type]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def add_block(kind: Features, total: ColumnSum | None, block: Checked, mask: Mask) -> ColumnSum:
    part = kind.sum_columns(as_matrix(block), mask)
    return part if total is None else add(total, part)
