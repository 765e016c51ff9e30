"""How alike two domains are, by how badly a weak classifier tells them apart."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jdsim.core.arguments import Data, as_matrix, as_rows, check_count, width
from jdsim.core.conversion import for_device
from jdsim.core.draws import as_key
from jdsim.linalg.devices import off_mesh
from jdsim.linalg.guards import divide_or_zero
from jdsim.linalg.normalize import center, rescale
from jdsim.linalg.products import matmul

_FOLDS = 5
_MIN_ROWS = 2 * _FOLDS


def domain_similarity(
    source: Data, target: Data, *, key: PRNGKeyArray, steps: int = 300
) -> xarray.Dataset:
    """The held-out cross-entropy of a discriminator between two domains (Cui et al. 2022, 4.3).

    It runs from 0, for domains that are told apart with certainty, to ln 2 = 0.693, for ones that
    cannot be. It is NaN if the features hold NaN or inf.

    The paper fine-tunes a small network. This trains a logistic regression on standardised
    features, so pass those of a pretrained network: it sees only what is linear in them. The
    larger domain is sampled down to the size of the smaller. Each fifth of the rows is held out
    in turn, while another fifth picks the step to stop at, so wide features do not overfit.

    Args:
        source, target: One row of features per example. Further axes are flattened.
        key: Draws the sample and the folds.
        steps: The most steps of full-batch gradient descent. Fewer make the discriminator weaker.

    Returns:
        `cross_entropy` in nats, its `standard_error` over the rows, and the held-out `accuracy`.

    >>> source, target = jax.random.normal(jax.random.key(0), (2, 500, 4))
    >>> for shift in (0, 10):
    ...     result = domain_similarity(source, target + shift, key=jax.random.key(1))
    ...     print(f"{result.cross_entropy:.1f}")
    0.7
    0.0
    """
    keys = jax.random.split(as_key(key))
    check_count("steps", steps)
    given = {"source": source, "target": target}
    domains = {name: off_mesh(as_rows(data, name)) for name, data in given.items()}
    if width(domains["source"]) != width(domains["target"]):
        raise ValueError(
            f"source has shape {domains['source'].shape} but target has "
            f"{domains['target'].shape}. Both need the same features, with examples as rows."
        )
    rows = min(map(len, domains.values()))
    if rows < _MIN_ROWS:
        raise ValueError(f"each domain needs at least {_MIN_ROWS} rows, but one has {rows}.")

    samples = [
        as_matrix(for_device(data[np.asarray(jax.random.permutation(key, len(data))[:rows])], name))
        for key, (name, data) in zip(keys, domains.items(), strict=True)
    ]
    margins = _held_out_margins(jnp.vstack(samples), steps)
    losses = np.asarray(_loss(margins), np.float64)
    return xarray.Dataset(
        {
            "cross_entropy": losses.mean(),
            "standard_error": losses.std(ddof=1) / np.sqrt(len(losses)),
            "accuracy": np.heaviside(margins, 0.5).mean(dtype=np.float64),
        }
    )


def _loss(margins: Float[Array, " n"]) -> Float[Array, " n"]:
    return -jax.nn.log_sigmoid(margins)


@partial(jax.jit, static_argnums=1)
def _held_out_margins(features: Float[Array, "n p"], steps: int) -> Float[Array, " n"]:
    """Each row's logit for its own domain. The first half of the rows are of one domain."""
    n, p = features.shape
    centered, finite = center(rescale(features, axis=0), jnp.ones((), features.dtype))
    # A total variance of 1 bounds the curvature, so one step size suits all data.
    standard = divide_or_zero(centered, jnp.sqrt(p * jnp.mean(centered**2, axis=0)))
    signs = jnp.where(jnp.arange(n) < n // 2, 1, -1)
    signed = signs[:, None] * jnp.pad(standard, ((0, 0), (0, 1)), constant_values=1)

    fold = jnp.arange(n) % (n // 2) % _FOLDS
    role = (fold - jnp.arange(_FOLDS)[:, None]) % _FOLDS
    margins = jax.vmap(partial(_train, signed, steps=steps))(role > 1, role == 1)
    return jnp.where(finite, margins[fold, jnp.arange(n)], jnp.nan)


def _train(
    signed: Float[Array, "n p"], training: Bool[Array, " n"], judging: Bool[Array, " n"], steps: int
) -> Float[Array, " n"]:
    """The margins of all rows at the step, from 0 on, that suits the `judging` rows best."""
    optimizer = optax.sgd(1.0, momentum=0.9, nesterov=True)

    def objective(weights: Float[Array, "p 1"]) -> tuple[Float[Array, ""], Float[Array, " n"]]:
        margins = matmul(signed, weights)[:, 0]
        return _loss(margins).mean(where=training), margins

    def step(_: Array, state: tuple) -> tuple:
        weights, momentum, best = state
        gradient, margins = jax.grad(objective, has_aux=True)(weights)
        improved = _loss(margins).mean(where=judging) < _loss(best).mean(where=judging)
        updates, momentum = optimizer.update(gradient, momentum)
        return optax.apply_updates(weights, updates), momentum, jnp.where(improved, margins, best)

    weights = jnp.zeros((signed.shape[1], 1), signed.dtype)
    start = weights, optimizer.init(weights), jnp.zeros(len(signed), signed.dtype)
    return jax.lax.fori_loop(0, steps + 1, step, start)[2]
