"""Whole scripts around `jdsim.compare`, and those that only run the same models once.

run_once.py published FOLDER
run_once.py mlps WIDTH [compare]
"""

import sys
from pathlib import Path

VISION = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
BATCH = 32


def published(folder):
    import timm
    import torch
    import transformers
    from PIL import Image

    images = [Image.open(path).convert("RGB") for path in sorted(Path(folder).iterdir())]
    resnet = timm.create_model(f"hf-hub:{VISION[0]}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    dino = transformers.AutoModel.from_pretrained(VISION[1])
    processor = transformers.AutoImageProcessor.from_pretrained(VISION[1])
    with torch.no_grad():
        for start in range(0, len(images), BATCH):
            part = images[start : start + BATCH]
            resnet(torch.stack(list(map(transform, part))))
            dino(**processor(part, return_tensors="pt"))


def mlps(width, compare=False):
    import numpy as np
    from flax import nnx

    def mlp(rngs, width):
        first, second = (nnx.Linear(p, width, rngs=rngs) for p in (20, width))
        return nnx.Sequential(first, nnx.relu, second, nnx.relu, nnx.Linear(width, 10, rngs=rngs))

    a, b = (mlp(nnx.Rngs(seed), int(width)) for seed in (0, 1))
    x = np.random.default_rng(0).normal(size=(150, 20)).astype(np.float32)
    if compare:
        import jdsim

        print(jdsim.compare(a, b, x).DCKA.values)
    else:
        print(a(x).sum(), b(x).sum())


if __name__ == "__main__":
    {"published": published, "mlps": mlps}[sys.argv[1]](*sys.argv[2:])
