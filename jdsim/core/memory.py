"""The budget of a device's memory: what the user gave, or what is free."""

import ctypes
import math
import re
import sys

import jax
import psutil

from jdsim.core.arguments import address_space_left

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
_FREE_SHARE = 0.9


def parse_memory(memory: float | str | None, devices: list[jax.Device]) -> float:
    """The budget of each device, in bytes."""
    if memory is None and devices[0].platform == "cpu":
        # CPU devices share the host's memory, also with the caller's arrays.
        return host_memory() / len(devices)
    if memory is None:
        return _FREE_SHARE * min(map(_free_bytes, devices))
    match = re.fullmatch(r"\s*(\d[\d.]*(?:e\+?\d+)?|inf)\s*([a-z]*)\s*", str(memory).lower())
    if not match or match[2] not in _UNITS or not float(match[1]) > 0:
        raise ValueError(f"memory={memory!r} is not a size. Pass bytes, or text such as '8GiB'.")
    return min(float(match[1]) * _UNITS[match[2]], 2.0**62)


def host_memory() -> float:
    return min(psutil.virtual_memory().total / 2, address_space_left())


def _free_bytes(device: jax.Device) -> float:
    """JAX's limit is a share of the whole card, whatever PyTorch or another process holds."""
    statistics = device.memory_stats() or {}
    limit = statistics.get("bytes_limit") or math.inf
    if "cuda" in device.client.platform_version:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        # JAX's pool is taken from the card already.
        pool = statistics.get("pool_bytes") or statistics.get("bytes_in_use", 0)
        limit = min(limit, pool + _free_on_card(device.local_hardware_id))
    if limit == math.inf:
        raise ValueError(f"{device} does not report its free memory. Pass memory=, such as '8GiB'.")
    return limit - statistics.get("bytes_in_use", 0)


def _free_on_card(ordinal: int) -> float:
    """Infinite if unknown. CUDA's driver numbers cards and their partitions as JAX does."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if driver.cuDeviceGet(ctypes.byref(card), ordinal) or driver.cuDevicePrimaryCtxRetain(
        ctypes.byref(context), card
    ):
        return math.inf
    driver.cuCtxPushCurrent_v2(context)
    failed = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(card)
    return math.inf if failed else free.value
