"""Large tables through `sweep`: their speed, their memory, and their distance from float64."""

import dataclasses
import statistics
import time
from functools import partial
from unittest import mock

import numpy as np
import peers
from sweep_cases import N, layers
from timing import isolated, peak_resident_bytes, resident_bytes, time_warm

MIB = 2**20


def made_up():
    """32 layers a side. Their values do not change the time."""
    rng = np.random.default_rng(0)
    common = rng.standard_normal((2000, 512), dtype=np.float32)
    return [
        [np.tanh(common + rng.standard_normal(common.shape, dtype=np.float32)) for _ in range(32)]
        for _ in "xy"
    ]


def time_above_arrays(function, load):
    """Its peak leaves out the caller's arrays, and includes JAX's compiler."""
    import jax

    import jdsim  # noqa: F401

    jax.devices()
    sides = load()
    baseline, start = resident_bytes(), time.perf_counter()
    function(*sides)
    first = time.perf_counter() - start
    timing = time_warm(lambda: function(*sides), baseline, 5)
    return dataclasses.replace(timing, compile_seconds=max(0, first - timing.seconds))


def cka_sweep(xs, ys):
    import jdsim

    named = (dict(enumerate(side)) for side in (xs, ys))
    return jdsim.sweep(*named, measure=jdsim.CKA(), progress=False).values


def many_layers(report):
    work = "CKA of 32×32 layers, 2,000 / 512"
    own, *others = (
        report.time(work, by, time_above_arrays, function, made_up)
        for by, function in [
            ("jdsim", cka_sweep),
            ("NumPy, stacked Grams", peers.numpy_cka_by_grams),
            ("NumPy, pair by pair", peers.numpy_cka_by_pairs),
        ]
    )
    peer = min(others, key=lambda timing: timing.seconds)
    report.check(work, own.score, peer.score, 1e-5)
    report.judge(work, peer.seconds / own.seconds, "× the faster NumPy", at_least=1)
    report.judge(work, own.peak_bytes / peer.peak_bytes, "× its memory", at_most=0.25)


def phases(xs, ys, **options):
    """The seconds that one sweep spends reading and preparing, and then comparing."""
    import jdsim
    from jdsim.sweeps.phases import Phases

    marks, survey = [time.perf_counter()], Phases._survey

    def marked(*arguments):
        result = survey(*arguments)
        marks.append(time.perf_counter())
        return result

    with mock.patch.object(Phases, "_survey", marked):
        jdsim.sweep(xs, ys, progress=False, **options)
    return np.diff([*marks, time.perf_counter()])


def product_rate():
    """Operations a second in a square float32 product."""
    import jax

    a = jax.numpy.ones((N, N))
    product = jax.jit(partial(jax.numpy.matmul, precision="highest"))
    return 2 * N**3 / time_warm(lambda: product(a, a).block_until_ready(), 0).seconds


def measure_growth(images):
    import jax

    import jdsim
    from jdsim.core import engine, steps
    from jdsim.linalg.forms import Factor
    from jdsim.linalg.inner_table import multiply_adds

    xs, ys, inputs = layers(images)
    few = statistics.median([phases(xs, ys, inputs=inputs)[0] for _ in range(3)][1:])
    xs, ys, inputs = layers(images, copies=10)
    many, comparing = [phases(xs, ys, inputs=inputs) for _ in range(2)][-1]
    factors = [Factor(x[None]) for x in xs.values()]

    n = 1000
    small = [{name: x[:n, :64] for name, x in side.items()} for side in (xs, ys)]
    measure = jdsim.RSA(correlation="pearson")
    dense = statistics.median([phases(*small, measure=measure)[1] for _ in range(6)][1:])
    sides = [[steps.prepare_stack(measure, list(side.values()), None, None)] for side in small]
    table = jax.jit(partial(engine.table, measure))
    alone = time_warm(lambda: table(*sides).block_until_ready(), 0).seconds
    triangles = n * (n - 1) * len(xs) ** 2
    tables = {
        "dCKA, n = 3,000, in a sweep": (2 * multiply_adds(factors, factors)["tiles"], comparing),
        "RSA, n = 1,000, in a sweep": (triangles, dense),
        "RSA, n = 1,000, the engine alone": (triangles, alone),
    }
    return few, many, tables, product_rate()


def growth(report):
    few, many, tables, peak = isolated(measure_growth, report.images)
    work = f"preparing 8×8, then 80×80 ({few:.1f} s, {many:.1f} s)"
    report.judge(work, many / few, "× the time", at_most=11)
    for name, (operations, seconds) in tables.items():
        rate = operations / seconds
        figures = f"{seconds:.3g} s, {rate / 1e9:.0f} of {peak / 1e9:.0f} GFLOP/s"
        report.judge(
            f"comparing 80×80, {name} ({figures})", rate / peak, "× a product", at_least=0.7
        )


def peak_within(memory, images, copies):
    """The peak above a process that has the arrays, and what of that is JAX's compiler."""
    import jax

    import jdsim

    jax.devices()
    xs, ys, _ = layers(images, copies)
    run = partial(jdsim.sweep, measure=jdsim.CKA(), memory=memory, progress=False)
    baseline = resident_bytes()
    run({p: np.eye(60, p) for p in (10, 20)})
    compiler, start = resident_bytes() - baseline, time.perf_counter()
    run(xs, ys)
    return peak_resident_bytes() - baseline, compiler, time.perf_counter() - start


def budget(report):
    for copies in (1, 10):
        peak, compiler, seconds = isolated(peak_within, 512 * MIB, report.images, copies)
        work = f"CKA of {8 * copies}×{8 * copies} layers in 512 MiB ({seconds:.0f} s)"
        note = f"{peak / MIB:.0f} MiB with the compiler"
        report.judge(work, (peak - compiler) / MIB, " MiB", at_most=512, note=note)


def float64_table(images):
    xs, ys, inputs = layers(images, copies=10)
    sides = ([np.float64(x) for x in side.values()] for side in (xs, ys))
    return peers.numpy_dcka_table(*sides, np.float64(inputs))


def swept(images, devices, precision):
    import jax

    import jdsim

    jax.config.update("jax_num_cpu_devices", devices)
    mesh = jax.make_mesh((devices,), ("devices",), devices=jax.devices("cpu"))
    xs, ys, inputs = layers(images, copies=10)
    return jdsim.sweep(xs, ys, inputs=inputs, mesh=mesh, precision=precision, progress=False).values


def exactness(report):
    wanted = isolated(float64_table, report.images)
    for devices, precision, bound in [(1, "exact", 1e-5), (4, "exact", 1e-5), (1, "fast", 1e-3)]:
        work = f"dCKA of 80×80 layers, {precision}, CPU devices: {devices}"
        gap = np.abs(isolated(swept, report.images, devices, precision) - wanted).max()
        report.judge(work, gap, " from float64", at_most=bound)
        if not gap <= bound:
            report.disagreements.append(f"{work}: float64 differs by {gap:.1e}")


CASES = {"many-layers": many_layers, "growth": growth, "budget": budget, "exactness": exactness}
