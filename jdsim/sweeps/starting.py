"""What a sweep and a resampling both set up: the hosts, the request, the budget and a folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from jax.sharding import Mesh

from jdsim.core.arguments import Data
from jdsim.core.measure import Measure
from jdsim.core.memory import parse_memory
from jdsim.linalg.devices import own_device, using
from jdsim.sweeps.entries import Request, gather
from jdsim.sweeps.grid import Match
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.keys import as_written_now
from jdsim.sweeps.place import Where
from jdsim.sweeps.store import check_storable

# xs, ys, inputs and inputs_y, as `sweep` takes them.
Sides = tuple[Mapping, Mapping | None, Data, Data]


def hosts_and_request(
    sides: Sides, measure: Measure, match: Match, mesh: Mesh | None, store: Where | None
) -> tuple[Hosts, Request]:
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a jax.sharding.Mesh.")
    hosts = Hosts([own_device(*sides)] if mesh is None else [*mesh.devices.flat])
    callers_mesh = None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()
    request = hosts.own(lambda: gather(*sides, measure, match, callers_mesh))
    if request.spans_hosts and mesh is None:
        hosts = Hosts(jax.devices())
    if store is not None:
        check_storable(measure, request.grid)
    return hosts, request


def common_budget(hosts: Hosts, memory: float | str | None) -> float:
    """Hosts must plan alike, so the smallest budget counts."""
    return min(hosts.each(lambda: parse_memory(memory, hosts.local)))


@contextmanager
def workspace(hosts: Hosts, measure: Measure) -> Iterator[Path]:
    """A scratch folder. The programs inside name their own mesh, whatever the caller has set."""
    with (
        jax.set_mesh(None),
        using(hosts.local[0]),
        as_written_now(measure),
        TemporaryDirectory(prefix="jdsim-") as scratch,
    ):
        yield Path(scratch)
