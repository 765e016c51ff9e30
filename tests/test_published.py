"""The published weights against their PyTorch originals. `make test-published` downloads them."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import assert_close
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


def test_the_readme_puts_a_trained_pair_above_untrained_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"^```py\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)[1], names)
    scores, null = names["scores"], names["null"]
    print(scores.values, np.diag(null.min("pair")), np.diag(null.max("pair")))
    assert (scores.values > np.diag(null.max("pair"))).all()
    x, y = (
        capture(names[m], names["images"], layers=n)[n]
        for m, n in [("a", "block2"), ("b", "block3")]
    )
    z, z_y = (next(iter(own.values())) for own in names["confounders"].values())
    assert_close(scores[0], reference.dcka(x, y, z, z_y), 1e-5)
    assert (tmp_path / "scores.png").exists()
