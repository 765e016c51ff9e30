"""The examples of a comparison, in whatever form the user has them."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int
from PIL import Image

from jdsim.capturing.batches import Batch, batches
from jdsim.core.arguments import Data, as_array, check_count
from jdsim.hub.examples import Examples, read_examples
from jdsim.storage.sources import digest

Preprocess = Callable[[Any], Any]


class UserData:
    """At most `rows` examples, cut into parts of `batch_size`. A loader keeps its own batches.

    They are evenly spaced, since the first ones of sorted data would be of one class. Only a loader
    gives its first, as it would have to decode all the others to skip them.
    """

    def __init__(self, data: Any, rows: int, batch_size: int) -> None:
        check_count("rows", rows)
        check_count("batch_size", batch_size)
        self.data, self.batch_size = data, batch_size
        is_path = isinstance(data, str | os.PathLike)
        self.description = str(data) if is_path else type(data).__name__
        # Images, text or sound, which a published model knows how to preprocess.
        self.examples: Examples | None = None
        self._loaded: list | None = None
        if is_path or _is_raw(data):
            self.examples = read_examples(data if is_path else _plain(data), rows)
            self.available = self.examples.available
        elif hasattr(data, "__getitem__") and hasattr(data, "__len__") and not _is_loader(data):
            self.available = _count(data) if isinstance(data, Mapping) else len(data)
        elif isinstance(data, Iterable):
            self._loaded, self.available = _first_batches(data, rows)
        else:
            raise TypeError(
                f"data is a {type(data).__name__}, but must be a path, an array, a list of "
                "examples or a data loader."
            )
        self.count = min(rows, self.available)

    @property
    def numbers(self) -> Int[np.ndarray, " examples"]:
        step = self.count if self._loaded else self.available
        return np.arange(self.count) * step // self.count

    @property
    def is_arguments(self) -> bool:
        """Whether a model could take the parts as they are."""
        return bool(self._loaded) or hasattr(self.data, "shape") or isinstance(self.data, Mapping)

    def parts(self) -> Iterator[Any]:
        if self._loaded:
            yield from self._loaded
            return
        for start in range(0, self.count, self.batch_size):
            part = range(self.count)[start : start + self.batch_size]
            if self.is_arguments:
                yield _take(self.data, self.numbers[part])
            elif self.examples:
                yield list(map(self.examples.read, part))
            else:
                yield [self.data[int(row)] for row in self.numbers[part]]

    def batches(
        self, model: Any, preprocess: Preprocess | None, pool: Any, pool_mask: Callable | None
    ) -> list[Batch]:
        """The model's arguments. They are kept, so that each example is preprocessed only once."""
        found, left = [], self.count
        for part in self.parts():
            item = preprocess(part) if preprocess else part
            # All that `preprocess` returns is meant for the model, while a loader may add labels.
            count = len(item) if preprocess and isinstance(item, tuple | list) else None
            is_masked = pool is not None and isinstance(item, Mapping) and "attention_mask" in item
            mask = pool_mask or (_attention_mask if is_masked else None)
            (batch,) = batches(model, Batch((iter([item]),), {}, mask), None, count, pool)[0]
            if preprocess and batch.rows != _count(part):
                raise ValueError(
                    f"preprocess turned {_count(part)} examples into {batch.rows} rows. It must "
                    "give the arguments for all of them, with the examples on the first axis."
                )
            found.append(batch if batch.rows <= left else batch.take(slice(left)))
            left -= batch.rows
        return found

    def for_rows(self, confounder: Data, name: str, groups: np.ndarray | None) -> np.ndarray:
        """A confounder of all the data, or of the chosen examples, on the rows of the layers."""
        array = np.asarray(as_array(confounder, name))
        rows = self.count if groups is None else len(groups)
        if array.shape[:1] == (rows,):
            return array
        if array.shape[:1] == (self.available,) or (self._loaded and len(array) > self.count):
            array = array[self.numbers]
        if array.shape[:1] != (self.count,):
            raise ValueError(
                f"{name} has shape {array.shape}, but needs a row for each of the {self.available} "
                "examples in the data, in their order."
            )
        return array if groups is None else array[groups]


def checksum(arguments: Any) -> str:
    """Of all the arrays and plain values in a tree, such as a model's batches."""
    leaves = jax.tree.leaves(arguments)
    parts = (digest(as_array(a, "a batch")) if hasattr(a, "shape") else repr(a) for a in leaves)
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def kind_of(arguments: Any) -> str:
    """What a model's first array stands for: it has four axes for images, and ids for text."""
    first = next((a for a in jax.tree.leaves(_unwrapped(arguments)) if hasattr(a, "shape")), None)
    if len(getattr(first, "shape", ())) == 4:
        return "images"
    return "text" if "int" in str(getattr(first, "dtype", "")) else "other"


def _attention_mask(*_: Any, attention_mask: Data, **__: Any) -> Data:
    return attention_mask


def _is_raw(data: Any) -> bool:
    if hasattr(data, "shape"):
        is_pixels = len(data.shape) == 3 or (len(data.shape) == 4 and data.shape[-1] == 3)
        return is_pixels and str(data.dtype).endswith("uint8")
    is_list = isinstance(data, Sequence) and len(data) > 0
    return is_list and isinstance(data[0], str | os.PathLike | Image.Image)


def _plain(data: Any) -> Any:
    return np.asarray(as_array(data, "data")) if hasattr(data, "shape") else list(data)


def _is_loader(data: Any) -> bool:
    """A torch data set that can only be iterated inherits a `__getitem__` that raises."""
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _unwrapped(part: Any) -> Any:
    """JAX would not look into a tokenizer's output, and would sort a dict's keys."""
    return list(part.values()) if isinstance(part, Mapping) else part


def _count(part: Any) -> int:
    """The examples in a part: a list of them, an array, or a loader's tuple or dict of those."""
    if isinstance(part, Mapping):
        return _count(next(iter(part.values())))
    is_columns = isinstance(part, _Columns)
    return _count(part[0]) if is_columns else len(part)


class _Columns(tuple):
    """A loader's batch of several parts, such as images and labels."""


def _take(data: Any, rows: np.ndarray) -> Any:
    if isinstance(data, Mapping):
        return {name: _take(value, rows) for name, value in data.items()}
    return data[rows]


def _first_batches(loader: Iterable, rows: int) -> tuple[list, int]:
    """Read once and kept, so that all models see the same examples even if the loader shuffles."""
    items, count = [], 0
    for item in loader:
        if count >= rows:
            warnings.warn(
                f"only the first {rows} examples of the loader are used. Raise rows, or if they "
                "are sorted, give the loader a sample of the data.",
                stacklevel=4,
            )
            break
        is_columns = isinstance(item, tuple | list) and not isinstance(item[0], str | Image.Image)
        items.append(_Columns(item) if is_columns else item)
        count += _count(items[-1])
    return items, count
