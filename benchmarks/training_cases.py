"""What one regularised layer adds to a ResNet-18 training step."""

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


CASES = {"training": training}
