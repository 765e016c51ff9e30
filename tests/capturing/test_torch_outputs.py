"""PyTorch models where another tensor than the one meant lies near, against hand-written hooks."""

from collections import OrderedDict

import jax
import numpy as np
import pytest
from cases import assert_close, default_layers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from test_layouts import SMALL, TEXT, from_config, hooked, loader  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import jdsim  # noqa: E402
from jdsim import capture  # noqa: E402
from jdsim.selftest import reference  # noqa: E402

pytestmark = pytest.mark.slow
nn = torch.nn
IDS = torch.randint(3, 50, (6, 5), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(5) < torch.tensor([[2], [5], [3], [4], [5], [5]])).long()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def alone(model, name):
    """Each sentence's mean over its tokens, from a pass without padding or other sentences."""
    layers = (hooked(model, name, ids[None, :n]) for ids, n in zip(IDS, MASK.sum(1), strict=True))
    return [layer.reshape(-1, layer.shape[-1]).mean(0) for layer in layers]


def test_padding_is_never_pooled():
    model, name = from_config("bert", **TEXT), "encoder.layer.1"
    wanted = alone(model, name)
    model.train()
    tokens = transformers.BatchEncoding({"input_ids": IDS, "attention_mask": MASK})
    for args in ([IDS, MASK], [tokens], [dict(tokens)], [loader(IDS, MASK, batch_size=4)]):
        assert_close(capture(model, *args, layers=name, pool="mean")[name], wanted, 1e-5)
    assert all(module.training for module in model.modules())
    model.eval()
    _, attached = jdsim.torch.capture(model, IDS, MASK, layers=name, pool="mean")
    assert_close(attached[name].detach(), wanted, 1e-5)
    full = hooked(model, name, IDS, MASK)
    zeroed = full * MASK.numpy()[..., None]
    for options, wanted in [
        ({}, zeroed),
        ({"pool_mask": False}, full),
        ({"pool": lambda h: h.sum(1)}, zeroed.sum(1)),
        (
            {"pool": lambda h, real: h[:, 0] * real.sum(1)[:, None]},
            full[:, 0] * MASK.numpy().sum(1)[:, None],
        ),
    ]:
        assert_close(capture(model, IDS, MASK, layers=name, **options)[name], wanted, 1e-5)


def test_each_tower_and_decoder_has_its_own_mask():
    """All have as many positions as the padded text."""
    vision = SMALL | {"intermediate_size": 16, "image_size": 8, "patch_size": 4}
    text = TEXT | {"bos_token_id": 0, "eos_token_id": 1}
    clip = from_config("clip", text_config=text, vision_config=vision)
    t5 = from_config("t5", d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=50)
    for model, more, padded, whole in [
        (
            clip,
            {"pixel_values": torch.randn(6, 3, 8, 8)},
            "text_model.encoder.layers.1",
            "vision_model.encoder.layers.1",
        ),
        (t5, {"decoder_input_ids": IDS}, "encoder.final_layer_norm", "decoder.final_layer_norm"),
    ]:
        given = {"input_ids": IDS, "attention_mask": MASK} | more
        found = capture(model, given, layers=[padded, whole], pool="tokens")
        assert_close(found[padded], hooked(model, padded, **given)[MASK.numpy() > 0], 1e-5)
        assert_close(found[whole], hooked(model, whole, **given).reshape(30, 16), 1e-5)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_a_mixture_of_experts(experts):
    sizes = TEXT | {"num_key_value_heads": 2, "num_local_experts": 5}
    model = from_config("mixtral", **sizes, experts_implementation=experts)
    found = capture(
        model, IDS, MASK, layers=["*.1.mlp", "*.1.mlp.gate:0"], pool="mean", batch_size=4
    )
    for name, module in [
        ("layers.1.mlp", "layers.1.mlp"),
        ("layers.1.mlp.gate:0", "layers.1.mlp.gate"),
    ]:
        assert_close(found[name], alone(model, module), 1e-6)


def test_rows_for_each_token_are_read_only_if_examples_follow_each_other():
    class Flat(nn.Sequential):
        def forward(self, x):
            return self[0](x.flatten(0, 1)), self[1](x.transpose(0, 1).flatten(0, 1))

    x = torch.randn(4, 6, 2)
    found = capture(Flat(nn.Tanh(), nn.Tanh()), x)
    assert list(found) == ["0"]
    assert_close(found["0"], x.tanh(), 1e-6)


