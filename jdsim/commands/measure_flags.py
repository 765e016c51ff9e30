"""From the names and options on the command line to measures."""

import dataclasses
from typing import Any

from jdsim.core.arguments import check_choice
from jdsim.core.measure import Measure
from jdsim.core.options import name_of
from jdsim.measures.cca import CCA
from jdsim.measures.cka import CKA
from jdsim.measures.dcka import DCKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.measures.distance_correlation import DistanceCorrelation
from jdsim.measures.mutual_knn import CKNNA, MutualKNN
from jdsim.measures.predictivity import Predictivity
from jdsim.measures.procrustes import Procrustes
from jdsim.measures.rsa import DRSA, RSA

_PREFIX = "deconfounded-"
# Each name's class, and the options that the name itself sets.
_MEASURES: dict[str, tuple[type[Measure], dict[str, Any]]] = {
    "dcka": (DCKA, {}),
    "cka": (CKA, {}),
    "drsa": (DRSA, {}),
    "rsa": (RSA, {}),
    "procrustes": (Procrustes, {}),
    "cca": (CCA, {}),
    "svcca": (CCA, {"variance": 0.99}),
    "pwcca": (CCA, {"weighted": True}),
    "mutual-knn": (MutualKNN, {}),
    "cknna": (CKNNA, {}),
    "distance-correlation": (DistanceCorrelation, {}),
    "predictivity": (Predictivity, {}),
}
_SPELLINGS = {name.replace("-", ""): name for name in _MEASURES}

NAMES = (
    f"One of {', '.join(_MEASURES)}. The first is the default. Put {_PREFIX} before a plain one."
)


def build_measures(names: list[str], options: dict[str, Any]) -> dict[str, Measure]:
    """Each measure with those of the given options that it takes, by the title of its column."""
    given = {name: value for name, value in options.items() if value is not None}
    used: set[str] = set()

    def build(kind: type[Measure], **preset: Any) -> Measure:
        taken = given.keys() & {field.name for field in dataclasses.fields(kind)}
        used.update(taken)
        return kind(**preset | {option: given[option] for option in taken})

    measures = {}
    for text in (part.strip().lower().replace("_", "-") for a in names for part in a.split(",")):
        text = f"{_PREFIX}cka" if text == "dcka" and "directions" in given else text
        name = text.removeprefix(_PREFIX)
        name = _SPELLINGS.get(name, name)
        check_choice("--measure", name, _MEASURES, f", or put {_PREFIX!r} before a plain one")
        kind, preset = _MEASURES[name]
        measure = build(kind, **preset)
        measure = build(Deconfounded, measure=measure) if text.startswith(_PREFIX) else measure
        title = name_of(measure)
        measures[title.replace("CCA", name.upper()) if preset else title] = measure
    if unused := sorted(given.keys() - used):
        raise ValueError(f"--{unused[0]} is not an option of {' or '.join(names)}.")
    return measures
