"""How a score depends on the number of rows. Prints a table of calibration.md."""

import argparse

import activations
import jax
import numpy as np

from jdsim import capture, cka, dcka, models

SIZES = [32, 128, 512, 1024]
DRAWS = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", default="cifar10", help="as for run.py")
images = models.standardize(activations.load_images(parser.parse_args().images))
model = models.ResNet.pretrained()
noisy = models.add_noise(model, jax.random.key(0), std=0.01, relative=True)
x, y = (
    capture(m, images, layers="block4", pool="mean", batch_size=500)["block4"]
    for m in (model, noisy)
)
rng = np.random.default_rng(0)
shuffled = rng.permutation(y)
scores = {
    "CKA": lambda r: cka(x[r], y[r]),
    "dCKA": lambda r: dcka(x[r], y[r], images[r]),
    "dCKA, unrelated rows": lambda r: dcka(x[r], shuffled[r], images[r]),
    "debiased dCKA": lambda r: dcka(x[r], y[r], images[r], debiased=True),
    "debiased, unrelated rows": lambda r: dcka(x[r], shuffled[r], images[r], debiased=True),
}
print(f"| rows | {' | '.join(scores)} |\n{'| --- ' * (len(scores) + 1)}|")
for size in SIZES:
    draws = [rng.choice(len(images), size, replace=False) for _ in range(DRAWS)]
    values = [np.array([score(rows) for rows in draws]) for score in scores.values()]
    cells = (f"{v.mean():.2f} ± {v.std(ddof=1):.2f}" for v in values)
    print(f"| {size:,} | {' | '.join(cells)} |", flush=True)
