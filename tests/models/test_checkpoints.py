"""A run's checkpoints as people save them, against the models that were saved."""

import argparse

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, traverse_util
from flax.training.train_state import TrainState
from safetensors.numpy import save_file

from jdsim.models import ResNet, checkpoints

X = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)


def nnx_model(seed, width=4):
    rngs = nnx.Rngs(seed)
    parts = nnx.Linear(4, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)
    model = nnx.Sequential(*parts, nnx.Dropout(0.5, rngs=rngs))
    model(X)
    model.eval()
    return model


def save_flat(model, path, wanted=(nnx.Param, nnx.BatchStat)):
    flat = nnx.to_flat_state(nnx.state(model, wanted))
    save_file({"/".join(map(str, name)): np.asarray(a[...]) for name, a in flat}, path)


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("step10.pt step9.pt step0100.pt", [9, 10, 100]),
        ("resnet18_5_v2.pt resnet18_40_v2.pt", [5, 40]),
        ("epoch=1-step=20-loss=0.7.ckpt epoch=0-step=10-loss=0.9.ckpt", [10, 20]),
        ("checkpoint-20/model.safetensors checkpoint-3/model.safetensors", [3, 20]),
        ("step7.pt", [7]),
        ("best.pt step10.pt step9.pt", [9, 10, "best"]),
        ("last.ckpt epoch=0-step=10.ckpt epoch=1-step=20.ckpt", [10, 20, "last"]),
        ("lr0.1.pt lr0.05.pt", ["lr0.1", "lr0.05"]),
        ("step2k.pt step500.pt", ["step2k", "step500"]),
        ("a/step1.pt b/step1.pt", ["a/step1", "b/step1"]),
    ],
)
def test_keys_need_no_file_to_be_read(tmp_path, names, keys):
    paths = [tmp_path / name for name in names.split()]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    run = checkpoints(nnx.Sequential(), paths)
    assert list(run) == keys
    assert keys[0] in run


def test_nnx_from_orbax_and_safetensors(tmp_path):
    model, saved = nnx_model(0), {5: nnx_model(5), 20: nnx_model(20)}
    before = model(X)
    with ocp.CheckpointManager(tmp_path / "managed") as manager:
        for step, one in saved.items():
            optimizer = nnx.Optimizer(one, optax.adam(1.0), wrt=nnx.Param)
            items = {"model": nnx.state(one), "optimizer": nnx.state(optimizer)}
            each = {name: ocp.args.StandardSave(state) for name, state in items.items()}
            manager.save(step, args=ocp.args.Composite(**each))
            ocp.PyTreeCheckpointer().save(tmp_path / f"plain{step}", nnx.state(one))
            save_flat(one, tmp_path / f"step{step}.safetensors")
    (tmp_path / "managed/log.txt").touch()
    for pattern in ("managed/*", "plain*", "step*"):
        run = checkpoints(model, tmp_path / pattern)
        for (step, loaded), expected in zip(run.items(), saved, strict=True):
            assert step == expected
            np.testing.assert_array_equal(loaded(X), saved[step](X))
    np.testing.assert_array_equal(model(X), before)


