"""Scripts on four CPU devices, in one process or two. JAX fixes its devices at start-up."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


@contextlib.contextmanager
def started(script, *arguments, hosts=1, routes="", **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command, running = [sys.executable, Path(__file__).parent / script, *arguments], []
    try:
        for rank in range(hosts):
            own = {"JAX_PLATFORMS": "cpu", "JDSIM_ROUTES": routes}
            own["TEST_HOST"] = f"{address} {hosts} {rank}"
            running.append(subprocess.Popen(command, env=os.environ | own, **options))
        yield running
    finally:
        for process in running:
            process.kill()
            process.wait()


def run(*arguments, **options):
    with started(*arguments, **options) as running:
        assert [process.wait(timeout=900) for process in running] == [0] * len(running)


def set_up_devices():
    """In a script that `started` has started. The defaults would look for a cluster."""
    address, hosts, rank = os.environ["TEST_HOST"].split()
    jax.config.update("jax_num_cpu_devices", 4 // int(hosts))
    if int(hosts) > 1:
        jax.distributed.initialize(
            address,
            int(hosts),
            int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            initialization_timeout=120,
        )
