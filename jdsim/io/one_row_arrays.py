"""A folder in which every array is one example of one layer, as Net2Brain writes it."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import xarray

from jdsim.core.sources import Archive, Source, placeholder
from jdsim.io.layer_folder import INDEX


def stacked(folder: Path, files: Mapping[str, Source | Archive]) -> Archive | None:
    """The layers, with the examples' names as row labels. None for any other folder."""
    # A file of one array without a name holds the one layer, which is named after the folder.
    unnamed = folder.resolve().name
    grid = {
        name: one.sources if isinstance(one, Archive) else {unnamed: one}
        for name, one in files.items()
    }
    shapes = [[getattr(a.preview, "shape", ()) for a in row.values()] for row in grid.values()]
    are_vectors = len(grid) > 1 and all(len(shape) == 1 for row in shapes for shape in row)
    if are_vectors and not (folder / INDEX).exists():
        raise ValueError(
            f"the arrays in {folder} are vectors, so each could be an example or a layer. Save "
            "examples as x[None], or stack them, and a layer of one feature as x[:, None]."
        )
    if any(shape[:1] != (1,) or not shape[1:] for row in shapes for shape in row):
        return None
    (first, keys), *others = grid.items()
    if odd := next((name for name, row in others if row.keys() != keys.keys()), None):
        raise ValueError(
            f"the arrays in {folder} have one row each, but {first} and {odd} hold different ones. "
            "Move one away."
        )
    # A file holds an example's layers or, once consolidated, a layer's examples, of one shape.
    is_uniform = all(len(set(row)) == 1 for row in shapes)
    is_consolidated = is_uniform and len(keys) > 1 and len({row[0] for row in shapes}) > 1
    if is_uniform and not is_consolidated and len(keys) > len(grid):
        raise ValueError(
            f"each of the {len(grid)} files in {folder} holds {len(keys)} arrays of one shape, so "
            "it could be an example or a layer. Save each layer as one array, with np.concatenate."
        )
    if not is_consolidated:
        grid = {key: {name: row[key] for name, row in grid.items()} for key in keys}
    return Archive({name: _layer(f"{folder}[{name!r}]", rows) for name, rows in grid.items()})


def _layer(name: str, rows: Mapping[str, Source]) -> Source:
    first, *others = rows.values()
    if odd := next((row for row in others if row.preview.shape != first.preview.shape), None):
        raise ValueError(
            f"{first.name} has shape {first.preview.shape}, and {odd.name} {odd.preview.shape}. "
            "Pool each example to one shape."
        )
    labelled = partial(xarray.DataArray, coords={"dim_0": list(rows)})
    like = labelled(placeholder((len(rows), *first.preview.shape[1:]), first.preview.dtype))

    def read() -> xarray.DataArray:
        # Copies, since each memory map would hold its file open.
        return labelled(np.concatenate([np.array(row.read()) for row in rows.values()]))

    return Source(name, read, like)
