"""Write a file whole or not at all."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` once it is safely on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with naming_failure(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def naming_failure(file: object, caught: type[Exception] = OSError) -> Iterator[None]:
    """Turns an error in writing into an `OSError` that names the file."""
    try:
        yield
    except caught as error:
        reason = getattr(error, "strerror", None) or str(error)
        # The drivers for S3 and Google Cloud give no number when they lack the right to write.
        is_refusal = isinstance(error, PermissionError) or reason.startswith("Forbidden")
        number = errno.EACCES if is_refusal else getattr(error, "errno", None) or errno.EIO
        raise OSError(number, f"cannot write {file}: {reason}. Nothing older is lost") from error
