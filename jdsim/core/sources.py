"""Arrays that are read only when they are needed."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.lib import format as npy

from jdsim.core.arguments import Data, as_array
from jdsim.core.confounders import Confounders
from jdsim.core.matrices import could_be_stack, is_stack
from jdsim.linalg.devices import gathers, spans_hosts


@dataclass(frozen=True, eq=False)
class Source:
    """One array, or prepared confounder, and the name that errors give it."""

    name: str
    read: Callable[[], Data]
    # The value itself, or a placeholder of its shape and dtype, unless only reading can tell.
    preview: Data = None
    is_opaque: bool = False
    # The sources of the members, if the value is `Confounders`.
    members: tuple["Source", ...] = ()
    # Equal for sources of the same array.
    origin: Hashable = field(default_factory=object)
    # Whether the caller holds the value, so that it cannot change while a sweep runs.
    is_in_memory: bool = False
    # False for an array in a file that only describes the layers. It can be asked for by name.
    is_layer: bool = True


class Archive(Mapping[Any, Data]):
    """A file of named arrays that knows their shapes without reading them."""

    def __init__(self, sources: Mapping[Any, Source]) -> None:
        self.sources = sources

    def __getitem__(self, name: Hashable) -> Data:
        return self.sources[name].read()

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)


def placeholder(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array of that shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def in_memory(name: str, value: Data) -> Source:
    return Source(name, lambda: value, value, origin=id(value), is_in_memory=True)


def together(name: str, members: Sequence[Source]) -> Source:
    """The source of `Confounders`."""
    is_opaque = any(member.is_opaque for member in members)
    preview = None if is_opaque else Confounders(*(member.preview for member in members))
    flat = tuple(one for member in members for one in member.members or [member])
    origin, is_in_memory = tuple(m.origin for m in flat), all(m.is_in_memory for m in flat)

    def read() -> Confounders:
        return Confounders(*(member.read() for member in flat))

    return Source(name, read, preview, is_opaque, flat, origin, is_in_memory)


def unstacked(sources: dict[tuple, Source], kind: Any) -> dict[tuple, Source]:
    """The sources by label, with `name/0`, `name/1` and so on for a stack of subjects' matrices."""
    # A stack is read once for all of its subjects, which come in turn.
    read = lru_cache(maxsize=1)(lambda source: source.read())

    def subject(stack: Source, i: int) -> Source:
        like = placeholder(stack.preview.shape[1:], np.asarray(read(stack)[i]).dtype)
        return Source(f"{stack.name}[{i}]", lambda: read(stack)[i], like)

    found: dict[tuple, Source] = {}
    for (*model, name), source in sources.items():
        shape = tuple(getattr(source.preview, "shape", ()))
        if could_be_stack(kind, shape) and is_stack(kind, read(source)):
            found |= {(*model, f"{name}/{i}"): subject(source, i) for i in range(shape[0])}
        else:
            found[*model, name] = source
    return found


def npz_preview(file: np.lib.npyio.NpzFile, key: Hashable) -> np.ndarray:
    assert file.zip is not None, "the file is closed"
    with file.zip.open(f"{key}.npy") as member:
        is_first_version = npy.read_magic(member) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return placeholder(shape, dtype)


class Reader:
    """Makes sources from a user's mappings, any of which may compute its values on demand."""

    def __init__(self, mesh: Mesh | None) -> None:
        # The first value is read to tell a flat mapping from a nested one, and kept for later.
        self._peeked: dict[tuple[int, Hashable], Data] = {}
        # The layers of one model are read in turn, and should not run that model each time.
        self._model: tuple[Source, Mapping] | None = None
        # A sweep sets the caller's mesh aside, but a mapping may need it to compute a value.
        self._mesh = mesh
        self._gathers, self._saw_spanning = gathers(), False

    @property
    def spans_hosts(self) -> bool:
        """Whether some array so far lay on several hosts, or was computed from one that did."""
        return self._saw_spanning or gathers() > self._gathers

    def children(self, name: str, mapping: Mapping) -> dict[Hashable, Source]:
        if isinstance(mapping, Archive):
            return dict(mapping.sources.items())
        return {key: self._child(f"{name}[{key!r}]", mapping, key) for key in mapping}

    def _child(self, name: str, mapping: Mapping, key: Hashable) -> Source:
        if isinstance(mapping, dict) and type(mapping).__getitem__ is dict.__getitem__:
            self._saw_spanning |= spans_hosts(mapping[key])
            return in_memory(name, mapping[key])

        place = id(mapping), key

        def read() -> Data:
            if place in self._peeked:
                return self._peeked.pop(place)
            with jax.set_mesh(self._mesh) if self._mesh else nullcontext():
                value = mapping[key]
            self._saw_spanning |= spans_hosts(value)
            return value

        if isinstance(mapping, np.lib.npyio.NpzFile):
            return Source(name, read, npz_preview(mapping, key), origin=place)
        return Source(name, read, is_opaque=True, origin=place)

    def is_nested(self, mapping: Mapping, children: dict[Hashable, Source]) -> bool:
        key, first = next(iter(children.items()))
        if not first.is_opaque:
            return isinstance(first.preview, Mapping)
        value = self._peeked[id(mapping), key] = first.read()
        if not isinstance(value, Mapping):
            children[key] = Source(first.name, first.read, _shape_only(value, first.name))
        return isinstance(value, Mapping)

    def layers(self, model: Source) -> dict[Hashable, Source]:
        """The layers of one model. If it is computed on demand, none of them is kept."""
        return self._layers_of(model, model.read())

    def resolve(self, model: Source) -> Source:
        """A source computed on demand, previewed as an archive if it turns out to hold layers."""
        value = model.read()
        if not isinstance(value, Mapping):
            return model
        return in_memory(model.name, Archive(self._layers_of(model, value)))

    def _layers_of(self, model: Source, mapping: Data) -> dict[Hashable, Source]:
        if not isinstance(mapping, Mapping):
            raise TypeError(
                f"{model.name} is a {type(mapping).__name__}, but its neighbours are mappings. "
                "Pass {name: array} or {model: {layer: array}}, not a mix."
            )
        children = self.children(model.name, mapping)
        if not model.is_opaque:
            return children
        return {key: self._deferred(model, key, child) for key, child in children.items()}

    def _deferred(self, model: Source, key: Hashable, child: Source) -> Source:
        def read() -> Data:
            if self._model is None or self._model[0] is not model:
                self._model = None
                self._model = model, model.read()
            return self._model[1][key]

        preview = None if child.is_opaque else _shape_only(child.preview, child.name)
        return Source(child.name, read, preview, child.is_opaque, origin=(model.origin, key))


def _shape_only(value: Data, name: str) -> np.ndarray:
    array = as_array(value, name)
    return placeholder(array.shape, array.dtype)
