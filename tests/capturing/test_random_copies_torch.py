"""Random copies of PyTorch, timm and transformers models, against newly built ones."""

import copy
import warnings

import jax
import numpy as np
import pytest
from cases import assert_close, gaussian

from jdsim import baseline, capture, models
from jdsim.selftest import reference

torch = pytest.importorskip("torch")
timm, torchvision, transformers = map(pytest.importorskip, ["timm", "torchvision", "transformers"])
pytestmark = pytest.mark.slow
nn = torch.nn

KEY = jax.random.key(0)


class Custom(nn.Module):
    """It does not keep its argument, so it cannot be built anew."""

    def __init__(self, heads):
        super().__init__()
        self.cls_token = nn.Parameter(torch.randn(1, 1, 400) / 20)
        self.position_table = nn.Parameter(torch.randn(1, 9, 64) / (9 * 64) ** 0.5)
        self.scale = nn.Parameter(torch.ones(64))
        self.layer = nn.TransformerEncoderLayer(32, heads, 64)
        self.recurrent, self.norm = nn.LSTM(32, 32), nn.BatchNorm1d(8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 32, 3))
        with warnings.catch_warnings(action="ignore"):
            self.older = nn.utils.weight_norm(nn.Linear(32, 32))
        self.register_buffer("mask", torch.ones(3, 3).tril(), persistent=False)


