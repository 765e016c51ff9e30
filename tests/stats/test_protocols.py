"""The paper's four evaluations, on cases small enough to work out on paper."""

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import xarray
from numpy import nan
from numpy.testing import assert_allclose

from jdsim.stats import (
    consistency,
    detection,
    domain_similarity,
    out_of_distribution,
    transfer,
)

KEY = jax.random.key(0)


def labelled(values, **coords):
    return xarray.DataArray(np.array(values), coords, list(coords), name="DCKA", attrs={"n": 9})


def test_detection():
    real = labelled(
        [[[0.9, 0.5], [0.48, 0.1]], [[0.25, nan], [0.3, 0.2]], [[0.9, 0.9], [0.9, 0.9]]],
        layer=["b10", "b2", "dead"],
        x_model=[0, 1],
        y_model=[0, 1],
    )
    null = labelled(
        [[nan, 0.25, 0.1], [nan, nan, 0.5], [0.3, 0.25, 0.3]],
        seed=[0, 1, 2],
        layer=["dead", "b2", "b10"],
    )
    result = detection(real, null)
    assert list(result.layer) == ["b10", "b2", "dead"]
    # 97.5% of the way through (0.1, 0.3, 0.5) is 0.49. The tie with 0.25 is not above it.
    assert_allclose(result.bound, [0.49, 0.25, nan])
    assert_allclose(result.share, [1 / 2, 1 / 3, nan])
    assert_allclose(result.standard_error, [1 / 4, np.sqrt(2 / 27), nan])
    assert list(result["count"]) == [4, 3, 0]
    assert_allclose(detection(real, null, level=0.5).bound[0], 0.4)


@pytest.mark.parametrize("level", [0.95, 0.5])
def test_detection_by_a_bound_on_the_mean(level):
    scores = [0.1, 0.2, 0.3, 0.4, 0.5, 0.9]
    null = labelled([[*scores, nan], [0.3] + 6 * [nan]], layer=["a", "lone"], seed=range(7))
    real = labelled(2 * [[0.45, 0.6, 0.7, 0.95]], layer=["a", "lone"], seed=range(4))
    result = detection(real, null, level=level, bound="mean")
    _, upper = scipy.stats.norm.interval(level, np.mean(scores), scipy.stats.sem(scores))
    assert_allclose(result.bound, [upper, nan])
    assert_allclose(result.share, [{0.95: 2 / 4, 0.5: 3 / 4}[level], nan])


def test_consistency():
    # Two domains 0.1 apart have a standard error of 0.05, so means must differ by over 0.196.
    repeats = [
        [[0.9, 0.8, nan], [0.7, 0.6, nan], [0.51, 0.41, nan]],  # by 0.2, then by 0.19
        [[0.9, 0.8, 0.0], [0.6, 0.5, nan], [0.6, 0.5, 0.9]],  # by 0.3, then not at all
        [[0.5, 0.5, 0.5], [0.5, 0.5, 0.5], [0.1, nan, nan]],  # a tie, then one domain alone
    ]
    scores = labelled([repeats], layer=["a"], seed=[0, 1, 2], std=[0.1, 0.2, 0.3], kind=list("uvw"))
    result = consistency(scores, noise="std", domain="kind")
    assert result.share.dims == ("std", "layer")
    assert list(result["std"]) == [0.1, 0.2]
    assert_allclose(result.share, [[2 / 3], [0]])
    assert_allclose(result.standard_error, [[np.sqrt(2 / 27)], [0]])
    assert_allclose(result["count"], [[3], [2]])
    alone = consistency(scores.isel(seed=2), noise="std", domain="kind")
    assert_allclose(alone.share, [[0], [nan]])


# Against the order (4, 3, 2, 1): the scores, Spearman's ρ and Kendall's τ-b.
RANKED = [
    ([0.9, 0.7, 0.8, 0.1], 1 - 6 * 2 / 60, 4 / 6),
    ([0.9, 0.5, 0.5, 0.1], 4.5 / np.sqrt(5 * 4.5), 5 / np.sqrt(6 * 5)),
    ([0.1, nan, 0.3, 0.2], -1 / 2, -1 / 3),
    ([0.5, 0.5, 0.5, 0.5], nan, nan),
    ([0.9, nan, nan, 0.1], nan, nan),
    ([nan, nan, nan, nan], nan, nan),
]
SCORES, SPEARMAN, KENDALL = map(np.array, zip(*RANKED, strict=True))


def assert_correlations(result, sign=1):
    for name, values in (("spearman", SPEARMAN[:3]), ("kendall", KENDALL[:3])):
        assert_allclose(result[name], sign * values.mean())
        assert_allclose(result[f"{name}_standard_error"], scipy.stats.sem(values))
    assert result["count"] == 3


def test_transfer():
    scores = labelled(SCORES.reshape(3, 2, 4), layer=[1, 2, 3], seed=[0, 1], domain=list("abcd"))
    similarity = {"d": 0.1, "unused": 0.9, "b": 0.3, "a": 0.4, "c": 0.2}
    results = {name: xarray.Dataset({"cross_entropy": v}) for name, v in similarity.items()}
    array = labelled(list(similarity.values()), domain=list(similarity))
    for given in (similarity, results, array, array.to_dataset(name="cross_entropy")):
        assert_correlations(transfer(scores, given))


