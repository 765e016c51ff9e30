"""Every representation against every other, labelled, within a memory budget, and resumable."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import jax
from jax.sharding import Mesh

from jdsim.measures.arguments import Data
from jdsim.measures.base import Measure, check_measure
from jdsim.measures.dcka import DCKA
from jdsim.sweeps.entries import Request, gather
from jdsim.sweeps.grid import warn_undefined
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.phases import Run
from jdsim.sweeps.placement import Placement, Split, Spread
from jdsim.sweeps.plan import Plan, parse_memory, with_split_rows
from jdsim.sweeps.preparing import Inspector, Sizes
from jdsim.sweeps.store import check_storable

if TYPE_CHECKING:
    import xarray


def sweep(
    xs: Mapping,
    ys: Mapping | None = None,
    *,
    inputs: Data = None,
    inputs_y: Data = None,
    measure: Measure = DCKA(),
    match: Literal["layer"] | None = None,
    mesh: Mesh | None = None,
    memory: float | str | None = None,
    store: str | os.PathLike | None = None,
    progress: bool = True,
) -> xarray.DataArray:
    """The score of each named representation against each other one, as a labelled array.

    Each entry is read when its turn comes, prepared once and dropped, so mappings may be lazy.
    An undefined layer gives NaN in its own cells, and one warning names all such layers.

    Args:
        xs, ys: `{name: array}`, which gives the dim `x` (or `y`), or `{model: {layer: array}}`,
            which gives `x_model` and `x_layer`. Without `ys`, `xs` is compared with itself.
        inputs: One confounder for all, raw or prepared, or a mapping or list that matches `xs`.
            A plain measure ignores it.
        inputs_y: The same for `ys`, which otherwise use `inputs`.
        measure: `CKA()`, `DCKA()`, `RSA()` or `DRSA()`, with their options.
        match: `"layer"` compares only layers of one name, along one dim `layer`.
        mesh: The devices to use, by default one. With several hosts, each makes the same call,
            reads only its share of the entries, and gets the whole result.
        memory: The budget of each device, in bytes or as text such as `"8GiB"`. By default it is
            90% of an accelerator's memory, or half of the host's. It replaces the measure's
            `max_bytes`. Prepared values that do not fit wait in a temporary folder.
        store: A folder for finished work, from which a later sweep takes all that it can.
        progress: Show progress bars if standard error is a terminal.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> layers = {"tanh": jnp.tanh(inputs), "square": inputs**2}
    >>> scores = sweep(layers, inputs=inputs)
    >>> print(scores.dims, f"{scores.sel(x='tanh', y='tanh'):.2f}")
    ('x', 'y') 1.00
    """
    check_measure(measure)
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a jax.sharding.Mesh.")
    hosts = Hosts(jax.local_devices()[:1] if mesh is None else list(mesh.devices.flat))
    request = gather(xs, ys, inputs, inputs_y, measure, match)
    if store is not None:
        check_storable(measure, request.grid)
    # Hosts must plan alike, so the smallest budget counts.
    budget = min(hosts.each(lambda: parse_memory(memory, hosts.local)))
    inspector = Inspector(measure)
    placement = _place(request, inspector, Plan(measure, budget), hosts)

    # The sweep's programs name their own mesh, whatever one the caller has set.
    with jax.set_mesh(None), tempfile.TemporaryDirectory(prefix="jdsim-") as scratch:
        run = Run(request, placement, inspector, store, Path(scratch), progress)
        result, undefined = run.finish(measure)
    warn_undefined(undefined)
    return result


def _place(request: Request, inspector: Inspector, plan: Plan, hosts: Hosts) -> Placement:
    """Check all that can be known without reading, and choose how to use the devices."""
    known: dict[Sizes, str] = {}
    for entry in request.entries:
        if entry.data.is_opaque:
            continue
        # Inputs that only reading can tell are checked then. Until then the entry stands in.
        inputs = entry.data.preview if entry.inputs.is_opaque else entry.inputs.preview
        known.setdefault(inspector.inspect(entry, entry.data.preview, inputs)[1], entry.data.name)

    too_large = [s for s in known if plan.needed_bytes(*s) > plan.memory]
    splittable = with_split_rows(plan.measure)
    if splittable and any(plan.measure._is_dense(s.n, s.p, s.p0) for s in too_large):
        plan = Plan(splittable, plan.memory, len(hosts.devices)) if hosts.devices[1:] else plan
    for sizes, name in known.items():
        plan.check(name, *sizes)
    return Split(plan, hosts, too_large[0].n) if plan.shards > 1 else Spread(plan, hosts)
