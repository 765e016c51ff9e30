"""Resampling against separate calls, on Gaussian features: their values do not change the time."""

from functools import partial

import numpy as np
from table_cases import time_above_arrays
from timing import time_jax, time_peer

N, FEATURES, ORDERS = 1000, 2048, 1000
# The package takes minutes for all shuffles, and as long for each, so it is timed on a few.
SHUFFLES, FEW = 200, 19


def features():
    return tuple(np.random.default_rng(0).standard_normal((2, N, FEATURES), dtype=np.float32))


def one_call():
    import jdsim

    return jdsim.cka


def whole_test():
    import jax

    import jdsim

    key = jax.random.key(0)
    return partial(jdsim.permutation_test, measure=jdsim.CKA(), key=key, resamples=ORDERS)


def permutations(report):
    work = f"{ORDERS:,} permutations of CKA {N:,} / {FEATURES:,}"
    single = report.time(work, f"jdsim, 1 call of {ORDERS:,}", time_jax, one_call, features)
    test = report.time(work, "jdsim, permutation_test", time_jax, whole_test, features)
    report.judge(work, ORDERS * single.seconds / test.seconds, "× separate calls", at_least=10)


def debiased_test(name):
    import jax

    import jdsim

    measure = jdsim.DCKA(debiased=True) if name == "dCKA" else jdsim.CKA()
    return partial(
        jdsim.permutation_test, measure=measure, key=jax.random.key(0), resamples=SHUFFLES
    )


def debiased_permutations(report):
    work = f"{SHUFFLES} permutations 3,000 / 256 / 256"
    plain, debiased = (
        report.time(work, name, time_jax, partial(debiased_test, name), layers)
        for name in ("CKA", "dCKA")
    )
    report.judge(work, plain.seconds / debiased.seconds, "× as fast by debiased dCKA", at_least=0.5)


def layers():
    x, y, inputs = np.random.default_rng(0).standard_normal((3, 3000, 256), dtype=np.float32)
    return np.tanh(x + inputs), np.tanh(x + y + inputs), inputs


def one_interval(method):
    import jax

    import jdsim

    return partial(jdsim.interval, method=method, key=jax.random.key(0))


def intervals(report):
    work = "an interval of dCKA 3,000 / 256 / 256"
    halves, influence = (
        report.time(work, method, time_jax, partial(one_interval, method), layers)
        for method in ("halves", "influence")
    )
    report.judge(work, halves.seconds / influence.seconds, "× as fast by influence", at_least=10)


def two_models():
    """12 layers a side that share a little, and the orders that jdsim draws from the key 0."""
    import jax

    rng = np.random.default_rng(0)
    common, *own = rng.standard_normal((25, N, 768), dtype=np.float32)
    made = [np.tanh(common / 3 + one) for one in own]
    keys = (jax.random.fold_in(jax.random.key(0), i) for i in range(SHUFFLES))
    return made[:12], made[12:], np.array([jax.random.permutation(key, N) for key in keys])


def jdsim_calibrated(count, xs, ys, orders):
    import jax

    import jdsim

    named = (dict(enumerate(side)) for side in (xs, ys))
    options = {"measure": jdsim.CKA(), "key": jax.random.key(0), "permutations": count}
    result = jdsim.stats.calibrate(*named, **options)
    return result.summary_calibrated.item(), result.summary_pvalue.item()


def package_calibrated(xs, ys, orders):
    """The layers are centred and scaled beforehand, which leaves one product for each score."""
    import torch
    from calibrated_similarity import calibrate_layers

    def unit(x):
        x = torch.from_numpy(x - x.mean(0))
        return x / (x.T @ x).square().sum().sqrt().sqrt()

    drawn, sides = iter(torch.from_numpy(orders)), (list(map(unit, side)) for side in (xs, ys))
    found = calibrate_layers(
        *sides, lambda x, y: (x.T @ y).square().sum(), K=FEW, perm_fn=lambda *_: next(drawn)
    )
    return [float(value) for value in found[:2]]


def numpy_calibrated(xs, ys, orders):
    """Each Gram is formed once, and each order costs one product of the two stacks."""

    def unit(x):
        x = x - x.mean(0)
        k = x @ x.T
        return k / np.float32(np.linalg.norm(np.float64(k)))

    left, right = (np.stack([unit(x) for x in side]) for side in (xs, ys))

    def best(order):
        shuffled = right.take(order, 1).take(order, 2)
        return (left.reshape(len(left), -1) @ shuffled.reshape(len(right), -1).T).max()

    scores = np.array([best(order) for order in (np.arange(N), *orders)])
    threshold = np.sort(scores)[int(np.ceil(0.95 * len(scores))) - 1]
    return max(0, (scores[0] - threshold) / (1 - threshold)), np.mean(scores >= scores[0])


def calibration(report):
    work = f"calibrated CKA of 12×12 layers, {N:,} / 768, {SHUFFLES} orders"
    own, few = (
        report.time(
            work, f"jdsim, {k}", time_above_arrays, partial(jdsim_calibrated, k), two_models
        )
        for k in (SHUFFLES, FEW)
    )
    report.race(work, own, "NumPy", numpy_calibrated, two_models, 1)
    peer = "calibrated-similarity"
    theirs = report.time(work, f"{peer}, {FEW}", time_peer, package_calibrated, two_models)
    if not (gap := np.abs(few.score - theirs.score).max()) <= 1e-5:
        report.disagreements.append(f"{work}: {peer} differs by {gap:.1e}")
    assert 0 < few.score[0] < 1
    speedup = theirs.seconds * (1 + SHUFFLES) / (1 + FEW) / own.seconds
    report.judge(work, speedup, f"× {peer}", at_least=10, note=f"{gap:.0e}")


CASES = {
    "permutations": permutations,
    "debiased-permutations": debiased_permutations,
    "intervals": intervals,
    "calibrate": calibration,
}
