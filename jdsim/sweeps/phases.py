"""The scores of all rows: read every entry, prepare what is missing, and compare it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np
import xarray

from jdsim.core.arguments import check_same_rows
from jdsim.core.costs import Sizes
from jdsim.core.options import attributes
from jdsim.measures.precision import description
from jdsim.sweeps.blocks import Stack, fill
from jdsim.sweeps.cache import PreparedLayers
from jdsim.sweeps.choosing import choose
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.preparing import Preparer, TooRough
from jdsim.sweeps.reading import read_once
from jdsim.sweeps.run import Run
from jdsim.sweeps.store.place import Place
from jdsim.sweeps.store.records import Store
from jdsim.sweeps.store.table import ScoreTable, without_side


def scores(run: Run) -> tuple[xarray.DataArray, list[str]]:
    """The labelled table, and the names of the entries that are undefined."""
    try:
        return Phases(run, exactly=False).result()
    except TooRough as rough:
        reason = f"Only an exact sweep can hold {rough} to precision={run.plan.precision}."
    try:
        return Phases(run, exactly=True).result()
    except ValueError as error:
        raise ValueError(f"{reason} But {error}") from None


def _prepared_folder(store: Store, placement: Placement) -> Place:
    folder, plan, hosts = store.prepared, placement.plan, placement.hosts
    if plan.precision != "exact":
        # A larger sweep may take another way, whose values cannot meet these.
        folder /= plan.ways[0].folder if plan.ways else "exact"
    if plan.shards > 1:
        folder /= f"rows-{hosts.rank}-of-{hosts.count}-on-{plan.shards}"
    return folder


class Phases:
    """All hosts go through them together."""

    def __init__(self, run: Run, *, exactly: bool) -> None:
        entries, inspector = run.request.entries, run.inspector
        previews = [
            None if e.data.is_opaque else inspector.sizes(e, e.data.preview) for e in entries
        ]
        self._placement = placement = choose(run, previews, exactly=exactly)
        folder = _prepared_folder(run.store, placement) if run.store else None
        self._layers = PreparedLayers(placement, folder, run.scratch)
        self._records = run.on_store(Store.begin) or []
        self._scored = {without_side(key) for r in self._records for key in r["x"] + r["y"]}
        self._groups = run.request.groups()

        # Each host takes consecutive entries, which keeps the layers of a model together.
        holders = np.arange(len(entries)) * placement.holders // len(entries)
        self._own = own = np.flatnonzero(holders == placement.holder).tolist()
        if run.request.spans_hosts:
            run = replace(
                run, request=read_once(run.request, own, inspector, run.hosts, run.scratch)
            )
        self._run, self._preparer = run, Preparer(run, own, placement, self._layers)

        def read_sizes(place: int) -> Sizes:
            entry = run.request.entries[own[place]]
            return inspector.sizes(entry, entry.data.read())

        # What a store with scores still needs is known only once the entries are read.
        if not self._records:
            run.hosts.own(lambda: self._layers.check_disk([previews[i] for i in own], read_sizes))

    def result(self) -> tuple[xarray.DataArray, list[str]]:
        run, plan = self._run, self._placement.plan
        entries, xs, ys, grid, _ = run.request
        keys, sizes, confounders = self._survey()
        x, y = ([keys[i] for i in side] for side in (xs, ys))
        table = ScoreTable(x, y, grid.wanted(), symmetric=plan.measure.symmetric)
        attrs = attributes(plan.measure, sizes[0].n, plan.precision)
        dtype = np.result_type(*(s.dtype for s in sizes)).name
        labels = grid, table.x, table.y, attrs, dtype, confounders, plan.precision
        run.on_store(lambda store: store.write_labels(plan.measure, *labels))
        for record in self._records:
            table.absorb(record)

        fill(run, plan, table, self._complete(keys, sizes, table), self._placement.compare)

        result = grid.label(grid.arrange(table.scores().astype(dtype)), attrs)
        if plan.precision != "exact":
            finest = max(run.hosts.each(lambda: self._preparer.finest))
            result.attrs |= description(plan.ways[: finest + 1], sizes[0].n)
        pairs = zip(entries, keys, strict=True)
        return result, [entry.data.name for entry, key in pairs if key in table.undefined]

    def _survey(self) -> tuple[list[str], list[Sizes], list[str]]:
        """Read every entry for its key, and prepare those that are sure to be needed."""
        # Hosts that work in step must first agree on what their stores hold.
        in_step = self._run.store and self._placement.plan.shards > 1

        def group_if_new(index: int, key: str, sizes: Sizes) -> int | None:
            group = self._group(index, key)
            is_known = in_step or key in self._scored or self._layers.find(key, sizes, group)
            return None if is_known else group

        by_host = self._on_each_host(lambda: self._preparer.visit(self._own, group_if_new))
        visits = {i: (key, Sizes(*sizes), z) for i, key, sizes, z in chain(*by_host)}
        keys, sizes, confounders = zip(*(visits[i] for i in range(len(visits))), strict=True)
        pairs = zip(self._run.request.entries, sizes, strict=True)
        check_same_rows({entry.data.name: (own.n,) for entry, own in pairs})
        return list(keys), list(sizes), sorted(set(confounders))

    def _complete(self, keys: list[str], sizes: list[Sizes], table: ScoreTable) -> list[Stack]:
        """Prepare the rest of what the missing cells need. Returns what all hosts then hold."""
        needed, layers, hosts = set.union(*table.unfinished()), self._layers, self._run.hosts
        first = {key: index for index, key in reversed(list(enumerate(keys))) if key in needed}
        own = {keys[i]: i for i in self._own if first.get(keys[i]) == i}
        by_host = hosts.each(
            lambda: [k for k, i in own.items() if not layers.find(k, sizes[i], self._group(i, k))]
        )
        lacking = set(chain(*by_host))

        def group_if_unchanged(index: int, key: str, _: Sizes) -> int:
            if key != keys[index]:
                name = self._run.request.entries[index].data.name
                raise RuntimeError(f"{name} changed while the sweep ran. Run it again.")
            return self._group(index, key)

        def work() -> list:
            self._preparer.visit([own[key] for key in own if key in lacking], group_if_unchanged)
            return [
                layers.piles(),
                [key for key, is_defined in layers.is_defined.items() if not is_defined],
            ]

        piles, undefined = zip(*self._on_each_host(work), strict=True)
        table.undefined.update(*undefined)
        return layers.stacks(piles[: self._placement.holders])

    def _group(self, index: int, key: str) -> int:
        """Layers that are new to the store meet all others, and the rest meet only new ones."""
        return 2 * self._groups[index] + (key in self._scored)

    def _on_each_host(self, work: Callable[[], list]) -> list[list]:
        """If one host finds a layer too rough, all must give up together."""

        def or_name() -> list | str:
            try:
                return work()
            except TooRough as rough:
                return str(rough)

        results = self._run.hosts.each(or_name)
        if names := [result for result in results if isinstance(result, str)]:
            raise TooRough(names[0])
        return results
