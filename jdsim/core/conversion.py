"""Bring wide NumPy dtypes to the one that JAX computes in, without losing what decides a score."""

import jax
import numpy as np

from jdsim.core.arguments import Checked, CheckedMask, known, working_dtype

# Offsets are judged on this many evenly spaced rows.
_SAMPLED_ROWS = 15
# A column this much further from 0 than its entries are from each other has an offset.
_OFFSET = 16
# Rounding may move the data by at most this share of its spread.
_MAX_ROUNDING = 1e-3


def for_device(
    array: Checked, name: str, mask: CheckedMask = None, *, ignores_offsets: bool = False
) -> Checked:
    """Convert what JAX would refuse, or silently wrap, round away, flush to zero or overflow.

    With `ignores_offsets`, large offsets of columns are taken off before the conversion rounds.
    """
    if isinstance(array, jax.Array) or fits_float32(array):
        return array
    dtype = working_dtype(array)
    if array.dtype.itemsize > dtype.itemsize or array.dtype.kind in "iu":
        if ignores_offsets:
            array = without(array, offsets(array, mask))
        else:
            _check_rounding(_sample(array, mask), name, dtype)
        _check_range(array if known(mask) is None else array[known(mask)], name, dtype)
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def fits_float32(array: Checked) -> bool:
    return array.dtype.isnative and array.dtype.itemsize <= (2 if array.dtype.kind in "iu" else 4)


def offsets(array: Checked, mask: CheckedMask = None) -> np.ndarray:
    """For each column a typical entry if that is a large offset, and otherwise 0."""
    middle, spread = _middle_and_spread(_sample(array, mask))
    return np.where(np.isfinite(middle) & (abs(middle) > _OFFSET * spread), middle, 0)


def without(array: Checked, offset: np.ndarray) -> Checked:
    return array - offset if offset.any() else array


def _sample(array: Checked, mask: CheckedMask) -> np.ndarray:
    rows = np.arange(len(array)) if (kept := known(mask)) is None else np.flatnonzero(kept)
    rows = rows if len(rows) else np.zeros(1, int)
    return np.asarray(array[rows[:: -(-len(rows) // _SAMPLED_ROWS)]], np.float64)


def _middle_and_spread(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Medians that are entries of the data, so that counts stay whole. NaN sorts last."""
    middle = np.sort(sample, axis=0)[(len(sample) - 1) // 2]
    with np.errstate(invalid="ignore"):
        return middle, np.sort(abs(sample - middle), axis=0)[len(sample) // 2]


def _check_rounding(sample: np.ndarray, name: str, dtype: np.dtype) -> None:
    middle, spread = _middle_and_spread(sample)
    varying = np.isfinite(spread) & (spread > 0)
    if varying.any():
        offset, variation = abs(middle[varying]).max(), spread[varying].max()
        if offset * np.finfo(dtype).eps > _MAX_ROUNDING * variation:
            raise ValueError(
                f"{name} varies by about {variation:.1g} around {offset:.1e}, which {dtype} cannot "
                "hold, and JAX computes in that. Subtract the offset, or turn on jax_enable_x64."
            )


def _check_range(array: Checked, name: str, dtype: np.dtype) -> None:
    if array.dtype.kind != "f":
        return
    largest, limits = max(array.max(initial=0), -array.min(initial=0)), np.finfo(dtype)
    in_range = float(limits.tiny / limits.eps) <= largest <= float(limits.max)
    if largest and np.isfinite(largest) and not in_range:
        raise ValueError(
            f"{name} reaches {largest:.1e}, outside the range of {dtype}, in which JAX "
            "computes. Divide it by that value, which changes no score, or turn on "
            "jax_enable_x64."
        )
