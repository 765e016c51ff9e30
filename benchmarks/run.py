"""Time jdsim beside its peers, and print a Markdown report. See docs/performance.md."""

import argparse
import importlib.metadata
import os
import platform
from functools import partial

import activations
import numpy as np
import peers
from timing import Timing, isolated, time_jax, time_peer

# simtorch and pytorch-cka sum n² float32 terms, which costs them the fourth digit.
AGREEMENT = {"NumPy": 1e-5, "SciPy": 1e-4, "simtorch": 1e-3, "pytorch-cka": 1e-3}


def pair(images, n, p, p0):
    (x,), (y,), inputs = activations.load(images, n, [p], p0)
    return x, y, inputs


def blocks(images, n):
    return activations.load(images, n, activations.BLOCKS, 768)[:2]


def symmetric_matrix(n):
    a = np.random.default_rng(0).standard_normal((n, n), dtype=np.float32)
    return (a + a.T,)


def ours(name, gradient=False, **options):
    import jax

    import jdsim

    if name == "cka":
        return lambda x, y, inputs: jdsim.cka(x, y)
    if name == "pairwise":
        return partial(jdsim.pairwise, measure=jdsim.CKA(debiased=True))
    if name == "project_psd":
        return lambda m: jax.numpy.linalg.norm(jdsim.project_psd(m, **options))
    function = partial(getattr(jdsim, name), **options)
    return jax.value_and_grad(function, argnums=(0, 1, 2)) if gradient else function


def cache(load):
    load()


def describe_machine():
    import jax
    import scipy.linalg  # noqa: F401  (loads the BLAS that JAX's LAPACK calls use too)
    import threadpoolctl

    blas = {
        f"{pool['internal_api']} {pool.get('architecture')}, {pool['num_threads']} threads"
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    }
    packages = ("jax", "numpy", "scipy", "torch", "simtorch", "pytorch-cka")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return jax.default_backend(), (
        f"Device: {jax.devices()[0].device_kind}. Host: {platform.machine()}, "
        f"{os.cpu_count()} cores. BLAS: {'; '.join(sorted(blas))}.\n"
        f"Python {platform.python_version()}, {versions}."
    )


