"""Resampling against separate calls, on Gaussian features: their values do not change the time."""

from functools import partial

import numpy as np
from timing import time_jax

N, FEATURES, ORDERS = 1000, 2048, 1000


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


CASES = {"permutations": permutations, "intervals": intervals}
