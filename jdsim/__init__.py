"""How alike are two neural networks, beyond what their inputs explain? Deconfounded CKA and RSA."""

from jdsim import moments
from jdsim.measures.base import Measure
from jdsim.measures.blocks import deconfound, distances, gram, hsic, project_psd
from jdsim.measures.cka import CKA, cka
from jdsim.measures.dcka import DCKA, dcka
from jdsim.measures.loss import dcka_loss
from jdsim.measures.pairwise import pairwise
from jdsim.measures.rsa import DRSA, RSA, drsa, rsa
from jdsim.sweeps.store import load_store
from jdsim.sweeps.stream import stream
from jdsim.sweeps.sweep import sweep

__version__ = "0.1.0"

__all__ = [
    "CKA",
    "DCKA",
    "DRSA",
    "RSA",
    "Measure",
    "cka",
    "dcka",
    "dcka_loss",
    "deconfound",
    "distances",
    "drsa",
    "gram",
    "hsic",
    "load_store",
    "moments",
    "pairwise",
    "project_psd",
    "rsa",
    "stream",
    "sweep",
]
