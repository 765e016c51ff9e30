"""A researcher's whole script, to be timed from outside: `one_call.py jdsim|numpy FOLDER`."""

import sys
from pathlib import Path

import numpy as np

by, folder = sys.argv[1], Path(sys.argv[2])
xs, ys, inputs = np.load(folder / "x.npz"), np.load(folder / "y.npz"), np.load(folder / "z.npy")
if by == "jdsim":
    import jdsim

    scores = jdsim.sweep(dict(xs), dict(ys), inputs=inputs).values
else:
    import peers

    scores = peers.numpy_dcka_table(xs.values(), ys.values(), inputs)
np.save(folder / "scores.npy", scores)
