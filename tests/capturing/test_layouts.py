"""Pooling and batches against hand-written hooks, at sizes where axes coincide."""

import copy

import numpy as np
import pytest
from cases import assert_close, gaussian

from jdsim import capture, dcka_loss, dcka_regularizer

torch = pytest.importorskip("torch")
timm, transformers = map(pytest.importorskip, ["timm", "transformers"])
pytestmark = pytest.mark.slow
nn, data = torch.nn, torch.utils.data


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def hooked(model, name, *args, **kwargs):
    found = []
    hook = model.get_submodule(name).register_forward_hook(lambda *call: found.append(call[2]))
    with torch.no_grad():
        model(*args, **kwargs)
    hook.remove()
    return (found[0][0] if isinstance(found[0], tuple) else found[0]).float().numpy()


def from_config(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModel.from_config(config).eval()


def assert_mean(model, name, positions, x, **options):
    wanted = hooked(model, name, x).mean(positions)
    (found, *_) = capture(model, x, layers=name, pool="mean", **options).values()
    assert_close(found, wanted, 1e-5 * abs(wanted).max())


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"intermediate_size": 16, "vocab_size": 50}
GPT2 = SMALL | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
SWIN = {"embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4, "img_size": 32}


@pytest.mark.parametrize(
    ("architecture", "options", "side", "layers"),
    [
        ("densenet121", {}, 256, {"features.denseblock2": (2, 3), "features.transition1": (2, 3)}),
        ("test_resnet", {}, 128, {"act1": (2, 3), "layer1.0": (2, 3), "maxpool": (2, 3)}),
        (
            "test_convnext",
            {},
            96,
            {"stages.0.blocks.0": (2, 3), "stages.0.blocks.0.mlp.act": (1, 2)},
        ),
        ("test_efficientnet", {}, 32, {"blocks.0.0": (2, 3), "blocks.1": (2, 3)}),
        (
            "swin_tiny_patch4_window7_224",
            SWIN,
            32,
            {"layers.0": (1, 2), "layers.0.blocks.1": (1, 2)},
        ),
        ("test_vit", {"embed_dim": 26, "img_size": 80}, 80, {"blocks.1": 1, "blocks.1.mlp.act": 1}),
        ("mixer_s32_224", {"img_size": 64}, 64, {"blocks.0": 1, "stem": 1}),
    ],
)
def test_timm(architecture, options, side, layers):
    model = timm.create_model(architecture, **options).eval()
    for name, positions in layers.items():
        assert_mean(model, name, positions, torch.randn(2, 3, side, side))


@pytest.mark.parametrize(
    ("kind", "sizes", "layers"),
    [
        ("gpt2", GPT2, ["h.0.mlp.act", "h.1", "h.0.attn", "drop"]),
        ("bert", TEXT, ["embeddings", "encoder.layer.0.intermediate", "encoder.layer.1"]),
        ("llama", TEXT, ["layers.0.mlp.act_fn", "layers.1", "norm"]),
    ],
)
def test_transformers_with_as_many_examples_as_tokens_and_features(kind, sizes, layers):
    model, ids = from_config(kind, **sizes), torch.randint(50, (16, 16))
    for name in layers:
        assert_mean(model, name, 1, ids)
    # Tables of positions have one row, as a last batch of one example has.
    whole, batched = (
        capture(model, ids, return_output=True, batch_size=size) for size in (None, 15)
    )
    assert list(whole[1]) == list(batched[1])
    assert_close(batched[0]["last_hidden_state"], whole[0]["last_hidden_state"], 1e-5)


class TokenFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(6, 2, 6, dropout=0.0)

    def forward(self, x):
        return self.block(x.transpose(0, 1))


@pytest.mark.parametrize("rows", [1, 2, 5, 6])
def test_token_first_blocks(rows):
    model, x = TokenFirst().eval(), torch.randn(rows, 6, 6)
    wanted = hooked(model, "block", x).swapaxes(0, 1)
    assert_close(capture(model, x, layers="block")["block"], wanted, 1e-6)
    for axes in (None, "TBC"):
        pooled = capture(model, x, layers="block", pool="mean", axes=axes, batch_size=3)
        assert_close(pooled["block"], wanted.mean(1), 1e-6)


def test_unknown_channels_are_asked_for():
    model, x = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(16, 2)), torch.randn(3, 4, 4)
    with pytest.raises(ValueError, match=r"which axis of 0.*axes=\{'0': \.\.\.\}"):
        capture(model, x, layers="0", pool="mean")
    with pytest.warns(UserWarning, match="left out"):
        assert list(capture(model, x, pool="mean")) == ["1", "2"]
    assert_mean(model, "0", 2, x, axes={"0": "BCT"})
    with pytest.raises(ValueError, match="one B for the examples"):
        capture(model, x, axes="NCHW")


def loader(*arrays, **options):
    return data.DataLoader(data.TensorDataset(*arrays), **options)


