"""Run a PyTorch model's passes in bfloat16, where that is quicker and leaves its scores alone."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from jdsim.measures.dcka import DCKA
from jdsim.sweeps.sweep import sweep

# Rounding acts as noise, and lowers a score by about as much as it lowers each of its two layers'
# score against itself. So this keeps the two together under 0.01.
_MAX_LOSS = 0.005


def is_quicker(device: str) -> bool:
    """Other devices emulate bfloat16, which is slower than float32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device == "cpu" and torch.cpu._is_amx_tile_supported()  # noqa: SLF001


def casting(device: str) -> torch.autocast:
    return torch.autocast(torch.device(device).type, torch.bfloat16)


def keeps_scores(
    run: Callable[[nn.Module], Mapping[str, np.ndarray]],
    model: nn.Module,
    copy: nn.Module,
    device: str,
) -> bool:
    """Whether each layer of a model and of an untrained copy stays the same, as dCKA sees it.

    Each is the other's confounder: what a confounder leaves can be small beside the rounding.
    """
    exact = {"model": run(model), "copy": run(copy)}
    with casting(device):
        rounded = {"model": run(model), "copy": run(copy)}
    inputs = {"model": exact["copy"], "copy": exact["model"]}
    scores = sweep(exact, rounded, inputs=inputs, measure=DCKA(), match="layer", progress=False)
    return bool((scores.values.diagonal() >= 1 - _MAX_LOSS).all())
