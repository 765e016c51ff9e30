"""Run the checks and the timings, and print them as Markdown to paste into a report."""

import dataclasses
import importlib.metadata
import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import Float

from jdsim.core import engine, steps
from jdsim.core.confounders import Confounders
from jdsim.core.measure import Measure
from jdsim.core.version import __version__
from jdsim.linalg.inner_table import Order, cheaper_order, multiply_adds
from jdsim.linalg.products import PRECISION, matmul
from jdsim.measures.cca import CCA
from jdsim.measures.cka import CKA
from jdsim.measures.cosine import Cosine
from jdsim.measures.dcka import DCKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.measures.distance_correlation import DistanceCorrelation
from jdsim.measures.fingerprint import fingerprint
from jdsim.measures.mutual_knn import CKNNA, MutualKNN
from jdsim.measures.predictivity import Predictivity
from jdsim.measures.procrustes import Procrustes
from jdsim.measures.rsa import DRSA, RSA
from jdsim.moments.stream import stream
from jdsim.selftest import reference
from jdsim.sweeps.sweep import sweep

Arrays = tuple[Float[np.ndarray, "n _"], ...]
# Rows, features and input features.
Size = tuple[int, int, int]

ROUTES = "lowrank", "eigh", "polynomial"
_NARROW, _WIDE, _ITERATED = (120, 20, 8), (60, 90, 70), (640, 32, 700)
_BATCH = 128, 512, 768
_SMALL_TIMED = [(600, 64, 128)]
_TIMED = [(1000, 512, 3072), (3000, 768, 768), (3000, 4096, 3072), (10_000, 512, 3072)]
# Layers on each side, rows and features.
_SMALL_TABLES = [(8, 600, 64)]
_TABLES = [(4, 20_000, 512), (32, 4000, 512)]
_TABLE_BOUND = 1e-5
# Enough rows to be folded at that precision, and more input features than directions are kept.
_FOLDED, _PRECISION = (700, 32, 96), 0.05
_GRADIENT_BOUND = 1e-3
# No further timing starts after this, so that a slow device still ends in good time.
_SECONDS = 240
_CALLS = 3
_SMALL_PRODUCT, _PRODUCT, _CHECKED_ROWS = 512, 4096, 32


def _cases() -> Iterator[tuple[Measure, Size]]:
    routes = [DCKA(method=route) for route in ROUTES]  # type: ignore[arg-type]
    plain = [Procrustes(), CCA(), CCA(variance=0.9), CCA(weighted=True), MutualKNN(), CKNNA()]
    plain += [DistanceCorrelation(), Predictivity(), CKA(), CKA(debiased=True), CKA(kernel="rbf")]
    others: list[Measure] = [
        Cosine(),
        DCKA(psd=False),
        DCKA(kernel="rbf"),
        RSA(),
        DRSA(correlation="pearson"),
    ]
    others += [DRSA(correlation="partial_spearman"), Deconfounded(Procrustes(), directions=2)]
    others += [dataclasses.replace(route, debiased=True) for route in routes]
    yield from ((measure, _NARROW) for measure in [*routes, *plain, *others])
    yield DCKA(), _WIDE
    yield DCKA(method="lowrank"), _ITERATED
    yield DCKA(), _ITERATED


def _made_up(n: int, p: int, p0: int) -> Arrays:
    """Two random ReLU layers on inputs whose spectrum falls, as that of pixels does."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    inputs = normal((n, p0)) / np.sqrt(np.arange(1, p0 + 1, dtype=np.float32))
    return *(np.maximum(inputs @ normal((p0, p)), 0) for _ in "xy"), inputs


def _has_gradient(measure: Measure) -> bool:
    is_ranked = "spearman" in getattr(measure, "correlation", "")
    return not (is_ranked or isinstance(measure, MutualKNN))


def _errors(measure: Measure, arrays: Arrays) -> tuple[float, float | None]:
    """Of the score, and of its derivative along its own gradient, relative to that."""
    wanted = reference.score(measure, *arrays)
    if not _has_gradient(measure):
        return abs(float(measure(*arrays)) - wanted), None
    score, gradients = jax.jit(jax.value_and_grad(lambda arrays: measure(*arrays)))(arrays)
    gradients = [np.asarray(gradient, np.float64) for gradient in gradients]
    size = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients))
    if not 0 < size < np.inf:
        return abs(float(score) - wanted), np.nan
    up, down = (
        reference.score(
            measure, *(a + step * g / size for a, g in zip(arrays, gradients, strict=True))
        )
        for step in (1e-5, -1e-5)
    )
    return abs(float(score) - wanted), abs((up - down) / 2e-5 / size - 1)


def _checks() -> Iterator[tuple[str, Size, float, Callable[[], tuple[float, float | None]]]]:
    """A name, a size, the bound on the score's error, and the check itself."""
    for measure, size in _cases():
        bound = reference.tolerance(measure)
        yield repr(measure), size, bound, partial(_errors, measure, _made_up(*size))
    x, y, z = _made_up(*_NARROW)
    several = Confounders(z, x[:, :1])
    for name, score, inputs in [
        ("Confounders", lambda: DCKA()(x, y, several), several),
        ("sweep", lambda: sweep({0: x}, {0: y}, inputs=z, progress=False).item(), z),
        ("stream", lambda: stream([(x, y, z)], progress=False).item(), z),
    ]:
        yield name, _NARROW, 1e-5, partial(_gap, score, reference.dcka(x, y, inputs))
    arrays = _made_up(*_FOLDED)
    for measure in (DCKA(debiased=True), DRSA()):
        score, wanted = (
            partial(_by_fingerprints, measure, *arrays),
            reference.score(measure, *arrays),
        )
        yield f"fingerprints of {measure}", _FOLDED, _PRECISION, partial(_gap, score, wanted)