def test_the_streams_of_gemma_3n():
    sizes = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "num_kv_shared_layers": 0}
    sizes |= {"vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 4, "laurel_rank": 2}
    model = from_config("gemma3n_text", **sizes, activation_sparsity_pattern=[0.0, 0.0])
    found = capture(
        model, {"input_ids": IDS, "attention_mask": MASK}, layers="layers.1", pool="mean"
    )
    assert_close(found["layers.1"], alone(model, "layers.1"), 1e-5)
    # As many tokens as streams.
    given = {"input_ids": IDS[:, :4], "attention_mask": MASK[:, :4]}
    with pytest.raises(ValueError, match=r"holds the 4 tokens.*T for the tokens"):
        capture(model, given, layers="layers.1", pool="first")
    found = capture(model, given, layers="layers.1", pool="first", axes="SBTC")
    assert_close(found["layers.1"], hooked(model, "layers.1", **given)[:, :, 0].mean(0), 1e-5)


class Coder(nn.Sequential):
    def encode(self, x):
        return 2 * self[0](x)


class Residual(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.coder, self.block, self.act = Coder(nn.Linear(4, 4)), nn.Linear(4, 4), nn.ReLU(True)
        self.reentrant = reentrant

    def forward(self, x, attention_mask=None):
        h = self.coder.encode(x)
        if self.reentrant is None:
            return self.act(h + self.block(h))
        return checkpoint(lambda h: self.block(h).sin(), h, use_reentrant=self.reentrant)


def test_a_modules_input_and_methods():
    model, x = Residual(), torch.randn(3, 4)
    found = capture(model, x, layers=["coder", "act:input"])
    h = 2 * model.coder[0](x)
    assert list(found) == ["coder:encode", "act:input"]
    assert_close(found["coder:encode"], h.detach(), 1e-6)
    assert_close(found["act:input"], (h + model.block(h)).detach(), 1e-6)
    assert "encode" not in vars(model.coder)


def test_checkpoints_keep_the_gradient_or_are_refused():
    model, x = Residual(reentrant=False), torch.randn(6, 5, 4)
    output, found = jdsim.torch.capture(model, x, MASK, layers="block", pool="mean")
    (output.sum() * 0 + found["block"].sum()).backward()
    assert_close(model.block.bias.grad, [6] * 4, 1e-5)
    model.reentrant = True
    with pytest.raises(ValueError, match=r"block runs inside checkpoint\(use_reentrant=True\)"):
        jdsim.torch.capture(model, x, layers="block")
    assert jdsim.torch.capture(model, x, layers="coder")[1]["coder:encode"].requires_grad


def test_models_that_mix_their_examples_are_refused():
    class Cumulative(nn.Module):
        def forward(self, x):
            return x.cumsum(0)

    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    x = torch.randn(5, 5, 4)
    for run in (capture, jdsim.torch.capture):
        with pytest.raises(ValueError, match=r"0 takes tokens first.*batch_first=True"):
            run(nn.Sequential(nn.LSTM(4, 4)), x)
    for module in (Cumulative(), Noisy(), nn.BatchNorm1d(5, track_running_stats=False)):
        model = nn.Sequential(nn.Tanh(), module)
        with pytest.raises(ValueError, match=r"1 gives other values.*update_state=True"):
            capture(model, x)
        assert_close(capture(model, x, layers="0")["0"], np.tanh(x.numpy()), 1e-6)
        with torch.no_grad():
            assert list(capture(model, x, update_state=True)) == ["0", "1"]


class Stream(nn.Module):
    """Its blocks return their branch and the residual, which the next one adds up."""

    class Block(nn.Linear):
        def forward(self, h):
            return super().forward(h).tanh(), h

    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(50, 8), nn.Dropout()
        self.blocks = nn.ModuleList(self.Block(8, 8) for _ in range(2))

    def forward(self, ids, attention_mask=None):
        h = self.drop(self.embed(ids))
        for block in self.blocks:
            h = sum(block(h))
        return h


def test_compare_and_baseline_read_the_same_tensors():
    a, b = Stream(), Stream()
    ids, mask = torch.randint(50, (24, 5)), MASK.repeat(4, 1)
    data = loader(ids, mask, batch_size=12)
    options = {"measures": [jdsim.CKA()], "networks": 3, "standardize": False}
    with pytest.raises(ValueError, match=r"\['blocks.0:0', 'blocks.0:1'\].*':input'"):
        jdsim.compare(a, b, data, **options)
    result = jdsim.compare(a, b, data, layers="blocks.?:input", **options)
    assert list(result.x) == list(result.y) == ["blocks.0:input", "blocks.1:input"]
    assert a.training

    def means(model):
        h = model.embed(ids)
        return ((sum(model.blocks[0](h)) * mask[..., None]).sum(1) / mask.sum(1)[:, None]).detach()

    assert_close(result.CKA[1, 1], reference.cka(means(a).numpy(), means(b).numpy()), 1e-5)
    options = {"layers": "blocks.1:input", "pool": "mean", "networks": 1}
    (z,) = jdsim.baseline(
        a, data, key=jax.random.key(0), randomize=lambda *_: b, **options
    ).values()
    assert_close(reference.cka(z, means(b).numpy()), 1, 1e-5)


class Trunk(nn.ModuleDict):
    def __init__(self, **children):
        super().__init__(children)

    def forward(self, x):
        return self.head(self.blocks(x))


def test_blocks_in_a_sequential():
    def plain():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def layers(**children):
        return default_layers(nn.Sequential(OrderedDict(children)), torch.randn(10, 4))

    for block in (plain, lambda: Coder(nn.Linear(4, 4)), lambda: nn.Linear(4, 4)):
        model = Trunk(blocks=nn.Sequential(block(), block()), head=plain())
        found = default_layers(model, torch.randn(10, 4))
        assert found == ["blocks.0", "blocks.1"]
    assert layers(a=nn.Sequential(plain(), plain()), b=plain()) == ["a.0", "a.1", "b"]
    assert layers(a=nn.Linear(4, 4), b=nn.ReLU(), c=nn.Linear(4, 4)) == ["a", "b", "c"]


class Wrapped(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.batch_first = nn.Embedding(50, 8), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.norm = nn.LayerNorm(8)

    def forward(self, ids):
        x = self.embed(ids if self.batch_first else ids.T)
        return self.norm(self.encoder(x, src_key_padding_mask=ids == 0))


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_key_padding_of_torchs_own_transformer_is_not_pooled(batch_first):
    model, ids = Wrapped(batch_first).eval(), IDS * MASK
    for name in ("encoder.layers.1", "norm"):
        alone = [hooked(model, name, row[row != 0][None]).reshape(-1, 8).mean(0) for row in ids]
        assert_close(capture(model, ids, layers=name, pool="mean")[name], alone, 1e-5)
    with pytest.raises(ValueError, match=r"embed comes before encoder.*pool_mask="):
        capture(model, ids, layers=["embed", "norm"], pool="mean")
    assert len(capture(model, ids, layers=["embed", "norm"], pool="mean", pool_mask=MASK)) == 2


def test_padding_on_the_left_needs_positions_where_they_are_absolute():
    model, mask = (
        from_config("gpt2", **SMALL, vocab_size=50, bos_token_id=0, eos_token_id=0),
        MASK.flip(1),
    )
    given, positions = {"attention_mask": mask}, {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with pytest.raises(ValueError, match=r"padding on the left.*position_ids="):
        capture(model, IDS, layers="ln_f", pool="mean", model_kwargs=given)
    alone = [
        hooked(model, "ln_f", ids[real > 0][None])[0].mean(0)
        for ids, real in zip(IDS, mask, strict=True)
    ]
    found = capture(model, IDS, layers="ln_f", pool="mean", model_kwargs=given | positions)
    assert_close(found["ln_f"], alone, 1e-5)
    assert capture(from_config("llama", **TEXT), IDS, layers="norm", model_kwargs=given)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_models_whose_layers_cannot_be_read():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(4, 2)
    with pytest.raises(TypeError, match="TorchScript model hides its layers"):
        capture(torch.jit.script(model), x)
    with pytest.raises(ValueError, match=r"0\.weight has no values: it is offloaded"):
        capture(model.to("meta"), x)


def test_a_list_of_images_for_a_detector():
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((8,),), ((1.0,),))
    model = detection.FCOS(backbone, 2, 32, 32, anchor_generator=anchors).eval()
    images = list(torch.rand(5, 3, 32, 32))
    found = capture(model, images, layers="backbone", pool="mean")["backbone"]
    assert_close(found, hooked(model, "backbone", images).mean((2, 3)), 1e-5)
