"""How alike are two neural networks, beyond what their inputs explain? Deconfounded CKA and RSA."""

import importlib
from typing import TYPE_CHECKING, Any

from jdsim import moments
from jdsim.measures.base import Measure
from jdsim.measures.blocks import deconfound, distances, gram, hsic, project_psd
from jdsim.measures.cka import CKA, cka
from jdsim.measures.dcka import DCKA, dcka
from jdsim.measures.loss import dcka_loss
from jdsim.measures.pairwise import pairwise
from jdsim.measures.regularizer import dcka_regularizer
from jdsim.measures.rsa import DRSA, RSA, drsa, rsa
from jdsim.stats.diagnostics import diagnose
from jdsim.stats.intervals import interval
from jdsim.stats.permutations import permutation_test
from jdsim.sweeps.store import load_store
from jdsim.sweeps.stream import stream
from jdsim.sweeps.sweep import sweep

if TYPE_CHECKING:
    from jdsim.capturing.baseline import baseline
    from jdsim.capturing.capture import capture

__version__ = "0.1.0"

__all__ = [
    "CKA",
    "DCKA",
    "DRSA",
    "RSA",
    "Measure",
    "baseline",
    "capture",
    "cka",
    "dcka",
    "dcka_loss",
    "dcka_regularizer",
    "deconfound",
    "diagnose",
    "distances",
    "drsa",
    "gram",
    "hsic",
    "interval",
    "load_store",
    "moments",
    "pairwise",
    "permutation_test",
    "project_psd",
    "rsa",
    "stream",
    "sweep",
]


def __getattr__(name: str) -> Any:
    # Flax is loaded only for those who capture.
    if name in ("baseline", "capture"):
        return getattr(importlib.import_module(f"jdsim.capturing.{name}"), name)
    raise AttributeError(f"module 'jdsim' has no attribute {name!r}")