def _by_fingerprints(measure: Measure, *arrays: Float[np.ndarray, "n _"]) -> float:
    *layers, inputs = arrays
    a, b = (
        np.asarray(fingerprint(x, inputs, measure=measure, precision=_PRECISION)) for x in layers
    )
    return a @ b


def _gap(score: Callable[[], Any], wanted: float) -> tuple[float, None]:
    return abs(float(score()) - wanted), None


def _print_checks() -> bool:
    print("| check | size | error | bound | gradient's error | |\n|" + " --- |" * 6)
    passed = True
    for name, size, bound, check in _checks():
        try:
            error, slope_error = check()
            is_right = error <= bound and (slope_error is None or slope_error <= _GRADIENT_BOUND)
            slope = "" if slope_error is None else f"{slope_error:.0e}"
            cells = f"{error:.0e} | {bound:.0e} | {slope} | {'ok' if is_right else '**WRONG**'}"
        except Exception as failure:  # A report is worth more with the other rows in it.
            is_right, cells = False, f"| | | **FAILED**: {_brief(failure)}"
        print(f"| {name} | {_label(size)} | {cells} |", flush=True)
        passed &= is_right
    return passed


def _print_timings(sizes: list[Size], deadline: float) -> bool:
    """Large sizes have no float64 value, but their routes must agree with each other."""
    measures = {"CKA": CKA(), "auto": DCKA()}
    measures |= {route: dataclasses.replace(DCKA(), method=route) for route in ROUTES}  # type: ignore[arg-type]
    print("\nSingle pairs: milliseconds when warm, and seconds for the first call.\n")
    print(f"| size | {' | '.join(measures)} | |")
    print("|" + " --- |" * (len(measures) + 2))
    passed = True
    for size in sizes:
        arrays, cells, scores = jax.device_put(_made_up(*size)), [], []
        for name, measure in measures.items():
            is_cubic = name in ("eigh", "polynomial") and size[0] > 3000
            if time.monotonic() > deadline or (is_cubic and jax.default_backend() == "cpu"):
                cells.append("skipped")
                continue
            try:
                score, first, warm = _timed(partial(measure, *arrays))
            except Exception as failure:
                cells.append(f"**FAILED**: {_brief(failure)}")
                passed = False
                continue
            scores += [score] if measure.deconfounded else []
            cells.append(f"{1000 * warm:,.1f} ({first:.1f})")
        agree = not scores or bool(np.ptp(scores) <= 2e-4)
        print(
            f"| {_label(size)} | {' | '.join(cells)} | {'ok' if agree else '**WRONG**'} |",
            flush=True,
        )
        passed &= agree
    return passed


def _print_polynomial() -> bool:
    """The projection that a training step takes, beside its definition."""
    print(f"\nA batch of {_label(_BATCH)}: milliseconds for dCKA, and for it with its gradient.\n")
    print("| route | error | ms | with the gradient | |\n|" + " --- |" * 5)
    passed, wanted = True, reference.dcka(*(arrays := _made_up(*_BATCH)))
    for measure in (DCKA(method="polynomial"), DCKA(method="eigh")):
        try:
            (score, _, alone), (_, _, both) = (
                _timed(partial(jax.jit(function), *jax.device_put(arrays)))
                for function in (measure, jax.value_and_grad(measure))
            )
            is_right = (error := abs(float(score) - wanted)) <= reference.tolerance(measure)
            cells = f"{error:.0e} | {1000 * alone:.1f} | {1000 * both:.1f} | "
            cells += "ok" if is_right else "**WRONG**"
        except Exception as failure:
            is_right, cells = False, f"| | | **FAILED**: {_brief(failure)}"
        print(f"| {measure.method} | {cells} |", flush=True)
        passed &= is_right
    return passed


