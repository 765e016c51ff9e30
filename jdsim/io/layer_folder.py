"""A folder of `.npy` layers, with an index that keeps their names, their order and their groups."""

import contextlib
import json
import re
import tempfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, Shaped
from numpy.lib import format as npy

from jdsim.core.arguments import Data
from jdsim.core.checksum import checksum
from jdsim.core.groups import with_groups

INDEX = "jdsim-layers.json"
FORMAT = 1
_MAX_NAME_LENGTH = 80
# Another device or batch size moves a layer by less than this share of its norm.
_ROUNDING = 1e-4
_BLOCK_ENTRIES = 2**22

Groups = Int[np.ndarray, " rows"] | None


def _index(folder: Path) -> dict[str, Any]:
    """The index with its files as paths and a group for each row. Empty if there is none."""
    path = folder / INDEX
    if not path.exists():
        return {}
    try:
        index = json.loads(path.read_bytes())
        if index["format"] <= FORMAT:
            files = {name: folder / Path(file).name for name, file in index["layers"].items()}
            sizes = index.get("group_sizes")
            groups = np.repeat(np.arange(len(sizes)), sizes) if sizes else None
            return index | {"layers": files, "groups": groups}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}. Delete it to use the file names.") from None
    raise ValueError(f"{path} has format {index['format']}, from a newer jdsim. Upgrade jdsim.")


def read_index(folder: Path) -> dict[str, Path]:
    """The file of each layer that the folder's index lists, if it has one."""
    return _index(folder).get("layers", {})


def read_groups(folder: Path) -> Groups:
    """Each row's example, if the capture made several rows of each."""
    return _index(folder).get("groups")


def read_layers(folder: Path) -> dict[str, np.ndarray]:
    groups, files = read_groups(folder), read_index(folder)
    return OrderedDict((k, grouped(npy.open_memmap(f, "r"), groups)) for k, f in files.items())


def grouped(layer: Any, groups: Groups) -> Any:
    """A layer without tokens, such as a classifier's, has a row for each example and no groups."""
    return with_groups(layer, groups) if groups is not None and len(groups) == len(layer) else layer


def is_intact(folder: Path) -> bool:
    """Whether the folder has an index, and each layer still has the bytes that were written."""
    try:
        index = _index(folder)
        return index["sha256"] == {name: checksum(file) for name, file in index["layers"].items()}
    except (OSError, ValueError, KeyError):
        return False


def check_writable(folder: Path, overwrite: bool = False, kind: str = "capture") -> None:
    """Make the folder if it is new. Refuse one with other files, or with layers of another kind."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    index = _index(folder)
    own = [folder / INDEX, *index.get("layers", {}).values()]
    if others := [p for p in folder.iterdir() if p not in own and p.name[0] != "."]:
        raise FileExistsError(
            f"{folder} holds {others[0].name}, which capture did not write. Name a new folder."
        )
    if not overwrite and index.get("kind", kind) != kind:
        raise _taken(folder, f"a {index['kind']}")


def write_layers(
    folder: Path,
    batches: Iterable[Mapping[str, Data]],
    *,
    overwrite: bool = False,
    kind: str = "capture",
    edit: Callable[[np.memmap], None] | None = None,
    groups: Callable[[], Groups] = lambda: None,
) -> dict[str, np.ndarray]:
    """Append each batch to the files, which enter the folder only when all are whole.

    Before they do, `edit` may change each whole layer in place, and `groups` is asked for.
    Without `overwrite`, layers that are there already give way only to the same values.
    """
    check_writable(folder, overwrite, kind)
    kept = {} if overwrite else _index(folder)
    with _writing(folder):
        temporary = tempfile.TemporaryDirectory(prefix=".partial-", dir=folder)
    with temporary as scratch:
        files: dict[str, str] = {}
        rows = Counter[str]()
        for layers in batches:
            arrays = {name: _storable(layer) for name, layer in layers.items()}
            if not files:
                files = {name: _file_name(i, name) for i, name in enumerate(arrays)}
                # The size of each first row tells most other work apart after one batch.
                start = {name: _size(array[:1]) for name, array in arrays.items()}
                if kept and not _starts_alike(kept, start):
                    raise _taken(folder, "other layers")
            for name, file in files.items():
                rows[name] += len(arrays[name])
                with _writing(folder / file):
                    _append(Path(scratch, file), arrays[name], rows[name])
        for name, file in files.items():
            if edit:
                edit(npy.open_memmap(Path(scratch, file), "r+"))
            if kept and _would_be_lost(kept["layers"][name], Path(scratch, file)):
                raise _taken(folder, f"other values of {name}")
        checksums = {name: checksum(Path(scratch, file)) for name, file in files.items()}
        index = {"format": FORMAT, "layers": files, "kind": kind, "sha256": checksums}
        index["first_rows"] = start
        if (examples := groups()) is not None:
            index["group_sizes"] = np.bincount(examples).tolist()
        with _writing(folder / INDEX):
            Path(scratch, INDEX).write_text(json.dumps(index))
            for path in read_index(folder).values():
                path.unlink(missing_ok=True)
            # The index goes first, so that an interruption shows as a missing file.
            for file in (INDEX, *files.values()):
                Path(scratch, file).replace(folder / file)
    return read_layers(folder)


def _taken(folder: Path, what: str) -> FileExistsError:
    return FileExistsError(
        f"{folder} already holds {what}. Name a new folder, or replace what is there with "
        "overwrite=True, or --overwrite on the command line."
    )


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error


def _size(values: np.ndarray) -> float:
    """The norm of the finite entries."""
    return float(np.linalg.norm(values[np.isfinite(values)].astype(float)))


def _starts_alike(index: Mapping[str, Any], start: Mapping[str, float]) -> bool:
    earlier = index.get("first_rows", start)
    return index["layers"].keys() == start.keys() and all(
        abs(earlier.get(name, size) - size) <= _ROUNDING * size for name, size in start.items()
    )


def _would_be_lost(earlier: Path, new: Path) -> bool:
    """Whether the earlier file holds a layer that differs from the new one beyond rounding."""
    try:
        a, b = npy.open_memmap(earlier, "r"), npy.open_memmap(new, "r")
    except (FileNotFoundError, ValueError):
        return False
    if a.shape != b.shape:
        return True
    for start in range(0, a.size, _BLOCK_ENTRIES):
        x, y = (np.nan_to_num(v.ravel()[start:][:_BLOCK_ENTRIES], True, 0, 0, 0) for v in (a, b))
        if _size(x.astype(float) - y) > _ROUNDING * _size(x):
            return True
    return False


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
