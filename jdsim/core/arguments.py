"""Turn what users pass into arrays and options, or say what is wrong with it.

All checks run before a measure is compiled.
"""

import functools
import math
import numbers
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Array, Bool, Float, Shaped

from jdsim.core.confounders import members_of
from jdsim.core.data_checks import warn_of_nan_columns
from jdsim.core.matrices import check_features
from jdsim.linalg.devices import cuda_device, current_device, to_numpy

# A JAX or NumPy array, a torch tensor, or nested lists of numbers.
Data = Any
Checked = Shaped[Array | np.ndarray, "n ..."]
CheckedMask = Bool[Array | np.ndarray, " n"] | None

DEFAULT_MAX_BYTES = 16 * 2**30
# Pairs of rows are counted and indexed in 32 bits.
MAX_INDEXED_ROWS = 65_535

# Making a `Process` reads a file, which every small call would otherwise pay for.
_process = functools.cache(psutil.Process)


def as_array(value: Data, name: str) -> Shaped[Array | np.ndarray, "..."]:
    """A JAX or NumPy array of real numbers, without a copy where it already is one."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        # NumPy has no bfloat16 for torch to convert to.
        value = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    if hasattr(value, "toarray"):
        size = math.prod(value.shape) * value.dtype.itemsize
        what, instead = f"the sparse matrix {name}", "fewer rows or columns"
        check_fits(
            what, value.shape[0], size, psutil.virtual_memory().available, instead, "the RAM"
        )
        value = value.toarray()
    if np.ma.is_masked(value):
        raise TypeError(
            f"{name} is a masked array, whose hidden entries would count. "
            "Drop their rows, or pass a plain array and mask=."
        )
    if not isinstance(value, jax.Array):
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in _leaves(value))
        try:
            value = jnp.asarray(value) if traced else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if jnp.issubdtype(value.dtype, jnp.complexfloating):
        raise TypeError(
            f"{name} is complex ({value.dtype}), but the measures need real numbers. "
            "Pass its real and imaginary parts as separate columns."
        )
    if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must be an array of real numbers, but has dtype {value.dtype}.")
    return value


def from_cuda(value: Data) -> Data:
    """A CUDA tensor as a JAX array, by DLPack. One that JAX would narrow is left for the host."""
    if not cuda_device(value) or value.itemsize > (4 if value.is_floating_point() else 2):
        return value
    # XLA lets go of an input before it has read it, and torch may then hand that memory out again.
    # So the tensor is held until JAX has a copy of its own.
    tensor = value.detach().contiguous()
    copy = jax.block_until_ready(jnp.array(borrowed(tensor), copy=True))
    # The tensors of one call may be on several GPUs.
    return jax.device_put(copy, current_device())


def borrowed(tensor: Any) -> jax.Array:
    """A contiguous tensor's own memory. The caller holds the tensor until all reading has ended."""
    # torch exports only from its current GPU.
    with sys.modules["torch"].cuda.device_of(tensor):
        return jax.dlpack.from_dlpack(tensor)


def _leaves(value: Data) -> list[Data]:
    return jax.tree.leaves(value) if isinstance(value, list | tuple) else []


def as_rows(value: Data, name: str, *, square: bool = False) -> Checked:
    """An array with one row per example, or an n×n matrix if `square`."""
    array = as_filled(value, name)
    if square and array.shape != (len(array), len(array)):
        raise ValueError(f"{name} has shape {array.shape}, but must be a precomputed n×n matrix.")
    if square:
        return array
    warn_of_nan_columns(array, value, name)
    return check_features(array, value, name)


def as_filled(value: Data, name: str) -> Checked:
    """An array that has rows, and entries in them."""
    array = as_array(from_cuda(value), name)
    if array.ndim == 0:
        raise ValueError(f"{name} is a single number. Pass an array with one row per example.")
    if array.size == 0:
        raise ValueError(
            f"{name} has shape {array.shape}, with no {'columns' if len(array) else 'rows'}. "
            "Pass one row of features per example."
        )
    return array


