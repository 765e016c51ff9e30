"""Trained and random networks on handwritten digits, compared with and without a confounder."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray
from flax import nnx
from jaxtyping import Array, Float, Int
from rich import box
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits

from jdsim import CKA, DCKA, DRSA, RSA, baseline, capture, pairwise
from jdsim.cli.report import drawing

NETWORKS = 3  # trained, and as many random
DEPTH = 4
WIDTH = 128
HELD_OUT = 700
STEPS = 1500
BATCH = 64
PICTURED = ("CKA", "dCKA, pixels", "dCKA, baseline")

Scores = dict[str, Float[np.ndarray, "layers layers"]]


class _Layer(nnx.Linear):
    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n width"]:  # type: ignore[override]
        return nnx.relu(super().__call__(x))


class _Network(nnx.Sequential):
    def __init__(self, rngs: nnx.Rngs) -> None:
        hidden = (_Layer(a, b, rngs=rngs) for a, b in itertools.pairwise([64] + [WIDTH] * DEPTH))
        super().__init__(*hidden, nnx.Linear(WIDTH, 10, rngs=rngs))


@nnx.jit
def _train(
    network: _Network, images: Float[Array, "n 64"], labels: Int[Array, " n"], key: Array
) -> _Network:
    graph, initial = nnx.split(network)
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, STEPS))

    def loss(weights: nnx.State, rows: Int[Array, " batch"]) -> Float[Array, ""]:
        logits = nnx.merge(graph, weights)(images[rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows]).mean()

    def step(state: tuple, rows: Int[Array, " batch"]) -> tuple[tuple, None]:
        weights, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(weights, rows), moments, weights)
        return (optax.apply_updates(weights, updates), moments), None

    batches = jax.random.randint(key, (STEPS, BATCH), 0, len(images))
    (trained, _), _ = jax.lax.scan(step, (initial, optimizer.init(initial)), batches)
    return nnx.merge(graph, trained)


def _table(scores: Scores) -> Table:
    trained, random = range(NETWORKS), range(NETWORKS, 2 * NETWORKS)
    kinds = {
        "both trained": list(itertools.combinations(trained, 2)),
        "both random": list(itertools.combinations(random, 2)),
        "one of each": list(itertools.product(trained, random)),
    }
    headers = (name.replace(", ", "\n") for name in scores)
    table = Table("networks", "layer", *headers, box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.caption = "mean ± standard deviation over pairs of networks"
    for kind, pairs in kinds.items():
        for layer in range(DEPTH):
            rows, columns = np.transpose(pairs) * DEPTH + layer
            values = [matrix[rows, columns] for matrix in scores.values()]
            cells = [f"{v.mean():.2f} ±{v.std(ddof=1):.2f}" for v in values]
            table.add_row("" if layer else kind, str(layer + 1), *cells)
        table.add_section()
    return table


def _labelled(scores: Scores) -> list[xarray.DataArray]:
    models = [f"{kind} {i + 1}" for kind in ("trained", "random") for i in range(NETWORKS)]
    coords = {
        "x_model": models,
        "x_layer": range(DEPTH),
        "y_model": models,
        "y_layer": range(DEPTH),
    }
    shape = (len(models), DEPTH) * 2
    return [
        xarray.DataArray(scores[name].reshape(shape), coords, list(coords), name)
        for name in PICTURED
    ]


def run(plot: Path, seed: int) -> None:
    """Print the table of scores, and save their heatmaps as `plot`."""
    console = Console(markup=False, highlight=False, emoji=False)

    pixels, digits = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(pixels))
    images, labels = jnp.asarray(pixels[order] / 16, jnp.float32), jnp.asarray(digits[order])
    inputs = images[:HELD_OUT]

    rngs = nnx.Rngs(seed)
    networks = [_Network(rngs) for _ in range(2 * NETWORKS)]
    for i in range(NETWORKS):
        networks[i] = _train(networks[i], images[HELD_OUT:], labels[HELD_OUT:], rngs())
        accuracy = (networks[i](inputs).argmax(1) == labels[:HELD_OUT]).mean()
        console.print(f"trained network {i + 1}: {accuracy:.1%} of {HELD_OUT} held-out digits")

    layers = [x for network in networks for x in capture(network, inputs, layers=_Layer).values()]
    # The networks have one architecture, so they share a baseline.
    untrained = baseline(networks[0], inputs, key=rngs(), layers=_Layer, progress=False)
    columns = {
        "CKA": (CKA(), None),
        "dCKA, pixels": (DCKA(), inputs),
        "dCKA, baseline": (DCKA(), list(untrained.values()) * len(networks)),
        "RSA": (RSA(), None),
        "dRSA, pixels": (DRSA(), inputs),
    }
    scores = {
        name: np.asarray(pairwise(layers, inputs=confounder, measure=measure))
        for name, (measure, confounder) in columns.items()
    }
    console.print(_table(scores))
    with drawing(plot) as pictures:
        pictures.side_by_side(_labelled(scores))
    console.print(f"saved {plot}", soft_wrap=True)
