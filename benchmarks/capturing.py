"""Figures on the passes of published models. See docs/published.md.

python benchmarks/capturing.py padding sentences.txt
python benchmarks/capturing.py layer-scale photos/
"""

import sys
import time

import jax
import numpy as np
import torch

import jdsim
from jdsim.hub import published
from jdsim.hub.examples import read_examples

COPIES = 6


def padding(data, rows=500, batch_size=32):
    """Batches of like length beside batches in the file's order, each padded to its longest."""
    import transformers

    examples = read_examples(data, rows)
    for name in ("distilbert/distilbert-base-uncased", "distilbert/distilgpt2"):
        loaded = published.load(name, examples, "cpu")
        sorted_run = loaded.capturer(batch_size, progress=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        parts = (examples.items[i : i + batch_size] for i in range(0, rows, batch_size))
        plain = [tokenizer(part, padding=True, return_tensors="pt") for part in parts]
        pooling = {"pool": "mean", "pool_mask": lambda attention_mask, **_: attention_mask}
        masks = [batch.pool_mask for batch in sorted_run.batches(loaded.model)]

        start = time.perf_counter()
        jdsim.capture(loaded.model, iter(plain), layers=loaded.layers, progress=False, **pooling)
        middle = time.perf_counter()
        sorted_run(loaded.model)
        for title, each, seconds in (
            ("in the file's order", [batch["attention_mask"] for batch in plain], middle - start),
            ("by length", masks, time.perf_counter() - middle),
        ):
            share = (torch.cat([mask.flatten() for mask in each]) == 0).float().mean()
            print(f"{name}, {title}: {share:.1%} padding, {len(each)} batches, {seconds:.1f} s")


def layer_scale(data, rows=100, size=56):
    """Score against ResNet-18, with copies whose LayerScale is timm's tiny one, or else 1."""
    examples = read_examples(data, rows)
    resnet, (resnets,) = passes("timm/resnet18.a1_in1k", examples, size, [None])
    for name in ("timm/vit_small_patch14_dinov2.lvd142m", "timm/convnext_atto.d2_in1k"):
        trained, both = passes(name, examples, size, [None, 1.0])
        for title, copies, others in zip(("timm's", "1"), both, both[::-1], strict=True):
            pairs = [
                dcka(copies[i], resnets[i], without(copies, i), without(resnets, i))
                for i in range(COPIES)
            ]
            # Networks that learned nothing either, but that this baseline was not drawn from.
            strangers = [
                dcka(others[i], resnets[i], without(copies, i), without(resnets, i))
                for i in range(COPIES)
            ]
            score, high = dcka(trained, resnet, copies, resnets), np.max(pairs, 0)
            print(
                f"{name}, LayerScale {title}: trained {score.mean():.3f}, "
                f"chance {np.mean(pairs):.3f} ± {np.std(np.mean(pairs, (1, 2))):.3f}, "
                f"the other kind of copy {np.mean(strangers):.3f}; above chance: "
                f"{np.mean(score > high):.0%} of trained cells, "
                f"{np.mean(strangers > high):.0%} of the other kind's",
                flush=True,
            )


def passes(name, examples, size, scales):
    loaded = published.load(name, examples, "cpu", image_size=size)
    run = loaded.capturer(32, progress=False)

    def copy(seed, scale):
        model = jdsim.models.untrained(loaded.model, jax.random.key(seed))
        for path, parameter in model.named_parameters():
            if scale and path.endswith("gamma"):
                parameter.data.fill_(scale)
        return run(model)

    return run(loaded.model), [[copy(seed, scale) for seed in range(COPIES)] for scale in scales]


def without(copies, index):
    return copies[:index] + copies[index + 1 :]


def dcka(x, y, copies, copies_y):
    def baseline(side):
        def unit(layer):
            return (layer - layer.mean(0)) / np.linalg.norm(layer - layer.mean(0))

        return {name: np.hstack([unit(copy[name]) for copy in side]) for name in side[0]}

    measure = jdsim.Deconfounded(jdsim.CKA(), directions=5)
    own, theirs = baseline(copies), baseline(copies_y)
    return jdsim.sweep(x, y, measure=measure, inputs=own, inputs_y=theirs, progress=False).values


if __name__ == "__main__":
    {"padding": padding, "layer-scale": layer_scale}[sys.argv[1]](sys.argv[2])
