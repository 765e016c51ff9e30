"""`compare` on model objects and data in memory, against float64."""

import copy
import importlib
import itertools
import json
import shutil
from collections import OrderedDict

import jax
import numpy as np
import psutil
import pytest
import scipy.stats
import xarray
from cases import assert_close, gaussian
from flax import linen, nnx

from jdsim import (
    CKA,
    DCKA,
    Confounders,
    Cosine,
    Measure,
    baseline,
    capture,
    compare,
    io,
    models,
    sweep,
)
from jdsim.selftest import reference
from jdsim.stats import summary, sweep_intervals

X = gaussian(20, 24)
KEY = jax.random.key(0)
PLAIN = {"measures": [CKA()], "networks": 3}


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


def copies_of(net, networks, data=X):
    """Those that `baseline` draws with the key of the default seed."""

    def randomize(model, key):
        copies.append(models.untrained(model, key))
        return copies[-1]

    copies = []
    baseline(net, data, key=KEY, networks=networks, randomize=randomize)
    return copies


def dcka(xs, ys, own, theirs):
    sides = zip(xs, own, strict=True), list(zip(ys, theirs, strict=True))
    options = {"kernel": "precomputed", "debiased": True}
    return [[reference.dcka(x, y, a, b, **options) for y, b in sides[1]] for x, a in sides[0]]


def predicted(draws):
    """What one more normal draw stays above, and below, with a probability of 95% each."""
    k = len(draws)
    reach = scipy.stats.t(k - 1).ppf(0.95) * np.std(draws, 0, ddof=1) * (1 + 1 / k) ** 0.5
    return np.clip([np.mean(draws, 0) - reach, np.mean(draws, 0) + reach], -1, 1)


def bounds(*nulls):
    """The lowest and the highest of those."""
    ends = np.array(list(map(predicted, nulls)))
    return ends[:, 0].min(0), ends[:, 1].max(0)


def calibrated(score, chance):
    return np.maximum(0, score - chance) / np.maximum(1 - chance, 1e-9)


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
    assert list(json.loads(result.measures)) == ["DCKA", "CKA"]
    assert result.DCKA.title == "dCKA, debiased, untrained baseline"
    assert dict(result.sizes) == {"x": 9, "y": 9, "x_model": 4, "y_model": 4}
    copies = {name: np.array(list(map(grams, copies_of(net, 4)))) for name, net in nets.items()}
    for a, b in itertools.product(nets, repeat=2):
        xs, ys, block = copies[a], copies[b], result.sel(model_of_x=a, model_of_y=b)
        x, y = grams(nets[a]), grams(nets[b])
        scores = np.array(dcka(x, y, xs.sum(0), ys.sum(0)))
        baselines = [(xs.sum(0) - xs[i], ys.sum(0) - ys[i]) for i in range(4)]
        nulls = np.array(
            [
                [dcka(x, ys[i], *baselines[i]) for i in range(4)],
                [dcka(xs[i], y, *baselines[i]) for i in range(4)],
            ]
        )
        low, high = bounds(*nulls)
        assert_close(block.DCKA, scores, 1e-4)
        # Here untrained networks score higher than shuffles do.
        assert_close([block.DCKA_chance_low, block.DCKA_chance_high], [low, high], 1e-3)
        assert_close(block.DCKA_calibrated, calibrated(scores, high), 2e-3)
        best = [calibrated(scores.max(k), bounds(*nulls.max(k))[1]) for k in (-1, -2)]
        assert_close(
            result.DCKA_models.sel(x_model=a, y_model=b), np.concatenate(best).mean(), 2e-3
        )
    assert ((result.DCKA_calibrated > 0) == result.DCKA_above_chance).all()
    assert np.diag(result.DCKA_above_chance).all()
    assert_close(np.diag(result.DCKA_models), np.ones(4), 1e-4)


