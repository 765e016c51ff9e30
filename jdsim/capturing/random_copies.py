"""Random copies of a Flax or PyTorch model, as pure functions of the model and a key.

A copy has the model's dtypes, devices and mode. The model and torch's random state do not change.
"""

from types import ModuleType
from typing import Any, TypeVar

from jaxtyping import Array, Float, PRNGKeyArray

from jdsim.capturing.libraries import is_torch
from jdsim.core.draws import as_key

Model = TypeVar("Model")
Scalar = float | Float[Array, ""]


def untrained(model: Model, key: PRNGKeyArray, *args: Any, **kwargs: Any) -> Model:
    """A copy as its own library would initialise it, with fresh running statistics.

    No parameter keeps a trained value. PyTorch, timm and transformers models get their own
    initialisers, and a PyTorch class of your own is built anew if its constructor needs no
    argument but those that it keeps as attributes. NNX does not store initialisers, so it gets
    Flax's defaults: a zero bias, a unit scale, and otherwise a normal of variance 1 / fan-in. That
    rule also serves any other parameter that no initialiser reaches. Any other stored array of
    floats, such as a codebook or a table of positions, comes from a new build of its module. Where
    there can be none, as in NNX, the model is refused.

    Args:
        model: A Flax NNX module, a bound Linen module, or a PyTorch module.
        key: The same key gives the same copy.
        *args: An example of the model's arguments, with `kwargs`. Linen alone uses them: it
            reveals its initialisers only in a call, and without one it gets the rule.

    >>> model = nnx.Linear(100, 100, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    >>> copy = models.untrained(model, jax.random.key(0))
    >>> print(f"{copy.kernel[...].std():.2f} {copy.bias[...].max():.2f}")
    0.10 0.00
    """
    return _library(model).untrained(model, as_key(key), args, kwargs)


def add_noise(
    model: Model, key: PRNGKeyArray, *, std: Scalar = 1.0, relative: bool = False
) -> Model:
    """A copy with Gaussian noise added to every parameter (Cui et al. 2022, sections 2.2, 4.2).

    With `relative`, `std` is in units of each parameter array's own standard deviation. Running
    statistics stay as they are.

    >>> model = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
    >>> noisy = models.add_noise(model, jax.random.key(0), std=0.5)
    >>> print(f"{(noisy.kernel[...] - model.kernel[...]).std():.1f}")
    0.5
    """
    library = _library(model)

    def noisy(weights: Any, key: Any) -> Any:
        size = std * library.std(weights) if relative else std
        return weights + library.normal(weights, key, size)

    return library.with_parameters(model, key, noisy)


def reinitialize(model: Model, key: PRNGKeyArray, *, std: Scalar = 1.0) -> Model:
    """A copy with every parameter drawn afresh from N(0, std²) (section 4.1).

    Running statistics stay as they are. Activations grow with each layer, and may overflow float32
    in a deep network. For a network as it was before training, see `untrained`.

    >>> model = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
    >>> keys = jax.random.split(jax.random.key(0), 5)
    >>> jax.vmap(lambda key: models.reinitialize(model, key))(keys).kernel.shape
    (5, 100, 100)
    """
    library = _library(model)
    return library.with_parameters(model, key, lambda w, key: library.normal(w, key, std))


def permute_weights(model: Model, key: PRNGKeyArray) -> Model:
    """A copy with the entries of each parameter array shuffled, which keeps their distribution.

    Running statistics stay as they are.

    >>> model = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
    >>> shuffled = models.permute_weights(model, jax.random.key(0))
    >>> bool(shuffled.kernel[...].max() == model.kernel[...].max())
    True
    """
    library = _library(model)
    return library.with_parameters(model, key, library.shuffled)


def _library(model: Any) -> ModuleType:
    if not is_torch(model):
        from jdsim.capturing import flax_copies

        return flax_copies
    from jdsim.capturing import torch_copies

    return torch_copies
