import jax
import numpy as np
import pytest
from cases import assert_close, gaussian, triple
from scipy.spatial.distance import pdist, squareform

from jdsim import deconfound, distances, gram, hsic, project_psd
from jdsim.selftest import reference

X, Y, Z = triple()
K, L, K0 = (np.float32(a @ a.T) for a in (X, Y, Z))


def assert_matrix(actual, wanted, share=1e-5):
    assert_close(np.float64(actual), wanted, share * np.abs(wanted).max())


@pytest.mark.parametrize("scale", np.float32([1, 1e25, 1e-25]))
def test_gram(scale):
    assert_matrix(gram(X * scale), reference.gram(X))
    assert_matrix(gram(X * scale, kernel="rbf", bandwidth=2), reference.gram(X, "rbf", 2))


def test_gram_passes_other_kernels_through():
    assert_matrix(gram(X, kernel=lambda a: a @ a.T), K)
    assert_matrix(gram(K, kernel="precomputed"), K)


@pytest.mark.parametrize("distance", ["sqeuclidean", "euclidean", "cosine", "correlation"])
@pytest.mark.slow
def test_distances(distance):
    for x in (X, 1e10 * X, Z):
        assert_matrix(distances(x, distance=distance), squareform(pdist(np.float64(x), distance)))


def test_only_a_row_with_no_direction_has_nan_distances():
    matrix = distances([[1, 0], [0, 0], [0, 2]], distance="cosine")
    np.testing.assert_array_equal(matrix, [[0, np.nan, 1], [np.nan] * 3, [1, np.nan, 0]])


@pytest.mark.parametrize("debiased", [False, True])
def test_hsic(debiased):
    wanted = reference.hsic(np.float64(K), np.float64(L), debiased)
    assert_matrix(hsic(K, L, debiased=debiased), wanted)
    assert_matrix(hsic(K * 1e25, L / 1e25, debiased=debiased), wanted)


@pytest.mark.parametrize("intercept", [False, True])
def test_deconfound(intercept):
    wanted = reference.deconfound(np.float64(K), np.float64(K0), intercept)
    assert_matrix(deconfound(K * 1e25, K0 / 1e25, intercept=intercept), wanted * 1e25)
    assert_matrix(deconfound(K, 0 * K0, intercept=intercept), K - intercept * K.mean())


@pytest.mark.parametrize("method", ["auto", "eigh", "polynomial"])
@pytest.mark.parametrize("n", [50, 384])
@pytest.mark.slow
def test_project_psd(method, n):
    m = gaussian(n, n) + np.eye(n, dtype=np.float32)
    wanted = reference.project_psd(np.float64(m + m.T) / 2)
    assert_matrix(project_psd(m * 1e25, method=method), wanted * 1e25, 1e-4)
    rho = np.trace(m) / np.trace(wanted)
    assert_matrix(project_psd(m, rescale=True, method=method), rho**2 * wanted, 1e-4)
    assert not project_psd(0 * m, rescale=True, method=method).any()
    assert_close(project_psd(-m @ m.T / n - np.eye(n), method=method), 0, 1e-6)


@pytest.mark.parametrize("method", ["eigh", "polynomial"])
def test_projection_gradient_on_repeated_eigenvalues(method):
    m, weights = np.diag([2.0, 2, 2, -1, -1]), np.float64(gaussian(5, 5))
    gradient = jax.grad(lambda m: (project_psd(m, method=method) * weights).sum())(m)
    direction = np.float64(gaussian(5, 5, seed=1))
    direction += direction.T
    up, down = (np.vdot(reference.project_psd(m + s * direction), weights) for s in (1e-6, -1e-6))
    np.testing.assert_allclose(np.vdot(gradient, direction), (up - down) / 2e-6, rtol=1e-4)


def test_the_blocks_compose_to_dcka_under_jit_and_vmap():
    def composed(x):
        k, m = (project_psd(deconfound(gram(a), gram(Z))) for a in (x, Y))
        return hsic(k, m) / (hsic(k, k) * hsic(m, m)) ** 0.5

    wanted = [reference.dcka(x, Y, Z) for x in (X, X**2)]
    assert_close(jax.jit(jax.vmap(composed))(np.stack([X, X**2])), wanted, 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_numbers_give_nan(bad):
    k = K.copy()
    k[2, 3] = bad
    for result in (
        gram(k[:, :5]),
        distances(k[:, :5]),
        hsic(K, k),
        deconfound(K, k),
        project_psd(k),
    ):
        assert np.isnan(result).all()