def _print_tables(sizes: list[Size]) -> bool:
    """Both orders of summation, beside a plain float32 product."""
    print("\nTables of CKA. Sizes here are layers on each side / rows / features.\n")
    print("| size | order | error | ms | GFLOP/s | of a plain product | |")
    print("|" + " --- |" * 7)
    passed = True
    for size in sizes:
        count, n, p = size
        x, y, _ = _made_up(n, p, 64)
        scales = np.random.default_rng(0).uniform(0.5, 2, (count, p)).astype(np.float32)
        stacks = [steps.prepare_stack(CKA(), [a * s for s in scales], None, None) for a in (x, y)]
        # The first and the last layer of each side stand for all.
        corners = np.ix_([0, -1], [0, -1])
        wanted = reference.narrow_cka(*([a * s for s in scales[[0, -1]]] for a in (x, y)))
        square = jax.device_put(np.ones((min(n, 4096),) * 2, np.float32))
        plain = 2 * len(square) ** 3 / _timed(partial(jax.jit(matmul), square, square))[2]
        left, right = ([stack.value.form] for stack in stacks)
        for order in get_args(Order):
            name = order + ", the choice" * (order == cheaper_order(left, right))
            program = jax.jit(partial(engine.table, CKA(), order=order))
            try:
                scores, _, seconds = _timed(partial(program, *([s] for s in stacks)))
                error = np.abs(np.asarray(scores)[corners] - wanted).max()
                rate = 2 * multiply_adds(left, right)[order] / seconds
                is_right = error <= _TABLE_BOUND
                cells = f"{error:.0e} | {1000 * seconds:,.1f} | {rate / 1e9:,.0f} | "
                cells += f"{rate / plain:.0%} | {'ok' if is_right else '**WRONG**'}"
            except Exception as failure:
                is_right, cells = False, f"| | | | **FAILED**: {_brief(failure)}"
            print(f"| {_label(size)} | {name} | {cells} |", flush=True)
            passed &= bool(is_right)
    return passed


def _print_products(size: int) -> None:
    """jdsim multiplies at HIGHEST. Six bfloat16 passes may be as exact, and on a GPU quicker."""
    print(f"\nA product of size {size:,}.\n")
    print("| precision | error | ms | GFLOP/s |\n|" + " --- |" * 4)
    a, b = np.random.default_rng(0).standard_normal((2, size, size), dtype=np.float32)
    wanted, arrays = a[:_CHECKED_ROWS].astype(np.float64) @ b, jax.device_put((a, b))
    for precision in (PRECISION, jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6):
        product = jax.jit(partial(jax.numpy.matmul, precision=precision))
        try:
            found, _, seconds = _timed(partial(product, *arrays))
            error = np.linalg.norm(found[:_CHECKED_ROWS] - wanted) / np.linalg.norm(wanted)
            cells = f"{error:.0e} | {1000 * seconds:,.1f} | {2 * size**3 / seconds / 1e9:,.0f}"
        except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            cells = "this device lacks it | |"
        print(f"| {precision.name} | {cells} |", flush=True)


def _timed(call: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and the seconds of the first call and of the quickest later one."""
    seconds: list[float] = []
    while len(seconds) <= _CALLS and (len(seconds) < 2 or sum(seconds[1:]) < 1):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return result, seconds[0], min(seconds[1:])


def _label(size: Size) -> str:
    return " / ".join(f"{count:,}" for count in size)


def _brief(failure: Exception) -> str:
    return " ".join(f"{type(failure).__name__}: {failure}".replace("|", " ").split())[:200]


def run(*, small: bool) -> bool:
    """Whether every value was right."""
    start, device = time.monotonic(), jax.devices()[0]
    print(
        f"jdsim {__version__}, JAX {importlib.metadata.version('jax')}, Python "
        f"{platform.python_version()}, on {device.device_kind} ({device.platform}). Sizes are rows "
        "/ features / input features.\n"
    )
    passed = _print_checks()
    passed &= _print_tables(_SMALL_TABLES if small else _TABLES)
    passed &= _print_polynomial()
    _print_products(_SMALL_PRODUCT if small else _PRODUCT)
    passed &= _print_timings(_SMALL_TIMED if small else _TIMED, start + _SECONDS)
    verdict = "All values are right" if passed else "SOME VALUES ARE WRONG"
    print(f"\n{verdict}. That took {time.monotonic() - start:.0f} s.")
    return passed
