"""Whether to trust a score: diagnostics, intervals, tests, nulls, and the paper's protocols."""

import importlib
from typing import TYPE_CHECKING, Any

from jdsim.stats.ceiling import NoiseCeiling, noise_ceiling
from jdsim.stats.diagnostics import Diagnosis, diagnose
from jdsim.stats.influence import influence
from jdsim.stats.intervals import Interval, interval, sweep_intervals
from jdsim.stats.permutations import PermutationTest, permutation_test

if TYPE_CHECKING:
    from jdsim.stats.calibration import calibrate
    from jdsim.stats.null import null_test
    from jdsim.stats.protocols import (
        consistency,
        detection,
        domain_similarity,
        out_of_distribution,
        transfer,
    )
    from jdsim.stats.random_networks import random_network_scores

__all__ = [
    "Diagnosis",
    "Interval",
    "NoiseCeiling",
    "PermutationTest",
    "calibrate",
    "consistency",
    "detection",
    "diagnose",
    "domain_similarity",
    "influence",
    "interval",
    "noise_ceiling",
    "null_test",
    "out_of_distribution",
    "permutation_test",
    "random_network_scores",
    "sweep_intervals",
    "transfer",
]


def __getattr__(name: str) -> Any:
    # The others need xarray, SciPy or Flax, which `import jdsim` does not load.
    if name not in __all__:
        raise AttributeError(f"module 'jdsim.stats' has no attribute {name!r}")
    modules = {
        "calibrate": "calibration",
        "null_test": "null",
        "random_network_scores": "random_networks",
    }
    return getattr(importlib.import_module(f"jdsim.stats.{modules.get(name, 'protocols')}"), name)
