"""Confidence levels, and the p-values that reach them."""

import math
import numbers


def check_level(level: object) -> None:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level is {level!r}, but must lie between 0 and 1, as 0.95 does.")


def draws_needed(level: float) -> int:
    """The fewest draws from a null at which a p-value can reach 1 - level."""
    return math.ceil(round(level / (1 - level), 6))
