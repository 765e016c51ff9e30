"""Bring arrays to the device in the form that is cheapest to resample, within a budget."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

from jdsim.core import checks
from jdsim.core.arguments import Checked, Data, check_fits, width, working_dtype
from jdsim.core.checks import Operand
from jdsim.core.columns import sum_columns
from jdsim.core.confounders import map_named
from jdsim.core.costs import parse_memory
from jdsim.core.groups import Groups
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.core.row_labels import RowLabels
from jdsim.linalg.devices import current_device
from jdsim.linalg.routes import platform
from jdsim.linalg.stacks import BATCH_ELEMENTS
from jdsim.sweeps.plan import Plan

# Larger chunks gain nothing, and fall out of the caches.
MAX_CHUNK_BYTES = 2**26


class Loader:
    """Checks representations and their confounders from their shapes, and then loads them."""

    def __init__(
        self, measure: Measure, given: Sequence[Operand], memory: float | str | None
    ) -> None:
        self._labels = RowLabels()
        self.operands, mask = checks.shapes(measure, given, None, self._labels)
        if mask is not None:
            raise ValueError("the inputs were prepared with a mask. Select the rows first.")
        self.n = len(self.operands[0].data)
        self._plan = Plan(measure, parse_memory(memory, [current_device()]))
        self.limit = min(self._plan.memory, measure.max_bytes)
        self._itemsize = max(working_dtype(operand.data).itemsize for operand in self.operands)
        self._widths = [(width(operand.data), width(operand.inputs)) for operand in self.operands]
        self._all_dense = False
        for operand, widths in zip(self.operands, self._widths, strict=True):
            checks.check_size(measure, operand.data, operand.inputs)
            self._plan.check(operand.name, self.n, *widths, self._itemsize)

    @classmethod
    def of_pair(
        cls, measure: Measure, x: Data, y: Data, inputs: Data, inputs_y: Data, memory: Any
    ) -> "Loader":
        return cls(measure, checks.two_operands(x, y, inputs, inputs_y), memory)

    def groups(self, labels: Data) -> Groups | None:
        """The groups of these rows. If both carry row labels, they must agree."""
        return None if labels is None else Groups.of(labels, self.n, self._labels)

    def prefer_matrices(self, xs: int) -> None:
        """Load plain layers as n×n matrices, if they fit and are the faster to reorder.

        The first `xs` operands stay as they are, and each of the others is reordered against them.
        """
        columns = [p for p, _ in self._widths]
        products = sum(columns[:xs]) * statistics.mean(columns[xs:])
        kind = self._plan.measure.data_kind
        if products <= platform().products_per_gather * self.n or not kind.is_summable:
            return
        work = self._plan.needed_bytes(self.n, self.n, 0, self._itemsize)
        if work + self._held_bytes([self.n] * (xs - 1)) <= self.limit:
            self._widths = [(max(self.n, p), 0) for p in columns]
            self._all_dense = True

    def check_held(self, xs: int) -> None:
        """Refuse if the first `xs` operands, once prepared, cannot all be held at once."""
        cost = partial(self._plan.cost, self.n)
        needed = self._held_bytes(
            [self.n if cost(*w).is_dense else w[0] for w in self._widths[:xs]]
        )
        instead, limits = "fewer layers or a sample of the rows", "the measure's max_bytes"
        check_fits(f"holding {xs} layers", self.n, needed, self.limit, instead, limits)

    def _held_bytes(self, columns: list[int]) -> int:
        """Prepared values of those widths, and as many reordered ones to score against them."""
        return 2 * self.n * sum(columns) * self._itemsize

    def load(self, value: Data, name: str) -> Any:
        """An array as it is or, where its n×n matrix would be built each time, as that matrix."""
        return value if isinstance(value, PreparedInputs) else map_named(self._load, value, name)

    def _load(self, array: Checked, name: str) -> Any:
        kind, p = self._plan.measure.data_kind, width(array)
        is_rebuilt = p > platform().max_rebuilt_width and kind.becomes_square(self.n, p)
        if is_rebuilt or self._all_dense:
            return sum_columns(kind, array, name, self._plan.block_columns(self.n))
        return kind.for_device(array, name)

    def load_pair(self) -> tuple[Any, ...]:
        """x, y, inputs and inputs_y, which is None where y shares the inputs."""
        a, b = self.operands
        own = None if b.inputs is a.inputs else b.inputs
        named = {"x": a.data, "y": b.data, "inputs": a.inputs, "inputs_y": own}
        return tuple(self.load(value, name) for name, value in named.items())

    def elements(self, rows: int) -> int:
        """The size of one draw of that many rows, as `map_stack` needs it to keep to the budget."""
        needed = sorted(self._plan.needed_bytes(rows, *w, self._itemsize) for w in self._widths)
        # A draw works on one pair at a time.
        return chunk_elements(sum(needed[-2:]), self._plan.memory)


def chunk_elements(needed_bytes: float, memory: float) -> int:
    """What to tell `map_stack` of one item, so that a chunk fits `memory` and the caches."""
    return math.ceil(BATCH_ELEMENTS * needed_bytes / min(memory, MAX_CHUNK_BYTES))
