"""Several devices and hosts. JAX fixes its devices at start-up, so these run in new processes."""

import itertools

import jax
import numpy as np
import processes
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jdsim import CKA, DCKA, DRSA, RSA
from jdsim.linalg.column_sums import ColumnSum
from jdsim.sweeps import programs
from jdsim.sweeps.hosts import AXIS

TPU_POD = AbstractMesh((8,), (AXIS,), (AxisType.Auto,))
LAYOUTS = "unsharded", "automatic", "explicit", "hosts"
IN_CI = "explicit", "gpu"


def test_a_sweep_on_four_devices():
    processes.run("on_mesh.py", "spread")


@pytest.mark.parametrize(
    "checks",
    [
        "own_measures many_layers fingerprints own_device no_copy_stays_on_the_host memory_falls",
        "split_matrix split_sweep",
        "moments_across_devices sharded_batch sharded_capture inside_shard_map",
    ],
    ids=["whole layers", "split rows", "sharded batches"],
)
@pytest.mark.slow
def test_four_devices(checks):
    processes.run("on_mesh.py", *checks.split())


@pytest.mark.slow
def test_the_routes_of_an_accelerator():
    checks = "projection_on_a_tpu", "batches", "overflow", "traffic", "real_free_memory"
    processes.run("on_accelerator.py", *checks, routes="tpu")


@pytest.mark.slow
def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    processes.run("on_mesh.py", "two_hosts", hosts=2)


@pytest.mark.grid
def test_further_sweeps_on_two_processes():
    processes.run("on_mesh.py", "own_measures", "many_layers", "fingerprints", hosts=2)


@pytest.mark.parametrize(
    ("layout", "routes"),
    [
        pytest.param(*case, marks=pytest.mark.slow if case == IN_CI else pytest.mark.grid)
        for case in itertools.product(LAYOUTS, ["cpu", "gpu", "tpu"])
    ],
)
def test_every_entry_point(layout, routes):
    processes.run("entry_points.py", layout, hosts=1 + (layout == "hosts"), routes=routes)


@pytest.mark.slow
def test_arrays_that_span_two_hosts():
    checks = "refusals", "streams", "capture", "lazy_captures"
    processes.run("entry_points.py", "hosts", *checks, hosts=2, routes="tpu")


def on_pod(tree, *axes):
    sharding = NamedSharding(TPU_POD, P(*axes))
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def export(kernel, measure, *arguments):
    exported = jax.export.export(kernel, platforms=["tpu"])(measure, TPU_POD, *arguments)
    assert exported.nr_devices == 8
    assert "callback" not in exported.mlir_module()
    return jax.tree.unflatten(exported.out_tree, exported.out_avals)


@pytest.mark.parametrize(
    "measure", [CKA(), DCKA(), RSA(ranking="device"), DRSA(ranking="device")], ids=repr
)
@pytest.mark.slow
def test_kernels_export_for_a_tpu_mesh(measure):
    xs, inputs = (jax.ShapeDtypeStruct(s, np.float32) for s in [(8, 2000, 64), (2000, 768)])
    shared = on_pod(jax.eval_shape(measure.prepare_inputs, inputs))
    stack = on_pod(
        export(programs.prepare_each, measure, [(on_pod(xs, AXIS), None)], shared)[0], AXIS
    )
    for count in (1, 8):  # by pairs, and by tiles
        edge, wanted = [stack] * count, on_pod(np.ones((8 * count, 8 * count), bool), AXIS)
        assert export(programs.compare, measure, edge, edge, wanted).shape == wanted.shape


def test_the_sharded_matrix_exports_for_a_tpu_mesh():
    matrix = on_pod(jax.ShapeDtypeStruct((50_000, 50_000), np.float32), AXIS)
    summed = ColumnSum(matrix, *on_pod((np.float32(1), np.True_)))
    prepared = export(programs.prepare_split, DCKA(method="polynomial"), summed, summed, None)
    assert prepared.value.form.matrix.shape == (1, 50_000, 50_000)
