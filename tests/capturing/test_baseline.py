"""The mean Gram of random copies, and standardised layers, against float64."""

import gc
import weakref

import jax
import numpy as np
import pytest
from cases import assert_close, gaussian
from flax import linen, nnx
from test_capture import NET, TOKENS, LinenBlock, Net, X

from jdsim import baseline, capture, io, models, sweep
from jdsim.selftest import reference

KEY = jax.random.key(0)
LAYERS = ["block2", "a_head"]


class Recorder:
    """A `randomize` that keeps the copies that it makes."""

    def __init__(self):
        self.copies = []

    def __call__(self, model, key):
        self.copies.append(models.untrained(model, key))
        return self.copies[-1]

    def mean_gram(self, name, x=X, pool=lambda layer: layer):
        return np.mean([reference.gram(pool(net.by_hand(x)[name])) for net in self.copies], 0)


def assert_factors(z, gram):
    z = np.asarray(z, np.float64)
    assert z.shape[1] <= len(z)
    assert_close(z @ z.T, gram, 1e-5 * abs(gram).max())


def standard(layer):
    return (layer - layer.mean(0)) / layer.std(0)


@pytest.mark.parametrize(("networks", "widths"), [(1, [4, 3]), (3, [10, 9]), (8, [10, 10])])
@pytest.mark.slow
def test_it_is_a_factor_of_the_mean_gram(networks, widths):
    record = Recorder()
    result = baseline(NET, X, key=KEY, networks=networks, randomize=record, layers=LAYERS)
    assert [(name, z.shape[1]) for name, z in result.items()] == [*zip(LAYERS, widths, strict=True)]
    assert len({net.a_head.kernel[0, 0].item() for net in record.copies}) == networks
    again = baseline(NET, X, key=KEY, networks=networks, layers=LAYERS)
    for name, z in result.items():
        assert_factors(z, record.mean_gram(name))
        assert_close(again[name], z, 0)


def test_it_serves_as_a_confounder():
    record = Recorder()
    own = baseline(NET, X, key=KEY, randomize=record, layers="block2")
    xs, ys = (capture(net, X, layers="block2") for net in (NET, Net(1)))
    grams = (reference.gram(net.by_hand(X)["block2"]) for net in (NET, Net(1)))
    wanted = reference.dcka(*grams, record.mean_gram("block2"), kernel="precomputed")
    assert_close(sweep(xs, ys, inputs=own), wanted, 1e-5)


class Batches:
    """Can be read again, as a data loader can."""

    def __init__(self, rows, shuffle=False):
        self.rows, self.order = rows, np.random.default_rng(0).permutation if shuffle else np.copy

    def __iter__(self):
        return iter(np.split(self.order(self.rows), 2))


def test_the_options_of_capture(tmp_path):
    record = Recorder()
    options = {"layers": LAYERS, "pool": "mean", "standardize": True, "return_output": True}
    outputs, result = baseline(
        NET, Batches(TOKENS), key=KEY, networks=3, randomize=record, out=tmp_path, **options
    )
    assert_close(outputs, [net.by_hand(TOKENS)["a_head"] for net in record.copies], 1e-5)
    assert len(list(tmp_path.iterdir())) == 1 + len(LAYERS)
    for name, z in result.items():
        assert isinstance(z, np.memmap)
        wanted = record.mean_gram(name, TOKENS, lambda layer: standard(layer.mean(1)))
        assert_factors(io.load(tmp_path)[name], wanted)


def test_it_replaces_a_capture_only_on_request(tmp_path):
    layer = np.array(capture(NET, X, layers=LAYERS, out=tmp_path)["block2"])
    options = {"key": KEY, "networks": 3, "layers": LAYERS, "out": tmp_path}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        baseline(NET, X, **options)
    assert_close(io.load(tmp_path)["block2"], layer, 0)
    baseline(NET, X, overwrite=True, **options)
    assert baseline(NET, X, **options)["block2"].shape == (10, 10)


@pytest.mark.slow
def test_one_copy_lives_at_a_time_and_all_share_a_compilation():
    class Counted(Net):
        def __call__(self, x):
            traces.append(1)
            return super().__call__(x)

    def randomize(model, key):
        gc.collect()
        assert not any(made() for made in copies)
        copy = models.untrained(model, key)
        copies.append(weakref.ref(copy))
        return copy

    traces, copies = [], []
    baseline(Counted(), X, key=KEY, networks=3, randomize=randomize)
    assert (len(traces), len(copies)) == (1, 3)


def test_linen_copies_get_their_own_initialisers_and_are_traced_once():
    class Fixed(linen.Module):
        @linen.compact
        def __call__(self, x):
            traces.append(1)
            return linen.Dense(2, kernel_init=linen.initializers.ones)(LinenBlock()(x)[0] * 0 + x)

    traces = []
    model = Fixed().bind(Fixed().init(KEY, X))
    result = baseline(model, X, key=KEY, networks=3, layers="Dense_0")
    assert_factors(result["Dense_0"], reference.gram(X.sum(1)))
    # Our own init above, the copies' init, and their pass.
    assert len(traces) == 3


def test_narrow_layers_need_no_square_array():
    tall = gaussian(200_000, 4)
    z = baseline(NET, tall, key=KEY, networks=2, layers="a_head", max_bytes=1)["a_head"]
    assert z.shape == (200_000, 6)
    assert_close(np.sum(np.float64(z) ** 2), 1, 1e-5)


@pytest.mark.parametrize("networks", [1, 8])
def test_layers_with_no_baseline_are_named(networks):
    options = {"key": KEY, "networks": networks, "layers": "block2"}
    with pytest.warns(RuntimeWarning, match="removes nothing from block2"):
        assert not baseline(NET, 0 * X + 1, **options)["block2"].any()
    with pytest.warns(RuntimeWarning, match="NaN for block2"):
        assert np.isnan(baseline(NET, np.where(X > 1, np.nan, X), **options)["block2"]).any()


def test_progress_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    baseline(NET, X, key=KEY, layers=LAYERS)
    assert "baseline:   0%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter([X]), {}, "not an iterator"),
        (Batches(X, shuffle=True), {}, "Turn off shuffling"),
        (X, {"networks": 0}, "networks must be above 0"),
        (X, {"key": 0}, "jax.random.key"),
        (X, {"max_bytes": 100}, "baseline on 10 rows would need"),
    ],
)
def test_errors(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        baseline(NET, data, **{"key": KEY} | options)


class Identity(nnx.Module):
    def __call__(self, x):
        return x


@pytest.mark.parametrize("how", ["whole", "jit", "batches", "out"])
def test_standardize(how, tmp_path):
    x = gaussian(10, 2, 3) * np.float32([[1, 1e25, 1e-25], [1, 0, 0]])
    x[:, 1] += np.float32([1e4, 0.1, 0])
    wanted = np.zeros(x.shape)
    wanted.reshape(10, 6)[:, :4] = standard(np.float64(x).reshape(10, 6)[:, :4])
    # The rounding that another batch size can bring.
    x[9, 1, 1] = np.nextafter(x[9, 1, 1], 1)
    options = {"batch_size": 3} if how in ("batches", "out") else {}
    options |= {"out": tmp_path, "overwrite": True} if how == "out" else {}

    def run(x):
        return capture(nnx.Sequential(Identity()), x, standardize=True, **options)["layers.0"]

    run = jax.jit(run) if how == "jit" else run
    assert_close(run(x), wanted, 1e-5)
    x[3, 0, 0] = np.inf
    assert np.isnan(run(x)).all(0).ravel().tolist() == [True] + [False] * 5