@pytest.mark.slow
def test_neither_the_order_nor_the_history_of_a_store_changes_a_score(nets, many, tmp_path):
    result, store = many
    before = set((store / "captures").iterdir())
    assert len(before) == 3 * 4
    # Without the model that its architecture's copies were drawn from.
    others = {2: nets["deep"], 0: nudged(nets["first"], 2), 1: nets["tuned"]}
    again = compare(others, data=X, networks=4, store=store)
    assert set((store / "captures").iterdir()) == before
    wanted = result.sel(model_of_x="deep", model_of_y="tuned")
    for name in ("DCKA", "DCKA_chance_high"):
        assert_close(again[name].sel(model_of_x=2, model_of_y=1), wanted[name], 1e-6)
    pair, swapped = (
        compare(nets[a], nets[b], X) for a, b in itertools.permutations(["deep", "tuned"])
    )
    for name in ("DCKA", "DCKA_chance_high", "DCKA_chance_low", "CKA_chance_high"):
        assert_close([pair[name], swapped[name].T], [wanted[name]] * 2, 1e-5)
    io.save(again, tmp_path / "scores.nc")
    assert xarray.load_dataset(tmp_path / "scores.nc").DCKA_models.equals(again.DCKA_models)


def files_in(folder):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in folder.rglob("*") if p.is_file()}


@pytest.mark.slow
def test_a_store_that_is_whole_damaged_or_newer(nets, many, tmp_path):
    result, store = many
    store = shutil.copytree(store, tmp_path / "store")
    before = files_in(store / "captures")
    for path in (store, *store.rglob("*")):
        path.chmod(0o555)
    assert compare(nets, data=X, networks=4, store=store).identical(result)
    for path in (store, *store.rglob("*")):
        path.chmod(0o755)
    assert files_in(store / "captures") == before

    first, second, *_ = sorted((store / "captures").iterdir())
    np.load(next(first.glob("*.npy")), mmap_mode="r+")[:5] = 0
    (second / "jdsim-layers.json").write_text('{"format": 2}')
    before = files_in(store / "captures")
    assert compare(nets, data=X, networks=4, store=store).identical(result)
    assert files_in(store / "captures").items() > before.items()

    (store / "jdsim-store.json").write_text('{"format": 2}')
    before = files_in(store)
    with pytest.raises(ValueError, match="newer jdsim"):
        compare(nets, data=X + 1, store=store)
    assert files_in(store) == before


@pytest.mark.slow
def test_a_store_at_a_url(nets, tmp_path):
    def counted(model, key):
        drawn.append(key)
        return models.untrained(model, key)

    drawn = []
    options = PLAIN | {"store": f"memory://{tmp_path.name}", "randomize": counted}
    first, second = (compare(nets["first"], data=X, **options) for _ in range(2))
    assert first.identical(second)
    # The second call draws only the copy by which it knows the architecture.
    assert len(drawn) == 3 + 1


