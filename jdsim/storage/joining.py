"""Read all the sweeps of a store as one labelled array."""

from __future__ import annotations

import json
import os
import warnings
from typing import TYPE_CHECKING

import numpy as np

from jdsim.core.checks import check_measure
from jdsim.core.engine import Precision
from jdsim.core.measure import Measure
from jdsim.core.options import options
from jdsim.storage.grid import Grid, Label
from jdsim.storage.known_scores import Table
from jdsim.storage.store import Record, Store

if TYPE_CHECKING:
    import xarray


def load_store(
    folder: str | os.PathLike,
    *,
    measure: Measure | None = None,
    n: int | None = None,
    dims: tuple[str, ...] | None = None,
    precision: Precision | None = None,
    sweep: int | None = None,
) -> xarray.DataArray:
    """All the scores in a sweep's store, labelled as `sweep` labels them. It needs no activations.

    Sweeps join in the order they ran. Each cell has the latest finished score under its names, or
    NaN if there is none. If the cells then rest on different data under one name, or come from
    sweeps with different confounders, there is a warning, and the coordinate `sweep` numbers the
    sweep that each is from, or is -1 where none asked for it.

    Args:
        measure, n, dims, precision: Which sweeps to join, where the store's differ in one of these.
        sweep: Only this one of them, counted from 0, or from the end if negative.

    >>> x = jax.random.normal(jax.random.key(0), (50, 4))
    >>> for step in (100, 200):
    ...     _ = sweep({step: jnp.sin(x / step)}, {"final": x}, measure=CKA(), store="scores")
    >>> load_store("scores").x.values.tolist()
    [100, 200]
    """
    store = Store(folder)
    chosen = _choose(store, measure, n, dims, precision)
    if sweep is not None:
        if not -len(chosen) <= sweep < len(chosen):
            raise ValueError(
                f"sweep is {sweep}, but {store.folder} holds {len(chosen)} such sweeps."
            )
        chosen = [chosen[sweep]]
    scores, origins, are_mixed = _latest_cells(chosen, list(store.records("scores")))
    grid, dtype = _join(chosen)[0], np.result_type(*(record["dtype"] for record in chosen))
    result = grid.label(grid.arrange(scores.astype(dtype)), chosen[-1]["attrs"])
    shown = [chosen[i] for i in np.unique(origins[origins >= 0])]
    confounders = {record["inputs"] for record in shown if "inputs" in record}
    if not are_mixed and len(confounders) < 2:
        return result
    warnings.warn(
        f"the scores in {store.folder} rest on different "
        f"{'data under one name' if are_mixed else 'confounders'}. The coordinate 'sweep' says "
        "which sweep each is from, and load_store(sweep=...) reads one alone.",
        stacklevel=2,
    )
    numbers = np.nan_to_num(grid.arrange(origins.astype(float)), nan=-1).astype(np.int32)
    return result.assign_coords(sweep=(result.dims, numbers))


def _choose(
    store: Store,
    measure: Measure | None,
    n: int | None,
    dims: tuple[str, ...] | None,
    precision: Precision | None,
) -> list[Record]:
    if measure is not None:
        check_measure(measure)
    sweeps = sorted(store.records("sweeps"), key=lambda record: record["order"])
    if not sweeps:
        raise FileNotFoundError(f"{store.folder} holds no sweep. Make one with sweep(store=...).")

    def kind(record: Record) -> tuple[str, int, tuple[str, ...], str]:
        own = record.get("precision", "exact")
        attrs = {k: v for k, v in record["attrs"].items() if k not in ("n", "jdsim_version")}
        if own == "fast" and attrs.get("precision") == own:
            del attrs["precision"]
        return json.dumps(attrs), record["attrs"]["n"], tuple(_join([record])[0].coordinates()), own

    asked = measure and json.dumps(options(measure)), n, dims and tuple(dims), precision
    chosen = [r for r in sweeps if all(a in (None, b) for a, b in zip(asked, kind(r), strict=True))]
    if len(set(map(kind, chosen))) != 1:
        kinds = dict.fromkeys(map(kind, sweeps))
        held = "; ".join("{}, n={}, dims={}, precision={!r}".format(*k) for k in kinds)
        raise ValueError(
            f"{store.folder} holds these sweeps: {held}. Choose one with measure=, n=, dims= or "
            "precision=."
        )
    return chosen


def _join(sweeps: list[Record]) -> tuple[Grid, dict[Label, str], dict[Label, str]]:
    """The grid of all their labels, and the latest key of each label."""
    x, y = ({tuple(label): key for r in sweeps for label, key in r[side]} for side in "xy")
    partners: dict = {}
    for record in (record for record in sweeps if record["match"]):
        namesakes = ((label[-1], label[-1]) for label, _ in record["x"])
        partners.update(namesakes if record["match"] == "layer" else record["match"])
    is_paired = any(isinstance(record["match"], list) for record in sweeps)
    return (
        Grid(tuple(x), tuple(y), tuple(partners.items()) if is_paired else sweeps[-1]["match"]),
        x,
        y,
    )


def _latest_cells(
    sweeps: list[Record], records: list[Record]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The table of scores, the sweep that each is from, and whether any is of replaced data."""
    grid, x, y = _join(sweeps)
    table = Table(*([key for sweep in sweeps for _, key in sweep[side]] for side in "xy"))
    for record in records:
        table.absorb(record)
    scores, is_latest = table.block(list(x.values()), list(y.values()))
    origins, rows, columns = np.full(scores.shape, -1), _positions(x), _positions(y)
    are_mixed = False
    for number, sweep in enumerate(sweeps):
        own_grid, own_x, own_y = _join([sweep])
        places = np.ix_([rows[label] for label in own_x], [columns[label] for label in own_y])
        own, finished = table.block(list(own_x.values()), list(own_y.values()))
        finished &= own_grid.wanted() & grid.wanted()[places]
        stands_in = finished & ~is_latest[places]
        scores[places] = np.where(stands_in, own, scores[places])
        origins[places] = np.where(finished, number, origins[places])
        are_mixed |= bool(stands_in.any())
    return scores, origins, are_mixed


def _positions(labels: dict[Label, str]) -> dict[Label, int]:
    return {label: i for i, label in enumerate(labels)}
