"""Preparing once, and comparing many."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, equations, expected, gaussian, networks, tolerance, triple

from jdsim import CKA, DCKA, DRSA, RSA, dcka, pairwise
from jdsim.selftest import reference

FOUR = [CKA(), DCKA(), RSA(), DRSA()]
X, Y, Z = triple()
WIDE, OTHER, _ = networks(Z, 70, 20, seed=3)


def table(measure, xs, ys, inputs, inputs_y):
    return [
        [expected(measure, x, y, z, own) for y, own in zip(ys, inputs_y, strict=False)]
        for x, z in zip(xs, inputs, strict=False)
    ]


def shared_table(measure, xs, ys):
    return table(measure, xs, ys, [Z] * len(xs), [Z] * len(ys))


@pytest.mark.parametrize("options", [{}, {"psd": False}, {"psd": False, "debiased": True}], ids=str)
@pytest.mark.slow
def test_any_two_forms_and_confounders_compare(options):
    dense, factored = (DCKA(method=route, **options) for route in ("eigh", "lowrank"))
    own = np.sin(Z)
    for first, second in itertools.product([dense, factored], repeat=2):
        a, b = first.prepare(X, second.prepare_inputs(Z)), second.prepare(Y, own)
        assert_close(first.compare(a, b), expected(first, X, Y, Z, own), 1e-5)


@pytest.mark.slow
def test_prepared_values_are_pytrees():
    measure = DCKA()
    confounder = jax.jit(measure.prepare_inputs)(Z)
    stack = jax.vmap(measure.prepare, (0, None))(np.stack([X, OTHER]), confounder)
    scores = jax.jit(jax.vmap(measure.compare, (0, None)))(stack, measure.prepare(Y, confounder))
    assert_close(scores, [reference.dcka(a, Y, Z) for a in (X, OTHER)], 1e-5)
    assert_close(dcka(X, Y, confounder, confounder), reference.dcka(X, Y, Z), 1e-5)


@pytest.mark.slow
def test_prepared_inputs_remember_their_mask():
    mask = np.arange(60) % 3 > 0
    confounder = DCKA().prepare_inputs(Z, mask=mask)
    assert_close(dcka(X, Y, confounder), reference.dcka(X[mask], Y[mask], Z[mask]), 1e-5)
    assert np.isnan(jax.jit(lambda other: dcka(X, Y, confounder, mask=other))(~mask))


@pytest.mark.parametrize("measure", [*FOUR, DCKA(psd=False, debiased=True)], ids=repr)
@pytest.mark.slow
def test_mixed_widths_keep_their_order(measure):
    xs, ys = [X, WIDE, OTHER], [WIDE, Y]
    wanted = shared_table(measure, xs, ys)
    assert_close(pairwise(xs, ys, inputs=Z, measure=measure), wanted, tolerance(measure))
    assert_close(pairwise(ys, xs, inputs=Z, measure=measure).T, wanted, tolerance(measure))
    alone = pairwise(xs, inputs=measure.prepare_inputs(Z), measure=measure)
    assert_close(alone, shared_table(measure, xs, xs), tolerance(measure))
    np.testing.assert_array_equal(alone, alone.T)


@pytest.mark.parametrize("measure", [DCKA(method="eigh"), RSA()], ids=repr)
def test_dense_tables_of_many_slabs(measure):
    x, y, z = triple(n=301, q=20)
    wanted = table(measure, [x, y], [x, y], [z, z], [z, z])
    assert_close(pairwise([x, y], inputs=z, measure=measure), wanted, 1e-5)


def test_stacks_under_jit_and_vmap():
    stack = np.stack([X, OTHER])
    scores = jax.jit(jax.vmap(lambda xs: pairwise(xs, [Y], inputs=Z)))(
        np.stack([stack, stack[::-1]])
    )
    wanted = shared_table(DCKA(), stack, [Y])
    assert_close(scores, [wanted, wanted[::-1]], 1e-5)


@pytest.mark.parametrize("measure", [DCKA(), DRSA()], ids=repr)
@pytest.mark.slow
def test_a_confounder_for_each_representation(measure):
    wanted = table(measure, [X, OTHER], [Y], [Z, X], [OTHER])
    listed = pairwise([X, OTHER], [Y], inputs=[Z, X], inputs_y=[OTHER], measure=measure)
    assert_close(listed, wanted, tolerance(measure))
    named = pairwise(
        {"block2": X, "block10": OTHER},
        {"head": Y},
        inputs={"block10": X, "head": OTHER, "block2": measure.prepare_inputs(Z)},
        measure=measure,
    )
    assert_close(named, wanted, tolerance(measure))


def test_mask():
    mask = np.arange(60) % 3 > 0
    padded = np.where(mask[:, None], X, np.nan)
    wanted = reference.dcka(X[mask], Y[mask], Z[mask])
    assert_close(pairwise([padded], [Y], inputs=Z, mask=mask), [[wanted]], 1e-5)


@pytest.mark.parametrize("measure", FOUR, ids=repr)
@pytest.mark.slow
def test_bad_layers_spoil_only_their_own_cells(measure):
    spoiled = X.copy()
    spoiled[3, 3] = np.nan
    scores = np.asarray(pairwise([X, spoiled, 0 * X, OTHER], inputs=Z, measure=measure))
    assert np.isnan(scores[1:3]).all()
    assert np.isnan(scores[:, 1:3]).all()
    assert_close(scores[::3, ::3], shared_table(measure, [X, OTHER], [X, OTHER]), 1e-4)


@pytest.mark.parametrize(
    "measure", [DCKA(), CKA(debiased=True), DRSA(correlation="pearson")], ids=repr
)
def test_gradients_pass_bad_layers_by(measure):
    def total(x):
        return jnp.nansum(pairwise([x], [Y, np.nan * Y, 0 * Y], inputs=Z, measure=measure))

    direction = gaussian(*X.shape, seed=4).astype(np.float64)
    up, down = (expected(measure, X + s * direction, Y, Z) for s in (1e-6, -1e-6))
    slope = np.vdot(jax.jit(jax.grad(total))(X), direction)
    np.testing.assert_allclose(slope, (up - down) / 2e-6, rtol=1e-3)


@pytest.mark.slow
def test_each_representation_and_the_inputs_are_prepared_once():
    seen = []

    def kernel(rows):
        jax.debug.callback(lambda first: seen.append(float(first)), rows[0, 0])
        return rows @ rows.T

    arrays = gaussian(6, 30, 4)
    pairwise(arrays[:2], arrays[2:5], inputs=arrays[5], measure=DCKA(kernel=kernel))
    jax.effects_barrier()
    assert sorted(seen) == sorted(arrays[:, 0, 0].tolist())


def test_the_program_does_not_grow_with_equal_layers():
    def decompositions(count):
        jaxpr = jax.make_jaxpr(lambda xs: pairwise(xs, inputs=Z))([X] * count).jaxpr
        return sum(e.primitive.name in ("eigh", "qr") for e in equations(jaxpr))

    assert 0 < decompositions(12) == decompositions(2)


@pytest.mark.parametrize("measure", [CKA(debiased=True), DCKA(psd=False, debiased=True)], ids=repr)
@pytest.mark.slow
def test_a_layer_with_a_huge_row_among_ordinary_ones(measure):
    huge = X.copy()
    huge[0] *= 1e4
    xs, ys = [X, huge], [huge, OTHER]
    wanted = shared_table(measure, xs, ys)
    assert_close(pairwise(xs, ys, inputs=Z, measure=measure), wanted, 1e-4)
