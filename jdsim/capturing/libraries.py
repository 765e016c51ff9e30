"""Tell which library a model is from, without importing PyTorch for those who do not use it."""

import sys
from typing import Any

from flax import linen, nnx


def is_torch(model: Any) -> bool:
    """True for a PyTorch module, False for a Flax one, and an error for anything else."""
    if isinstance(model, linen.Module) and model.scope is None:
        raise TypeError("the Linen module has no variables. Pass model.bind(variables).")
    if isinstance(model, nnx.Module | linen.Module):
        return False
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        return True
    raise TypeError(
        f"model is a {type(model).__name__}, but must be a Flax NNX module, a bound Linen module "
        "or a PyTorch module."
    )
