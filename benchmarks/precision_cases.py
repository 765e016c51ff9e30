"""Sweeps at a `precision`, as first calls, against the exact sweep and against what people do."""

import time
from collections.abc import Mapping
from functools import partial

import activations
import numpy as np
from sweep_cases import layers as pooled_copies
from timing import Timing, isolated, peak_resident_bytes

ROWS = 50_000
GIB = 2**30


def pooled(n, images):
    xs, ys, inputs = activations.load(images, ROWS, activations.BLOCKS, 3072)
    xs, ys = ({i: x[:n].copy() for i, x in enumerate(side)} for side in (xs, ys))
    return xs, ys, inputs[:n].copy()


def flattened(images):
    xs, ys, inputs = activations.load(images, 3000, activations.FLATTENED, 3072)
    return dict(enumerate(xs)), dict(enumerate(ys)), inputs


def timed(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def first_call(load, measure, precision):
    import jax

    import jdsim

    jax.devices()
    xs, ys, inputs = load()
    run = partial(jdsim.sweep, measure=getattr(jdsim, measure)(), progress=False)
    scores, seconds = timed(lambda: run(xs, ys, inputs=inputs, precision=precision))
    return Timing(scores, [seconds], peak_resident_bytes())


def mean_over(batches, load, allowed_seconds):
    """The mean of the exact tables of those batches of rows, or of as many as there is time for."""
    import jax

    import jdsim

    jax.devices()
    xs, ys, inputs = load()
    tables, start = [], time.perf_counter()
    for rows in batches:
        if not tables or time.perf_counter() - start < allowed_seconds:
            sides = ({name: x[rows] for name, x in side.items()} for side in (xs, ys))
            tables.append(jdsim.sweep(*sides, inputs=inputs[rows], progress=False).values)
    return Timing(np.mean(tables, 0), [time.perf_counter() - start], peak_resident_bytes())


def against_exact(work, load, targets, report, measure="DCKA"):
    load = partial(load, images=report.images)
    exact = report.show(work, "exact", isolated(first_call, load, measure, "exact"))
    found = {}
    for precision, target in targets.items():
        quick = found[precision] = isolated(first_call, load, measure, precision)
        way = quick.score.attrs["approximation"], quick.score.attrs.get("confounder_directions")
        by = "precision={}, by {}, directions: {}".format(precision, *way)
        report.show(work, by, quick)
        gap = report.check(f"{work}, {by}", quick.score, exact.score, precision)
        ratio = exact.seconds / quick.seconds
        report.judge(f"{work}, {by}", ratio, "× exact", at_least=target, note=f"{gap:.1e}")
    return exact, found


def many_rows(report):
    n, work = 20_000, "dCKA of 8×8 pooled layers, n = 20,000"
    exact, quick = against_exact(work, partial(pooled, n), {0.01: 6, 0.001: 1.5}, report)
    load, allowed = partial(pooled, n, report.images), quick[0.01].seconds
    order = np.random.default_rng(0).permutation(n)

    def peer(by, batches):
        timing = report.show(work, by, isolated(mean_over, batches, load, allowed))
        gap = np.abs(timing.score - exact.score.values).max()
        report.verdicts.append(f"| {work}, {by} | {timing.seconds:.3g} s | | | {gap:.1e} |")
        return timing

    # Each peer gets at least the time that the fingerprints took.
    rows = 1000
    while peer(f"a subsample of {rows:,} rows", [order[:rows]]).seconds < allowed:
        rows += 500
    peer("the mean over batches of 250", order.reshape(-1, 250))


class Rescaled(Mapping):
    """Layers made on demand, each a real one of 512 features with its units rescaled."""

    def __init__(self, real, numbers):
        self.real, self.numbers = real, numbers

    def __getitem__(self, number):
        scales = np.random.default_rng(number).uniform(0.5, 2, 512).astype(np.float32)
        return self.real[number % len(self.real)] * scales

    def __iter__(self):
        return iter(self.numbers)

    def __len__(self):
        return len(self.numbers)


def widest(images):
    xs, ys, inputs = activations.load(images, ROWS, activations.BLOCKS, 3072)
    return xs[-2:] + ys[-2:], inputs


def thousand_by_fingerprints(images):
    import jdsim

    real, inputs = widest(images)
    layers = Rescaled(real, range(1000))
    scores, seconds = timed(lambda: jdsim.sweep(layers, inputs=inputs, precision=0.01))
    return Timing(scores.values, [seconds], peak_resident_bytes())


def thousand_from_a_sample(images, sample):
    """The exact table of those layers, and what all would take at its warm rates."""
    import jax

    import jdsim

    (real, inputs), measure = widest(images), jdsim.DCKA()
    confounder, once = timed(lambda: jax.block_until_ready(measure.prepare_inputs(inputs)))
    prepared, each = zip(
        *(
            timed(lambda x=x: jax.block_until_ready(measure.prepare(x, confounder)))
            for x in Rescaled(real, sample).values()
        ),
        strict=True,
    )
    cells = [
        [timed(lambda a=a, b=b: float(measure.compare(a, b))) for b in prepared] for a in prepared
    ]
    table, seconds = np.moveaxis(cells, 2, 0)
    return Timing(table, [once + 1000 * np.median(each) + 500_500 * np.median(seconds)], 0)


def thousand(report):
    work, sample = "dCKA of 1,000 layers of 50,000×512", [0, 201, 402, 603, 804]
    quick = report.show(work, "precision=0.01", isolated(thousand_by_fingerprints, report.images))
    exact = report.show(
        work, "exact, estimated", isolated(thousand_from_a_sample, report.images, sample)
    )
    gap = report.check(work, quick.score[np.ix_(sample, sample)], exact.score, 0.01)
    report.judge(work, exact.seconds / quick.seconds, "× exact", at_least=100, note=f"{gap:.1e}")
    report.judge(work, quick.peak_bytes / GIB, " GiB", at_most=6)


CASES = {
    "fold-80": partial(
        against_exact,
        "dCKA of 80×80 pooled layers, n = 3,000",
        partial(pooled_copies, copies=10),
        {0.01: 10},
    ),
    "fold-rows": many_rows,
    "fold-flat": partial(
        against_exact, "dCKA of 8×8 flattened layers, n = 3,000", flattened, {0.01: 5}
    ),
    "fold-rsa": partial(
        against_exact,
        "dRSA of 8×8 pooled layers, n = 10,000",
        partial(pooled, 10_000),
        {0.01: 20},
        measure="DRSA",
    ),
    "fold-1000": thousand,
}
