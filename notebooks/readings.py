"""Full-width ResNet-18s for the paper's Figure 2: trained ones, and each reading of "random".

They are PyTorch models with torchvision's layout and weights, as in the paper.
"""

import functools

import jax
import numpy as np
import timm
import torch
import xarray as xr
from workbench import SCALE, cache_file, cached, cifar10, pick

from jdsim import CKA, DCKA, DRSA, RSA, capture, models

ROWS = pick(paper=10_000, quick=2000, smoke=32)
PAIRS = range(pick(paper=50, quick=50, smoke=3))
SEEDS = range(pick(paper=50, quick=4, smoke=2))
# The epochs after which a network is scored. The last ends its training.
EPOCHS = pick(paper=[1, 10, 30, 100], quick=[1, 8, 24], smoke=[1, 2])
BATCH = pick(paper=128, quick=128, smoke=16)
BLOCKS = {f"layer{1 + i // 2}.{i % 2}": f"block{i + 1}" for i in range(8)}
NULLS = [
    "every parameter",
    "every parameter, batch statistics",
    "convolutions",
    "convolutions, batch statistics",
    "permuted",
]


class SmallMapConv(torch.nn.Conv2d):
    """The same 3×3 convolution, as one product on maps of up to 2×2, where it is mostly padding."""

    def forward(self, x):
        size = x.shape[-1]
        if size > 2 or self.kernel_size != (3, 3):
            return super().forward(x)
        taps, starts = self.weight.permute(0, 2, 3, 1), range(1, 1 - size, -self.stride[0])
        windows = [taps[:, i : i + size, j : j + size].flatten(1) for i in starts for j in starts]
        product = x.permute(0, 2, 3, 1).flatten(1) @ torch.cat(windows).T
        return product.unflatten(1, (len(starts), len(starts), -1)).permute(0, 3, 1, 2)


def _tuned(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.__class__ = SmallMapConv
    return model.to(memory_format=torch.channels_last).eval()


def _new(seed):
    torch.manual_seed(seed)
    return _tuned(timm.create_model("resnet18", num_classes=10, zero_init_last=False))


@functools.cache
def _untrained():
    return _new(99)


@functools.cache
def pretrained():
    if SCALE == "smoke":
        return _untrained()
    return _tuned(timm.create_model("hf-hub:timm/resnet18.tv_in1k", pretrained=True))


def _pixels(images):
    return torch.from_numpy(models.standardize(images)).permute(0, 3, 1, 2)


def test_pixels():
    return _pixels(cifar10("test").images[:ROWS])


def _augmented(images, rng):
    """Each image shifted by up to 4 pixels, and mirrored at random."""
    padded = np.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0)), "reflect")
    draws = rng.integers((9, 9, 2), size=(len(images), 3))
    crops = zip(padded, draws, strict=True)
    return np.stack([a[i : i + 32, j : j + 32][:, :: 1 - 2 * flip] for a, (i, j, flip) in crops])


def _train_epoch(model, optimizer, seed, epoch):
    """SGD, whose rate rises to 0.2 over a quarter of all epochs and then falls to 0."""
    (images, labels), rng = cifar10("train"), np.random.default_rng([seed, epoch])
    steps = len(labels) // BATCH
    model.train()
    for step, rows in enumerate(np.split(rng.permutation(len(labels))[: steps * BATCH], steps)):
        done = (epoch - 1 + (step + 0.5) / steps) / EPOCHS[-1]
        optimizer.param_groups[0]["lr"] = float(np.interp(done, [0, 0.25, 1], [0, 0.2, 0]))
        logits = model(_pixels(_augmented(images[rows], rng)))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[rows]).long()).backward()
        optimizer.step()


def trained(seed, epochs):
    """A network after some epochs on CIFAR-10. Each is saved, so an interrupted run goes on."""
    model = _new(seed)
    optimizer = torch.optim.SGD(
        model.parameters(), momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True
    )
    for epoch in range(1, epochs + 1):

        def write(path, epoch=epoch):
            _train_epoch(model, optimizer, seed, epoch)
            torch.save([model.state_dict(), optimizer.state_dict()], path)

        path = cache_file("full-width", (EPOCHS[-1], BATCH, seed, epoch), ".pt", write)
        weights, momentum = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    return model.eval()


@cached(EPOCHS[-1], BATCH)
def accuracy(seed, epochs):
    model, (images, labels) = trained(seed, epochs), cifar10("test")
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(1) for batch in _pixels(images).split(BATCH)])
    return xr.DataArray(np.mean(guesses.numpy() == labels))


def layers(model, pixels, batch_size=100, **options):
    found = capture(
        model, pixels, layers=list(BLOCKS), batch_size=batch_size, progress=False, **options
    )
    return {BLOCKS[name]: np.reshape(layer, (len(pixels), -1)) for name, layer in found.items()}


@torch.no_grad()
def random_layers(null, key, std):
    if null == "permuted":
        return layers(models.permute_weights(pretrained(), key), test_pixels())
    model = models.reinitialize(_untrained(), key, std=std)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    if null.startswith("convolutions"):
        for norm in norms:
            norm.reset_parameters()
    if null.endswith("batch statistics"):
        for norm in norms:
            # With no running statistics it takes those of the batch, which is all the rows.
            norm.running_mean = norm.running_var = None
        return layers(model, test_pixels(), ROWS, update_state=True)
    # Activations grow by up to 1e56, past float32. Scaling the pixels and every bias by one power
    # of two scales all activations by it, which changes no score.
    shrink = 2.0**-90
    for norm in norms:
        norm.bias *= shrink
    return layers(model, test_pixels() * shrink)


# All four measures start from a layer's Gram, so it is formed once.
MEASURES = {
    "CKA": CKA(kernel="precomputed"),
    "dCKA": DCKA(kernel="precomputed", intercept=False),
    "RSA": RSA(distance="precomputed"),
    "dRSA": DRSA(distance="precomputed", intercept=False),
}


def _matrices(layer):
    """What each measure takes: the Gram, or the squared distances."""
    x = layer / np.abs(layer).max()
    x -= x.mean(0)
    gram = x @ x.T
    distances = np.add.outer(gram.diagonal(), gram.diagonal()) - 2 * gram
    return {name: gram if name.endswith("CKA") else distances for name in MEASURES}


@functools.cache
def _confounders():
    of_pixels = _matrices(test_pixels().flatten(1).numpy())
    return {name: MEASURES[name].prepare_inputs(of_pixels[name]) for name in ("dCKA", "dRSA")}


def _prepared(layer):
    matrices, confounders = _matrices(layer), _confounders()
    return [m.prepare(matrices[name], confounders.get(name)) for name, m in MEASURES.items()]


def scores(xs, ys):
    """Each block against its namesake, over the dims `layer` and `measure`."""

    def of_block(x, y):
        prepared = zip(MEASURES.values(), _prepared(x), _prepared(y), strict=True)
        return [float(measure.compare(a, b)) for measure, a, b in prepared]

    values = [of_block(xs[block], ys[block]) for block in xs]
    return xr.DataArray(values, {"layer": list(xs), "measure": list(MEASURES)})


@cached(ROWS, EPOCHS[-1], BATCH)
def real_scores(seed, epochs):
    return scores(*(layers(m, test_pixels()) for m in (pretrained(), trained(seed, epochs))))


@cached(ROWS)
def null_scores(null, pair, std=10):
    keys = jax.random.split(jax.random.fold_in(jax.random.key(NULLS.index(null)), pair))
    return scores(*(random_layers(null, key, std) for key in keys))
