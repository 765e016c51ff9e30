"""Outlying rows, massive features and large offsets, as language models have them."""

import jax
import numpy as np
import pytest
from cases import EPS, MEASURES, assert_close, assert_exact, cosines, expected, tolerance
from test_gradients import assert_matches_differences

import jdsim
from jdsim import (
    CCA,
    CKA,
    DCKA,
    RSA,
    Deconfounded,
    DistanceCorrelation,
    MutualKNN,
    Predictivity,
    Procrustes,
)
from jdsim.selftest import reference

OTHERS = [
    Procrustes(),
    CCA(),
    MutualKNN(),
    DistanceCorrelation(),
    DistanceCorrelation(debiased=True),
    Predictivity(ridge=1e-3),
    Deconfounded(Procrustes()),
]


def arrays(n=300, p=64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p)).astype("f4")
    y = x + rng.normal(size=x.shape).astype("f4")
    return x, y, (x[:, :8] + rng.normal(size=(n, 8))).astype("f4")


@pytest.mark.whole_grid
@pytest.mark.parametrize("measure", [CKA(debiased=True), DCKA(psd=False, debiased=True)], ids=repr)
@pytest.mark.slow
def test_one_huge_row_under_the_debiased_estimator(measure):
    x, y, z = arrays()
    for a in (x, y):
        a[0] *= 1e4
    assert_exact(measure, x, y, z)
    assert_exact(measure, x, arrays()[1], z)


@pytest.mark.slow
def test_its_gradient():
    x, y, z = arrays()
    x[0] *= 100
    assert_matches_differences(CKA(debiased=True), (x, y, z), 2e-3)


@pytest.mark.whole_grid
@pytest.mark.parametrize(
    ("measure", "step", "size"), [(RSA(), 2, 3e4), (CKA(kernel="rbf"), 20, 1e4)], ids=repr
)
@pytest.mark.slow
def test_a_massive_feature_in_some_rows(measure, step, size):
    x, y, z = arrays()
    for a in (x, y):
        a[::step, 0] += size
    assert_exact(measure, x, y, z)
    # The same in a direction that is no column's.
    rotation = np.linalg.qr(arrays(64)[0])[0]
    assert_exact(measure, x @ rotation, y @ rotation, z)


@pytest.mark.slow
def test_float64_offsets_are_taken_off_before_the_cast():
    x, y, z = arrays()
    far, wanted = np.float64(x) + 1e8, reference.cka(x, y)
    assert_close(jdsim.cka(far, y), wanted, 1e-5)
    assert_close(jdsim.sweep({0: far}, {0: y}, measure=CKA()), wanted, 1e-5)
    batches = [(far[:100], y[:100]), (far[100:], y[100:])]
    assert_close(jdsim.stream(batches, measure=CKA()), wanted, 1e-5)
    assert_close(jdsim.dcka(x, y, np.float64(z) - 1e9), reference.dcka(x, y, z), 1e-5)
    counts = (10 * x).astype(np.int32)
    assert_close(jdsim.cka(counts + 2**30, y), reference.cka(counts, y), 1e-5)
    assert_close(jdsim.gram(far), reference.gram(x), 1e-7)
    for call in (lambda: jdsim.rsa(far, y, distance="cosine"), lambda: MutualKNN()(far, y)):
        with pytest.raises(ValueError, match="Subtract the offset, or turn on jax_enable_x64"):
            call()


@pytest.mark.parametrize("row", [0, 150])
@pytest.mark.slow
def test_a_stream_with_a_huge_row(row):
    """The error of one draw depends on the order of the sums, so many are held to the limits."""
    errors = []
    for seed in range(15):
        x, y, z = arrays(seed=seed)
        for a in (x, y, z):
            a[row] *= 1000
        x[:, :8] *= 1.5
        usual = max(1e-5, EPS / min(reference.kept(a, z) for a in (x, y)) ** 2)
        errors.append(abs(jdsim.stream([(x, y, z)]).item() - reference.dcka(x, y, z)) / usual)
    assert np.median(errors) < 1
    assert np.max(errors) < 4


def massive_draws():
    for seed in range(24):
        rng = np.random.default_rng(seed)
        drawn = arrays(60, 20, seed)
        rows = rng.choice(60, rng.choice([1, 2, 6, 30]), replace=False)
        size = np.float32(10 ** rng.uniform(2, 4))
        for a in drawn[: rng.integers(1, 3)]:
            match seed % 3:
                case 0:
                    a[rows] *= size
                case 1:
                    a[rows, rng.integers(20)] += size
                case 2:
                    a[:, rng.integers(20)] *= size
        yield seed, drawn


def bound(measure, x):
    """As docs/limits.md states them."""
    if isinstance(measure, Predictivity):
        return max(1e-5, EPS * np.linalg.cond(reference.centered(x)))
    # Directions under 1e-3 of the strongest are lost, and Procrustes adds up such strengths.
    return 20**0.5 * 1e-3 if isinstance(measure, Deconfounded) else tolerance(measure)


@pytest.mark.parametrize("measure", MEASURES + OTHERS, ids=repr)
@pytest.mark.slow
def test_seeded_draws(measure):
    score = jax.jit(measure)
    for seed, (x, y, z) in massive_draws():
        error = abs(score(x, y, z) - expected(measure, x, y, z))
        assert error <= bound(measure, x), (seed, error)


@pytest.mark.slow
def test_deconfounding_beside_a_massive_feature():
    x, y, z = arrays(200, 20)
    measure, shared = Deconfounded(CCA()), x[:, 0].copy()
    x[:, 0] = y[:, 0] = 100 * shared
    assert_exact(measure, x, y, z)
    dead = x * np.float32([1] * 4 + [1e-9] * 16)
    assert np.isfinite(measure(dead, y, z))
    x[:, 0] = y[:, 0] = 3000 * shared
    with pytest.raises(ValueError, match=r"a feature of x is .* Standardise"):
        measure(x, y, z)
    assert np.isnan(jax.jit(measure)(x, y, z))
    assert_exact(Deconfounded(Procrustes()), x, y, z)
    assert_exact(Deconfounded(CCA(variance=0.99), max_ratio=1e4), x, y, z)


@pytest.mark.slow
def test_one_huge_row_in_a_table_of_dense_matrices():
    x, y, z = arrays(1500, 1500)
    for a in (x, y):
        a[0] = 1e4 * z[0, 0] * np.sign(a[1])
    scores = jdsim.sweep({0: x, 1: y, 2: x + y}, measure=CKA())
    assert_close(scores, cosines(CKA(), [x, y, x + y]), 3e-6)
