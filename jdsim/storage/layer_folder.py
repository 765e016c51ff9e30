"""A folder of `.npy` layers, with an index that keeps their names and their order."""

import json
import re
import tempfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Shaped
from numpy.lib import format as npy

from jdsim.core.arguments import Data

INDEX = "jdsim-layers.json"
FORMAT = 1
_MAX_NAME_LENGTH = 80


def read_index(folder: Path) -> dict[str, Path]:
    """The file of each layer that the folder's index lists, if it has one."""
    path = folder / INDEX
    if not path.exists():
        return {}
    try:
        index = json.loads(path.read_bytes())
        if index["format"] <= FORMAT:
            return {name: folder / Path(file).name for name, file in index["layers"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}. Delete it to use the file names.") from None
    raise ValueError(f"{path} has format {index['format']}, from a newer jdsim. Upgrade jdsim.")


def check_writable(folder: Path) -> list[Path]:
    """Make the folder if it is new. Returns the files of an earlier capture, and refuses others."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [folder / INDEX, *read_index(folder).values()]
    if others := [p for p in folder.iterdir() if p not in earlier and p.name[0] != "."]:
        raise FileExistsError(
            f"{folder} holds {others[0].name}, which capture did not write. Name a new folder."
        )
    return earlier


def write_layers(
    folder: Path,
    batches: Iterable[Mapping[str, Data]],
    edit: Callable[[np.memmap], None] | None = None,
) -> dict[str, np.memmap]:
    """Append each batch to the files, which enter the folder only when all are whole.

    Before they do, `edit` may change each whole layer in place.
    """
    earlier = check_writable(folder)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        files: dict[str, str] = {}
        rows = Counter[str]()
        for layers in batches:
            files = files or {name: _file_name(i, name) for i, name in enumerate(layers)}
            for name, file in files.items():
                rows[name] += len(layers[name])
                _append(Path(scratch, file), _storable(layers[name]), rows[name])
        if edit:
            for file in files.values():
                edit(npy.open_memmap(Path(scratch, file), "r+"))
        Path(scratch, INDEX).write_text(json.dumps({"format": FORMAT, "layers": files}, indent=1))
        for path in reversed(earlier):
            path.unlink(missing_ok=True)
        # The index goes first, so that an interruption shows as a missing file.
        for file in (INDEX, *files.values()):
            Path(scratch, file).replace(folder / file)
    return OrderedDict((name, npy.open_memmap(folder / f, "r")) for name, f in files.items())


def _file_name(number: int, name: str) -> str:
    return f"{number:03}-{re.sub(r'[^A-Za-z0-9_.]', '_', name)[-_MAX_NAME_LENGTH:]}.npy"


def _storable(layer: Data) -> Shaped[np.ndarray, "rows ..."]:
    if isinstance(layer, jax.core.Tracer):
        raise TypeError("out= writes files, so it cannot be used under jit, grad or vmap.")
    # The format has no bfloat16 or float8.
    is_native = layer.dtype.type.__module__ == "numpy"
    return np.ascontiguousarray(layer, None if is_native else np.float32)


def _append(path: Path, batch: Shaped[np.ndarray, "rows ..."], total: int) -> None:
    """NumPy pads the header so that the row count can grow in place."""
    header = npy.header_data_from_array_1_0(batch) | {"shape": (total, *batch.shape[1:])}
    path.touch()
    with path.open("rb+") as file:
        npy.write_array_header_1_0(file, header)
        file.seek(0, 2)
        file.write(batch.data)
