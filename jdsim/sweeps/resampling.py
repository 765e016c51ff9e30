"""A sweep's table under many draws of its rows: in blocks that fit, on any devices, and stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from tqdm.auto import tqdm

from jdsim.core import checks, redrawing, stacking, steps
from jdsim.core.arguments import Checked, Data, describe_bytes, width
from jdsim.core.columns import sum_columns
from jdsim.core.confounders import Confounders, map_named
from jdsim.core.costs import Sizes
from jdsim.core.draws import Draws, Halves, Shuffles
from jdsim.core.groups import Groups, carried_groups
from jdsim.core.measure import Measure
from jdsim.core.memory import parse_memory
from jdsim.core.prepared import PreparedInputs
from jdsim.core.row_labels import RowLabels
from jdsim.linalg.devices import current_device, off_mesh
from jdsim.linalg.routes import platform
from jdsim.linalg.stacks import BATCH_ELEMENTS
from jdsim.sweeps.entries import Entry, Request
from jdsim.sweeps.grid import Grid
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.place import Where
from jdsim.sweeps.placement import Spread
from jdsim.sweeps.plan import Plan
from jdsim.sweeps.preparing import Inspector
from jdsim.sweeps.rereading import rereadable
from jdsim.sweeps.sources import Source, in_memory, together
from jdsim.sweeps.spanning import gathered
from jdsim.sweeps.stored_draws import StoredDraws

if TYPE_CHECKING:
    import xarray

# Larger batches of draws gain nothing, and fall out of the caches.
_MAX_BATCH_BYTES = 2**26
# Each side of a block may hold this share of the budget, and a program grows with its layers.
_SIDE_SHARE = 1 / 8
_MAX_SIDE = 64
_PROGRESS_STEPS = 10
# Judging holds several copies of each drawn score, in float64.
_BYTES_TO_JUDGE = 48

_tables = steps.step(redrawing.tables)


class Resampler:
    """Reads and checks the entries of a request, and then scores them under any draws.

    Attributes:
        request: The same entries, which can now be read again at no cost.
        groups: Those given, or else those that came with the arrays.
    """

    def __init__(
        self, request: Request, plan: Plan, hosts: Hosts, scratch: Path, groups: Data
    ) -> None:
        self.plan = self._given_plan = plan
        self._hosts = hosts
        request = gathered(request, range(len(request.entries)), hosts, scratch)
        self._labels, self._carried = RowLabels(), dict[str, Any]()
        self.request = rereadable(request, self._accept, scratch)
        self._last_loaded: tuple[Any, Any] = None, None
        self.prepared_inputs: str | None = None
        self.sizes = hosts.own(self._survey)
        self.n = self.sizes[0].n
        given = self._carried if groups is None else {"groups": groups}
        self.groups = None if groups is False else Groups.agreed(given, self.n, self._labels)

    @classmethod
    def of(
        cls, measure: Measure, operands: list[checks.Operand], memory: Any, groups: Data
    ) -> Resampler:
        """For one x and one y in memory, which may be traced."""
        checks.check_measure(measure)
        # Errors call a confounder that both share by its first name.
        names = {id(operand.inputs): operand.inputs_name for operand in reversed(operands)}
        entries = [
            Entry(
                (name,),
                in_memory(name, data),
                _source(names[id(inputs)], inputs if measure.deconfounded else None),
            )
            for name, data, _, inputs in operands
        ]
        request = Request(entries, [0], [1], Grid((("x",),), (("y",),), None))
        hosts = Hosts([current_device()])
        plan = Plan(measure, parse_memory(memory, hosts.local))
        resampler = cls(request, plan, hosts, Path(), groups)
        for sizes in resampler.sizes:
            cost = plan.cost(*sizes[:3])
            cost.check(repr(measure), sizes.n, sizes.itemsize, measure.max_bytes)
        return resampler

    def cell(self, draws: Draws | None, measure: Measure | None = None) -> Float[Array, " draws"]:
        """The one pair's score under each draw, or on all rows. The data may be traced."""
        self._check(draws)
        block, data = self._block(measure or self.plan.measure, [0], [1], draws)
        return _tables(block, *data, draws, _indices(draws))[:, 0, 0]

    def table(
        self,
        draws: Draws | None,
        measure: Measure | None = None,
        store: Where | None = None,
        progress: bool = False,
    ) -> Float[np.ndarray, "draws xs ys"]:
        """The same for every cell that the grid wants. The others are NaN."""
        self._check(draws)
        request, indices, hosts = self.request, _indices(draws), self._hosts
        missing, reorders = request.grid.wanted(), self._reorders(draws)
        dtype = np.result_type(*(sizes.dtype for sizes in self.sizes))
        _check_held(len(indices), missing.size, hosts)
        scores = np.full((len(indices), *missing.shape), np.nan, dtype)
        stored = None
        if store is not None and draws is not None:
            stored = StoredDraws(store, self.plan.measure, request, self.sizes, hosts, draws)
            stored.fill(scores, missing)
        if not self.prepared_inputs:
            self.plan = self._given_plan.for_first_call(self.sizes, 1 if reorders else len(indices))
        # Each step of the bar prepares anew, which costs too much where shuffles only reorder.
        count = _PROGRESS_STEPS if progress and draws is not None and not reorders else 1
        quiet = None if progress and hosts.rank == 0 else True
        total = len(indices) * int(missing.sum())
        with tqdm(desc="resampling", total=total, unit="score", disable=quiet, leave=False) as bar:
            for rows, columns in list(self._blocks(missing, draws)):
                xs, ys = [request.xs[i] for i in rows], [request.ys[j] for j in columns]
                loading = partial(self._block, measure or self.plan.measure, xs, ys, draws)
                block, data = hosts.own(loading)
                found = []
                for part in np.resize(indices, (count, math.ceil(len(indices) / count))):
                    found.append(self._on_devices(block, data, draws, part))
                    bar.update(len(indices) * len(xs) * len(ys) // count)
                scores[:, rows[:, None], columns] = np.concatenate(found)[: len(indices)]
                if stored:
                    stored.write(scores, rows, columns)
        return scores

    def with_halves(
        self, whole: xarray.DataArray, halves: Halves, store: Where | None, progress: bool
    ) -> tuple[xarray.DataArray, list[str]]:
        """A sweep's result with a last dim `resample`, and the entries undefined in some half."""
        tables = self.table(halves, None, store, progress)
        values = np.stack([whole.values, *map(self.request.grid.arrange, tables)], axis=-1)
        result = whole.expand_dims(resample=range(1 + halves.count), axis=-1).copy(data=values)
        if self.groups:
            # A coordinate, as arithmetic on the cells may drop attrs.
            result = result.assign_coords(effective_groups=self.groups.effective_count)
        return result, [name for table in tables for name in self.undefined(table)]

    def undefined(self, table: Float[np.ndarray, "xs ys"]) -> list[str]:
        """The names of the entries that have no score in any of their cells."""
        entries, xs, ys, *_ = self.request
        is_empty = np.r_[np.isnan(table).all(1), np.isnan(table).all(0)]
        return [entries[index].data.name for index in np.array(xs + ys)[is_empty]]

    def load(self, indices: Sequence[int]) -> tuple[list[Any], list[Any], tuple[int, ...]]:
        """Those layers, their distinct confounders, and the place of each layer's among those."""
        if self._last_loaded[0] != (indices, self.plan):
            self._last_loaded = None, None
            entries = [self.request.entries[index] for index in indices]
            sources = {entry.inputs.origin: entry.inputs for entry in entries}
            loaded = (
                [self._load(entry.data.read(), entry.data.name) for entry in entries],
                [self._load(source.read(), source.name) for source in sources.values()],
                tuple(list(sources).index(entry.inputs.origin) for entry in entries),
            )
            self._last_loaded = (indices, self.plan), loaded
        return self._last_loaded[1]

    def _accept(self, value: Data, name: str) -> Checked:
        kind = self.plan.measure.data_kind
        self._labels.check(value, name, square=kind.is_square)
        if (groups := carried_groups(value)) is not None:
            self._carried[name] = groups
        return off_mesh(kind.accept(value, name))

    def _survey(self) -> list[Sizes]:
        inspector, found = Inspector(self.plan.measure), []
        for entry in self.request.entries:
            inputs = entry.inputs.read()
            if isinstance(inputs, PreparedInputs):
                self.prepared_inputs = entry.inputs.name
            found.append(inspector.inspect(entry, entry.data.read(), inputs)[1])
        return found

    def _check(self, draws: Draws | None) -> None:
        rows = self.n // 2 if isinstance(draws, Halves) else self.n
        for entry, (_, *others) in zip(self.request.entries, self.sizes, strict=True):
            self.plan.check(entry.data.name, rows, *others)

    def halves(self, key: Any, count: int) -> Halves:
        if self.prepared_inputs:
            raise ValueError(
                f"{self.prepared_inputs} is prepared, but each half of the rows needs a "
                "preparation of its own. Pass the raw array."
            )
        return Halves.of(key, count, self.request.entries[0].data.name, self.n, self.groups)

    def shuffles(self, key: Any, count: int) -> Shuffles:
        return Shuffles.of(key, count, self.request.entries[0].data.name, self.n, self.groups)

    def _load(self, value: Data, name: str) -> Any:
        kind = self.plan.measure.data_kind

        def load(array: Checked, name: str) -> Any:
            n, p = len(array), width(array)
            # Taking rows of an n×n matrix is cheaper than building it again for each draw.
            is_rebuilt = p > platform().max_rebuilt_width and kind.becomes_square(n, p)
            if is_rebuilt and not self.plan.is_uniform:
                return sum_columns(kind, array, name, self.plan.block_columns(n))
            return Spread(self.plan, self._hosts).load(array, name)

        return value if isinstance(value, PreparedInputs) else map_named(load, value, name)

    def _reorders(self, draws: Draws | None) -> bool:
        return isinstance(draws, Shuffles) and bool(redrawing.reordered_as(self.plan.measure))

    def _as_matrices(self, draws: Draws | None) -> bool:
        """Whether moving the entries of each y's matrix costs less than its factor's products."""
        _, xs, ys, grid, _ = self.request
        p, q = (np.array([self.sizes[i].p for i in side], float) for side in (xs, ys))
        products = p @ grid.wanted() @ q / len(ys)
        fits = 3 * self.n**2 * self.sizes[0].itemsize <= _SIDE_SHARE * self.plan.memory
        return self._reorders(draws) and fits and products > platform().products_per_gather * self.n

    def _held_bytes(self, index: int, as_matrices: bool) -> int:
        """An entry is held as it was loaded, with its confounder, and twice over once prepared."""
        n, p, p0, itemsize = self.sizes[index]
        loaded = sum(n if self.plan.reads_in_blocks(n, w) else w for w in (p, p0))
        prepared = n if as_matrices or self.plan.cost(n, p, p0).is_dense else p
        return n * (loaded + 2 * prepared) * itemsize

    def _blocks(self, missing: np.ndarray, draws: Draws | None) -> Iterator[tuple[Any, Any]]:
        """Rows and columns that cover the missing cells, and whose layers fit a device together."""
        as_matrices = self._as_matrices(draws)

        def parts(places: Sequence[int], side: list[int]) -> list[Int[np.ndarray, " places"]]:
            needed = max(self._held_bytes(side[place], as_matrices) for place in places)
            size = np.clip(_SIDE_SHARE * self.plan.memory // needed, 1, _MAX_SIDE)
            return np.array_split(np.array(places), math.ceil(len(places) / size))

        for rows in stacking.groups(row.tobytes() for row in missing):
            if columns := np.flatnonzero(missing[rows[0]]).tolist():
                for down in parts(rows, self.request.xs):
                    yield from ((down, across) for across in parts(columns, self.request.ys))

    def _block(
        self, measure: Measure, xs: list[int], ys: list[int], draws: Draws | None
    ) -> tuple[redrawing.Block, list[Any]]:
        indices, as_matrices = list(dict.fromkeys(xs + ys)), self._as_matrices(draws)
        *data, confounders = self.load(indices)
        rows = self.n // 2 if isinstance(draws, Halves) else self.n
        needed = sum(self.plan.needed_bytes(rows, *self.sizes[i][1:]) for i in indices)
        elements = math.ceil(BATCH_ELEMENTS * needed / min(self.plan.memory / 4, _MAX_BATCH_BYTES))
        down, across = (tuple(map(indices.index, side)) for side in (xs, ys))
        return redrawing.Block(measure, down, across, confounders, as_matrices, elements), data

    def _on_devices(
        self, block: redrawing.Block, data: list[Any], draws: Draws | None, indices: np.ndarray
    ) -> Float[np.ndarray, "draws xs ys"]:
        """Each device takes a share of the draws."""
        hosts = self._hosts
        size = math.ceil(len(indices) / len(hosts.devices))
        shares = np.resize(indices, (hosts.count, len(hosts.local), size))[hosts.rank]

        def work() -> Any:
            started = [
                _tables(block, *jax.device_put((*data, draws, share), device))
                for device, share in zip(hosts.local, shares, strict=True)
            ]
            found = np.concatenate(started)
            return found if hosts.count == 1 else found.tolist()

        return np.concatenate(hosts.each(work))[: len(indices)]


def _source(name: str, inputs: Data) -> Source:
    if not isinstance(inputs, Confounders):
        return in_memory(name, inputs)
    return together(name, map_named(lambda z, own: in_memory(own, z), inputs, name).members)


def _check_held(draws: int, cells: int, hosts: Hosts) -> None:
    needed = _BYTES_TO_JUDGE * draws * cells
    if needed > (limit := min(hosts.each(lambda: parse_memory(None, hosts.local[:1])))):
        raise ValueError(
            f"{draws:,} tables of {cells:,} scores would need about {describe_bytes(needed)}, but "
            f"the limit is {describe_bytes(limit)}. Draw fewer, or pass match= or fewer layers."
        )


def _indices(draws: Draws | None) -> Int[np.ndarray, " draws"]:
    return np.arange(1 if draws is None else draws.count, dtype=np.int32)
