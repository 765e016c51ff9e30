"""Confidence levels, the scores that reach them, and scores in which 0 is chance."""

import math
import numbers

import numpy as np
from jaxtyping import Float

Scores = Float[np.ndarray, "*cells"]


def check_level(level: object) -> None:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level is {level!r}, but must lie between 0 and 1, as 0.95 does.")


def draws_needed(level: float) -> int:
    """The fewest draws from a null at which a p-value can reach 1 - level."""
    return math.ceil(round(level / (1 - level), 6))


def chance_threshold(score: Scores, null: Float[np.ndarray, "*cells K"], level: float) -> Scores:
    """τ, the ⌈level (K + 1)⌉-th smallest of the score and its K null scores together.

    A score is above τ exactly when its p-value is at most 1 - level. Null scores of NaN are left
    out. τ is NaN where the score is, or where too few are left for any score to pass.
    """
    score = np.asarray(score)
    count = np.sum(~np.isnan(null), axis=-1)
    rank = np.ceil(np.round(level * (count + 1), 6)).astype(int)
    # NaN sorts last.
    ordered = np.sort(np.concatenate([score[..., None], null], axis=-1))
    threshold = np.take_along_axis(ordered, rank[..., None] - 1, -1)[..., 0]
    return np.where(np.isnan(score) | (rank > count), np.nan, threshold)


def calibrated_score(score: Scores, threshold: Scores, highest: float = 1.0) -> Scores:
    """max(0, (score - τ) / (highest - τ)), after Gröger, Wen and Brbić (2026).

    It is 0 at or below chance, and 1 at the `highest` score that the measure can give. If there is
    no such limit, it is the excess over τ.
    """
    excess = np.maximum(score - threshold, 0)
    return excess if math.isinf(highest) else excess / np.where(excess > 0, highest - threshold, 1)
