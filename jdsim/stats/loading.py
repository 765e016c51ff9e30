"""Bring arrays to the device in the form that is cheapest to resample, within a budget."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jdsim.linalg.stacks import BATCH_ELEMENTS
from jdsim.measures import checks
from jdsim.measures.arguments import Data, for_device, width, working_dtype
from jdsim.measures.base import Measure, check_measure
from jdsim.measures.checks import Side
from jdsim.measures.prepared import PreparedInputs
from jdsim.sweeps.columns import sum_columns
from jdsim.sweeps.plan import Plan, parse_memory

# Up to this width, building a matrix anew is as fast as picking its entries from a stored one.
_MAX_REBUILT_WIDTH = 32
# Moving one entry of a matrix takes as long as about this many terms of a product.
_PRODUCTS_PER_GATHER = 128
# Larger chunks gain nothing, and fall out of the caches.
MAX_CHUNK_BYTES = 2**26


class Loader:
    """Checks representations and their confounders from their shapes, and then loads them."""

    def __init__(self, measure: Measure, given: Sequence[Side], memory: float | str | None) -> None:
        check_measure(measure)
        self.sides, mask = checks.shapes(measure, given, None)
        if mask is not None:
            raise ValueError("the inputs were prepared with a mask. Select the rows first.")
        self.n = len(self.sides[0].data)
        self._plan = Plan(measure, parse_memory(memory, jax.local_devices()[:1]))
        self.limit = min(self._plan.memory, measure.max_bytes)
        self._itemsize = max(working_dtype(side.data).itemsize for side in self.sides)
        self._widths = [(width(side.data), width(side.inputs)) for side in self.sides]
        self._all_dense = False
        for side, widths in zip(self.sides, self._widths, strict=True):
            measure._check_size(side.data, side.inputs)
            self._plan.check(side.name, self.n, *widths, self._itemsize)

    @classmethod
    def of_pair(
        cls, measure: Measure, x: Data, y: Data, inputs: Data, inputs_y: Data, memory: Any
    ) -> "Loader":
        own = inputs if inputs_y is None else inputs_y
        return cls(measure, [Side("x", x, "inputs", inputs), Side("y", y, "inputs_y", own)], memory)

    def prefer_matrices(self) -> None:
        """Load a plain pair as n×n matrices, if they fit and are the faster to reorder."""
        (p, _), (q, _) = self._widths
        fits = self._plan.needed_bytes(self.n, self.n, 0, self._itemsize) <= self.limit
        if fits and p * q > _PRODUCTS_PER_GATHER * self.n:
            self._widths = [(max(self.n, columns), 0) for columns in (p, q)]
            self._all_dense = True

    def load(self, value: Data, name: str) -> Any:
        """An array as it is or, where its n×n matrix would be built each time, as that matrix."""
        if value is None or isinstance(value, PreparedInputs):
            return value
        measure, p = self._plan.measure, width(value)
        is_dense = p > _MAX_REBUILT_WIDTH and measure._is_dense(self.n, p, 0)
        if measure._sums_over_columns and (is_dense or self._all_dense):
            return sum_columns(measure, value, name, self._plan.block_columns(self.n))
        return for_device(value, name)

    def load_pair(self) -> tuple[Any, ...]:
        """x, y, inputs and inputs_y, which is None where y shares the inputs."""
        a, b = self.sides
        own = None if b.inputs is a.inputs else b.inputs
        named = {"x": a.data, "y": b.data, "inputs": a.inputs, "inputs_y": own}
        return tuple(self.load(value, name) for name, value in named.items())

    def elements(self, rows: int) -> int:
        """The size of one draw of that many rows, as `map_stack` needs it to keep to the budget."""
        needed = sum(self._plan.needed_bytes(rows, *w, self._itemsize) for w in self._widths)
        return chunk_elements(needed, self._plan.memory)


def chunk_elements(needed_bytes: float, memory: float) -> int:
    """What to tell `map_stack` of one item, so that a chunk fits `memory` and the caches."""
    return math.ceil(BATCH_ELEMENTS * needed_bytes / min(memory, MAX_CHUNK_BYTES))
