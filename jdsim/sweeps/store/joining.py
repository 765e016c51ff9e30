"""Read all the sweeps of a store as one labelled array."""

import contextlib
import json
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
import xarray

from jdsim.core.checks import check_measure
from jdsim.core.engine import Precision, check_precision
from jdsim.core.grid import Grid, Label
from jdsim.core.measure import Measure
from jdsim.core.options import Attributes, options
from jdsim.measures.dcka import DCKA
from jdsim.sweeps.store.keys import effective, has_debiased_slope, program_of
from jdsim.sweeps.store.place import Where
from jdsim.sweeps.store.records import Store
from jdsim.sweeps.store.table import Record, ScoreTable


def load_store(
    folder: Where,
    *,
    measure: Measure | None = None,
    n: int | None = None,
    dims: tuple[str, ...] | None = None,
    precision: Precision | None = None,
    program: str | None = None,
    sweep: int | None = None,
) -> xarray.DataArray:
    """All the scores in a sweep's store, labelled as `sweep` labels them. It needs no activations.

    Sweeps join in the order they ran. Each cell has the latest finished score under its names, or
    NaN if there is none. If the cells then rest on different data under one name, or come from
    sweeps with different confounders, there is a warning, and the coordinate `sweep` numbers the
    sweep that each is from, or is -1 where none asked for it.

    Args:
        folder: The store's folder or URL.
        measure, n, dims, precision: Which sweeps to join, where the store's differ in one of these.
        program: The same for versions of a measure's code, by the name that an error lists. By
            default it is the present version, if `measure` is given and the store holds that.
        sweep: Only this one of them, counted from 0, or from the end if negative.

    >>> x = jax.random.normal(jax.random.key(0), (50, 4))
    >>> for step in (100, 200):
    ...     _ = sweep({step: jnp.sin(x / step)}, {"final": x}, measure=CKA(), store="scores")
    >>> load_store("scores").x.values.tolist()
    [100, 200]
    """
    if measure is not None:
        check_measure(measure)
    precision = None if precision is None else check_precision(precision)
    store, dims = Store(folder), dims and tuple(dims)
    chosen = _choose(store, measure, n=n, dims=dims, precision=precision, program=program)
    if sweep is not None:
        if not -len(chosen) <= sweep < len(chosen):
            raise ValueError(
                f"sweep is {sweep}, but {store.place} holds {len(chosen)} such sweeps."
            )
        chosen = [chosen[sweep]]
    scores, origins, are_mixed = _latest_cells(chosen, store.records("scores"))
    grid, dtype = _join(chosen)[0], np.result_type(*(record["dtype"] for record in chosen))
    result = grid.label(grid.arrange(scores.astype(dtype)), chosen[-1]["attrs"])
    shown = [chosen[i] for i in np.unique(origins[origins >= 0])]
    confounders = {record["inputs"] for record in shown if "inputs" in record}
    if not are_mixed and len(confounders) < 2:
        return result
    cause = "data under one name" if are_mixed else "confounders"
    if are_mixed and len({record["attrs"]["jdsim_version"] for record in chosen}) > 1:
        cause += ", unless two releases of jdsim keyed the same data apart"
    warnings.warn(
        f"the scores in {store.place} rest on different {cause}. The coordinate 'sweep' says "
        "which sweep each is from, and load_store(sweep=...) reads one alone.",
        stacklevel=2,
    )
    numbers = np.nan_to_num(grid.arrange(origins.astype(float)), nan=-1).astype(np.int32)
    return result.assign_coords(sweep=(result.dims, numbers))


class _Kind(NamedTuple):
    """What sweeps must share to be joined."""

    measure: str
    n: int
    dims: tuple[str, ...]
    precision: Precision
    program: str

    def __str__(self) -> str:
        text = f"{self.measure}, n={self.n}, dims={self.dims}, precision={self.precision!r}"
        return text + (f", program={self.program!r}" if self.program else "")


