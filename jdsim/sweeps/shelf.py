"""Where prepared values wait to be compared: in memory while they fit, and then on disk."""

import zipfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jdsim.linalg.forms import Dense, Factor
from jdsim.measures.prepared import Prepared
from jdsim.sweeps.atomic import replacing
from jdsim.sweeps.sources import stand_in

# The shape and dtype of each array of a prepared value, by name, in a form that suits JSON.
Layout = dict[str, Any]


class Shelf:
    """If `lasting`, every value is written to `folder`, where later sweeps find it."""

    def __init__(self, kind: Hashable, folder: Path, memory: float, *, lasting: bool) -> None:
        self._kind, self._folder, self._room, self._lasting = kind, folder, memory, lasting
        self._held: dict[str, Prepared] = {}
        self.layouts: dict[str, Layout] = {}
        self.undefined: set[str] = set()

    def put(self, key: str, value: Prepared) -> None:
        if not self._hold(key, value) or self._lasting:
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._path(key)) as path, path.open("wb") as file:
                np.savez(file, allow_pickle=False, **_arrays(value))

    def find(self, key: str) -> bool:
        """Whether the value is here. A damaged file is not, and will be written again."""
        if self._lasting and key not in self.layouts:
            try:
                self._hold(key, self.get(key))
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                return False
        return key in self.layouts

    def discard(self, key: str) -> None:
        self.layouts.pop(key, None)
        self._path(key).unlink(missing_ok=True)

    def get(self, key: str) -> Prepared:
        if key in self._held:
            return self._held[key]
        with self._path(key).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return self._assemble(dict(arrays))

    def template(self, layout: Layout) -> Prepared:
        """A value of that layout which takes no memory."""
        arrays = {name: stand_in(*spec) for name, spec in layout.items() if name != "rows"}
        return self._assemble(arrays | {"rows": layout["rows"]})

    def _hold(self, key: str, value: Prepared) -> bool:
        specs = {name: [list(a.shape), a.dtype.name] for name, a in _arrays(value).items()}
        self.layouts[key] = specs | {"rows": value.rows}
        if not value.weight > 0:
            self.undefined.add(key)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(value))
        if size <= self._room:
            self._held[key] = value
            self._room -= size
        return key in self._held

    def _assemble(self, arrays: dict[str, Any]) -> Prepared:
        if "matrix" in arrays:
            form: Dense | Factor = Dense(arrays["matrix"])
        else:
            form = Factor(arrays["left"], arrays.get("right"), arrays.get("removed"))
        return Prepared(form, arrays["weight"], arrays["finite"], int(arrays["rows"]), self._kind)

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.npz"


def _arrays(value: Prepared) -> dict[str, np.ndarray]:
    named = vars(value.form) | {"weight": value.weight, "finite": value.finite, "rows": value.rows}
    return {name: np.asarray(array) for name, array in named.items() if array is not None}
