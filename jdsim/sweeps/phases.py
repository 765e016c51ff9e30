"""The phases of one sweep, which all hosts go through together."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from jdsim.core.arguments import check_same_rows
from jdsim.core.costs import Sizes
from jdsim.core.options import attributes
from jdsim.measures.precision import description
from jdsim.sweeps.comparing import Value, compare_blocks, edges
from jdsim.sweeps.entries import Request
from jdsim.sweeps.known_scores import Table, as_y, without_side
from jdsim.sweeps.place import Place, Where
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.prepared_files import Outline
from jdsim.sweeps.preparing import Inspector, Preparer, TooRough
from jdsim.sweeps.shelf import Shelf
from jdsim.sweeps.spanning import gathered
from jdsim.sweeps.store import Store

if TYPE_CHECKING:
    import xarray


class Run:
    """Survey the entries, prepare what is missing, and compare it."""

    def __init__(
        self,
        request: Request,
        previews: list[Sizes | None],
        placement: Placement,
        inspector: Inspector,
        store: Where | None,
        scratch: Path,
        progress: bool,
    ) -> None:
        self._request, self._placement, self._hosts = request, placement, placement.hosts
        self._quiet = None if progress and self._hosts.rank == 0 else True
        self._store = None if store is None else self._hosts.own(lambda: Store(store))
        plan, folder = placement.plan, Place(scratch)
        if self._store:
            folder = self._store.prepared
            if plan.precision != "exact":
                # A larger sweep may take another way, whose values cannot meet these.
                folder /= type(plan.way).__name__.lower() if plan.ways else "exact"
            if plan.shards > 1:
                folder /= f"rows-{self._hosts.rank}-of-{self._hosts.count}-on-{plan.shards}"
        self._shelf = Shelf(placement, folder, scratch, lasting=store is not None)
        self._records = self._on_store(Store.begin) or []
        self._scored = {without_side(key) for r in self._records for key in r["x"] + r["y"]}

        # Each host takes consecutive entries, which keeps the layers of a model together.
        count = len(request.entries)
        self._holders = [index * placement.holders // count for index in range(count)]
        self._own = [i for i, holder in enumerate(self._holders) if holder == placement.holder]
        request = gathered(request, self._own, self._hosts, scratch)
        entries = {index: request.entries[index] for index in self._own}

        def read_sizes(place: int) -> Sizes:
            entry = entries[self._own[place]]
            return inspector.sizes(entry, entry.data.read())

        # What a store with scores still needs is known only once the entries are read.
        if not self._records:
            own = [previews[index] for index in self._own]
            self._hosts.own(lambda: self._shelf.check_room(own, read_sizes))
        self._preparer = Preparer(
            entries, placement, self._shelf, inspector, scratch, by_content=bool(self._store)
        )

    def finish(self) -> tuple[xarray.DataArray, list[str]]:
        """The result, and the names of the entries that are undefined."""
        request, plan = self._request, self._placement.plan
        keys, sizes, confounders = self._survey()
        x_keys = [keys[i] for i in request.xs]
        y_keys = [as_y(keys[i], symmetric=plan.measure.symmetric) for i in request.ys]
        attrs = attributes(plan.measure, sizes[0].n, plan.precision)
        dtype = np.result_type(*(s.dtype for s in sizes)).name
        labels = request.grid, x_keys, y_keys, attrs, dtype, confounders, plan.precision
        self._on_store(lambda store: store.write_labels(plan.measure, *labels))

        table = Table(x_keys, y_keys)
        table.want(request.grid.wanted())
        for record in self._records:
            table.absorb(record)
        missing = table.missing(*(list(dict.fromkeys(side)) for side in (x_keys, y_keys)))
        values = self._complete(keys, sizes, table)
        sides = ({keys[i] for i in side} for side in (request.xs, request.ys))
        left, right = (edges((v for v in values if v.key in s), self._placement) for s in sides)
        with self._bar("comparing", "pair", total=int(missing.sum())) as bar:
            for record in compare_blocks(left, right, table, self._placement, self._shelf):
                self._on_store(partial(Store.write, kind="scores", record=record))
                table.absorb(record)
                bar.update(len(record["cells"]))

        result = request.grid.label(request.grid.arrange(table.scores().astype(dtype)), attrs)
        if plan.precision != "exact":
            finest = max(self._hosts.each(lambda: self._preparer.finest))
            result.attrs |= description(plan.ways[: finest + 1], sizes[0].n)
        pairs = zip(request.entries, keys, strict=True)
        return result, [entry.data.name for entry, key in pairs if key in table.undefined]

    def _group(self, index: int, key: str) -> Hashable:
        """Equal for entries that meet the same others, so that their blocks waste no cells."""
        layer = self._request.entries[index].label[-1] if self._request.grid.match else None
        return index < len(self._request.xs), layer, key in self._scored

    def _visit(self, indices: list[int], is_needed: Callable[[int, str, Sizes], bool]) -> list:
        """Read those entries, and prepare the ones that are needed."""

        def group_if_needed(index: int, key: str, sizes: Sizes) -> Hashable | None:
            return self._group(index, key) if is_needed(index, key, sizes) else None

        try:
            shown = self._bar("preparing", "layer", iterable=indices) if indices else []
            visits = [(i, *self._preparer.visit(i, partial(group_if_needed, i))) for i in shown]
            self._preparer.flush()
        finally:
            # A store keeps what was under way when an entry could not be read.
            self._preparer.shelve()
        return visits

    def _survey(self) -> tuple[list[str], list[Sizes], list[str]]:
        """Read every entry for its key, and prepare those that are sure to be needed."""
        # Hosts that work in step must first agree on what their stores hold.
        in_step = self._store is not None and self._placement.plan.shards > 1

        def is_new(index: int, key: str, sizes: Sizes) -> bool:
            return not (in_step or key in self._scored or self._is_shelved(index, key, sizes))

        by_host = self._on_each_host(lambda: self._visit(self._own, is_new))
        visits = {i: (key, Sizes(*sizes), z) for host in by_host for i, key, sizes, z in host}
        keys, sizes, confounders = zip(*(visits[i] for i in range(len(visits))), strict=True)
        check_same_rows(
            {e.data.name: (s.n,) for e, s in zip(self._request.entries, sizes, strict=True)}
        )
        return list(keys), list(sizes), sorted(set(confounders))

    def _is_shelved(self, index: int, key: str, sizes: Sizes) -> bool:
        return self._shelf.find(key, sizes, self._group(index, key))

    def _complete(self, keys: list[str], sizes: list[Sizes], table: Table) -> list[Value]:
        """Put all that the missing cells need on a shelf. Returns what all hosts then hold."""
        needed, shelf = table.unfinished(), self._shelf
        first = {key: index for index, key in reversed(list(enumerate(keys))) if key in needed}
        own = {keys[i]: i for i in self._own if first.get(keys[i]) == i}
        lacking = self._hosts.each(
            lambda: [key for key, i in own.items() if not self._is_shelved(i, key, sizes[i])]
        )

        def is_unchanged(index: int, key: str, _: Sizes) -> bool:
            if key != keys[index]:
                name = self._request.entries[index].data.name
                raise RuntimeError(f"{name} changed while the sweep ran. Run it again.")
            return True

        def work() -> list:
            self._visit([own[k] for k in own if any(k in host for host in lacking)], is_unchanged)
            return [(k, *o, k in shelf.undefined) for k, o in shelf.outlines.items() if k in own]

        values = {}
        for key, size, shapes, nbytes, is_undefined in chain(*self._on_each_host(work)):
            outline, index = Outline(Sizes(*size), shapes, nbytes), first[key]
            values[key] = Value(key, outline, self._holders[index], self._group(index, key))
            table.undefined.update([key] * is_undefined)
        return list(values.values())

    def _on_each_host(self, work: Callable[[], list]) -> list[list]:
        """If one host finds a layer too rough, all must give up together."""

        def or_name() -> list | str:
            try:
                return work()
            except TooRough as rough:
                return str(rough)

        results = self._hosts.each(or_name)
        if names := [result for result in results if isinstance(result, str)]:
            raise TooRough(names[0])
        return results

    def _on_store(self, work: Callable[[Store], Any]) -> Any:
        """Only the first host reads and writes records."""
        store = self._store
        return None if store is None else self._hosts.first(lambda: work(store))

    def _bar(self, description: str, unit: str, **options: Any) -> tqdm:
        return tqdm(desc=description, unit=unit, disable=self._quiet, leave=False, **options)
