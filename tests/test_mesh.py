"""Several devices and hosts. JAX fixes its devices at start-up, so each check is a new process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jdsim import CKA, DCKA, DRSA, RSA
from jdsim.linalg.column_sums import ColumnSum
from jdsim.sweeps import programs
from jdsim.sweeps.hosts import AXIS

TPU_POD = AbstractMesh((8,), (AXIS,), (AxisType.Auto,))


def run_together(*commands):
    script = Path(__file__).with_name("on_mesh.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen([sys.executable, script, *c], env=environment) for c in commands]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    "check",
    [
        "spread",
        *(
            pytest.param(check, marks=pytest.mark.slow)
            for check in (
                "own_measures",
                "many_layers",
                "own_device",
                "memory_falls",
                "split_matrix",
                "split_sweep",
                "moments_across_devices",
                "sharded_batch",
                "inside_shard_map",
            )
        ),
    ],
)
def test_four_devices(check):
    run_together([check])


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together(*(["two_hosts", address, rank, tmp_path] for rank in "01"))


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
    stack = on_pod(export(programs.prepare_each, measure, (on_pod(xs, AXIS), None), shared), AXIS)
    for count in (1, 8):  # by pairs, and by tiles
        edge, wanted = [stack] * count, on_pod(np.ones((8 * count, 8 * count), bool), AXIS)
        assert export(programs.compare, measure, edge, edge, wanted).shape == wanted.shape


def test_the_sharded_matrix_exports_for_a_tpu_mesh():
    matrix = on_pod(jax.ShapeDtypeStruct((50_000, 50_000), np.float32), AXIS)
    summed = ColumnSum(matrix, *on_pod((np.float32(1), np.True_)))
    prepared = export(programs.prepare_split, DCKA(method="polynomial"), summed, summed, None)
    assert prepared.value.form.matrix.shape == (1, 50_000, 50_000)
