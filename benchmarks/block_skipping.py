"""Which measure tells the blocks that a language model can skip? See calibration.md.

python benchmarks/block_skipping.py sentences.txt

A block's cost is the rise in the loss when it is skipped. Each measure scores the block's output
against the previous block's, token by token. The table has Spearman's correlation of the cost with
1 - score, on each of a few disjoint samples of the sentences.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr

import jdsim

MODELS = {"openai-community/gpt2": "h", "HuggingFaceTB/SmolLM2-135M": "layers"}
SENTENCES, SAMPLES = 48, 3
MEASURES = {
    "cosine": jdsim.Cosine(),
    "dCKA": jdsim.DCKA(debiased=True),
    "CKA": jdsim.CKA(debiased=True),
}


def costs(name, lines):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(lines, padding=True, return_tensors="pt")
    labels = batch["input_ids"].where(batch["attention_mask"] == 1, -100)

    def loss_without(block):
        with torch.no_grad(), block.register_forward_hook(lambda _, args, output: args[0]):
            return float(model(**batch, labels=labels, use_cache=False).loss)

    return list(map(loss_without, getattr(model.base_model, MODELS[name])[1:]))


def correlations(name, lines):
    cost, found = costs(name, lines), {}
    for standardize in (False, True):
        options = {"pool": "tokens", "chance": False, "standardize": standardize}
        result = jdsim.compare(name, data=lines, measures=MEASURES, **options)
        for measure in MEASURES:
            change = 1 - np.diag(result[measure], 1)
            found[measure + ", standardised" * standardize] = spearmanr(change, cost).statistic
    return found


if __name__ == "__main__":
    lines = list(dict.fromkeys(Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()))
    samples = np.random.default_rng(0).choice(lines, (SAMPLES, SENTENCES), replace=False).tolist()
    for name in MODELS:
        found = [correlations(name, sample) for sample in samples]
        for measure in found[0]:
            values = ", ".join(f"{one[measure]:.2f}" for one in found)
            print(f"| {name} | {measure} | {values} |", flush=True)
