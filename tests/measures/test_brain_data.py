"""Distance matrices as brain researchers hold them, and the noise ceiling."""

import jax
import numpy as np
import pytest
import scipy.stats
from cases import assert_close, gaussian, triple
from scipy.spatial.distance import pdist, squareform

import jdsim
from jdsim import CKA, DCKA, DRSA, RSA, Confounders, sweep
from jdsim.selftest import reference
from jdsim.stats import noise_ceiling

X, Y, Z = triple(30)
DX, DY, DZ = (pdist(a).astype(np.float32) for a in (X, Y, Z))
PRECOMPUTED = {"distance": "precomputed"}
WANTED = scipy.stats.spearmanr(DX, DY).statistic


@pytest.mark.slow
def test_condensed_square_and_features_meet():
    blank = squareform(DY) + np.diag(np.full(30, np.nan, np.float32))
    assert_close(jdsim.rsa(DX, blank, **PRECOMPUTED), WANTED, 1e-5)
    assert_close(jax.jit(RSA(**PRECOMPUTED))(DX[None], DY), WANTED, 1e-5)
    measure = RSA(**PRECOMPUTED, features="euclidean")
    assert_close(sweep({"rdm": DX, "features": X}, {"y": Y}, measure=measure), WANTED, 1e-5)
    assert np.isnan(measure(np.where(X > 1, np.nan, X), np.where(X > 1, np.nan, X)))
    with pytest.raises(ValueError, match="features='correlation'"):
        jdsim.rsa(DX, Y, **PRECOMPUTED)
    with pytest.raises(ValueError, match="condensed distances of 30"):
        jdsim.rsa(DX, DY)


@pytest.mark.whole_grid
@pytest.mark.parametrize("correlation", ["spearman", "pearson", "rho_a", "partial_spearman"])
@pytest.mark.slow
def test_missing_pairs(correlation):
    kept = np.arange(len(DX)) % 7 > 0
    x, y, z = (np.where(kept, d, np.nan) for d in (DX, DY, DZ))
    rank = scipy.stats.rankdata if "partial" in correlation else np.float64
    left = (reference.deconfound(rank(d[kept]), rank(DZ[kept]), True) for d in (DX, DY))
    wanted = reference.correlate(*left, correlation.replace("partial_spearman", "pearson"))
    measure = DRSA(**PRECOMPUTED, correlation=correlation, intercept=True)
    assert_close(measure(x, y, z), wanted, 1e-5)
    assert np.isnan([measure(x, DY, z), measure(x, y, DZ), measure(x, DY, z, DZ)]).all()


@pytest.mark.slow
def test_a_table_and_a_shuffle_with_missing_pairs():
    x, y = (np.where(np.arange(len(DX)) == 5, np.nan, d) for d in (DX, DY))
    measure = RSA(**PRECOMPUTED)
    table = jdsim.pairwise([x], [y, DY], measure=measure)
    assert_close(table[0, 0], reference.correlate(np.delete(DX, 5), np.delete(DY, 5)), 1e-5)
    assert np.isnan(table[0, 1])
    test = jdsim.permutation_test(x, y, measure=measure, key=jax.random.key(0), resamples=19)
    assert np.isnan(test.pvalue)


SUBJECTS = [X + gaussian(30, 20, seed=seed) / 2 for seed in range(4)]


def bounds(vectors, correlate):
    pooled = np.sum(vectors, 0)
    return [np.mean([correlate(v, pooled - own * v) for v in vectors]) for own in (1, 0)]


@pytest.mark.whole_grid
@pytest.mark.parametrize("correlation", ["spearman", "pearson"])
@pytest.mark.slow
def test_the_noise_ceiling_of_distances(correlation):
    scale = scipy.stats.rankdata if correlation == "spearman" else scipy.stats.zscore
    rdms, nuisance = np.array([pdist(subject) for subject in SUBJECTS]), [DZ, DY]
    left = [reference.regress(d, nuisance, intercept=True)[1] for d in rdms]
    options = PRECOMPUTED | {"correlation": correlation}
    for measure, vectors in [(RSA(**options), rdms), (DRSA(**options, intercept=True), left)]:
        wanted = bounds(list(map(scale, vectors)), lambda *v: reference.correlate(*v, correlation))
        assert_close([*noise_ceiling(rdms, Confounders(*nuisance), measure=measure)], wanted, 1e-5)


def test_the_noise_ceiling_of_grams():
    grams = [reference.deconfound(reference.gram(a), reference.gram(Z)) for a in SUBJECTS]
    units = [k / np.linalg.norm(k) for k in map(reference.project_psd, grams)]
    result = noise_ceiling(SUBJECTS, Z, measure=DCKA())
    assert_close([result.lower, result.upper], bounds(units, reference.alignment), 1e-5)
    assert np.isnan(noise_ceiling([X, 0 * X], measure=CKA()).upper)
    for subjects, measure in [([X], CKA()), ([X, X], jdsim.Procrustes())]:
        with pytest.raises(ValueError, match=r"at least 2 subjects|the RSA or the CKA family"):
            noise_ceiling(subjects, measure=measure)
