"""MATLAB and HDF5 files, and the labelled RDMs that rsatoolbox and Meadows keep in them."""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import scipy.io
import scipy.sparse
from natsort import natsorted

from jdsim.core.matrices import condensed_rows
from jdsim.core.row_labels import CondensedRDMs
from jdsim.core.sources import Source, placeholder
from jdsim.io.readers import NOT_NUMBERS, Contents, Unsupported, leaves, pass_over, stored

# Every other class, such as a string or a date, is stored as integers that mean nothing.
_MATLAB_NUMBERS = re.compile(r"double|single|logical|u?int\d+")
# rsatoolbox takes this off the names of Meadows' stimuli, so the two match only without it.
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{1,3}$")


def read_hdf5(path: Path, *, from_matlab: bool = False) -> Contents:
    try:
        import h5py
    except ModuleNotFoundError:
        raise Unsupported("it is HDF5, which needs h5py. Install it.") from None

    def read(key: str) -> np.ndarray:
        with h5py.File(path) as file:
            if "MATLAB_sparse" in (item := file[key]).attrs:
                return _sparse(item)
            # MATLAB writes its axes in reverse.
            return item[()].T if from_matlab else item[()]

    def walk(group: Any, prefix: str, above: list) -> Iterator[tuple[str, Source]]:
        """Unlike h5py's own `visit`, this follows links, and gives an array under each name."""
        for name in (name for name in group if not name.startswith("#")):
            key, item = prefix + name, group.get(name)
            if item is None or item in above:
                broken.append(key)
                continue
            kind = np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()
            is_numbers = not kind or _MATLAB_NUMBERS.fullmatch(kind)
            if "MATLAB_sparse" in item.attrs:
                yield key, stored(partial(read, key), placeholder(_sparse_shape(item), np.float64))
            elif isinstance(item, h5py.Group) and kind in ("", "struct"):
                yield from walk(item, f"{key}/", [*above, item])
            elif isinstance(item, h5py.Dataset) and is_numbers and "MATLAB_empty" not in item.attrs:
                like = placeholder(item.shape or (), item.dtype)
                yield key, stored(partial(read, key), like.T if from_matlab else like)
            else:
                yield key, NOT_NUMBERS

    broken: list[str] = []
    with h5py.File(path) as file:
        found = dict(walk(file, "", [file["/"]]))
    pass_over(path, "links that lead nowhere or in a circle", broken)
    return _with_rsatoolbox_labels({key: found[key] for key in natsorted(found)})


def _sparse_shape(group: Any) -> tuple[int, int]:
    return int(group.attrs["MATLAB_sparse"]), len(group["jc"]) - 1


def _sparse(group: Any) -> np.ndarray:
    # A matrix of zeros alone has no entries.
    values, rows = (
        group[name][()] if name in group else np.zeros(0, int) for name in ("data", "ir")
    )
    matrix = scipy.sparse.csc_array((values, rows, group["jc"][()]), _sparse_shape(group), float)
    matrix.check_format()
    return matrix.toarray()


def read_matlab(path: Path) -> Contents:
    def variables() -> dict[str, Any]:
        status = path.stat()
        return _variables(path.resolve(), status.st_mtime_ns, status.st_size)

    def read(name: str) -> np.ndarray:
        # The caller may change it, and the kept one must stay as the file has it.
        return variables()[name].copy("K")

    try:
        if scipy.io.matlab.matfile_version(path)[0] == 2:
            return read_hdf5(path, from_matlab=True)
        found = {name: stored(partial(read, name), one) for name, one in variables().items()}
    except scipy.io.matlab.MatReadError as error:
        raise ValueError(error) from None
    # Meadows saves `rdmutv` and `stimuli`, each followed by the participant if there are several.
    for name in [name for name in found if name.startswith("rdmutv")]:
        if stimuli := found.get(name.replace("rdmutv", "stimuli", 1)):
            found[name] = _labelled(found[name], _conditions(stimuli.read()))
    return found


# One field of a struct cannot be read alone. A sweep takes turns between layers and confounders.
@functools.lru_cache(maxsize=2)
def _variables(path: Path, *version: int) -> dict[str, Any]:
    """All the arrays of a file in the older MATLAB formats."""
    loaded = scipy.io.loadmat(path, spmatrix=False)
    own = {name: _fields(value) for name, value in loaded.items() if name[:2] != "__"}
    return dict(leaves(own, "", lambda value: True))


def _fields(value: Any) -> Any:
    """A MATLAB struct as a dict, and an array of structs as a list in MATLAB's order."""
    if scipy.sparse.issparse(value):
        return value.toarray()
    if not value.dtype.names or not value.size or isinstance(value, scipy.io.matlab.MatlabOpaque):
        return np.array(None) if value.dtype.names else value
    structs = [{name: _fields(one[name]) for name in value.dtype.names} for one in value.ravel("F")]
    return structs if structs[1:] else structs[0]


def _with_rsatoolbox_labels(found: dict[str, Source]) -> dict[str, Source]:
    """Label the RDMs by the best descriptor that tells all conditions apart."""
    patterns = {key: one for key, one in found.items() if key.startswith("pattern_descriptors/")}
    if "dissimilarities" not in found or not patterns:
        return found

    def rank(key: str) -> tuple[bool, ...]:
        is_numbers = patterns[key].preview.dtype.kind not in "OSU"
        return key.endswith("/index"), is_numbers, not key.endswith("/conds")

    candidates = (_conditions(patterns[key].read()) for key in sorted(patterns, key=rank))
    n = condensed_rows(found["dissimilarities"].preview.shape[-1])
    best = next((one for one in candidates if one.is_unique and len(one) == n), None)
    described = {key: replace(one, is_layer=False) for key, one in found.items()}
    return described | {"dissimilarities": _labelled(found["dissimilarities"], best)}


def _conditions(labels: np.ndarray) -> pandas.Index:
    # A MATLAB cell holds each name in an array of its own.
    names = [np.ravel(label)[0].item() for label in np.ravel(labels)]
    if names == list(range(len(names))):
        return pandas.RangeIndex(len(names))
    text = [name.decode() if isinstance(name, bytes) else name for name in names]
    index = pandas.Index([name.strip() if isinstance(name, str) else name for name in text])
    short = index.map(lambda name: _FILE_ENDING.sub("", name) if isinstance(name, str) else name)
    return short if short.is_unique else index


def _labelled(rdms: Source, conditions: pandas.Index | None) -> Source:
    if conditions is None or len(conditions) != condensed_rows(rdms.preview.shape[-1]):
        return rdms
    labelled = partial(CondensedRDMs.of, conditions=conditions)
    return Source("", lambda: labelled(rdms.read()), labelled(np.asarray(rdms.preview)))
