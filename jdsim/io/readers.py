"""The arrays of one file, by format. Nothing in a file is ever run."""

import contextlib
import json
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import xarray
from natsort import natsorted

from jdsim.core.arguments import Data, as_array
from jdsim.core.row_labels import indexes
from jdsim.core.sources import Source, npz_preview, placeholder

_DAMAGE = (
    *(ValueError, KeyError, EOFError, OSError, RuntimeError, IndexError),
    *(zipfile.BadZipFile, zlib.error, safetensors.SafetensorError),
)
# safetensors cannot make NumPy arrays of these itself.
_FLOAT8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


def stored(read: Callable[[], Data], like: Any) -> Source:
    """One array in a file. Each read opens the file anew, so that many entries hold none open.

    The preview keeps the row labels of `like`, so that they are checked before the row counts.
    """
    dtype = like.to_numpy().dtype if hasattr(like, "columns") else like.dtype
    preview, index = placeholder(like.shape, dtype), next(iter(indexes(like)), None)
    if index is None:
        return Source("", read, preview)
    return Source("", read, xarray.DataArray(preview, {"dim_0": index.rename(None)}))


NOT_NUMBERS = stored(lambda: None, np.array("not numbers"))

# The one array of a file that has no names, or its arrays by name.
Contents = Source | dict[str, Source]


class Unsupported(Exception):
    """A file that is whole, but holds something other than arrays."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    except PermissionError:
        raise
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is cut off, or is not a {path.suffix} file of plain numbers: {error}"
        ) from None


def _npy(path: Path) -> Contents:
    def read() -> np.ndarray:
        return np.lib.format.open_memmap(path, mode="r")

    try:
        return stored(read, read())
    except ValueError as error:
        if "Python objects" not in str(error):
            raise
        raise Unsupported(
            "it holds pickled Python objects, as np.save makes of a dict or of a ragged list. Save "
            "a dict of layers with np.savez(path, **layers)."
        ) from None


def _npz(path: Path) -> Contents:
    @contextlib.contextmanager
    def open_file() -> Iterator[np.lib.npyio.NpzFile]:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            yield file

    def read(key: str) -> np.ndarray:
        with open_file() as file:
            return file[key]

    with open_file() as file:
        return {key: stored(partial(read, key), npz_preview(file, key)) for key in file}


def _safetensors(path: Path) -> Contents:
    def read(key: str) -> np.ndarray:
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(key)

    def read_float8(key: str, like: np.ndarray) -> np.ndarray:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            file.seek(header[key]["data_offsets"][0], 1)
            return np.fromfile(file, np.uint8, like.size).view(like.dtype).reshape(like.shape)

    def one(key: str, view: Any) -> Source:
        shape = view.get_shape()
        if view.get_dtype() in _FLOAT8:
            like = placeholder(shape, _FLOAT8[view.get_dtype()])
            return stored(partial(read_float8, key, like), like)
        # Only a piece of a tensor tells its NumPy dtype.
        dtype = view[:1].dtype if shape and all(shape) else np.float32
        return stored(partial(read, key), placeholder(shape, dtype))

    with safetensors.safe_open(path, "np") as file:
        return {key: one(key, file.get_slice(key)) for key in natsorted(file.keys())}


def _torch(path: Path) -> Contents:
    try:
        import torch
    except ModuleNotFoundError:
        raise Unsupported("that needs PyTorch. Install it, or save as .safetensors.") from None

    def load() -> dict[str, Any]:
        try:
            loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise Unsupported(
                "it is damaged, or holds more than tensors, such as NumPy arrays or a model, and "
                "loading those could run code. Save a tensor, or a dict of tensors."
            ) from None
        if isinstance(loaded, list | tuple) and any(isinstance(one, Mapping) for one in loaded):
            raise Unsupported(
                "it holds a list of dicts, which could be examples, batches or models. Save one "
                "dict, {layer: tensor}, with a row for each example."
            )
        return dict(leaves(loaded, "", lambda value: isinstance(value, torch.Tensor)))

    def one(name: str, value: Any) -> Source:
        if not isinstance(value, torch.Tensor):
            return NOT_NUMBERS
        dtype = as_array(torch.zeros((), dtype=value.dtype), name).dtype
        return stored(lambda: as_array(load()[name], name), placeholder(tuple(value.shape), dtype))

    found = {name: one(name, value) for name, value in load().items()}
    return found[""] if list(found) == [""] and found[""] is not NOT_NUMBERS else found


def leaves(value: Any, name: str, is_array: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """What nested dicts and lists of arrays hold, under names such as `encoder/3`."""
    if isinstance(value, list | tuple) and any(map(is_array, value)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, part in value.items():
        yield from leaves(part, f"{name}/{key}" if name else str(key), is_array)


ARRAY_READERS: dict[str, Callable[[Path], Contents]] = {
    ".npy": _npy,
    ".npz": _npz,
    ".safetensors": _safetensors,
    **dict.fromkeys([".pt", ".pth"], _torch),
}


def check_numbers(like: np.ndarray | xarray.DataArray) -> None:
    if like.dtype.names:
        raise Unsupported(
            f"it holds records with the fields {like.dtype.names}. Save a plain array, as "
            "numpy.lib.recfunctions.structured_to_unstructured makes."
        )
    if like.dtype.name.startswith("void"):
        raise Unsupported(
            "NumPy saves bfloat16 as untyped bytes. Save it as .safetensors or float32."
        )


def pass_over(where: Path, what: str, names: list[str]) -> None:
    if names:
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        warnings.warn(f"passed over {what} in {where}: {listed}.", stacklevel=2)
