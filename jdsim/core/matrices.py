"""Tell features, Grams and distances apart, and a stack of matrices from one."""

import math
from typing import Any

import jax
import numpy as np

from jdsim.core.data_checks import evaluate, floats, library, refuse_if, spaced
from jdsim.core.row_labels import CondensedRDMs, indexes

_INSPECTED_ROWS = 64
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


def holds_pairs(value: Any) -> bool:
    """Whether it is a symmetric matrix, or a stack of them, as features never are."""
    if not _is_square(value):
        return False
    value = value.detach().cpu().double() if hasattr(value, "detach") else value
    found = evaluate(_is_symmetric, value if isinstance(value, jax.Array) else np.asarray(value))
    return not isinstance(found, jax.core.Tracer) and bool(found)


def _is_square(value: Any) -> bool:
    shape = tuple(getattr(value, "shape", ()))
    return len(shape) in (2, 3) and shape[-1] == shape[-2] >= _MIN_ROWS and shape[0] > 0


def _sampled(matrix: Any) -> tuple[Any, Any, Any]:
    """For a few rows: each pair's entry above the diagonal, below it, and the diagonal's."""
    rows = spaced(matrix.shape[-1], _INSPECTED_ROWS)
    block = floats(matrix[..., rows, rows])
    i, j = np.triu_indices(block.shape[-1], 1)
    xp, entries = library(block), (block[..., i, j], block[..., j, i], block[..., i, i])
    # A pair that is missing on either side becomes zero on both.
    present = xp.isfinite(entries[0]) & xp.isfinite(entries[1])
    upper, lower, diagonal = (xp.where(present, one, 0) for one in entries)
    return upper, lower, diagonal


def _is_symmetric(x: Any) -> Any:
    # Several matrices of a stack, since one picture can be symmetric by chance.
    upper, lower, _ = _sampled(x[:8] if x.ndim == 3 else x)
    spread = upper.max() - upper.min()
    is_telling = (upper != upper.round()).any() | (x.shape[-1] >= _FEW_ROWS)
    return is_telling & (spread > 0) & (abs(upper - lower).max() <= 1e-3 * spread)


def check_features(array: Any, given: Any, name: str) -> Any:
    """Refuse RDMs and Grams where features are read. `given` is what the array was made from."""
    advice = "Use RSA with distance='precomputed', or CKA with kernel='precomputed'."
    if isinstance(given, CondensedRDMs) and given.conditions is not None:
        raise ValueError(f"{name} is read as features, but its file says it holds RDMs. {advice}")
    if array.ndim != 2 or not _is_square(array):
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


def check_gram(array: Any, name: str, mask: Any) -> Any:
    array = _check_symmetric(array, name, mask, "Gram matrix", may_be_half=False)
    message = (
        f"{name} is zero on its diagonal and nowhere negative, so it holds distances and is no "
        "Gram matrix. Use RSA with distance='precomputed', or pass -0.5 times their squares."
    )
    return refuse_if(array, _is_distances, lambda _: message, mask=mask)


def _is_distances(x: Any) -> Any:
    upper, _, diagonal = _sampled(x)
    rounding = 1e-3 * upper.max()
    return (rounding > 0) & (upper.min() >= -rounding) & (abs(diagonal).max() <= rounding)


def check_distances(array: Any, name: str) -> Any:
    array = _check_symmetric(array, name, None, "RDM", may_be_half=True)
    message = (
        f"{name} is largest on its diagonal, so it holds similarities and is no RDM. Pass 1 minus "
        "it, or use CKA with kernel='precomputed'. If these are distances, zero its diagonal."
    )
    return refuse_if(array, _share_below_diagonal, lambda _: message, above=0.9)


def _share_below_diagonal(x: Any) -> Any:
    upper, _, diagonal = _sampled(x)
    counts = (diagonal != 0) | (upper != 0)
    # An infinite diagonal is a common way to leave it out.
    return ((diagonal > 0) & (diagonal > upper) & (diagonal < np.inf)).sum() / counts.sum()


def _check_symmetric(array: Any, name: str, mask: Any, kind: str, *, may_be_half: bool) -> Any:
    message = (
        f"{name} is not symmetric, so it is no {kind}. If it holds features, leave out "
        "'precomputed'. If noise parts its halves, pass (x + x.T) / 2."
    )
    return refuse_if(array, _asymmetry, lambda _: message, may_be_half, above=_ASYMMETRY, mask=mask)


def _asymmetry(x: Any, may_be_half: bool) -> Any:
    upper, lower, _ = _sampled(x)
    size = library(x).maximum(abs(upper), abs(lower)).max()
    return (lower.any() | (not may_be_half)) * abs(upper - lower).max() / size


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
