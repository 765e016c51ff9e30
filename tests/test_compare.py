"""`compare` on model objects and data in memory, against float64."""

import itertools
import json

import jax
import numpy as np
import pytest
import xarray
from cases import assert_close, gaussian
from flax import linen, nnx

from jdsim import CKA, Confounders, baseline, capture, compare, io, models, sweep
from jdsim.selftest import reference
from jdsim.stats import sweep_intervals

X = gaussian(20, 24)
KEYS = jax.random.split(jax.random.key(0), 3)


class Net(nnx.Module):
    def __init__(self, seed, depth=2, activation=jax.nn.relu):
        rngs = nnx.Rngs(seed)
        self.blocks = nnx.List([nnx.Linear(24, 24, rngs=rngs) for _ in range(depth)])
        self.activation = activation

    def __call__(self, x):
        for block in self.blocks:
            x = self.activation(block(x))
        return x


def grams(net):
    x, found = np.float64(X), []
    for block in net.blocks:
        x = x @ np.asarray(block.kernel[...]) + np.asarray(block.bias[...])
        found.append(reference.gram(x))
        x = np.maximum(x, 0) if net.activation is jax.nn.relu else np.tanh(x)
    return np.array(found)


def grams_of_copies(net, number, networks):
    """Those of the copies that `baseline` draws with the key of the architecture of that number."""

    def randomize(model, key):
        copies.append(models.untrained(model, key))
        return copies[-1]

    copies = []
    baseline(net, X, key=KEYS[number], networks=networks, randomize=randomize)
    return np.array(list(map(grams, copies)))


def dcka(xs, ys, own, theirs):
    sides = zip(xs, own, strict=True), list(zip(ys, theirs, strict=True))
    return [
        [reference.dcka(x, y, a, b, kernel="precomputed") for y, b in sides[1]] for x, a in sides[0]
    ]


def calibrated(score, chance):
    return np.maximum(0, (score - chance) / (1 - chance))


def nudged(net, seed):
    return models.add_noise(net, jax.random.key(seed), std=0.3, relative=True)


@pytest.fixture(scope="module")
def nets():
    # Only its activation tells the third from the first.
    first = Net(0)
    return {
        "first": first,
        "tuned": nudged(first, 1),
        "tanh": Net(0, 2, jax.nn.tanh),
        "deep": Net(0, 3),
    }


