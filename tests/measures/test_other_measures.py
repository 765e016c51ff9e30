"""Procrustes, CCA, mutual k-NN, distance correlation and predictivity, plain and deconfounded."""

import itertools

import jax
import numpy as np
import pytest
from cases import (
    assert_close,
    assert_exact,
    expected,
    gaussian,
    largest_array,
    networks,
    patches,
    replaced,
    triple,
)
from scipy.stats import ortho_group
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from test_gradients import assert_matches_differences
from test_transformations import assert_highest_precision

from jdsim import (
    CCA,
    CKA,
    DCKA,
    DRSA,
    RSA,
    Confounders,
    Deconfounded,
    DistanceCorrelation,
    MutualKNN,
    Predictivity,
    Procrustes,
    dcka_loss,
    dcka_regularizer,
    diagnose,
    permutation_test,
    sweep,
)
from jdsim.selftest import reference

X, Y, Z = triple()
PLAIN = [
    Procrustes(),
    *(CCA(max_chance=1, **options) for options in ({}, {"variance": 0.9}, {"weighted": True})),
    MutualKNN(),
    DistanceCorrelation(),
    DistanceCorrelation(debiased=True),
    Predictivity(),
    Predictivity(ridge=0),
]
DECONFOUNDED = [*map(Deconfounded, PLAIN), Deconfounded(CKA(), directions=3)]
plain = pytest.mark.parametrize("measure", PLAIN, ids=repr)
every = pytest.mark.parametrize("measure", PLAIN + DECONFOUNDED, ids=repr)
# `Deconfounded` treats all measures alike, so outside `test-grid` two stand for the others.
_OTHERS = (pytest.param(measure, marks=pytest.mark.grid) for measure in DECONFOUNDED[1:-1])
most = pytest.mark.parametrize(
    "measure", [*PLAIN, DECONFOUNDED[0], *_OTHERS, DECONFOUNDED[-1]], ids=repr
)


def published_data():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(200, 12))
    return np.tanh(z @ rng.normal(size=(12, 16))), np.tanh(z @ rng.normal(size=(12, 24)))


@pytest.mark.whole_grid
@pytest.mark.parametrize(
    ("measure", "value"),
    [
        (Procrustes(), 0.6975926),  # netrep, ReSi and rsatoolbox
        (CCA(), 0.6435689),  # google/svcca and SciPy
        (CCA(variance=0.99), 0.6517415),  # google/svcca's CCA after that cut
        (CCA(weighted=True), 0.7611504),  # the formula of Morcos et al.
        (MutualKNN(k=10), 0.2915),  # platonic-rep
        (DistanceCorrelation(), 0.7714549),  # dcor
        (DistanceCorrelation(debiased=True), 0.5260939),
    ],
    ids=repr,
)
def test_the_values_of_other_tools(measure, value):
    x, y = published_data()
    assert_close(measure(x, y), value, 1e-5)
    if not measure.symmetric:
        assert_close(measure(y, x), 0.7248832, 1e-5)


@pytest.mark.slow
def test_predictivity_against_scikit_learn():
    x, y = published_data()
    predicted = cross_val_predict(LinearRegression(), x, y, cv=LeaveOneOut())
    wanted = r2_score(y, predicted, multioutput="variance_weighted")
    assert_close(Predictivity(ridge=0)(x, y), wanted, 1e-5)

    def best(*ridges):
        error = -RidgeCV(np.array(ridges) * len(x) * x.var(0).sum()).fit(x, y).best_score_
        return 1 - error / y.var(0).mean()

    assert_close(Predictivity(ridge=0.1)(x, y), best(0.1), 1e-5)
    # The search has steps of a quarter of a power of ten.
    assert_close(Predictivity()(x, y), best(*np.logspace(-10, 2, 49)), 1e-5)


@every
def test_against_float64_on_hard_data(measure):
    wanted, scale = expected(measure, X, Y, Z), np.float32(1e25)
    assert_close(measure(X, Y, Z), wanted, 1e-5)
    assert_close(measure(X * scale, Y / scale, Z * scale), wanted, 1e-5)
    assert_exact(measure, X + 1000, Y - 1000, Z + 1000)
    assert_exact(measure, *(replaced(a, np.s_[:, 1:4], 0) for a in (X, Y, Z)))
    assert_exact(measure, *(replaced(a, np.s_[:, 1:4], a[:, :1]) for a in (X, Y, Z)))
    rotated = 7 * X @ ortho_group.rvs(24, random_state=0)[:20].astype(np.float32)
    assert 1 - 1e-4 <= measure(X, rotated, Z) <= 1
    for bad in (0 * X, 0 * X + X[0], replaced(X, (7, 3), np.nan), replaced(X, (0, 3), np.inf)):
        assert np.isnan(measure(bad, Y, Z))
    if measure.deconfounded:
        assert np.isnan(measure(np.pad(3 * Z, ((0, 0), (0, 12))), Y, Z))
        assert np.isnan(measure(X, Y, replaced(Z, (7, 3), np.nan)))


