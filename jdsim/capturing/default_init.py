"""The starting value of an array whose own initialiser is not known."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jdsim.core.arguments import as_array
from jdsim.linalg.devices import to_numpy
from jdsim.linalg.guards import is_traced

_ZERO = re.compile(r"(^|_)(bias|biases|beta|b|offset|mean)($|_)")
_ONE = re.compile(r"(^|_)(scale|gamma|gain|g|weight|var|sigma|temperature)\d*($|_)")
_TABLE = re.compile(r"emb|token|pos|cls|class|latent|quer(y|ies)$")
# A matrix is judged by its first rows and columns, and needs a few of each.
_CORNER, _MIN_SIDE = 64, 8
_MAX_NEIGHBOUR_CORRELATION = 0.3


def mean_and_std(name: str, shape: Sequence[int], fan_in: int) -> tuple[float, float]:
    """Biases are 0 and scales are 1. All else is normal, with a variance of 1 / fan-in.

    A row of a table, such as a class token or a position's embedding, has a norm near 1.
    """
    name = name.lower()
    if name == "negative_slope":  # Flax's PReLU
        return 0.01, 0.0
    if _ZERO.search(name):
        return 0.0, 0.0
    is_vector = sum(size > 1 for size in shape) <= 1
    if not shape or (is_vector and _ONE.search(name)):
        return 1.0, 0.0
    return 0.0, max(1, shape[-1] if _TABLE.search(name) or len(shape) == 1 else fan_in) ** -0.5


def looks_like_weights(array: Any) -> bool:
    """Whether a stored array that is no parameter was learned or drawn, as a codebook is.

    Constants come from formulas. Masks and Fourier bases have few distinct values, and tables of
    positions and filter banks change smoothly along their rows or their columns.
    """
    if is_traced(array) or 0 in array.shape or sum(n >= _MIN_SIDE for n in array.shape) < 2:
        return False
    longest = np.argsort(array.shape)[-2:]
    index = tuple(slice(_CORNER) if axis in longest else 0 for axis in range(array.ndim))
    corner = to_numpy(as_array(array, "a stored array"))[index].astype(np.float64)
    if not np.isfinite(corner).all() or not corner.any():
        return False
    # Rounding joins the values that differ only by how they were computed.
    if len(np.unique((corner / np.abs(corner).max()).round(3))) <= 2 * sum(corner.shape):
        return False
    corner -= corner.mean(0)
    corner -= corner.mean(1, keepdims=True)
    together = max(np.sum(side[1:] * side[:-1]) for side in (corner, corner.T))
    return bool(together < _MAX_NEIGHBOUR_CORRELATION * np.sum(corner**2))


def warn_kept(names: list[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if names[1:] else ""
        warnings.warn(
            f"the untrained copy keeps {names[0]}{others}: it is no parameter or running "
            "statistic and does not look like weights, so it is taken to be a constant. If it was "
            "learned, pass a function that builds a new model as randomize=.",
            stacklevel=4,
        )
