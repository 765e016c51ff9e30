"""`jdsim compare` on files of activations."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jdsim import io
from jdsim.core.confounders import Confounders
from jdsim.core.measure import Measure
from jdsim.stats.diagnostics import LARGE_TOP_SHARE, LITTLE_KEPT, Diagnosis, diagnose
from jdsim.storage.sources import Archive, in_memory
from jdsim.sweeps.entries import gather
from jdsim.sweeps.preparing import Inspector

# A layer's name, the title of a measure, and the diagnosis.
Diagnosed = tuple[str, str, Diagnosis]


def load(given: str, names: list[str] | None = None) -> Mapping:
    """`FILE:NAME` picks one array of a file, or one column of a table."""
    path, _, name = given.rpartition(":")
    if not Path(given).exists() and path and Path(path).exists():
        return io.load(path, name)
    return io.load(given, names or ())


def load_confounders(paths: list[str] | None) -> Any:
    members = [_load_confounder(path) for path in paths or []]
    return Confounders(*members) if members[1:] else next(iter(members), None)


def _load_confounder(path: str) -> Any:
    """A file's only array serves every layer. Several are matched by name."""
    loaded = load(path)
    assert isinstance(loaded, Archive)
    first, *others = loaded.sources.values()
    return in_memory(path, loaded) if others or isinstance(first.preview, Mapping) else first


def diagnose_all(
    xs: Mapping, ys: Mapping | None, measures: dict[str, Measure], settings: dict[str, Any]
) -> list[Diagnosed]:
    """Each layer that the sweep compares, under each deconfounded measure."""
    found = []
    for title, measure in measures.items():
        if not measure.deconfounded:
            continue
        request = gather(
            xs, ys, settings["inputs"], settings["inputs_y"], measure, settings["match"]
        )
        inspector = Inspector(measure)
        for entry in request.entries:
            inputs = entry.inputs.read()
            # Its errors name the files.
            data, _ = inspector.inspect(entry, entry.data.read(), inputs)
            diagnosis = diagnose(data, inputs, measure=measure, memory=settings["memory"])
            found.append((entry.data.name, title, diagnosis))
    if thin := dict.fromkeys(name for name, _, d in found if d.kept < LITTLE_KEPT):
        warnings.warn(f"the scores of {', '.join(thin)} rest on almost no residual.", stacklevel=1)
    warn_ruled([name for name, _, d in found if d.top_share > LARGE_TOP_SHARE])
    return found


def warn_ruled(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"one direction holds over {LARGE_TOP_SHARE:.0%} of {', '.join(dict.fromkeys(names))}, "
            "so a score says little about the rest. Capture with --standardize, pass what it may "
            "stand for, such as sentence length, as further --inputs, or use --directions.",
            stacklevel=1,
        )
