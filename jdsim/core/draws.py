"""Random keys, counts of draws, and the half-samples that intervals rest on."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jdsim.core.arguments import check_count
from jdsim.core.groups import Groups
from jdsim.core.prepared import PreparedInputs

_MIN_RESAMPLES = 10
# Halves of fewer rows score high whatever they hold.
_MIN_ROWS_TO_HALVE = 10


def as_key(key: object) -> PRNGKeyArray:
    """One typed random key, from either kind that JAX makes."""
    if isinstance(key, jax.Array):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key
        if key.dtype == "uint32" and key.shape == (2,):
            return jax.random.wrap_key_data(key)
    raise TypeError(f"key is {key!r}, but must be one random key, such as jax.random.key(0).")


def check_draws(resamples: int, least: int, reason: str) -> None:
    check_count("resamples", resamples)
    if resamples < least:
        raise ValueError(f"resamples is {resamples}, but must be at least {least} {reason}.")


def check_resamples(resamples: int) -> None:
    check_draws(resamples, _MIN_RESAMPLES, "to show a spread")
    if resamples % 2:
        raise ValueError(f"resamples is {resamples}, but must be even: a split gives two halves.")


def check_halvable(name: str, rows: int) -> None:
    if rows < _MIN_ROWS_TO_HALVE:
        raise ValueError(
            f"resampling splits the rows in half and needs at least {_MIN_ROWS_TO_HALVE}, "
            f"but {name} has {rows}."
        )


def check_raw(name: str, value: object) -> None:
    if isinstance(value, PreparedInputs):
        raise ValueError(
            f"{name} is prepared, but each half of the rows needs a preparation of its own. "
            "Pass the raw array."
        )


def half_sample(
    key: PRNGKeyArray, index: Int[Array, ""] | int, n: int, groups: Groups | None = None
) -> Int[Array, " half"]:
    """The rows of one half, in order. Halves 2i and 2i + 1 are the two sides of one split.

    Drawing with replacement would duplicate rows, and duplicates inflate every score.
    """
    key = jax.random.fold_in(key, index // 2)
    if groups is not None:
        return jnp.sort(groups.half(key, index % 2))
    order = jax.random.permutation(key, n)
    return jnp.sort(order[: n - n % 2].reshape(2, -1)[index % 2])
