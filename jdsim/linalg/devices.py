"""Work runs on the device that holds the data, which need not be JAX's default."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

P = ParamSpec("P")
T = TypeVar("T")

_gathers = 0


def current_device() -> jax.Device:
    """The device that routes and budgets are chosen for."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def share_the_card() -> None:
    """Have JAX take a GPU's memory only as it needs it, unless it has started or been told.

    By default it takes three quarters as it starts, which leaves too little for a PyTorch model.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def own_device(*values: Any) -> jax.Device:
    """That of the first JAX array among them, or else of the first CUDA tensor, if there is one."""
    arrays = list(_arrays(values))
    for array in arrays:
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
            return min(array.sharding.addressable_devices, key=attrgetter("id"))
    return next(filter(None, map(cuda_device, arrays)), None) or current_device()


def cuda_device(tensor: Any) -> jax.Device | None:
    """JAX's name for the GPU that holds a torch tensor, if it is on one that JAX can use."""
    if getattr(tensor, "is_cuda", None) is not True:
        return None
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:  # JAX is installed without CUDA.
        return None
    return next((gpu for gpu in gpus if gpu.local_hardware_id == tensor.device.index), None)


def spans_hosts(tree: Any) -> bool:
    """Whether some array in it has parts on the devices of another process."""
    arrays = (leaf for part in _arrays(tree) for leaf in jax.tree.leaves(part))
    concrete = (array for array in arrays if not isinstance(array, jax.core.Tracer))
    return any(isinstance(a, jax.Array) and not a.is_fully_addressable for a in concrete)


def to_numpy(array: Any) -> np.ndarray:
    """The whole array on this host. If it spans hosts, all of them must make this call."""
    global _gathers
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        # An array keeps the copy that NumPy gets of it, so ask a second one on the same buffers.
        shards = [shard.data for shard in array.addressable_shards]
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    if not spans_hosts(array):
        return np.asarray(array)
    _gathers += 1
    with jax.set_mesh(None):
        return multihost_utils.process_allgather(array, tiled=True)


def off_mesh(tree: T) -> T:
    """Arrays that lie on several devices as NumPy arrays, for work that places them itself."""

    def moved(leaf: Any) -> Any:
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return to_numpy(leaf) if is_concrete and len(leaf.sharding.device_set) > 1 else leaf

    return jax.tree.map(moved, tree)


def gathers() -> int:
    """How often `to_numpy` has needed other hosts. It tells whether a user's function does."""
    return _gathers


def using(device: jax.Device) -> contextlib.AbstractContextManager:
    # Naming even the current device would make JAX compile every program again.
    return contextlib.nullcontext() if device == current_device() else jax.default_device(device)


def on_own_device(function: Callable[P, T]) -> Callable[P, T]:
    """Make the device of a function's arguments the current one while it runs."""

    @functools.wraps(function)
    def placed(*args: P.args, **options: P.kwargs) -> T:
        with using(own_device(args, options)):
            return function(*args, **options)

    return placed


def on_one_blas_thread(work: Callable[[], T]) -> T:
    """`work()`, for a program that mixes small LAPACK calls with products.

    After each call OpenBLAS's threads spin, which on a CPU halves the speed of XLA's products.
    """
    if current_device().platform != "cpu":
        return work()
    with _blas_libraries().limit(limits=1, user_api="blas"):
        return jax.block_until_ready(work())


@functools.cache
def _blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  (JAX calls its LAPACK, which must be loaded to be found)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def _arrays(value: Any) -> Iterable[Any]:
    """Whatever is inside lists and dicts. `jax.tree.leaves` would refuse keys of mixed types."""
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for part in dict.values(value) if isinstance(value, dict) else value:
        yield from _arrays(part)
