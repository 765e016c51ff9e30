"""Tell which library a model is from, without importing one that the user does not use."""

import functools
import inspect
import sys
from typing import Any

# The methods of these manage a module, and compute no layer.
_FRAMEWORK = (
    *("torch.", "transformers.modeling_utils", "transformers.modeling_layers"),
    *("flax.nnx.module", "flax.nnx.pytreelib", "flax.nnx.helpers", "flax.nnx.bridge"),
)


@functools.cache
def own_methods(kind: type, base: type) -> tuple[str, ...]:
    """The public methods that a module's author wrote, such as `encode`. `base` is Module."""
    classes = [c for c in kind.__mro__ if issubclass(c, base)]
    names = {n for c in classes if not c.__module__.startswith(_FRAMEWORK) for n in vars(c)}
    public = (name for name in sorted(names) if name[0] != "_" and not hasattr(base, name))
    return tuple(name for name in public if inspect.isfunction(inspect.getattr_static(kind, name)))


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