@most
def test_layers_wider_than_they_are_tall(measure):
    x, y, z = triple(41, 100, 70, 50)
    if measure in (PLAIN[1], PLAIN[3], Deconfounded(PLAIN[3])):
        assert np.isnan(measure(x, y, z))
    else:
        assert_exact(measure, x, y, z)


def test_what_means_nothing_is_never_one():
    x, y = gaussian(2, 41, 100)
    assert np.isnan(CCA(variance=0.9999, max_chance=1)(x, y))
    assert np.isnan(CCA(max_chance=1)(np.tile(x[:21], (2, 1))[:41], np.tile(y[:21], (2, 1))[:41]))
    assert Predictivity()(x, y) < 0.05
    labels = np.eye(2, 100)[np.arange(41) % 2]
    for flat in (labels, np.abs(x[:, :1]) * y[0], replaced(x, 3, 0)):
        assert np.isnan(MutualKNN(k=5)(flat, flat))


@most
def test_masked_rows_have_no_effect(measure):
    mask = np.arange(60) % 4 != 0
    padded = (replaced(a, ~mask, np.nan) for a in (X, Y, Z))
    wanted = expected(measure, X[mask], Y[mask], Z[mask])
    assert_close(measure(*padded, mask=mask), wanted, 1e-5)


@pytest.mark.parametrize(
    "measure",
    [
        *(m for m in PLAIN if not isinstance(m, MutualKNN | Predictivity)),
        Predictivity(ridge=0),
        Predictivity(ridge=0.01),
        Deconfounded(Procrustes()),
        Deconfounded(Procrustes(), method="eigh"),
        Deconfounded(CCA(variance=0.9)),
        Deconfounded(Predictivity(ridge=0.01)),
        Deconfounded(DistanceCorrelation()),
        Deconfounded(CKA(), directions=3),
    ],
    ids=repr,
)
def test_gradients(measure):
    assert_matches_differences(measure, (X, Y, Z), 2e-3)
    step = jax.grad(lambda arrays: measure(*arrays))
    assert_highest_precision(step, (X, Y, Z))
    jax.export.export(jax.jit(step), platforms=["tpu", "cuda"])((X, Y, Z))


@pytest.mark.parametrize(
    "measure",
    [Procrustes(), Predictivity(ridge=0), Deconfounded(CKA(), directions=3)],
    ids=repr,
)
def test_gradients_on_wide_layers(measure):
    assert_matches_differences(measure, triple(30, 50, 40, 35), 2e-3)


@pytest.mark.parametrize(
    "measure", [Procrustes(), CCA(weighted=True), Predictivity(), DECONFOUNDED[-1]], ids=repr
)
def test_gradients_stay_finite_where_values_repeat(measure):
    step = jax.jit(jax.grad(lambda arrays: measure(*arrays)))
    labels = [
        np.eye(a.shape[1], dtype="f4")[np.arange(60) % k] for a, k in [(X, 6), (Y, 4), (Z, 5)]
    ]
    for arrays in (labels, (0 * X, Y, Z), (X * np.nan, Y, Z), (X, np.pad(X, ((0, 0), (0, 4))), Z)):
        assert all(np.isfinite(g).all() for g in step(tuple(arrays)))


