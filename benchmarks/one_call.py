"""A whole script, to be timed from outside: `one_call.py jdsim|fingerprints|numpy FOLDER`."""

import sys
from pathlib import Path

import numpy as np

by, folder = sys.argv[1], Path(sys.argv[2])
xs, ys, inputs = np.load(folder / "x.npz"), np.load(folder / "y.npz"), np.load(folder / "z.npy")
if by != "numpy":
    import jdsim

    precision = "exact" if by == "jdsim" else 0.01
    scores = jdsim.sweep(dict(xs), dict(ys), inputs=inputs, precision=precision).values
else:
    import peers

    scores = peers.numpy_dcka_table(xs.values(), ys.values(), inputs)
np.save(folder / "scores.npy", scores)
