"""How far fewer rows and smaller inputs move dCKA. Prints tables of calibration.md."""

import argparse

import activations
import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

import jdsim

LAYERS = ["layer1.1", "layer2.1", "layer3.1", "layer4.1"]
DRAWS = 5


def scores(xs, ys, inputs):
    named = (dict(zip(LAYERS, side, strict=True)) for side in (xs, ys))
    return jdsim.sweep(*named, inputs=inputs, match="layer", progress=False).values


def shrink(images, side):
    n, step = len(images), images.shape[1] // side
    return images.reshape(n, side, step, side, step, 3).mean((2, 4), dtype=np.float32)


def print_table(title, rows):
    print(f"\n| {title} | {' | '.join(LAYERS)} |\n|{' --- |' * (1 + len(LAYERS))}")
    for name, draws in rows:
        spreads = [f" ± {s:.3f}" for s in np.std(draws, 0, ddof=1)] if draws[1:] else [""] * 4
        cells = [f"{mean:.3f}{s}" for mean, s in zip(np.mean(draws, 0), spreads, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def fewer_rows(source):
    xs, ys, inputs = activations.load(source, 10_000, LAYERS, 768)
    rng = np.random.default_rng(0)
    for n in (10_000, 5000, 2000, 1000, 250):
        draws = [rng.permutation(10_000)[:n] for _ in range(DRAWS if n < 10_000 else 1)]
        yield f"{n:,}", [scores([x[i] for x in xs], [y[i] for y in ys], inputs[i]) for i in draws]


def smaller_inputs(images, sides):
    xs, ys = (
        map(np.concatenate, zip(*pooled(images, noise), strict=True))
        for noise in (0, activations.RELATIVE_NOISE)
    )
    xs, ys = list(xs), list(ys)
    for side in sides:
        yield f"{side}×{side}", [scores(xs, ys, shrink(images, side))]


def pooled(images, noise):
    weights = activations.load_weights(noise)
    for batch in activations.batches(images, len(images), size=50):
        outputs = activations.resnet18(weights, batch)
        yield [activations.features(outputs, layer) for layer in LAYERS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="cifar10", help="as for run.py")
    source = parser.parse_args().images
    print_table("rows", fewer_rows(source))
    print_table("pixels", smaller_inputs(activations.load_images(source)[:2000], (32, 16, 8, 4)))
    photos = load_sample_images().images
    crops = [extract_patches_2d(p, (224, 224), max_patches=250, random_state=0) for p in photos]
    print_table("pixels", smaller_inputs(np.concatenate(crops), (224, 56, 32, 16, 8)))


if __name__ == "__main__":
    main()
