"""The examples of a comparison, in whatever form the user has them."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas
from jaxtyping import Int
from PIL import Image

from jdsim.capturing.axes import take_rows
from jdsim.capturing.batches import Batch, batches
from jdsim.capturing.loader_items import check_not_shuffled
from jdsim.comparing.examples import Examples, holds_examples, read_examples, sample_rows
from jdsim.comparing.tables import is_table
from jdsim.comparing.text_tables import Column
from jdsim.core.arguments import Data, as_array, check_count
from jdsim.linalg.devices import to_numpy
from jdsim.sweeps.sources import digest

Preprocess = Callable[[Any], Any]

ROWS = 500
BATCH_SIZE = 32


class UserData:
    """At most `rows` examples, cut into parts of `batch_size`. A loader keeps its own batches.

    They come from all over the data. Only a loader gives its first, as it would have to decode all
    the others to skip them.
    """

    def __init__(
        self,
        data: Any,
        rows: int = ROWS,
        batch_size: int = BATCH_SIZE,
        column: Column = None,
        seed: int = 0,
    ) -> None:
        check_count("rows", rows)
        check_count("batch_size", batch_size)
        self.data, self.batch_size, self._seed = data, batch_size, seed
        is_path = isinstance(data, str | os.PathLike)
        self.description = str(data) if is_path else type(data).__name__
        # Images, text or sound, which a published model knows how to preprocess.
        self.examples: Examples | None = None
        self._loaded: list | None = None
        if isinstance(data, Mapping) and any(map(is_table, data.values())):
            raise ValueError(f"the data has several splits. Pass one, as data[{min(data)!r}].")
        if holds_examples(data, column):
            self.examples = read_examples(data, rows, column=column, seed=seed)
            self.available = self.examples.available
            if self.examples.column is not None:
                self.description += f", column {self.examples.column}"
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
        available = self.count if self._loaded else self.available
        return sample_rows(available, self.count, self._seed)

    def paired(self, data: Any, rows: int, column: Column, default_column: Column) -> "UserData":
        """The second model's own examples, which must be the same rows of their data."""
        data = self.data if data is None else data
        if column is None and is_table(Path(data) if isinstance(data, str) else data):
            column = default_column
        for one in (self.data, data):
            check_not_shuffled(one)
        try:
            other = UserData(data, rows, self.batch_size, column, self._seed)
        except ValueError as error:
            raise ValueError(f"for data_y and column_y: {error}") from None
        sizes = [
            one.count if self._loaded and other._loaded else one.available for one in (self, other)
        ]
        gaps = [one.examples.gaps if one.examples else () for one in (self, other)]
        labels = [
            a.index for a in (self.data, data) if isinstance(a, pandas.DataFrame | pandas.Series)
        ]
        if sizes[0] != sizes[1] or not np.array_equal(self.numbers, other.numbers):
            cause = f"they give {sizes[0]} and {sizes[1]} examples"
            cause += ", and a loader gives only its first" * bool(self._loaded or other._loaded)
        elif all(gaps) and gaps[0] != gaps[1]:
            cause = "they have empty lines in different places. Remove those rows from both"
        elif labels[1:] and labels[0].isin(labels[1]).all() and not labels[0].equals(labels[1]):
            cause = "their indexes are in different orders. Sort both, or reset them"
        else:
            return other
        raise ValueError(
            f"{self.description} and {other.description} must match row for row, but {cause}."
        )

    @property
    def is_arguments(self) -> bool:
        """Whether a model could take the parts as they are."""
        if self.examples:
            # An array of pixels is both. A table or a column of it also has a shape.
            return len(getattr(self.data, "shape", ())) > 2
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
        self, model: Any, preprocess: Preprocess | None, pool: Any, pool_mask: Any, args: int | None
    ) -> list[Batch]:
        """The model's arguments. They are kept, so that each example is preprocessed only once."""
        found, left = [], self.count
        for part in self.parts():
            item = preprocess(part) if preprocess else part
            # All that `preprocess` returns is meant for the model, while a loader may add labels.
            count = len(item) if preprocess and isinstance(item, tuple | list) else args
            (batch,) = batches(
                model, Batch((iter([item]),), {}, pool_mask or None), None, count, pool
            )[0]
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
        array = to_numpy(as_array(confounder, name))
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
    arrays = (to_numpy(as_array(a, "a batch")) if hasattr(a, "shape") else a for a in leaves)
    parts = (digest(a) if isinstance(a, np.ndarray) else repr(a) for a in arrays)
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def main_array(arguments: Any) -> Any:
    """The pixels, tokens or features among a model's arguments: the largest array but for masks."""
    if isinstance(arguments, Batch):
        arguments = arguments.args, arguments.kwargs
    if isinstance(arguments, Mapping):
        arguments = [value for name, value in arguments.items() if "mask" not in str(name)]
    if not isinstance(arguments, tuple | list):
        return arguments if hasattr(arguments, "shape") else np.zeros(0)
    return max(map(main_array, arguments), key=lambda a: math.prod(a.shape), default=np.zeros(0))


def kind_of(arguments: Any) -> str:
    """Images have four axes, and text is whole numbers."""
    array = main_array(arguments)
    return "images" if len(array.shape) == 4 else "text" if "int" in str(array.dtype) else "other"


def _is_loader(data: Any) -> bool:
    """A torch data set that can only be iterated inherits a `__getitem__` that raises."""
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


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
    return take_rows(data, rows)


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
