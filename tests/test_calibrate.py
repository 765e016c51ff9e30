"""Scores in which 0 is what shuffled examples give."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from cases import assert_close, expected, gaussian, triple

import jdsim
from jdsim import CKA, DCKA, RSA, Measure, MutualKNN
from jdsim.stats import calibrate

KEY, K = jax.random.key(0), 39
X, Y, Z = triple()
XS = {"relu": X, "noise": gaussian(60, 24, seed=5), "weak": gaussian(60, 20, seed=6) + X}
YS = {"relu": Y, "noise": gaussian(60, 24, seed=7)}
ORDERS = [np.asarray(jax.random.permutation(jax.random.fold_in(KEY, i), 60)) for i in range(K)]


def run(xs=XS, ys=YS, **options):
    return calibrate(xs, ys, **{"measure": CKA(), "key": KEY, "permutations": K} | options)


def tables(measure, xs=XS, ys=YS, inputs=lambda name: Z):
    """The float64 table of the real order, and then of each shuffled one."""
    return np.array(
        [
            [
                [expected(measure, x, y[order], Z, inputs(j)) for j, y in ys.items()]
                for x in xs.values()
            ]
            for order in [np.arange(60), *ORDERS]
        ]
    )


def by_formula(scores, highest=1):
    threshold = np.sort(scores, axis=0)[37]  # the 38th of 40
    calibrated = np.maximum(0, (scores[0] - threshold) / (highest - threshold))
    return threshold, calibrated, (scores >= scores[0] - 1e-9).mean(0)


@pytest.mark.parametrize(
    "measure", [CKA(), CKA(debiased=True), DCKA(), RSA(), MutualKNN()], ids=repr
)
def test_against_float64(measure):
    result, scores = run(inputs=Z, measure=measure), tables(measure)
    assert result.score.dims == ("x", "y")
    assert list(result.x) == list(XS)
    assert result.attrs["null"] == "permutation"
    assert_close(result.score, scores[0], 1e-4)
    for name, wanted in zip(["threshold", "calibrated", "pvalue"], by_formula(scores), strict=True):
        assert_close(result[name], wanted, 1e-4)
    standard = (scores - scores.mean(0)) / scores.std(0)
    adjusted = (standard.max((1, 2))[:, None, None] >= standard[0] - 1e-9).mean(0)
    assert_close(result.adjusted_pvalue, adjusted, 1e-6)
    best = scores.max((1, 2))
    assert_close(result.summary, best[0], 1e-4)
    assert_close([result.summary_calibrated, result.summary_pvalue], by_formula(best)[1:], 1e-4)


def test_summaries():
    scores = tables(CKA())
    # A sum of two cells is at most 2.
    for summary, function, highest in [("mean", np.mean, 1), (np.trace, np.trace, 2)]:
        result, values = run(summary=summary), np.array(list(map(function, scores)))
        found = [result.summary, result.summary_calibrated, result.summary_pvalue]
        assert_close(found, [values[0], *by_formula(values, highest)[1:]], 1e-5)
    spreads = scores.std((1, 2))
    assert_close(run(summary=np.std).summary_calibrated, spreads[0] - by_formula(spreads)[0], 1e-5)


def test_an_undefined_layer_spoils_only_its_own_cells(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"NaN, for xs\['weak'\]\."):
        result = run(XS | {"weak": 0 * X})
    scores = tables(CKA())[:, :2]
    assert result.sel(x="weak")[["score", "calibrated", "pvalue"]].to_dataarray().isnull().all()
    assert_close(result.calibrated[:2], by_formula(scores)[1], 1e-5)
    assert_close(result.summary_calibrated, by_formula(scores.max((1, 2)))[1], 1e-5)
    result.to_netcdf(tmp_path / "result.nc")
    xarray.testing.assert_allclose(xarray.load_dataset(tmp_path / "result.nc"), result)


def test_nested_models_keep_their_labels():
    nested = {"a": {"first": XS["relu"], "last": XS["noise"]}, "b": {"first": XS["weak"]}}
    result, wanted = run(nested), by_formula(tables(CKA()))[1]
    assert result.calibrated.dims == ("x_model", "x_layer", "y")
    assert_close(result.calibrated.values.reshape(4, 2)[:3], wanted, 1e-5)
    assert result.calibrated.sel(x_model="b", x_layer="last").isnull().all()


@pytest.mark.slow
def test_wide_layers_and_confounders_of_their_own():
    xs, ys = {0: X, 1: gaussian(60, 400, seed=1)}, {0: Y, 1: gaussian(60, 90, seed=2)}
    assert_close(run(xs, ys).threshold, by_formula(tables(CKA(), xs, ys))[0], 1e-5)
    own = {0: Z, 1: Z**2}
    result = run(xs, ys, inputs=Z, inputs_y=own, measure=DCKA())
    assert_close(result.threshold, by_formula(tables(DCKA(), xs, ys, own.get))[0], 1e-5)


@pytest.mark.slow
def test_a_users_measure_with_no_highest_score():
    @dataclass(frozen=True)
    class Product(Measure):
        def embed(self, x):
            return x[:, 0]

        def score(self, a, b):
            return jnp.sum(a * b)

    products = np.array([X[:, 0] @ X[order, 0] for order in [np.arange(60), *ORDERS]])
    result = run({0: X}, {0: X}, measure=Product())
    assert_close(result.calibrated.item(), products[0] - np.sort(products)[37], 1e-4)


@pytest.mark.slow
def test_groups_change_places_whole():
    groups = np.repeat(np.arange(12), 5)
    x, y = gaussian(2, 12, 24, seed=3)[:, groups] + gaussian(2, 60, 24, seed=4)
    assert run({0: x}, {0: y}).pvalue == 1 / (K + 1)
    grouped = run({0: x}, {0: y}, groups=groups)
    test = jdsim.permutation_test(x, y, measure=CKA(), key=KEY, resamples=K, groups=groups)
    assert grouped.calibrated == 0
    assert_close(grouped.pvalue.item(), test.pvalue, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 0.99}, "permutations is 39, but level=0.99 needs at least 99"),
        ({"level": 95}, "level is 95"),
        ({"summary": "median"}, "summary='median' is not known"),
        ({"summary": np.diag}, r"one real number, but gave float32 of shape \(2,\)"),
        ({"measure": DCKA()}, "inputs is None"),
        ({"groups": [1, 2]}, "one label a row"),
        ({"ys": {"short": Y[:50]}}, r"60 rows but ys\['short'\] has 50"),
        ({"measure": CKA(max_bytes=20_000)}, "holding 3 layers on 60 rows would need"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        run(**options)
