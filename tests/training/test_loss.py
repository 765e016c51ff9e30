from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ROUTES, assert_close, gaussian, triple

from jdsim import DCKA, dcka_loss
from jdsim.selftest import reference

X, Y, Z = triple()
debiased = partial(reference.dcka, debiased=True)


def test_distance_from_a_traced_target():
    targets = np.float32([0, 0.1, 0.9, 1])
    losses = jax.vmap(lambda target: dcka_loss(X, Y, Z, target=target))(targets)
    assert_close(losses, abs(debiased(X, Y, Z) - targets), 1e-5)


def test_the_papers_loss_and_its_worst_value():
    for options in ({"debiased": False}, {"measure": DCKA()}):
        assert_close(dcka_loss(X, Y, Z, **options), 1 - reference.dcka(X, Y, Z), 1e-5)
        assert_close(dcka_loss(0 * X, Y, Z, target=0.3, **options), 0.7, 1e-6)
    with pytest.raises(ValueError, match=r"measure replaces the options \['debiased'\]"):
        dcka_loss(X, Y, Z, measure=DCKA(), debiased=True)


def test_wide_noise_is_far_from_any_teacher():
    x, y, z = (gaussian(200, 2048, seed=seed) for seed in range(3))
    assert_close(dcka_loss(x, y, z), 1, 0.03)


@pytest.mark.slow
def test_too_few_real_rows():
    mask = np.arange(60) < 3
    with pytest.raises(ValueError, match="at least 4 rows, but x has 3"):
        dcka_loss(X[:3], Y[:3], Z[:3])
    with pytest.raises(ValueError, match="at least 4 rows, but mask keeps 3"):
        dcka_loss(X, Y, Z, mask=mask)
    step = jax.jit(jax.value_and_grad(dcka_loss))
    for rows in range(4):
        loss, gradient = step(X, Y, Z, mask=np.arange(60) < rows)
        assert loss == 2
        assert not gradient.any()


@pytest.mark.parametrize(
    "options",
    [{"kernel": "rbf", "bandwidth": 2}, {"kernel": "rbf", "debiased": False}, {"psd": False}],
    ids=str,
)
@pytest.mark.slow
def test_options_are_those_of_dcka(options):
    mask, own = np.arange(60) < 50, np.sin(Z)
    wanted = 1 - debiased(X[mask], Y[mask], Z[mask], own[mask], **options)
    assert_close(dcka_loss(X, Y, Z, own, mask=mask, **options), wanted, 1e-5)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_collapse_costs_the_most_and_bad_numbers_give_nan(route):
    step = jax.jit(
        jax.value_and_grad(lambda *a, t: dcka_loss(*a, target=t, method=route), argnums=(0, 1, 2))
    )
    for collapsed in (0 * X + 2, np.pad(Z, ((0, 0), (0, 12)))):
        for target, worst in [(1.0, 2), (0.0, 1), (0.3, 1.3)]:
            loss, gradients = step(collapsed, Y, Z, t=target)
            assert_close(loss, worst, 1e-6)
            assert not any(g.any() for g in gradients)
    for arrays in [(X * np.nan, Y, Z), (0 * X, Y + np.inf, Z), (X, Y, Z * np.nan)]:
        assert np.isnan(step(*arrays, t=1.0)[0])


@pytest.mark.slow
def test_half_precision_activations_get_their_own_dtype_back():
    gradient = jax.jit(jax.grad(dcka_loss))(jnp.asarray(X, jnp.bfloat16), Y, Z)
    assert gradient.dtype == jnp.bfloat16
    assert jnp.isfinite(gradient).all()


@pytest.mark.slow
def test_descent_reaches_the_target():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 200))

    @jax.jit
    def step(x, state, target):
        updates, state = optimizer.update(jax.grad(dcka_loss)(x, Y, Z, target=target), state)
        return x + updates, state

    for target in (0.1, 0.95):
        x, state = X, optimizer.init(X)
        for _ in range(200):
            x, state = step(x, state, target)
        assert_close(debiased(x, Y, Z), target, 0.01)
