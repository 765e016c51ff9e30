"""Data that would give a wrong number gives the right one, or a warning that says why not."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from cases import assert_close, gaussian, triple
from scipy.spatial.distance import pdist, squareform
from scipy.stats import ortho_group
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from test_hard_inputs import replaced
from test_transformations import assert_highest_precision

import jdsim
from jdsim import CCA, Predictivity, sweep
from jdsim.selftest import reference

X, Y, Z = triple()
STIMULI = np.arange(60) // 4
UNEVEN = np.random.default_rng(0).permutation(np.sqrt(np.arange(60)).astype(int))


def held_out(x, y, ridge, groups=None):
    """The R² of a float64 fit for each group, with the search that `Predictivity` describes."""
    x, y = reference.centered(x) / np.linalg.norm(reference.centered(x)), reference.centered(y)
    fits = []
    for seen, new in LeaveOneGroupOut().split(
        x, groups=range(len(x)) if groups is None else groups
    ):
        u, s, vt = np.linalg.svd(x[seen] - x[seen].mean(0), full_matrices=False)
        inside = (x[new] - x[seen].mean(0)) @ vt.T * (s > 1e-12 * s[0])
        fits.append((inside, s, u.T @ (y[seen] - y[seen].mean(0)), y[new] - y[seen].mean(0)))

    def r2(ridge):
        errors = (np.sum((t - a * s / (s**2 + ridge + 1e-99) @ b) ** 2) for a, s, b, t in fits)
        return 1 - sum(errors) / np.sum(y**2)

    if ridge is not None:
        return r2(ridge)
    tried = list(range(-10, 3))
    for step in (0.5, 0.25):
        best = max(tried, key=lambda exponent: r2(10.0**exponent))
        tried += [best - step, best + step]
    return max(r2(10.0**exponent) for exponent in tried)


@pytest.mark.slow
@pytest.mark.parametrize("ridge", [None, 0])
def test_predictivity_beside_a_massive_row_or_column(ridge):
    x, measure = gaussian(80, 120), Predictivity(ridge=ridge)
    y = x @ gaussian(120, 30, seed=1) / 11 + gaussian(80, 30, seed=2) / 3
    a, b = (replaced(one, 3, 1e4 * one[3]) for one in (x, y))
    assert_close(measure(a, b), held_out(a, b, ridge), 1e-3)
    for factors in ([1e4], [1e5], [1e7], [1e5, 3e3, 100]):
        a = x * np.float32(factors + [1] * (120 - len(factors)))
        assert_close(measure(a, y), held_out(a, y, ridge), 1e-5)
    with pytest.warns(UserWarning, match="a row of x is .* times the others"):
        measure(replaced(x, 3, 1e6 * x[3]), y)


@pytest.mark.slow
def test_unrelated_stimuli_shown_four_times():
    groups = np.repeat([f"image{i}" for i in range(30)], 4)
    x, y = (np.repeat(gaussian(30, p, seed=p), 4, 0) for p in (200, 40))
    y = y + gaussian(120, 40) / 3
    for noise in (0, 1e-3, 0.2):
        repeats = x + noise * gaussian(120, 200)
        score = Predictivity(groups=groups)(repeats, y)
        assert_close(score, held_out(repeats, y, None, groups), 1e-5)
        assert -0.1 < score < 0.05
        with pytest.warns(UserWarning, match=r"nearly repeat.*Predictivity\(groups="):
            assert Predictivity()(repeats, y) > 0.7
    assert_close(Predictivity(ridge=0, groups=groups)(x, y), held_out(x, y, 0, groups), 1e-5)


@pytest.mark.slow
def test_whole_groups_against_scikit_learn():
    x, y = np.float64(X), np.float64(Y)
    model = Ridge(0.01 * len(x) * x.var(0).sum())
    predicted = cross_val_predict(model, x, y, groups=UNEVEN // 4, cv=LeaveOneGroupOut())
    wanted = r2_score(y, predicted, multioutput="variance_weighted")
    assert_close(Predictivity(ridge=0.01, groups=UNEVEN // 4)(X, Y), wanted, 1e-5)


@pytest.mark.slow
def test_groups_with_a_mask_a_gradient_and_a_store(tmp_path):
    measure, mask = Predictivity(ridge=0.01, groups=STIMULI), np.arange(60) % 5 > 0
    assert_close(measure(X, Y, mask=mask), held_out(X[mask], Y[mask], 0.01, STIMULI[mask]), 1e-5)
    step = jax.grad(lambda arrays: measure(*arrays))
    along = gaussian(60, 20, seed=5), gaussian(60, 24, seed=6)
    ends = [
        held_out(X + h * np.float64(along[0]), Y + h * np.float64(along[1]), 0.01, STIMULI)
        for h in (1e-6, -1e-6)
    ]
    slope = sum(np.sum(g * d) for g, d in zip(jax.jit(step)((X, Y)), along, strict=True))
    assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-4)
    assert_highest_precision(step, (X, Y))
    for groups in (STIMULI, STIMULI // 3):
        scores = sweep(
            {"x": X}, {"y": Y}, measure=Predictivity(ridge=0.01, groups=groups), store=tmp_path
        )
        assert_close(scores, [[held_out(X, Y, 0.01, groups)]], 1e-5)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (STIMULI[1:], "59 labels, but the layer has 60 rows"),
        (["a"] * 60, "only one label"),
        (pandas.Series(STIMULI)[::-1], "x and groups have the same labels in different orders"),
    ],
)
def test_groups_that_do_not_fit(groups, message):
    with pytest.raises(ValueError, match=message):
        Predictivity(groups=groups)(pandas.DataFrame(X), Y)


def test_pwcca_where_layers_share_directions():
    x, y = (
        X + gaussian(60, 20, seed=3) / 4,
        np.hstack([gaussian(60, 19, seed=4), np.zeros((60, 5), "f4")]),
    )
    y[:, 19:] = x[:, :5]
    a, b = (np.linalg.svd(reference.centered(one), full_matrices=False)[0] for one in (x, y))
    rotation, correlations, _ = np.linalg.svd(a.T @ b)
    products = (a @ rotation).T @ reference.centered(x)
    weights = np.abs(products).sum(1)
    turns = ortho_group.rvs(5, 2000, random_state=0)
    weights[:5] = np.abs(turns @ products[:5]).sum(2).mean()
    scores = [CCA(weighted=True)(x, np.roll(y, shift, 1)) for shift in range(6)]
    assert_close(scores, np.average(correlations, weights=weights), 2e-4)
    assert np.ptp(scores) < 1e-5


@pytest.mark.slow
def test_svcca_on_wide_layers_is_warned_of():
    x, y = gaussian(2, 100, 512)
    with pytest.warns(UserWarning, match="keeps 9. directions of [xy], which has only 100 rows"):
        assert CCA(variance=0.99)(x, y) > 0.9
    assert CCA(variance=0.99)(*(a[:, :5] @ a[:5] for a in (x, y))) < 0.3


def test_rdms_read_as_features_are_warned_of():
    rdm = squareform(pdist(X))
    for call in [
        lambda: jax.eval_shape(lambda: jdsim.rsa(rdm, Y)),
        lambda: jax.eval_shape(lambda: jdsim.dcka(X, Y, rdm)),
        lambda: jax.eval_shape(lambda: jdsim.cka(np.stack([rdm] * 60), Y)),
    ]:
        with pytest.warns(UserWarning, match="read as features.*distance='precomputed'"):
            call()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda a: jdsim.cka(a, Y), "x is NaN in every row of column 7,"),
        (lambda a: jdsim.cka(jnp.asarray(a), Y), "x is NaN in every row of column 7,"),
        (lambda a: jdsim.cka(pandas.DataFrame(a).add_prefix("voxel"), Y), "column 'voxel7'"),
        (lambda a: jdsim.dcka(X, Y, a[:, :8]), "inputs is NaN in every row of column 7,"),
        (lambda a: jdsim.gram(a), "x is NaN in every row of column 7,"),
    ],
)
def test_a_column_of_nan_is_named(call, named):
    with pytest.warns(RuntimeWarning, match=named):
        assert np.isnan(call(replaced(X, np.s_[:, 7], np.nan))).all()
