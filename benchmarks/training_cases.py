"""What one regularised layer adds to a training step, in Flax and in PyTorch."""

import itertools
import time
from functools import partial

import activations
import numpy as np
from batched_cases import by_hand, one_pair
from timing import Timing, isolated, peak_resident_bytes, resident_bytes

BATCH = 128
ROUNDS = 25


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
    for layer in ("block1", "block6"):
        work = f"ResNet-18 step, {layer}"
        plain, regularised = isolated(time_steps, report.images, layer)
        report.show(work, "plain", plain)
        report.show(work, "regularised", regularised)
        report.judge(work, 100 * (regularised.seconds / plain.seconds - 1), "% more", at_most=5)


def time_torch_losses(source, size):
    """The loss and its backward pass, in jdsim and by hand."""
    import torch

    import jdsim.torch

    x, y, inputs = map(torch.from_numpy, one_pair(source, *size))
    losses = {
        "jdsim": partial(jdsim.torch.dcka_loss, debiased=False),
        "eigh": lambda *arrays: 1 - by_hand("DCKA", *arrays).sum(),
    }
    times, values = {by: [] for by in losses}, {}
    # In runs, so that each meets the threads that its own last step left spinning.
    for _, by, step in itertools.product(range(5), losses, range(30)):
        start = time.perf_counter()
        values[by] = losses[by](x.requires_grad_(), y, inputs)
        values[by].backward()
        times[by] += [time.perf_counter() - start] * (step >= 15)
    return {by: Timing(values[by].detach().numpy(), times[by], 0) for by in losses}


def torch_training(report):
    for size in ((64, 256, 3072), (256, 512, 3072)):
        work = "jdsim.torch.dcka_loss and its backward pass at {} / {} / {:,}".format(*size)
        timings = isolated(time_torch_losses, report.images, size)
        own, peer = (report.show(work, by, timing) for by, timing in timings.items())
        note = f"{report.check(work, own.score, peer.score, 1e-5):.0e}"
        report.judge(work, peer.seconds / own.seconds, "× PyTorch", at_least=1, note=note)


CASES = {"training": training, "torch-training": torch_training}
