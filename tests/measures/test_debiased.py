"""Debiased dCKA with the projection. The grids of `cases.MEASURES` hold it to hard inputs too."""

import jax
import numpy as np
import pytest
from cases import ROUTES, assert_close, assert_exact, cosines, expected, gaussian, triple
from test_gradients import assert_matches_differences

import jdsim
from jdsim import CKA, DCKA, Confounders, Deconfounded
from jdsim.selftest import reference

DEBIASED = DCKA(debiased=True)
X, Y, Z = triple()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_routes_and_their_gradients(route):
    measure = DCKA(debiased=True, method=route)
    assert_exact(measure, X, Y, Z)
    assert_matches_differences(measure, (X, Y, Z), 1e-3)


@pytest.mark.parametrize(
    ("options", "arrays"),
    [
        ({}, triple(30, 6, 90, 50)),
        ({"method": "lowrank"}, triple(520, 12, 12, 530)),
        ({}, (X, Y, Confounders(Z, np.sin(3 * Z[:, :3])), Confounders(Z, gaussian(60, 70)))),
        ({"kernel": "rbf"}, (X, Y, Z)),
        ({"kernel": lambda a: (1 + a @ a.T) ** 2}, (X, Y, Z)),
        ({"kernel": "precomputed"}, [a @ a.T for a in (X, Y, Z)]),
    ],
    ids=["wide", "iterated", "several", "rbf", "function", "precomputed"],
)
@pytest.mark.slow
def test_shapes_kernels_and_confounders(options, arrays):
    assert_exact(DCKA(debiased=True, **options), *arrays)


def test_independent_wide_layers_score_near_zero():
    x, y, z = gaussian(3, 60, 2048)
    assert reference.dcka(x, y, z[:, :8]) > 0.9
    assert_close(jdsim.dcka(x, y, z[:, :8], debiased=True), 0, 0.1)


def test_a_negative_slope_is_zero():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(60, 8))
    # Columns at right angles to the inputs make the two U-centred Grams oppose each other.
    x = X - z @ np.linalg.lstsq(z - z.mean(0), X)[0]
    u, u0 = (reference.u_center(reference.gram(a)) for a in (x, z))
    assert np.sum(u * u0) < 0
    x, z = np.float32(x), np.float32(z)
    assert_exact(DEBIASED, x, Y, z)


def test_deconfounded_debiased_cka_is_the_same_measure():
    assert Deconfounded(CKA(debiased=True)) == DEBIASED
    assert_exact(Deconfounded(CKA(debiased=True), directions=2), X, Y, Z)


@pytest.mark.slow
def test_tables_with_a_traced_mask_and_a_confounder_prepared_for_the_papers_form():
    mask, layers = np.arange(60) % 6 > 0, [X, Y, X**2]
    wanted = cosines(DEBIASED, [x[mask] for x in layers], Z[mask])
    table = jax.jit(lambda mask: jdsim.pairwise(layers, inputs=Z, measure=DEBIASED, mask=mask))
    assert_close(table(mask), wanted, 1e-5)
    swept = jdsim.sweep(dict(enumerate(x[mask] for x in layers)), inputs=Z[mask], measure=DEBIASED)
    assert_close(swept, wanted, 1e-5)
    assert_close(DEBIASED(X, Y, DCKA().prepare_inputs(Z)), expected(DEBIASED, X, Y, Z), 1e-5)


@pytest.mark.slow
def test_diagnosis_is_of_the_matrix_that_is_projected():
    k = reference.gram(X)
    rest = reference.debiased_residual(k, [reference.gram(Z)])
    values, found = np.linalg.eigvalsh(rest), jdsim.diagnose(X, Z, measure=DEBIASED)
    assert_close(found.dropped_mass, -values[values < 0].sum() / np.abs(values).sum(), 1e-5)
    kept = np.linalg.norm(reference.u_center(reference.project_psd(rest))) / np.linalg.norm(k)
    assert_close(found.kept, kept, 1e-5)
