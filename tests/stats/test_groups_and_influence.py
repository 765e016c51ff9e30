"""Statistics for rows that come in groups, and each row's influence."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np
import pandas
import pytest
import scipy.stats
from cases import assert_close, expected, triple

from jdsim import (
    CCA,
    CKA,
    DCKA,
    RSA,
    Confounders,
    Deconfounded,
    Measure,
    Procrustes,
    influence,
    interval,
    permutation_test,
    sweep,
)
from jdsim.selftest import reference
from jdsim.stats import sweep_intervals

KEY = jax.random.key(0)
X, Y, Z = triple()
EQUAL = np.arange(60) % 10
UNEQUAL = np.random.default_rng(0).permutation(np.repeat(np.arange(15), [2, 4, 6] * 5))


@dataclass(frozen=True, kw_only=True)
class Spy(Measure):
    """Notes which rows of y are scored, if y is each row's number."""

    seen: ClassVar[list] = []

    def embed(self, x):
        return x[:, 0]

    def score(self, a, b):
        jax.debug.callback(lambda rows: self.seen.append(np.int32(rows)), b)
        return a @ b


def drawn_rows(statistic, labels, resamples):
    """The rows of each draw, told apart by their scores, since callbacks come in any order."""
    Spy.seen.clear()
    rows, options = np.arange(60.0), {"key": KEY, "resamples": resamples, "groups": labels}
    samples = statistic(np.sqrt(rows), rows, measure=Spy(), **options).samples
    jax.effects_barrier()
    is_half = statistic is interval

    def score(taken):
        return np.sqrt(taken if is_half else rows) @ taken

    return [min(Spy.seen, key=lambda taken: abs(score(taken) - sample)) for sample in samples]


@pytest.mark.parametrize("labels", [EQUAL, UNEQUAL, np.char.add("s", EQUAL.astype(str))])
@pytest.mark.slow
def test_draws_keep_groups_whole(labels):
    halves = drawn_rows(interval, labels, 10)
    for first, second in zip(halves[::2], halves[1::2], strict=True):
        assert len(set(first)) == len(set(second)) >= 27
        assert not set(labels[first]) & set(labels[second])
    for order in drawn_rows(permutation_test, labels, 19):
        assert sorted(order) == list(range(60)) != list(order)
        for label in set(labels):
            taken = order[labels == label]
            assert list(taken) == list(np.flatnonzero(labels == labels[taken[0]]))


def tokens(key, labels, count):
    """Arrays whose rows correlate by 0.5 within a group."""
    shared, own = jax.random.normal(key, (2, count, 60, 4))
    return shared[:, labels] + own


@pytest.mark.parametrize("labels", [EQUAL, UNEQUAL], ids=["equal", "unequal"])
@pytest.mark.slow
def test_false_positives(labels):
    def rejects(key, groups):
        options = {"measure": CKA(), "key": key, "resamples": 19, "groups": groups}
        return permutation_test(*tokens(key, labels, 2), **options).pvalue <= 0.1 + 1e-6

    keys = jax.random.split(KEY, 400)
    count = int(jax.lax.map(lambda key: rejects(key, labels), keys).sum())
    assert scipy.stats.binomtest(count, 400, 0.1).pvalue > 0.001
    assert jax.lax.map(lambda key: rejects(key, None), keys).mean() > 0.4


@pytest.mark.slow
def test_an_interval_and_a_sweep_draw_the_same_groups():
    options = {"measure": CKA(), "key": KEY, "resamples": 10, "groups": EQUAL}
    rows = drawn_rows(interval, EQUAL, 10)
    samples = np.array([reference.cka(X[half], Y[half]) for half in rows])
    error = np.sqrt(np.mean((samples[::2] - samples[1::2]) ** 2)) / 2
    low = reference.cka(X, Y) - scipy.stats.t(1 / (1 / 5 + 1 / 9)).ppf(0.975) * error
    assert_close(interval(X, Y, **options).low, low, 1e-5)
    assert_close(sweep_intervals(sweep({0: X}, {0: Y}, **options) - 0).low, low, 1e-5)


def weighted_score(measure, weights, *arrays):
    """Rows and their negatives have a mean of zero, so these keep the weighted moments."""
    rows = [
        np.sqrt(weights)[:, None] * (a - np.average(a, 0, weights)) for a in map(np.float64, arrays)
    ]
    x, y, *members = (np.vstack([a, -a]) for a in rows)
    return expected(measure, x, y, Confounders(*members))


@pytest.mark.parametrize("measure", [CKA(), DCKA(), CCA(), Deconfounded(Procrustes())], ids=repr)
@pytest.mark.slow
def test_influence_is_the_derivative_by_a_rows_weight(measure):
    arrays = X + 100, Y, Z, Z[:, :2] ** 2
    effects = influence(*arrays[:2], Confounders(*arrays[2:]), measure=measure)
    for row in (0, 17, 59):
        step = 1e-5 * (np.arange(60) == row)
        up, down = (weighted_score(measure, 1 + s, *arrays) for s in (step, -step))
        assert_close(effects[row], (up - down) / 2e-5, 1e-5)
    assert_close(effects.sum(), 0, 1e-5)


def test_influence_keeps_labels_and_sums_over_groups():
    effects, names = np.float64(influence(X, Y, Z)), [f"row{i}" for i in range(60)]
    labelled = influence(X, pandas.DataFrame(Y, pandas.Index(names, name="id")), Z)
    assert list(labelled.id) == names
    assert_close(labelled, effects, 1e-7)
    assert isinstance(influence(pandas.DataFrame(X), Y, Z), jax.Array)
    grouped = influence(X, Y, Z, groups=[f"g{9 - label}" for label in EQUAL])
    assert list(grouped.group) == [f"g{9 - label}" for label in range(10)]
    assert_close(grouped, np.bincount(EQUAL, effects), 1e-6)


def test_an_interval_from_influence():
    effects = np.float64(influence(X, Y, Z))
    for labels in (None, EQUAL):
        sums = effects if labels is None else np.bincount(labels, effects)
        reach = scipy.stats.t(len(sums) - 1).ppf(0.975) * sums.std(ddof=1) * len(sums) ** 0.5
        result = interval(X, Y, Z, method="influence", groups=labels)
        assert_close(
            [result.low, result.high], reference.dcka(X, Y, Z) + np.array([-reach, reach]), 1e-5
        )
    for bad in (0 * X, X * np.nan):
        assert np.isnan(influence(bad, Y, Z)).all()
    assert np.isnan(influence(X, Y, Z * np.nan)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: interval(X, Y, Z, key=KEY, groups=EQUAL[1:]), "one label a row"),
        (lambda: interval(X, Y, Z, key=KEY, groups=EQUAL // 3), "about 8 groups"),
        (
            lambda: interval(X, Y, Z, key=KEY, groups=np.where(EQUAL, EQUAL, np.nan)),
            "missing label",
        ),
        (lambda: interval(X, Y, Z), "jax.random.key"),
        (
            lambda: permutation_test(X, Y, Z, key=KEY, groups=np.sqrt(np.arange(60)) // 1),
            "equal size",
        ),
        (lambda: sweep({0: X}, inputs=Z, groups=EQUAL), "groups has no effect"),
        (lambda: influence(X, Y, measure=RSA(correlation="pearson")), "method='halves'"),
        (lambda: influence(X, Y, DCKA().prepare_inputs(Z)), "Pass it raw"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
