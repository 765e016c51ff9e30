"""Expected layers come from NumPy, on the model's own weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, gaussian
from flax import linen, nnx
from typer.testing import CliRunner

from jdsim import CKA, capture, io, stream, sweep
from jdsim.cli.app import app
from jdsim.selftest import reference

X = gaussian(10, 4)
TOKENS = gaussian(10, 5, 4)


def affine(x, kernel, bias):
    return np.asarray(x, np.float64) @ np.asarray(kernel[...]) + np.asarray(bias[...])


def linear(module, x):
    return affine(x, module.kernel, module.bias)


def assert_layers(actual, wanted):
    assert list(actual) == list(wanted)
    for name, layer in wanted.items():
        assert_close(actual[name], layer, 1e-5)


class Dense(nnx.Linear):
    """Inherits its `__call__`."""


class Block(nnx.Module):
    def __init__(self, rngs):
        self.inner = Dense(4, 4, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.inner(x))


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.block10, self.block2, self.a_head = Block(rngs), Block(rngs), Dense(4, 3, rngs=rngs)

    def __call__(self, x, scale=1.0, mask=None):
        return self.a_head(self.block10(self.block2(x * scale)))

    def by_hand(self, x, *names):
        layers = {}
        for name in ("block2", "block10"):
            layers[f"{name}.inner"] = linear(getattr(self, name).inner, x)
            layers[name] = x = np.tanh(layers[f"{name}.inner"])
        layers["a_head"] = linear(self.a_head, x)
        return {name: layers[name] for name in names or layers}


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        return jnp.tanh(linen.Dense(4)(x)), None


NET = Net()


def test_every_layer_in_the_order_of_execution():
    assert_layers(capture(NET, X), NET.by_hand(X))
    assert_layers(jax.jit(capture)(NET, X), NET.by_hand(X))
    assert_layers(capture(NET, X, model_kwargs={"scale": 2.0}), NET.by_hand(2 * X))


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        (["a_head", "block2"], ["block2", "a_head"]),
        ("block*", ["block2", "block10"]),
        ("*.inner", ["block2.inner", "block10.inner"]),
        (nnx.Linear, ["block2.inner", "block10.inner", "a_head"]),
        ([Block, "block2*", "block2.inner"], ["block2.inner", "block2", "block10"]),
    ],
)
def test_selection(layers, names):
    assert_layers(capture(NET, X, layers=layers), NET.by_hand(X, *names))


def test_gradient_and_output_of_one_pass():
    def captured(model):
        output, layers = capture(model, X, layers="block2", return_output=True)
        return (output**2).sum() + (layers["block2"] ** 3).sum()

    def plain(model):
        return (model(X) ** 2).sum() + (model.block2(X) ** 3).sum()

    actual, wanted = (jax.tree.leaves(nnx.jit(nnx.grad(f))(NET)) for f in (captured, plain))
    for a, b in zip(actual, wanted, strict=True):
        assert_close(a, b, 1e-5)


def test_vmap_over_models():
    nets = [Net(1), Net(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *nets)
    layers = jax.vmap(lambda net: capture(net, X))(stacked)
    assert_layers({name: a[1] for name, a in layers.items()}, nets[1].by_hand(X))


def test_a_second_model_of_one_shape_is_not_traced_again():
    traces = []

    class Counted(Net):
        def __call__(self, x):
            traces.append(1)
            return super().__call__(x)

    for seed in (1, 2):
        assert_layers(capture(Counted(seed), X), Net(seed).by_hand(X))
    assert len(traces) == 1


def test_pools():
    full = NET.by_hand(TOKENS)["block2"]
    mask = np.arange(5) >= np.arange(10)[:, None] % 4
    padded = np.where(mask[..., None], TOKENS, np.nan)

    def pooled(x, **options):
        return capture(NET, x, layers="block2", **options)["block2"]

    assert_close(pooled(TOKENS, pool="mean"), full.mean(1), 1e-5)
    assert_close(pooled(TOKENS.reshape(10, 5, 1, 4), pool="mean"), full.mean(1), 1e-5)
    assert_close(pooled(TOKENS, pool="first"), full[:, 0], 1e-5)
    assert_close(pooled(TOKENS, pool=lambda h: h.max(1)), full.max(1), 1e-5)
    assert_close(pooled(X, pool="mean"), NET.by_hand(X)["block2"], 1e-5)
    means = [row[kept].mean(0) for row, kept in zip(full, mask, strict=True)]
    assert_close(pooled(padded, pool="mean", pool_mask=mask.astype(int)), means, 1e-5)
    assert_close(pooled(padded, pool="mean", pool_mask=mask, batch_size=4), means, 1e-5)
    assert_close(
        pooled(padded, pool="first", pool_mask=mask), full[range(10), mask.argmax(1)], 1e-5
    )
    pieces = ({"x": padded[i : i + 4], "mask": mask[i : i + 4]} for i in range(0, 10, 4))
    assert_close(pooled(pieces, pool="mean", pool_mask=lambda x, mask: mask), means, 1e-5)


def test_batches_and_iterators_keep_the_short_last_batch():
    output, layers = capture(NET, X, batch_size=3, return_output=True)
    assert_layers(layers, NET.by_hand(X))
    assert_close(output, NET.by_hand(X)["a_head"], 1e-5)
    assert_layers(capture(NET, iter([X[:3], (X[3:9], 1.0), X[9:]])), NET.by_hand(X))
    assert_layers(jax.jit(lambda x: capture(NET, x, batch_size=9))(X), NET.by_hand(X))


def test_layers_feed_sweep_and_stream():
    wanted = NET.by_hand(X, "block2", "block10")
    score = reference.cka(*wanted.values())
    swept = sweep(capture(NET, X, layers="block*"), measure=CKA())
    batches = ((capture(NET, x, layers="block*"),) * 2 for x in (X[:5], X[5:]))
    for result in (swept, stream(batches, measure=CKA())):
        assert_close(result.sel(x="block2", y="block10"), score, 1e-5)


class Odd(nnx.Module):
    def __init__(self):
        self.twice, self.pair, self.record = Block(nnx.Rngs(0)), Pair(), Record()

    def __call__(self, x):
        return self.record(self.pair(self.twice(self.twice(x)))[0])


class Pair(nnx.Module):
    def __call__(self, x):
        return x + 1, x + 2, x.sum()


class Record(nnx.Module):
    def __call__(self, x):
        return {"mean": x * 2, "scale": x * 3, "none": None}


def test_repeated_calls_tuples_and_dicts():
    model = Odd()
    first = np.tanh(linear(model.twice.inner, X))
    h = np.tanh(linear(model.twice.inner, first))
    wanted = {"twice#0": first, "twice#1": h, "pair:0": h + 1, "pair:1": h + 2}
    wanted |= {"record:mean": 2 * h + 2, "record:scale": 3 * h + 3}
    assert_layers(capture(model, X, layers="*"), wanted)
    assert list(capture(model, X, layers=["twice#1", "pair:1"])) == ["twice#1", "pair:1"]
    with pytest.raises(ValueError, match=r"'twice#2' matches nothing.*twice#1"):
        capture(model, X, layers="twice#2")


class Scanned(nnx.Module):
    """As many layers as examples, so that mixing up the two axes changes no shape."""

    def __init__(self, how):
        self.blocks, self.how = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(self.keys()), how

    def keys(self):
        return jax.random.split(jax.random.key(0), len(X))

    def __call__(self, x):
        if self.how == "nnx":
            step = nnx.remat(lambda h, block: block(h))
            return nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        graph, state = nnx.split(self.blocks)
        step = jax.jit(lambda h, one: (nnx.merge(graph, one)(h), None))
        return jax.lax.scan(step, x, state, reverse=self.how == "reverse")[0]


def unrolled(kernels, biases, name):
    h, layers = X, {}
    for i, weights in enumerate(zip(kernels, biases, strict=True)):
        layers[f"{name}#{i}"] = h = np.tanh(affine(h, *weights))
    return layers


@pytest.mark.parametrize("how", ["nnx", "lax", "reverse"])
def test_layers_under_a_scan(how):
    model = Scanned(how)
    inner, order = model.blocks.inner, slice(None, None, -1 if how == "reverse" else 1)
    wanted = unrolled(inner.kernel[order], inner.bias[order], "blocks")
    assert_layers(capture(model, X, layers=Block), wanted)
    captured = jax.grad(lambda x: capture(model, x, layers="blocks#9")["blocks#9"].sum())(X)
    assert_close(captured, nnx.grad(lambda x, m: m(x).sum())(X, model), 1e-5)


def test_a_model_that_maps_over_its_examples():
    class Mapped(Net):
        def __call__(self, x):
            return jax.vmap(super().__call__, 1)(x.T)

    assert_layers(capture(Mapped(), X), NET.by_hand(X))


@pytest.mark.parametrize("tokens", [5, 10])
def test_a_model_that_maps_over_its_tokens(tokens):
    class Mapped(Net):
        def __call__(self, x):
            return jax.vmap(super().__call__, 1, 1)(x)

    x = gaussian(10, tokens, 4)
    wanted = NET.by_hand(x, "block2")
    assert_layers(capture(Mapped(), x, layers="block2"), wanted)
    pooled = capture(Mapped(), x, layers="block2", pool="mean")
    assert_close(pooled["block2"], wanted["block2"].mean(1), 1e-5)


def test_a_table_of_positions_is_no_layer():
    class Positioned(Net):
        def __call__(self, x):
            return self.a_head(x + self.block2(jnp.ones(x.shape[1:])))

    assert list(capture(Positioned(), gaussian(5, 5, 4))) == ["a_head"]


def test_the_last_token_and_all_tokens(tmp_path):
    full, mask = NET.by_hand(TOKENS)["block2"], np.arange(5) >= np.arange(10)[:, None] % 4
    mask[::2] = mask[::2, ::-1]
    options = {"layers": "block2", "pool_mask": mask}
    last = [row[kept][-1] for row, kept in zip(full, mask, strict=True)]
    assert_close(capture(NET, TOKENS, pool="last", **options)["block2"], last, 1e-5)
    layers = capture(NET, TOKENS, pool="tokens", batch_size=5, out=tmp_path, **options)
    assert_close(layers["block2"], full[mask], 1e-5)
    for found in (layers, io.load(tmp_path), capture(NET, TOKENS, pool="tokens", **options)):
        assert_close(found["block2"].groups, mask.nonzero()[0], 0)
    channels_first = capture(NET, TOKENS, layers="block2", pool="mean", axes="BCT")
    assert_close(channels_first["block2"], full.mean(2), 1e-5)


def test_a_loader_of_examples_and_labels():
    layers = capture(nnx.Sequential(NET.block2), iter([(X, np.arange(10))]))
    assert_close(layers["layers.0"], NET.by_hand(X)["block2"], 1e-5)


def test_the_newer_remat():
    class Saving(Net):
        def __call__(self, x):
            return jax.checkpoint(super().__call__)(x)

    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        assert_layers(capture(Saving(), X), NET.by_hand(X))
    finally:
        jax.config.update("jax_remat3", before)


def test_a_linen_module_inside_nnx():
    bridged = nnx.bridge.ToNNX(LinenBlock(), rngs=nnx.Rngs(0)).lazy_init(X)
    inner = affine(X, bridged.Dense_0["kernel"], bridged.Dense_0["bias"])
    assert_layers(capture(bridged, X), {"Dense_0": inner})
    wanted = {"layers.0.Dense_0": inner, "layers.0": np.tanh(inner)}
    assert_layers(capture(nnx.Sequential(bridged), X), wanted)


def test_linen():
    class Model(linen.Module):
        widths: list

        @linen.compact
        def __call__(self, x):
            lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
            x, _ = linen.scan(linen.remat(LinenBlock), **lifted)(name="stack")(x, None)
            return linen.jit(linen.Dense)(self.widths[0], name="head")(x)

    model = Model([3])
    variables = model.init(jax.random.key(0), X)
    stack, head = variables["params"]["stack"]["Dense_0"], variables["params"]["head"]
    wanted = unrolled(stack["kernel"], stack["bias"], "stack")
    wanted["head"] = affine(wanted["stack#2"], **head)
    assert_close(model.apply(variables, X), wanted["head"], 1e-5)
    assert_layers(capture(model.bind(variables), X, layers="*"), wanted)
    assert_layers(jax.jit(lambda v: capture(model.bind(v), X, layers="*"))(variables), wanted)
    with pytest.raises(TypeError, match="bind"):
        capture(model, X)


def noisy():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def test_a_model_in_training_mode_is_evaluated_and_keeps_its_mode():
    model = noisy()
    assert_close(capture(model, X)["layers.1"], X, 1e-4)
    assert not model.layers[0].mean[...].any()
    assert model.layers[1].rngs.count[...] == 0
    assert not model.layers[0].use_running_average
    assert not model.layers[1].deterministic


def test_update_state_acts_as_a_plain_call():
    model, twin = noisy(), noisy()
    step = nnx.jit(lambda model: capture(model, X, return_output=True, update_state=True)[0])
    for _ in range(2):
        assert_close(step(model), twin(X), 1e-5)
    assert_close(model.layers[0].mean[...], 0.75 * X.mean(0), 1e-6)


def test_training_mode_in_linen():
    model = linen.Sequential([linen.BatchNorm(False, momentum=0.5), linen.Dropout(0.5, (), False)])
    key = jax.random.key(0)
    variables = model.init({"params": key, "dropout": key}, X)
    bound = model.bind(variables, rngs={"dropout": key}, mutable=["batch_stats"])
    with pytest.raises(ValueError, match=r"layers_0 uses the batch's statistics.*update_state"):
        capture(bound, X)
    assert not bound.variables["batch_stats"]["layers_0"]["mean"].any()
    output, _ = capture(bound, X, return_output=True, update_state=True)
    assert_close(bound.variables["batch_stats"]["layers_0"]["mean"], X.mean(0) / 2, 1e-6)
    assert_close(output, model.apply(variables, X, rngs={"dropout": key}, mutable=True)[0], 1e-5)


def test_an_exception_leaves_the_model_as_it_was():
    model = Net()
    before = nnx.graphdef(model)
    with pytest.raises(TypeError, match="dot_general"):
        capture(model, gaussian(10, 7))
    assert nnx.graphdef(model) == before
    assert_layers(capture(model, X), NET.by_hand(X))


def test_a_module_inside_a_cond_is_refused_but_does_not_block_others():
    class Gated(Net):
        def __call__(self, x):
            return self.a_head(jax.lax.cond(x.sum() < 1e9, lambda: self.block2(x), lambda: x))

    wanted = linear(NET.a_head, NET.by_hand(X)["block2"])
    assert_layers(capture(Gated(), X), {"a_head": wanted})
    with pytest.raises(ValueError, match="inside cond"):
        capture(Gated(), X, layers="block2")


def test_out_writes_a_folder_that_keeps_names_and_order(tmp_path):
    names = ["z", "=1+1", "../x", "层1", "Z"]

    class Named(nnx.Module):
        def __init__(self):
            self.parts = nnx.Dict({name: Block(nnx.Rngs(i)) for i, name in enumerate(names)})

        def __call__(self, x):
            return [self.parts[name](x) for name in names]

    model, folder = Named(), tmp_path / "new" / "layers"
    wanted = {f"parts.{n}": np.tanh(linear(model.parts[n].inner, X)) for n in names}
    capture(NET, X, out=folder, pool=lambda h: h.astype(jnp.bfloat16))
    assert_close(io.load(folder)["block2"], NET.by_hand(X)["block2"], 1e-2)
    layers = capture(model, iter([X[:9], X[9:]]), layers=Block, out=folder, overwrite=True)
    assert all(isinstance(layer, np.memmap) for layer in layers.values())
    assert_layers(layers, wanted)
    assert_layers(io.load(folder), wanted)
    assert len(list(tmp_path.rglob("*.npy"))) == len(names)
    shown = CliRunner().invoke(app, ["compare", str(folder), "--measure", "cka", "--full"]).output
    assert f"{reference.cka(wanted['parts.z'], wanted['parts.层1']):.4f}" in shown


def test_out_loses_nothing(tmp_path):
    def failing():
        yield X
        raise KeyboardInterrupt

    capture(NET, X, out=tmp_path)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        capture(Net(1), failing(), out=tmp_path, overwrite=True)
    assert sorted(tmp_path.iterdir()) == before
    assert_layers(io.load(tmp_path), NET.by_hand(X))
    np.save(tmp_path / "mine.npy", X)
    with pytest.raises(FileExistsError, match=r"mine\.npy"):
        capture(NET, X, out=tmp_path)
    assert list(io.load(tmp_path)) == [*NET.by_hand(X), "mine"]


@pytest.mark.parametrize("standardize", [False, True])
def test_out_takes_the_same_capture_again_and_no_other(tmp_path, standardize):
    options = {"out": tmp_path, "standardize": standardize}
    first = {name: np.array(layer) for name, layer in capture(NET, X, **options).items()}
    capture(NET, X, batch_size=5, **options)
    unread = iter([X[:5], X[5:]])
    for model, data, layers in [
        (Net(1), unread, None),
        (NET, X, "block2"),
        (NET, X[:5], None),
        (NET, np.vstack([X[:9], X[:1]]), None),
    ]:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            capture(model, data, layers=layers, **options)
    assert len(list(unread)) == 1
    assert_layers(io.load(tmp_path), first)


def test_a_failed_write_names_its_file(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*000-block2\.inner\.npy"):
            capture(NET, X, out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_the_index_of_format_1_opens_and_others_are_refused(tmp_path):
    np.save(tmp_path / "000-b_0.npy", X)
    index = tmp_path / "jdsim-layers.json"
    index.write_text('{"format": 1, "layers": {"b#0": "000-b_0.npy"}}')
    assert_layers(io.load(tmp_path), {"b#0": X})
    for text, message in [('{"format": 2}', "newer jdsim"), ('{"format": 1, "lay', "damaged")]:
        index.write_text(text)
        with pytest.raises(ValueError, match=message):
            io.load(tmp_path)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ([X], {"layers": "blok2"}, r"nearest names are \['block2'"),
        ([X], {"layers": nnx.Conv}, "'Conv' matches nothing"),
        ([X], {"layers": []}, "layers is empty"),
        ([X], {"layers": [NET.block2]}, "holds a Block"),
        ([X], {"pool": "max"}, "pool='max'"),
        ([X], {"pool": jnp.sum}, "one row per example"),
        ([X], {"batch_size": 0}, "batch_size must be above 0"),
        ([X[:0]], {}, "no array"),
        ([TOKENS], {"pool": "mean", "pool_mask": X > 0}, r"\(10, 4\), but block2.inner"),
        ([iter([])], {}, "no batch"),
        ([iter([X])], {"batch_size": 2}, "batches already"),
        ([iter([TOKENS, TOKENS[:, :2]])], {}, "pad the batches alike"),
    ],
)
def test_errors(args, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        capture(NET, *args, **options)
