"""Scores under many draws of the rows, halves or shuffles: of one pair, or of a sweep's table."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jdsim.core import checks, redrawing, steps
from jdsim.core.arguments import Data
from jdsim.core.checksum import checksum
from jdsim.core.confounders import map_named
from jdsim.core.draws import Draws, Halves, Shuffles
from jdsim.core.entries import Entry
from jdsim.core.measure import Measure
from jdsim.core.memory import parse_memory
from jdsim.core.options import attributes
from jdsim.core.prepared import PreparedInputs
from jdsim.core.sources import Source, in_memory
from jdsim.linalg.devices import current_device
from jdsim.linalg.routes import platform
from jdsim.linalg.stacks import BATCH_ELEMENTS
from jdsim.sweeps.blocks import Stack, fill
from jdsim.sweeps.placement import load
from jdsim.sweeps.plan import Plan
from jdsim.sweeps.reading import Inspector, read_once
from jdsim.sweeps.run import Run
from jdsim.sweeps.store.keys import confounder_checksum, key_for
from jdsim.sweeps.store.records import Store
from jdsim.sweeps.store.table import ScoreTable

if TYPE_CHECKING:
    import xarray

# Larger batches of draws gain nothing, and fall out of the caches.
_MAX_BATCH_BYTES = 2**26
_PROGRESS_STEPS = 10

# The number of an entry, and its data as the devices take it.
Loaded = tuple[int, Any]

_tables = steps.step(redrawing.tables)


class Drawn:
    """Entries that have been read and checked, from whose rows halves or shuffles are drawn."""

    def __init__(
        self,
        entries: list[Entry],
        xs: list[int],
        ys: list[int],
        plan: Plan,
        inspector: Inspector,
        groups: Data,
    ) -> None:
        self._entries, self._xs, self._ys = entries, xs, ys
        self.plan, self.measure = replace(plan, is_redrawn=True), plan.measure
        self.names = [[entries[index].data.name for index in side] for side in (xs, ys)]
        self.sizes, self._prepared_inputs = [], None
        for entry in entries:
            if isinstance(inputs := entry.inputs.read(), PreparedInputs):
                self._prepared_inputs = entry.inputs.name
            self.sizes.append(inspector.inspect(entry, entry.data.read(), inputs)[1])
        self.n = self.sizes[0].n
        self.groups = inspector.groups(groups, self.n)

    def halves(self, key: Any, count: int) -> Halves:
        if self._prepared_inputs:
            raise ValueError(
                f"{self._prepared_inputs} is prepared, but each half of the rows needs a "
                "preparation of its own. Pass the raw array."
            )
        return Halves.of(key, count, self.names[0][0], self.n, self.groups)

    def shuffles(self, key: Any, count: int) -> Shuffles:
        return Shuffles.of(key, count, self.names[0][0], self.n, self.groups)

    def scores(self, draws: Draws | None, measure: Measure | None = None) -> Any:
        """Those of each draw, or of all rows as one draw. `measure` may be another of like cost."""
        raise NotImplementedError

    def load(self, source: Source) -> Any:
        def of_array(value: Data, name: str) -> Any:
            return load(self.plan, self.measure.data_kind.accept(value, name), name)

        value = source.read()
        return (
            value if isinstance(value, PreparedInputs) else map_named(of_array, value, source.name)
        )

    def _rows(self, draws: Draws | None) -> int:
        return self.n // 2 if isinstance(draws, Halves) else self.n

    def _check(self, draws: Draws | None) -> None:
        for entry, (_, *others) in zip(self._entries, self.sizes, strict=True):
            self.plan.check(entry.data.name, self._rows(draws), *others)

    def _reorders(self, draws: Draws | None) -> bool:
        return isinstance(draws, Shuffles) and bool(redrawing.reordered_as(self.measure))

    def _as_matrices(self, draws: Draws | None, wanted: Bool[np.ndarray, "xs ys"]) -> bool:
        """Whether moving the entries of each y's matrix costs less than its factor's products."""
        p, q = (np.array([self.sizes[i].p for i in side], float) for side in (self._xs, self._ys))
        is_quicker = p @ wanted @ q / len(q) > platform().products_per_gather * self.n
        fits = self.n**2 * self.sizes[0].itemsize <= self.plan.side_bytes
        return bool(self._reorders(draws) and fits and is_quicker)

    def _program(
        self,
        xs: list[Loaded],
        ys: list[Loaded],
        draws: Draws | None,
        measure: Measure | None,
        as_matrices: bool,
    ) -> tuple[redrawing.Layout, list[Any], list[Any], Draws | None]:
        """The arguments of `redrawing.tables`, but for the numbers of the draws."""
        layers = dict(xs + ys)
        inputs = [self._entries[index].inputs for index in layers]
        distinct = {source.origin: source for source in inputs}
        needed = sum(self.plan.needed_bytes(self._rows(draws), *self.sizes[i][1:]) for i in layers)
        block = redrawing.Layout(
            measure or self.measure,
            tuple(list(layers).index(index) for index, _ in xs),
            tuple(list(layers).index(index) for index, _ in ys),
            tuple(list(distinct).index(source.origin) for source in inputs),
            as_matrices,
            math.ceil(BATCH_ELEMENTS * needed / min(self.plan.memory / 4, _MAX_BATCH_BYTES)),
        )
        if (
            isinstance(draws, Shuffles)
            and self._reorders(draws)
            and self.measure.traits.from_cosine
        ):
            draws = draws.as_shuffles_of_y()
        return block, list(layers.values()), list(map(self.load, distinct.values())), draws


class DrawnPair(Drawn):
    """One x and one y in memory, which may be traced."""

    def __init__(
        self, measure: Measure, operands: list[checks.Operand], memory: Any, groups: Data
    ) -> None:
        checks.check_measure(measure)
        # Errors call a confounder that both share by its first name.
        names = {id(operand.inputs): operand.inputs_name for operand in reversed(operands)}
        entries = [
            Entry(
                (), in_memory(name, x), in_memory(names[id(z)], z if measure.deconfounded else None)
            )
            for name, x, _, z in operands
        ]
        plan = Plan(measure, parse_memory(memory, [current_device()]))
        super().__init__(entries, [0], [len(entries) - 1], plan, Inspector(measure), groups)
        for n, p, p0, itemsize in self.sizes:
            plan.cost(n, p, p0).check(repr(measure), n, itemsize, measure.max_bytes)

    def scores(self, draws: Draws | None, measure: Measure | None = None) -> Float[Array, " draws"]:
        self._check(draws)
        x, y = ([(index, self.load(entry.data))] for index, entry in enumerate(self._entries))
        as_matrices = self._as_matrices(draws, np.ones((1, 1), bool))
        return _tables(*self._program(x, y, draws, measure, as_matrices), _numbers(draws))[:, 0, 0]


class DrawnTable(Drawn):
    """A sweep's entries. Every host reads them all, and the devices share out the draws."""

    def __init__(self, run: Run, groups: Data) -> None:
        everything = range(len(run.request.entries))
        request = read_once(run.request, everything, run.inspector, run.hosts, run.scratch)
        self.run, self.grid = replace(run, request=request), request.grid
        run.hosts.own(partial(super().__init__, *request[:3], run.plan, run.inspector, groups))

    def scores(
        self, draws: Draws | None, measure: Measure | None = None
    ) -> Float[np.ndarray, "draws xs ys"]:
        run, count, wanted = self.run, len(_numbers(draws)), self.grid.wanted()
        run.check_tables_fit(count)
        self._check(draws)
        if not self._prepared_inputs:
            repeats = 1 if self._reorders(draws) else count
            self.plan = replace(self.plan, is_uniform=False).for_first_call(self.sizes, repeats)
        keys, records, folder = list(map(str, range(len(self._entries)))), [], ""
        if run.store and draws:
            keys, folder = run.hosts.own(self._keys), _folder_of(draws)
            run.on_store(Store.begin)
            records = run.on_store(lambda store: store.records(folder))

        symmetric = (measure or self.measure).symmetric and not isinstance(draws, Shuffles)
        x, y = ([keys[index] for index in side] for side in (self._xs, self._ys))
        table = ScoreTable(x, y, wanted, symmetric=symmetric, draws=count)
        for record in records:
            table.absorb(record)
        scored = {key for record in records for key in record["x"] + record["y"]}
        groups = [
            (group, key in scored) for group, key in zip(run.request.groups(), keys, strict=True)
        ]
        as_matrices = self._as_matrices(draws, wanted)
        # An entry with the key of an earlier one has that one's scores.
        firsts = sorted({key: index for index, key in reversed(list(enumerate(keys)))}.values())
        stacks = [
            Stack(groups[i], [[keys[i]]], self._nbytes(i, as_matrices), partial(self._layer, i))
            for i in firsts
        ]

        def score(xs: list[Loaded], ys: list[Loaded] | None, _: np.ndarray) -> np.ndarray:
            program = partial(self._program, xs, ys or xs, draws, measure, as_matrices)
            return self._on_devices(*run.hosts.own(program))

        fill(run if draws else replace(run, store=None), self.plan, table, stacks, score, folder)
        return table.scores().astype(np.result_type(*(sizes.dtype for sizes in self.sizes)))

    def labelled(self, tables: Float[np.ndarray, "draws xs ys"]) -> xarray.DataArray:
        """As `sweep` labels a table, with a last dim `draw`."""
        arranged = np.stack(list(map(self.grid.arrange, tables)), axis=-1)
        first = self.grid.label(arranged[..., 0], attributes(self.measure, self.n))
        return first.expand_dims(draw=len(tables), axis=-1).copy(data=arranged)

    def undefined(self, table: Float[np.ndarray, "xs ys"]) -> list[str]:
        """The names of the entries that have no score in any of their cells."""
        is_empty = np.r_[np.isnan(table).all(1), np.isnan(table).all(0)]
        return np.array(self.names[0] + self.names[1], object)[is_empty].tolist()

    def _keys(self) -> list[str]:
        sources = {entry.inputs.origin: entry.inputs for entry in self._entries}.items()
        inputs = {k: confounder_checksum(self.measure, z.read(), z.name) for k, z in sources}
        accept = self.measure.data_kind.accept
        return [
            key_for(self.measure, "exact", sizes, accept(x.read(), x.name), inputs[z.origin])
            for (_, x, z), sizes in zip(self._entries, self.sizes, strict=True)
        ]

    def _layer(self, index: int) -> Loaded:
        return index, self.load(self._entries[index].data)

    def _nbytes(self, index: int, as_matrices: bool) -> int:
        """Half of what an entry takes: as loaded, with its confounder, and twice once prepared."""
        n, p, p0, itemsize = self.sizes[index]
        loaded = sum(n if self.plan.reads_in_blocks(n, w) else w for w in (p, p0))
        prepared = n if as_matrices or self.plan.cost(n, p, p0).is_dense else p
        return n * (loaded // 2 + prepared) * itemsize

    def _on_devices(self, block: redrawing.Layout, *data: Any) -> Float[np.ndarray, "draws xs ys"]:
        hosts, numbers = self.run.hosts, _numbers(draws := data[-1])
        # Each step of the bar prepares anew, which costs too much where shuffles only reorder.
        count = _PROGRESS_STEPS if self.run.progress and draws and not self._reorders(draws) else 1
        size = math.ceil(len(numbers) / count / len(hosts.devices))

        def work(shares: Int[np.ndarray, "devices size"]) -> Any:
            placed = (
                jax.device_put((*data, s), d) for s, d in zip(shares, hosts.local, strict=True)
            )
            found = np.concatenate([_tables(block, *arguments) for arguments in placed])
            return found if hosts.count == 1 else found.tolist()

        parts = np.resize(numbers, (count, hosts.count, len(hosts.local), size))[:, hosts.rank]
        shown = self.run.bar("resampling", "step", iterable=parts) if count > 1 else parts
        found = [tables for part in shown for tables in hosts.each(partial(work, part))]
        return np.concatenate(found)[: len(numbers)]


def _numbers(draws: Draws | None) -> Int[np.ndarray, " draws"]:
    return np.arange(1 if draws is None else draws.count, dtype=np.int32)


def _folder_of(draws: Draws) -> str:
    """Named by the rows themselves, since another version of JAX may draw others from one key."""
    ends = (np.asarray(draws.rows(index)) for index in (1, draws.count - 1))
    of_x = isinstance(draws, Shuffles) and draws.of_x
    return f"draws/{checksum(np.hstack([draws.count, of_x, *ends]).astype('<i8'))}"
