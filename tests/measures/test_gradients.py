"""Gradients against central differences of the float64 reference."""

import jax
import numpy as np
import pytest
from cases import DIFFERENTIABLE, ROUTES, expected, gaussian, networks, patches, triple

import jdsim
from jdsim import DCKA, DRSA
from jdsim.linalg import eigenpairs
from jdsim.selftest import reference


def assert_matches_differences(measure, arrays, rtol):
    """Each argument's gradient, along itself and along a random direction."""
    gradients = jax.jit(jax.grad(lambda arrays: measure(*arrays)))(arrays)
    exact = [a.astype(np.float64) for a in arrays]
    for i in range(len(arrays) if measure.deconfounded else 2):
        gradient = np.asarray(gradients[i], np.float64)
        size = np.linalg.norm(gradient)
        for direction in (gradient, gaussian(*gradient.shape, seed=9 + i).astype(np.float64)):
            direction = direction / np.linalg.norm(direction)
            step = 1e-6 * np.linalg.norm(exact[i] - exact[i].mean(0))
            up, down = (
                expected(measure, *exact[:i], exact[i] + s * direction, *exact[i + 1 :])
                for s in (step, -step)
            )
            # A random direction sees only 1 / sqrt(entries) of a wrong gradient.
            share = 1 if np.vdot(direction, gradient) > 0.99 * size else 5 / gradient.size**0.5
            slope = (up - down) / (2 * step)
            assert abs(np.vdot(gradient, direction) - slope) <= rtol * size * share, (i, share)


@pytest.mark.parametrize("shape", [(60, 20, 24, 8), (30, 6, 4200, 50)], ids=["tall", "wide"])
@pytest.mark.parametrize("measure", DIFFERENTIABLE, ids=repr)
@pytest.mark.slow
def test_float32(measure, shape):
    assert_matches_differences(measure, triple(*shape), 1e-3)


@pytest.mark.parametrize(
    "measure",
    [
        *(DCKA(method=route) for route in ROUTES),
        DCKA(kernel="rbf", method="polynomial"),
        *(DRSA(distance=d, correlation="pearson") for d in ("euclidean", "cosine", "correlation")),
    ],
    ids=repr,
)
@pytest.mark.usefixtures("x64")
def test_float64_with_two_confounders(measure):
    x, y, z = (a.astype(np.float64) for a in triple())
    assert_matches_differences(measure, (x, y, z, np.sin(z)), 1e-5)


# The lowrank route takes another basis for inputs that are wider than they are tall.
@pytest.mark.parametrize(
    ("route", "n", "side"), [("lowrank", 620, 13), *((route, 520, 14) for route in ROUTES)]
)
@pytest.mark.slow
def test_real_pixels(route, n, side):
    assert_matches_differences(DCKA(method=route), networks(patches(n, side), 24, 24), 2e-3)


@pytest.mark.whole_grid
@pytest.mark.parametrize("route", ["polynomial"])
@pytest.mark.slow
def test_one_feature_a_thousand_times_the_rest(route):
    x, noise, z = gaussian(300, 64), gaussian(300, 64, seed=1), gaussian(300, 16, seed=2)
    y = x + noise
    for a in (x, y):
        a[:, 0] *= 1000
    gradient = np.float64(jax.jit(jax.grad(DCKA(method=route)))(x, y, z))
    # The Daleckii-Krein rule in float64, through the regression and the Gram.
    k0 = reference.gram(z)
    residual, other = (reference.deconfound(reference.gram(a), k0) for a in (x, y))
    own, other = reference.project_psd(residual), reference.project_psd(other)
    outer = other - np.sum(own * other) / np.sum(own**2) * own
    values, vectors = np.linalg.eigh(residual)
    weights = (values.clip(0) + values.clip(0)[:, None]) / (abs(values) + abs(values)[:, None])
    inner = vectors @ (weights * (vectors.T @ outer @ vectors)) @ vectors.T
    scale = np.linalg.norm(own) * np.linalg.norm(other) * np.sum(reference.centered(x) ** 2)
    wanted = 2 * reference.deconfound(inner, k0) @ reference.centered(x) / scale
    assert np.linalg.norm(gradient - wanted) <= 1e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_repeated_eigenvalues(route):
    _, y, _ = triple()
    labels, coarse = (np.eye(k, dtype=np.float32)[np.arange(60) % k] for k in (6, 5))
    assert_matches_differences(
        DCKA(method=route), (labels, y + labels[:, :1], coarse + y[:, :5]), 1e-3
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_duplicated_rows_and_columns(route):
    arrays = [np.tile(a[:30, : a.shape[1] // 2], (2, 2)) for a in triple()]
    assert_matches_differences(DCKA(method=route), arrays, 1e-3)


@pytest.fixture(params=[(0, 0), (8, 0), (8, 60)], ids=["both capped", "solver capped", "uncapped"])
def caps(request, monkeypatch):
    monkeypatch.setitem(eigenpairs.MAX_ROUNDS, "float32", request.param[0])
    monkeypatch.setattr(eigenpairs, "MAX_SOLVER_STEPS", request.param[1])
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("caps")
@pytest.mark.slow
def test_iterations_finish_exactly_with_eigenvalues_near_zero():
    x, y, pixels = networks(patches(520, 14), 64, 64)
    x[:, :20] = 0
    x[:, 20:30] *= np.logspace(-1, -4, 10, dtype=np.float32)
    measure, arrays = DCKA(method="lowrank"), (x, y, pixels)
    assert abs(measure(*arrays) - expected(measure, *arrays)) < 1e-5
    assert_matches_differences(measure, arrays, 2e-3)


@pytest.mark.parametrize("measure", [DCKA(method="eigh"), DCKA(psd=False)], ids=repr)
def test_forward_mode(measure):
    x, y, z = triple()
    direction = gaussian(*x.shape, seed=5)
    up, down = (expected(measure, x + s * direction.astype(float), y, z) for s in (1e-6, -1e-6))
    _, slope = jax.jvp(lambda x: measure(x, y, z), (x,), (direction,))
    np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-3)


@pytest.mark.usefixtures("x64")
def test_second_order_without_the_projection():
    measure = DCKA(psd=False)
    x, y, z = (a.astype(np.float64) for a in triple())
    direction = gaussian(*x.shape, seed=5).astype(np.float64)
    up, middle, down = (expected(measure, x + s * direction, y, z) for s in (1e-4, 0, -1e-4))
    curvature = jax.jit(jax.hessian(lambda t: measure(x + t * direction, y, z)))(0.0)
    np.testing.assert_allclose(curvature, (up - 2 * middle + down) / 1e-8, rtol=1e-4)


@pytest.mark.slow
def test_gradients_scale_with_the_data():
    x, y, z = triple()
    gradient = jax.jit(jax.grad(jdsim.dcka))
    np.testing.assert_allclose(gradient(x * 1e25, y, z) * 1e25, gradient(x, y, z), atol=1e-6)


def test_spearman_says_that_it_has_none():
    with pytest.raises(TypeError, match=r"Spearman .* no gradient.*pearson"):
        jax.grad(jdsim.drsa)(*triple())