@pytest.mark.slow
def test_a_measure_whose_helper_was_edited(nets, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (tmp_path / "helper.py").write_text("def scale(x):\n    return x\n")
    helper = importlib.import_module("helper")

    class Own(Measure):
        def embed(self, x):
            return x / jax.numpy.linalg.norm(x)

        def score(self, a, b):
            return helper.scale((a * b).sum())

    options = {"measures": [Own()], "networks": 3, "store": tmp_path / "store"}
    assert_close(np.diag(compare(nets["first"], data=X, **options).Own), [1, 1], 1e-5)
    (tmp_path / "helper.py").write_text("def scale(x):\n    return x / 2\n")
    importlib.reload(helper)
    jax.clear_caches()
    assert_close(np.diag(compare(nets["first"], data=X, **options).Own), [0.5, 0.5], 1e-5)


@pytest.mark.slow
def test_matching_many_models_by_depth(nets, many):
    whole, store = many
    result = compare(nets, data=X, networks=4, store=store, match="depth")
    assert result.CKA.dims == ("x_model", "y_model", "layer")
    assert list(result.x.sel(x_model="first")) == ["blocks.0", "blocks.0", "blocks.1"]
    cell = result.CKA_chance_high.sel(x_model="tanh", y_model="deep", layer="blocks.1")
    assert cell == whole.CKA_chance_high.sel(x="tanh: blocks.0", y="deep: blocks.1")
    assert result.CKA_models.equals(whole.CKA_models)


@pytest.mark.slow
def test_it_is_a_sweep_of_captures_against_baselines(nets):
    """With a loader, further confounders, a match and intervals."""
    a, b, extra = nets["first"], nets["deep"], gaussian(20, 1)
    loader = [(X[i : i + 5], np.arange(5)) for i in range(0, 20, 5)]
    options = {"match": "depth", "resamples": 10}
    result = compare(a, b, iter(loader), networks=3, inputs=extra, **options)
    own, theirs = (Confounders(baseline(net, X, key=KEY, networks=3), extra) for net in (a, b))
    options |= {"inputs": own, "inputs_y": theirs, "key": KEY, "measure": DCKA(debiased=True)}
    scores = sweep(capture(a, X), capture(b, X), **options)
    assert list(result.y) == list(scores.y)
    assert_close(result.DCKA, scores.sel(resample=0), 1e-4)
    assert_close(result.DCKA_high, sweep_intervals(scores).high.clip(-1, 1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("confounder", ["inputs", "previous"])
def test_the_papers_confounders(nets, confounder):
    a, b = nets["first"], nets["deep"]
    result = compare(a, b, X, confounder=confounder, measures=[DCKA()], networks=3)

    def table(a, b):
        def each(net):
            before = [reference.gram(X), *grams(net)[:-1]]
            return zip(
                grams(net), before[:1] * 3 if confounder == "inputs" else before, strict=False
            )

        return [
            [reference.dcka(x, y, z, w, kernel="precomputed") for y, w in each(b)]
            for x, z in each(a)
        ]

    assert_close(result.DCKA, table(a, b), 1e-4)
    xs, ys = copies_of(a, 3), copies_of(b, 3)
    low, _ = bounds([table(a, y) for y in ys], [table(x, b) for x in xs])
    assert_close(result.DCKA_chance_low, low.clip(0), 1e-3)
    assert confounder in result.DCKA.title

    quick = compare(a, b, X, confounder=confounder, measures=[DCKA()], chance=False)
    assert_close(quick.DCKA, table(a, b), 1e-4)
    assert list(quick) == ["DCKA", "x_top_share", "y_top_share"]
    assert (quick.networks, quick.copies_drawn) == (0, "")


@pytest.mark.slow
def test_unrelated_examples_are_at_chance(nets):
    """One model on two sets of wide examples. Plain CKA is high there, and so are its shuffles."""
    feeds = (lambda rows: rows[:, :24]), (lambda rows: rows[:, 24:])
    measures = {"DCKA": DCKA(debiased=True), "CKA": CKA()}
    data = np.random.default_rng(1).normal(size=(20, 48)).astype(np.float32)
    result = compare(nets["first"], data=data, preprocess=feeds, measures=measures)
    assert abs(result.DCKA).max() < 0.2
    assert result.CKA.min() > 0.3
    assert not (result.DCKA_above_chance | result.CKA_above_chance).any()

    def of_rank_one(model, key):
        copy = models.untrained(model, key)
        copy.blocks[0].kernel[...] = copy.blocks[0].kernel[...].at[:, 1:].set(0)
        return copy

    # Such copies score near 0, so only the shuffles show that the score is chance.
    result = compare(nets["first"], data=data, preprocess=feeds, randomize=of_rank_one, **PLAIN)
    assert (result.CKA_chance_low < 0.1).all()
    assert not result.CKA_above_chance.any()
    swapped = compare(
        nets["first"], data=data, preprocess=feeds[::-1], randomize=of_rank_one, **PLAIN
    )
    assert_close(swapped.CKA_chance_high.T, result.CKA_chance_high, 1e-6)


@pytest.mark.slow
def test_p_values_of_models_that_share_their_copies(nets):
    pair = {name: nets[name] for name in ("first", "tuned")}
    result = compare(pair, data=X, null=19, measures=[CKA()])
    copies = [grams(models.untrained(Net(0), jax.random.fold_in(KEY, i)))[1] for i in range(19)]
    nulls = np.array(
        [
            [reference.cka(grams(net)[1], k, kernel="precomputed") for k in copies]
            for net in pair.values()
        ]
    )
    cell = result.sel(x="first: blocks.1", y="tuned: blocks.1")
    assert_close(cell.CKA_pvalue, (1 + np.sum(nulls >= cell.CKA.values, 1).max()) / 20, 1e-9)
    assert_close([cell.CKA_chance_low, cell.CKA_chance_high], [nulls.min(), nulls.max()], 1e-5)
    assert ((result.CKA_pvalue <= 0.05) == result.CKA_above_chance).all()


@pytest.mark.slow
def test_a_trained_model_is_at_chance_against_untrained_ones():
    """Its weights are nearly of rank one, so it is nearer to any copy than two copies are."""
    trained = Net(0)
    trained.blocks[0].kernel[...] = np.linalg.svd(X - X.mean(0))[2].T * 0.8 ** np.arange(24)
    others = {seed: models.untrained(trained, jax.random.key(seed)) for seed in range(1, 21)}
    result = compare({0: trained} | others, data=X, against=0, confounder="inputs")
    assert result.DCKA_above_chance.sel(step=0).all()
    for name in ("DCKA", "CKA"):
        assert result[f"{name}_above_chance"].sel(step=list(others)).mean() <= 0.1


@pytest.mark.slow
def test_a_best_match_must_beat_the_best_of_its_row(nets):
    a, b = nets["first"], nets["deep"]
    result = compare(a, b, X, **PLAIN)

    def best(xs, ys):
        return [
            max(reference.cka(x, y, kernel="precomputed") for y in grams(ys)) for x in grams(xs)
        ]

    _, high = bounds([best(a, y) for y in copies_of(b, 3)], [best(x, b) for x in copies_of(a, 3)])
    assert_close(result.CKA_chance_best, high, 1e-4)
    table = summary(result)
    chance = np.maximum(
        high, [result.CKA_chance_high.sel(x=x, y=y) for x, y in table.match.items()]
    )
    assert_close(table.chance, chance, 1e-4)
    assert_close(table.calibrated, calibrated(best(a, b), chance), 1e-3)


@pytest.mark.slow
def test_the_same_numbers_give_one_table_in_any_dtype_or_shape():
    class Flat(Net):
        def __call__(self, x):
            return super().__call__(x.reshape(len(x), -1))

    counts = np.round(4 * abs(X))
    forms = counts, counts.astype(np.int32), counts.reshape(20, 1, 4, 6)
    first, *others = (
        compare(Flat(0), Flat(1), data, chance=False)
        for data in (*forms, np.uint8(counts).reshape(20, 2, 4, 3))
    )
    assert (first.standardize, first.DCKA.title) == (0, "dCKA, debiased, untrained baseline")
    for other in others:
        assert_close(other.DCKA, first.DCKA, 1e-6)


@pytest.mark.slow
def test_a_flax_model_shows_whether_it_takes_text_or_images():
    rngs = nnx.Rngs(0)
    text = nnx.Sequential(nnx.Embed(6, 24, rngs=rngs), nnx.Conv(24, 24, 2, rngs=rngs))
    assert compare(text, data=np.arange(60).reshape(20, 3) % 7 % 6, chance=False).standardize == 1
    vision = nnx.Sequential(nnx.Conv(2, 24, (2, 2), rngs=rngs))
    result = compare(vision, data=X.reshape(20, 3, 4, 2), chance=False)
    assert (result.standardize, result.DCKA.directions) == (0, 5)


@pytest.mark.slow
def test_cosine_on_matched_layers_of_several_widths():
    def net(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(24, 8, rngs=rngs), nnx.Linear(8, 5, rngs=rngs))

    a, b = net(0), nudged(net(0), 1)
    result = compare(a, b, X, measures=[Cosine()], match="layer")
    wanted = map(reference.cosine, capture(a, X).values(), capture(b, X).values())
    assert_close(result.Cosine, list(wanted), 1e-5)
    assert result.Cosine_above_chance.all()
    with pytest.raises(ValueError, match="one width"):
        compare(a, b, X, measures=[Cosine()], chance=False)


@pytest.mark.slow
def test_layers_that_do_not_fit_in_memory_give_the_same_scores(nets, monkeypatch):
    wanted = compare(nets["first"], nets["deep"], X)
    full = psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)
    assert compare(nets["first"], nets["deep"], X).identical(wanted)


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

    a, b = Words(), Counts().bind(Counts().init(KEY, counts(lines)))
    options = {"rows": 20, "networks": 3, "batch_size": 10, "measures": [CKA()]}
    result = compare(a, b, lines, preprocess=(ids, counts), **options)
    assert len(seen) == 20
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


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def mlp(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24))


@pytest.mark.slow
def test_a_hook_makes_another_model(torch, tmp_path):
    a = mlp(torch)
    b = copy.deepcopy(a)
    b[0].register_forward_hook(lambda module, args, output: output.clamp(min=0.3))
    options = {"layers": "2", "networks": 3, "store": tmp_path}
    result, swapped = compare(a, b, X, **options), compare(b, a, X, **options | {"store": None})
    wanted = reference.cka(*(model(torch.tensor(X)).detach() for model in (a, b)), debiased=True)
    assert wanted < 0.9
    assert_close(result.CKA, wanted, 1e-5)
    assert_close(result.DCKA, swapped.DCKA, 1e-6)


@pytest.mark.slow
def test_an_adapter_may_share_the_architecture(torch):
    class Lora(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down = base, torch.nn.Linear(24, 2, bias=False)
            self.up = torch.nn.Parameter(torch.zeros(2, 24))

        def forward(self, x):
            return self.base(x) + self.down(x) @ self.up

    a = mlp(torch)
    b = torch.nn.Sequential(Lora(a[0]), a[1], Lora(a[2]))
    wrapped = torch.nn.Sequential(OrderedDict(base_model=b))
    for other, prefix in ((b, ""), (wrapped, "base_model.")):
        result = compare(a, other, X, same_architecture=True)
        assert list(result.y) == [prefix + name for name in result.x.values]
        assert_close(np.diag(result.DCKA), 1, 1e-5)
    with pytest.raises(ValueError, match="Name the layers"):
        compare(a, b, X, layers="0", layers_y="?", same_architecture=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_a_model_against_its_int8_copy(torch, tmp_path):
    a = mlp(torch)
    b = torch.ao.quantization.quantize_dynamic(a, {torch.nn.Linear})
    result = compare(a, b, X, same_architecture=True, store=tmp_path)
    wanted = reference.cka(*(model(torch.tensor(X)).detach() for model in (a, b)), debiased=True)
    assert_close(result.CKA[-1, -1], wanted, 1e-5)
    assert np.diag(result.DCKA_above_chance).all()


@pytest.mark.slow
def test_a_sorted_loader_gives_the_sample_that_an_array_gives(torch):
    a, b, data = mlp(torch), mlp(torch), torch.tensor(gaussian(90, 24))
    labelled = torch.utils.data.TensorDataset(data, torch.arange(90) // 30)
    loader = torch.utils.data.DataLoader(labelled, batch_size=8)
    options = {"rows": 20, "seed": 2, "chance": False, "inputs": gaussian(90, 2)}
    result = compare(a, b, loader, **options)
    assert_close(result.DCKA, compare(a, b, data, **options).DCKA, 1e-5)
    assert (result.n, result.available) == (20, 90)


@pytest.mark.slow
def test_a_model_that_needs_all_its_rows_at_once(torch):
    class Graph(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(24, 24)

        def forward(self, x):
            return self.layer(x + x[torch.arange(40).roll(1)])

    a, b, x = Graph(), Graph(), torch.tensor(gaussian(40, 24))
    result = compare(a, b, x, batch_size=40, **PLAIN)
    assert_close(result.CKA, reference.cka(a(x).detach(), b(x).detach()), 1e-5)


@pytest.mark.slow
def test_copies_start_as_the_constructor_has_it(torch):
    class Orthogonal(torch.nn.Sequential):
        def __init__(self, width=24):
            super().__init__(torch.nn.Linear(24, width, bias=False), torch.nn.Tanh())
            torch.nn.init.orthogonal_(self[0].weight)

    class Unbuildable(Orthogonal):
        def __init__(self, width):
            super().__init__(width)

    options = {"measures": [CKA(debiased=True)], "layers": "1"}
    result = compare(Orthogonal(), Orthogonal(), X, **options)
    assert (result.CKA_calibrated.item(), result.copies_drawn) == (0, "by building Orthogonal anew")

    pair = Unbuildable(24), Unbuildable(24)
    default = compare(*pair, X, **options)
    assert default.CKA_calibrated > 0.5
    assert default.copies_drawn == "by each layer's own initialiser"
    given = compare(*pair, X, randomize=lambda model, key: Unbuildable(24), **options)
    assert_close(given.CKA_chance_low, result.CKA_chance_low, 0.05)
    again = compare(*pair, X, randomize=lambda model, key: Unbuildable(24), **options)
    assert given.identical(again)


@pytest.mark.slow
def test_images_and_six_captions_each_have_their_own_defaults(torch):
    nn = torch.nn
    images = torch.tensor(X).reshape(20, 2, 3, 4)
    vision = nn.Sequential(nn.Conv2d(2, 24, 2), nn.Tanh())
    text = nn.Sequential(nn.Embedding(6, 24), nn.Tanh())
    ids = torch.arange(20)[:, None] % 6
    feeds = (lambda rows: images[rows]), (lambda rows: ids[rows])
    options = {"layers": "1", "networks": 3}
    result = compare(vision, text, torch.arange(20), preprocess=feeds, **options)
    assert result.DCKA.title.endswith("5 directions removed from images")
    assert (result.x_standardize, result.y_standardize) == (0, 1)

    def pooled(model):
        return model(images).mean((2, 3)).detach().double().numpy()

    def standardized(model):
        layer = model(ids)[:, 0].detach().double().numpy()
        return layer / layer.std(0)

    x, y = reference.gram(pooled(vision)), reference.gram(standardized(text))
    z = sum(reference.gram(pooled(one)) for one in copies_of(vision, 3, images))
    w = sum(reference.gram(standardized(one)) for one in copies_of(text, 3, ids))
    rest = np.eye(20) - (top := np.linalg.eigh(z)[1][:, -5:]) @ top.T
    assert_close(result.DCKA, dcka([rest @ x @ rest], [y], [rest @ z @ rest], [w]), 1e-4)
    swapped = compare(text, vision, torch.arange(20), preprocess=feeds[::-1], **options)
    assert_close(swapped.DCKA, result.DCKA, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: compare(net, X), "needs data"),
        (lambda net: compare(net, net, 5), "data is a int"),
        (lambda net: compare(net, net, X[:5]), "gives 5 examples"),
        (lambda net: compare(net, net, ["a line"] * 20), "Pass preprocess="),
        (lambda net: compare(net, net, X, preprocess=lambda x: x[0]), "20 examples into 24 rows"),
        (lambda net: compare(net, net, X, image_size=32), "image_size has no effect"),
        (lambda net: compare(net, net, np.uint8(X).reshape(20, 4, 6), image_size=8), "by name"),
        (lambda net: compare(net, net, X, networks=2), "at least 3"),
        (lambda net: compare(net, net, X, chance=False, null=19), "null has no effect"),
        (lambda net: compare(net, net, X, batch_args=1), "batch_args has no effect"),
        (lambda net: compare(net, net, iter([X]), batch_size=5), "batch_size has no effect"),
        (lambda net: compare(net, net, X, device="cpu"), "device has no effect"),
        (lambda net: compare(net, net, X, inputs=X, **PLAIN), "inputs has no effect"),
        (lambda net: compare(net, net, X, pool_mask=X), "pool_mask must be"),
        (lambda net: compare(net, net, X, data_y=X, same_architecture=True), "same examples"),
        (lambda net: compare(net, net, iter([X, X]), rows=30), "cannot be sampled"),
        (lambda net: compare(net, net, X, confounder="pixels"), "'baseline', 'inputs'"),
        (lambda net: compare(net, net, X, null=10**9), "at most"),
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
