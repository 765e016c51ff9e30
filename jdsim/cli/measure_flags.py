"""From the names and options on the command line to measures."""

import dataclasses
from typing import Any

from jdsim.core.arguments import check_choice
from jdsim.core.measure import Measure
from jdsim.core.options import name_of
from jdsim.measures.cca import CCA
from jdsim.measures.cka import CKA
from jdsim.measures.cosine import Cosine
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
    "cosine": (Cosine, {}),
}

NAMES = f"One of {', '.join(_MEASURES)}. Put {_PREFIX} before a plain one."


def build_measures(
    names: list[str] | None, options: dict[str, Any], groups: Any = None
) -> dict[str, Measure]:
    """Each measure with those of the options that it takes, by the name of its column.

    Without names they are the default of `jdsim.compare`.
    """
    given, used = options | ({} if groups is None else {"groups": groups}), set[str]()

    def build(kind: type[Measure], **preset: Any) -> Measure:
        taken = given.keys() & {field.name for field in dataclasses.fields(kind)}
        used.update(taken)
        return kind(**preset | {option: given[option] for option in taken})

    measures = {}
    texts = [part.strip().lower().replace("_", "-") for a in names or () for part in a.split(",")]
    for text in texts or ["dcka", "cka"]:
        spelt = f"{_PREFIX}cka" if text == "dcka" and "directions" in given else text
        name = spelt.removeprefix(_PREFIX)
        check_choice("--measure", name, _MEASURES, f", or put {_PREFIX!r} before a plain one")
        kind, preset = _MEASURES[name]
        measure = build(kind, **preset if names else {"debiased": True})
        measure = build(Deconfounded, measure=measure) if spelt != name else measure
        column = name_of(measure) if names else text.upper()
        measures[column.replace("CCA", name.upper()) if preset else column] = measure
    if unused := sorted(options.keys() - used):
        flag = unused[0].replace("_", "-")
        raise ValueError(f"--{flag} is not an option of {' or '.join(names or ['dcka', 'cka'])}.")
    return measures
