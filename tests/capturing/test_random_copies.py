"""Untrained copies of Flax models: nothing trained survives, and the scales are Flax's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, gaussian
from flax import linen, nnx

from jdsim import models

KEY = jax.random.key(0)
TRAINED = 7.0


def after_training(variables):
    return jax.tree.map(lambda a: a + TRAINED if a.dtype.kind in "fV" else a, variables)


def assert_drawn_alike(copy, new):
    """Each array has the dtype, the mean and the spread of a new model's."""
    ours, theirs = (jax.tree.leaves_with_path(tree) for tree in (copy, new))
    for (path, a), (_, b) in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype, path
        a, b = np.float64(a), np.float64(b)
        assert abs(a.mean() - b.mean()) <= 0.2 * b.std(), path
        assert abs(a.std() - b.std()) <= 0.15 * b.std(), path


class Zoo(nnx.Module):
    def __init__(self, rngs):
        def layer(key):
            own = nnx.Rngs(key)
            return nnx.Linear(16, 16, rngs=own), nnx.LayerNorm(16, rngs=own)

        self.half = nnx.Linear(64, 16, param_dtype=jnp.bfloat16, rngs=rngs)
        self.conv = nnx.Conv(32, 16, (2, 2), feature_group_count=2, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=rngs)
        self.words, self.act = nnx.Embed(64, 16, rngs=rngs), nnx.PReLU()
        self.norm, self.rms = nnx.BatchNorm(16, rngs=rngs), nnx.RMSNorm(16, rngs=rngs)
        self.stack = nnx.data(nnx.vmap(layer)(jax.random.split(rngs(), 4)))
        self.positions = nnx.Param(rngs.normal((1, 64, 16)) / 8)
        self.step = models.ResNet(18, width=16, rngs=rngs).stem


def test_nnx():
    new = Zoo(nnx.Rngs(0))
    model = after_training(new)
    model.eval()
    copy = models.untrained(model, KEY)
    assert_drawn_alike(copy, new)
    assert copy.norm.use_running_average
    assert_drawn_alike(model, after_training(new))
    same, other = (models.untrained(model, key) for key in (KEY, jax.random.key(1)))
    assert_close(same.conv.kernel[...], copy.conv.kernel[...], 0)
    assert (other.conv.kernel[...] != copy.conv.kernel[...]).all()


def with_table(table):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.table = nnx.Variable(jnp.asarray(table))
    return model


def test_a_stored_array_that_nothing_makes_anew_is_refused():
    for model in (
        with_table(gaussian(3, 3)),
        linen.Dense(2).bind({"codes": {"table": gaussian(3)}}),
    ):
        with pytest.raises(TypeError, match=r"table.* is no parameter.*randomize="):
            models.untrained(model, KEY)
    assert_close(models.untrained(with_table(np.arange(3)), KEY).table[...], [0, 1, 2], 0)


@pytest.mark.parametrize("name", ["B", "w_b", "beta", "A", "composition", "w_emb"])
def test_a_matrix_is_drawn_whatever_its_name(name):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    setattr(model, name, nnx.Param(jnp.ones((100, 50))))
    model.b = nnx.Param(jnp.ones(50))
    copy = models.untrained(model, KEY)
    assert_close(getattr(copy, name)[...].std(), 0.1, 0.01)
    assert not copy.b[...].any()


class Linen(linen.Module):
    std: float = 32**-0.5

    @linen.compact
    def __call__(self, x):
        x = linen.MultiHeadAttention(4)(linen.BatchNorm(use_running_average=True)(x))
        return linen.Dense(32, kernel_init=linen.initializers.normal(self.std))(x)


TOKENS = gaussian(2, 3, 32)


@pytest.mark.parametrize(("module", "args"), [(Linen(), ()), (Linen(3.0), (TOKENS,))])
@pytest.mark.slow
def test_linen_by_the_rule_and_by_its_own_init(module, args):
    new = jax.jit(module.init)(jax.random.key(5), TOKENS)
    model = module.bind(after_training(new))
    assert_drawn_alike(models.untrained(model, KEY, *args).variables, new)
    assert_drawn_alike(model.variables, after_training(new))


@pytest.mark.slow
def test_the_papers_copies_of_linen_models():
    model = Linen().bind(after_training(jax.jit(Linen().init)(KEY, TOKENS)))

    def kernel(copy):
        assert_close(copy.variables["batch_stats"]["BatchNorm_0"]["mean"], TRAINED, 0)
        return np.ravel(copy.variables["params"]["Dense_0"]["kernel"])

    assert_close(np.std(kernel(models.add_noise(model, KEY, std=3)) - kernel(model)), 3, 0.3)
    assert_close(np.mean(kernel(models.reinitialize(model, KEY, std=3)) ** 2), 9, 1.5)
    shuffled = kernel(models.permute_weights(model, KEY))
    assert_close(np.sort(shuffled), np.sort(kernel(model)), 0)
    assert np.mean(shuffled == kernel(model)) < 0.1


@pytest.mark.parametrize(("model", "message"), [(Linen(), "model.bind"), (len, "must be a Flax")])
def test_what_is_no_model(model, message):
    with pytest.raises(TypeError, match=message):
        models.untrained(model, KEY)
