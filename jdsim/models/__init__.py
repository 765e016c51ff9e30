"""Published models in Flax NNX, and random copies of any Flax or PyTorch model."""

from jdsim.capturing.random_copies import add_noise, permute_weights, reinitialize, untrained
from jdsim.models.encoder import Encoder
from jdsim.models.resnet import ResNet, standardize
from jdsim.models.tokenizer import Tokenizer
from jdsim.stats.random_networks import random_network_scores

__all__ = [
    "Encoder",
    "ResNet",
    "Tokenizer",
    "add_noise",
    "permute_weights",
    "random_network_scores",
    "reinitialize",
    "standardize",
    "untrained",
]
