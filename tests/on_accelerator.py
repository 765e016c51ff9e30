"""The routes of an accelerator, run and counted on CPU devices. `test_mesh.py` starts this."""

import ctypes
import math
import sys
from types import SimpleNamespace

import jax
import processes

processes.set_up_devices()

import numpy as np
import pytest
from cases import EPS, assert_close, cosines, equations, gaussian, mesh_of, networks, patches
from jax.extend.core import jaxprs_in_params
from jax.sharding import AbstractMesh, AxisType

from jdsim import CCA, CKA, DCKA, RSA, Deconfounded, Procrustes, pairwise, sweep
from jdsim.core.memory import parse_memory
from jdsim.selftest import reference
from jdsim.sweeps import programs
from jdsim.sweeps.hosts import AXIS


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, np.float32)


def has_eigh(function, *arguments):
    found = equations(jax.make_jaxpr(function)(*arguments).jaxpr)
    return any(equation.primitive.name == "eigh" for equation in found)


def projection_on_a_tpu():
    """With a TPU's own QR and Cholesky factorisation, on tall inputs and on wide ones."""
    for n in (3000, 50_000):
        assert not has_eigh(DCKA().prepare, shape(n, 512), shape(n, 3072))
    for side in (10, 16):
        x, y, z = networks(patches(600, side), 48, 48)
        any_platform = [jax.export.DisabledSafetyCheck.platform()]
        export = jax.export.export(jax.jit(DCKA()), platforms=["tpu"], disabled_checks=any_platform)
        score = jax.jit(export(x, y, z).call)
        left, sizes, _ = np.linalg.svd(z - z.mean(0), full_matrices=False)
        leading = (left * sizes)[:, :48]
        for layer in [
            x,
            x * np.where(np.arange(600) == 3, 1e4, 1)[:, None],
            x * np.where(np.arange(48) == 3, 1e4, 1),
            x * (np.arange(48) < 10),
            leading + 0.01 * leading.std() * gaussian(600, 48),
        ]:
            layer = np.float32(layer)
            bound = max(1e-5, EPS / reference.kept(layer, z))
            assert_close(score(layer, y, z), reference.dcka(layer, y, z), bound)
        assert_close(score(x, y, 0 * z), reference.cka(x, y), 1e-5)

    step = 1e-4 * np.float64(gaussian(*x.shape, seed=9))
    change = (reference.dcka(x + step, y, z) - reference.dcka(x - step, y, z)) / 2
    assert_close(np.vdot(jax.grad(DCKA())(x, y, z), step) / change, 1, 2e-3)
    for measure in (DCKA(debiased=True), Deconfounded(Procrustes())):
        assert_close(measure(x, y, z), reference.score(measure, x, y, z), 1e-5)


def batches():
    z = gaussian(200, 8)
    layers = {i: networks(z, seed=2 * i)[0] for i in range(64)}
    wanted, prepare_each = cosines(DCKA(), layers.values(), z), programs.prepare_each
    for options, sizes in [
        ({}, [16] * 4),
        ({"mesh": mesh_of(3)}, [16, 8]),
        ({"memory": "2MiB"}, [2] * 32),
    ]:
        seen = []
        with pytest.MonkeyPatch.context() as patch:
            counting = lambda *a, seen=seen: seen.append(len(a[2])) or prepare_each(*a)  # noqa: E731
            patch.setattr(programs, "prepare_each", counting)
            assert_close(sweep(layers, inputs=z, **options), wanted, 1e-5)
        assert seen == sizes, seen

    wide = [shape(3000, 4096)] * 4
    found = equations(jax.make_jaxpr(lambda xs: pairwise(xs, measure=CKA()))(wide).jaxpr)
    assert max(e.params["length"] for e in found if e.primitive.name == "scan") == 8
    few = [layers[i] for i in range(3)]
    for measure in (RSA(), CKA(kernel="rbf")):
        cells = [[reference.score(measure, a, b) for b in few] for a in few]
        assert_close(pairwise(few, measure=measure), cells, 1e-4)

    traced = jax.jit(lambda xs: pairwise(xs, measure=CCA())).trace([shape(500, 20)] * 6)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    decompositions = [line for line in lines if "custom_call" in line and "svd" in line]
    assert decompositions
    assert all("(tensor<6x" in line for line in decompositions), decompositions


