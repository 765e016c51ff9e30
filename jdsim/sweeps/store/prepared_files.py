"""Prepared values as `.npz` files, and as outlines that hosts can send each other."""

import json
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.core import steps
from jdsim.core.costs import Sizes
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared
from jdsim.linalg.column_sums import ColumnSum
from jdsim.linalg.devices import to_numpy
from jdsim.sweeps.store.place import Place

_OWN_NAMES = {"defined", "finite", "rows", "file", "allow_pickle"}


class Outline(NamedTuple):
    """A prepared value without its numbers."""

    sizes: Sizes
    # As JSON: its rows, and the shape and dtype of each of its arrays by name.
    shapes: str
    nbytes: int


class PreparedFiles:
    """Values go in and come out as stacks of one. Of a sharded matrix, a host has its own rows."""

    def __init__(self, measure: Measure, folder: Place | None, scratch: Path) -> None:
        self._measure, self._folder, self._scratch = measure, folder, scratch
        # A file holds only arrays, so the pytree around them is looked up by sizes and names.
        self._structures: dict[tuple[Sizes, frozenset[str]], tuple[list[str], Any]] = {}

    def outline(self, value: Prepared, sizes: Sizes) -> Outline:
        self._learn_structure(value.value, sizes)
        arrays = _arrays(value)
        shapes = {name: [array.shape[1:], array.dtype.name] for name, array in arrays.items()}
        nbytes = sum(array.nbytes for array in arrays.values())
        return Outline(sizes, json.dumps([value.rows, shapes]), nbytes)

    def zeros(self, outline: Outline) -> Prepared:
        rows, shapes = json.loads(outline.shapes)
        arrays = {name: np.zeros(*spec) for name, spec in shapes.items()}
        return self._assemble(arrays | {"rows": rows}, outline.sizes)

    def write(self, key: str, value: Prepared) -> None:
        if not self._folder:
            return
        local = {name: _own_rows(array) for name, array in _arrays(value).items()}
        with (self._folder / f"{key}.npz").writing() as path, path.open("wb") as file:
            np.savez(file, allow_pickle=False, rows=value.rows, **local)

    def find(self, key: str, sizes: Sizes) -> Prepared | None:
        """The value, unless its file is missing or damaged."""
        if not self._folder or f"{key}.npz" not in self._listed:
            return None
        try:
            with (
                TemporaryDirectory(dir=self._scratch) as copy,
                (self._folder / f"{key}.npz").fetch(Path(copy)).open("rb") as file,
                np.load(file, allow_pickle=False) as archive,
            ):
                return None if archive.zip.testzip() else self._assemble(dict(archive), sizes)
        except Exception:  # A damaged archive can raise almost anything.
            return None

    @cached_property
    def _listed(self) -> set[str]:
        """One request, where asking a bucket for each new key would take several a layer."""
        return set(self._folder.names() if self._folder else [])

    def _assemble(self, arrays: dict[str, Any], sizes: Sizes) -> Prepared:
        names, structure = self._structure(sizes, frozenset(arrays.keys() - _OWN_NAMES))
        value = jax.tree.unflatten(structure, [arrays[name] for name in names])
        rows, kind = int(arrays["rows"]), self._measure.prepared_kind
        single = Prepared(value, arrays["defined"], arrays["finite"], rows, kind)
        return jax.tree.map(lambda leaf: leaf[None], single)

    def _learn_structure(self, value: Any, sizes: Sizes) -> None:
        names = _names(value)
        self._structures[sizes, frozenset(names)] = names, jax.tree.structure(value)

    def nbytes(self, sizes: Sizes) -> int:
        """Those of a value that is yet to be made."""
        traced = self._traced(sizes, _like(self._measure, sizes, sizes.p))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(traced))

    def _structure(self, sizes: Sizes, names: frozenset[str]) -> tuple[list[str], Any]:
        """For a value that this process has not made, tracing the measure tells."""
        x, matrix = (_like(self._measure, sizes, p) for p in (sizes.p, sizes.n))
        summed = ColumnSum(matrix, np.ones((), sizes.dtype), True)  # type: ignore[arg-type]
        for data in [x, summed] if self._measure.data_kind.is_summable else [x]:
            if (sizes, names) not in self._structures:
                self._learn_structure(self._traced(sizes, data), sizes)
        return self._structures[sizes, names]

    def _traced(self, sizes: Sizes, data: Any) -> Any:
        inputs = _like(self._measure, sizes, sizes.p0) if sizes.p0 else None
        return steps.prepare.eval_shape(self._measure, data, inputs, None).value


def _like(measure: Measure, sizes: Sizes, columns: int) -> jax.ShapeDtypeStruct:
    shape = sizes.n, sizes.n if measure.data_kind.is_square else columns
    return jax.ShapeDtypeStruct(shape, sizes.dtype)


def _names(value: Any) -> list[str]:
    """A name for each array of an embedding: that of its field if those differ, or its number."""
    paths = [path for path, _ in jax.tree.leaves_with_path(value)]
    fields = [getattr(path[-1], "name", "") if path else "" for path in paths]
    are_usable = len(set(fields) - _OWN_NAMES - {""}) == len(fields)
    return fields if are_usable else [f"array{i}" for i in range(len(fields))]


def _arrays(prepared: Prepared) -> dict[str, Any]:
    named = dict(zip(_names(prepared.value), jax.tree.leaves(prepared.value), strict=True))
    return named | {"defined": prepared.defined, "finite": prepared.finite}


def _own_rows(stack: jax.Array) -> np.ndarray:
    if stack.is_fully_replicated:
        return to_numpy(stack.addressable_data(0))[0]
    shards = sorted(stack.addressable_shards, key=lambda shard: shard.index[1].start or 0)
    return np.concatenate([np.asarray(shard.data)[0] for shard in shards])
