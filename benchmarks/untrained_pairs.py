"""How often `jdsim.compare` finds two networks above chance. See calibration.md.

python benchmarks/untrained_pairs.py [SEEDS]

Each seed draws new examples, new copies and new untrained networks, and picks two of a few trained
ones. The null is that of `compare`, scored in NumPy for speed. Its shuffles, which can only lower
these shares, are left out.
"""

import sys

import numpy as np
import torch
import xarray
from sklearn.datasets import load_digits
from torch import nn

from jdsim.stats.judging import prediction_bound

ROWS, COPIES, WIDTHS = 100, (3, 4, 8), (16, 64)
# Networks of each width learn from the digits after the first HELD_OUT.
TRAINED, STEPS, HELD_OUT = 4, 600, 600
LABELS = torch.tensor(load_digits().target)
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


def pooled(x):
    return x.mean((2, 3)) if x.ndim == 4 else x.mean(1) if x.ndim == 3 else x


def trained(build, width, data):
    """The network, and its accuracy on the held-out digits."""
    model = build(width)
    head = nn.Linear(model(data[:1]).numel(), 10)
    classifier = nn.Sequential(model, nn.Flatten(), head)
    optimizer = torch.optim.Adam(classifier.parameters(), 3e-3)
    for rows in torch.randint(HELD_OUT, len(data), (STEPS, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(classifier(data[rows]), LABELS[rows]).backward()
        optimizer.step()
    guesses = classifier.eval()(data[:HELD_OUT]).argmax(1)
    return model, float((guesses == LABELS[:HELD_OUT]).float().mean())


def grams(model, examples):
    """Of each block, pooled, centred and with a trace of 1. Text is standardised."""
    found, x = [], examples
    for block in model.eval():
        x = block(x).detach()
        layer = pooled(x).double().numpy()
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


def shares(build, data, learned, seed):
    """Of the cells above chance: by count of copies, by how many sides are trained, by measure."""
    torch.manual_seed(seed)
    examples, directions = data[torch.randperm(HELD_OUT)[:ROWS]], 5 * (data.ndim == 4)
    # For each width: an untrained network, a trained one, and the copies.
    sides = [
        (
            grams(build(width), examples),
            grams(learned[width][int(torch.randint(TRAINED, ()))], examples),
            [grams(build(width), examples) for _ in range(max(COPIES))],
        )
        for width in WIDTHS
    ]

    def side(fresh, learnt, copies):
        """Both networks under the whole baseline and in each draw, and each draw's copy."""
        whole = sum(copies)
        own = np.array([prepared(k, whole, directions) for k in (fresh, learnt)])
        draws = [[prepared(k, whole - c, directions) for c in copies] for k in (fresh, learnt)]
        return own, np.array(draws), np.array([prepared(c, whole - c, directions) for c in copies])

    def passing(count):
        (x, x_draws, x_copies), (y, y_draws, y_copies) = (
            side(fresh, learnt, copies[:count]) for fresh, learnt, copies in sides
        )

        def share(a, b):
            nulls = x_draws[a] @ y_copies.mT, x_copies @ y_draws[b].mT
            bounds = (
                prediction_bound(xarray.DataArray(n).rename(dim_0="draw"), 0.95) for n in nulls
            )
            return (x[a] @ y[b].mT > np.maximum(*bounds).values).mean((1, 2))

        return share(0, 0), (share(0, 1) + share(1, 0)) / 2, share(1, 1)

    return list(map(passing, COPIES))


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 40
    kinds = "neither trained", "one trained", "both trained"
    print("", "network", "copies", *(f"{k}: dCKA | CKA" for k in kinds), "", sep=" | ")
    for name, (build, data) in CASES.items():
        torch.manual_seed(0)
        runs = {width: [trained(build, width, data) for _ in range(TRAINED)] for width in WIDTHS}
        accuracy = np.mean([score for own in runs.values() for _, score in own])
        learned = {width: [model for model, _ in own] for width, own in runs.items()}
        found = np.array([shares(build, data, learned, seed) for seed in range(100, 100 + seeds)])
        means, errors = found.mean(0), found.std(0, ddof=1) / seeds**0.5
        for count, mean, error in zip(COPIES, means, errors, strict=True):
            cells = map("{:.1%} ± {:.1%}".format, mean.ravel(), error.ravel())
            print("", f"{name}, {accuracy:.0%} right", count, *cells, "", sep=" | ", flush=True)
