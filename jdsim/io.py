"""Read activations from files, and write scores to them."""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors
import xarray

from jdsim.storage.atomic import replacing
from jdsim.storage.layer_folder import read_index
from jdsim.storage.sources import Archive, Source, in_memory, npz_preview, stand_in

__all__ = ["load", "save"]

SCORE_FORMATS = (".csv", ".nc")
PICTURE_FORMATS = (".png", ".pdf", ".svg")
_ARCHIVES = (".npz", ".safetensors")
_FORMATS = ".npy, .npz or .safetensors"
_DAMAGE = (
    ValueError,
    KeyError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def load(path: str | os.PathLike) -> Mapping:
    """A file or folder of activations, as a lazy mapping for `sweep`. Nothing is unpickled.

    A `.npy` file is one layer, named after it, and is memory-mapped. A `.npz` or `.safetensors`
    file, or a folder of `.npy` files, is `{layer: array}`. A folder of those is
    `{model: {layer: array}}`. Names keep the order of a `.npz` file or of a folder that `capture`
    wrote, and are in natural order elsewhere.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if not path.is_dir():
        return _load_file(path)
    members = _members(path)
    if all(map(_is_npy, members.values())):
        return _load_layers(members)
    return Archive(
        {name: in_memory(str(member), _load_model(member)) for name, member in members.items()}
    )


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and not path.is_dir()


def _natural(name: str) -> list[str | int]:
    """Sorts block2 before block10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _members(folder: Path) -> dict[str, Path]:
    indexed = read_index(folder)
    members, listed = dict(indexed), set(indexed.values())
    for path in folder.iterdir():
        is_data = path.is_dir() or path.suffix.lower() in (".npy", *_ARCHIVES)
        if path.name.startswith((".", "__")) or not is_data or path in listed:
            continue
        name = path.name if path.is_dir() else path.stem
        if name in members:
            raise ValueError(f"{members[name]} and {path} would both be {name!r}. Move one away.")
        members[name] = path
    if not members:
        raise ValueError(f"{folder} holds no {_FORMATS} file.")
    if len(set(map(_is_npy, members.values()))) > 1:
        layer, model = (
            next(p for p in members.values() if _is_npy(p) is kind) for kind in (True, False)
        )
        raise ValueError(
            f"{folder} mixes layers, as {layer.name}, with models, as {model.name}. Move one away."
        )
    return {name: members[name] for name in [*indexed, *sorted(members, key=_natural)]}


def _load_model(path: Path) -> Archive:
    if not path.is_dir():
        return _load_file(path)
    members = _members(path)
    if not all(map(_is_npy, members.values())):
        raise ValueError(f"{path} is one model's folder, so it must hold its layers as .npy files.")
    return _load_layers(members)


def _load_layers(members: dict[str, Path]) -> Archive:
    return Archive({name: _npy_source(path) for name, path in members.items()})


def _load_file(path: Path) -> Archive:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return _load_layers({path.stem: path})
    if suffix not in _ARCHIVES:
        raise ValueError(f"{path} is not a {_FORMATS} file, or a folder of them.")
    with _reading(path):
        sources = _npz_sources(path) if suffix == ".npz" else _safetensors_sources(path)
    if not sources:
        raise ValueError(f"{path} holds no arrays.")
    return Archive(sources)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(
            f"{path} is cut off, or is not a {path.suffix} file of plain numbers: {error}"
        ) from None


def _source(path: Path, name: str, read: Callable[[], np.ndarray], like: np.ndarray) -> Source:
    """Each read opens the file anew, so that thousands of entries hold no file open."""
    if like.dtype.kind == "V" and like.dtype.name.startswith("void"):
        raise ValueError(
            "NumPy saves bfloat16 as untyped bytes. Save it as .safetensors or float32."
        )
    return Source(name, _reading(path)(read), stand_in(like.shape, like.dtype))


def _npy_source(path: Path) -> Source:
    def read() -> np.ndarray:
        return np.lib.format.open_memmap(path, mode="r")

    with _reading(path):
        return _source(path, str(path), read, read())


def _npz_sources(path: Path) -> dict[Hashable, Source]:
    @contextlib.contextmanager
    def open_file() -> Iterator[np.lib.npyio.NpzFile]:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            yield file

    def read(key: str) -> np.ndarray:
        with open_file() as file:
            return file[key]

    with open_file() as file:
        return {
            key: _source(path, f"{path}[{key!r}]", partial(read, key), npz_preview(file, key))
            for key in file
        }


def _safetensors_sources(path: Path) -> dict[Hashable, Source]:
    def read(key: str) -> np.ndarray:
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(key)

    def preview(view: Any) -> np.ndarray:
        shape = view.get_shape()
        # Only a piece of a tensor tells its NumPy dtype.
        return stand_in(shape, view[:1].dtype if shape and all(shape) else np.float32)

    with safetensors.safe_open(path, "np") as file:
        return {
            key: _source(path, f"{path}[{key!r}]", partial(read, key), preview(file.get_slice(key)))
            for key in sorted(file.keys(), key=_natural)
        }


def save(scores: xarray.DataArray | xarray.Dataset, path: str | os.PathLike) -> None:
    """Write scores as `.csv`, one row a cell, or as netCDF (`.nc`), which keeps `attrs` too.

    An earlier file stays whole if this fails. In CSV, a name that a spreadsheet would run as a
    formula gets a `'` in front.
    """
    path = Path(path)
    check_output(path, SCORE_FORMATS)
    with replacing(path) as partial_file:
        if path.suffix.lower() == ".nc":
            scores.to_netcdf(partial_file, engine="scipy")
            return
        inert = {dim: list(map(_inert, scores[dim].values)) for dim in scores.dims}
        scores.assign_coords(inert).to_dataframe().to_csv(partial_file, na_rep="NaN")


def _inert(name: object) -> object:
    is_formula = isinstance(name, str) and name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if is_formula else name


def check_output(path: Path, suffixes: Collection[str]) -> None:
    """Refuse a path that cannot be written, before the work that would fill it."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot tell the format of {path}. End it in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder.")
