"""The mean cosine of matching rows."""

import jax
import numpy as np
import pytest
from cases import assert_close, gaussian
from scipy.spatial import distance

from jdsim import Cosine, Deconfounded, pairwise, permutation_test, sweep

X = gaussian(30, 12) + 0.5
Y = X + gaussian(30, 12, seed=1)


def wanted(x, y):
    return 1 - np.mean(list(map(distance.cosine, np.float64(x), np.float64(y))))


def test_against_scipy_in_every_entry_point():
    assert_close(Cosine()(X, Y.reshape(30, 3, 4)), wanted(X, Y), 1e-6)
    assert_close(pairwise([X, Y], [-Y], measure=Cosine()), [[-wanted(X, Y)], [-1]], 1e-6)
    assert_close(sweep({0: X, 1: Y}, measure=Cosine())[0, 1], wanted(X, Y), 1e-6)
    test = permutation_test(X, Y, measure=Cosine(), key=jax.random.key(0), resamples=19)
    assert_close(test.pvalue, 0.05, 1e-6)


def test_each_row_may_have_any_scale():
    scales = np.float32(10 ** np.linspace(-25, 25, 30))[:, None]
    assert_close(Cosine()(X * scales, Y), wanted(X, Y), 1e-6)


def test_masked_rows_count_for_nothing():
    mask = np.arange(30) < 20
    padded = np.where(mask[:, None], X, np.nan)
    score, gradient = jax.value_and_grad(lambda x: Cosine()(x, Y, mask=mask))(padded)
    assert_close(score, wanted(X[:20], Y[:20]), 1e-6)
    step = np.float64(gaussian(20, 12, seed=2)) * 1e-6
    slope = (wanted(X[:20] + step, Y[:20]) - wanted(X[:20] - step, Y[:20])) / 2e-6
    assert_close(np.vdot(gradient[:20], step) / 1e-6, slope, 1e-6)
    assert not gradient[20:].any()


@pytest.mark.parametrize("row", [0, np.nan, np.inf])
def test_a_row_with_no_direction_has_no_score(row):
    assert np.isnan(Cosine()(np.r_[X[1:], np.full((1, 12), row, np.float32)], Y))


def test_what_is_refused():
    with pytest.raises(ValueError, match="one width"):
        jax.jit(Cosine())(X, Y[:, :5])
    with pytest.raises(ValueError, match="Procrustes"):
        Deconfounded(Cosine())
