"""Writing files: whole or not at all, and arrays that wait on disk."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

# The file that marks a folder as a sweep's store.
STORE_MARKER = "jdsim-store.json"
# A smaller array is not worth a file.
_MIN_FILE_BYTES = 2**12


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` once it is safely on disk.

    As with an ordinary write, a link is followed, and a file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with naming_failure(path):
            if is_replaced := target.exists():
                if not target.is_file():
                    raise OSError(errno.EINVAL, "it is not an ordinary file")
                draft.touch(0o600)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if is_replaced:
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def naming_failure(file: object, caught: type[Exception] = OSError) -> Iterator[None]:
    """Turns an error in writing into an `OSError` that names the file."""
    try:
        yield
    except caught as error:
        reason = getattr(error, "strerror", None) or str(error)
        # The drivers for S3 and Google Cloud give no errno when they lack the right to write.
        is_refusal = isinstance(error, PermissionError) or reason.startswith("Forbidden")
        is_refusal |= getattr(error, "code", None) == 401
        number = errno.EACCES if is_refusal else getattr(error, "errno", None) or errno.EIO
        raise OSError(number, f"cannot write {file}: {reason}. Nothing older is lost") from error


def to_disk(tree: Any, folder: Path) -> Callable[[], Any]:
    """Write a pytree's arrays to a folder. The function gives them back, on their own devices."""

    def write(array: Any) -> Callable[[], Any]:
        if isinstance(array, jax.Array):
            shards = [(write(np.asarray(s.data)), s.device) for s in array.addressable_shards]
            join = partial(jax.make_array_from_single_device_arrays, array.shape, array.sharding)
            return lambda: join([jax.device_put(read(), device) for read, device in shards])
        if array.nbytes < _MIN_FILE_BYTES:
            kept = array.copy()
            return lambda: kept
        # Raw bytes, since `.npy` has no bfloat16. Each read maps them anew, so no file stays open.
        with naming_failure(path := folder / uuid.uuid4().hex):
            array.tofile(path)
        return partial(np.memmap, path, array.dtype, "r", shape=array.shape)

    readers = jax.tree.map(write, tree)
    return lambda: jax.tree.map(lambda read: read(), readers)
