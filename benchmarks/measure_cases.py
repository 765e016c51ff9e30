"""A 12×12 table of each further measure, beside a float32 loop that prepares each layer once.

The layers are made up, as their values do not change the time.
"""

from functools import partial

import numpy as np
import scipy.linalg
from timing import time_jax

N, WIDTH, LAYERS, NEIGHBOURS = 5000, 768, 12, 10


def layers():
    rng = np.random.default_rng(0)
    normal = partial(rng.standard_normal, dtype=np.float32)
    common = normal((N, 64))
    made = [
        np.tanh(common @ normal((64, WIDTH)) / 8 + normal((N, WIDTH))) for _ in range(2 * LAYERS)
    ]
    return made[:LAYERS], made[LAYERS:]


def _unit(x):
    x = x - x.mean(0)
    return x / np.sqrt(np.sum(x * x, dtype=np.float64)).astype(x.dtype)


def _singular_values(a, b):
    # NumPy and SciPy each have BLAS threads of their own. Taking turns, they would halve the speed.
    cross = scipy.linalg.blas.sgemm(1, a, b, trans_a=True)
    return scipy.linalg.svdvals(cross, overwrite_a=True, check_finite=False)


def _basis(x):
    return scipy.linalg.qr(x - x.mean(0), mode="economic", check_finite=False)[0]


def _neighbours(x):
    x = x / np.linalg.norm(x, axis=1, keepdims=True)
    cosines = x @ x.T
    np.fill_diagonal(cosines, -np.inf)
    return np.argpartition(cosines, -NEIGHBOURS, axis=1)[:, -NEIGHBOURS:].copy()


def _centered_distances(x):
    x = x - x.mean(0)
    d = x @ x.T
    norms = d.diagonal().copy()
    d *= -2
    d += norms
    d += norms[:, None]
    np.sqrt(np.maximum(d, 0, out=d), out=d)
    d -= d.mean(1, keepdims=True)
    d -= d.mean(0)
    d /= np.sqrt(_dot(d, d))
    return d


def _dot(a, b):
    return float(np.vecdot(a, b).sum(dtype=np.float64))


def _axes(x):
    return scipy.linalg.svd(_unit(x), full_matrices=False, check_finite=False)[:2]


def _left_out_r2(a, b):
    (u, s), y = a, b[0] * b[1]
    inside, squares = u.T @ y, u * u

    def r2(exponent):
        shrunk = s**2 / (s**2 + np.float32(10.0**exponent))
        errors = y - u @ (shrunk[:, None] * inside)
        return 1 - np.sum(np.vecdot(errors, errors) / (1 - 1 / len(y) - squares @ shrunk) ** 2)

    found = {exponent: r2(exponent) for exponent in range(-10, 3)}
    for step in (0.5, 0.25):
        best = max(found, key=found.get)
        found |= {best + s: r2(best + s) for s in (-step, step)}
    return max(found.values())


LOOPS = {
    "Procrustes": (
        lambda x: np.asfortranarray(_unit(x)),
        lambda a, b: _singular_values(a, b).sum(),
    ),
    "CCA": (_basis, lambda a, b: _singular_values(a, b).mean()),
    "MutualKNN": (_neighbours, lambda a, b: (a[:, :, None] == b[:, None]).sum() / a.size),
    "DistanceCorrelation": (_centered_distances, lambda a, b: _dot(a, b) ** 0.5),
    "Predictivity": (_axes, _left_out_r2),
}


def loop(name, xs, ys):
    embed, score = LOOPS[name]
    left, right = (list(map(embed, side)) for side in (xs, ys))
    return np.array([[score(a, b) for b in right] for a in left])


def ours(name):
    import jdsim

    return partial(jdsim.pairwise, measure=getattr(jdsim, name)())


def table(name, report):
    work = f"{name} of 12×12 layers, 5,000 / 768"
    own = report.time(work, "jdsim", time_jax, partial(ours, name), layers)
    report.race(work, own, "SciPy", partial(loop, name), layers, 2)


CASES = {name: partial(table, name) for name in LOOPS}
