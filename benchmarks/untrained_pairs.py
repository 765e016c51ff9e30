"""How often `jdsim.compare` finds two untrained networks above chance. See docs/calibration.md.

python benchmarks/untrained_pairs.py [SEEDS]

Each seed draws new examples, new copies for the null, and new networks to judge, of two widths.
The pairs are those of `compare`, scored in NumPy for speed. Its shuffles, which can only lower
these shares, are left out.
"""

import sys

import numpy as np
import torch
import xarray
from sklearn.datasets import load_digits
from torch import nn

from jdsim.stats.chance import predicted

ROWS, COPIES, JUDGED, WIDTHS = 100, 8, 4, (16, 64)
DIGITS = torch.tensor(load_digits().images / 16, dtype=torch.float32)


def mlp(width):
    blocks = (nn.Sequential(nn.Linear(p, width), nn.ReLU()) for p in (64, width, width))
    return nn.Sequential(*blocks)


def cnn(width):
    blocks = (nn.Sequential(nn.Conv2d(p, width, 3), nn.ReLU()) for p in (1, width, width))
    return nn.Sequential(*blocks)


def transformer(width):
    blocks = (nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Embedding(17, width), *blocks)


CASES = {
    "MLP": (mlp, DIGITS.flatten(1)),
    "CNN": (cnn, DIGITS[:, None]),
    "transformer": (transformer, (DIGITS[:, 3:5] * 16).long().flatten(1)),
}


def grams(model, examples):
    """Of each block, pooled, centred and with a trace of 1. Text is standardised."""
    found, x = [], examples
    for block in model.eval():
        x = block(x).detach()
        layer = x.mean((2, 3)) if x.ndim == 4 else x.mean(1) if x.ndim == 3 else x
        layer = layer.double().numpy()
        layer = (layer - layer.mean(0)) / (layer.std(0) if x.ndim == 3 else 1)
        found.append(layer @ layer.T / np.sum(layer**2))
    return np.array(found)


def u_centered(k):
    """As unit vectors, whose products are debiased CKA."""
    off = 1 - np.eye(ROWS)
    sums = (k * off).sum(-1, keepdims=True) / (ROWS - 2)
    flat = ((k - sums - sums.mT + sums.sum(-2, keepdims=True) / (ROWS - 1)) * off).reshape(
        len(k), -1
    )
    return flat / np.linalg.norm(flat, axis=1, keepdims=True)


def prepared(k, baseline, directions):
    """For dCKA and for CKA."""
    plain = u_centered(k)
    if directions:
        top = np.linalg.eigh(baseline)[1][..., -directions:]
        rest = np.eye(ROWS) - top @ top.mT
        k, baseline = rest @ k @ rest, rest @ baseline @ rest
    along = u_centered(baseline).reshape(k.shape)
    slopes = np.maximum(np.sum(k * along, (1, 2)) / np.sum(baseline * along, (1, 2)), 0)
    values, vectors = np.linalg.eigh(k - slopes[:, None, None] * baseline)
    return np.array([u_centered(vectors * np.maximum(values, 0)[:, None] @ vectors.mT), plain])


def shares(build, data, seed):
    """Of the cells above chance: by measure, within one architecture and between two."""
    torch.manual_seed(seed)
    examples, directions = data[torch.randperm(len(data))[:ROWS]], 5 * (data.ndim == 4)
    firsts, seconds, judged = [], [], []
    for width in WIDTHS:
        copies = [grams(build(width), examples) for _ in range(COPIES)]
        pairs, whole = list(zip(copies, np.roll(copies, -1, 0), strict=True)), sum(copies)
        firsts.append(np.array([prepared(a, whole - a - b, directions) for a, b in pairs]))
        seconds.append(np.array([prepared(b, whole - a - b, directions) for a, b in pairs]))
        fresh = (grams(build(width), examples) for _ in range(JUDGED))
        judged.append(np.array([prepared(k, whole, directions) for k in fresh]))

    def passing(a, b):
        null = xarray.DataArray(firsts[a] @ seconds[b].mT, dims=("draw", "measure", "x", "y"))
        passes = judged[a][:, None] @ judged[b].mT > predicted(null, 0.95).max("draw").values
        return passes[~np.eye(JUDGED, dtype=bool) | (a != b)].mean((0, 2, 3))

    return np.transpose([(passing(0, 0) + passing(1, 1)) / 2, passing(0, 1)]).ravel()


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 40
    print("| | dCKA, one architecture | two | CKA, one architecture | two |")
    for name, case in CASES.items():
        found = np.array([shares(*case, seed) for seed in range(100, 100 + seeds)])
        errors = found.std(0, ddof=1) / seeds**0.5
        cells = map("{:.1%} ± {:.1%}".format, found.mean(0), errors)
        print("", name, *cells, "", sep=" | ", flush=True)
