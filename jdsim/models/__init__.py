"""Published models in Flax NNX, and random copies of any NNX model."""

from jdsim.models.encoder import Encoder
from jdsim.models.null import random_network_scores
from jdsim.models.perturb import add_noise, permute_weights, reinitialize
from jdsim.models.resnet import ResNet, standardize
from jdsim.models.tokenizer import Tokenizer

__all__ = [
    "Encoder",
    "ResNet",
    "Tokenizer",
    "add_noise",
    "permute_weights",
    "random_network_scores",
    "reinitialize",
    "standardize",
]
