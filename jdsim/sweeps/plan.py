"""How much work fits in a device's memory, from shapes alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jdsim.core.arguments import check_indexable, describe_bytes
from jdsim.core.columns import MAX_BLOCK_COLUMNS, UNIFORM_COLUMNS
from jdsim.core.costs import Cost, Sizes
from jdsim.core.engine import Precision
from jdsim.core.measure import Measure
from jdsim.linalg.routes import platform
from jdsim.measures.precision import Ways, dense_operations, fingerprint_ways, layer_operations

# Preparing may take this share of the budget, and entries and confounders that wait this one.
_WORK_SHARE = 3 / 4
_WAITING_SHARE = 1 / 8
# Prepared values keep what is left on the devices, up to this share. Comparing takes the rest.
_CACHE_SHARE = 1 / 2
# The engine holds both sides of a block, parts in transit, and scratch arrays of their size.
_SIDE_COPIES = 8
# A program grows with its stacks, while a stack that is being made is a second copy of its values.
_MAX_STACK = 16
# On an accelerator, a batch of layers that are prepared together may need this share.
_BATCH_SHARE = 1 / 2
_MAX_COSINE_SIDE = 128
# Other measures go cell by cell, so larger blocks would only save to the store less often.
_MAX_OTHER_SIDE = 32
# A block of columns takes at most this share of the budget, since it is copied a few times.
_BLOCK_SHARE = 1 / 32


@dataclass(frozen=True)
class Plan:
    """Sizes for `memory` bytes a device. `shards` devices share the rows of each matrix."""

    measure: Measure
    memory: float
    precision: Precision = "exact"
    shards: int = 1
    # Whether every array becomes its n×n matrix, so that all widths share their programs.
    is_uniform: bool = False
    # What stands in for the measure, if that is quicker at this precision.
    ways: Ways = ()
    # Zero columns fill a layer up to the next of these widths, so that fewer programs are compiled.
    widths: tuple[int, ...] = ()
    # Whether rows are drawn from each array many times.
    is_redrawn: bool = False

    @property
    def way(self) -> Measure:
        """What first prepares each layer, and compares them all."""
        return self.ways[0] if self.ways else self.measure

    @property
    def waiting_bytes(self) -> float:
        return _WAITING_SHARE * self.memory

    def block_columns(self, n: int) -> int:
        fitting = int(_BLOCK_SHARE * self.memory / (4 * n))
        return max(1, min(UNIFORM_COLUMNS if self.is_uniform else MAX_BLOCK_COLUMNS, fitting))

    def reads_in_blocks(self, n: int, p: int) -> bool:
        """Whether an array comes to the device as its n×n matrix, summed over column blocks."""
        if self.ways or not self.measure.data_kind.is_summable:
            return False
        # Taking rows of an n×n matrix is cheaper than building it again for each draw.
        is_dear = p > platform().max_rebuilt_width and self.measure.data_kind.becomes_square(n, p)
        return (
            self._all_square or (self.is_redrawn and is_dear) or p > max(n, self.block_columns(n))
        )

    def cost(self, n: int, p: int, p0: int) -> Cost:
        return self.way.estimate_cost(n, max(n, p) if self._all_square else p, p0)

    @property
    def _all_square(self) -> bool:
        return self.shards > 1 or self.is_uniform

    def for_first_call(self, entries: list[Sizes], repeats: float = 1) -> "Plan":
        """Turn every layer into its n×n matrix, if that is quicker than compiling each width."""
        shapes, uniform = set(entries), replace(self, is_uniform=True)
        if len(shapes) < 2 or not uniform.cost(*entries[0][:3]).takes_any_width:
            return self
        n = entries[0].n
        extra = repeats * len(entries) * dense_operations(self.measure, n)
        fits = len(entries) * n * n * 8 <= self.waiting_bytes and all(map(uniform.fits, shapes))
        return (
            uniform if fits and extra < (len(shapes) - 1) * platform().compile_operations else self
        )

    def with_shared_widths(self, entries: Sequence[Sizes]) -> "Plan":
        """Fill narrow layers up to a wider one, where that is quicker than compiling for them."""
        way = self.ways[0]
        is_free = self.measure.data_kind.ignores_offsets
        if not is_free or way.prepares_exactly or not way.length(entries[0].n):
            return self
        counts, widths = Counter(sizes.p for sizes in entries), [max(s.p for s in entries)]
        for p in sorted(counts, reverse=True):
            own, padded = (layer_operations(way, entries[0]._replace(p=w)) for w in (p, widths[-1]))
            widths += [p] * (counts[p] * (padded - own) > platform().compile_operations / 2)
        return replace(self, widths=tuple(reversed(widths)))

    def fits(self, sizes: Sizes) -> bool:
        cost = self.cost(*sizes[:3])
        return cost.can_count_pairs(sizes.n) and self.needed_bytes(*sizes) <= self.memory

    def needed_bytes(self, n: int, p: int, p0: int, itemsize: int) -> float:
        """An upper bound on the memory to prepare one representation, or to compare two."""
        block = self.block_columns(n)
        held = sum(min(w, block) if self.reads_in_blocks(n, w) else w for w in (p, p0))
        # Every device sees all the rows of the columns in hand.
        numbers = self.cost(n, p, p0).total(n, held * self.shards)
        return numbers * itemsize / self.shards / _WORK_SHARE

    def check(self, name: str, n: int, p: int, p0: int, itemsize: int) -> None:
        needed, cost = self.needed_bytes(n, p, p0, itemsize), self.cost(n, p, p0)
        if needed <= self.memory:
            if cost.counts_pairs:
                check_indexable(repr(self.measure), n)
            return
        instead = "a sample of the rows, pooled layers or smaller inputs"
        if (
            self.precision == "exact"
            and cost.is_dense
            and fingerprint_ways(self.measure, 0.01, Sizes(n, p, p0, itemsize))
        ):
            instead = f"precision=0.01, {instead}"
        if not cost.is_dense and self.measure.traits.from_moments:
            instead = f"stream, {instead}"
        elif cost.is_dense and self.measure.traits.splits_rows:
            instead += ", or more devices in mesh="
        raise ValueError(
            f"{self.measure} on {name}, with {n:,} rows and {p:,} columns, would need about "
            f"{describe_bytes(needed)} a device, but memory is {describe_bytes(self.memory)}. "
            f"Raise memory, or use {instead}."
        )

    def batch_size(self, sizes: Sizes) -> int:
        """How many such layers a device prepares at once: a power of two."""
        if platform().is_host or self.shards > 1:
            return 1
        fitting = min(_BATCH_SHARE * self.memory // self.needed_bytes(*sizes), _MAX_STACK)
        return 1 << max(0, int(fitting).bit_length() - 1)

    def cache_bytes(self, needed: float) -> float:
        """The room for prepared values on a device, beside an entry of those `needed_bytes`."""
        left = self.memory - self.waiting_bytes - _WORK_SHARE * needed
        return min(_CACHE_SHARE * self.memory, left)

    def stack_size(self, nbytes: int) -> int:
        """How many values of that size share a stack. A side should hold stacks of several."""
        fitting = (
            size for size in range(_MAX_STACK, 1, -1) if self.fits_a_side(size, 4 * size * nbytes)
        )
        return next(fitting, 1)

    @property
    def side_bytes(self) -> float:
        """The most that the values along one side of a block may take of a device."""
        return (1 - _CACHE_SHARE) * self.memory / _SIDE_COPIES

    def fits_a_side(self, count: int, nbytes: int) -> bool:
        """Whether one device can compare that many values, of that size in all, with as many."""
        most = _MAX_COSINE_SIDE if self.measure.traits.from_cosine else _MAX_OTHER_SIDE
        return nbytes <= self.side_bytes and count <= most and self.shards == 1