class Report:
    """Prints each timing as it is taken, and keeps the verdicts for the end."""

    def __init__(self, images):
        self.images = images
        self.verdicts = []
        self.disagreements = []
        print("| work | by | seconds (range, calls) | compile s | peak MiB | program MiB |")
        print("| --- | --- | --- | --- | --- | --- |")

    def time(self, work, by, timer, function, load) -> Timing:
        isolated(cache, load)
        t = isolated(timer, function, load)
        spread = f"{min(t.times):.3g} to {max(t.times):.3g}, {len(t.times)}"
        compiled = f"{t.compile_seconds:.1f}" if t.compile_seconds else ""
        program = f"{t.program_bytes >> 20:,}" if t.program_bytes else ""
        cells = [
            work,
            by,
            f"{t.seconds:.3g} ({spread})",
            compiled,
            f"{t.peak_bytes >> 20:,}",
            program,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        return t

    def jdsim(self, name, size, **options) -> Timing:
        by = ", ".join(["jdsim", *(k if v is True else v for k, v in options.items())])
        load = partial(pair, self.images, *size)
        return self.time(label(name, size), by, time_jax, partial(ours, name, **options), load)

    def judge(self, work, figure, unit, *, at_least=None, at_most=None, note=""):
        met = figure >= at_least if at_most is None else figure <= at_most
        target = f"at least {at_least}" if at_most is None else f"at most {at_most}"
        cells = [work, f"{figure:.3g}{unit}", target, "met" if met else "**missed**", note]
        self.verdicts.append(f"| {' | '.join(cells)} |")

    def race(self, work, own: Timing, peer, function, load, target):
        theirs = self.time(work, peer, time_peer, function, load)
        gap = np.abs(own.score - theirs.score).max()
        if not gap <= AGREEMENT[peer]:
            self.disagreements.append(f"{work}: {peer} differs by {gap:.1e}")
        speedup = theirs.seconds / own.seconds
        self.judge(work, speedup, f"× {peer}", at_least=target, note=f"{gap:.0e}")

    def finish(self):
        print(
            "\n| work | measured | target | | scores differ by |\n| --- | --- | --- | --- | --- |"
        )
        print("\n".join(self.verdicts))
        if self.disagreements:
            raise SystemExit("\n".join(self.disagreements))


def label(name, size):
    title = {"cka": "CKA", "dcka": "dCKA", "drsa": "dRSA"}[name]
    return f"{title} {' / '.join(f'{count:,}' for count in size)}"


def against_peers(name, size, targets, report):
    functions = {
        "NumPy": peers.numpy_dcka,
        "SciPy": peers.scipy_drsa,
        "simtorch": peers.simtorch_dcka,
    }
    own, load = report.jdsim(name, size), partial(pair, report.images, *size)
    for peer, target in targets.items():
        report.race(label(name, size), own, peer, functions[peer], load, target)


def cka_table(report):
    work, load = "CKA of 8×8 layers, n = 10,000", partial(blocks, report.images, 10_000)
    own = report.time(work, "jdsim", time_jax, partial(ours, "pairwise"), load)
    report.race(work, own, "pytorch-cka", peers.pytorch_cka, load, 20)


def scaling(report):
    small, large = (report.jdsim("dcka", (n, 256, 768)) for n in (10_000, 100_000))
    work = "dCKA at 256 / 768, n from 10,000 to 100,000"
    report.judge(work, large.seconds / small.seconds, "× the time", at_most=12)
    report.judge(work, large.program_bytes / small.program_bytes, "× the memory", at_most=12)


def gradients(report):
    for method, size in [
        ("eigh", (3000, 768, 768)),
        ("lowrank", (3000, 768, 768)),
        ("lowrank", (6000, 256, 768)),
        ("lowrank", (3000, 512, 3072)),
    ]:
        value = report.jdsim("dcka", size, method=method)
        both = report.jdsim("dcka", size, method=method, gradient=True)
        work = f"value and gradient, {label('dcka', size)}, {method}"
        report.judge(work, both.seconds / value.seconds, "× the value", at_most=2.5)


def accelerator(report):
    size = (3000, 768, 768)
    extra = report.jdsim("dcka", size).seconds - report.jdsim("cka", size).seconds
    report.judge(label("dcka", size), 1000 * extra, " ms more than CKA", at_most=10)
    work, load = "project_psd, n = 10,000", partial(symmetric_matrix, 10_000)
    by_eigh, by_auto = (
        report.time(work, method, time_jax, partial(ours, "project_psd", method=method), load)
        for method in ("eigh", "auto")
    )
    gap = abs(by_auto.score / by_eigh.score - 1)
    if not gap <= 1e-4:
        report.disagreements.append(f"{work}: the routes differ by {gap:.1e}")
    report.judge(work, by_eigh.seconds / by_auto.seconds, "× eigh", at_least=8, note=f"{gap:.0e}")


CASES = {
    "paper": partial(against_peers, "dcka", (3000, 768, 768), {"simtorch": 15, "NumPy": 3}),
    "tall": partial(against_peers, "dcka", (6000, 256, 768), {"NumPy": 35}),
    "large": partial(against_peers, "dcka", (10_000, 512, 3072), {"NumPy": 12}),
    "wide-inputs": partial(against_peers, "dcka", (3000, 512, 3072), {"NumPy": 1}),
    "wide": partial(against_peers, "dcka", (1000, 16_384, 3072), {"NumPy": 1}),
    "drsa": partial(against_peers, "drsa", (3000, 512, 3072), {"SciPy": 3}),
    "cka-table": cka_table,
    "scaling": scaling,
    "gradients": gradients,
    "accelerator": accelerator,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument(
        "--images",
        default="cifar10",
        help="'cifar10' (downloaded), a folder with a copy of it, or 'photos' (no download)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case named {', '.join(unknown)}")
    # These slow NumPy down. Each contestant's process starts after they are gone.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)

    backend, description = isolated(describe_machine)
    print(description, end="\n\n")
    report = Report(arguments.images)
    for name in arguments.cases or [c for c in CASES if c != "accelerator" or backend != "cpu"]:
        CASES[name](report)
    report.finish()


if __name__ == "__main__":
    main()
