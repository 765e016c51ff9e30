"""Flax models where another tensor lies near the one meant, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, default_layers, gaussian
from flax import linen, nnx
from test_capture import NET, TOKENS, Block, Net, X, affine, assert_layers, linear

from jdsim import CKA, capture, compare, models

MASK = np.arange(5) < np.arange(10)[:, None] % 4 + 2


class Masked(Net):
    def __call__(self, x, attention_mask=None):
        return super().__call__(x)


@pytest.mark.parametrize("mask", [MASK, np.where(MASK, 0, -np.inf)])
def test_the_attention_mask_is_the_default_mask(mask):
    def layer(*args, **options):
        return capture(Masked(), *args, layers="block2", **options)["block2"]

    full = NET.by_hand(TOKENS)["block2"]
    zeroed = full * MASK[..., None]
    assert_close(layer(TOKENS, mask, pool="mean"), zeroed.sum(1) / MASK.sum(1)[:, None], 1e-5)
    assert_close(layer(iter([(TOKENS, mask)]), pool="tokens"), full[MASK], 1e-5)
    assert_close(layer(TOKENS, model_kwargs={"attention_mask": mask}), zeroed, 1e-5)
    assert_close(layer(TOKENS, mask, pool_mask=False), full, 1e-5)
    with pytest.raises(ValueError, match=r"padding is unknown.*pool_mask=False"):
        layer(TOKENS, mask[:, :3], pool="mean")


class Embedder(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 4, rngs=nnx.Rngs(1))

    def encode(self, x):
        return 2 * self.linear(x)


class Residual(nnx.Module):
    def __init__(self):
        self.embedder, self.block, self.router = Embedder(), Block(nnx.Rngs(0)), Block(nnx.Rngs(2))

    def __call__(self, x):
        h = self.embedder.encode(x)
        self.sow(nnx.Intermediate, "half", h / 2)
        return self.router((h + self.block(h)).reshape(-1, 4))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_methods_sown_values_inputs_and_routers():
    model = Residual()
    h = 2 * linear(model.embedder.linear, TOKENS)
    branch = np.tanh(linear(model.block.inner, h))
    wanted = {"embedder:encode": h, "half": h / 2, "block": branch}
    assert_layers(capture(model, TOKENS, layers="*"), wanted)
    found = capture(model, TOKENS, layers=["r*:input", "router"], axes={"router": "BC"})
    routed = np.tanh(linear(model.router.inner, h + branch))
    assert_layers(found, {"router:input": h + branch, "router": routed})
    with pytest.raises(ValueError, match="name its axes with axes="):
        capture(model, TOKENS, layers="router")


class LinenCoder(linen.Module):
    @linen.compact
    def encode(self, x):
        h = linen.Dense(4)(x)
        self.sow("intermediates", "squares", h**2)
        return h + 1


def test_methods_and_sown_values_in_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return LinenCoder(name="coder").encode(x)

    variables = {"params": Model().init(jax.random.key(0), X)["params"]}
    h = affine(X, **variables["params"]["coder"]["Dense_0"])
    wanted = {"coder.Dense_0": h, "coder.squares": h**2, "coder:encode": h + 1}
    assert_layers(capture(Model().bind(variables), X), wanted)


def test_a_token_first_rnn_is_refused():
    rnn = nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)), time_major=True)
    with pytest.raises(ValueError, match=r"layers.0 takes tokens first"):
        capture(nnx.Sequential(rnn), TOKENS)


def test_layers_before_a_random_draw_are_read_and_later_ones_refused():
    class Sampling(Net):
        def __init__(self):
            super().__init__()
            self.rngs = nnx.Rngs(0)

        def __call__(self, x):
            return self.a_head(self.block2(x) + jax.random.normal(self.rngs(), x.shape))

    assert_layers(capture(Sampling(), X, layers="block2"), NET.by_hand(X, "block2"))
    with pytest.raises(ValueError, match=r"random numbers before a_head.*update_state=True"):
        capture(Sampling(), X)


class Mlp(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up = nnx.Einsum("nd,df->nf", (128, 16), rngs=rngs)
        self.down, self.scale = nnx.Param(jnp.zeros((64, 16))), nnx.Param(jnp.zeros(16))


class Holder(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


def stack():
    return jax.tree.map(lambda a: jnp.stack([a] * 6), Mlp())


def test_a_stack_of_layers_is_no_fan_in():
    plain = {"w": (6, 32, 16), "table": (50, 16)}
    conv = Holder(kernel=nnx.Param(jnp.zeros((4, 16, 64))), bias=nnx.Param(jnp.zeros(64)))
    model = Holder(
        blocks=stack(), conv=conv, **{k: nnx.Param(jnp.zeros(s)) for k, s in plain.items()}
    )
    copy = models.untrained(model, jax.random.key(0))
    drawn = copy.blocks.up.kernel, copy.blocks.down, copy.w, copy.conv.kernel
    assert_close(
        [1 / np.var(one[...]) / n for one, n in zip(drawn, (128, 64, 32, 64), strict=True)],
        [1] * 4,
        0.1,
    )
    assert_close(copy.blocks.scale[...], np.ones((6, 16)), 0)


@pytest.mark.slow
def test_compare_on_a_model_in_training_mode_and_on_an_lstm():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), Block(rngs), Block(rngs))
    options = {"data": gaussian(24, 5, 4), "measures": [CKA()], "networks": 3}
    result = compare(model, nnx.clone(model), **options)
    assert list(result.x) == ["layers.1", "layers.2"]
    assert_close(np.diag(result.CKA), [1, 1], 1e-5)
    lstm = nnx.Sequential(nnx.RNN(nnx.LSTMCell(4, 4, rngs=rngs), return_carry=True))
    with pytest.raises(ValueError, match=r"'layers.0:0.0', 'layers.0:0.1', 'layers.0:1'"):
        compare(lstm, **options)


class Pair(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


class Chain(Holder):
    """Calls its children in the order of their names. `scanned` is a stack of layers."""

    def __call__(self, x):
        for name, child in nnx.iter_children(self):
            if name == "scanned":
                x = nnx.scan(lambda x, one: one(x), out_axes=nnx.Carry)(x, child)
            else:
                x = nnx.Sequential(*child)(x) if isinstance(child, nnx.List) else child(x)
        return x


class LinenPair(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(linen.Dense(4)(x))


class LinenTrunk(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = LinenPair()(x)
        return LinenPair()(x)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(LinenTrunk(name="encoder")(x))


@pytest.mark.slow
def test_blocks_anywhere_in_a_flax_model():
    head, rngs, x = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Rngs(0), gaussian(10, 4)
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), Pair(rngs), Pair(rngs))
    for trunk, wanted in [
        (Chain(first=Pair(rngs), second=Pair(rngs)), ["first", "second"]),
        (Chain(blocks=nnx.List([Block(rngs), Block(rngs)])), ["blocks.0", "blocks.1"]),
        (nnx.Sequential(Block(rngs), nnx.relu, Block(rngs)), ["layers.0", "layers.2"]),
        (Chain(scanned=stacked), ["scanned#0", "scanned#1"]),
    ]:
        assert default_layers(Chain(body=trunk, head=head), x) == [f"body.{n}" for n in wanted]
    plain = nnx.Sequential(head, nnx.relu, nnx.Linear(4, 4, rngs=rngs))
    assert default_layers(plain, x) == ["layers.0", "layers.2"]
    bound = LinenNet().bind(LinenNet().init(jax.random.key(0), x))
    assert default_layers(bound, x) == ["encoder.LinenPair_0", "encoder.LinenPair_1"]


@pytest.mark.slow
def test_the_second_model_takes_those_of_the_layers_that_it_has():
    rngs = nnx.Rngs(0)
    first = Chain(a_head=Block(rngs), block2=Block(rngs), h1=Pair(rngs))
    layers = ["block?", "h?", "*head:input", Pair]
    result = compare(first, NET, X, layers=layers, measures=[CKA()], chance=False)
    assert list(result.y) == ["block2", "a_head:input"]
