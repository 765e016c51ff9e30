"""The paper's random networks: pure functions of an NNX model and a key.

Each returns a new model with other `nnx.Param`s, and the same batch statistics and mode.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

Model = TypeVar("Model", bound=nnx.Module)
Weights = Float[Array, "..."]
Scalar = float | Float[Array, ""]


def add_noise(
    model: Model, key: PRNGKeyArray, *, std: Scalar = 1.0, relative: bool = False
) -> Model:
    """A copy with Gaussian noise added to every parameter (Cui et al. 2022, sections 2.2, 4.2).

    With `relative`, `std` is in units of each parameter array's own standard deviation.

    >>> model = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
    >>> noisy = models.add_noise(model, jax.random.key(0), std=0.5)
    >>> print(f"{(noisy.kernel[...] - model.kernel[...]).std():.1f}")
    0.5
    """
    return _replace(model, key, lambda w, k: w + _normal(w, k, std * w.std() if relative else std))


def reinitialize(model: Model, key: PRNGKeyArray, *, std: Scalar = 1.0) -> Model:
    """A copy with every parameter drawn afresh from N(0, std²) (section 4.1).

    Activations then grow with each layer, and may overflow float32 in a deep network.

    >>> model = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
    >>> keys = jax.random.split(jax.random.key(0), 5)
    >>> jax.vmap(lambda key: models.reinitialize(model, key))(keys).kernel.shape
    (5, 100, 100)
    """
    return _replace(model, key, lambda w, k: _normal(w, k, std))


def permute_weights(model: Model, key: PRNGKeyArray) -> Model:
    """A copy with the entries of each parameter array shuffled, which keeps their distribution.

    >>> model = nnx.Linear(100, 100, rngs=nnx.Rngs(0))
    >>> shuffled = models.permute_weights(model, jax.random.key(0))
    >>> bool(shuffled.kernel[...].max() == model.kernel[...].max())
    True
    """
    return _replace(model, key, lambda w, k: jax.random.permutation(k, w.ravel()).reshape(w.shape))


def _normal(like: Weights, key: PRNGKeyArray, std: Scalar) -> Weights:
    # Drawn flat, so that arrays of one size share a compilation.
    noise = jax.random.normal(key, (like.size,), like.dtype).reshape(like.shape)
    return (std * noise).astype(like.dtype)


def _replace(
    model: Model, key: PRNGKeyArray, change: Callable[[Weights, PRNGKeyArray], Weights]
) -> Model:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a Flax NNX module.")
    graph, parameters, *rest = nnx.split(model, nnx.Param, ...)
    arrays, structure = jax.tree.flatten(parameters)
    changed = map(change, arrays, jax.random.split(key, len(arrays)))
    return nnx.merge(graph, jax.tree.unflatten(structure, changed), *rest, copy=True)
