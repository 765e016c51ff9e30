"""The one checksum, which names what a store holds. Its values must never change."""

import hashlib
from pathlib import Path

import jax
import numpy as np

from jdsim.core.arguments import Data
from jdsim.core.confounders import Confounders
from jdsim.core.prepared import PreparedInputs
from jdsim.linalg.devices import to_numpy

_BYTES_AT_ONCE = 2**24


def checksum(value: str | bytes | Path | Data) -> str:
    """SHA-256 of text, of a file's content, or of an array's shape, dtype and every byte."""
    if isinstance(value, Confounders):
        return " ".join(["members", *map(checksum, value.members)])
    if isinstance(value, Path):
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if isinstance(value, str | bytes):
        return hashlib.sha256(value.encode() if isinstance(value, str) else value).hexdigest()
    hasher = hashlib.sha256()
    for leaf in jax.tree.leaves(value) if isinstance(value, PreparedInputs) else [value]:
        array = np.atleast_1d(to_numpy(leaf))
        hasher.update(f"{array.shape} {array.dtype.name} {array.dtype.str}".encode())
        rows = max(1, _BYTES_AT_ONCE * len(array) // max(1, array.nbytes))
        for start in range(0, len(array), rows):
            hasher.update(np.ascontiguousarray(array[start : start + rows]).view(np.uint8).data)
    return hasher.hexdigest()
