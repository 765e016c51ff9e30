"""How alike are two neural networks, beyond what their inputs explain? Deconfounded CKA and RSA."""

import importlib
from typing import TYPE_CHECKING, Any

from jdsim import moments, stats
from jdsim.core.confounders import Confounders
from jdsim.core.measure import Measure
from jdsim.core.version import __version__ as __version__
from jdsim.measures.cca import CCA
from jdsim.measures.cka import CKA, cka
from jdsim.measures.cosine import Cosine
from jdsim.measures.dcka import DCKA, dcka
from jdsim.measures.deconfounded import Deconfounded
from jdsim.measures.dense_steps import deconfound, distances, gram, hsic, project_psd
from jdsim.measures.distance_correlation import DistanceCorrelation
from jdsim.measures.fingerprint import fingerprint
from jdsim.measures.mutual_knn import CKNNA, MutualKNN
from jdsim.measures.pairwise import pairwise
from jdsim.measures.predictivity import Predictivity
from jdsim.measures.procrustes import Procrustes
from jdsim.measures.rsa import DRSA, RSA, drsa, rsa
from jdsim.moments.stream import stream
from jdsim.stats.diagnostics import diagnose
from jdsim.stats.influence import influence
from jdsim.stats.intervals import interval
from jdsim.stats.permutations import permutation_test
from jdsim.sweeps.store.joining import load_store
from jdsim.sweeps.sweep import sweep
from jdsim.training.loss import dcka_loss
from jdsim.training.regularizer import dcka_regularizer

if TYPE_CHECKING:
    from jdsim import datasets as datasets
    from jdsim import io as io
    from jdsim import models as models
    from jdsim import plot as plot
    from jdsim import torch as torch
    from jdsim.capturing.baseline import baseline
    from jdsim.capturing.capture import capture
    from jdsim.comparing.compare import compare
    from jdsim.io.aligning import align

__all__ = [
    "CCA",
    "CKA",
    "CKNNA",
    "DCKA",
    "DRSA",
    "RSA",
    "Confounders",
    "Cosine",
    "Deconfounded",
    "DistanceCorrelation",
    "Measure",
    "MutualKNN",
    "Predictivity",
    "Procrustes",
    "align",
    "baseline",
    "capture",
    "cka",
    "compare",
    "dcka",
    "dcka_loss",
    "dcka_regularizer",
    "deconfound",
    "diagnose",
    "distances",
    "drsa",
    "fingerprint",
    "gram",
    "hsic",
    "influence",
    "interval",
    "load_store",
    "moments",
    "pairwise",
    "permutation_test",
    "project_psd",
    "rsa",
    "stats",
    "stream",
    "sweep",
]

_IMPORTED_ON_USE = {
    "align": "io.aligning",
    "baseline": "capturing.baseline",
    "capture": "capturing.capture",
    "compare": "comparing.compare",
}


def __getattr__(name: str) -> Any:
    # These need Flax, matplotlib, xarray or PyTorch, which take long to import.
    if name in ("datasets", "io", "models", "plot", "torch"):
        return importlib.import_module(f"jdsim.{name}")
    if module := _IMPORTED_ON_USE.get(name):
        return getattr(importlib.import_module(f"jdsim.{module}"), name)
    raise AttributeError(f"module 'jdsim' has no attribute {name!r}")
