"""The models on tiny checkpoints, and their random copies."""

import json

import jax
import numpy as np
import optax
import pytest
import reference_models
import tokenizers
from cases import assert_close, gaussian, patches
from flax import nnx
from safetensors.numpy import save_file
from scipy import stats

from jdsim import capture, models

IMAGES = models.standardize(patches(16, 32).reshape(16, 32, 32, 3).astype(np.uint8))
CONFIG = {
    "model_type": "bert",
    "vocab_size": 11,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 7,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-5,
    "hidden_dropout_prob": 0.1,
    "pad_token_id": 1,
}


def publish(folder, tensors, config=CONFIG):
    save_file(dict(tensors), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("depth", "columns"), [(18, 32), (18, 13), (50, 32)])
@pytest.mark.slow
def test_resnet(depth, columns, tmp_path):
    images = IMAGES[:2, :, :columns]
    wanted, tensors = reference_models.resnet(images, depth)
    layers = capture(models.ResNet.pretrained(publish(tmp_path, tensors)), images, layers="*")
    assert list(layers) == list(wanted)
    for name, layer in wanted.items():
        assert_close(layers[name], layer, 1e-5 * abs(layer).max())


@pytest.mark.slow
def test_resnet_trains_from_scratch_on_small_images():
    model = models.ResNet(18, classes=4, width=4, small_images=True, rngs=nnx.Rngs(0))
    optimizer, labels = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param), np.arange(16) % 4

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(IMAGES), labels).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    for _ in range(80):
        step(model, optimizer)
    model.eval()
    logits, layers = capture(model, IMAGES, layers="block8", return_output=True)
    assert layers["block8"].shape == (16, 4, 4, 32)
    assert (logits.argmax(1) == labels).all()


@pytest.mark.parametrize(("kind", "prefix"), [("bert", ""), ("xlm-roberta", "roberta.")])
@pytest.mark.slow
def test_encoder(kind, prefix, tmp_path):
    config, ids = CONFIG | {"model_type": kind}, np.array([[0, 5, 9, 2, 1], [1, 0, 5, 9, 2]])
    wanted, tensors = reference_models.bert(ids[0, :4], config, prefix)
    if kind == "bert":
        older = (
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            for name in tensors
        )
        tensors = dict(zip(older, tensors.values(), strict=True))
    model = models.Encoder.pretrained(publish(tmp_path, tensors, config))
    layers = capture(model, ids, ids != 1, layers=["embeddings", "layer*"])
    assert list(layers) == list(wanted)
    for name, layer in wanted.items():
        assert_close(layers[name][ids != 1], np.vstack([layer, layer]), 1e-5)
    model.train()
    assert (model(ids) != model(ids)).any()
    with pytest.raises(ValueError, match="8 tokens"):
        model(np.ones((1, 8), int))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer2.1.bn1.running_var": None}, "no tensor 'layer2.1.bn1.running_var'"),
        ({"layer1.0.conv2.weight": gaussian(3, 3, 2, 2)}, r"layer1.0.conv2.weight.*\(2, 2, 3, 3\)"),
        ({"layer1.2.conv1.weight": gaussian(2, 2, 3, 3)}, "layer1.2.conv1.weight.*ResNet-18 lacks"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, tmp_path):
    tensors = reference_models.resnet(IMAGES[:1], 18)[1] | change
    publish(tmp_path, {name: a for name, a in tensors.items() if a is not None})
    with pytest.raises(ValueError, match=message):
        models.ResNet.pretrained(tmp_path)


def test_a_wrong_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        models.ResNet.pretrained(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        models.ResNet.pretrained(tmp_path)
    publish(tmp_path, {"a": gaussian(9)}, CONFIG | {"hidden_act": "relu"})
    with pytest.raises(ValueError, match=r"config\.json.*hidden_act='relu'"):
        models.Encoder.pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(ValueError, match="cut off"):
        models.ResNet.pretrained(tmp_path)


def test_tokenizer(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<pad>": 1, "я": 2}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    ids, mask = models.Tokenizer.pretrained(tmp_path)(["я a я", "a"], max_length=2)
    assert ids.tolist() == [[2, 0], [0, 1]]
    assert mask.tolist() == [[True, True], [True, False]]


@pytest.mark.slow
def test_random_copies():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        *(nnx.Linear(40, 40, rngs=rngs) for _ in "ab"), nnx.BatchNorm(40, rngs=rngs)
    )
    kernel, keys = np.array(model.layers[0].kernel[...]), jax.random.split(jax.random.key(0), 2)

    def is_normal(values, std):
        return stats.kstest(np.ravel(values) / std, "norm").pvalue > 1e-3

    def kernels(change, **options):
        copies = jax.vmap(lambda key: change(model, key, **options))(keys)
        assert_close(copies.layers[2].var[...], 1, 0)
        first, second = copies.layers[0].kernel[...]
        assert_close(change(model, keys[1], **options).layers[0].kernel[...], second, 1e-5)
        assert abs(stats.pearsonr(first.ravel(), copies.layers[1].kernel[0].ravel())[0]) < 0.1
        assert (first != second).mean() > 0.99
        return first

    assert is_normal(kernels(models.add_noise, std=0.3) - kernel, 0.3)
    assert is_normal(kernels(models.add_noise, std=2, relative=True) - kernel, 2 * kernel.std())
    assert is_normal(kernels(models.reinitialize, std=0.05), 0.05)
    assert_close(np.sort(kernels(models.permute_weights), None), np.sort(kernel, None), 0)
    models.add_noise(model, keys[0])(gaussian(5, 40))
    assert_close(model.layers[0].kernel[...], kernel, 0)
    assert_close(model.layers[2].mean[...], 0, 0)
