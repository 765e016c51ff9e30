"""The null of random networks: its scores, and the tests made of them."""

import jax
import numpy as np
import pytest
import scipy.stats
import xarray
from cases import assert_close, gaussian
from flax import nnx
from numpy import nan
from numpy.testing import assert_allclose

from jdsim import CKA, baseline, models
from jdsim.models import random_network_scores, reinitialize
from jdsim.selftest import reference
from jdsim.stats import null_test

KEY = jax.random.key(0)
X = gaussian(20, 24)


def by_layer(values, *dims):
    values = np.array(values)
    return xarray.DataArray(values, {"layer": list("abcdefgh")[: len(values)]}, ("layer", *dims))


def test_p_values_and_thresholds():
    null = [[0.1, 0.4, 0.3, 0.2], [0.5, nan, 0.7, 0.6], [0.1, nan, nan, nan], [nan] * 4, [0.2] * 4]
    scores = by_layer([0.35, 0.7, 0.9, 0.9, nan])
    result = null_test(scores, by_layer(null, "pair")[::-1], level=0.6)
    assert_allclose(result.pvalue, [2 / 5, 2 / 4, 1 / 2, nan, nan])
    assert_allclose(result.threshold, [0.3, 0.7, nan, nan, 0.2])
    assert list(result["count"]) == [4, 3, 1, 0, 4]
    assert (result.adjusted_pvalue >= result.pvalue)[:3].all()
    assert result.adjusted_pvalue[3:].isnull().all()


def test_the_correction_ranks_a_score_among_each_pairs_highest_layer():
    # Both layers hold 1 to 5, at different scales. The pairs' highest are 4, 3, 3 and 5.
    scores, null = by_layer([5, 40]), by_layer([[4, 3, 2, 1], [10, 20, 30, 50]], "pair")
    result = null_test(scores, null, level=0.8)
    assert_allclose(result.pvalue, [1 / 5, 2 / 5])
    assert_allclose(result.adjusted_pvalue, [2 / 5, 3 / 5])


@pytest.mark.slow
def test_the_correction_holds_the_error_of_all_layers_together():
    draws = np.exp(gaussian(150, 8, 20) * np.arange(1, 9)[:, None] / 4)
    results = [null_test(by_layer(d[:, 0]), by_layer(d[:, 1:], "pair")) for d in draws]
    plain, adjusted = (
        sum(bool(r[name].min() <= 0.1) for r in results) for name in ("pvalue", "adjusted_pvalue")
    )
    assert scipy.stats.binomtest(plain, 150, 1 - 0.9**8).pvalue > 0.001
    assert scipy.stats.binomtest(adjusted, 150, 0.1).pvalue > 0.001


def test_further_dims_are_kept_and_few_pairs_refused():
    null = by_layer(gaussian(8, 19), "pair")
    result = null_test(by_layer([[100, -100]] * 8, "pair"), null)
    assert_allclose(result.adjusted_pvalue, [[0.05, 1]] * 8)
    with pytest.raises(ValueError, match=r"18 pairs, but level=0\.95 needs at least 19"):
        null_test(null[:, 0], null[:, 1:])


