"""Expected layers come from calling the modules one by one."""

import subprocess
import sys

import numpy as np
import pytest
from cases import assert_close, gaussian
from test_capture import assert_layers

from jdsim import capture

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
nn = torch.nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def one_by_one(model, x):
    layers, h = {}, torch.tensor(x)
    for name, module in model.named_children():
        h = module(h)
        layers[name] = h.numpy().copy()
    return layers


class Tokens(nn.Module):
    def forward(self, maps):
        return maps.flatten(2).transpose(1, 2)


def test_channels_first_and_in_place_modules():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), Tokens(), nn.Linear(4, 16))
    x = gaussian(5, 3, 6, 6)
    wanted = one_by_one(model, x)
    assert_layers(capture(model, x.astype(np.float64), batch_size=2), wanted)
    means = {name: a.mean((2, 3) if a.ndim == 4 else 1) for name, a in wanted.items()}
    assert_layers(capture(model, torch.tensor(x), pool="mean"), means)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x)), 2)
    assert_layers(capture(model, loader, layers=nn.ReLU, pool="mean"), {"1": means["1"]})


def test_signals_have_channels_first_and_tokens_last():
    x, mask = gaussian(5, 4, 4), np.arange(4) < np.array([1, 2, 3, 4, 4])[:, None]
    for first, axis in ((nn.Conv1d(4, 4, 1), 2), (nn.Linear(4, 4), 1)):
        model = nn.Sequential(first, nn.Tanh())
        positions = np.moveaxis(one_by_one(model, x)["1"], axis, 1)
        wanted = [row[kept].mean(0) for row, kept in zip(positions, mask, strict=True)]
        assert_close(capture(model, x, pool="mean", pool_mask=mask)["1"], wanted, 1e-6)
        assert_close(capture(model, x, pool="first")["1"], positions[:, 0], 1e-6)


def test_a_padded_transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    x, mask = gaussian(2, 3, 4), np.array([[True, True, False], [True] * 3])
    keywords = {"src_key_padding_mask": ~mask}
    layers = capture(
        model, x, layers="layers.*", pool="mean", pool_mask=mask, model_kwargs=keywords
    )
    assert list(layers) == ["layers.0", "layers.1"]
    assert_close(layers["layers.1"][0], model(torch.tensor(x[:1, :2]))[0].mean(0), 1e-5)


def test_repeated_calls_tuples_dicts_and_bfloat16():
    class Split(nn.Module):
        def forward(self, x):
            return {"b": x + 1, "a": (x + 2, None)}

    twice = nn.Tanh()
    model, x = nn.Sequential(twice, twice, Split()), torch.tensor(gaussian(5, 2)).bfloat16()
    h = twice(twice(x))
    wanted = {"0#0": twice(x), "0#1": h, "2:b": h + 1, "2:a.0": h + 2}
    output, layers = capture(model, x, batch_size=3, return_output=True)
    assert_layers(layers, {name: a.float().numpy() for name, a in wanted.items()})
    assert_close(output["b"], wanted["2:b"].float(), 0)


def test_the_model_stays_as_it_was():
    model, x = nn.Sequential(nn.BatchNorm1d(4, momentum=1), nn.Dropout()), gaussian(6, 4)
    assert_close(capture(model, x)["1"], x, 1e-4)
    with pytest.raises(RuntimeError):
        capture(model, gaussian(6, 3))
    assert model.training
    assert not model[0].running_mean.any()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    capture(model, x, update_state=True)
    assert_close(model[0].running_mean, x.mean(0), 1e-6)


def test_a_training_step_is_sent_to_the_capture_with_gradients():
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"jdsim\.torch\.capture"):
        capture(nn.Sequential(nn.Linear(4, 4)), gaussian(6, 4), update_state=True)


class ByForward(nn.Sequential):
    def forward(self, x):
        return self[1](self[0].forward(x))


def test_children_called_through_forward():
    model, x = ByForward(nn.Linear(4, 3), nn.Tanh()), gaussian(6, 4)
    assert_layers(capture(model, x), one_by_one(model, x))
    assert "forward" not in vars(model[0])


def test_a_pass_ends_after_the_last_wanted_layer():
    twice, sizes = nn.Linear(4, 4), []
    model, x = nn.Sequential(nn.Tanh(), twice, twice, nn.Linear(4, 1)), gaussian(6, 4)
    model[3].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    assert_layers(capture(model, x, layers="0"), {"0": np.tanh(x)})
    assert 6 not in sizes
    assert list(capture(model, x, layers="1")) == ["1#0", "1#1"]
    output, _ = capture(model, x, layers="0", return_output=True)
    assert_close(output, model(torch.tensor(x)), 1e-6)


@pytest.mark.parametrize("is_asked", [False, True])
def test_no_tf32_unless_asked(request, is_asked):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if is_asked else "highest")
    model, seen = nn.Sequential(nn.Conv1d(2, 2, 1)), set()
    model.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    capture(model, gaussian(5, 2, 3))
    assert seen == {is_asked}
    assert torch.backends.cudnn.allow_tf32


def test_flax_is_not_imported():
    program = """
import sys, jax, jdsim, torch
model, x = torch.nn.Sequential(torch.nn.Linear(3, 4)), torch.randn(20, 3)
assert jdsim.capture(model, x)["0"].shape == (20, 4)
assert len(jdsim.baseline(model, x, key=jax.random.key(0))["0"]) == 20
assert "flax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
