"""Real arrays to time: images, and what two ResNet-18s make of them.

One network is the published `timm/resnet18.a1_in1k`. The other is a copy with Gaussian noise on
its convolutions. Arrays are cached under `~/.cache/jdsim/benchmarks`.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

CACHE = Path.home() / ".cache" / "jdsim" / "benchmarks"
BLOCKS = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
FLATTENED = [f"flat {block}" for block in BLOCKS]
RELATIVE_NOISE = 0.3
IMAGES = 10_000


def load_images(source: str) -> np.ndarray:
    """10,000 images of 32x32x3, from "cifar10", a folder that holds it, or "photos"."""
    if source == "photos":
        from sklearn.datasets import load_sample_images
        from sklearn.feature_extraction.image import extract_patches_2d

        photos = load_sample_images().images
        patches = np.concatenate(
            [
                extract_patches_2d(p, (32, 32), max_patches=IMAGES // 2, random_state=0)
                for p in photos
            ]
        )
        return np.random.default_rng(0).permutation(patches)

    from jdsim import datasets

    return datasets.cifar10("test", None if source == "cifar10" else source).images


def batches(images: np.ndarray, n: int, size: int = 500) -> Iterator[np.ndarray]:
    """The first n images. Past the last one they come again, shifted by one more pixel."""
    for start in range(0, n, size):
        lap, first = divmod(start, len(images))
        batch = images[first : first + min(size, n - start)]
        yield np.roll(batch, (lap, lap), axis=(1, 2)).astype(np.float32) / 255


def load_weights(noise: float) -> dict:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    torch.manual_seed(0)
    return {
        name: w + noise * w.std() * torch.randn_like(w) if w.ndim == 4 else w
        for name, w in sorted(weights.items())
    }


def resnet18(weights: dict, images: np.ndarray) -> dict[str, np.ndarray]:
    """The stem's and each block's output, channels first."""
    import torch
    from torch.nn import functional as F

    def convolve(h, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        h = F.conv2d(h, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(h, *(weights[f"{norm}.{part}"] for part in parts))

    standardised = (images - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
    h = convolve(torch.from_numpy(standardised).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu()
    outputs = {"stem": h}
    h = F.max_pool2d(h, 3, 2, 1)
    for name in BLOCKS:
        narrows = f"{name}.downsample.0.weight" in weights
        skip = convolve(h, f"{name}.downsample.0", f"{name}.downsample.1", 2) if narrows else h
        h = convolve(h, f"{name}.conv1", f"{name}.bn1", 2 if narrows else 1).relu()
        h = outputs[name] = (convolve(h, f"{name}.conv2", f"{name}.bn2", 1) + skip).relu()
    return {name: output.numpy() for name, output in outputs.items()}


def features(outputs: dict[str, np.ndarray], layer: int | str) -> np.ndarray:
    """A block's pooled or flattened output, or the layer that stands for a width."""
    n = len(outputs["stem"])
    if layer in FLATTENED:
        return outputs[layer.removeprefix("flat ")].reshape(n, -1)
    if layer == 16_384:
        return outputs["stem"].reshape(n, -1)
    if layer == 768:
        return outputs["layer3.1"].reshape(n, -1)[:, :768]
    return outputs[{256: "layer3.1", 512: "layer4.1"}.get(layer, layer)].mean(axis=(2, 3))


def pixels(images: np.ndarray, width: int) -> np.ndarray:
    """All 3,072 pixel values, or 768 after averaging 2x2 squares."""
    n, step = len(images), {3072: 1, 768: 2}[width]
    return images.reshape(n, 32 // step, step, 32 // step, step, 3).mean((2, 4)).reshape(n, -1)


def load(source: str, n: int, layers: list[int | str], input_width: int) -> tuple:
    """The two networks' lists of layers, and the inputs."""
    key = hashlib.sha256(repr((source, n, layers, input_width)).encode()).hexdigest()[:16]
    path = CACHE / f"{key}.npz"
    if not path.exists():
        networks = [load_weights(0), load_weights(RELATIVE_NOISE)]
        rows = []
        for batch in batches(load_images(source), n):
            outputs = [resnet18(weights, batch) for weights in networks]
            row = [features(output, layer) for output in outputs for layer in layers]
            rows.append([*row, pixels(batch, input_width)])
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, *map(np.concatenate, zip(*rows, strict=True)))
        partial.replace(path)
    with np.load(path) as file:
        *arrays, inputs = map(np.ascontiguousarray, file.values())
    return arrays[: len(layers)], arrays[len(layers) :], inputs