def test_linen_from_a_train_state_and_from_bare_parameters(tmp_path):
    module = linen.Sequential([linen.Dense(4), linen.tanh, linen.Dense(4)])
    first, trained, averaged = (module.init(jax.random.key(i), X)["params"] for i in range(3))
    state = TrainState.create(apply_fn=None, params=trained, tx=optax.adam(1.0))
    for name, tree in {"state": state, "both": {"params": trained, "ema": averaged}}.items():
        ocp.PyTreeCheckpointer().save(tmp_path / name, tree)
    flat = jax.tree.map(np.asarray, traverse_util.flatten_dict(trained, sep="."))
    save_file(flat, tmp_path / "bare.safetensors")
    model = module.bind({"params": first})
    run = checkpoints(model, tmp_path / "*")
    for name in ("state", "bare.safetensors"):
        np.testing.assert_array_equal(run[name](X), module.apply({"params": trained}, X))
    with pytest.raises(ValueError, match=r"part= from \['ema', 'params'\]"):
        run["both"]
    chosen = checkpoints(model, tmp_path / "both", part="ema")["both"]
    np.testing.assert_array_equal(chosen(X), module.apply({"params": averaged}, X))


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    save_flat(nnx_model(1), tmp_path / "no-statistics.safetensors", nnx.Param)
    save_flat(nnx_model(1, width=3), tmp_path / "narrow.safetensors")
    deeper = nnx.Sequential(*nnx_model(1).layers, nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    save_flat(deeper, tmp_path / "deeper.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(b"\x01")
    (tmp_path / "torch.pt").touch()
    run = checkpoints(nnx_model(0), tmp_path / "*")
    causes = {
        "no-statistics": "lacks the model's layers.1.mean",
        "narrow": r"shape \(3,\) .* but \(4,\)",
        "deeper": "holds layers.3.bias, which the model lacks",
        "cut": "cannot read the checkpoint .*cut",
        "torch": "a Flax model needs",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            run[name]
    with pytest.raises(FileNotFoundError, match=r"no checkpoint at .*step"):
        checkpoints(nnx_model(0), tmp_path / "step*.pt")
    with pytest.raises(FileNotFoundError, match=r"jdsim\.models\.checkpoints"):
        ResNet.pretrained(str(tmp_path / "torch.pt"))


@pytest.mark.slow
def test_pytorch_files(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_model

    def built(seed):
        torch.manual_seed(seed)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        model(torch.tensor(X))
        return model.eval()

    model, saved = built(0), [built(seed) for seed in range(1, 6)]
    torch.save(saved[0].state_dict(), tmp_path / "step0.pt")
    wrapped = {f"module._orig_mod.{name}": a for name, a in saved[1].state_dict().items()}
    torch.save({"epoch": 3, "state_dict": wrapped, "optimizer": {}}, tmp_path / "step1.pt")
    save_model(saved[2], tmp_path / "step2.safetensors")
    (tmp_path / "step3").mkdir()
    save_model(saved[3], tmp_path / "step3/model.safetensors")
    older = {k: a for k, a in saved[4].state_dict().items() if "num_batches" not in k}
    others = {"args": argparse.Namespace(lr=0.1), "metric": np.float64(0.5)}
    torch.save({"model": older} | others, tmp_path / "step4.pt")
    torch.save({"model": older, "args": argparse.ArgumentParser}, tmp_path / "step5.pt")
    run, x = checkpoints(model, tmp_path / "step*"), torch.tensor(X)
    for step in range(5):
        assert run[step](x).equal(saved[step](x))
    assert checkpoints(model, {"mine": tmp_path / "step1.pt"})["mine"](x).equal(saved[1](x))
    assert model(x).equal(built(0)(x))
    with pytest.raises(ValueError, match="could run code"):
        run[5]


@pytest.mark.slow
def test_a_pruned_model(tmp_path):
    torch, prune = map(pytest.importorskip, ["torch", "torch.nn.utils.prune"])
    model, saved = (prune.l1_unstructured(torch.nn.Linear(4, 4), "weight", 0.5) for _ in "ab")
    torch.save(saved.state_dict(), tmp_path / "step1.pt")
    assert checkpoints(model, tmp_path / "*")[1](torch.tensor(X)).equal(saved(torch.tensor(X)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vit", "dinov2", "gpt_neox"])
def test_folders_from_transformers(tmp_path, kind):
    torch, hf = map(pytest.importorskip, ["torch", "transformers"])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    config = hf.AutoConfig.for_model(kind, **sizes, intermediate_size=8)
    auto = hf.AutoModelForCausalLM if kind == "gpt_neox" else hf.AutoModelForImageClassification
    model, saved = auto.from_config(config), auto.from_config(config)
    saved.save_pretrained(tmp_path / "checkpoint-7")
    loaded = checkpoints(model, tmp_path / "*")[7]
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())


def test_an_orbax_tree_with_text_in_it(tmp_path):
    saved = nnx_model(1)
    ocp.PyTreeCheckpointer().save(tmp_path / "step1", {"model": nnx.state(saved), "name": "run"})
    np.testing.assert_array_equal(checkpoints(nnx_model(0), tmp_path / "*")[1](X), saved(X))
