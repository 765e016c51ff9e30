"""Sweeps, streams and stores, timed as a user calls them: NumPy arrays in, a labelled array out."""

import dataclasses
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import activations
import numpy as np
import peers
import psutil
from timing import Timing, isolated, peak_resident_bytes, resident_bytes, time_warm

N = 3000
GIB = 2**30


def layers(images, copies=1):
    """Both networks' 8 pooled blocks, and the pixels. Further copies have rescaled units."""
    xs, ys, inputs = activations.load(images, N, activations.BLOCKS, 3072)
    rng = np.random.default_rng(0)

    def named(side):
        return {
            f"{copy}.{block}": x * rng.uniform(0.5, 2, x.shape[1]).astype(x.dtype) if copy else x
            for copy in range(copies)
            for block, x in zip(activations.BLOCKS, side, strict=True)
        }

    return named(xs), named(ys), inputs


def time_sweep(_, load):
    import jdsim

    baseline = resident_bytes()
    xs, ys, inputs = load()
    start = time.perf_counter()
    jdsim.sweep(xs, ys, inputs=inputs, progress=False)
    first = time.perf_counter() - start
    timing = time_warm(
        lambda: jdsim.sweep(xs, ys, inputs=inputs, progress=False)[-1, -1], baseline, 3
    )
    return dataclasses.replace(timing, compile_seconds=first - timing.seconds)


def simtorch_last_pair(xs, ys, inputs):
    return peers.simtorch_dcka(list(xs.values())[-1], list(ys.values())[-1], inputs)


def against_simtorch(report):
    work, load = "dCKA sweep of 8×8 layers, n = 3,000", partial(layers, report.images)
    own = report.time(work, "jdsim", time_sweep, None, load)
    # Its time is six n×n decompositions for every pair, whatever the widths.
    report.race(work, own, "simtorch", simtorch_last_pair, load, 100, share=1 / 64)


def time_once(call, baseline=0):
    start = time.perf_counter()
    score = np.asarray(call())
    return Timing(score, [time.perf_counter() - start], peak_resident_bytes() - baseline)


def time_stream(*_):
    import jdsim

    rng = np.random.default_rng(0)
    z, a, b = rng.standard_normal((3, 10_000, 256), dtype=np.float32)
    batches = (
        (np.tanh(z + np.roll(a, i, 0)), np.abs(z + np.roll(b, -i, 0)), z) for i in range(100)
    )
    return time_once(lambda: jdsim.stream(batches, progress=False))


def long_stream(report):
    work = "stream of 1,000,000 / 256 / 256"
    timing = report.time(work, "jdsim, whole process", time_stream, None, tuple)
    report.judge(work, timing.peak_bytes / GIB, " GiB at the peak", at_most=1.5)


def write_wide(folder):
    rng = np.random.default_rng(0)
    latent = rng.standard_normal((2000, 16), dtype=np.float32)
    for name, width in (("x", 400_000), ("y", 400_000), ("inputs", 150_528)):
        array = np.lib.format.open_memmap(folder / f"{name}.npy", "w+", np.float32, (2000, width))
        weights = rng.standard_normal((16, width), dtype=np.float32)
        for start in range(0, 2000, 100):
            mixed = latent[start : start + 100] @ weights
            array[start : start + 100] = mixed if name == "inputs" else np.maximum(mixed, 0)
        array.flush()


def time_memory_maps(folder, _):
    """Mapped pages count as resident though the kernel can drop them, so they are left out."""
    import jdsim

    process, samples, done = psutil.Process(), [], threading.Event()

    def watch():
        while not done.wait(0.005):
            memory = process.memory_info()
            samples.append(memory.rss - getattr(memory, "shared", 0))

    x, y, inputs = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("x", "y", "inputs"))
    threading.Thread(target=watch, daemon=True).start()
    timing = time_once(lambda: jdsim.sweep({"x": x}, {"y": y}, inputs=inputs, progress=False))
    done.set()
    return dataclasses.replace(timing, peak_bytes=max(samples))


def memory_maps(report):
    work = "dCKA from memory maps, 2,000 / 400,000 / 150,528"
    activations.CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=activations.CACHE) as name:
        isolated(write_wide, Path(name))
        timing = report.time(work, "jdsim, whole process", time_memory_maps, Path(name), tuple)
    report.judge(work, timing.peak_bytes / GIB, " GiB allocated", at_most=1.5)


def measure_rerun(images):
    import hashlib

    import jdsim
    from jdsim.sweeps import programs

    xs, ys, inputs = layers(images)
    arrays = [*xs.values(), *ys.values(), inputs]
    with tempfile.TemporaryDirectory() as store:
        run = partial(jdsim.sweep, xs, ys, inputs=inputs, store=store, progress=False)
        run()
        with mock.patch.object(programs, "prepare_each", wraps=programs.prepare_each) as prepare:
            again = time_warm(run, 0).seconds
    hashing = time_warm(lambda: [hashlib.sha256(a).hexdigest() for a in arrays], 0).seconds
    return prepare.call_count, again, hashing


def rerun(report):
    calls, again, hashing = isolated(measure_rerun, report.images)
    work = f"8×8 sweep again on its store ({again:.3f} s; hashing alone {hashing:.3f} s)"
    report.judge(work, calls, " preparations", at_most=0)


CASES = {
    "sweep": against_simtorch,
    "stream": long_stream,
    "memory-maps": memory_maps,
    "rerun": rerun,
}
