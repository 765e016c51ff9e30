"""Check the options that all statistics share."""

import numbers

import jax
from jaxtyping import PRNGKeyArray


def as_key(key: object) -> PRNGKeyArray:
    """One typed random key, from either kind that JAX makes."""
    if isinstance(key, jax.Array):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key
        if key.dtype == "uint32" and key.shape == (2,):
            return jax.random.wrap_key_data(key)
    raise TypeError(f"key is {key!r}, but must be one random key, such as jax.random.key(0).")


def check_count(name: str, value: object, least: int, reason: str = "") -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, known before jit, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}, but must be at least {least}{reason}.")


def check_level(level: object) -> None:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level is {level!r}, but must lie between 0 and 1, as 0.95 does.")