@plain
def test_tables_and_reordering(measure):
    layers = {"a": X, "b": Y, "c": X**2}
    wanted = [[expected(measure, x, y) for y in layers.values()] for x in layers.values()]
    assert_close(sweep(layers, measure=measure), wanted, 1e-5)
    key = jax.random.key(0)
    order = np.asarray(jax.random.permutation(jax.random.fold_in(key, 0), 60))
    result = permutation_test(X, Y, measure=measure, key=key, resamples=19)
    assert_close(result.samples[0], expected(measure, X, Y[order]), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("inner_measure", [Procrustes(), MutualKNN(), CCA(variance=0.99)], ids=repr)
def test_real_pixels_on_the_iterated_route(inner_measure):
    # A neighbour in 9,000 may be a near tie.
    atol = 5e-4 if isinstance(inner_measure, MutualKNN) else 1e-5
    measure, arrays = Deconfounded(inner_measure), networks(patches(900, 14), 32, 32)
    assert_close(measure(*arrays), expected(measure, *arrays), atol)


@pytest.mark.slow
@pytest.mark.parametrize("width", [12, 36, 60])
def test_predictivity_skips_no_ridge_that_would_have_won(width):
    """Noise moves the best ridge over the whole range, and heavy tails make the bounds loose."""
    rng = np.random.default_rng(width)
    for noise, freedom in itertools.product([1e-3, 0.3, 1, 10], [2, 30]):
        x = rng.standard_t(freedom, (40, width)) * np.geomspace(1, 0.02, width)
        y = x @ rng.normal(size=(width, 5)) + noise * rng.normal(size=(40, 5))
        x, y = x.astype(np.float32), y.astype(np.float32)
        assert_close(Predictivity()(x, y), reference.predictivity(x, y), 1e-5)


def test_tall_data_builds_no_square_array():
    for measure in (MutualKNN(), Deconfounded(MutualKNN(), directions=2), Predictivity()):
        assert largest_array(measure, *[(50_000, 64)] * 3) < 50_000 * 200


def test_neighbours_over_several_blocks():
    x, y, _ = triple(2101)
    assert_close(MutualKNN(k=3)(x, y), reference.mutualknn(x, y, k=3), 2e-4)


def test_deconfounded_cka_is_dcka():
    assert Deconfounded(CKA()) == DCKA()
    assert Deconfounded(CKA(), method="eigh") == DCKA(method="eigh")
    # This one takes the general path, as its inner measure is not the default.
    assert_close(Deconfounded(CKA(max_bytes=2**30))(X, Y, Z), reference.dcka(X, Y, Z), 1e-5)


@pytest.mark.slow
def test_directions_of_several_members_and_their_diagnosis():
    measure, length = Deconfounded(CKA(), directions=3), X.sum(1, keepdims=True)
    assert_exact(measure, X, Y, Confounders(Z, length, Z))
    assert_close(measure(X, Y, 0 * Z), reference.cka(X, Y), 1e-5)
    b, top = reference.residual_features(X, Z, 3), np.linalg.eigh(reference.gram(Z))[1][:, -3:]
    wanted = np.linalg.norm(b.T @ b) / np.linalg.norm(
        reference.gram(X - top @ (top.T @ (X - X.mean(0))))
    )
    assert_close(diagnose(X, Z, measure=measure).kept, wanted, 1e-5)


def test_the_loss_and_the_regulariser_take_a_measure():
    measure = Deconfounded(Procrustes())
    wanted = 1 - expected(measure, X, Y, Z)
    assert_close(dcka_loss(X, Y, Z, measure=measure), wanted, 1e-5)
    assert_close(dcka_regularizer({0: X}, {0: Y}, Z, measure=measure)[0], wanted, 1e-5)


@pytest.mark.parametrize("correlation", ["rho_a", "partial_spearman"])
def test_rank_correlations_on_tied_distances(correlation):
    x, y = np.eye(2)[np.random.default_rng(0).integers(0, 2, (2, 60))]
    measure = (
        DRSA(correlation=correlation) if "partial" in correlation else RSA(correlation="rho_a")
    )
    assert_exact(measure, x, y, Z)
    assert abs(measure(x, y, Z)) < 0.05
    assert_exact(measure, X[:, :2].round(), x + X[:, :2].round(), Z.round())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CCA(variance=99), "a share such as 0.99"),
        (lambda: MutualKNN(k=0), "k must be above 0"),
        (lambda: MutualKNN(k=59)(X, Y), "at least 61 rows"),
        (lambda: jax.grad(MutualKNN())(X, Y), "no gradient"),
        (lambda: Predictivity(ridge=-1), "from 0 up"),
        (lambda: RSA(correlation="partial_spearman"), "Use DRSA"),
        (lambda: Deconfounded(DRSA()), "deconfounded already"),
        (lambda: Deconfounded(CKA(kernel="precomputed")), "reads n×n matrices"),
        (lambda: Deconfounded(CCA(), directions=-1), "directions is -1"),
        (lambda: Deconfounded(Procrustes), "an object such as"),
        (lambda: Deconfounded(Procrustes())(X, Y), r"use Procrustes\(\)"),
        (lambda: dcka_loss(X, Y, Z, measure=CCA(), psd=False), "Give them to the measure"),
        (lambda: DistanceCorrelation()(*np.zeros((2, 500_000, 1))), "GiB"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
