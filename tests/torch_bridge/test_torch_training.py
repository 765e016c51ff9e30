"""The losses and `capture` in a PyTorch training step."""

import copy
import doctest
import gc
import weakref
from functools import partial

import numpy as np
import pytest
from cases import assert_close, expected, gaussian, triple

from jdsim import CKA, DCKA, Confounders, MutualKNN, Procrustes
from jdsim.selftest import reference

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.slow

from jdsim.torch import capture, dcka_loss, dcka_regularizer  # noqa: E402

X, Y, Z = triple(32, 6, 10, 4)
debiased = partial(reference.dcka, debiased=True)


def leaves(*arrays, dtype=torch.float32):
    return [torch.tensor(a, dtype=dtype, requires_grad=True) for a in arrays]


def assert_gradients(tensors, function, rtol):
    """Along a random direction for each tensor, against central differences in float64."""
    arrays = [tensor.detach().double().numpy() for tensor in tensors]
    for i, tensor in enumerate(tensors):
        step = 1e-5 * np.float64(gaussian(*tensor.shape, seed=9))
        up, down = (function(*arrays[:i], arrays[i] + s, *arrays[i + 1 :]) for s in (step, -step))
        assert np.sum(tensor.grad.double().numpy() * step) == pytest.approx((up - down) / 2, rtol)


@pytest.mark.parametrize(
    ("chosen", "dtype", "rtol"),
    [
        (DCKA(), torch.float32, 1e-3),
        (DCKA(debiased=True), torch.float64, 1e-6),
        (Procrustes(), torch.float32, 1e-3),
    ],
    ids=str,
)
def test_the_loss_and_its_gradients_against_float64(chosen, dtype, rtol):
    tensors = leaves(X, Y, Z, dtype=dtype)
    loss = dcka_loss(*tensors, measure=chosen)
    assert loss.dtype == dtype
    assert_close(loss.item(), 1 - expected(chosen, X, Y, Z), rtol / 100)
    (3 * loss).backward()
    varied = tensors[: 2 + chosen.deconfounded]
    assert_gradients(varied, lambda *arrays: -3 * expected(chosen, *arrays), rtol)


def test_options_and_other_kinds_of_arguments():
    (x,) = leaves(X)
    ids = torch.arange(32) % 5
    loss = dcka_loss(x, Y, Confounders(np.float64(Z), ids), target=0, psd=False, debiased=False)
    wanted = expected(DCKA(psd=False), X, Y, Confounders(Z, ids.numpy()))
    assert_close(loss.item(), abs(wanted), 1e-5)
    with torch.no_grad():
        assert not dcka_loss(x, Y, Z).requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_strided_half_precision_under_autocast(dtype):
    base, y, z = leaves(np.repeat(X, 2, axis=1).T.copy(), Y, Z, dtype=dtype)
    with torch.autocast("cpu", dtype):
        loss = dcka_loss(base.T[:, ::2], y, z)
    rounded = [a.detach().double().numpy() for a in (base.T[:, ::2], y, z)]
    assert loss.dtype == torch.float32
    assert_close(loss.item(), 1 - debiased(*rounded), 1e-5)
    loss.backward()
    assert base.grad.dtype == dtype
    y, z = rounded[1:]
    assert_gradients([base], lambda base: -debiased(base.T[:, ::2], y, z), 0.03)


def test_a_padded_batch_and_a_short_one():
    padded = leaves(*(np.vstack([a[:20], np.full_like(a[20:], np.nan)]) for a in (X, Y, Z)))
    short = leaves(X[:20], Y[:20], Z[:20])
    for loss in (dcka_loss(*padded, mask=torch.arange(32) < 20), dcka_loss(*short)):
        assert_close(loss.item(), 1 - debiased(X[:20], Y[:20], Z[:20]), 1e-5)
        loss.backward()
    assert_gradients(short, lambda *arrays: -debiased(*arrays), 1e-3)
    assert_close(padded[0].grad, np.pad(short[0].grad, ((0, 12), (0, 0))), 1e-5)