def as_mask(mask: Data, rows: int) -> CheckedMask:
    if mask is None:
        return None
    mask = as_array(mask, "mask")
    if mask.dtype != bool:
        raise TypeError(f"mask has dtype {mask.dtype}, but must be boolean: try `mask > 0`.")
    if mask.shape != (rows,):
        raise ValueError(f"mask has shape {mask.shape}, but needs one entry per row: ({rows},).")
    return mask


def known(mask: CheckedMask) -> Bool[np.ndarray, " n"] | None:
    """The mask's values, unless there is none or it is being traced."""
    return None if mask is None or isinstance(mask, jax.core.Tracer) else to_numpy(mask)


def working_dtype(array: Checked) -> np.dtype:
    """float64 for float64 data when x64 is on, and float32 for everything else."""
    is_double = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize >= 8
    return jax.dtypes.canonicalize_dtype(np.float64 if is_double else np.float32)


def width(value: Any) -> int:
    """The columns of an array once it is flattened, or of all members of a confounder."""
    return sum(math.prod(member.shape[1:]) for member in members_of(value))


def as_matrix(array: Checked) -> Float[Array, "n p"]:
    return jnp.asarray(array, working_dtype(array)).reshape(len(array), -1)


def check_same_rows(shapes: Mapping[str, tuple[int, ...]]) -> None:
    (first, first_shape), *others = shapes.items()
    for name, shape in others:
        if shape[0] == first_shape[0]:
            continue
        message = (
            f"{first} has {first_shape[0]} rows but {name} has {shape[0]}. "
            "Rows are examples, in the same order on both sides."
        )
        for suspect, wanted in ((first, shape[0]), (name, first_shape[0])):
            if wanted in shapes[suspect][1:]:
                message += f" {suspect} has shape {shapes[suspect]}: is it transposed?"
        raise ValueError(message)


def check_choice(name: str, value: object, choices: Collection[str], other: str = "") -> None:
    if not (isinstance(value, str) and value in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={value!r} is not known. Choose from {listed}{other}.")


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, known before jit, but is {value!r}.")


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a Python number, known before jit, but is {value!r}.")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, but is {value}.")


def check_count(name: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    check_positive(name, value)


def check_fits(
    what: str, rows: int, needed: float, max_bytes: float, instead: str, limit: str = "max_bytes"
) -> None:
    if needed > max_bytes:
        raise ValueError(
            f"{what} on {rows:,} rows would need about {describe_bytes(needed)}, over the limit of "
            f"{describe_bytes(max_bytes)}. Use {instead}, or raise {limit}."
        )
    if needed > (left := address_space_left()):
        raise ValueError(
            f"{what} on {rows:,} rows would need about {describe_bytes(needed)}, but ulimit -v "
            f"leaves {describe_bytes(left)}. Use {instead}, or raise that limit."
        )


def address_space_left() -> float:
    """The bytes that `ulimit -v` leaves for work on a CPU. XLA aborts if it is refused any."""
    process = _process(os.getpid())
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(process, "rlimit") else -1
    # Asking for the device starts JAX, whose threads take address space too.
    if limit < 0 or current_device().platform != "cpu":
        return math.inf
    return max(0, limit - process.memory_info().vms)


def check_indexable(what: str, rows: int) -> None:
    if rows > MAX_INDEXED_ROWS:
        raise ValueError(
            f"{what} takes at most {MAX_INDEXED_ROWS:,} rows, as it counts pairs in 32 bits, but "
            f"got {rows:,}. Use a sample of the rows, or linear CKA or dCKA."
        )


def describe_bytes(size: float) -> str:
    unit, size = ("GiB", size / 2**30) if size >= 2**30 else ("MiB", size / 2**20)
    return f"{math.ceil(size):,} {unit}" if size >= 10 else f"{size:.2g} {unit}"