def _choose(store: Store, measure: Measure | None, **asked: Any) -> list[Record]:
    """The sweeps of the one kind that fits what was asked, in the order they ran."""
    sweeps = sorted(map(_upgraded, store.records("sweeps")), key=lambda record: record["order"])
    if not sweeps:
        store.place.check_bucket()
        raise FileNotFoundError(f"{store.place} holds no sweep. Make one with sweep(store=...).")
    kinds = list(map(_kind, sweeps))
    asked["measure"] = measure and _comparable(options(measure))
    fitting = {k for k in kinds if all(a in (None, getattr(k, name)) for name, a in asked.items())}
    current = program_of(measure) if measure and asked["program"] is None else None
    fitting = {kind for kind in fitting if kind.program == current} or fitting
    if len(fitting) != 1:
        raise ValueError(
            f"{store.place} holds these sweeps: {'; '.join(map(str, dict.fromkeys(kinds)))}. "
            "Choose one with measure=, n=, dims=, precision= or program=."
        )
    (kind,) = fitting
    if current not in (None, kind.program):
        warnings.warn(
            f"the scores in {store.place} are from another version of {measure}'s code, or of JAX "
            f"or jdsim, and a sweep now might give others. Pass program={kind.program!r} to read "
            "them without this warning.",
            stacklevel=3,
        )
    return [record for record, own in zip(sweeps, kinds, strict=True) if own == kind]


def _kind(record: Record) -> _Kind:
    dims, attrs = tuple(_join([record])[0].coordinates()), record["attrs"]
    described = _options_in(record)
    # With no directions, `Deconfounded(CKA(debiased=True))` now makes a `DCKA`.
    if has_debiased_slope(described) and described.get("directions") == 0:
        described = options(DCKA(debiased=True))
    measure = _comparable(described)
    return _Kind(measure, attrs["n"], dims, record["precision"], record["program"])


def _options_in(record: Record) -> Attributes:
    attrs, others = record["attrs"], ["title", "n", "jdsim_version"]
    # A user's measure may have an option of that name.
    others += ["precision"] if attrs.get("precision") == record["precision"] != "exact" else []
    return {name: value for name, value in attrs.items() if name not in others}


def _comparable(described: Attributes) -> str:
    """A measure's options as text. Those that are None are left out, as older records lack some."""

    def settled(own: dict[str, Any]) -> dict[str, Any]:
        kept = {k: v for k, v in own.items() if v != "null" and k != "implementation"}
        for name, value in kept.items():
            # Measures among the options are JSON text.
            with contextlib.suppress(TypeError, ValueError):
                kept[name] = json.loads(value, object_hook=settled)
        return kept

    return json.dumps(settled(effective(described)), sort_keys=True)


def _upgraded(record: Record) -> Record:
    """A sweep's record, with the fields that those of jdsim 0.1.0 lack."""
    if "program" in record:
        return record
    record = {"precision": "exact"} | record
    described = _options_in(record)
    # A user's measure had a checksum of its bytecode after its name.
    program = " ".join(re.findall(r"implementation\W+\S+ (\w{16})", json.dumps(described)))
    listed = (f"{name}={value}" for name, value in described.items() if name != "measure")
    attrs = {"title": ", ".join([str(described["measure"]), *listed])} | record["attrs"]
    if has_debiased_slope(described):
        program = program or "0.1.0"
    return record | {"attrs": attrs, "program": program}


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
    x_keys, y_keys = ([key for sweep in sweeps for _, key in sweep[side]] for side in "xy")
    table = ScoreTable(x_keys, y_keys)
    for record in records:
        table.absorb(record)
    *_, is_latest, scores = table.between(list(x.values()), list(y.values()))
    origins, rows, columns = np.full(scores.shape, -1), _positions(x), _positions(y)
    are_mixed = False
    for number, sweep in enumerate(sweeps):
        own_grid, own_x, own_y = _join([sweep])
        places = np.ix_([rows[label] for label in own_x], [columns[label] for label in own_y])
        *_, finished, own = table.between(list(own_x.values()), list(own_y.values()))
        finished &= own_grid.wanted() & grid.wanted()[places]
        stands_in = finished & ~is_latest[places]
        scores[places] = np.where(stands_in, own, scores[places])
        origins[places] = np.where(finished, number, origins[places])
        are_mixed |= bool(stands_in.any())
    return scores, origins, are_mixed


def _positions(labels: dict[Label, str]) -> dict[Label, int]:
    return {label: i for i, label in enumerate(labels)}
