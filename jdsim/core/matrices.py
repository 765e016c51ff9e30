"""Tell a matrix of all pairs of examples from features, and a stack of them from one."""

import math
from typing import Any

import jax
import numpy as np

from jdsim.core.row_labels import indexes

_INSPECTED_ROWS = 64
# Fewer rows are too often symmetric by chance.
_MIN_ROWS = 4


def condensed_rows(size: int) -> int:
    """The n for which n(n - 1) / 2 is `size`, or 0."""
    n = (1 + math.isqrt(1 + 8 * size)) // 2
    return n if n * (n - 1) == 2 * size else 0


def holds_pairs(value: Any) -> bool:
    """Whether it is a symmetric matrix, or a stack of them, as features never are."""
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) not in (2, 3) or not shape[-1] == shape[-2] >= _MIN_ROWS or not shape[0]:
        return False
    if isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer) or not value.is_fully_addressable:
            return False
        value = np.asarray(value)
    # Several matrices of a stack, since one picture can be symmetric by chance.
    spaced = slice(None, None, -(-shape[-1] // _INSPECTED_ROWS))
    sample = getattr(value, "iloc", value)[(slice(8), spaced, spaced)[-len(shape) :]]
    sample = sample.detach().cpu().double() if hasattr(sample, "detach") else sample
    block = np.asarray(sample, np.float64)
    rows, columns = np.triu_indices(block.shape[-1], 1)
    upper, lower = block[..., rows, columns], block[..., columns, rows]
    present = upper[np.isfinite(upper)]
    if not len(present) or not np.ptp(present):
        return False
    return np.allclose(upper, lower, rtol=0, atol=1e-3 * np.ptp(present), equal_nan=True)


def could_be_stack(kind: Any, shape: tuple[int, ...]) -> bool:
    """Whether a measure of that data kind might find several matrices in an array of that shape."""
    if not kind.is_square or not shape or not shape[0]:
        return False
    if len(shape) == 2:
        return 1 < shape[0] != shape[1] and condensed_rows(shape[1]) > 1
    return len(shape) == 3 and shape[1] == shape[2]


def is_stack(kind: Any, value: Any) -> bool:
    """Whether `value` holds a precomputed matrix for each of several subjects."""
    if not could_be_stack(kind, tuple(getattr(value, "shape", ()))):
        return False
    if value.ndim == 2:
        # Rows of condensed distances look like features, unless a file has named their conditions.
        return isinstance(value, np.ndarray) and any(one is not None for one in indexes(value))
    # Where features are allowed too, these could be square pictures.
    return getattr(kind, "features", None) is None or holds_pairs(value)


def by_subject(kind: Any, x: Any, y: Any) -> list[tuple[Any, Any]]:
    """The two sides for each subject if either is a stack, and otherwise nothing."""
    xs, ys = (list(side) if is_stack(kind, side) else [] for side in (x, y))
    if min(len(xs), len(ys)) > 1 and len(xs) != len(ys):
        raise ValueError(
            f"x is a stack of {len(xs)} matrices and y of {len(ys)}, so they cannot be matched in "
            "order. For each against each, use pairwise."
        )
    count = max(len(xs), len(ys))
    xs, ys = xs or [x], ys or [y]
    return [(xs[i % len(xs)], ys[i % len(ys)]) for i in range(count)]
