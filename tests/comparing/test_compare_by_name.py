"""From model folders and a folder or file of examples to scores, on tiny made-up models."""

import json
import os
import re
import shutil

import jax
import numpy as np
import pandas
import pytest
import tokenizers
import xarray
from cases import assert_close, examples_in, patches
from PIL import Image
from typer.testing import CliRunner

import jdsim
from jdsim import io, models
from jdsim.cli.app import app
from jdsim.selftest import reference

torch = pytest.importorskip("torch")
timm, transformers = map(pytest.importorskip, ["timm", "transformers"])
pytestmark = pytest.mark.slow

from safetensors.torch import save_file  # noqa: E402

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = np.random.default_rng(0).integers(1, 30, (20, 9))
LINES = [" ".join(f"w{word}" for word in row[: 2 + i % 7]) for i, row in enumerate(WORDS)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    torch.manual_seed(0)
    for i, pixels in enumerate(patches(20, 32).reshape(20, 32, 32, 3).astype(np.uint8)):
        (folder := root / "photos" / f"class{i // 10}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{i}.PNG")
    (root / "photos/notes.txt").write_text("stray")
    (root / "lines.txt").write_text("\r\n\r\n".join(LINES), encoding="utf-8-sig")

    (root / "resnet").mkdir()
    resnet = timm.create_model("test_resnet")
    save_file(resnet.state_dict(), root / "resnet/model.safetensors")
    settings = resnet.pretrained_cfg | {"input_size": [3, 32, 32]}
    config = {"architecture": "test_resnet", "pretrained_cfg": settings}
    (root / "resnet/config.json").write_text(json.dumps(config))
    config = transformers.ViTConfig(**SMALL, intermediate_size=16, image_size=32)
    transformers.ViTModel(config).save_pretrained(root / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(root / "vit")

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(30)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for name in "ab":
        config = transformers.LlamaConfig(**SMALL, intermediate_size=16, vocab_size=30)
        transformers.LlamaForCausalLM(config).save_pretrained(root / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / name)
    return root


def mean_states(model, depth):
    """One sentence at a time, less its first token. Llama's first state is its word embeddings."""
    with torch.no_grad():
        ids = (torch.tensor([[int(word[1:]) for word in line.split()]]) for line in LINES)
        states = (model(one, output_hidden_states=True).hidden_states[depth] for one in ids)
        return np.float64([one[0, 1:].mean(0) for one in states])


def by_hand(model):
    states = mean_states(model, 1)
    return (states - states.mean(0)) / states.std(0)


def work_in(store):
    files = (path for path in store.rglob("*") if "sweeps" not in path.parts and path.is_file())
    return {path: path.stat().st_mtime_ns for path in files if path.parent != store}


def test_text_against_a_reference_and_resuming(site, tmp_path):
    options = {"networks": 3, "batch_size": 8, "store": tmp_path}
    result = jdsim.compare(site / "a", site / "b", site / "lines.txt", **options)
    a, b = (transformers.AutoModel.from_pretrained(site / name) for name in "ab")
    real = [reference.gram(by_hand(model)) for model in (a, b)]
    copies = []

    def noted(model, key):
        copies.append(reference.gram(by_hand(copy := models.untrained(model, key))))
        return copy

    # `compare` draws its copies as `baseline` does.
    ids, key = torch.tensor(WORDS), jax.random.key(0)
    jdsim.baseline(a, ids, key=key, networks=3, randomize=noted, layers="layers.0")
    variant = {"kernel": "precomputed", "debiased": True}
    cell = result.sel(x="layers.0", y="layers.0")
    assert_close(cell.DCKA, reference.dcka(*real, sum(copies), **variant), 1e-4)
    assert_close(cell.CKA, reference.cka(*real, **variant), 1e-4)
    assert (result.n, result.standardize, result.timm_version) == (20, 1, timm.__version__)

    before = work_in(tmp_path)
    assert jdsim.compare(site / "a", site / "b", site / "lines.txt", **options).identical(result)
    assert work_in(tmp_path) == before


def test_the_papers_method_on_text(site):
    options = {"confounder": "inputs", "measures": [jdsim.DCKA()], "standardize": False}
    result = jdsim.compare(site / "a", site / "b", LINES, networks=3, **options)
    pair = [transformers.AutoModel.from_pretrained(site / name) for name in "ab"]
    layers, words = ([mean_states(model, depth) for model in pair] for depth in (1, 0))
    assert_close(result.DCKA[0, 0], reference.dcka(*layers, *words), 1e-4)


def test_a_store_notices_an_edited_config_or_tokenizer(site, tmp_path):
    options = {"data": LINES, "networks": 3, "store": tmp_path / "store", "measures": [jdsim.CKA()]}
    other = shutil.copytree(site / "a", tmp_path / "other")
    itself = jdsim.compare(site / "a", other, **options)
    assert_close(np.diag(itself.CKA), [1, 1], 1e-5)

    def assert_scores_are_new():
        result = jdsim.compare(site / "a", other, **options)
        assert result.equals(jdsim.compare(site / "a", other, **options | {"store": None}))
        assert result.CKA[1, 1] < 0.999

    config = json.loads((site / "a/config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"hidden_act": "sigmoid"}))
    assert_scores_are_new()
    shutil.copy(site / "a/config.json", other)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {f"w{i}": 29 - i for i in range(30)}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert_scores_are_new()


def test_many_models_from_the_command_line(site, tmp_path, monkeypatch):
    shutil.copytree(site / "a", tmp_path / "c")
    np.save(tmp_path / "lengths.npy", [len(line) for line in LINES])
    line = f"compare a b {tmp_path}/c --data lines.txt --measure cka,dcka --pool words"
    line += f" --inputs {tmp_path}/lengths.npy --out {tmp_path}/s.csv --plot {tmp_path}/s.svg"
    result = run(site, monkeypatch, line)
    assert result.exit_code == 0, result.stderr
    assert re.search(r"1 a +1.00 +0.\d\d +1.00", result.stdout)
    cells = pandas.read_csv(tmp_path / "s.csv").set_index(["x", "y"])
    assert len(cells) == 6 * 6
    assert_close(
        cells.loc["a: layers.1", f"{tmp_path}/c: layers.1"][["CKA", "CKA_models"]].astype(float),
        [1, 1],
        1e-5,
    )
    assert "between models" in (tmp_path / "s.svg").read_text()


def run(site, monkeypatch, line):
    monkeypatch.chdir(site)
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_images_from_the_command_line(site, tmp_path, monkeypatch):
    outputs = f"--out {tmp_path}/s.nc --plot {tmp_path}/s.svg"
    result = run(site, monkeypatch, f"compare resnet vit --data photos --networks 3 {outputs}")
    assert result.exit_code == 0, result.stderr
    assert "notes.txt" in result.stderr
    variant = "dCKA, debiased, untrained baseline, 5 directions removed"
    assert result.stdout.startswith(f"{variant}, on 20 examples:\n")
    assert re.search(r"\d of 4 layers have a best match above chance", result.stdout)
    assert len(re.findall(r"^ layer\d\.0 ", result.stdout, re.M)) == 4
    assert "copies were drawn by each layer's own initialiser" in result.stdout
    scores = xarray.load_dataset(tmp_path / "s.nc")
    assert (scores.DCKA.directions, scores.x_model, scores.sizes) == (5, "resnet", {"x": 4, "y": 2})
    assert all(f"<!-- {name} -->" in (tmp_path / "s.svg").read_text() for name in ("resnet", "vit"))

    for name in ("resnet", "vit"):
        assert (
            run(
                site, monkeypatch, f"capture {name} --data photos --out {tmp_path}/{name}"
            ).exit_code
            == 0
        )
    x, y = (next(iter(io.load(tmp_path / name).values())) for name in ("resnet", "vit"))
    assert_close(scores.CKA[0, 0], reference.cka(x, y, debiased=True), 1e-5)
    line = f"capture vit --data photos --out {tmp_path}/resnet"
    assert "--overwrite" in run(site, monkeypatch, line).stderr
    assert run(site, monkeypatch, f"{line} --overwrite").exit_code == 0
    assert list(io.load(tmp_path / "resnet")) == list(scores.y)


def test_tables_and_checkpoints_from_the_command_line(site, tmp_path, monkeypatch):
    for name, lines in {"x": LINES, "y": LINES[::-1]}.items():
        table = pandas.DataFrame({"first": "w1 w2 w3", "second": lines, "score": 2.5})
        table.to_csv(tmp_path / f"{name}.csv", header=False, index=False)
    flags = f"--data {tmp_path}/x.csv --column 1 --networks 3 --measure cka --out {tmp_path}/s.nc"
    a, b = (by_hand(transformers.AutoModel.from_pretrained(site / name)) for name in "ab")

    result = run(site, monkeypatch, f"compare a --data-y {tmp_path}/y.csv {flags}")
    assert result.exit_code == 0, result.stderr
    assert_close(xarray.load_dataset(tmp_path / "s.nc").CKA[0, 0], reference.cka(a, a[::-1]), 1e-4)

    late, early = (shutil.copytree(site / k, tmp_path / f"step{n}") for k, n in ("a9", "b2"))
    line = f"compare {late} {early} --against {late}/ {flags} --plot {tmp_path}/s.svg"
    result = run(site, monkeypatch, line)
    assert result.exit_code == 0, result.stderr
    assert re.search(r"Against 9, layers.\d of 2 differs most.* \d of 2 layers", result.stdout)
    scores = xarray.load_dataset(tmp_path / "s.nc").CKA.sel(step=[2, 9], layer="layers.0")
    assert_close(scores, [reference.cka(b, a), 1], 1e-4)

    line = f"capture a --data {tmp_path}/x.csv --column 1 --out {tmp_path}/layers"
    assert run(site, monkeypatch, line).exit_code == 0
    assert_close(io.load(tmp_path / "layers")["layers.0"], a, 1e-4)


def test_text_from_a_pipe(site, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, "\n".join(LINES).encode())
    os.close(writer)
    result = run(site, monkeypatch, f"compare a --data /dev/fd/{reader} --networks 3")
    os.close(reader)
    assert result.exit_code == 0, result.stderr
    assert "on 20 examples" in result.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("resnet a --data photos", "a takes text, but the data is images"),
        ("a b --data nowhere", "does not exist"),
        ("a b --data lines.txt --null 5", "at least 19"),
        ("a b --data lines.txt --permutations 99", "--permutations is for files"),
        ("a b --data lines.txt --confounder pixels", "'previous'"),
        ("resnet vit --data photos --plot photos/s.png", "inside photos"),
        ("resnet --data photos --confounder inputs --pool positions --grid 1 1", "Use 'baseline'"),
        ("a b a --data lines.txt", "a is named twice"),
        ("a b vit --data lines.txt --layers-y x", "--layers-y is for the second of two"),
        ("a b vit", "more than two are for models"),
        ("a b --data lines.txt --column text", "column is for a CSV"),
        ("a b --data lines.txt --against c", "Choose from ['a', 'b']"),
        ("a/model.safetensors b --data lines.txt", "jdsim.models.checkpoints"),
        ("a b --rows 5", "--rows is for models"),
        ("a b --data lines.txt --layers layer.0", "nearest names"),
        ("a b --data photos/class0/0.PNG", "not UTF-8 text"),
    ],
)
def test_mistakes(site, monkeypatch, line, cause):
    result = run(site, monkeypatch, f"compare {line}")
    assert result.exit_code == 1
    assert cause in result.stderr


def test_remote_code_never_runs(site, tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.B"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="code of its own"):
        jdsim.compare(tmp_path, tmp_path, site / "lines.txt")


def test_images_as_a_viewer_shows_them(tmp_path):
    grey = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    turned = Image.Exif()
    turned[0x0112] = 6
    for i in range(3):
        Image.fromarray(grey).save(tmp_path / f"grey{i}.png")
        Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / f"deep{i}.png")
        Image.fromarray(np.rot90(grey)).save(tmp_path / f"turned{i}.png", exif=turned)
        Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save(tmp_path / f"clear{i}.png")
    assert_close(examples_in(tmp_path), [np.dstack([grey] * 3)] * 12, 0)
    (tmp_path / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ValueError, match=r"image .*cut\.jpg"):
        examples_in(tmp_path)


def llama(site, name="a"):
    return transformers.AutoModel.from_pretrained(site / name)


QUICK = {"measures": [jdsim.CKA()], "chance": False, "standardize": False, "layers": "layers.0"}


def test_a_causal_models_first_position_is_left_out_of_its_pooling(site):
    lines = ["w7", *LINES]
    ids = [torch.tensor([[int(word[1:]) for word in line.split()]]) for line in lines]

    def wanted(pool):
        def layer(model):
            with torch.no_grad():
                outputs = (model(one, output_hidden_states=True) for one in ids)
                return np.float64([pool(one.hidden_states[1][0]) for one in outputs])

        return reference.cka(layer(llama(site)), layer(llama(site, "b")))

    later, whole = wanted(lambda h: h[len(h) > 1 :].mean(0)), wanted(lambda h: h.mean(0))
    assert abs(later - whole) > 1e-3
    by_name = jdsim.compare(site / "a", site / "b", lines, **QUICK)
    assert_close(by_name.CKA, later, 1e-5)
    assert by_name.x_first_position_left_out == 1

    tokenizer = transformers.AutoTokenizer.from_pretrained(site / "a", pad_token="w0")
    tokens = tokenizer(lines, padding=True, return_tensors="pt", return_token_type_ids=False)
    assert_close(jdsim.compare(llama(site), llama(site, "b"), tokens, **QUICK).CKA, later, 1e-5)
    assert_close(jdsim.compare(site / "a", site / "b", tokens, **QUICK).CKA, later, 1e-5)

    def first_two(input_ids, attention_mask):
        return (torch.arange(input_ids.shape[1]) < 2).expand_as(input_ids)

    for mask, score in ((False, whole), (first_two, wanted(lambda h: h[:2].mean(0)))):
        result = jdsim.compare(site / "a", site / "b", lines, pool_mask=mask, **QUICK)
        assert_close(result.CKA, score, 1e-5)
        assert result.x_first_position_left_out == 0


def test_image_size_is_for_the_side_with_images(site):
    options = QUICK | {"layers": "layer1.0", "layers_y": "layers.0", "data_y": LINES}
    photos = sorted((site / "photos").rglob("*.PNG"))
    result = jdsim.compare(site / "resnet", site / "a", photos, image_size=16, **options)
    model = timm.create_model(f"local-dir:{site / 'resnet'}", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, 16, 16)}
    pixels = torch.stack([timm.data.create_transform(**settings)(Image.open(p)) for p in photos])
    x = jdsim.capture(model, pixels, layers="layer1.0")["layer1.0"].mean((2, 3))
    assert_close(result.CKA, reference.cka(x, mean_states(llama(site), 1)), 1e-5)


def test_the_command_says_what_was_asked(site, tmp_path, monkeypatch):
    deep = llama(site).config
    deep.num_hidden_layers = 4
    model = transformers.LlamaModel(deep)
    for name in ("base", "tuned"):
        model.save_pretrained(shutil.copytree(site / "a", tmp_path / name))
        model.layers[3].mlp.down_proj.weight.data *= 300
    flags = f"--data lines.txt --no-chance --measure cosine --out {tmp_path}/s.nc"
    said = run(site, monkeypatch, f"compare {tmp_path}/base {tmp_path}/tuned {flags}").stdout
    assert "layers.3 changed most" in said
    assert "chance" not in said
    said = run(site, monkeypatch, f"compare {tmp_path}/tuned {flags}").stdout
    assert "the least alike are layers.2 and layers.3" in said
    assert list(xarray.load_dataset(tmp_path / "s.nc")) == ["Cosine", "x_top_share", "y_top_share"]