class Network(nnx.Module):
    def __init__(self):
        self.second, self.first = (nnx.Linear(24, 24, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x):
        return self.first(nnx.relu(self.second(x)))


def random_layers(index):
    network = reinitialize(Network(), jax.random.fold_in(KEY, index))
    early = X @ np.asarray(network.second.kernel[...]) + np.asarray(network.second.bias[...])
    return early, np.maximum(early, 0) @ np.asarray(network.first.kernel[...])


def null_scores(*args, **options):
    defaults = {"randomize": reinitialize, "key": KEY, "inputs": X, "pairs": 3}
    return random_network_scores(Network(), *(args or [X]), **defaults | options)


class Loader:
    """Networks that read a loader run one at a time, and not under `vmap`."""

    def __iter__(self):
        yield X


# A network and its layers take 8,640 bytes.
@pytest.mark.parametrize("data", [Loader(), X], ids=["alone", "in chunks of 4"])
def test_random_network_scores(data):
    null = null_scores(data, memory=42_000)
    assert null.dims == ("pair", "layer")
    assert list(null.layer) == ["second", "first"]
    pairs = [zip(random_layers(2 * i), random_layers(2 * i + 1), strict=True) for i in range(3)]
    assert_close(null, [[reference.dcka(a, b, X) for a, b in pair] for pair in pairs], 1e-5)


@pytest.mark.slow
def test_each_network_may_have_its_own_confounder():
    null = null_scores(pairs=1, inputs=lambda layers: {"second": X, "first": layers["second"]})
    (early, late), (early_y, late_y) = random_layers(0), random_layers(1)
    assert_close(null.sel(layer="first"), reference.dcka(late, late_y, early, early_y), 1e-5)


def test_two_architectures_with_their_own_data_and_confounders():
    other, data = nnx.Sequential(nnx.Linear(5, 24, rngs=nnx.Rngs(0))), gaussian(20, 3, 5)
    own = {"second": X, "first": np.abs(X)}
    second = {"model_y": other, "args_y": (data,), "options_y": {"pool": "mean"}}
    null = null_scores(pairs=2, inputs=own, inputs_y=X**2, **second)
    assert null.dims == ("pair", "x", "y")
    assert (list(null.x), list(null.y)) == (["second", "first"], ["layers.0"])
    for pair in range(2):
        kernel = reinitialize(other, jax.random.fold_in(KEY, 2 * pair + 1)).layers[0].kernel[...]
        y = data.mean(1) @ np.asarray(kernel)
        sides = zip(random_layers(2 * pair), own.values(), strict=True)
        assert_close(null[pair, :, 0], [reference.dcka(x, y, z, X**2) for x, z in sides], 1e-5)


def test_a_table_is_tested_cell_by_cell_and_corrected_as_a_whole():
    draws = gaussian(6, 20)
    flat = null_test(by_layer(draws[:, 0] + 1), by_layer(draws[:, 1:], "pair"))
    names = {"x": ["b", "a"], "y": [2, 0, 1]}
    table = xarray.DataArray(draws.reshape(2, 3, 20), names, ("x", "y", "pair"))
    scores, null = table[..., 0] + 1, table[::-1, ::-1, 1:].transpose()
    for name, wanted in flat.items():
        assert_allclose(null_test(scores, null)[name].values.ravel(), wanted)
    nested = scores.rename(x="x_layer").expand_dims(x_model=["m"])
    assert_allclose(null_test(nested, null).pvalue.values.ravel(), flat.pvalue)
    picks = xarray.DataArray([0, 1], dims="layer")
    assert_allclose(null_test(scores.isel(x=picks, y=picks), null).pvalue, flat.pvalue[[0, 4]])
    with pytest.raises(ValueError, match="Sweep without match"):
        null_test(by_layer([1]), null)


def test_no_network_of_a_null_is_in_a_baseline():
    def record(model, key):
        copy = models.untrained(model, key)
        seen.extend(np.asarray(m.kernel[...]).tobytes() for m in (copy.first, copy.second))
        return copy

    seen = []
    own = baseline(Network(), X, key=KEY, networks=4, randomize=record)
    null_scores(Loader(), inputs=own, randomize=record)
    assert len(set(seen)) == len(seen) == 2 * (4 + 6)


def test_a_small_budget_cuts_up_the_rows():
    def first_feature(output):
        seen.add(len(output))
        return output[:, :1]

    seen, tall = set(), np.tile(X, (50, 1))
    # The weights take 4,800 bytes, and the layers 192 a row.
    null = null_scores(tall, pool=first_feature, measure=CKA(), pairs=1, memory=4800 + 192 * 500)
    assert seen == {500}
    assert_close(null[0, 0], reference.cka(*(random_layers(i)[0][:, :1] for i in (0, 1))), 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: null_scores(inputs=None), "use CKA()"),
        (lambda: null_scores(pairs=0), "pairs must be above 0"),
        (lambda: null_scores(out="folder"), "no option 'out'"),
        (lambda: null_scores(iter([X])), "not an iterator"),
        (lambda: null_scores(memory=4900), "for a single row"),
        (lambda: null_scores(args_y=(X,)), "Pass model_y too"),
        (lambda: null_scores(model_y=Network(), args_y=X), r"such as \(images,\)"),
        (lambda: null_scores(key=1), "jax.random.key"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
