"""`jdsim compare` on files of activations."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jdsim import io
from jdsim.core.confounders import Confounders, map_members
from jdsim.core.measure import Measure
from jdsim.measures.dcka import DCKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.stats.diagnostics import LARGE_TOP_SHARE, LITTLE_KEPT, Diagnosis, diagnose
from jdsim.storage.sources import Archive, Source, in_memory
from jdsim.sweeps.entries import gather
from jdsim.sweeps.preparing import Inspector

# A layer's name, the title of a measure, and the diagnosis.
Diagnosed = tuple[str, str, Diagnosis]

FURTHER_INPUTS = "pass what it may stand for, such as sentence length, as further --inputs"


def load(given: str, names: list[str] | None, header: bool | None) -> Mapping:
    """`FILE:NAME` picks one array of a file, or one column of a table."""
    path, _, name = given.rpartition(":")
    if not Path(given).exists() and path and Path(path).exists():
        return io.load(path, name, header=header)
    return io.load(given, names or (), header=header)


def load_confounders(paths: list[str] | None, header: bool | None) -> Any:
    members = [_load_confounder(path, header) for path in paths or []]
    return Confounders(*members) if members[1:] else next(iter(members), None)


def read_confounders(paths: list[str] | None, header: bool | None) -> Any:
    """The arrays themselves, where each file must hold one that serves every layer."""

    def read(source: Source) -> Any:
        if isinstance(source.preview, Mapping):
            raise ValueError(f"{source.name} holds several arrays. Pick one, as in FILE:NAME.")
        return source.read()

    return map_members(read, load_confounders(paths, header))


def _load_confounder(path: str, header: bool | None) -> Any:
    """A file's only array serves every layer. Several are matched by name."""
    loaded = load(path, None, header)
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
    remedies = ["standardise the layers' features", FURTHER_INPUTS]
    remedies += ["use --directions"] * all(map(takes_directions, measures.values()))
    warn_ruled([name for name, _, d in found if d.top_share > LARGE_TOP_SHARE], remedies)
    return found


def takes_directions(measure: Measure) -> bool:
    """Whether --directions may be added to the flags that gave this measure."""
    return isinstance(measure, Deconfounded) or measure == DCKA() or not measure.deconfounded


def warn_ruled(names: list[str], remedies: list[str]) -> None:
    if names:
        warnings.warn(
            f"one direction holds over {LARGE_TOP_SHARE:.0%} of {', '.join(dict.fromkeys(names))}, "
            f"so a score says little about the rest. You can {', or '.join(remedies)}.",
            stacklevel=1,
        )
