"""Work runs on the device that holds the data, which need not be JAX's default."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


def current_device() -> jax.Device:
    """The device that routes and budgets are chosen for."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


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


def _arrays(value: Any) -> Iterable[Any]:
    """Whatever is inside lists and dicts. `jax.tree.leaves` would refuse keys of mixed types."""
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for part in dict.values(value) if isinstance(value, dict) else value:
        yield from _arrays(part)
