"""Tell which library a model is from, without importing one that the user does not use."""

import sys
from typing import Any


def is_a(model: Any, library: str, name: str = "Module") -> bool:
    """`isinstance` for a class of a library. No model is from one that was never imported."""
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def is_torch(model: Any) -> bool:
    """True for a PyTorch module, False for a Flax one, and an error for anything else."""
    if is_a(model, "flax.linen") and model.scope is None:
        raise TypeError("the Linen module has no variables. Pass model.bind(variables).")
    if is_a(model, "flax.nnx") or is_a(model, "flax.linen"):
        return False
    if is_a(model, "torch.nn"):
        return True
    raise TypeError(
        f"model is a {type(model).__name__}, but must be a Flax NNX module, a bound Linen module "
        "or a PyTorch module."
    )
