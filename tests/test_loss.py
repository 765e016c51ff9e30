import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import ROUTES, assert_close, triple

from jdsim import dcka_loss
from jdsim.selftest import reference

X, Y, Z = triple()


def test_distance_from_a_traced_target():
    targets = np.float32([0, 0.1, 0.9, 1])
    losses = jax.vmap(lambda target: dcka_loss(X, Y, Z, target=target))(targets)
    assert_close(losses, abs(reference.dcka(X, Y, Z) - targets), 1e-5)


@pytest.mark.parametrize(
    "options",
    [{"kernel": "rbf", "bandwidth": 2, "intercept": True}, {"psd": False, "debiased": True}],
    ids=str,
)
@pytest.mark.slow
def test_options_are_those_of_dcka(options):
    mask, own = np.arange(60) < 50, np.sin(Z)
    wanted = 1 - reference.dcka(X[mask], Y[mask], Z[mask], own[mask], **options)
    assert_close(dcka_loss(X, Y, Z, own, mask=mask, **options), wanted, 1e-5)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_collapse_costs_the_most_and_bad_numbers_give_nan(route):
    step = jax.jit(
        jax.value_and_grad(lambda *a, t: dcka_loss(*a, target=t, method=route), argnums=(0, 1, 2))
    )
    for collapsed in (0 * X + 2, np.pad(Z, ((0, 0), (0, 12)))):
        for target, worst in [(1.0, 1), (0.0, 1), (0.3, 0.7)]:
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
        assert_close(reference.dcka(x, Y, Z), target, 0.01)
