"""Scores on float32 input against the float64 reference."""

import jax
import numpy as np
import pytest
from cases import (
    DECONFOUNDED,
    EPS,
    MEASURES,
    ROUTES,
    assert_close,
    assert_exact,
    expected,
    gaussian,
    networks,
    patches,
    tolerance,
    triple,
)

import jdsim
from jdsim import CKA, DCKA, DRSA, RSA
from jdsim.selftest import reference

SHAPES = {
    "wide": (41, 100, 4200, 70),
    "mixed": (50, 6, 80, 47),
}


@pytest.mark.whole_grid
@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_tall_data(measure):
    assert_exact(measure, *triple())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("measure", MEASURES, ids=repr)
@pytest.mark.slow
@pytest.mark.costly
def test_other_shapes(measure, shape):
    assert_exact(measure, *triple(*SHAPES[shape]))


@pytest.mark.parametrize("measure", DECONFOUNDED, ids=repr)
def test_y_has_its_own_confounder(measure):
    x, y, inputs = triple()
    assert_exact(measure, x, y, inputs, np.tanh(y[:, :8]))


@pytest.mark.parametrize(
    "measure",
    [
        CKA(kernel="rbf", bandwidth=0.4, debiased=True),
        DCKA(kernel="rbf", bandwidth=2.5, intercept=False),
        DCKA(kernel="rbf", method="polynomial"),
        DCKA(kernel="rbf", psd=False),
        DCKA(kernel="rbf", psd=False, debiased=True),
        DCKA(kernel=lambda a: (1 + a @ a.T) ** 2),
        DCKA(intercept=False),
        DCKA(psd=False, method="eigh"),
        RSA(ranking="device"),
        *(RSA(distance=d) for d in ("euclidean", "cosine", "correlation")),
        *(DRSA(distance=d, correlation="pearson") for d in ("euclidean", "cosine", "correlation")),
        DRSA(intercept=False, ranking="device"),
    ],
    ids=lambda measure: repr(measure).split(" at ")[0],
)
def test_options(measure):
    assert_exact(measure, *triple(n=61))


@pytest.mark.parametrize(
    "measure",
    [CKA(kernel="precomputed"), DCKA(kernel="precomputed", intercept=False)],
    ids=repr,
)
def test_precomputed_grams(measure):
    assert_exact(measure, *(a @ a.T for a in triple()))


@pytest.mark.parametrize("n", [3, 4, 30, 31])
def test_precomputed_distances_use_the_upper_triangle_alone(n):
    assert_exact(
        DRSA(distance="precomputed", correlation="pearson"), *np.triu(gaussian(3, n, n), 1)
    )


@pytest.mark.slow
def test_functions_pass_their_options_on():
    x, y, z = triple()
    own = y[:, :8] ** 2
    for name, arrays, options in [
        ("cka", (x, y), {"kernel": "rbf", "bandwidth": 2, "debiased": True}),
        ("dcka", (x, y, z, own), {"kernel": "rbf", "bandwidth": 2, "intercept": False}),
        ("dcka", (x, y, z), {"psd": False, "debiased": True}),
        ("rsa", (x, y), {"distance": "cosine", "correlation": "pearson"}),
        (
            "drsa",
            (x, y, z, own),
            {"distance": "cosine", "correlation": "pearson", "intercept": False},
        ),
    ]:
        wanted = getattr(reference, name)(*arrays, **options)
        assert_close(getattr(jdsim, name)(*arrays, **options), wanted, 1e-5)


@pytest.mark.parametrize(
    ("n", "side", "p"),
    [(700, 6, 64), (900, 14, 32), (640, 16, 40)],
    ids=["tall", "tall-iterated", "wide-iterated"],
)
@pytest.mark.parametrize("measure", [*(DCKA(method=m) for m in ROUTES), DCKA(psd=False)], ids=repr)
@pytest.mark.slow
@pytest.mark.costly
def test_real_pixels_and_near_identical_networks(measure, n, side, p):
    x, y, pixels = networks(patches(n, side), p, p)
    assert_exact(measure, x, y, pixels)
    assert_exact(measure, x, x + 0.01 * x.std() * gaussian(n, p), pixels)