def test_labels_are_left_out_and_true_arguments_are_not():
    dino = from_config("dinov2", **SMALL, image_size=28)
    images, labels = torch.randn(3, 3, 28, 28), torch.tensor([1, 0, 2])
    for model, name in [(dino, "layernorm"), (nn.Sequential(nn.Conv2d(3, 2, 1)), "0")]:
        found = capture(model, loader(images, labels), layers=name)[name]
        assert_close(found, hooked(model, name, images), 1e-5)

    bert, ids = from_config("bert", **TEXT), torch.randint(50, (3, 5))
    mask = (torch.arange(5) < torch.tensor([[2], [5], [3]])).long()
    found = capture(bert, loader(ids, mask, labels, batch_size=2), layers="encoder.layer.1")
    wanted = hooked(bert, "encoder.layer.1", ids, mask) * mask.numpy()[..., None]
    assert_close(found["encoder.layer.1"], wanted, 1e-5)


def test_an_optional_argument_that_looks_like_labels_is_asked_about():
    class Conditional(nn.Sequential):
        def forward(self, x, step=0):
            return self[0](x + torch.as_tensor(step).reshape(-1, 1))

    model, x, steps = Conditional(nn.Tanh()), torch.randn(3, 2), torch.arange(3)
    for labels in (steps, steps / 2):
        with pytest.raises(ValueError, match=r"can take it as step.*batch_args=1"):
            capture(model, loader(x, labels))
    assert_close(capture(model, loader(x, steps), batch_args=1)["0"], model(x), 1e-6)
    assert_close(capture(model, loader(x, steps), batch_args=2)["0"], model(x, steps), 1e-6)


class WithLengths(nn.Sequential):
    def forward(self, x, lengths=None):
        return self[0](x)


class WithMask(nn.Sequential):
    def forward(self, x, mask=None):
        return self[0](x)


@pytest.mark.parametrize("model", [WithLengths(nn.Tanh()), WithMask(nn.Tanh())])
def test_labels_are_asked_about_whatever_the_argument_is_called(model):
    with pytest.raises(ValueError, match="batch_args=1"):
        capture(model, loader(torch.randn(3, 2), torch.arange(3)))


def test_a_tokenizers_output_and_its_padding():
    model, ids = from_config("bert", **TEXT), torch.randint(50, (2, 4))
    mask = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})
    full, options = hooked(model, "encoder.layer.0", **tokens), {"layers": "encoder.layer.0"}
    for pool, wanted in [
        ("last", full[[0, 1], [1, 3]]),
        ("tokens", full[mask.numpy() > 0]),
        (lambda h, real: (h * real[..., None]).sum(1), (full * mask.numpy()[..., None]).sum(1)),
    ]:
        (found,) = capture(
            model, tokens, pool=pool, pool_mask=mask, batch_size=1, **options
        ).values()
        assert_close(found, wanted, 1e-5)


def test_a_shuffling_loader_is_refused():
    model, shuffling = nn.Sequential(nn.Tanh()), loader(torch.randn(4, 2), shuffle=True)
    with pytest.raises(ValueError, match=r"shuffles.*shuffle=False"):
        capture(model, shuffling)
    assert len(capture(model, iter(shuffling))["0"]) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_wrapped_models():
    model, x = TokenFirst().eval(), torch.randn(4, 3, 6)
    wanted, compiled = hooked(model, "block", x).mean(0), torch.compile(model, backend="eager")
    with torch.no_grad():
        compiled(x)
    for wrapped in (compiled, nn.DataParallel(model)):
        (found,) = capture(wrapped, x, layers="*.block", pool="mean").values()
        assert_close(found, wanted, 1e-6)


def test_float32_data_into_a_bfloat16_model():
    model, x = nn.Sequential(nn.Linear(4, 4)).bfloat16(), torch.randn(3, 4)
    assert_close(capture(model, x)["0"], hooked(model, "0", x.bfloat16()), 0)


def test_a_packed_lstm():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 4, batch_first=True)

        def forward(self, x, lengths):
            return self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))

    model, x, lengths = Packed(), torch.randn(4, 4, 4), torch.tensor([2, 4, 1, 3])
    with torch.no_grad():
        alone = [model.lstm(row[None, :count])[0][0] for row, count in zip(x, lengths, strict=True)]
    layers = capture(model, x, lengths, pool="mean")
    assert list(layers) == ["lstm:0", "lstm:1.0", "lstm:1.1"]
    assert_close(layers["lstm:0"], [one.mean(0) for one in alone], 1e-6)
    assert_close(layers["lstm:1.0"], [one[-1] for one in alone], 1e-6)


def test_dynamic_rope_stays_as_it_was():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = from_config("llama", **TEXT, max_position_embeddings=4, rope_parameters=rope)
    twin, ids = copy.deepcopy(model), torch.randint(50, (2, 12))
    capture(model, ids, layers="norm")
    assert_close(hooked(model, "norm", ids[:, :8]), hooked(twin, "norm", ids[:, :8]), 0)


def test_a_loss_refuses_tensors_that_need_gradients():
    x = torch.tensor(gaussian(8, 2))
    needing = x.clone().requires_grad_()
    for call in (
        lambda: dcka_loss(needing, x, x),
        lambda: dcka_regularizer({0: needing}, {0: x}, x),
    ):
        with pytest.raises(TypeError, match="cannot pass them back"):
            call()
    assert np.isfinite(dcka_loss(x**2, x**3, x))
