"""Whether to trust a score: nulls, intervals for tables, ceilings, and the paper's protocols."""

import importlib
from typing import TYPE_CHECKING, Any

from jdsim.stats.ceiling import NoiseCeiling, noise_ceiling
from jdsim.stats.diagnostics import Diagnosis
from jdsim.stats.intervals import Interval, sweep_intervals
from jdsim.stats.permutations import PermutationTest

if TYPE_CHECKING:
    from jdsim.stats.calibration import calibrate
    from jdsim.stats.discriminator import domain_similarity
    from jdsim.stats.null import null_test
    from jdsim.stats.protocols import consistency, detection, out_of_distribution, transfer
    from jdsim.stats.verdicts import summary

__all__ = [
    "Diagnosis",
    "Interval",
    "NoiseCeiling",
    "PermutationTest",
    "calibrate",
    "consistency",
    "detection",
    "domain_similarity",
    "noise_ceiling",
    "null_test",
    "out_of_distribution",
    "summary",
    "sweep_intervals",
    "transfer",
]

# These need xarray or SciPy, which `import jdsim` does not load.
_IMPORTED_ON_USE = {
    "calibrate": "calibration",
    "domain_similarity": "discriminator",
    "null_test": "null",
    "summary": "verdicts",
} | dict.fromkeys(["consistency", "detection", "out_of_distribution", "transfer"], "protocols")


def __getattr__(name: str) -> Any:
    if module := _IMPORTED_ON_USE.get(name):
        return getattr(importlib.import_module(f"jdsim.stats.{module}"), name)
    raise AttributeError(f"module 'jdsim.stats' has no attribute {name!r}")
