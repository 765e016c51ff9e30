"""Diagnostics, intervals and permutation tests for one pair, against the float64 reference."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
import scipy.stats
from cases import (
    assert_close,
    expected,
    gaussian,
    half_sample,
    largest_array,
    networks,
    tolerance,
    triple,
)
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist, squareform

from jdsim import CKA, DCKA, DRSA, RSA, diagnose, interval, permutation_test
from jdsim.selftest import reference

KEY = jax.random.key(0)
N = 41
NARROW = triple(N, 6, 6, 4)
WIDE = triple(N, 50, 50, 44)
GRAMS = [reference.gram(a).astype(np.float32) for a in NARROW]
UPPER_DISTANCES = [np.triu(squareform(pdist(a))).astype(np.float32) for a in NARROW]
CASES = {
    "CKA of factors": (CKA(debiased=True), NARROW),
    "CKA, wide": (CKA(), WIDE),
    "dCKA, own inputs": (DCKA(psd=False), (*NARROW, NARROW[2] ** 2)),
    "dCKA, wide": (DCKA(), WIDE),
    "CKA, RBF": (CKA(kernel="rbf"), WIDE),
    "CKA, precomputed": (CKA(kernel="precomputed"), GRAMS),
    "RSA": (RSA(), NARROW),
    "dRSA, wide": (DRSA(), WIDE),
    "dRSA, precomputed": (DRSA(distance="precomputed", correlation="pearson"), UPPER_DISTANCES),
}


def take(measure, array, rows):
    if getattr(measure, "distance", None) == "precomputed":
        array = array + array.T
    is_square = "precomputed" in vars(measure).values()
    return array[np.ix_(rows, rows)] if is_square else array[rows]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_interval(case):
    measure, data = CASES[case]
    result = interval(*data, measure=measure, key=KEY, resamples=10, level=0.8)
    halves = [half_sample(KEY, index, N) for index in range(10)]
    samples = np.array([expected(measure, *(take(measure, a, h) for a in data)) for h in halves])
    value = expected(measure, *data)
    reach = scipy.stats.t(5).ppf(0.9) * np.sqrt(np.mean((samples[::2] - samples[1::2]) ** 2) / 4)
    assert_close(result.samples, samples, 5 * tolerance(measure))
    ends = result.value, result.low, result.high
    assert_close(ends, [value, value - reach, value + reach], 5 * tolerance(measure))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_permutation_test_shuffles_y_alone(case):
    measure, (x, y, *confounders) = CASES[case]
    result = permutation_test(x, y, *confounders, measure=measure, key=KEY, resamples=19)
    orders = [np.asarray(jax.random.permutation(jax.random.fold_in(KEY, i), N)) for i in range(19)]
    samples = np.array([expected(measure, x, take(measure, y, o), *confounders) for o in orders])
    value = expected(measure, x, y, *confounders)
    assert_close([result.value, *result.samples], [value, *samples], 2 * tolerance(measure))
    shuffles = (1 + np.sum(samples >= value)) / 20
    assert result.pvalue >= shuffles - 1e-7
    assert measure.deconfounded or result.pvalue == pytest.approx(shuffles)


def test_a_p_value_is_never_zero_and_prints_well():
    x = NARROW[0]
    result = permutation_test(x, x, measure=RSA(), key=KEY, resamples=19)
    assert repr(result) == "PermutationTest(value=1, pvalue=0.05)"


def test_broad_factors_are_reordered_as_matrices():
    # Narrower than tall, yet their product costs more than moving every entry of a Gram.
    x, y, _ = networks(gaussian(160, 8), 150, 150)
    order = np.asarray(jax.random.permutation(jax.random.fold_in(KEY, 0), 160))
    result = permutation_test(x, y, measure=CKA(), key=KEY, resamples=19)
    assert_close(result.samples[0], reference.cka(x, y[order]), 1e-5)


def test_tied_orders_count():
    x, y = np.array([0, 0, 0, 1, 1, 1]) / 3, np.array([0.7, 0.1, 0.3, 0.9, 1.3, 1.1])
    scores = [reference.cka(x, order) for order in itertools.permutations(y)]
    exact = np.mean(np.array(scores) > reference.cka(x, y) - 1e-12)
    assert_close(
        permutation_test(x, y, measure=CKA(), key=KEY, resamples=4000).pvalue, exact, 0.015
    )


def test_false_positives_where_a_reordered_prepared_value_would_fail():
    def rejects(key):
        inputs, x, y = jax.random.normal(key, (3, 20, 64))
        test = permutation_test(x, y, inputs, key=key, resamples=19)
        return (test.samples >= test.value).sum() < 4

    rejections = int(jax.lax.map(rejects, jax.random.split(KEY, 200)).sum())
    assert scipy.stats.binomtest(rejections, 200, 0.2).pvalue > 0.001


@pytest.mark.slow
def test_intervals_cover():
    def one(key):
        common, *own = jax.random.normal(key, (3, 100, 4))
        return interval(*(common + a for a in own), measure=CKA(), key=key, resamples=20, level=0.8)

    results = jax.lax.map(one, jax.random.split(KEY, 400))
    target = np.mean([reference.cka(c + a, c + b) for c, a, b in gaussian(2000, 3, 100, 4)])
    assert 0.74 < np.mean((results.low <= target) & (target <= results.high)) < 0.88


def test_keys_decide_and_budgets_do_not():
    def samples(key, **options):
        return permutation_test(
            *WIDE, measure=DCKA(psd=False), key=key, resamples=19, **options
        ).samples

    first = samples(KEY)
    assert (first == samples(jax.random.PRNGKey(0))).all()
    assert (first != samples(jax.random.key(1))).all()

    small, large = (
        jax.jit(partial(samples, memory=m)).lower(KEY).compile() for m in ("512KiB", None)
    )
    assert_close(small(KEY), first, 1e-6)
    scratch = [program.memory_analysis().temp_size_in_bytes for program in (small, large)]
    assert 2 * scratch[0] < scratch[1]


def test_prepared_inputs():
    x, y, inputs = WIDE
    prepared = DRSA().prepare_inputs(inputs)
    result = permutation_test(x, y, prepared, measure=DRSA(), key=KEY, resamples=19)
    assert_close(result.value, reference.drsa(x, y, inputs), 1e-4)
    assert_close(diagnose(x, prepared, measure=DRSA()).alpha, fit(DRSA(), x, inputs)["alpha"], 1e-5)


@pytest.mark.parametrize("bad", [np.ones((N, 50)), WIDE[0] * np.nan], ids=["constant", "NaN"])
def test_undefined_stays_nan(bad):
    _, y, inputs = WIDE
    results = (
        interval(bad, y, inputs, key=KEY, resamples=10, level=0.8),
        permutation_test(bad, y, inputs, key=KEY, resamples=19),
        diagnose(bad, inputs),
    )
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(results))


def test_a_constant_half_gives_no_interval():
    x = np.zeros((N, 50), np.float32)
    x[0] = WIDE[0][0]
    result = interval(x, WIDE[1], measure=CKA(), key=KEY, resamples=10)
    assert_close(result.value, reference.cka(x, WIDE[1]), 1e-5)
    assert np.isnan([result.low, result.high]).all()


def test_scale_and_offset_change_nothing():
    x, y, inputs = WIDE
    plain, hard = (
        jax.tree.leaves((interval(a, y, z, key=KEY, resamples=10), diagnose(a, z).alpha))
        for a, z in ((x, inputs), (x * 1e25, (inputs + 100) * 1e-25))
    )
    assert_close(np.hstack(hard), np.hstack(plain), 1e-4)


def test_an_interval_stays_in_range():
    x, _, inputs = WIDE
    y = x.copy()
    y[0] += 1
    result = interval(x, y, inputs, key=KEY, resamples=10, level=0.9999)
    assert result.low < result.value < result.high == 1


def fit(measure, x, inputs):
    """The diagnosis by least squares on explicit columns."""
    upper = np.triu_indices(len(x), 1)
    if isinstance(measure, DRSA):
        k, k0 = (d / d.mean() for d in map(reference.triangle, (x, inputs)))
    else:
        k, k0 = (g / np.trace(g) for g in (reference.gram(a, measure.kernel) for a in (x, inputs)))
    size = np.linalg.norm(k)
    squares = np.linalg.eigvalsh(reference.center(squareform(k) if k.ndim == 1 else k)) ** 2
    if getattr(measure, "debiased", False):
        k, k0 = map(reference.u_center, (k, k0))
    intercept = measure.intercept and getattr(measure, "kernel", None) != "linear"
    total = np.sum((k - k.mean() * intercept) ** 2)
    powers = [np.arange(1 - intercept, degree + 1) for degree in (1, 2, 3)]
    scale = np.abs(k0).max()
    fits = [np.linalg.lstsq((k0.reshape(-1, 1) / scale) ** p, k.ravel()) for p in powers]
    left = np.array([f[1][0] for f in fits]) / total
    rest = reference.deconfound(k, k0, intercept)
    if isinstance(measure, DRSA):
        series, compared, dropped = rest, rest - rest.mean(), 0
    else:
        values = np.linalg.eigvalsh(rest)
        dropped = measure.psd * -values[values < 0].sum() / np.abs(values).sum()
        series = rest[upper]
        compared = reference.center(reference.project_psd(rest) if measure.psd else rest)
    return {
        "alpha": fits[0][0][-1] / scale,
        "r2": 1 - left[0],
        "polynomial_r2": 1 - left,
        "bic": k.size * np.log(left) + np.log(k.size) * np.array([len(p) for p in powers]),
        "kept": np.linalg.norm(compared) / size,
        "dropped_mass": dropped,
        "top_share": squares.max() / squares.sum(),
        "durbin_watson": np.sum(np.diff(series) ** 2) / np.sum(series**2),
    }


@pytest.mark.parametrize(
    ("measure", "data"),
    [
        (DCKA(), NARROW),
        (DCKA(), WIDE),
        (DCKA(kernel="rbf", intercept=False), WIDE),
        (DCKA(psd=False, debiased=True), NARROW),
        (DCKA(kernel="rbf"), WIDE),
        (DRSA(), WIDE),
        (DRSA(intercept=False), triple(40, 6, 6, 4)),
    ],
    ids=lambda value: repr(value) if callable(value) else value[0].shape[1],
)
def test_diagnose(measure, data):
    x, _, inputs = data
    result = diagnose(x, inputs, measure=measure)
    for name, wanted in fit(measure, x, inputs).items():
        atol = 0.02 if name == "bic" else 1e-5
        assert_allclose(getattr(result, name), wanted, rtol=1e-5, atol=atol, err_msg=name)
    assert "residual" not in repr(result)


@pytest.mark.parametrize("measure", [DCKA(), DCKA(psd=False, debiased=True)], ids=repr)
def test_narrow_layers_are_diagnosed_without_a_square_array(measure, monkeypatch):
    assert largest_array(partial(diagnose, measure=measure), *[(50_000, 8)] * 2) < 2**23
    # The sample of rows would otherwise begin at a size where the reference takes long.
    monkeypatch.setattr("jdsim.stats.diagnostics._BUILT_ENTRIES", 200 * 400)
    x, _, inputs = triple(400)
    result = diagnose(x, inputs, measure=measure)
    for name, wanted in fit(measure, x, inputs).items():
        is_estimated = name in ("polynomial_r2", "bic", "durbin_watson")
        assert_allclose(
            getattr(result, name), wanted, rtol=0.02 if is_estimated else 1e-5, err_msg=name
        )


def test_diagnose_says_when_little_is_left():
    inputs = WIDE[2]
    nearly = np.hstack([inputs, 0.03 * networks(inputs, 6)[0]])
    result = diagnose(nearly, inputs)
    assert_close(result.kept, reference.kept(nearly, inputs), 1e-6)
    assert "Almost no residual" in repr(result)

    same = diagnose(np.pad(inputs, ((0, 0), (0, 6))), inputs)
    assert_close([same.alpha, same.r2, same.kept], [1, 1, 0], 1e-5)
    assert np.isnan([same.dropped_mass, same.durbin_watson, *same.bic]).all()


@pytest.mark.parametrize("inputs", [np.ones((N, 4)), np.eye(2, 4)[np.arange(N) % 2]])
def test_inputs_with_few_values_have_no_higher_terms(inputs):
    result = diagnose(NARROW[0], inputs, measure=DRSA(intercept=False))
    k, k0 = map(reference.triangle, (NARROW[0], inputs))
    assert_close(result.polynomial_r2, k[k0 > 0].sum() ** 2 / max(1, sum(k0 > 0)) / (k @ k), 1e-5)
    assert np.argmin(result.bic) == 0


X, Y, Z = NARROW
HUGE = np.broadcast_to(np.float32(1), (500_000, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: interval(X, Y, key=KEY), "use CKA()"),
        (lambda: interval(X, Y[1:], Z, key=KEY), "y has 40 rows but inputs has 41"),
        (lambda: interval(X[:9], Y[:9], Z[:9], key=KEY), "at least 10, but x has 9"),
        (lambda: interval(X, Y, Z, key=KEY, resamples=8), "at least 10"),
        (lambda: interval(X, Y, Z, key=KEY, resamples=11), "even"),
        (lambda: interval(X, Y, Z, key=KEY, level=95), "between 0 and 1"),
        (lambda: interval(X, Y, Z, key=0), "jax.random.key"),
        (lambda: interval(X, Y, Z, key=KEY, measure="cka"), "an object such as"),
        (lambda: interval(X, Y, Z, key=KEY, memory=1000), "Raise memory"),
        (lambda: interval(X, Y, DRSA().prepare_inputs(Z), measure=DRSA(), key=KEY), "raw array"),
        (lambda: interval(HUGE, HUGE, measure=RSA(), key=KEY), "GiB"),
        (lambda: permutation_test(X, Y, Z, key=KEY, resamples=18), "at least 19"),
        (lambda: permutation_test(X, Y, Z, key=KEY, resamples=99.0), "whole number"),
        (lambda: permutation_test(X, Y, Z, key=KEY, resamples=10**9), "at most 1,000,000"),
        (lambda: permutation_test(X[:3], Y[:3], Z[:3], key=KEY), "4 rows"),
        (
            lambda: permutation_test(X, Y, DCKA().prepare_inputs(Z, mask=X[:, 0] > 0), key=KEY),
            "mask",
        ),
        (lambda: diagnose(X, Z, measure=CKA()), "no regression"),
        (lambda: diagnose(HUGE, HUGE, measure=DRSA()), "a sample of the rows"),
        (lambda: diagnose(*WIDE[:2], measure=DCKA(max_bytes=5e4)), "raise memory and the"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
