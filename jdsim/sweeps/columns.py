"""Read a wide array a block of columns at a time, and keep only its n×n matrix."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jdsim.linalg.column_sums import ColumnSum, add
from jdsim.linalg.normalize import Mask
from jdsim.measures.arguments import Checked, as_matrix, for_device
from jdsim.measures.base import Measure


def sum_columns(
    measure: Measure,
    array: Checked,
    name: str,
    block_columns: int,
    place: Callable[[Checked], Checked] = lambda block: block,
    mask: Mask = None,
) -> ColumnSum:
    """What the measure needs of `array`. `place` takes a block to the devices."""
    # The order of columns changes no score, so any order that needs no copy will do.
    flat = array.reshape(len(array), -1, order="A" if isinstance(array, np.ndarray) else "C")
    total = None
    for start in range(0, flat.shape[1], block_columns):
        block = place(for_device(flat[:, start : start + block_columns], name))
        # Waiting keeps blocks from queueing up in memory.
        total = jax.block_until_ready(add_block(measure, total, block, mask))
    assert total is not None
    return total


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def add_block(measure: Measure, total: ColumnSum | None, block: Checked, mask: Mask) -> ColumnSum:
    part = measure._sum_columns(as_matrix(block), mask)
    return part if total is None else add(total, part)
