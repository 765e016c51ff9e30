"""Every representation against every other, labelled, within a memory budget, and resumable."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jdsim.core.arguments import Data
from jdsim.core.draws import as_key, check_resamples
from jdsim.core.engine import Precision, check_precision
from jdsim.core.grid import Match, warn_undefined
from jdsim.core.measure import Measure
from jdsim.measures.dcka import DCKA
from jdsim.sweeps.draws import DrawnTable
from jdsim.sweeps.phases import scores
from jdsim.sweeps.run import started
from jdsim.sweeps.store.place import Where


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
    store: Where | None = None,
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
        mesh: The devices to use. By default the one that holds the data, or all if it spans hosts.
            Each host makes the same call, prepares its share, and gets the whole result.
        memory: The budget of each device, in bytes or as text such as `"8GiB"`. By default it is
            90% of an accelerator's free memory, or half of the host's. It replaces the
            measure's `max_bytes`. Prepared values that do not fit wait in a temporary folder.
        store: A folder, or an fsspec URL such as `"gs://bucket/run"`, for finished work, from
            which a later sweep takes all that it can.
        resamples: Also score this many half-samples, which have the same rows in every cell, for
            `jdsim.stats.sweep_intervals`. They are 1 and up along a last dim `resample`,
            where 0 is the score of all rows. Confounders must be raw.
        key: Draws the half-samples.
        groups: One label for each row, such as its sentence. Halves then take whole groups.
            The default is as for `permutation_test`.
        precision: A number is the most by which any score may be off, and `"fast"` is 1e-3. The
            sweep then takes the quickest way that keeps it, which `attrs` name: a `fingerprint` of
            each layer, the confounder's leading directions, or the exact one. The bound is
            statistical, with five standard errors within it. A store keeps precisions apart.
        progress: Show progress bars if standard error is a terminal.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> layers = {"tanh": jnp.tanh(inputs), "square": inputs**2}
    >>> scores = sweep(layers, inputs=inputs)
    >>> print(scores.dims, f"{scores.sel(x='tanh', y='tanh'):.2f}")
    ('x', 'y') 1.00
    """
    precision = check_precision(precision)
    if resamples is not None:
        check_resamples(resamples)
        as_key(key)
    elif key is not None or groups is not None:
        name = "groups" if key is None else "key"
        raise ValueError(f"{name} has no effect without resamples. Pass resamples=100 too.")
    with started((xs, ys, inputs, inputs_y), measure, match, mesh, memory, store, progress) as run:
        if resamples:
            drawn = DrawnTable(run, groups)
            run, halves = drawn.run, drawn.halves(key, resamples)
        result, undefined = scores(replace(run, plan=replace(run.plan, precision=precision)))
        if resamples:
            tables = drawn.scores(halves)
            values = np.stack([result.values, *map(drawn.grid.arrange, tables)], axis=-1)
            result = result.expand_dims(resample=range(1 + resamples), axis=-1).copy(data=values)
            if drawn.groups:
                # A coordinate, as arithmetic on the cells may drop attrs.
                result = result.assign_coords(effective_groups=drawn.groups.effective_count)
            names = (name for table in tables for name in drawn.undefined(table))
            undefined += [f"half of {name}" for name in names if name not in undefined]
    warn_undefined(undefined)
    return result
