"""Single pairs and small tables. Sizes are rows / features / input features."""

from functools import partial

import activations
import numpy as np
import peers
from timing import time_jax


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


def time_ours(report, name, size, **options):
    by = ", ".join(["jdsim", *(k if v is True else v for k, v in options.items())])
    load = partial(pair, report.images, *size)
    return report.time(label(name, size), by, time_jax, partial(ours, name, **options), load)


def label(name, size):
    title = {"cka": "CKA", "dcka": "dCKA", "drsa": "dRSA"}[name]
    return f"{title} {' / '.join(f'{count:,}' for count in size)}"


def against_peers(name, size, targets, report):
    functions = {
        "NumPy": peers.numpy_dcka,
        "SciPy": peers.scipy_drsa,
        "simtorch": peers.simtorch_dcka,
    }
    own, load = time_ours(report, name, size), partial(pair, report.images, *size)
    for peer, target in targets.items():
        report.race(label(name, size), own, peer, functions[peer], load, target)


def cka_table(report):
    work, load = "CKA of 8×8 layers, n = 10,000", partial(blocks, report.images, 10_000)
    own = report.time(work, "jdsim", time_jax, partial(ours, "pairwise"), load)
    report.race(work, own, "pytorch-cka", peers.pytorch_cka, load, 22)
    report.judge(work, own.compile_seconds, " s of compiling", at_most=4)


def scaling(report):
    small, large = (time_ours(report, "dcka", (n, 256, 768)) for n in (10_000, 100_000))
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
        value = time_ours(report, "dcka", size, method=method)
        both = time_ours(report, "dcka", size, method=method, gradient=True)
        work = f"value and gradient, {label('dcka', size)}, {method}"
        report.judge(work, both.seconds / value.seconds, "× the value", at_most=2.5)


def accelerator(report):
    size = (3000, 768, 768)
    extra = time_ours(report, "dcka", size).seconds - time_ours(report, "cka", size).seconds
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
    "paper": partial(against_peers, "dcka", (3000, 768, 768), {"simtorch": 15, "NumPy": 4}),
    "tall": partial(against_peers, "dcka", (6000, 256, 768), {"NumPy": 35}),
    "large": partial(against_peers, "dcka", (10_000, 512, 3072), {"NumPy": 15}),
    "wide-inputs": partial(against_peers, "dcka", (3000, 512, 3072), {"NumPy": 1}),
    "wide": partial(against_peers, "dcka", (1000, 16_384, 3072), {"NumPy": 1}),
    "drsa": partial(against_peers, "drsa", (3000, 512, 3072), {"SciPy": 4}),
    "cka-table": cka_table,
    "scaling": scaling,
    "gradients": gradients,
    "accelerator": accelerator,
}