class Own(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.layer = width, nn.Linear(width, width)
        nn.init.orthogonal_(self.layer.weight, gain=3)
        nn.init.constant_(self.layer.bias, 0.5)


def from_config(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModel.from_config(config)


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"intermediate_size": 64, "vocab_size": 50}
BUILDERS = {
    "torch": lambda: Custom(2),
    "own initialisers": lambda: nn.Sequential(Own(48)),
    "timm ResNet": lambda: timm.create_model("test_resnet", num_classes=40, in_chans=5),
    "timm ConvNeXt": lambda: timm.create_model("test_convnext"),
    "timm ViT": lambda: timm.create_model("test_vit", depth=2, embed_dim=48, init_values=0.5),
    "timm EfficientNet": lambda: timm.create_model("test_efficientnet"),
    "GPT-2": lambda: from_config("gpt2", **SMALL, vocab_size=50, bos_token_id=0, eos_token_id=0),
    "Llama": lambda: from_config("llama", **TEXT),
    "DINOv2": lambda: from_config("dinov2", **SMALL),
    "BERT in a wrapper": lambda: nn.Sequential(from_config("bert", **TEXT), nn.Linear(32, 32)),
}


def after_training(model, shift=7):
    trained = copy.deepcopy(model) if not isinstance(model, Custom) else Custom(2)
    with torch.no_grad():
        for tensor in trained.state_dict().values():
            tensor += shift
    return trained.eval()


@pytest.mark.parametrize("name", BUILDERS)
def test_a_copy_is_drawn_as_a_new_model_is(name):
    torch.manual_seed(0)
    new = BUILDERS[name]()
    model = after_training(new)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fresh = models.untrained(model, KEY)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module.training for module in fresh.modules())
    assert list(fresh.state_dict()) == list(before)
    for (part, a), b in zip(fresh.state_dict().items(), new.state_dict().values(), strict=True):
        a, b = a.double().numpy(), b.double().numpy()
        slack = 6 / b.size**0.5 * b.std() + 1e-9
        assert abs(a.mean() - b.mean()) <= slack, part
        assert abs(a.std() - b.std()) <= slack, part
    torch.testing.assert_close(dict(fresh.named_buffers()), dict(new.named_buffers()))

    # Nothing trained survives if the copy is the same whatever was learned.
    same = models.untrained(after_training(new, shift=3), KEY)
    torch.testing.assert_close(same.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    other = models.untrained(model, jax.random.key(1))
    assert not all(map(torch.equal, other.parameters(), fresh.parameters()))


def test_a_loaded_model_keeps_its_dtype_its_ties_and_what_is_frozen(tmp_path):
    config = transformers.LlamaConfig(**TEXT, tie_word_embeddings=True)
    after_training(transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    model.model.norm.requires_grad_(False)
    fresh = models.untrained(model, KEY)
    assert {p.dtype for p in fresh.parameters()} == {torch.bfloat16}
    assert max(p.abs().max() for p in fresh.parameters()) == 1
    assert fresh.lm_head.weight is fresh.model.embed_tokens.weight
    assert not fresh.model.norm.weight.requires_grad
    assert fresh(torch.tensor([[1, 2]])).logits.isfinite().all()


def test_a_constructor_that_loads_or_seeds_leaves_nothing_in_a_copy():
    class Loads(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = copy.deepcopy(checkpoint), nn.Linear(8, 8)

    class Seeds(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = nn.Linear(8, 8)

    checkpoint = after_training(nn.Linear(8, 8))
    model = nn.Sequential(Seeds(), Loads())
    first, second = (models.untrained(model, jax.random.key(seed)) for seed in (0, 1))
    assert max(p.max() for p in first.parameters()) < 1
    assert not any(map(torch.equal, first.parameters(), second.parameters()))


def test_buffers_of_a_frozen_norm_are_reset_and_others_are_refused():
    model = nn.Sequential(torchvision.ops.FrozenBatchNorm2d(2))
    fresh = models.untrained(after_training(model), KEY)
    torch.testing.assert_close(fresh[0].state_dict(), model[0].state_dict(), rtol=0, atol=1e-4)
    model.register_buffer("codebook", torch.zeros(2))
    with pytest.raises(TypeError, match=r"codebook is no parameter.*randomize="):
        models.untrained(model, KEY)


class Stored(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.register_buffer("codebook", torch.randn(size, size))
        self.register_buffer("positions", torch.arange(float(size)))
        self.register_buffer("mask", torch.ones(size, size, dtype=torch.uint8).tril())


def test_buffers_come_from_a_new_build_of_their_module():
    model = nn.Sequential(Stored(30))
    model[0].codebook += 7
    first, second = (models.untrained(model, jax.random.key(seed))[0] for seed in (0, 1))
    assert_close([first.codebook.mean(), first.codebook.std()], [0, 1], 0.15)
    assert not first.codebook.equal(second.codebook)
    assert_close(first.positions, np.arange(30), 0)
    assert_close(first.mask, np.tri(30), 0)


def test_packed_and_eight_bit_weights_are_captured_but_not_drawn():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("qweight", torch.zeros(4, 4, dtype=torch.int32))

        def forward(self, x):
            return x @ self.qweight.float()

    class Small(nn.Linear):
        def forward(self, x):
            return x @ self.weight.float()

    packed, small, x = Packed(), Small(4, 4, bias=False), gaussian(6, 4)
    packed.qweight += torch.eye(4, dtype=torch.int32)
    small.weight = nn.Parameter(torch.eye(4).to(torch.float8_e4m3fn), requires_grad=False)
    for model in map(nn.Sequential, (packed, small)):
        assert_close(capture(model, x, layers="0")["0"], x, 0)
        with pytest.raises(TypeError, match=r"weight does not hold floats.*quantised"):
            models.untrained(model, KEY)


def test_quantised_weights_are_refused():
    model = nn.Linear(2, 2)
    model.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    with pytest.raises(TypeError, match="weight does not hold floats"):
        models.untrained(model, KEY)


def test_the_papers_copies():
    model = after_training(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))).double()
    state = torch.get_rng_state()

    def weight(one):
        assert_close(one[1].running_mean, 7, 0)
        assert one[0].weight.dtype == torch.float64
        return one[0].weight.detach().numpy().ravel().copy()

    old = weight(model)
    noise = weight(models.add_noise(model, KEY, std=2, relative=True)) - old
    assert_close(noise.std() / old.std(), 2, 0.1)
    assert_close(np.mean(weight(models.reinitialize(model, KEY, std=3)) ** 2), 9, 1)
    shuffled = weight(models.permute_weights(model, KEY))
    assert_close(np.sort(shuffled), np.sort(old), 0)
    assert np.mean(shuffled == old) < 0.1
    assert_close(weight(model), old, 0)
    assert torch.equal(state, torch.get_rng_state())


def test_a_baseline_and_a_null_from_a_data_loader():
    def record(model, key):
        copies.append(models.untrained(model, key))
        return copies[-1]

    copies, x = [], torch.tensor(gaussian(20, 6))
    model, loader = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), torch.utils.data.DataLoader(x, 7)
    options = {"key": KEY, "randomize": record, "layers": "1"}
    own = baseline(model, loader, networks=3, **options)
    null = models.random_network_scores(model, loader, inputs=own, pairs=1, **options)
    *drawn, k, m = (reference.gram(one(x).detach()) for one in copies)
    assert_close(own["1"] @ own["1"].T, np.mean(drawn, 0), 1e-6)
    assert_close(null, reference.dcka(k, m, np.mean(drawn, 0), kernel="precomputed"), 1e-5)
    with pytest.raises(ValueError, match="Turn off shuffling"):
        baseline(model, torch.utils.data.DataLoader(x, 7, shuffle=True), key=KEY)
