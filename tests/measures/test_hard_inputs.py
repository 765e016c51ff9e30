"""Input that breaks similarity tools, and the right result for each kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    CKA_FAMILY,
    DECONFOUNDED,
    DIFFERENTIABLE,
    MEASURES,
    assert_close,
    assert_exact,
    expected,
    gaussian,
    largest_array,
    networks,
    patches,
    replaced,
    tolerance,
    triple,
)
from scipy import stats
from scipy.spatial.distance import pdist

import jdsim
from jdsim import CKA, DCKA, DRSA, RSA
from jdsim.selftest import reference

every_measure = pytest.mark.parametrize("measure", MEASURES, ids=repr)
ANGULAR = [RSA(distance="cosine"), DRSA(distance="correlation")]


@pytest.mark.parametrize("measure", MEASURES + ANGULAR, ids=repr)
@pytest.mark.costly
def test_extreme_scales(measure):
    x, y, z = triple()
    for scale in np.float32([1e25, 1e-25]):
        score = measure(x * scale, y / scale, z * scale)
        assert_close(score, expected(measure, x, y, z), tolerance(measure))
    assert_exact(measure, x, y, z / np.abs(z).max() * np.float32(3e38))


@pytest.mark.parametrize("measure", MEASURES + ANGULAR, ids=repr)
def test_offsets(measure):
    x, y, z = triple()
    assert_exact(measure, x + 1000, y - 1000, z + 1000)


@every_measure
def test_a_huge_constant_column_changes_nothing(measure):
    x, y, z = triple()
    score = measure(replaced(x, np.s_[:, 0], 1e30), y, z)
    assert_close(score, expected(measure, x[:, 1:], y, z), tolerance(measure))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.uint8, bool, np.int64, ">f4"])
@pytest.mark.parametrize("measure", [DCKA(), DRSA()], ids=repr)
@pytest.mark.slow
def test_dtypes(measure, dtype):
    arrays = [(a * 50).clip(0, 255).astype(dtype) for a in triple()]
    copies = [a.copy() for a in arrays]
    assert measure(*arrays).dtype == np.float32
    assert_exact(measure, *arrays)
    for array, copy in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(array, copy)


def test_large_integers_do_not_wrap():
    assert_close(jdsim.cka(np.array([1, 2, 3, 4]) << 40, [1, 3, 2, 4]), 0.64, 1e-6)


@pytest.mark.slow
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x, y, z = map(torch.tensor, triple())
    x, y, z = x.requires_grad_(), y.bfloat16(), z.double()
    wanted = reference.dcka(x.detach().numpy(), y.float().numpy(), z.numpy())
    assert_close(jdsim.dcka(x, y, z), wanted, 1e-5)
    assert_close(jdsim.pairwise(x[None], [y], inputs=z), [[wanted]], 1e-5)


@pytest.mark.parametrize("scale", [1e60, 1e-60])
def test_float64_beyond_float32_is_refused(scale):
    x, y, _ = triple()
    with pytest.raises(ValueError, match=r"y reaches .* outside the range of float32"):
        jdsim.cka(x, y.astype(np.float64) * scale)


@every_measure
def test_a_rotated_rescaled_copy_scores_one_and_never_more(measure):
    for seed in range(5):
        x, _, z = triple(seed=seed)
        rotated = 7 * x @ stats.ortho_group.rvs(20, random_state=seed).astype(np.float32)
        assert 1 - tolerance(measure) <= measure(x, rotated, z) <= 1


def test_vectors_are_one_column():
    assert_close(jdsim.cka([1, 2, 3, 4], [1, 3, 2, 4]), 0.64, 1e-6)


@pytest.mark.parametrize("measure", [DCKA(), RSA()], ids=repr)
def test_further_axes_are_flattened(measure):
    images = gaussian(3, 8, 4, 4, 3)
    assert_close(measure(*images), expected(measure, *images.reshape(3, 8, 48)), 1e-5)


def test_wide_independent_data_needs_debiasing():
    x, y = gaussian(2, 32, 2048)
    assert_close(jdsim.cka(x, y), 0.98, 0.01)
    assert_close(jdsim.cka(x, y, debiased=True), 0, 0.1)
    assert_exact(CKA(debiased=True), x, y)


def degenerate(x, y, z):
    """Dead units, duplicated columns, duplicated rows and repeated eigenvalues."""
    half, arrays = len(x) // 2, (x, y, z)
    yield [replaced(a, np.s_[:, 1:4], 0) for a in arrays]
    yield [replaced(a, np.s_[:, 1:4], a[:, :1]) for a in arrays]
    yield [replaced(a, np.s_[half:], a[:half]) for a in arrays]
    yield [a[np.arange(len(a)) % 10] for a in arrays]
    yield [
        np.eye(a.shape[1], dtype=np.float32)[np.arange(len(a)) % k]
        for a, k in zip(arrays, (6, 4, 3), strict=True)
    ]


@every_measure
def test_degenerate_data_has_the_reference_score(measure):
    *others, one_hot = degenerate(*triple())
    for arrays in others:
        assert_exact(measure, *arrays)
    if measure == DRSA():
        with pytest.raises(ValueError, match="tied"):
            measure(*one_hot)
        measure = DRSA(correlation="partial_spearman")
    assert_exact(measure, *one_hot)


@pytest.mark.parametrize(
    "measure", [*DIFFERENTIABLE, DRSA(distance="cosine", correlation="pearson")], ids=repr
)
@pytest.mark.costly
def test_degenerate_data_has_finite_gradients(measure):
    gradient = jax.jit(jax.grad(measure, argnums=(0, 1, 2)))
    for arrays in degenerate(*(a + 0.5 for a in triple())):
        assert all(np.isfinite(g).all() for g in gradient(*arrays))


@pytest.mark.parametrize(("n", "side"), [(900, 14), (640, 16)], ids=["tall", "wide"])
@pytest.mark.slow
def test_degenerate_data_on_the_iterated_route(n, side):
    measure = DCKA(method="lowrank")
    gradient = jax.jit(jax.grad(measure, argnums=(0, 1, 2)))
    for arrays in degenerate(*networks(patches(n, side), 32, 32)):
        assert_exact(measure, *arrays)
        assert all(np.isfinite(g).all() for g in gradient(*arrays))


@pytest.mark.parametrize("cores", [1, 3, 8])
def test_ranks_do_not_depend_on_the_number_of_cores(cores, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    # Enough pairs for the sort to be shared out twice over, and long runs of ties across the cuts.
    x = gaussian(800, 3).round()
    y = x + gaussian(800, 3, seed=1)
    wanted = stats.spearmanr(*(pdist(np.float64(a), "sqeuclidean") for a in (x, y))).statistic
    assert_close(RSA()(x, y), wanted, 1e-5)


@pytest.mark.parametrize("width", [5, 40])
@pytest.mark.parametrize("ranking", ["auto", "device"])
@pytest.mark.slow
def test_ties_in_labels_and_counts(ranking, width):
    rng = np.random.default_rng(0)
    labels = np.eye(width)[rng.integers(0, 5, 90)]
    counts, more = rng.poisson(0.7 + labels), rng.poisson(1.5, labels.shape)
    partial = DRSA(distance="euclidean", correlation="partial_spearman", ranking=ranking)
    for measure in (RSA(ranking=ranking), partial):
        assert_close(measure(labels, counts, more), expected(measure, labels, counts, more), 1e-6)


@pytest.mark.parametrize("distance", ["cosine", "correlation"])
def test_equal_angles_stay_tied(distance):
    rng = np.random.default_rng(0)
    x = rng.poisson(0.3, (80, 12)) + np.eye(12, dtype=int)[rng.integers(0, 12, 80)]
    y = x + rng.poisson(0.1, x.shape)
    # Even float64 splits these ties, so round them together again.
    exact = [reference.triangle(a, distance).round(10) for a in (x, y)]
    assert_close(jdsim.rsa(x, y, distance=distance), reference.correlate(*exact), 1e-5)


def test_tight_clusters_in_few_dimensions():
    labels = np.eye(3, dtype=np.float32)[np.arange(90) % 3]
    x, y = labels + 1e-4 * gaussian(90, 3), labels + 1e-4 * gaussian(90, 3) ** 3
    assert_close(jdsim.rsa(x, y), reference.rsa(x, y), 1e-4)


@pytest.mark.parametrize("measure", [CKA(kernel="rbf"), DCKA(kernel="rbf")], ids=repr)
def test_unbalanced_labels_under_rbf(measure):
    _, y, z = triple()
    classes = np.maximum(np.arange(60) - 53, 0) % 4
    for prototypes in (np.eye(4, 20, dtype=np.float32), gaussian(4, 20)):
        assert_exact(measure, prototypes[classes], y, z)


@pytest.mark.parametrize(
    "shape",
    [(60, 20, 24, 8), pytest.param((41, 100, 4200, 70), marks=pytest.mark.costly)],
    ids=["tall", "wide"],
)
@pytest.mark.parametrize("measure", [*CKA_FAMILY, DCKA(kernel="rbf", intercept=False)], ids=repr)
@pytest.mark.slow
def test_masked_rows_have_no_effect(measure, shape):
    arrays = triple(*shape)
    mask = np.arange(shape[0]) % 4 != 0
    wanted = expected(measure, *(a[mask] for a in arrays))
    step = jax.jit(jax.value_and_grad(lambda arrays, mask: measure(*arrays, mask=mask)))
    for padding in (0, np.nan, np.inf, 1e30):
        score, gradients = step([replaced(a + 0, ~mask, padding) for a in arrays], mask)
        assert_close(score, wanted, tolerance(measure))
        assert all(np.isfinite(g).all() and not g[~mask].any() for g in gradients)
        assert gradients[0][mask].any()
    for kept in (0, 1):
        score, gradients = step(list(arrays), np.arange(shape[0]) < kept)
        assert np.isnan(score)
        assert not any(g.any() for g in gradients)


def test_masks_cut_rows_and_columns_of_precomputed_grams():
    mask = np.arange(60) % 4 != 0
    grams = [a @ a.T for a in triple()]
    padded = [np.where(np.outer(mask, mask), k.astype(np.float64), np.nan) for k in grams]
    wanted = reference.dcka(*(k[mask][:, mask] for k in grams), kernel="precomputed")
    assert_close(jdsim.dcka(*padded, kernel="precomputed", mask=mask), wanted, 1e-5)


def test_masked_float64_rows_may_be_out_of_range():
    assert_close(
        jdsim.cka([1, 2, 3, 4, 1e300], [1, 3, 2, 4, 0], mask=[True] * 4 + [False]), 0.64, 1e-6
    )


@every_measure
def test_a_constant_layer_is_undefined(measure):
    x, y, z = triple()
    for constant in (0 * x, 0 * x + 0.1, 0 * x + x[0]):
        assert np.isnan(measure(constant, y, z))
        assert np.isnan(measure(y[:, :20], np.pad(constant, ((0, 0), (0, 4))), z))


@pytest.mark.parametrize("measure", DECONFOUNDED, ids=repr)
@pytest.mark.slow
@pytest.mark.costly
def test_the_inputs_themselves_are_undefined(measure):
    for z in (gaussian(60, 8), patches(640, 16), patches(700, 6)):
        assert np.isnan(measure(3 * z + 1, z**2, z))


@pytest.mark.parametrize("measure", DECONFOUNDED, ids=repr)
def test_a_constant_confounder_removes_nothing(measure):
    x, y, z = triple()
    if isinstance(measure, DCKA):
        wanted = reference.cka(x, y, kernel=measure.kernel, debiased=measure.debiased)
    else:
        wanted = reference.rsa(x, y, correlation=measure.correlation)
    assert_close(measure(x, y, 0 * z + 0.3), wanted, tolerance(measure))


@pytest.mark.parametrize("shape", [(60, 20, 24, 8), (41, 100, 4200, 70)], ids=["tall", "wide"])
@every_measure
@pytest.mark.slow
def test_one_bad_number_gives_nan(measure, shape):
    arrays = triple(*shape)
    for position in range(2 + measure.deconfounded):
        for row, bad in [(0, np.nan), (7, np.nan), (7, np.inf), (0, -np.inf)]:
            spoiled = list(arrays)
            spoiled[position] = replaced(arrays[position], (row, 3), bad)
            assert np.isnan(measure(*spoiled))


@pytest.mark.parametrize(("distance", "value"), [("correlation", 0.1), ("cosine", 0)])
@pytest.mark.slow
def test_a_row_with_no_direction_gives_nan(distance, value):
    x, y, z = triple()
    assert np.isnan(jdsim.rsa(replaced(x, 5, value), y, distance=distance))
    assert np.isnan(jdsim.drsa(x, y, replaced(z, 5, value), distance=distance))


@pytest.mark.parametrize(
    "measure", [CKA(), CKA(debiased=True), DCKA(), DCKA(psd=False, debiased=True)], ids=repr
)
def test_tall_data_builds_no_square_array(measure):
    step = jax.value_and_grad(measure, argnums=(0, 1, 2))
    assert largest_array(step, *[(100_000, 8)] * 3) <= 100_000 * 32
    assert largest_array(step, (100_000, 8), (100_000, 8), (100_000, 600)) <= 100_000 * 700


def test_a_hundred_thousand_rows():
    x, y, z = triple(100_001, 8, 8, 8)
    # Scores depend on the centred moments alone, which the rows of R and -R have too.
    joint = np.hstack([x, y, z]).astype(np.float64)
    r = np.linalg.qr(joint - joint.mean(0), mode="r")
    small = np.split(np.vstack([r, -r]), 3, axis=1)
    assert_close(jdsim.cka(x, y), reference.cka(*small[:2]), 1e-5)
    assert_close(jdsim.dcka(x, y, z), reference.dcka(*small), 1e-5)
    assert_close(jdsim.dcka(x, y, 0 * z), reference.cka(*small[:2]), 1e-5)


@pytest.mark.slow
def test_rsa_on_wide_data_builds_no_cube():
    assert largest_array(jdsim.rsa, (1800, 7000), (1800, 7000)) <= 1800 * 7000
    x = gaussian(1800, 7000)
    y = x + gaussian(1800, 7000, seed=1)

    def triangle(a):
        k = reference.gram(a)
        return reference.triangle(np.diag(k) + np.diag(k)[:, None] - 2 * k, "precomputed")

    assert_close(jdsim.rsa(x, y), reference.correlate(triangle(x), triangle(y)), 1e-4)
