"""Fill NNX modules from a PyTorch checkpoint in safetensors, on the Hub or in a folder."""

import jax.numpy as jnp
import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import safetensors
from flax import nnx

from jdsim.models.location import Location, fetch

# For each kind of module, its variables and their names in PyTorch.
_NAMES: dict[type, dict[str, str]] = {
    nnx.Linear: {"kernel": "weight", "bias": "bias"},
    nnx.Conv: {"kernel": "weight"},
    nnx.Embed: {"embedding": "weight"},
    nnx.LayerNorm: {"scale": "weight", "bias": "bias"},
    nnx.BatchNorm: {
        "scale": "weight",
        "bias": "bias",
        "mean": "running_mean",
        "var": "running_var",
    },
}
# The first BERT checkpoints have these in their norms.
_OLDER_NAMES = {"weight": "gamma", "bias": "beta"}
# PyTorch puts a kernel's outputs first, then its inputs, then its window.
_FROM_TORCH = {2: (1, 0), 4: (2, 3, 1, 0)}


class Checkpoint:
    def __init__(self, source: Location) -> None:
        self.path = fetch(source, "model.safetensors")
        try:
            self._file = safetensors.safe_open(self.path, "np")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self.path} is cut off, or is not safetensors: {error}") from None
        self.unread = set(self._file.keys())
        self._names = frozenset(self.unread)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._names:
            raise ValueError(f"{self.path} has no tensor {name!r}.")
        return tuple(self._file.get_slice(name).get_shape())

    def fill(self, module: nnx.Module, prefix: str) -> None:
        """Set the variables of one of Flax's own modules from the tensors under `prefix`."""
        names = next(names for kind, names in _NAMES.items() if isinstance(module, kind))
        for attribute, suffix in names.items():
            variable, name = getattr(module, attribute), f"{prefix}.{suffix}"
            if (older := f"{prefix}.{_OLDER_NAMES.get(suffix)}") in self._names:
                name = older
            shape = variable.get_value().shape
            axes = _FROM_TORCH[len(shape)] if attribute == "kernel" else range(len(shape))
            wanted = tuple(size for _, size in sorted(zip(axes, shape, strict=True)))
            if self.shape(name) != wanted:
                raise ValueError(
                    f"{name!r} in {self.path} has shape {self.shape(name)}, but the model needs "
                    f"{wanted}."
                )
            tensor = self._file.get_tensor(name).transpose(*axes)
            variable.set_value(jnp.asarray(tensor, jnp.float32))
            self.unread.discard(name)
