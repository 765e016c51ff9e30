"""What one regularised layer adds to a training step, in Flax and in PyTorch."""

import itertools
import os
import time
from functools import partial
from unittest import mock

import activations
import numpy as np
from timing import Timing, isolated, peak_resident_bytes, resident_bytes

BATCH = 128
ROUNDS = 9


def time_steps(source, layer):
    """The plain and the regularised step, in turns, so that a drifting machine slows both."""
    import jax
    import optax
    from flax import nnx

    from jdsim import capture, dcka_regularizer, models

    baseline = resident_bytes()
    images = jax.device_put(models.standardize(activations.load_images(source)[:BATCH]))
    labels = jax.device_put(np.arange(BATCH) % 10)
    reference = capture(models.ResNet.pretrained(), images, layers=layer)

    def task(logits):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def plain(model, images, reference):
        return task(model(images))

    def regularised(model, images, reference):
        logits, layers = capture(model, images, layers=layer, return_output=True, update_state=True)
        return task(logits) + dcka_regularizer(layers, reference, images)[0]

    @partial(nnx.jit, static_argnums=0)
    def step(loss, model, optimizer, images, reference):
        value, gradients = nnx.value_and_grad(loss)(model, images, reference)
        optimizer.update(model, gradients)
        return value

    model = models.ResNet(classes=10, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1e-3, 0.9), wrt=nnx.Param)
    times = {plain: [], regularised: []}
    for _, loss in itertools.product(range(1 + ROUNDS), times):
        start = time.perf_counter()
        value = step(loss, model, optimizer, images, reference)
        jax.block_until_ready(nnx.state(model))
        times[loss].append(time.perf_counter() - start)
        assert np.isfinite(value)
    peak = peak_resident_bytes() - baseline
    return [Timing(np.asarray(value), t[1:], peak, t[0] - min(t)) for t in times.values()]


def training(report):
    # By default OpenBLAS's threads spin on after each call, which takes cores from the network.
    settings = {"": {}, ", no spinning": {"OPENBLAS_THREAD_TIMEOUT": "4"}}
    for layer, name in itertools.product(("block1", "block6"), settings):
        work = f"ResNet-18 step, {layer}{name}"
        with mock.patch.dict(os.environ, settings[name]):
            plain, regularised = isolated(time_steps, report.images, layer)
        report.show(work, "plain", plain)
        report.show(work, "regularised", regularised)
        report.judge(work, 100 * (regularised.seconds / plain.seconds - 1), "% more", at_most=15)


def eigh_loss(x, y, inputs):
    """The paper's loss in PyTorch alone."""
    import torch

    def gram(a):
        a = a - a.mean(0)
        return a @ a.T

    def positive(k):
        values, vectors = torch.linalg.eigh(k - (k * k0).sum() / (k0 * k0).sum() * k0)
        return vectors * values.clamp(min=0) @ vectors.T

    k0 = gram(inputs)
    a, b = positive(gram(x)), positive(gram(y))
    return 1 - (a * b).sum() / (a.norm() * b.norm())


def time_torch_steps():
    """A step of a small MLP without a loss on its hidden layer, and with each of the two."""
    import torch

    import jdsim.torch

    torch.manual_seed(0)
    body = torch.nn.Sequential(torch.nn.Linear(768, 512), torch.nn.ReLU())
    head, inputs = torch.nn.Linear(512, 10), torch.randn(BATCH, 768)
    teacher, labels = torch.tanh(inputs @ torch.randn(768, 768) / 28), torch.arange(BATCH) % 10
    paper = partial(jdsim.torch.dcka_loss, debiased=False)
    losses = {"plain": lambda *_: 0, "jdsim": paper, "eigh": eigh_loss}
    times, values = {by: [] for by in losses}, {}
    # In runs, so that each meets the threads that its own last step left spinning.
    for _, by, step in itertools.product(range(ROUNDS), losses, range(40)):
        start = time.perf_counter()
        hidden = body(inputs)
        value = torch.nn.functional.cross_entropy(head(hidden), labels)
        values[by] = value = value + losses[by](hidden, teacher, inputs)
        value.backward()
        times[by] += [time.perf_counter() - start] * (step >= 20)

    # One-hot rows of equally frequent classes have a Gram whose eigenvalues repeat.
    x, groups = (torch.eye(count)[torch.arange(BATCH) % count] for count in (16, BATCH))
    x.requires_grad_()
    finite = {
        by: bool(torch.autograd.grad(losses[by](x, teacher, groups), x)[0].isfinite().all())
        for by in ("jdsim", "eigh")
    }
    return {by: Timing(values[by].detach().numpy(), times[by], 0) for by in losses}, finite


def torch_training(report):
    work = f"PyTorch step at batch {BATCH}, 512 / 768 / 768"
    timings, finite = isolated(time_torch_steps)
    plain, own, peer = (report.show(work, by, timing) for by, timing in timings.items())
    if not (gap := abs(own.score - peer.score)) <= 1e-5:
        report.disagreements.append(f"{work}: torch.linalg.eigh differs by {gap:.1e}")
    ratio = (peer.seconds - plain.seconds) / (own.seconds - plain.seconds)
    note = f"{gap:.0e}; a finite gradient on repeated eigenvalues: {finite}"
    report.judge(f"{work}, the overhead", ratio, "× torch.linalg.eigh", at_least=1, note=note)


CASES = {"training": training, "torch-training": torch_training}
