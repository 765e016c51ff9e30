"""How much of a published text model's batches is padding. See docs/compare-models.md.

python benchmarks/capturing.py sentences.txt
"""

import sys
import time

import torch

import jdsim
from jdsim.comparing.loading import Model
from jdsim.comparing.user_data import UserData


def padding(data, rows=500, batch_size=32):
    """Batches of like length beside batches in the file's order, each padded to its longest."""
    import transformers

    data = UserData(data, rows, batch_size)
    for name in ("distilbert/distilbert-base-uncased", "distilbert/distilgpt2"):
        model = Model(name, lambda name=name: name, data, {"progress": False})
        with model.loaded() as network:
            sorted_run, layers = model.run, model.run.options["layers"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        parts = (data.examples.items[i : i + batch_size] for i in range(0, rows, batch_size))
        plain = [tokenizer(part, padding=True, return_tensors="pt") for part in parts]
        pooling = {"pool": "mean", "pool_mask": lambda attention_mask, **_: attention_mask}
        masks = [batch.pool_mask for batch in sorted_run.batches(network)]

        start = time.perf_counter()
        jdsim.capture(network, iter(plain), layers=layers, progress=False, **pooling)
        middle = time.perf_counter()
        sorted_run(network)
        for title, each, seconds in (
            ("in the file's order", [batch["attention_mask"] for batch in plain], middle - start),
            ("by length", masks, time.perf_counter() - middle),
        ):
            share = (torch.cat([mask.flatten() for mask in each]) == 0).float().mean()
            print(f"{name}, {title}: {share:.1%} padding, {len(each)} batches, {seconds:.1f} s")


if __name__ == "__main__":
    padding(sys.argv[1])
