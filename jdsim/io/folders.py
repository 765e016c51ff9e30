"""From a path to a lazy mapping of layers, or of models and their layers."""

import difflib
import fnmatch
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from natsort import natsorted

from jdsim.core.files import STORE_MARKER
from jdsim.core.sources import Archive, Source, in_memory
from jdsim.io import csv_layer, text_tables
from jdsim.io.labelled_files import read_netcdf, read_parquet
from jdsim.io.layer_folder import INDEX, grouped, read_groups, read_index
from jdsim.io.matlab_hdf5 import read_hdf5, read_matlab
from jdsim.io.one_row_arrays import stacked
from jdsim.io.readers import (
    ARRAY_READERS,
    Contents,
    check_numbers,
    pass_over,
    reading,
    stored,
)
from jdsim.io.table_columns import Choices

_READERS = ARRAY_READERS | {
    **dict.fromkeys([".h5", ".hdf5"], read_hdf5),
    ".mat": read_matlab,
    ".nc": read_netcdf,
}
_TABLES = ".parquet", *text_tables.SUFFIXES
_SUFFIXES = [*_READERS, *_TABLES]
_FORMATS = f"{', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}"
# A folder's activations are of the first of these kinds that it holds. Files of the later kinds
# are then taken for something else, such as checkpoints, scores or notes.
_KINDS = (
    (".npy", ".npz", ".safetensors"),
    (".pt", ".pth", ".h5", ".hdf5", ".mat", ".csv", ".tsv"),
    (".parquet", ".nc"),
    (".txt",),
)


def load_path(path: Path, choices: Choices) -> Archive:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    loaded = _load(path, choices, depth=0)
    return Archive({path.stem: loaded}) if isinstance(loaded, Source) else loaded


def without_labels(loaded: Archive) -> Archive:
    def plain(source: Source) -> Source:
        if isinstance(source.preview, Archive):
            return in_memory(source.name, without_labels(source.preview))
        return Source(source.name, lambda: np.asarray(source.read()), np.asarray(source.preview))

    return Archive({name: plain(source) for name, source in loaded.sources.items()})


def _load(path: Path, choices: Choices, depth: int) -> Source | Archive:
    """A file of one array is a layer. One of several, or a folder of layers, is a model."""
    if not path.is_dir():
        return _load_file(path, choices)
    members = _members(path)
    if depth and any(member.is_dir() for member in members.values()):
        raise ValueError(f"{path} is one model's folder, so it must hold a file for each layer.")
    names, whole = choices.names, choices._replace(names=())
    # In a folder, `names` picks among the tables, and not among their columns.
    loaded = {
        name: _load(member, whole if member.suffix.lower() in _TABLES else choices, depth + 1)
        for name, member in members.items()
    }
    if by_example := stacked(path, loaded):
        return by_example
    layers = {name: one for name, one in loaded.items() if isinstance(one, Source)}
    if len(layers) == len(members):
        if (groups := read_groups(path)) is not None:
            layers = {name: _with_groups(one, groups) for name, one in layers.items()}
        text = [name for name, one in layers.items() if one.preview.dtype.kind in "SUT"]
        pass_over(path, "arrays of text", text)
        layers = {name: one for name, one in layers.items() if name not in text}
        return Archive({name: layers[name] for name in _picked(path, list(layers), names)})
    if depth:
        raise ValueError(f"{path} is one model's folder, so it must hold a file for each layer.")
    if layers:
        model = next(members[name] for name in members if name not in layers)
        raise ValueError(
            f"{path} mixes layers, as {members[next(iter(layers))].name}, with models, as "
            f"{model.name}. Move one away."
        )
    return Archive({name: in_memory(str(members[name]), one) for name, one in loaded.items()})


def _with_groups(layer: Source, groups: np.ndarray) -> Source:
    return Source(layer.name, lambda: grouped(layer.read(), groups), grouped(layer.preview, groups))


def _members(folder: Path) -> dict[str, Path]:
    indexed = read_index(folder)
    listed = {folder / INDEX, *indexed.values()}
    visible = (p for p in folder.iterdir() if not p.name.startswith((".", "__")))
    paths = sorted(
        path for path in visible if path not in listed and not (path / STORE_MARKER).is_file()
    )
    for kind in _KINDS:
        data = [path for path in paths if path.is_dir() or path.suffix.lower() in kind]
        if data or indexed:
            break
    members = dict(indexed)
    for path in data:
        name = path.name if path.is_dir() else path.stem
        if name in members:
            raise ValueError(f"{members[name]} and {path} would both be {name!r}. Move one away.")
        members[name] = path
    if not members:
        raise ValueError(f"{folder} holds no {_FORMATS} file.")
    pass_over(folder, "other files", [path.name for path in paths if path not in data])
    return {name: members[name] for name in [*indexed, *natsorted(members)]}


def _load_file(path: Path, choices: Choices) -> Source | Archive:
    suffix, names = path.suffix.lower(), choices.names
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path} is not a {_FORMATS} file, or a folder of them.")
    with reading(path):
        contents = _table(path, choices) if suffix in _TABLES else _READERS[suffix](path)
    if isinstance(contents, Source):
        return _source(path, str(path), contents)
    picked = _picked(path, list(contents), () if suffix in _TABLES else names)
    others = [name for name in picked if contents[name].preview.dtype.kind in "OSUT"]
    others += [
        name
        for name in picked
        if name not in others and not _is_layer(contents[name], name in names)
    ]
    if len(others) == len(picked):
        raise ValueError(f"{path} holds no arrays of numbers.")
    pass_over(path, "what is not an array of numbers", others)
    sources: dict[Hashable, Source] = {
        name: _source(path, f"{path}[{name!r}]", contents[name])
        for name in picked
        if name not in others
    }
    return Archive(sources)


def _is_layer(found: Source, is_named: bool) -> bool:
    """MATLAB saves a single number as 1×1."""
    return bool(found.preview.ndim) if is_named else found.is_layer and found.preview.size > 1


def _table(path: Path, choices: Choices) -> Contents:
    if path.suffix.lower() == ".parquet":
        return read_parquet(path, choices)
    table = csv_layer.read_layer(path, choices)
    return stored(lambda: table, table)


def _source(path: Path, name: str, found: Source) -> Source:
    with reading(path):
        check_numbers(found.preview)
    return replace(found, name=name, read=reading(path)(found.read))


def _picked(path: Path, present: list[str], patterns: Sequence[str]) -> list[str]:
    """The names that a pattern matches, in their own order. Without patterns, all."""
    chosen = set() if patterns else set(present)
    for pattern in patterns:
        found = (
            [pattern]
            if pattern in present
            else [name for name in present if fnmatch.fnmatchcase(name, pattern)]
        )
        if not found:
            nearest = difflib.get_close_matches(pattern, present, cutoff=0)
            raise ValueError(f"{path} has no array {pattern!r}. The nearest names are {nearest}.")
        chosen.update(found)
    return [name for name in present if name in chosen]
