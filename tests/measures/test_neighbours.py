"""CKNNA, and the ties of both measures of nearest neighbours."""

import jax
import numpy as np
import pytest
from cases import assert_close, gaussian, triple

import jdsim
from jdsim import CKNNA, MutualKNN
from jdsim.selftest.reference import cknna

X, Y, Z = triple()
both = pytest.mark.parametrize("kind", [MutualKNN, CKNNA])


def marks(x, k=10):
    """Each row's neighbours. On whole numbers, equal cosines give the same float here."""
    gram = np.float64(x) @ np.float64(x).T
    nearness = np.sign(gram) * gram**2 / np.diag(gram) - np.diag(np.full(len(x), np.inf))
    return np.argsort(np.argsort(-nearness, kind="stable")) < k


@pytest.mark.slow
def test_the_values_of_platonic_rep():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(200, 12))
    x, y = np.tanh(z @ rng.normal(size=(12, 16))), np.tanh(z @ rng.normal(size=(12, 24)))
    table = jdsim.pairwise([x, y], measure=CKNNA())
    assert_close(table, [[1, 0.3046041], [0.3045217, 1]], 1e-6)


def test_cknna_on_hard_data():
    measure, scale = CKNNA(), np.float32(1e25)
    assert_close(measure(X * scale, Y / scale), cknna(X, Y), 1e-5)
    assert_close(measure(X + 1000, Y), cknna(X + 1000, Y), 1e-5)
    rows = np.arange(60)[:, None]
    for bad in (0 * X + 1, np.where(rows == 3, 0, X), np.where(rows == 3, np.nan, X)):
        assert np.isnan(measure(bad, Y))


@pytest.mark.slow
def test_cknna_with_a_mask_and_its_gradient():
    mask = np.arange(60) % 4 != 0
    padded, step = np.where(mask[:, None], X, np.nan), 1e-6 * np.float64(gaussian(45, 20))
    value, gradient = jax.value_and_grad(lambda x: CKNNA(k=5)(x, Y, mask=mask))(padded)
    assert_close(value, cknna(X[mask], Y[mask], k=5), 1e-5)
    up, down = (cknna(X[mask] + s, Y[mask], k=5) for s in (step, -step))
    assert np.sum(gradient[mask] * step) == pytest.approx((up - down) / 2, rel=1e-3)
    assert not gradient[~mask].any()


@pytest.mark.slow
def test_cknna_shuffled():
    key = jax.random.key(0)
    order = np.asarray(jax.random.permutation(jax.random.fold_in(key, 0), 60))
    test = jdsim.permutation_test(X, Y, measure=CKNNA(), key=key, resamples=19)
    assert_close(test.samples[0], cknna(X, Y[order]), 1e-5)


@both
@pytest.mark.parametrize("rows", ["binary", "counts", "repeated"])
def test_ties_depend_on_neither_scale_nor_the_order_of_columns(kind, rows):
    x, y = (np.float32(a > a.mean()) for a in (X, Y))
    # With twelve copies of one row, the search subtracts rows in place of multiplying them.
    x = {"binary": x, "counts": np.round(X), "repeated": x[np.maximum(np.arange(60), 11)]}[rows]
    x[:, 0] = y[:, 0] = 1
    wanted = cknna(x, y) if kind is CKNNA else (marks(x) & marks(y)).sum() / 600
    for scale, seed in [(1, 0), (3, 1), (0.1, 2)]:
        moved = np.float32(scale) * np.random.default_rng(seed).permutation(x, axis=1)
        assert_close(kind()(moved, y), wanted, 1e-6)
        assert_close(kind()(x, np.pad(moved, ((0, 0), (0, 4)))), 1, 1e-6)
