"""Published models in Flax NNX, and random copies and checkpoints of any Flax or PyTorch model."""

import importlib
from typing import TYPE_CHECKING, Any

from jdsim.capturing.random_copies import add_noise, permute_weights, reinitialize, untrained
from jdsim.models.tokenizer import Tokenizer
from jdsim.models.training_run import checkpoints
from jdsim.stats.random_networks import random_network_scores

if TYPE_CHECKING:
    from jdsim.models.encoder import Encoder
    from jdsim.models.resnet import ResNet, standardize

# These are imported on first use, as a PyTorch user has no need of Flax.
_IN_FLAX = {"Encoder": "encoder", "ResNet": "resnet", "standardize": "resnet"}

__all__ = [
    "Encoder",
    "ResNet",
    "Tokenizer",
    "add_noise",
    "checkpoints",
    "permute_weights",
    "random_network_scores",
    "reinitialize",
    "standardize",
    "untrained",
]


def __getattr__(name: str) -> Any:
    if name not in _IN_FLAX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_IN_FLAX[name]}"), name)


def __dir__() -> list[str]:
    return __all__
