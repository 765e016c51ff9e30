"""How the results of the statistics print."""

import dataclasses
from typing import Any

import jax
import numpy as np


def describe(record: Any) -> str:
    """A dataclass's fields to four digits, less those marked `repr=False`."""
    shown = [field.name for field in dataclasses.fields(record) if field.repr]
    fields = ", ".join(f"{name}={_brief(getattr(record, name))}" for name in shown)
    return f"{type(record).__name__}({fields})"


def is_known(value: Any) -> bool:
    """Whether a field has numbers, which it lacks while JAX traces or maps over its record."""
    return isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer)


def _brief(value: Any) -> str:
    if not is_known(value):
        return repr(value)
    return np.array2string(np.asarray(value), separator=", ", formatter={"all": "{:.4g}".format})
