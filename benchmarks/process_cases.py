"""Whole processes, with their imports and compilation: what one call from a script costs."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import activations
import numpy as np
from huggingface_hub.constants import HF_HOME
from timing import Timing, isolated

RUNS = 3


def write(images, n, folder):
    xs, ys, inputs = activations.load(images, n, activations.BLOCKS, 3072)
    for name, side in (("x", xs), ("y", ys)):
        np.savez(folder / f"{name}.npz", **dict(zip(activations.BLOCKS, side, strict=True)))
    np.save(folder / "z.npy", inputs)


def seconds(folder, *command):
    start = time.perf_counter()
    # The command's compiled programs move to the folder, and downloaded models stay.
    environment = {"HF_HOME": HF_HOME} | os.environ | {"XDG_CACHE_HOME": str(folder)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    subprocess.run(
        [sys.executable, *command], cwd=folder, env=environment, check=True, capture_output=True
    )
    return time.perf_counter() - start


def first_call(n, target, report, quick_target=None):
    work, script = (
        f"dCKA of 8×8 layers, n = {n:,}",
        Path(__file__).with_name("one_call.py").resolve(),
    )
    with tempfile.TemporaryDirectory() as name:
        isolated(write, report.images, n, folder := Path(name))
        times, scores = {"numpy": [], "jdsim": [], "fingerprints": []}, {}
        for by in [*times] * RUNS:
            times[by].append(seconds(folder, script, by, folder))
            scores[by] = np.load(folder / "scores.npy")
        peer, own, quick = (
            report.show(work, f"{by}, whole process", Timing(scores[by], times[by], 0))
            for by in times
        )
        report.check(work, own.score, peer.score, 1e-5)
        gap = report.check(f"{work}, precision=0.01", quick.score, peer.score, 0.01)
        if quick_target:
            ratio, note = peer.seconds / quick.seconds, f"{gap:.1e}"
            report.judge(
                f"{work}, precision=0.01", ratio, "× NumPy", at_least=quick_target, note=note
            )
        report.judge(f"{work}, first call", peer.seconds / own.seconds, "× NumPy", at_least=target)

        command = "-m", "jdsim", "compare", "x.npz", "y.npz", "--inputs", "z.npy"
        again = [seconds(folder, *command) for _ in range(1 + RUNS)][1:]
        own = report.show(work, "jdsim compare, run again", Timing(scores["jdsim"], again, 0))
        report.judge(
            f"{work}, the command again", peer.seconds / own.seconds, "× NumPy", at_least=1
        )


def small_call(report):
    arrays = "import numpy; x, y, z = numpy.random.default_rng(0).random((3, 200, 32), 'f4')"
    calls = {
        "JAX and a product": "import jax; print(jax.jit(lambda x, y: (x @ y.T).sum())(x, y))",
        "jdsim.dcka": "import jdsim; print(jdsim.dcka(x, y, z))",
    }
    work, times = "one call at 200 / 32 / 32, whole process", {by: [] for by in calls}
    with tempfile.TemporaryDirectory() as folder:
        for by in [*calls] * 2 * RUNS:
            times[by].append(seconds(folder, "-c", f"{arrays}; {calls[by]}"))
    least, own = (report.show(work, by, Timing(np.zeros(()), times[by], 0)) for by in calls)
    report.judge(work, own.seconds / least.seconds, "× as long", at_most=1.4)


CASES = {
    "first-small": small_call,
    "first-1000": partial(first_call, 1000, 0.55),
    "first-3000": partial(first_call, 3000, 1.5, quick_target=4),
}
