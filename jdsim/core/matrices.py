"""Tell features, Grams and distances apart, and a stack of matrices from one."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jdsim.core.data_checks import evaluate, floats, library, refuse_if
from jdsim.core.row_labels import CondensedRDMs, indexes

# NumPy reads a matrix in tiles of this side, which needs no copy of it.
_TILE = 256
# Fewer rows are too often symmetric by chance.
_MIN_ROWS = 4
# Up to this size, whole numbers are too. Vectors as short as such an RDM are taken as features.
_FEW_ROWS = 8
# Mirrored entries that differ by this share of the largest entry do not differ by rounding.
_ASYMMETRY = 1e-2


def condensed_rows(size: int) -> int:
    """The n for which n(n - 1) / 2 is `size`, or 0."""
    n = (1 + math.isqrt(1 + 8 * size)) // 2
    return n if n * (n - 1) == 2 * size else 0


class _Extremes(NamedTuple):
    """Of the entries off a matrix's diagonal, where they and their mirror images are finite."""

    highest: Any
    lowest: Any
    gap_to_mirror: Any
    largest_below_diagonal: Any


def _extremes(x: Any) -> _Extremes:
    xp, n, found = library(x), len(x), []
    side = _TILE if xp is np else n
    for i, j in itertools.combinations_with_replacement(range(0, n, side), 2):
        upper, lower = (
            floats(x[i : i + side, j : j + side]),
            floats(x[j : j + side, i : i + side]).T,
        )
        gap = abs(upper - lower)
        counts = xp.isfinite(gap) & ~xp.tri(*gap.shape, i - j, dtype=bool)
        parts = xp.maximum(upper, lower), -xp.minimum(upper, lower), gap, abs(lower)
        found.append(xp.stack([xp.max(part, where=counts, initial=-np.inf) for part in parts]))
    highest, negated, gap, below = xp.stack(found).max(0)
    return _Extremes(highest, -negated, gap, below)


def holds_pairs(value: Any) -> bool:
    """Whether it is a symmetric matrix, as features never are."""
    return _is_square(value) and bool(evaluate(_is_symmetric, np.asarray(value)))


def _is_square(array: Any) -> bool:
    return array.ndim == 2 and array.shape[0] == array.shape[1] >= _MIN_ROWS


def _is_symmetric(x: Any) -> Any:
    highest, lowest, gap, _ = _extremes(x)
    is_telling = len(x) >= _FEW_ROWS or (floats(x) % 1 > 0).any()
    return is_telling & (highest > lowest) & (gap <= 1e-3 * (highest - lowest))


def check_features(array: Any, given: Any, name: str) -> Any:
    """Refuse RDMs and Grams where features are read. `given` is what the array was made from."""
    advice = "Use RSA with distance='precomputed', or CKA with kernel='precomputed'."
    if isinstance(given, CondensedRDMs) and given.conditions is not None:
        raise ValueError(f"{name} is read as features, but its file says it holds RDMs. {advice}")
    if not _is_square(array):
        return array
    message = (
        f"{name} is read as features, but is square and symmetric, as RDMs and Grams are. {advice} "
        "If it does hold features, add an axis: np.asarray(x)[..., None]."
    )
    return refuse_if(array, _is_symmetric, lambda _: message)


def check_not_condensed(vector: Any, name: str) -> None:
    """Refuse one feature that has the length of the distances above the diagonal of an RDM."""
    if (n := condensed_rows(len(vector))) >= _FEW_ROWS:
        raise ValueError(
            f"{name} is read as {len(vector)} examples of one feature, but could be the condensed "
            f"distances of {n}. If so pass distance='precomputed', and if not pass x[:, None]."
        )


def check_matrix(array: Any, name: str, mask: Any, *, holds_distances: bool) -> Any:
    """Refuse a precomputed matrix that is not symmetric, or is of the other kind."""
    kind = "RDM" if holds_distances else "Gram matrix"
    asymmetric = (
        f"is not symmetric, so it is no {kind}. If it holds features, leave out 'precomputed'. If "
        "noise parts its halves, pass (x + x.T) / 2."
    )
    other_kind = (
        "is largest on its diagonal, so it holds similarities and is no RDM. Pass 1 minus it, or "
        "use CKA with kernel='precomputed'. If these are distances, zero its diagonal."
        if holds_distances
        else "is zero on its diagonal and nowhere negative, so it holds distances and is no Gram "
        "matrix. Use RSA with distance='precomputed', or pass -0.5 times their squares."
    )

    def message(fault: float) -> str:
        return f"{name} {asymmetric if fault > 1 else other_kind}"

    return refuse_if(array, _fault, message, holds_distances, mask=mask)


def _fault(x: Any, holds_distances: bool) -> Any:
    """2 for a matrix that is not symmetric, plus 1 for one of the other kind."""
    xp, (highest, lowest, gap, below) = library(x), _extremes(x)
    # An infinite diagonal is a common way to leave it out.
    diagonal = xp.nan_to_num(floats(x.diagonal()), posinf=0, neginf=0)
    is_asymmetric = gap > _ASYMMETRY * xp.maximum(highest, -lowest).clip(0)
    if holds_distances:
        # An RDM may come as its upper half.
        is_similarity = (diagonal.max() >= highest) & (diagonal.max() > xp.maximum(lowest, 0))
        return 2 * (is_asymmetric & (below > 0)) + is_similarity
    rounding = 1e-3 * highest
    is_distance = (rounding > 0) & (lowest >= -rounding) & (abs(diagonal).max() <= rounding)
    return 2 * is_asymmetric + is_distance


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
    # Rows of condensed distances look like features, unless a file has named their conditions.
    is_named = isinstance(value, np.ndarray) and any(one is not None for one in indexes(value))
    return value.ndim == 3 or is_named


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