@pytest.fixture(scope="module")
def many(nets, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    return compare(nets, data=X, networks=4, store=store), store


@pytest.mark.slow
def test_every_pair_of_many_models_against_float64(nets, many):
    result, _ = many
    numbers = dict(zip(nets, [0, 0, 1, 2], strict=True))
    assert [one["architecture"] for one in json.loads(result.models)] == [0, 0, 1, 2]
    assert dict(result.sizes) == {"x": 9, "y": 9, "x_model": 4, "y_model": 4}
    copies = {name: grams_of_copies(net, numbers[name], 4) for name, net in nets.items()}
    for a, b in itertools.product(nets, repeat=2):
        xs, ys, block = copies[a], copies[b], result.sel(model_of_x=a, model_of_y=b)
        scores = np.array(dcka(grams(nets[a]), grams(nets[b]), xs.sum(0), ys.sum(0)))
        if numbers[a] == numbers[b]:
            pairs = itertools.permutations(xs, 2)
            chance = [dcka(x, y, *[xs.sum(0) - x - y] * 2) for x, y in pairs]
        else:
            chance = [dcka(x, y, xs.sum(0) - x, ys.sum(0) - y) for x in xs for y in ys]
        high = np.max(chance, 0)
        assert_close(block.DCKA, scores, 1e-4)
        assert_close(
            [block.DCKA_chance_low, block.DCKA_chance_high], [np.min(chance, 0), high], 1e-4
        )
        assert_close(block.DCKA_calibrated, calibrated(scores, high), 1e-3)
        best = [calibrated(scores.max(axis), high.max(axis)) for axis in (0, 1)]
        assert_close(
            result.DCKA_models.sel(x_model=a, y_model=b), np.concatenate(best).mean(), 1e-3
        )
    assert ((result.DCKA_calibrated > 0) == result.DCKA_above_chance).all()
    assert_close(np.diag(result.DCKA_models), np.ones(4), 1e-4)

    plain = [
        reference.cka(x[1], y[0], kernel="precomputed")
        for x, y in itertools.permutations(copies["first"], 2)
    ]
    assert_close(
        result.CKA_chance_high.sel(x="first: blocks.1", y="tuned: blocks.0"), max(plain), 1e-5
    )


@pytest.mark.slow
def test_a_store_runs_only_the_model_that_changed(nets, many, tmp_path):
    result, store = many
    before = set((store / "captures").iterdir())
    assert len(before) == 4 + 3 * 4
    # In another order, and without the model that its architecture's copies were drawn from.
    others = {"deep": nets["deep"], "new": nudged(nets["first"], 2), "tuned": nets["tuned"]}
    again = compare(others, data=X, networks=4, store=store)
    assert len(set((store / "captures").iterdir()) - before) == 1
    pair = {"model_of_x": "deep", "model_of_y": "tuned"}
    assert_close(again.DCKA_calibrated.sel(pair), result.DCKA_calibrated.sel(pair), 1e-6)
    io.save(again, tmp_path / "scores.nc")
    assert xarray.load_dataset(tmp_path / "scores.nc").DCKA_models.equals(again.DCKA_models)


@pytest.mark.slow
def test_matching_many_models_by_depth(nets, many):
    whole, store = many
    result = compare(nets, data=X, networks=4, store=store, match="depth", measures=[CKA()])
    assert result.CKA.dims == ("x_model", "y_model", "layer")
    assert list(result.x.sel(x_model="first")) == ["blocks.0", "blocks.0", "blocks.1"]
    cell = result.CKA_chance_high.sel(x_model="tanh", y_model="deep", layer="blocks.1")
    assert cell == whole.CKA_chance_high.sel(x="tanh: blocks.0", y="deep: blocks.1")
    assert result.CKA_models.equals(whole.CKA_models)


@pytest.mark.slow
def test_it_is_a_sweep_of_captures_against_baselines(nets):
    """With a loader, further confounders, a match and intervals."""
    a, b, extra = nets["first"], nets["deep"], gaussian(30, 1)
    loader = [(np.r_[X, X[:10]][i : i + 6], np.arange(6)) for i in range(0, 30, 6)]
    options = {"match": "depth", "resamples": 10}
    with pytest.warns(UserWarning, match="only the first 20 examples"):
        result = compare(a, b, iter(loader), rows=20, networks=2, inputs=extra, **options)
    own, theirs = (
        Confounders(baseline(net, X, key=key, networks=2), extra[:20])
        for net, key in zip((a, b), KEYS, strict=False)
    )
    scores = sweep(
        capture(a, X), capture(b, X), inputs=own, inputs_y=theirs, key=jax.random.key(0), **options
    )
    assert list(result.y) == list(scores.y)
    assert_close(result.DCKA, scores.sel(resample=0), 1e-4)
    assert_close(result.DCKA_high, sweep_intervals(scores).high.clip(0, 1), 1e-4)


@pytest.mark.slow
def test_p_values_of_models_that_share_their_copies(nets):
    pair = {name: nets[name] for name in ("first", "tuned")}
    result = compare(pair, data=X, networks=2, null=19, measures=[CKA()])
    null = [grams(models.untrained(Net(0), jax.random.fold_in(KEYS[0], i)))[1] for i in range(38)]
    null = [
        reference.cka(x, y, kernel="precomputed") for x, y in zip(null[:19], null[19:], strict=True)
    ]
    cell = result.sel(x="first: blocks.1", y="tuned: blocks.1")
    assert_close(cell.CKA_pvalue, (1 + np.sum(null >= cell.CKA.values)) / 20, 1e-9)
    assert result.CKA_pvalue.sel(model_of_x="first", model_of_y="first").isnull().all()
    assert result.networks == 3


@pytest.mark.slow
def test_torch_against_linen_on_words_with_their_own_preprocessing():
    torch = pytest.importorskip("torch")
    lines = [" ".join(map(str, range(i, 20, 3 + i % 5))) for i in range(12)] * 2
    seen = []

    class Words(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(20, 24)

        def forward(self, ids, attention_mask):
            return self.embed(ids)

    class Counts(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(24)(x)

    def ids(part):
        seen.extend(part)
        rows = [torch.tensor([*map(int, line.split())]) for line in part]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        return {"ids": padded.clip(0), "attention_mask": padded >= 0}

    def counts(part):
        return np.float32([[str(word) in line.split() for word in range(20)] for line in part])

    a, b = Words(), Counts().bind(Counts().init(KEYS[0], counts(lines)))
    options = {"rows": 20, "networks": 2, "batch_size": 10, "measures": [CKA()]}
    result = compare(a, b, lines, preprocess=(ids, counts), **options)
    assert seen == [lines[i * 24 // 20] for i in range(20)]
    x = counts(seen) / counts(seen).sum(1, keepdims=True) @ a.embed.weight.detach().numpy()
    y = counts(seen) @ np.asarray(b.variables["params"]["Dense_0"]["kernel"])
    assert_close(result.CKA.item(), reference.cka(x / x.std(0), y / y.std(0)), 1e-5)

    tokens = compare(a, a, lines, preprocess=ids, pool="tokens", resamples=10, **options)
    rows = capture(
        a, ids(seen[:20])["ids"], 0, pool="tokens", pool_mask=ids(seen[:20])["attention_mask"]
    )
    assert_close([tokens.CKA.item(), tokens.CKA_low.item()], [1, 1], 1e-5)
    assert tokens.CKA.n == len(rows["embed"])
    with pytest.raises(ValueError, match="cuts the examples into other rows"):
        compare(a, b, lines, preprocess=(ids, counts), pool="tokens", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: compare(net, X), "needs data"),
        (lambda net: compare(net, net, 5), "data is a int"),
        (lambda net: compare(net, net, X[:5]), "gives 5 examples"),
        (lambda net: compare(net, net, ["a line"] * 20), "Pass preprocess="),
        (lambda net: compare(net, net, X, preprocess=lambda x: x[0]), "20 examples into 24 rows"),
        (lambda net: compare(net, net, X, image_size=32), "image_size is for models by name"),
        (lambda net: compare(len, net, X), "must be a Flax NNX module"),
        (lambda net: compare({"a": net}, data=X), "two or more models"),
        (lambda net: compare({"a": net, "b": net}, data=X, layers={"c": "*"}), "a key of layers"),
        (lambda net: compare({"a": net, "b": net}, data=X, layers_y="*"), "for a second model"),
        (lambda net: compare({"a": net, "b": net}, data=X, match={"a": "b"}), "match"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(NET)


NET = Net(0)
