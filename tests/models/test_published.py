"""The published weights against their PyTorch originals. `make test-published` downloads them."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import assert_close
from PIL import Image
from sklearn.datasets import load_sample_images

from jdsim import CKA, capture, models, sweep
from jdsim.selftest import reference

pytestmark = pytest.mark.published

SENTENCES = [
    "A man is playing a guitar on the stairs.",
    "Una mujer corta una cebolla.",
    "Zażółć gęślą jaźń, zanim zacznie padać!",
    "Кошка спит.",
    "两只狗在雪地里奔跑。",
]


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def assert_agrees(name, ours, theirs):
    error = abs(np.asarray(ours) - theirs).max() / abs(theirs).max()
    assert error <= 1e-4, name
    return error


@pytest.mark.parametrize("side", [32, 224])
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_resnet(name, side):
    import timm

    photos = np.stack(load_sample_images().images)
    images = models.standardize(
        np.vstack([photos[:, i : i + side, i : i + side] for i in (99, 199)])
    )
    original = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    theirs = capture(original, images.transpose(0, 3, 1, 2), layers=["conv1", "layer?.*", "fc"])
    ours = capture(models.ResNet.pretrained(name), images, layers=["stem.conv", "block*", "head"])
    errors = [
        assert_agrees(layer, a, np.moveaxis(b, 1, -1))
        for (layer, a), b in zip(ours.items(), theirs.values(), strict=True)
    ]
    print(f"{name} at {side}: {max(errors):.1e}")
    assert_close(np.diag(sweep(ours, theirs, measure=CKA())), 1, 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "google-bert/bert-base-uncased",  # its file calls a norm's weights gamma and beta
    ],
)
def test_encoder(name):
    import torch
    import transformers

    ids, mask = models.Tokenizer.pretrained(name)(SENTENCES)
    encoded = transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    assert ids.tolist() == encoded["input_ids"].tolist()
    original = transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        theirs = original(**encoded, output_hidden_states=True).hidden_states
    ours = capture(models.Encoder.pretrained(name), ids, mask, layers=["embeddings", "layer*"])
    errors = [
        assert_agrees(layer, a[mask], b.numpy()[mask])
        for (layer, a), b in zip(ours.items(), theirs, strict=True)
    ]
    print(f"{name}: {max(errors):.1e}")

    options = {"pool": "mean", "pool_mask": mask, "model_kwargs": encoded}
    pooled = capture(original, layers="encoder.layer.*", **options)["encoder.layer.11"]
    assert_agrees("mean", pooled, np.mean(theirs[-1].numpy(), 1, where=mask[..., None]))


def run_example(page, containing):
    text = (Path(__file__).parents[2] / page).read_text(encoding="utf-8")
    examples, names = re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE), {}
    exec(next(one for one in examples if containing in one), names)
    return names


def test_the_readme(tmp_path, monkeypatch):
    import timm

    monkeypatch.chdir(tmp_path)
    names = run_example("README.md", "jdsim.compare")
    result = names["result"]
    print(result.to_dataframe().to_string())
    assert (tmp_path / "scores.png").exists()

    def pooled(name, layer):
        model = timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
        settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)}
        images = map(timm.data.create_transform(**settings), map(Image.fromarray, names["tiles"]))
        return capture(model, np.stack(list(images)), layers=layer)[layer].mean((2, 3))

    last = result.isel(layer=-1)
    layers = map(pooled, names["models"], (last.x.item(), last.y.item()))
    assert_close(last.CKA, reference.cka(*layers, debiased=True), 1e-5)


def test_the_distilled_student_comes_near_its_teacher():
    names = run_example("docs/train-with-dcka.md", "jdsim.torch.capture")
    before, after = names["before"], names["held_out"]()
    print(before, after)
    assert after > before + 0.2