def overflow():
    """1,000 layers of 50,000×512 on a card of 80 GB, with every size 4,000 times smaller."""
    layers = {i: gaussian(400, 16, seed=i) for i in range(1000)}
    wanted = reference.narrow_cka([layers[i] for i in (0, 500, 999)], list(layers.values()))
    read, memory_map = [], np.memmap

    def counting(*arguments, **options):
        read.append((mapped := memory_map(*arguments, **options)).nbytes)
        return mapped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "memmap", counting)
        scores = sweep(layers, measure=CKA(), memory=0.9 * 80e9 / 4000)
    assert_close(scores[[0, 500, 999]], wanted, 1e-5)
    print(f"read back at full size: {4000 * sum(read) / 1e9:.0f} GB")
    # Reading one side for each block would make it 16 times the layers.
    assert 1 < sum(read) / sum(x.nbytes for x in layers.values()) < 8


def sent_bytes(jaxpr, devices):
    """What one device sends to the others."""
    shares = {"ppermute": 1, "all_gather": devices - 1}
    shares |= dict.fromkeys(["all_to_all", "reduce_scatter"], (devices - 1) / devices)
    total = 0
    for equation in jaxpr.eqns:
        sizes = (v.aval.size * v.aval.dtype.itemsize for v in equation.invars)
        total += shares.get(equation.primitive.name, 0) * sum(sizes)
        inner = sum(sent_bytes(j, devices) for j in jaxprs_in_params(equation.params))
        total += equation.params.get("length", 1) * inner
    return total


def traffic():
    mesh, n = AbstractMesh((8,), (AXIS,), (AxisType.Auto,)), 50_000

    def sent(count, p, *, to_itself=True):
        edge = [jax.eval_shape(jax.vmap(CKA().prepare), shape(8 * count, n, p))]
        traced = programs.compare.trace(CKA(), mesh, edge, None if to_itself else edge, None)
        return sent_bytes(traced.jaxpr.jaxpr, 8)

    triangles = 32 * n * n / 2 * 4
    print(f"sent: {sent(32, 512) / 1e9:.0f} GB, or {sent(32, 512, to_itself=False) / 1e9:.0f} GB")
    assert 0.8 * triangles < sent(32, 512) < triangles
    # Here tiles would need slightly fewer products, but would send far more than the factors.
    assert sent(10, 512) < 1.1 * 8 * 10 * n * 512 * 4


def real_free_memory():
    """A card of 80 GB, of which JAX may take 60 and has a pool of 10, while 25 are free."""

    class Driver:
        def __getattr__(self, name):
            return lambda *arguments: 0

        def cuMemGetInfo_v2(self, free, total):
            free._obj.value = 25 * 10**9

    def budget(statistics, version="PJRT C API\ncuda 13000"):
        client = SimpleNamespace(platform_version=version)
        card = SimpleNamespace(
            platform="gpu", client=client, local_hardware_id=0, memory_stats=lambda: statistics
        )
        return parse_memory(None, [card]) / 0.9e9

    used = {"bytes_limit": 60e9, "bytes_in_use": 4e9}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda name: Driver())
        assert math.isclose(budget(used | {"pool_bytes": 10e9}), 31)
        assert math.isclose(budget(used | {"pool_bytes": 60e9}), 56)
        assert math.isclose(budget(None), 25)
    assert math.isclose(budget(used, "rocm"), 56)
    with pytest.raises(ValueError, match="Pass memory="):
        budget(None, "rocm")


for check in sys.argv[1:]:
    globals()[check]()
