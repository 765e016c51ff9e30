"""The examples of a comparison, in whatever form the user has them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from jaxtyping import Int
from PIL import Image

from jdsim.capturing.axes import take_rows
from jdsim.capturing.batches import Batch, batches
from jdsim.capturing.loader_items import check_not_shuffled
from jdsim.comparing.examples import Examples, holds_examples, read_examples, sample_rows
from jdsim.comparing.tables import Column, is_table
from jdsim.core.arguments import Data, as_array, check_count
from jdsim.linalg.devices import to_numpy

Preprocess = Callable[[Any], Any]

ROWS = 500
BATCH_SIZE = 32
_LOADER_SETTINGS = "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"


class UserData:
    """At most `rows` examples, cut into parts of `batch_size`. A loader keeps its own batches.

    They come from all over the data, and are the same from a DataLoader as from an array.
    """

    def __init__(
        self,
        data: Any,
        rows: int = ROWS,
        batch_size: int | None = None,
        column: Column = None,
        seed: int = 0,
    ) -> None:
        check_count("rows", rows)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        self.data, self.batch_size, self._seed = data, batch_size, seed
        is_path = isinstance(data, str | os.PathLike)
        self.description = str(data) if is_path else type(data).__name__
        # Images, text or sound, which a published model knows how to preprocess.
        self.examples: Examples | None = None
        self._loaded: list | None = None
        if isinstance(data, Mapping) and any(map(is_table, data.values())):
            raise ValueError(f"the data has several splits. Pass one, as data[{min(data)!r}].")
        if _is_loader(data) and hasattr(data, "with_format"):
            raise TypeError(
                "data is a streaming data set, which cannot be sampled. Pass some of it, as "
                "datasets.Dataset.from_list(list(data.shuffle(seed=0).take(500)))."
            )
        if holds_examples(data, column):
            self.examples = read_examples(data, rows, column=column, seed=seed)
            self.available = self.examples.available
            if self.examples.column is not None:
                self.description += f", column {self.examples.column}"
        elif hasattr(data, "__getitem__") and hasattr(data, "__len__") and not _is_loader(data):
            self.available = _count(data) if isinstance(data, Mapping) else len(data)
        elif isinstance(data, Iterable):
            self._loaded, self.available = _sampled_batches(data, rows, seed)
        else:
            raise TypeError(
                f"data is a {type(data).__name__}, but must be a path, an array, a list of "
                "examples or a data loader."
            )
        self.count = min(rows, self.available)

    @property
    def numbers(self) -> Int[np.ndarray, " examples"]:
        return sample_rows(self.available, self.count, self._seed)

    @property
    def is_loader(self) -> bool:
        return self._loaded is not None

    @property
    def has_images(self) -> bool:
        return self.examples is not None and self.examples.kind == "images"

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
        gaps = [one.examples.gaps if one.examples else () for one in (self, other)]
        labels = [
            a.index for a in (self.data, data) if isinstance(a, pandas.DataFrame | pandas.Series)
        ]
        if self.available != other.available:
            cause = f"they give {self.available} and {other.available} examples"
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
        size = self.batch_size or BATCH_SIZE
        for start in range(0, self.count, size):
            part = range(self.count)[start : start + size]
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
        found = []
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
            found.append(batch)
        return found

    def for_rows(self, confounder: Data, name: str, groups: np.ndarray | None) -> np.ndarray:
        """A confounder of all the data, on the rows of the layers."""
        array = to_numpy(as_array(confounder, name))
        if array.shape[:1] != (self.available,):
            raise ValueError(
                f"{name} has shape {array.shape}, but needs a row for each of the {self.available} "
                "examples in the data, in their order."
            )
        return array[self.numbers if groups is None else self.numbers[groups]]


def _is_loader(data: Any) -> bool:
    """A torch data set that can only be iterated inherits a `__getitem__` that raises."""
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _count(part: Any) -> int:
    """The examples in a part: a list of them, an array, or a loader's tuple or dict of those."""
    if isinstance(part, Mapping):
        return _count(next(iter(part.values())))
    is_columns = isinstance(part, _BatchParts)
    return _count(part[0]) if is_columns else len(part)


class _BatchParts(tuple):
    """A loader's batch of several parts, such as images and labels."""


def _take(data: Any, rows: np.ndarray) -> Any:
    if isinstance(data, Mapping):
        return {name: _take(value, rows) for name, value in data.items()}
    return take_rows(data, rows)


def _sampled_batches(loader: Any, rows: int, seed: int) -> tuple[list, int]:
    """The batches of the chosen examples, and how many there were to choose from.

    They are read once and kept, so that all models see the same even if the loader shuffles.
    """
    available = None
    is_indexed = getattr(loader, "batch_sampler", None) is not None
    # A subclass may do more to each batch than its `collate_fn` does.
    if (
        is_indexed
        and type(loader).__module__.startswith("torch.")
        and not _is_loader(loader.dataset)
    ):
        indices = list(loader.batch_sampler)
        order, size = [i for part in indices for i in part], max(map(len, indices), default=1)
        if (available := len(order)) > rows:
            chosen = [order[number] for number in sample_rows(available, rows, seed)]
            indices = [chosen[start : start + size] for start in range(0, rows, size)]
        kept = {name: getattr(loader, name) for name in _LOADER_SETTINGS}
        loader = type(loader)(loader.dataset, batch_sampler=indices, **kept)
    items, count = [], 0
    for item in loader:
        is_columns = isinstance(item, tuple | list) and not isinstance(item[0], str | Image.Image)
        items.append(_BatchParts(item) if is_columns else item)
        if (count := count + _count(items[-1])) > rows:
            raise ValueError(
                f"the data has more than rows={rows} examples, and a stream of batches cannot be "
                "sampled. Raise rows, or pass a torch DataLoader, an array or a list of examples. "
                "If it is in a random order, cut it short with itertools.islice."
            )
    return items, available or count
