"""What untrained and trained pairs of published models score, against each confounder.

Prints the tables of "Chance" in calibration.md. It needs timm and transformers.
"""

import argparse
import functools

import jax
import numpy as np
import timm
import transformers

from jdsim import CKA, DCKA, baseline, capture, datasets, models, pairwise

KEY = jax.random.key(0)
NETWORKS = (1, 2, 4, 8, 16, 32)


class Model:
    """A published model on fixed examples, with untrained copies of it."""

    def __init__(self, number, model, *args, **options):
        self.key, self.model, self.args = jax.random.fold_in(KEY, number), model, args
        self.options = options | {"progress": False}

    @functools.cache  # noqa: B019
    def layers(self, copy=None):
        model = self.model
        if copy is not None:
            model = models.untrained(model, jax.random.fold_in(self.key, copy))
        return list(capture(model, *self.args, **self.options).values())

    @functools.cache  # noqa: B019
    def baseline(self, networks=8):
        found = baseline(self.model, *self.args, key=self.key, networks=networks, **self.options)
        return list(found.values())


def row(label, pairs, measure=DCKA(), inputs=None, inputs_y=None):
    """Scores at matching depths: their mean over the pairs and, for several, their range."""
    scores = np.array(
        [
            np.diag(pairwise(xs, ys, inputs=inputs, inputs_y=inputs_y, measure=measure))
            for xs, ys in pairs
        ]
    )
    cells = [
        f"{s.mean():.2f}" + (f" ({s.min():.2f} to {s.max():.2f})" if len(s) > 1 else "")
        for s in scores.T
    ]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def images(folder):
    pixels = models.standardize(datasets.cifar10("test", folder).images[:300])
    a, b = (
        Model(
            depth,
            timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval(),
            pixels.transpose(0, 3, 1, 2),
            layers="layer?",
        )
        for depth in (18, 50)
    )
    twins = [(a.layers(2 * i), a.layers(2 * i + 1)) for i in range(10)]
    for name, pairs, other in [
        ("trained 18 and 50", [(a.layers(), b.layers())], b),
        ("untrained 18 and 50", [(a.layers(i), b.layers(i)) for i in range(10)], b),
        ("untrained 18 and 18", twins, a),
    ]:
        row(f"{name} | CKA", pairs, CKA())
        row(f"{name} | dCKA, pixels", pairs, inputs=pixels)
        row(f"{name} | dCKA, baseline", pairs, inputs=a.baseline(), inputs_y=other.baseline())
    print()
    for networks in NETWORKS:
        row(networks, twins, inputs=a.baseline(networks))


def text(folder):
    sentences = list(dict.fromkeys(datasets.stsb("en", "test", folder).first))[:200]
    for standardize in (False, True):
        sides = []
        for name, layers in [
            ("distilbert/distilgpt2", [f"h.{i}" for i in (0, 2, 3, 5)]),
            ("HuggingFaceTB/SmolLM2-135M", [f"layers.{i}" for i in (4, 14, 19, 29)]),
        ]:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            tokenizer.pad_token = tokenizer.eos_token
            tokens = dict(tokenizer(sentences, padding=True, return_tensors="pt"))
            options = {"pool": "mean", "pool_mask": tokens["attention_mask"], "layers": layers}
            model = transformers.AutoModel.from_pretrained(name, dtype="float32")
            sides.append(
                Model(len(sides), model, model_kwargs=tokens, standardize=standardize, **options)
            )
        a, b = sides
        features = "standardised" if standardize else "raw"
        for name, pairs in [
            ("trained", [(a.layers(), b.layers())]),
            ("untrained", [(a.layers(i), b.layers(i)) for i in range(5)]),
        ]:
            row(f"{features} | {name} | CKA", pairs, CKA())
            confounders = {"inputs": a.baseline(), "inputs_y": b.baseline()}
            row(f"{features} | {name} | dCKA, baseline", pairs, **confounders)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["images", "text"])
    parser.add_argument("--data", help="a folder with a copy of CIFAR-10 or STS-B")
    arguments = parser.parse_args()
    {"images": images, "text": text}[arguments.case](arguments.data)
