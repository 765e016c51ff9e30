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


CASES = {"permutations": permutations}
