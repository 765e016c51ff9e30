"""Every representation against every other, labelled, within a memory budget, and resumable."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from tqdm.auto import trange

from jdsim.core.arguments import Data, check_same_rows
from jdsim.core.checks import check_measure
from jdsim.core.costs import Sizes, parse_memory
from jdsim.core.draws import as_key, check_resamples, half_sample
from jdsim.core.engine import Precision, check_precision
from jdsim.core.groups import Groups
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.core.row_labels import RowLabels
from jdsim.linalg.devices import own_device, using
from jdsim.measures.dcka import DCKA
from jdsim.storage.grid import Match, warn_undefined
from jdsim.storage.store import check_storable, folder_of_half
from jdsim.sweeps.entries import Request, gather
from jdsim.sweeps.halves import on_rows, rereadable
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.phases import Run
from jdsim.sweeps.placement import Placement, Split, Spread
from jdsim.sweeps.plan import Plan
from jdsim.sweeps.preparing import Inspector

if TYPE_CHECKING:
    import xarray


def sweep(
    xs: Mapping,
    ys: Mapping | None = None,
    *,
    inputs: Data = None,
    inputs_y: Data = None,
    measure: Measure = DCKA(),
    match: Match = None,
    mesh: Mesh | None = None,
    memory: float | str | None = None,
    store: str | os.PathLike | None = None,
    resamples: int | None = None,
    key: PRNGKeyArray | None = None,
    groups: Data = None,
    precision: Precision = "exact",
    progress: bool = True,
) -> xarray.DataArray:
    """The score of each named representation against each other one, as a labelled array.

    Each entry is read when its turn comes, prepared once and dropped, so mappings may be lazy.
    An undefined layer gives NaN in its own cells, and one warning names all such layers.

    Args:
        xs, ys: `{name: array}`, which gives the dim `x` (or `y`), or `{model: {layer: array}}`,
            which gives `x_model` and `x_layer`. Without `ys`, `xs` is compared with itself.
        inputs: One confounder for all, raw or prepared, or a mapping or list that matches `xs`.
            For nested `xs` its keys name the models or the layers. A plain measure ignores it.
        inputs_y: The same for `ys`, which otherwise use `inputs`.
        measure: Any measure, with its options.
        match: `"layer"` compares only layers of one name, along one dim `layer`. Where names
            differ, pass a mapping from the layers of `xs` to those of `ys`, or `"depth"` for the
            nearest relative depth. The coordinates `x` and `y` then name each pair.
        mesh: The devices to use, by default the one that holds the data. With several hosts, each
            makes the same call, reads only its share of the entries, and gets the whole result.
        memory: The budget of each device, in bytes or as text such as `"8GiB"`. By default it is
            90% of an accelerator's free memory, or half of the host's. It replaces the
            measure's `max_bytes`. Prepared values that do not fit wait in a temporary folder.
        store: A folder for finished work, from which a later sweep takes all that it can.
        resamples: Also score this many half-samples, which have the same rows in every cell, for
            `jdsim.stats.sweep_intervals`. They are 1 and up along a last dim `resample`,
            where 0 is the score of all rows. Confounders must be raw.
        key: Draws the half-samples.
        groups: One label for each row, such as its sentence. Halves then take whole groups.
        precision: `"fast"` keeps prepared values in bfloat16, which halves their memory and suits
            an accelerator's quick products. A score moves by under 1e-3: a measure or a layer that
            could not keep that bound stays exact. A store keeps the two precisions apart.
        progress: Show progress bars if standard error is a terminal.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> layers = {"tanh": jnp.tanh(inputs), "square": inputs**2}
    >>> scores = sweep(layers, inputs=inputs)
    >>> print(scores.dims, f"{scores.sel(x='tanh', y='tanh'):.2f}")
    ('x', 'y') 1.00
    """
    check_measure(measure)
    check_precision(precision)
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a jax.sharding.Mesh.")
    if resamples is not None:
        check_resamples(resamples)
        split_key = as_key(key)
    elif key is not None or groups is not None:
        name = "groups" if key is None else "key"
        raise ValueError(f"{name} has no effect without resamples. Pass resamples=100 too.")
    labels = RowLabels()
    grouped = None if groups is None else Groups.of(groups, len(groups), labels)
    if grouped:
        grouped.check_for_intervals()
    hosts = Hosts([own_device(xs, ys, inputs, inputs_y)] if mesh is None else [*mesh.devices.flat])
    request = hosts.own(lambda: gather(xs, ys, inputs, inputs_y, measure, match))
    if store is not None:
        check_storable(measure, request.grid)
    # Hosts must plan alike, so the smallest budget counts.
    budget = min(hosts.each(lambda: parse_memory(memory, hosts.local)))

    # The sweep's programs name their own mesh, whatever one the caller has set.
    with jax.set_mesh(None), using(hosts.local[0]), TemporaryDirectory(prefix="jdsim-") as scratch:
        score = partial(
            _score,
            plan=Plan(measure, budget, precision),
            hosts=hosts,
            scratch=Path(scratch),
            repeats=1 + (resamples or 0),
        )
        if resamples:
            request = rereadable(request, measure, labels, Path(scratch))
        result, undefined = score(request, store, progress=progress)
        if resamples:
            halves = []
            if grouped:
                check_same_rows({"xs": (result.attrs["n"],), "groups": grouped.of_row.shape})
            quiet = None if progress and hosts.rank == 0 else True
            for index in trange(resamples, desc="resampling", disable=quiet, leave=False):
                rows = np.asarray(half_sample(split_key, index, result.attrs["n"], grouped))
                folder = None if store is None else folder_of_half(store, rows)
                half, names = score(on_rows(request, measure, rows), folder, keeps_prepared=False)
                halves.append(half.values)
                undefined += [f"half of {name}" for name in names if name not in undefined]
            result = _with_halves(result, halves)
            if grouped:
                # A coordinate, as arithmetic on the cells may drop attrs.
                result = result.assign_coords(effective_groups=grouped.effective_count)
    warn_undefined(undefined)
    return result


def _score(
    request: Request,
    store: str | os.PathLike | None,
    *,
    plan: Plan,
    hosts: Hosts,
    scratch: Path,
    repeats: float,
    progress: bool = False,
    keeps_prepared: bool = True,
) -> tuple[xarray.DataArray, list[str]]:
    """The scores on one set of rows, and the names of the entries that are undefined there."""
    inspector = Inspector(plan.measure)
    placement = _place(request, inspector, plan, hosts, repeats)
    run = Run(
        request, placement, inspector, store, scratch, progress, keeps_prepared=keeps_prepared
    )
    return run.finish()


def _with_halves(whole: xarray.DataArray, halves: list[np.ndarray]) -> xarray.DataArray:
    labelled = whole.expand_dims(resample=np.arange(1 + len(halves)), axis=-1)
    return labelled.copy(data=np.stack([whole.values, *halves], axis=-1))


def _place(
    request: Request, inspector: Inspector, plan: Plan, hosts: Hosts, repeats: float
) -> Placement:
    """Check all that can be known without reading, and choose how to use the devices."""
    known: dict[Sizes, str] = {}
    first_time: list[Sizes] = []
    for entry in request.entries:
        if entry.data.is_opaque:
            continue
        # A lazy confounder's shape is unknown until it is read, so assume the entry's own.
        inputs = entry.data.preview if entry.inputs.is_opaque else entry.inputs.preview
        sizes = inspector.inspect(entry, entry.data.preview, inputs)[1]
        known.setdefault(sizes, entry.data.name)
        # Whoever prepares a confounder will sweep again, and that pays for compiling.
        first_time += [] if isinstance(inputs, PreparedInputs) else [sizes]

    too_large = [s for s in known if plan.needed_bytes(*s) > plan.memory]
    can_split = hosts.devices[1:] and plan.measure.traits.splits_rows
    if can_split and any(plan.cost(s.n, s.p, s.p0).is_dense for s in too_large):
        plan = replace(
            plan, measure=plan.measure.by_method("polynomial"), shards=len(hosts.devices)
        )
    for sizes, name in known.items():
        plan.check(name, *sizes)
    if plan.shards > 1:
        return Split(plan, hosts, too_large[0].n)
    return Spread(plan.for_first_call(first_time, repeats), hosts)
