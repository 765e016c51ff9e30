"""Wrote the folders `format-1-third-release` and `layers-*`, each with its own release of jdsim.

It is kept to show what they hold. Never run it again: they must stay as users have them.
"""

import json
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jdsim

HERE = Path(__file__).parent
X, Y, Z = np.float32((np.arange(1, 109) ** 3 % 1009).reshape(3, 12, 3))
# Enough rows for `precision="fast"` to round them.
TALL = np.float32((np.arange(16000) ** 3 % 10007).reshape(2, 2000, 4))


class Overlap(jdsim.Measure if hasattr(jdsim, "Measure") else object):
    def embed(self, x):
        return x / jnp.linalg.norm(x)

    def score(self, a, b):
        return jnp.sum(a * b) ** 2


class Net(nnx.Module):
    def __init__(self, first, second):
        self.b10, self.b2 = (nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2))
        self.b10.kernel[...], self.b2.kernel[...] = jnp.asarray(first), jnp.asarray(second)

    def __call__(self, x):
        return self.b2(jnp.abs(self.b10(x)))


NETS = Net(X[:3] - 300, X[3:6] - 300), Net(Y[:3] - 300, Y[3:6] - 300)


def write_store(folder):
    def run(measure, store="sweeps", x=X, y=Y, **options):
        jdsim.sweep({"x": x}, {"y": y}, inputs=Z, measure=measure, store=folder / store, **options)

    debiased = jdsim.CKA(debiased=True)
    for measure in [
        jdsim.DCKA(),
        jdsim.DRSA(),
        jdsim.Predictivity(ridge=0.01, groups=np.arange(12) // 2),
        jdsim.Deconfounded(debiased),
        jdsim.Deconfounded(debiased, directions=1),
        jdsim.Deconfounded(jdsim.RSA()),
        jdsim.Deconfounded(Overlap()),
    ]:
        run(measure)
    run(jdsim.CKA(), resamples=10, key=jax.random.key(0))
    run(jdsim.CKA(), "fast", *TALL)
    shutil.rmtree(folder / "fast" / "prepared-1")
    run(jdsim.CKA(), "fast", *TALL, precision="fast")
    result = jdsim.compare(*NETS, Z, networks=2, store=folder / "compare")
    returned = {name: result[name].values.tolist() for name in ("CKA", "DCKA")}
    (folder / "compare-returned.json").write_text(json.dumps(returned))
    shutil.rmtree(folder / "compare" / "chance" / "prepared-1")


if __name__ == "__main__":
    jdsim.capture(NETS[0], Z, layers=["b10", "b2"], out=HERE / f"layers-{sys.argv[1]}")
    if sys.argv[1] == "third":
        write_store(HERE / "format-1-third-release")
