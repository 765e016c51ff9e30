"""`jdsim compare` on files of activations."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from jdsim import io
from jdsim.core.arguments import check_choice
from jdsim.core.confounders import Confounders, map_members
from jdsim.core.entries import gather
from jdsim.core.measure import Measure
from jdsim.core.sources import Archive, Source, in_memory
from jdsim.io.csv_layer import read_full_table
from jdsim.io.readers import reading
from jdsim.io.text_tables import SUFFIXES
from jdsim.stats.calibration import calibrate
from jdsim.stats.diagnostics import LITTLE_KEPT, Diagnosis, diagnose
from jdsim.stats.verdicts import assembled
from jdsim.sweeps.reading import Inspector
from jdsim.sweeps.sweep import sweep

# A layer's name, the name of a measure, and the diagnosis.
Diagnosed = tuple[str, str, Diagnosis]


def split(given: str) -> tuple[Path, str | None]:
    """`FILE:NAME` picks one array of a file, or one column of a table."""
    path, _, name = given.rpartition(":")
    has_name = path and not Path(given).exists() and Path(path).exists()
    return (Path(path), name) if has_name else (Path(given), None)


def load(given: str, names: list[str] | None, tables: dict[str, Any]) -> Mapping:
    path, name = split(given)
    return io.load(path, name or names or (), **tables)


def load_confounders(paths: list[str] | None, tables: dict[str, Any]) -> Any:
    """A file's only array serves every layer. Several are matched by name."""

    def one(path: str) -> Source:
        loaded = load(path, None, tables)
        assert isinstance(loaded, Archive)
        first, *others = loaded.sources.values()
        return in_memory(path, loaded) if others or isinstance(first.preview, Mapping) else first

    members = list(map(one, paths or []))
    return Confounders(*members) if members[1:] else next(iter(members), None)


def read_confounders(paths: list[str] | None, tables: dict[str, Any]) -> Any:
    """The arrays themselves, where each file must hold one that serves every layer."""

    def read(source: Source) -> Any:
        if isinstance(source.preview, Mapping):
            raise ValueError(f"{source.name} holds several arrays. Pick one, as in FILE:NAME.")
        return source.read()

    return map_members(read, load_confounders(paths, tables))


def read_groups(given: str, header: bool | None) -> np.ndarray:
    """One label for each row. Unlike a layer, it may be text."""
    path, name = split(given)
    if path.suffix.lower() not in SUFFIXES:
        return np.ravel(read_confounders([given], {}))
    with reading(path):
        cells = read_full_table(path, header if name is None else True).cells
    if name is not None:
        check_choice(f"the column of {path}", name, list(cells.columns))
    elif cells.shape[1] > 1:
        raise ValueError(f"{path} has several columns. Pick one, as in {path}:{cells.columns[-1]}.")
    labels = cells.iloc[:, 0 if name is None else list(cells.columns).index(name)]
    return np.array([label or None for label in labels], object)


def compare(
    xs: Mapping,
    ys: Mapping | None,
    measures: dict[str, Measure],
    options: dict[str, Any],
    *,
    drawing: dict[str, Any],
    removed: str,
    resamples: int | None,
    permutations: int | None,
    level: float,
) -> xarray.Dataset:
    """A result like that of `jdsim.compare`. It has chance only with `permutations`."""
    found: dict[str, Any] = {}
    for name, measure in measures.items():
        judged = {}
        if permutations is not None:
            shuffling: Any = drawing | {"permutations": permutations, "level": level}
            judged = dict(calibrate(xs, ys, measure=measure, **options, **shuffling))
            judged["chance"] = judged.pop("threshold")
            del judged["score"]
        halves: Any = {} if resamples is None else drawing | {"resamples": resamples}
        scores = sweep(xs, ys, measure=measure, **options, **halves)
        found[name] = {"score": scores} | judged
    result = assembled(measures, found, removed, level)
    return result.assign_attrs(n=scores.attrs["n"], permutations=permutations or 0)


def diagnose_all(
    xs: Mapping, ys: Mapping | None, measures: dict[str, Measure], options: dict[str, Any]
) -> list[Diagnosed]:
    """Each layer that the sweep compares, under each deconfounded measure."""
    found = []
    for name, measure in measures.items():
        if not measure.deconfounded:
            continue
        request = gather(xs, ys, options["inputs"], options["inputs_y"], measure, options["match"])
        inspector = Inspector(measure)
        for entry in request.entries:
            inputs = entry.inputs.read()
            # Its errors name the files.
            data, _ = inspector.inspect(entry, entry.data.read(), inputs)
            diagnosis = diagnose(data, inputs, measure=measure, memory=options["memory"])
            found.append((entry.data.name, name, diagnosis))
    if thin := dict.fromkeys(layer for layer, _, d in found if d.kept < LITTLE_KEPT):
        warnings.warn(f"the scores of {', '.join(thin)} rest on almost no residual.", stacklevel=1)
    return found
