"""Time one contestant in a process of its own, so that its threads and memory are its own."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil

# Warm calls go on for this long, within these counts.
SECONDS = 6
CALLS = (1, 15)


@dataclass
class Timing:
    score: np.ndarray
    times: list[float]
    # Peak resident memory, above what the process held before the arrays were loaded.
    peak_bytes: int
    compile_seconds: float | None = None
    # Arguments, results and temporaries, as the compiler plans them on the device.
    program_bytes: int | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def isolated(function: Callable, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def time_warm(call: Callable, baseline: int, min_calls: int = CALLS[0]) -> Timing:
    score, times = call(), []
    while len(times) < min_calls or (sum(times) < SECONDS and len(times) < CALLS[1]):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Timing(np.asarray(score), times, peak_resident_bytes() - baseline)


def time_peer(function: Callable, load: Callable) -> Timing:
    import torch  # noqa: F401  (its libraries are not the peer's working memory)

    baseline = resident_bytes()
    arrays = load()
    return time_warm(lambda: function(*arrays), baseline)


def time_jax(build: Callable, load: Callable) -> Timing:
    """Time the function that `build` returns, compiled, on arrays that are on the device."""
    import jax

    function = build()
    jax.devices()
    baseline = resident_bytes()
    arrays = jax.device_put(load())
    start = time.perf_counter()
    program = jax.jit(function).lower(*arrays).compile()
    compile_seconds = time.perf_counter() - start
    timing = time_warm(
        lambda: jax.tree.leaves(jax.block_until_ready(program(*arrays)))[0], baseline, 3
    )
    plan = program.memory_analysis()
    timing.compile_seconds = compile_seconds
    timing.program_bytes = (
        plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
    )
    return timing