@pytest.mark.parametrize(
    "measure", [CKA(kernel="rbf"), DCKA(kernel="rbf"), RSA(), DRSA()], ids=repr
)
@pytest.mark.slow
def test_real_pixels_under_distances(measure):
    assert_exact(measure, *networks(patches(700, 6), 64, 300))


# On the larger size, the lowrank route iterates.
@pytest.mark.parametrize(
    ("route", "n", "side"), [*((route, 700, 6) for route in ROUTES), ("lowrank", 900, 14)]
)
@pytest.mark.slow
@pytest.mark.costly
def test_layers_that_the_input_nearly_explains(route, n, side):
    pixels = patches(n, side)
    centered = pixels - pixels.mean(0, dtype=np.float64)
    u, s, _ = np.linalg.svd(centered, full_matrices=False)
    measure, scored = DCKA(method=route), 0
    for count in (1, 2, 4, 8, 32):
        components = (u * s * (np.arange(len(s)) < count))[:, :32].astype(np.float32)
        for noise in (0, 1e-3, 1e-2):
            x, y = (components + noise * components.std() * gaussian(n, 32, seed=i) for i in (0, 1))
            y[:, 0] *= 0.9
            kept = min(reference.kept(x, pixels), reference.kept(y, pixels))
            score = measure(x, y, pixels)
            if kept < 200 * EPS and np.isnan(score):
                continue
            scored += 1
            assert_close(
                score, expected(measure, x, y, pixels), max(tolerance(measure), EPS / kept)
            )
    assert scored >= 9


@pytest.mark.parametrize("debiased", [False, True])
@pytest.mark.slow
def test_many_small_eigenvalues_against_a_layer_that_weighs_all_alike(debiased):
    """Under `vmap`, in chunks of which only some need the polynomial's second pass."""
    sizes = np.logspace(-3.5, -0.5, 37)
    xs = np.float32([gaussian(100, 100) * np.r_[1, np.full(99, size)] for size in sizes])
    y, z = gaussian(100, 2000, seed=1), gaussian(100, 110, seed=2)
    measure = DCKA(debiased=debiased)
    scores = jax.jit(jax.vmap(measure, (0, None, None)))(xs, y, z)
    assert_close(scores, [expected(measure, x, y, z) for x in xs], 1e-5)


@pytest.mark.parametrize("debiased", [False, True])
def test_unprojected_score_keeps_its_digits_on_a_small_residual(debiased):
    z = gaussian(400, 8)
    x, y = z + 0.02 * np.tanh(z), z + 0.02 * np.sin(z)
    assert_exact(DCKA(psd=False, debiased=debiased), x, y, z)


def test_unprojected_score_is_the_partial_correlation_of_three_ckas():
    x, y, z = triple()
    xy, xz, yz = reference.cka(x, y), reference.cka(x, z), reference.cka(y, z)
    partial = (xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2))
    assert_close(jdsim.dcka(x, y, z, psd=False), partial, 1e-5)


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
@pytest.mark.usefixtures("x64")
def test_float64_is_kept(measure):
    x, y, z = triple()
    x, y = x.astype(np.float64) * 1e200, y.astype(np.float64)
    score = measure(x, y, z.astype(np.float64))
    assert score.dtype == np.float64
    assert_close(score, expected(measure, x / 1e200, y, z), 1e-9)


@pytest.mark.parametrize("measure", [DCKA(), DCKA(kernel="rbf"), DRSA()], ids=repr)
@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_precisions_mix_under_x64(measure):
    x, y, z = triple()
    assert measure(x, y, z).dtype == np.float32
    assert_exact(measure, x.astype(np.float64), y, z)


@pytest.mark.usefixtures("x64")
def test_float64_ranks_on_a_thread_that_has_x64_off():
    """Work this large runs in the background, outside the caller's `enable_x64`."""
    x, y, _ = (a.astype(np.float64) for a in triple(n=600))
    assert_close(RSA()(x, y), reference.rsa(x, y), 1e-12)
