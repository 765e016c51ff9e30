"""The starting value of an array whose own initialiser is not known."""

import re
from collections.abc import Sequence
from typing import NoReturn

_ZERO = re.compile(r"(^|_)(bias|biases|beta|b|offset|mean)($|_)")
_ONE = re.compile(r"(^|_)(scale|gamma|gain|g|weight|var|sigma|temperature)\d*($|_)")


def mean_and_std(name: str, shape: Sequence[int], fan_in: int) -> tuple[float, float]:
    """Biases are 0 and scales are 1. All else is normal, with a variance of 1 / fan-in."""
    name = name.lower()
    if name == "negative_slope":  # Flax's PReLU
        return 0.01, 0.0
    is_vector = sum(size > 1 for size in shape) <= 1
    # Flax's own biases and running means can have an axis for heads or for layers.
    if name in ("bias", "mean") or (is_vector and _ZERO.search(name)):
        return 0.0, 0.0
    if not shape or (is_vector and _ONE.search(name)):
        return 1.0, 0.0
    # A class token, and a row of Flax's `Embed`, have a norm near 1.
    return 0.0, max(1, shape[-1] if is_vector or name == "embedding" else fan_in) ** -0.5


def refuse_stored(name: str) -> NoReturn:
    raise TypeError(
        f"{name} is no parameter or running statistic, and jdsim can call nothing that makes it "
        "anew. If it was learned, an untrained copy must not keep it. Pass a function that builds "
        "a new model as randomize=."
    )
