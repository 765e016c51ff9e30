"""What all the steps of one sweep share: its entries, devices, budget and store."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
from jax.sharding import Mesh
from tqdm.auto import tqdm

from jdsim.core.arguments import Data, describe_bytes
from jdsim.core.checks import check_measure
from jdsim.core.entries import Request, gather
from jdsim.core.grid import Match
from jdsim.core.measure import Measure
from jdsim.core.memory import host_memory, parse_memory
from jdsim.linalg.devices import own_device, using
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.plan import Plan
from jdsim.sweeps.reading import Inspector
from jdsim.sweeps.store.keys import as_written_now
from jdsim.sweeps.store.place import Where
from jdsim.sweeps.store.records import Store, check_storable

# Labelling and judging hold several copies of each score. A cell that `match` leaves out has fewer.
_BYTES_A_SCORE, _BYTES_IF_MATCHED = 48, 16


@dataclass
class Run:
    request: Request
    plan: Plan
    hosts: Hosts
    inspector: Inspector
    store: Store | None
    scratch: Path
    progress: bool

    def on_store(self, work: Callable[[Store], Any]) -> Any:
        """Only the first host reads and writes records."""
        store = self.store
        return None if store is None else self.hosts.first(lambda: work(store))

    def bar(self, description: str, unit: str, **options: Any) -> tqdm:
        quiet = None if self.progress and self.hosts.rank == 0 else True
        return tqdm(desc=description, unit=unit, disable=quiet, leave=False, **options)

    def check_tables_fit(self, count: int) -> None:
        grid = self.request.grid
        cells = len(grid.x) * len(grid.y)
        needed = count * cells * (_BYTES_IF_MATCHED if grid.match else _BYTES_A_SCORE)
        if needed > (limit := min(self.hosts.each(host_memory))):
            raise ValueError(
                f"{f'{count:,} tables' if count > 1 else 'a table'} of {cells:,} scores would need "
                f"about {describe_bytes(needed)}, but the limit is {describe_bytes(limit)}. "
                f"{'Draw fewer, or pass' if count > 1 else 'Pass'} fewer layers at a time."
            )


@contextmanager
def started(
    sides: tuple[Mapping, Mapping | None, Data, Data],
    measure: Measure,
    match: Match,
    mesh: Mesh | None,
    memory: float | str | None,
    store: Where | None,
    progress: bool,
) -> Iterator[Run]:
    """The arguments are those of `sweep`, with xs, ys, inputs and inputs_y as `sides`."""
    check_measure(measure)
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a jax.sharding.Mesh.")
    hosts = Hosts([own_device(*sides)] if mesh is None else [*mesh.devices.flat])
    callers_mesh = None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()
    request = hosts.own(lambda: gather(*sides, measure, match, callers_mesh))
    if request.spans_hosts and mesh is None:
        hosts = Hosts(jax.devices())
    if store is not None:
        check_storable(measure, request.grid)
    # Hosts must plan alike, so the smallest budget counts.
    plan = Plan(measure, min(hosts.each(lambda: parse_memory(memory, hosts.local))))
    with (
        # The programs name their own mesh, whatever the caller has set.
        jax.set_mesh(None),
        using(hosts.local[0]),
        as_written_now(measure),
        TemporaryDirectory(prefix="jdsim-") as scratch,
    ):
        opened = None if store is None else hosts.own(lambda: Store(store))
        run = Run(request, plan, hosts, Inspector(measure), opened, Path(scratch), progress)
        run.check_tables_fit(1)
        yield run
