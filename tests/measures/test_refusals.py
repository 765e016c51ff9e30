"""Data that would give a wrong number gives the right one, or an error that says why not."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.ndimage
import scipy.sparse
import scipy.special
from cases import assert_close, gaussian, replaced, triple
from scipy.spatial.distance import pdist, squareform
from scipy.stats import ortho_group, rankdata
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from test_transformations import assert_highest_precision

import jdsim
from jdsim import CCA, CKA, CKNNA, RSA, Deconfounded, MutualKNN, Predictivity, sweep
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
    with pytest.raises(ValueError, match=r"a row of x is .* times the others"):
        measure(replaced(x, 3, 1e6 * x[3]), y)


@pytest.mark.slow
def test_unrelated_stimuli_shown_four_times():
    groups = np.repeat([f"image{i}" for i in range(30)], 4)
    x, y = (np.repeat(gaussian(30, p, seed=p), 4, 0) for p in (200, 40))
    y, traced = y + gaussian(120, 40) / 3, jax.jit(Predictivity())
    for noise in (0, 1e-3, 0.2, 0.8):
        repeats = x + noise * gaussian(120, 200)
        score = Predictivity(groups=groups)(repeats, y)
        assert_close(score, held_out(repeats, y, None, groups), 1e-5)
        assert -0.1 < score < 0.05
        with pytest.raises(ValueError, match=r"x nearly repeat.*Predictivity\(groups="):
            Predictivity()(repeats, y)
        assert_close(traced(repeats, y), held_out(repeats, y, None), 1e-4)
        assert_close(Predictivity(groups=False)(repeats, y), held_out(repeats, y, None), 1e-4)
    with pytest.raises(ValueError, match="x are labelled as repeats"):
        Predictivity()(pandas.DataFrame(gaussian(120, 4), groups), y)
    # Rows on a smooth surface are close to their neighbours too, and are no repeats.
    surface = np.tanh(gaussian(120, 2) @ gaussian(2, 200))
    assert_close(traced(surface, surface[:, :40]), Predictivity()(surface, surface[:, :40]), 1e-5)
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


@pytest.mark.parametrize("width", [90, 150, 512])
@pytest.mark.parametrize("measure", [CCA(), CCA(variance=0.99), Deconfounded(CCA())], ids=repr)
def test_cca_where_chance_is_high(measure, width):
    x, y = gaussian(2, 200, width)
    with pytest.raises(ValueError, match=r"of xs\['x'\].* chance alone .*max_chance=1"):
        sweep({"x": x}, {"y": y}, inputs=x[:, :4], measure=measure)


@pytest.mark.slow
def test_cca_where_chance_is_low_or_asked_for():
    x, y = gaussian(2, 200, 90)
    assert_close(CCA(max_chance=1)(x, y), reference.cca(x, y), 1e-5)
    traced, few = jax.jit(CCA(variance=0.99)), [a[:, :5] @ a[:5] for a in (x, y)]
    assert_close(traced(x, y), reference.cca(x, y, variance=0.99), 1e-5)
    for measure in (traced, CCA(variance=0.99)):
        assert_close(measure(*few), reference.cca(*few, variance=0.99), 1e-5)
    with pytest.raises(ValueError, match="for its 200 rows"):
        jax.jit(jax.grad(lambda x: jdsim.dcka_loss(x, y[:, :5], measure=CCA())))(x)
    narrow = x[:, :80], y[:, :80]
    assert_close(jax.jit(CCA())(*narrow), reference.cca(*narrow), 1e-5)
    with pytest.raises(ValueError, match="for its 100 rows"):
        CCA()(x[:, :50], y[:, :50], mask=np.arange(200) < 100)


RDM = squareform(pdist(X)).astype(np.float32)
RDMS, GRAMS = RSA(distance="precomputed"), CKA(kernel="precomputed")
# A measure, data of the wrong kind, the error, and the nearest data that it should take.
WRONG_KINDS = {
    "RDM": (RSA(), RDM, "read as features.*distance='precomputed'", RDM[..., None]),
    "Gram": (CKA(), X @ X.T, "kernel='precomputed'", gaussian(60, 60)),
    "similarities": (RDMS, np.corrcoef(X), "holds similarities", RDM + np.diag([np.inf] * 60)),
    "lower half": (RDMS, np.tril(RDM), "not symmetric", np.triu(RDM)),
    "distances": (GRAMS, RDM, "holds distances", -0.5 * RDM**2),
    "features": (GRAMS, gaussian(60, 60), "not symmetric", X @ X.T + gaussian(60, 60) / 1000),
}


@pytest.mark.parametrize("kind", WRONG_KINDS)
def test_data_of_the_wrong_kind_is_refused(kind):
    measure, wrong, message, right = WRONG_KINDS[kind]
    for call in [
        lambda: measure(right, wrong),
        lambda: measure.prepare(jnp.asarray(wrong)),
        lambda: jdsim.pairwise([right, wrong], measure=measure),
        lambda: sweep({"a": wrong}, measure=measure),
        lambda: jdsim.permutation_test(right, wrong, measure=measure, key=jax.random.key(0)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    jax.eval_shape(lambda: measure(right, right))


@pytest.mark.parametrize("pair", [(0, 5), (1, 2), (299, 3)])
def test_one_asymmetric_pair_is_found_in_any_rows(pair):
    rdm = squareform(pdist(gaussian(300, 4)))
    with pytest.raises(ValueError, match="not symmetric"):
        RDMS.prepare(replaced(rdm, pair, 2 * rdm.max()))


def test_repeats_are_found_in_any_rows():
    # Every fourth row is new, and all the others repeat.
    x = gaussian(512, 40)
    repeated = np.flatnonzero(np.arange(512) % 4)
    x[repeated] = np.repeat(x[repeated[::3]], 3, 0)
    for order in (np.arange(512), np.random.default_rng(0).permutation(512)):
        with pytest.raises(ValueError, match=r"7\d% of the rows of x nearly repeat"):
            Predictivity().prepare(x[order])


@pytest.mark.slow
def test_under_jit_values_are_taken_as_declared_and_shapes_are_checked():
    assert_close(jax.jit(CKA())(RDM, Y), reference.cka(RDM, Y), 1e-5)
    with pytest.raises(ValueError, match="condensed distances of 16"):
        jax.jit(RSA())(*gaussian(2, 120))


@pytest.mark.parametrize("rows", [119, 120])
def test_positive_vectors_of_any_length(rows):
    x, y = abs(gaussian(2, rows))
    assert_close(jdsim.cka(x, y), np.corrcoef(x, y)[0, 1] ** 2, 1e-5)


def test_a_batch_of_symmetric_matrices_is_a_batch_of_examples():
    inputs = np.array(list(map(np.corrcoef, gaussian(60, 20, 9))), np.float32)
    assert_close(jdsim.dcka(X, Y, inputs), reference.dcka(X, Y, inputs.reshape(60, -1)), 1e-5)


def test_a_sparse_matrix():
    x = np.maximum(X, 0)
    for sparse in (scipy.sparse.csr_matrix(x), scipy.sparse.coo_array(x)):
        assert_close(jdsim.cka(sparse, Y), reference.cka(x, Y), 1e-5)
    with pytest.raises(ValueError, match="the sparse matrix x on 10,000,000 rows would need"):
        jdsim.cka(scipy.sparse.coo_array((10**7, 10**7)), Y)


@pytest.mark.slow
def test_the_probabilities_of_a_rare_class():
    positive = scipy.special.expit(12 * (X[:, :1] - np.quantile(X[:, 0], 0.86)) / X[:, 0].std())
    x, measure = np.hstack([positive, 1 - positive]), Deconfounded(jdsim.DistanceCorrelation())
    for score in (measure, jax.jit(measure)):
        assert_close(score(x, Y, Z), reference.score(measure, x, Y, Z), 1e-4)


@pytest.mark.slow
def test_tight_classes_are_no_repeats():
    x, y = (np.repeat(gaussian(4, 20, seed=seed), 40, 0) for seed in (0, 1))
    tight, y = x + 1e-3 * gaussian(160, 20), y + gaussian(160, 20, seed=2)
    assert_close(Predictivity(ridge=0.01)(tight, y), held_out(tight, y, 0.01), 1e-5)
    with pytest.raises(ValueError, match="nearly repeat"):
        Predictivity(ridge=0.01)(x, y)


@pytest.mark.parametrize("smoothing", [1, 3, 10])
def test_predictivity_refuses_series_that_are_smooth_in_time(smoothing):
    x, y = scipy.ndimage.gaussian_filter1d(gaussian(2, 300, 200), smoothing, axis=1)
    for order in (np.arange(300), np.random.default_rng(0).permutation(300)):
        with pytest.raises(ValueError, match="stretch of a time series"):
            Predictivity()(x[order], y[order])


def test_the_wrong_kind_as_a_confounder_or_in_a_stream():
    similar = jdsim.DRSA(distance="precomputed")
    for call in [
        lambda: jdsim.dcka(X, Y, RDM),
        lambda: jdsim.stream([(RDM, Y)], measure=CKA()),
        lambda: similar(RDM, RDM, np.corrcoef(Z)),
        lambda: similar.prepare_inputs(np.corrcoef(Z)),
    ]:
        with pytest.raises(ValueError, match=r"square and symmetric|inputs is largest"):
            call()


def test_one_feature_on_as_many_rows_as_an_rdm_has_pairs():
    times = np.abs(gaussian(66))
    for call in (RSA().prepare, lambda x: RSA()(x, x), lambda x: sweep({"x": x}, measure=RSA())):
        with pytest.raises(ValueError, match="condensed distances of 12"):
            call(times)
    jax.eval_shape(lambda: jdsim.drsa(times, gaussian(66, 3), times))
    jax.eval_shape(lambda: jdsim.rsa(np.arange(66), times[:, None]))


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_drsa_on_tied_distances(noise):
    labels, z = np.random.default_rng(0).integers(0, 10, (2, 200)), gaussian(200, 32)
    x, y = np.eye(10, dtype="f4")[labels] + noise * gaussian(2, 200, 10)
    with pytest.raises(ValueError, match=r"distances of x are tied.*partial_spearman"):
        jdsim.drsa(x, y, z)
    # There is nothing to remove, and plain RSA is at chance.
    assert_close(jdsim.drsa(x, y, z, correlation="partial_spearman"), reference.rsa(x, y), 0.005)
    # With labels that the inputs decide, they are still regressed out.
    x, y = np.eye(10, dtype="f4")[[z[:, :10].argmax(1), z[:, 2:12].argmax(1)]]
    ranks = [rankdata(pdist(a)) for a in (x, y, z)]
    rest = (r - np.polyval(np.polyfit(ranks[2], r, 1), ranks[2]) for r in ranks[:2])
    found = jdsim.drsa(x, y, z, correlation="partial_spearman")
    assert_close(found, np.corrcoef(*rest)[0, 1], 1e-4)


def test_drsa_on_rows_of_zeros_in_any_order():
    x, y, z = triple(300)
    few, half = (np.maximum(x, 0) * (np.arange(300) >= zeros)[:, None] for zeros in (60, 150))
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(300)
        found = jdsim.drsa(few[order], y[order], z[order])
        assert_close(found, reference.drsa(few, y, z), 1e-4)
        with pytest.raises(ValueError, match="partial_spearman"):
            jdsim.drsa(half[order], y[order], z[order])


@pytest.mark.parametrize("measure", [MutualKNN(), CKNNA(), Deconfounded(CKNNA())], ids=repr)
def test_too_many_rows_for_a_search_of_neighbours(measure):
    x = np.broadcast_to(np.float32(0), (200_000, 8))
    with pytest.raises(ValueError, match=r"has 200,000\. .*max_rows"):
        sweep({"x": x}, inputs=x, measure=measure)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_work_that_the_address_space_cannot_hold():
    script = """
import resource, jax, numpy, psutil, pytest, jdsim
x = numpy.random.default_rng(0).normal(size=(15_000, 4))
jax.devices()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31,) * 2)
with pytest.raises(ValueError, match="ulimit -v"):
    jdsim.rsa(x, x)
with pytest.raises(ValueError, match="would need about"):
    jdsim.sweep({"x": x}, measure=jdsim.RSA())
assert jdsim.rsa(x[:50], x[:50]) > 0.99
"""
    subprocess.run([sys.executable, "-c", script], check=True)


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
