"""Scores in which 0 is what shuffled examples give."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import xarray
from cases import assert_close, captured_tokens, expected, gaussian, triple

import jdsim
from jdsim import CKA, DCKA, DRSA, RSA, Deconfounded, Measure, MutualKNN, Procrustes
from jdsim.selftest import reference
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
    threshold = np.sort(scores[1:], axis=0)[37]  # ⌈0.95 (39 + 1)⌉ is 38
    calibrated = np.maximum(0, (scores[0] - threshold) / (highest - threshold))
    return threshold, calibrated, (scores >= scores[0] - 1e-9).mean(0)


def beyond(x, y, *inputs, matrix=reference.gram):
    """The p-value of the product of the two U-centred residuals."""
    basis = np.array([reference.u_center(matrix(z)).ravel() for z in inputs]).T
    k, m = (reference.u_center(matrix(a)).ravel() for a in (x, y))
    a, b = (one - basis @ np.linalg.lstsq(basis, one)[0] for one in (k, m))
    h = (a * b).reshape(len(x), -1).sum(1)
    return scipy.stats.norm.sf(h.mean() / (2 * scipy.stats.sem(h)))


@pytest.mark.parametrize("measure", [CKA(), CKA(debiased=True), RSA(), MutualKNN()], ids=repr)
def test_against_float64(measure):
    result, scores = run(measure=measure), tables(measure)
    assert result.score.dims == ("x", "y")
    assert list(result.x) == list(XS)
    assert result.attrs["null"] == "permutation"
    assert_close(result.score, scores[0], 1e-4)
    for name, wanted in zip(["threshold", "calibrated", "pvalue"], by_formula(scores), strict=True):
        assert_close(result[name], wanted, 1e-4)
    assert (result.above_chance == (result.pvalue <= 0.05)).all()
    standard = (scores - scores.mean(0)) / scores.std(0)
    adjusted = (standard.max((1, 2))[:, None, None] >= standard[0] - 1e-9).mean(0)
    assert_close(result.adjusted_pvalue, adjusted, 1e-6)
    best = scores.max((1, 2))
    assert_close(result.summary, best[0], 1e-4)
    assert_close([result.summary_calibrated, result.summary_pvalue], by_formula(best)[1:], 1e-4)


def test_dcka_must_also_pass_the_test_of_its_residuals():
    result, scores = run(inputs=Z, measure=DCKA()), tables(DCKA())
    residuals = np.array([[beyond(x, y, Z) for y in YS.values()] for x in XS.values()])
    _, calibrated, shuffles = by_formula(scores)
    assert ((shuffles <= 0.05) & (residuals > 0.05)).any()
    assert_close(result.pvalue, np.maximum(shuffles, residuals), 1e-4)
    assert_close(result.calibrated, calibrated * (residuals <= 0.05), 1e-4)
    assert (result.adjusted_pvalue >= np.minimum(6 * residuals, 1) - 1e-3).all()
    assert result.summary_pvalue >= min(6 * residuals.min(), 1) - 1e-3


FOLLOWED, U, V, COMMON = gaussian(4, 60, 8, seed=11)


@pytest.mark.parametrize(
    "measure",
    [
        DCKA(debiased=True),
        pytest.param(DRSA(), marks=pytest.mark.slow),
        pytest.param(Deconfounded(CKA(debiased=True), directions=2), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_following_the_confounder_is_not_sharing_more(measure):
    x, y = FOLLOWED + U / 2, FOLLOWED + V / 2
    xs, ys = {"less": x, "more": x + COMMON}, {"less": y, "more": y + COMMON}
    result = run(xs, ys, inputs=FOLLOWED, measure=measure, match="layer")
    assert result.above_chance.values.tolist() == [False, True]
    if not isinstance(measure, Deconfounded):
        # U-centred squared distances are minus twice the U-centred Gram.
        assert result.pvalue[0] >= beyond(x, y, FOLLOWED) - 1e-4


@pytest.mark.slow
def test_residuals_of_several_confounders_and_of_groups():
    x, y, inputs = FOLLOWED + U / 2, FOLLOWED + V / 2, (FOLLOWED[:, :3], FOLLOWED[:, 3:])
    test = jdsim.permutation_test(x, y, jdsim.Confounders(*inputs), key=KEY, resamples=K)
    shuffles = (1 + (test.samples >= test.value).sum()) / (1 + K)
    assert shuffles < beyond(x, y, *inputs)
    assert_close(test.pvalue, beyond(x, y, *inputs), 1e-4)

    test = jdsim.permutation_test(x, y, FOLLOWED, key=KEY, resamples=K, groups=np.arange(60) // 3)
    means = (a.reshape(20, 3, -1).mean(1) for a in (x, y, FOLLOWED))
    assert_close(test.pvalue, beyond(*means), 1e-4)


@pytest.mark.slow
def test_a_measure_without_that_test_is_refused_where_both_sides_follow():
    x, y, measure = FOLLOWED + U / 2, FOLLOWED + V / 2, Deconfounded(Procrustes())
    with pytest.raises(ValueError, match=r"xs\['x'\] and ys\['y'\] both follow.*untrained"):
        run({"x": x}, {"noise": V, "y": y}, inputs=FOLLOWED, measure=measure)

    def pvalue(y):
        return jdsim.permutation_test(x, y, FOLLOWED, measure=measure, key=KEY, resamples=K).pvalue

    assert pvalue(U) == pytest.approx(1 / (1 + K))
    assert np.isnan(jax.jit(pvalue)(y))

    # Shuffling a layer that follows the confounder would change what is left of it.
    found = jdsim.permutation_test(V, y, FOLLOWED, measure=measure, key=KEY, resamples=K)
    assert_close(found.samples, [expected(measure, V[o], y, FOLLOWED) for o in ORDERS], 1e-3)


@pytest.mark.parametrize(
    "measure",
    [
        DCKA(debiased=True),
        pytest.param(Deconfounded(CKA(debiased=True), directions=2), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_a_debiased_value_is_shuffled_as_it_is(measure):
    # Reordering a prepared value is the same as reordering a layer along with its confounder.
    x, y = FOLLOWED + U / 2, FOLLOWED + V / 2
    found = jdsim.permutation_test(x, y, FOLLOWED, measure=measure, key=KEY, resamples=K)
    wanted = [expected(measure, x, y[order], FOLLOWED, FOLLOWED[order]) for order in ORDERS]
    assert_close(found.samples, wanted, 1e-4)


@pytest.mark.slow
def test_blocks_and_a_store_change_nothing(tmp_path):
    xs, ys = ({name: side[name] for name in ("relu", "noise")} for side in (XS, YS))
    wanted = by_formula(tables(CKA(), xs, ys))[0]
    assert_close(run(xs, ys, match="layer", store=tmp_path).threshold, np.diag(wanted), 1e-5)
    assert_close(run(xs, ys, memory="200kB", store=tmp_path).threshold, wanted, 1e-5)
    written = set(tmp_path.rglob("*"))
    assert_close(run(xs, ys, store=tmp_path).threshold, wanted, 1e-5)
    assert set(tmp_path.rglob("*")) == written
    assert_close(run(xs, None).threshold, by_formula(tables(CKA(), xs, xs))[0], 1e-5)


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
    wanted = by_formula(tables(DCKA(), xs, ys, own.get))[0]
    assert_close(np.maximum(result.threshold, result.score), np.maximum(wanted, result.score), 1e-5)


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
    assert_close(result.calibrated.item(), products[0] - np.sort(products[1:])[37], 1e-4)


@pytest.mark.slow
def test_groups_change_places_whole():
    groups = np.repeat(np.arange(12), 5)
    x, y = gaussian(2, 12, 24, seed=3)[:, groups] + gaussian(2, 60, 24, seed=4)
    assert run({0: x}, {0: y}).pvalue == 1 / (K + 1)
    grouped = run({0: x}, {0: y}, groups=groups)
    test = jdsim.permutation_test(x, y, measure=CKA(), key=KEY, resamples=K, groups=groups)
    assert grouped.calibrated == 0
    assert_close(grouped.pvalue.item(), test.pvalue, 1e-6)

    labelled = xarray.DataArray(y, {"sentence": groups}, ("sentence", "feature"))
    for carried in (labelled, 2 * captured_tokens(y, 5)):
        assert run({0: x}, {0: carried}).pvalue == grouped.pvalue
        assert run({0: x}, {0: carried}, groups=False).pvalue == 1 / (K + 1)
    with pytest.raises(ValueError, match="different groups"):
        run({0: captured_tokens(x, 4)}, {0: labelled})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 0.99}, "permutations is 39, but must be at least 99"),
        ({"permutations": 10**9}, "at most 1,000,000"),
        ({"level": 95}, "level is 95"),
        ({"summary": "median"}, "summary='median' is not known"),
        ({"summary": np.diag}, r"one real number, but gave float32 of shape \(2,\)"),
        ({"measure": DCKA()}, "inputs is None"),
        ({"groups": [1, 2]}, "one label a row"),
        ({"ys": {"short": Y[:50]}}, r"60 rows but ys\['short'\] has 50"),
        ({"memory": 1000}, "Raise memory"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        run(**options)
