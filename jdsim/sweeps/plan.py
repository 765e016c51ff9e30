"""How much work fits in a device's memory, from shapes alone."""

import math
import re
from dataclasses import dataclass, replace

import jax
import psutil

from jdsim.linalg.forms import Dense
from jdsim.linalg.stacks import BATCH_ELEMENTS
from jdsim.measures.arguments import check_indexable, describe_bytes
from jdsim.measures.base import Measure
from jdsim.measures.cka import CKA
from jdsim.measures.dcka import DCKA
from jdsim.measures.prepared import Prepared

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
# The rest of the budget holds arrays that wait for a batch, and prepared ones that wait for a tile.
_WORK_SHARE = 3 / 4
_WAITING_SHARE = 1 / 8
# A compared value exists in its stack, in transit round the devices and transposed, on both sides.
_TILE_COPIES = 6
_MAX_BATCH = 8
_MAX_DENSE_TILE = 128
# Factors are compared pair by pair, so larger tiles would only make checkpoints rarer.
_MAX_FACTOR_TILE = 32
_MAX_BLOCK_COLUMNS = 4096
# A block of columns takes at most this share of the budget, since it is copied a few times.
_BLOCK_SHARE = 1 / 32


def parse_memory(memory: float | str | None, devices: list[jax.Device]) -> float:
    if memory is None:
        if limit := (devices[0].memory_stats() or {}).get("bytes_limit"):
            return 0.9 * limit
        # CPU devices share the host's memory, also with the caller's arrays.
        return psutil.virtual_memory().total / 2 / len(devices)
    match = re.fullmatch(r"\s*(\d[\d.]*(?:e\+?\d+)?|inf)\s*([a-z]*)\s*", str(memory).lower())
    if not match or match[2] not in _UNITS or not float(match[1]) > 0:
        raise ValueError(f"memory={memory!r} is not a size. Pass bytes, or text such as '8GiB'.")
    return min(float(match[1]) * _UNITS[match[2]], 2.0**62)


def with_split_rows(measure: Measure) -> Measure | None:
    """The measure on a route whose n×n matrices can be sharded, if it allows one."""
    if not isinstance(measure, CKA | DCKA) or callable(measure.kernel):
        return None
    if isinstance(measure, DCKA) and measure.psd:
        return (
            replace(measure, method="polynomial")
            if measure.method in ("auto", "polynomial")
            else None
        )
    return measure


@dataclass(frozen=True)
class Plan:
    """Sizes for `memory` bytes a device. `shards` devices share the rows of each matrix."""

    measure: Measure
    memory: float
    shards: int = 1

    @property
    def waiting_bytes(self) -> float:
        return _WAITING_SHARE * self.memory

    def block_columns(self, n: int) -> int:
        fitting = int(_BLOCK_SHARE * self.memory / (4 * n))
        return max(1, min(_MAX_BLOCK_COLUMNS, fitting))

    def reads_in_blocks(self, n: int, p: int) -> bool:
        """Whether an array comes to the device as its n×n matrix, summed over column blocks."""
        if not self.measure._sums_over_columns:
            return False
        return self.shards > 1 or p > max(n, self.block_columns(n))

    def needed_bytes(self, n: int, p: int, p0: int, itemsize: int) -> float:
        """An upper bound on the memory to prepare one representation, or to compare two."""
        if self.shards > 1 or self.measure._is_dense(n, p, p0):
            block = self.block_columns(n)
            held = sum(min(w, block) if self.reads_in_blocks(n, w) else w for w in (p, p0))
            # Every device sees all the rows of the columns in hand.
            numbers = (self.measure._dense_arrays + 3) * n * n + 4 * n * held * self.shards
        else:
            width = p + min(n, p0)
            numbers = (8 if getattr(self.measure, "psd", True) else 14) * n * width + 8 * width**2
        return numbers * itemsize / self.shards / _WORK_SHARE

    def check(self, name: str, n: int, p: int, p0: int, itemsize: int) -> None:
        needed = self.needed_bytes(n, p, p0, itemsize)
        if needed <= self.memory:
            if self.measure._counts_pairs:
                check_indexable(repr(self.measure), n)
            return
        instead = "a sample of the rows, pooled layers or smaller inputs"
        if not self.measure._is_dense(n, p, p0):
            instead = f"stream, {instead}"
        elif with_split_rows(self.measure):
            instead += ", or more devices in mesh="
        raise ValueError(
            f"{self.measure} on {name}, with {n:,} rows and {p:,} columns, would need about "
            f"{describe_bytes(needed)} a device, but memory is {describe_bytes(self.memory)}. "
            f"Raise memory, or use {instead}."
        )

    def batch(self, count: int, devices: int, n: int, p: int, p0: int, itemsize: int) -> int:
        """How many of `count` equal shapes each device prepares in one vmapped call."""
        fitting = 1 if self.shards > 1 else self.memory // self.needed_bytes(n, p, p0, itemsize)
        return _balanced(
            count, devices, min(fitting, _MAX_BATCH, BATCH_ELEMENTS // (n * max(n, p)))
        )

    def tile(self, count: int, devices: int, layout: Prepared) -> int:
        """How many of `count` values like `layout` each device holds of a tile's side."""
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(layout))
        fitting = _WORK_SHARE * self.memory // (_TILE_COPIES * size)
        if self.shards > 1:
            return 1
        if isinstance(layout.form, Dense):
            # Each pair has a partial sum for each slab of rows.
            fitting = min(fitting, math.isqrt(int(self.waiting_bytes / (8 * layout.rows))))
            return _balanced(count, devices, min(fitting, _MAX_DENSE_TILE))
        return _balanced(count, devices, min(fitting, _MAX_FACTOR_TILE))


def _balanced(count: int, devices: int, most: float) -> int:
    """The size, up to `most`, that needs the fewest rounds and then the least padding."""
    rounds = math.ceil(count / (devices * max(1, int(most))))
    return math.ceil(count / (devices * rounds))