def test_the_regulariser_accumulates_and_its_scores_have_gradients():
    late, early, teacher = leaves(X, X**2, Y)
    student, pairs = {"late": late, "early": early}, {"late": 0, "early": 0}

    def penalty_of(late, early, weight):
        return weight * (1 - debiased(late, Y, Z)) + 2 * debiased(early, Y, Z)

    for weight in (0.5, 1.5):
        penalty, scores = dcka_regularizer(
            student, {0: teacher}, Z, pairs=pairs, weights=[weight, 2], target=[1, 0]
        )
        assert list(scores) == ["late", "early"]
        assert_close(penalty.item(), penalty_of(X, X**2, weight), 1e-5)
        penalty /= 2
        penalty.backward(retain_graph=True)
    assert teacher.grad is None
    assert_gradients([late, early], lambda *arrays: penalty_of(*arrays, 1), 1e-3)

    late.grad = early.grad = None
    (2 * penalty + scores["late"] ** 2).backward()
    assert_gradients(
        [late, early], lambda a, b: penalty_of(a, b, 1.5) + debiased(a, Y, Z) ** 2, 1e-3
    )


def test_a_second_derivative_is_an_error():
    x, y, z = leaves(X, Y, Z)
    (gradient,) = torch.autograd.grad(dcka_loss(x, y, z) + x.pow(3).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: dcka_loss(x, Y, Z, target=2), ValueError, "target is 2"),
        (lambda x: dcka_loss(x, Y, Z, mask=torch.arange(32) < 3), ValueError, "mask keeps 3"),
        (lambda x: dcka_loss(x, Y[:9], Z), ValueError, "x has 32 rows but y has 9"),
        (lambda x: dcka_loss(x, Y, Z, axis_name="data"), ValueError, "each rank scores its own"),
        (lambda x: dcka_loss(x, Y, Z, measure=CKA(), psd=False), ValueError, "measure replaces"),
        (lambda x: dcka_loss(x, Y, measure=MutualKNN()), TypeError, "no gradient"),
        (lambda x: dcka_regularizer(x, {0: Y}, Z), TypeError, "must map names to arrays"),
        (lambda x: dcka_regularizer({"a": x}, {"b": Y}, Z), ValueError, "has no layer 'a'"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(*leaves(X))


def network():
    torch.manual_seed(0)
    parts = nn.Conv1d(2, 6, 1), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*parts, nn.Flatten(), nn.Linear(12, 1))


def step(model, x):
    output, layers = capture(model, x, layers="1", pool="mean")
    return output.square().mean() + dcka_regularizer(layers, {"1": Y}, Z)[0]


def step_by_hand(model, x):
    layer = model[:2](x)
    return dcka_loss(layer.mean(2), Y, Z) + model[2:](layer.clone()).square().mean()


# torch.compile itself reads `.grad` at every graph break.
@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("compiled", ["nothing", "step", "model"])
def test_a_step_is_that_of_a_plain_call(compiled):
    model, x = network(), torch.tensor(Z).reshape(32, 2, 2)
    plain, run = copy.deepcopy(model), step
    if compiled == "step":
        run = torch.compile(step, backend="aot_eager")
    elif compiled == "model":
        model.compile(backend="aot_eager")
    for one, function in ((model, run), (plain, step_by_hand)):
        torch.manual_seed(1)
        for _ in range(2):
            function(one, x).backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-5)


def test_later_steps_run_the_model_once_and_do_not_keep_it():
    model, x, calls = network(), torch.tensor(Z).reshape(32, 2, 2), []
    model.register_forward_hook(lambda _, args, output: calls.append(len(output)))
    for rows in (32, 32, 7):
        capture(model, x[:rows], layers="0", pool=lambda layer: layer.amax(2))
    assert calls == [2, 32, 32, 7]
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_padding_is_left_out_under_autocast():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5))
    ids, real = torch.arange(9).reshape(3, 3), torch.ones(3, 3).tril() > 0
    with torch.autocast("cpu"):
        output, layers = capture(model, ids, layers="1", pool="mean", pool_mask=real)
        tokens = capture(model, ids, layers="1", pool="tokens", pool_mask=real)[1]["1"]
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(tokens, output[real])
    torch.testing.assert_close(layers["1"][1], output[1, :2].float().mean(0))
    layers["1"].sum().backward()
    assert model[0].weight.grad.any(1).tolist() == real.ravel().tolist()


@pytest.mark.parametrize("function", [capture, dcka_loss, dcka_regularizer])
def test_docstring(function):
    names = {"torch": torch, function.__name__: function}
    test = doctest.DocTestParser().get_doctest(function.__doc__, names, function.__name__, None, 0)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted
    assert not results.failed
