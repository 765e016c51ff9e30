"""Read activations from files, and write scores to them."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import xarray

from jdsim.core.arguments import check_flags
from jdsim.core.files import replacing
from jdsim.io.folders import load_path, without_labels
from jdsim.io.table_columns import Choices

__all__ = ["load", "save"]

SCORE_FORMATS = (".csv", ".nc")
PICTURE_FORMATS = (".png", ".pdf", ".svg")


def load(
    path: str | os.PathLike,
    names: str | Iterable[str] = (),
    *,
    header: bool | None = None,
    keep: str | Iterable[str] = (),
    drop: str | Iterable[str] = (),
    labels: bool = True,
) -> Mapping:
    """A file or folder of activations, as a lazy mapping for `sweep`. No file can run code.

    A `.npy` file, which is memory-mapped, a table (`.csv`, `.tsv`, `.txt`, `.parquet`), or a `.pt`
    file of one tensor is one layer, named after it. A `.npz`, `.safetensors`, `.pt`, `.mat`, `.nc`
    or HDF5 file of named arrays, or a folder of layers, is `{layer: array}`. A folder of those is
    `{model: {layer: array}}`, unless each array has one row: then it is one model, with a file for
    each example. Text, single numbers and files that are not read are passed over with a warning.
    Rows keep the labels that a file gives them: see `jdsim.align`.

    Args:
        names: Names or glob patterns of the layers to take, or a table's columns. By default, all.
        header: Whether the first row of a table in text names its columns. By default that is told
            from the table, and a first row of numbers that could be either is an error.
        keep, drop: Names or glob patterns of a table's columns to take as features, or to leave
            out. Whole numbers among floats, and numbers that only rise, could be ids, labels or
            times, so they must be in one. Columns without a header are named from "1" up.
        labels: False leaves out the rows' labels, so that rows are matched by position.
    """
    check_flags(header=False if header is None else header, labels=labels)
    choices = Choices(_listed(names), header, _listed(keep), _listed(drop))
    loaded = load_path(Path(path).expanduser(), choices)
    return loaded if labels else without_labels(loaded)


def _listed(names: str | Iterable[str]) -> list[str]:
    return [str(name) for name in ([names] if isinstance(names, str | int) else names)]


def save(scores: xarray.DataArray | xarray.Dataset, path: str | os.PathLike) -> None:
    """Write scores as `.csv`, one row a cell, or as netCDF (`.nc`), which keeps `attrs` too.

    An earlier file stays whole if this fails. Names that netCDF cannot hold, such as tuples or a
    mix of numbers and text, become text. In CSV, a name that a spreadsheet would run as a formula
    gets a `'` in front.
    """
    path = Path(path).expanduser()
    check_output(path, SCORE_FORMATS)
    is_netcdf = path.suffix.lower() == ".nc"
    if is_netcdf:
        _check_netcdf_names(scores, path)
    convert = _for_netcdf if is_netcdf else _for_csv
    labels = {name: (c.dims, convert(c.values)) for name, c in scores.coords.items()}
    scores = scores.assign_coords(labels)
    with replacing(path) as partial_file:
        if is_netcdf:
            scores.to_netcdf(partial_file, engine="scipy")
            return
        if isinstance(scores, xarray.DataArray) and scores.name is None:
            scores = scores.rename("score")
        table = scores.to_dataframe()
        dims, titles = (
            list(_for_csv(np.array(a, object))) for a in (table.index.names, table.columns)
        )
        options: dict = {"na_rep": "NaN", "header": titles, "index_label": dims}
        # Python quotes a name with a carriage return only if the lines end with one too.
        if "\r" in (text := table.to_csv(lineterminator="\n", **options)):
            text = table.to_csv(lineterminator="\r\n", **options)
        partial_file.write_text(text, "utf-8", newline="")


def _check_netcdf_names(scores: xarray.DataArray | xarray.Dataset, path: Path) -> None:
    own = [scores.name or ""] if isinstance(scores, xarray.DataArray) else list(scores)
    names = map(str, [*own, *scores.coords, *scores.dims, *scores.attrs])
    if name := next((name for name in names if max(name, default="") > "\xff"), None):
        raise ValueError(
            f"cannot save {path}: SciPy's netCDF takes only Latin-1 letters in the name of a "
            f"variable, a dim or an attribute, and one is {name!r}. Rename it, or save as .csv."
        )


def _for_netcdf(names: np.ndarray) -> np.ndarray:
    if names.dtype.kind in "iu":
        largest = max(abs(int(name)) for name in names.ravel())
        if largest < 2**31:
            return names
        # A float64 holds every whole number up to here.
        return names.astype(np.float64) if largest <= 2**53 else _as_text(names)
    return _as_text(names) if names.dtype == object else names


def _as_text(names: np.ndarray) -> np.ndarray:
    listed = names.ravel().tolist()
    # Only the quotes tell "1" from 1.
    spell = str if len(set(map(str, listed))) == len(set(listed)) else repr
    return np.array(list(map(spell, listed)), object).reshape(names.shape)


def _for_csv(names: np.ndarray) -> np.ndarray:
    if names.dtype.kind not in "OU":
        return names
    inert = _as_text(names)
    for place, name in np.ndenumerate(names):
        if isinstance(name, str) and str(inert[place]).lstrip().startswith(("=", "+", "-", "@")):
            inert[place] = f"'{name}"
    return inert


def check_output(path: Path, suffixes: Collection[str]) -> None:
    """Refuse a path that cannot be written, before the work that would fill it."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"cannot tell the format of {path}. End it in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(f"cannot save {path}: it is a folder.")
