"""Half-samples along a sweep's `resample` dim, and the intervals made of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import xarray
from cases import OnDemand, assert_close, half_sample, triple

from jdsim import CKA, DCKA, load_store, sweep
from jdsim.selftest import reference
from jdsim.stats import detection, sweep_intervals

KEY = jax.random.key(0)
X, Y, Z = triple(31, 40, 40, 32)
ROWS = [np.arange(31), *(half_sample(KEY, index, 31) for index in range(10))]


def resampled(xs, ys, **options):
    return sweep(xs, ys, **{"inputs": Z, "resamples": 10, "key": KEY} | options)


def wanted(*arrays):
    return [reference.dcka(*(np.asarray(a)[rows] for a in arrays)) for rows in ROWS]


@pytest.mark.slow
def test_every_cell_has_the_same_rows():
    models = {100: {"a": X, "b": Y}, 150: {"a": X**2}}
    inputs_y = {"a": Z, "b": Z**2}
    scores = resampled(models, {"a": Y, "b": X}, match="layer", inputs_y=inputs_y)
    assert scores.dims == ("x_model", "layer", "resample")
    assert scores["resample"].values.tolist() == list(range(11))
    assert scores.attrs["n"] == 31
    assert_close(scores.loc[:, "a"], [wanted(X, Y, Z), wanted(X**2, Y, Z)], 1e-5)
    assert_close(scores.loc[100, "b"], wanted(Y, X, Z, Z**2), 1e-5)
    assert scores.loc[150, "b"].isnull().all()


def test_lazy_entries_are_made_once(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    half = np.asarray(jnp.asarray(X, jnp.bfloat16))
    xs, inputs = OnDemand({"a": X, "b": half}), OnDemand({"a": Z, "b": Z})
    ys = {"y": np.load(tmp_path / "y.npy", mmap_mode="r")}
    scores = resampled(xs, ys, inputs=inputs, inputs_y=Z)
    assert_close(scores[:, 0], [wanted(X, Y, Z), wanted(half, Y, Z)], 1e-5)
    assert xs.reads == inputs.reads == {"a": 1, "b": 1}


def test_precomputed_grams_lose_rows_and_columns():
    k, m = (reference.gram(a) for a in (X, Y))
    scores = resampled({"x": k}, {"y": m}, measure=CKA(kernel="precomputed"))
    assert_close(scores[0, 0], [reference.cka(X[rows], Y[rows]) for rows in ROWS], 1e-5)


@pytest.mark.slow
def test_a_store_resumes_halves_and_loads_whole_scores(tmp_path):
    first = resampled({"x": X}, {"y": Y}, store=tmp_path)
    assert_close(first[0, 0], wanted(X, Y, Z), 1e-5)
    assert load_store(tmp_path).identical(first.sel(resample=0, drop=True))
    assert len(list(tmp_path.rglob("*.npz"))) == 2
    other = resampled({"x": X}, {"y": Y}, store=tmp_path, key=jax.random.key(1))
    assert (other[..., 1:] != first[..., 1:]).all()
    grown = resampled({"x": X, "new": X**2}, {"y": Y}, store=tmp_path)
    assert_close(grown[1, 0], wanted(X**2, Y, Z), 1e-5)
    written = set(tmp_path.glob("draws/*/*"))
    assert len(written) == 3
    assert resampled({"x": X}, {"y": Y}, store=tmp_path).identical(first)
    assert set(tmp_path.glob("draws/*/*")) == written


def test_an_undefined_half_is_named_and_stays_nan():
    rare = np.zeros_like(X)
    rare[0] = 1
    with pytest.warns(RuntimeWarning, match=r"for xs\['dead'\], half of xs\['rare'\]\. "):
        scores = resampled({"rare": rare, "dead": 0 * X, "x": X}, {"y": Y})
    result = sweep_intervals(scores.squeeze("y"))
    assert result.value.notnull().values.tolist() == [True, False, True]
    assert result.low.notnull().values.tolist() == [False, False, True]


def test_shared_noise_drops_out_of_a_difference():
    # The two halves of each split lie 0.2 apart in one cell, and 0.18 in the other.
    values = [[0.5, *[0.7, 0.5] * 5], [0.6, *[0.79, 0.61] * 5]]
    scores = xarray.DataArray(values, {"x": [100, 150], "resample": range(11)}, ("x", "resample"))
    t = scipy.stats.t(5).ppf(0.975)
    cells = sweep_intervals(scores)
    assert_close(cells.standard_error, [0.1, 0.09], 1e-12)
    assert_close(cells.high, [0.5 + 0.1 * t, 0.6 + 0.09 * t], 1e-12)
    gain = sweep_intervals(scores.sel(x=150) - scores.sel(x=100))
    assert_close([gain.value, gain.low, gain.high], [0.1, 0.1 - 0.01 * t, 0.1 + 0.01 * t], 1e-12)


LABELLED = xarray.DataArray(np.ones((1, 11)), {"resample": range(11)}, ("layer", "resample"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: resampled({"x": X}, None, key=None), "jax.random.key"),
        (lambda: resampled({"x": X}, None, resamples=None), "key has no effect"),
        (lambda: resampled({"x": X}, None, resamples=0), "above 0"),
        (lambda: resampled({"x": X}, None, resamples=15), "even"),
        (lambda: resampled({"x": X[:9]}, None, measure=CKA()), r"xs\['x'\] has 9"),
        (lambda: resampled({"x": X}, None, inputs=None), "use CKA()"),
        (lambda: resampled({"x": X}, None, inputs=DCKA().prepare_inputs(Z)), "raw array"),
        (lambda: sweep_intervals(LABELLED[:, 0]), "Sweep with resamples="),
        (lambda: sweep_intervals(LABELLED[:, 1:]), "0 for all rows"),
        (lambda: detection(LABELLED, LABELLED), r"sel\(resample=0\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
