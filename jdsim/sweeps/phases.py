"""The phases of one sweep, which all hosts go through together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from jdsim.core.arguments import check_same_rows
from jdsim.core.measure import Measure
from jdsim.core.options import attributes
from jdsim.storage.store import Store
from jdsim.storage.table import Table, as_y, without_side
from jdsim.sweeps.comparing import Item, compare_tiles, edges
from jdsim.sweeps.entries import Request
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.plan import Sizes
from jdsim.sweeps.preparing import Inspector, Preparer
from jdsim.sweeps.shelf import Outline, Shelf

if TYPE_CHECKING:
    import xarray


class Run:
    """Survey the entries, prepare what is missing, and compare it."""

    def __init__(
        self,
        request: Request,
        placement: Placement,
        inspector: Inspector,
        store: str | os.PathLike | None,
        scratch: Path,
        progress: bool,
        *,
        keeps_prepared: bool = True,
    ) -> None:
        self._request, self._placement, self._hosts = request, placement, placement.hosts
        self._quiet = None if progress and self._hosts.rank == 0 else True
        self._store = None if store is None else self._hosts.own(lambda: Store(store))
        plan, folder = placement.plan, scratch
        lasting = keeps_prepared and store is not None
        if self._store and lasting:
            folder = self._store.prepared
            if plan.shards > 1:
                folder /= f"rows-{self._hosts.rank}-of-{self._hosts.count}-on-{plan.shards}"
        room = plan.waiting_bytes * len(self._hosts.local)
        self._shelf = Shelf(plan.measure, folder, room, lasting=lasting)

        # Each host takes consecutive entries, which keeps the layers of a model together.
        count = len(request.entries)
        self._holders = [index * placement.holders // count for index in range(count)]
        self._own = [i for i, holder in enumerate(self._holders) if holder == placement.holder]
        entries = {index: request.entries[index] for index in self._own}
        self._preparer = Preparer(
            entries, placement, self._shelf, inspector, by_content=bool(self._store)
        )

    def finish(self, measure: Measure) -> tuple[xarray.DataArray, list[str]]:
        """The result, and the names of the entries that are undefined."""
        request = self._request
        records = self._on_store(Store.begin) or []
        scored = {without_side(key) for record in records for key in record["x"] + record["y"]}
        keys, sizes, confounders = self._survey(scored)
        x_keys = [keys[i] for i in request.xs]
        y_keys = [as_y(keys[i], symmetric=measure.symmetric) for i in request.ys]
        attrs, dtype = (
            attributes(measure, sizes[0].n),
            np.result_type(*(s.dtype for s in sizes)).name,
        )
        self._on_store(
            lambda store: store.write_labels(
                request.grid, x_keys, y_keys, attrs, dtype, confounders
            )
        )

        table = Table(x_keys, y_keys)
        table.want(request.grid.wanted())
        for record in records:
            table.absorb(record)
        missing = table.missing(*(list(dict.fromkeys(side)) for side in (x_keys, y_keys)))
        held = self._complete(keys, sizes, table.unfinished(), table)

        def items(side: list[int], side_keys: list[str], partners: dict) -> Iterable[Item]:
            for i, key in zip(side, side_keys, strict=True):
                # Tiles should hold few cells that are not missing. So matched layers go by name,
                # and new entries apart from those that a store has scored.
                name = request.entries[i].label[-1]
                layer = partners.get(name, name) if request.grid.match else None
                if keys[i] in held:
                    yield Item(key, *held[keys[i]], group=(layer, keys[i] in scored))

        down = list(items(request.xs, x_keys, request.grid.partners))
        across = list(items(request.ys, y_keys, {}))
        left = edges(down, across, self._placement, self._shelf)
        right = edges(across, down, self._placement, self._shelf)
        with self._bar("comparing", "pair", total=int(missing.sum())) as bar:
            for record in compare_tiles(left, right, table, self._placement, self._shelf):
                self._on_store(partial(Store.write, kind="scores", record=record))
                table.absorb(record)
                bar.update(len(record["cells"]))

        result = request.grid.label(request.grid.arrange(table.scores().astype(dtype)), attrs)
        pairs = zip(request.entries, keys, strict=True)
        return result, [entry.data.name for entry, key in pairs if key in table.undefined]

    def _survey(self, scored: set[str]) -> tuple[list[str], list[Sizes], list[str]]:
        """Read every entry for its key, and prepare those that are sure to be needed."""
        # Hosts that work in step must first agree on what their stores hold.
        in_step = self._store is not None and self._placement.plan.shards > 1

        def work() -> list:
            found = [
                (index, *self._preparer.visit(index, lambda key: not in_step and key not in scored))
                for index in self._bar("preparing", "layer", iterable=self._own)
            ]
            self._preparer.flush()
            return [(*visit, self._preparer.confounders[visit[0]]) for visit in found]

        visits = {
            i: (key, Sizes(*sizes), z)
            for host in self._hosts.each(work)
            for i, key, sizes, z in host
        }
        keys, sizes, confounders = zip(*(visits[i] for i in range(len(visits))), strict=True)
        check_same_rows(
            {e.data.name: (s.n,) for e, s in zip(self._request.entries, sizes, strict=True)}
        )
        return list(keys), list(sizes), sorted(set(confounders))

    def _complete(
        self, keys: list[str], sizes: list[Sizes], needed: set[str], table: Table
    ) -> dict[str, tuple[Outline, int]]:
        """Put all that is needed on a shelf. Returns each value's outline, and who holds it."""
        first = {key: index for index, key in reversed(list(enumerate(keys))) if key in needed}
        own = {keys[i]: i for i in self._own if first.get(keys[i]) == i}
        lacking = self._hosts.each(
            lambda: [k for k, i in own.items() if not self._shelf.find(k, sizes[i])]
        )
        redo = [own[key] for key in own if any(key in host for host in lacking)]

        def work() -> list:
            for index in self._bar("preparing", "layer", iterable=redo) if redo else []:
                self._shelf.discard(keys[index])
                if self._preparer.visit(index, lambda key: True)[0] != keys[index]:
                    name = self._request.entries[index].data.name
                    raise RuntimeError(f"{name} changed while the sweep ran. Run it again.")
            self._preparer.flush()
            return [(key, self._shelf.outlines[key], key in self._shelf.undefined) for key in own]

        held = [value for host in self._hosts.each(work) for value in host]
        table.undefined.update(key for key, _, undefined in held if undefined)
        return {key: (outline, self._holders[first[key]]) for key, outline, _ in held}

    def _on_store(self, work: Callable[[Store], Any]) -> Any:
        """Only the first host reads and writes records."""
        store = self._store
        return None if store is None else self._hosts.first(lambda: work(store))

    def _bar(self, description: str, unit: str, **options: Any) -> tqdm:
        return tqdm(desc=description, unit=unit, disable=self._quiet, leave=False, **options)
