"""Whether a penalty on their similarity makes an ensemble's members differ, and whether that helps.

Eight MLPs learn CIFAR-10 side by side, from images shrunk to 8×8. The penalty is the mean score
between two members. Prints the figures of notebooks/README.md.
"""

import argparse
from functools import partial

import jax
import numpy as np
import optax
from flax import nnx

from jdsim import CCA, DCKA, Procrustes, datasets, pairwise

MEMBERS, BATCH, STEPS, WEIGHT = 8, 128, 600, 1.0
# The measure, what it compares, and its confounder.
PENALTIES = {
    "none": None,
    "dCKA, the paper's": (DCKA(), "hidden", "pixels"),
    "dCKA, debiased": (DCKA(debiased=True), "hidden", "pixels"),
    "Procrustes": (Procrustes(), "hidden", None),
    "CCA": (CCA(), "hidden", None),
    "dCKA of the predictions, given the labels": (DCKA(debiased=True), "predictions", "labels"),
}
COLUMNS = ["dCKA", "top direction", "disagreement", "a member", "the ensemble", "gain"]
ADAM = optax.adam(optax.cosine_decay_schedule(3e-3, STEPS))


class Member(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(192, 128, rngs=rngs), nnx.Linear(128, 32, rngs=rngs)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, pixels):
        hidden = nnx.gelu(self.second(nnx.gelu(self.first(pixels))))
        return self.head(hidden), hidden


run_all = nnx.vmap(Member.__call__, in_axes=(0, None))


@partial(nnx.jit, static_argnums=0)
def step(penalty, ensemble, optimizer, pixels, labels):
    def loss(ensemble):
        logits, hidden = run_all(ensemble, pixels)
        one_hot = jax.nn.one_hot(labels, 10)
        task = optax.softmax_cross_entropy(logits, one_hot).mean()
        if penalty is None:
            return task
        measure, compared, confounder = penalty
        layers = {"hidden": hidden, "predictions": jax.nn.softmax(logits)}[compared]
        inputs = {"pixels": pixels, "labels": one_hot}.get(confounder)
        table = pairwise(layers, inputs=inputs, measure=measure)
        return task + WEIGHT * table[np.triu_indices(MEMBERS, 1)].mean()

    optimizer.update(ensemble, nnx.grad(loss)(ensemble))


def trained(penalty, seed, pixels, labels):
    keys = jax.random.split(jax.random.key(seed), MEMBERS)
    ensemble = nnx.vmap(lambda key: Member(nnx.Rngs(key)))(keys)
    optimizer = nnx.Optimizer(ensemble, ADAM, wrt=nnx.Param)
    rng = np.random.default_rng(seed)
    for _ in range(STEPS):
        rows = rng.choice(len(labels), BATCH, replace=False)
        step(penalty, ensemble, optimizer, pixels[rows], labels[rows])
    return ensemble


def judge(ensemble, pixels, labels):
    logits, hidden = run_all(ensemble, pixels)
    above = np.triu_indices(MEMBERS, 1)
    variances = np.linalg.eigvalsh([np.cov(layer.T) for layer in np.asarray(hidden)])
    guesses = np.asarray(logits.argmax(2))
    return [
        pairwise(hidden, inputs=pixels)[above].mean(),
        (variances[:, -1] / variances.sum(1)).mean(),
        (guesses[:, None] != guesses).mean(2)[above].mean(),
        (guesses == labels).mean(),
        (jax.nn.softmax(logits).mean(0).argmax(1) == labels).mean(),
    ]


def load(split, folder):
    images, labels = datasets.cifar10(split, folder)
    small = images.reshape(-1, 8, 4, 8, 4, 3).mean((2, 4), dtype=np.float32)
    return small.reshape(-1, 192) / 64 - 2, labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="a folder that holds CIFAR-10, or else it is downloaded")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    train, test = (load(split, options.images) for split in ("train", "test"))
    print(f"| penalty | {' | '.join(COLUMNS)} |\n|{' --- |' * (1 + len(COLUMNS))}")
    results = {}
    for name, penalty in PENALTIES.items():
        runs = [judge(trained(penalty, seed, *train), *test) for seed in range(options.seeds)]
        results[name] = np.array(runs)
        # Runs of one seed share their start and their batches, so the gain is paired.
        columns = [*results[name].T, results[name][:, -1] - results["none"][:, -1]]
        cells = (f"{c.mean():.3f} ± {c.std(ddof=1) / len(c) ** 0.5:.3f}" for c in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