def test_out_of_distribution():
    models = ["a", "b", "best", "c", "d"]
    scores = labelled(np.insert(SCORES, 2, 1, axis=1), layer=range(6), model=models)
    # In fog the gaps grow from a to d, though a beats the reference. In snow they shrink.
    accuracy = labelled(
        [[0.81, 0.78, 0.8, 0.7, 0.6], [0.1, 0.2, 0.9, 0.3, 0.4]], kind=["fog", "snow"], model=models
    )
    pairs = scores.rename(model="x_model").expand_dims(y_model=models)
    pairs = pairs.where(pairs.y_model == "best", 0.5)
    for given in (scores, scores.drop_sel(model="best"), scores.rename(model="x_model"), pairs):
        result = out_of_distribution(given, accuracy.sortby("model", ascending=False))
        assert result.reference == "best"
        assert_correlations(result.sel(kind="fog"))
        assert_correlations(result.sel(kind="snow"), sign=-1)
    assert_correlations(out_of_distribution(pairs, accuracy.sel(kind="fog"), reference="best"))


def test_gaps_above_and_below_the_reference_tie():
    scores = labelled([[1, 0.9, 0.8, 0.7]], layer=[0], model=list("rabc"))
    accuracy = labelled([0.7, 0.8, 0.6, 0.1], model=list("rabc"))
    result = out_of_distribution(scores, accuracy, reference="r")
    assert_allclose([result.spearman, result.kendall], [np.sqrt(3) / 2, 2 / np.sqrt(6)])
    assert np.isnan(result.spearman_standard_error)


@pytest.mark.parametrize("distance", [0, 1, 3])
@pytest.mark.slow
def test_domain_similarity_reaches_the_best_possible_loss(distance):
    """Between unit Gaussians the true logit is Gaussian too, so its loss is one integral."""
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(3000, 4)), rng.normal(size=(2000, 4)) + distance / 2

    def weighted_loss(z):
        return scipy.stats.norm.pdf(z) * np.logaddexp(0, -distance * (z + distance / 2))

    result = domain_similarity(source, target, key=KEY)
    best = scipy.integrate.quad(weighted_loss, -10, 10)[0]
    assert abs(result.cross_entropy - best) < 3 * result.standard_error + 0.002
    assert result.standard_error < 0.01
    assert_allclose(result.accuracy, scipy.stats.norm.cdf(distance / 2), atol=0.025)


@pytest.mark.slow
def test_domain_similarity_on_hard_features():
    source, target = np.random.default_rng(0).normal(size=(2, 100, 1000)).astype(np.float32)
    source[:, 0] = target[:, 0] = 0
    result = domain_similarity(source, target, key=KEY)
    assert_allclose(result.cross_entropy, np.log(2), atol=0.03)
    assert result.equals(domain_similarity(source, target, key=KEY))
    huge = domain_similarity(source * 2.0**80, target * 2.0**80, key=KEY)
    assert_allclose(huge.cross_entropy, result.cross_entropy)
    source[3, 3] = np.inf
    assert domain_similarity(source, target, key=KEY).to_dataarray().isnull().all()


FLAT = labelled(np.eye(3), layer=list("abc"), domain=list("uvw"))
MODELS = FLAT.rename(domain="model")
ROWS = np.ones((20, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: detection(FLAT.values, FLAT), "real is a ndarray"),
        (lambda: detection(FLAT, FLAT.rename(layer="x")), "null needs the dim 'layer'"),
        (lambda: detection(FLAT, FLAT[:2]), "null has no layer 'c'"),
        (lambda: detection(FLAT[[0, 0]], FLAT), "repeats a label along 'layer'"),
        (lambda: detection(FLAT, FLAT, level=95), "between 0 and 1"),
        (lambda: detection(FLAT, FLAT, level=95, bound="mean"), "between 0 and 1"),
        (lambda: detection(FLAT, FLAT, bound="max"), "bound='max'"),
        (lambda: consistency(FLAT), "needs the dim 'noise'"),
        (lambda: consistency(FLAT.expand_dims(noise=[1])), "at least 2 entries along 'noise'"),
        (lambda: consistency(FLAT.expand_dims(noise=[2, 1])), "must increase"),
        (lambda: transfer(FLAT, {"u": 1, "v": 2}), "similarity has no domain 'w'"),
        (lambda: transfer(FLAT[:, :2], {"u": 1, "v": 2}), "at least 3 entries along 'domain'"),
        (lambda: out_of_distribution(MODELS, MODELS[0] * nan), "all NaN"),
        (lambda: out_of_distribution(MODELS, MODELS[0], reference="z"), "no model 'z'"),
        (lambda: domain_similarity(ROWS, ROWS.T, key=KEY), "the same features"),
        (lambda: domain_similarity(ROWS, ROWS[:9], key=KEY), "at least 10 rows"),
        (lambda: domain_similarity(ROWS, ROWS, key=0), "jax.random.key"),
        (lambda: domain_similarity(ROWS, ROWS, key=KEY, steps=0), "steps must be above 0"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
