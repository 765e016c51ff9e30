"""Cut a model's arguments into batches, and join what comes of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import length_hint
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from jdsim.capturing.axes import Layouts, take_rows
from jdsim.capturing.loader_items import as_call, from_item
from jdsim.capturing.pooling import Pool
from jdsim.capturing.selection import Selector
from jdsim.capturing.words import words_of_encoding
from jdsim.core.arguments import Data, as_array, check_count
from jdsim.linalg.devices import to_numpy

_REMEMBERED_BYTES = 2**30


class Batch(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    pool_mask: Data

    @property
    def rows(self) -> int:
        """The length of the first array."""
        arrays = list(filter(_has_axes, jax.tree.leaves((self.args, self.kwargs))))
        if (patches := self.packed_patches) is not None:
            arrays = [a for a in arrays if len(a) != patches.sum()] or arrays
        if not arrays or not len(arrays[0]):
            raise ValueError(
                "the model's arguments hold no array with one row per example. Ask a tokenizer for "
                "arrays, as with return_tensors='pt'."
            )
        return len(arrays[0])

    @property
    def packed_patches(self) -> np.ndarray | None:
        """How many patches each image has, if they all lie along one axis, as in Qwen2-VL."""
        grid: Any = self.kwargs.get("grid_thw", self.kwargs.get("image_grid_thw"))
        return np.prod(grid.tolist(), axis=1) if hasattr(grid, "detach") else None

    @property
    def image_shape(self) -> tuple[int, ...]:
        """That of the first array with four axes, or else empty."""
        arrays = filter(_has_axes, jax.tree.leaves((self.args, self.kwargs)))
        return next((tuple(a.shape) for a in arrays if len(a.shape) == 4), ())

    def take(self, part: slice | np.ndarray) -> "Batch":
        """Those rows of every array that has as many as the first, and their packed patches."""
        parts = {self.rows: part}
        if (patches := self.packed_patches) is not None and len(patches) == self.rows:
            each = np.split(np.arange(patches.sum()), patches.cumsum()[:-1])
            parts[patches.sum()] = np.concatenate([each[i] for i in np.arange(self.rows)[part]])
        return jax.tree.map(
            lambda a: take_rows(a, parts[len(a)]) if _has_axes(a) and len(a) in parts else a, self
        )

    def with_other_rows(self) -> "Batch":
        return self.take(np.arange(other_rows(self.rows)) % self.rows)


def other_rows(rows: int) -> int:
    """A small number of examples that is not `rows`. Batch norm needs two."""
    return 3 if rows == 2 else 2


class Wanted(NamedTuple):
    """What one capture asks of each pass."""

    selectors: tuple[Selector, ...]
    layouts: Layouts
    pool: Pool
    return_output: bool
    update_state: bool
    grid: tuple[int, ...] | None = None
    # Keep one array of each call, and not, say, its attention maps.
    main_output: bool = False
    # Whether the model's `attention_mask` stands in for a missing `pool_mask`.
    own_mask: bool = True
    # Whether each example's first token is left out of the pooling, unless it has no other.
    skips_first: bool = False


class Pass(NamedTuple):
    """What a model made of one batch."""

    output: Any
    layers: dict[str, Any]
    # The real positions of each layer, or None for one without padding.
    masks: Mapping[str, Any]
    # Things to warn of.
    notices: tuple[str, ...] = ()


def _has_axes(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


class Remembered:
    """A source of batches that is read only once, as long as all of them fit in memory."""

    def __init__(self, read: Callable[[], Iterable], length: int = 0) -> None:
        self._read, self._length = read, length
        self._items: list | None = None

    def __length_hint__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator:
        if self._items is not None:
            yield from self._items
            return
        items: list = []
        size = 0
        for item in self._read():
            size += _bytes(item)
            items = [*items, item] if size <= _REMEMBERED_BYTES else []
            yield item
        self._items = items or None


def replayed(made: list[Batch]) -> Remembered:
    """Ready batches as a source of them. A list itself would be a model's argument."""
    return Remembered(lambda: made, len(made))


def _bytes(item: Any) -> int:
    """JAX would not look into a tokenizer's output."""
    if isinstance(item, Mapping | tuple | list):
        return sum(map(_bytes, item.values() if isinstance(item, Mapping) else item))
    return getattr(item, "nbytes", 0)


def is_stream(args: tuple) -> bool:
    """Whether the arguments are one source of batches. Lists and dicts are a model's own."""
    return (
        len(args) == 1
        and isinstance(args[0], Iterable)
        and not isinstance(args[0], Sequence | Mapping)
        and not hasattr(args[0], "shape")
    )


def batches(
    model: Any, given: Batch, batch_size: int | None, batch_args: int | None, pool: Pool = None
) -> tuple[Iterator[Batch], int | None]:
    """The batches, and how many there are if that is known. A stream may yield them ready-made."""

    def prepared(item: Any) -> Batch:
        if isinstance(item, Batch):
            return item
        batch = with_mask(_with_call(given, *from_item(model, item, batch_args)))
        return _with_words(batch, item) if pool == "words" else batch

    if is_stream(given.args):
        if batch_size is not None:
            raise ValueError("batch_size cuts up arrays, but these are batches already. Drop it.")
        if given.pool_mask is not None and not callable(given.pool_mask):
            raise TypeError(
                "with an iterator of batches, pool_mask must be a function of the model's "
                "arguments, such as `lambda ids, mask: mask`."
            )
        if batch_args is not None:
            check_count("batch_args", batch_args)
        return map(prepared, given.args[0]), length_hint(given.args[0]) or None

    if batch_args is not None:
        raise ValueError("batch_args is for a data loader or an iterator of batches. Drop it.")
    args, given = given.args, _with_call(given, *as_call(model, given.args))
    rows = given.rows
    if given.pool_mask is not None and not callable(given.pool_mask):
        given = given._replace(pool_mask=_as_mask(given.pool_mask, rows))
    if pool == "words":
        given = _with_words(with_mask(given), args)
    if batch_size is None:
        return iter([with_mask(given)]), 1
    check_count("batch_size", batch_size)
    starts = range(0, rows, batch_size)
    parts = (given.take(slice(start, start + batch_size)) for start in starts)
    return map(with_mask, parts), len(starts)


def _with_call(given: Batch, args: tuple, kwargs: dict[str, Any]) -> Batch:
    return given._replace(args=args, kwargs={**given.kwargs, **kwargs})


def with_mask(batch: Batch) -> Batch:
    if not callable(batch.pool_mask):
        return batch
    mask = batch.pool_mask(*batch.args, **batch.kwargs)
    return batch._replace(pool_mask=_as_mask(mask, batch.rows))


def _with_words(batch: Batch, item: Any) -> Batch:
    """With each token's word as the mask. `item` may be or begin with a tokenizer's output."""
    first = item[0] if isinstance(item, tuple | list) and item else item
    mask = None if batch.pool_mask is None else to_numpy(as_array(batch.pool_mask, "pool_mask"))
    if (encodings := getattr(first, "encodings", None)) and (mask is None or mask.max() <= 1):
        words = np.array([words_of_encoding(one) for one in encodings])
        mask = words if mask is None else words * mask
    if mask is None or mask.dtype == bool or mask.min() < 0 or mask.max() > mask.shape[1]:
        raise ValueError(
            "pool='words' needs each token's word. Pass a transformers tokenizer's output as it "
            "is, or a pool_mask that numbers the words of each example from 1, with 0 for padding "
            "and special tokens."
        )
    return batch._replace(pool_mask=mask.astype(np.int32))


def _as_mask(mask: Data, rows: int) -> Data:
    mask = mask if hasattr(mask, "shape") else np.asarray(mask)
    if len(mask.shape) < 2 or len(mask) != rows:
        raise ValueError(
            f"pool_mask has shape {tuple(mask.shape)}, but needs a row of positions for each of "
            f"the {rows} examples."
        )
    return mask


def check_alike(first: Mapping[str, tuple], layers: Mapping[str, Any]) -> None:
    """`first` holds the shape of a row of each layer in the first batch."""
    if differing := sorted(first.keys() ^ layers.keys()):
        raise ValueError(
            f"{differing[0]} has one row per example in some batches only. Leave it out of layers."
        )
    for name, shape in first.items():
        if layers[name].shape[1:] != shape:
            raise ValueError(
                f"the rows of {name} have shape {shape} in one batch and "
                f"{layers[name].shape[1:]} in another. Pool them, or pad the batches alike."
            )


def to_host(tree: Any) -> Any:
    """Frees the device for the next batch, unless the values are being traced.

    What is neither an array nor a number, such as a decoder's cache, cannot be joined, and is lost.
    """

    def moved(leaf: Any) -> Any:
        if not hasattr(leaf, "shape") and not np.isscalar(leaf):
            return None
        return leaf if isinstance(leaf, jax.core.Tracer) else to_numpy(leaf)

    return jax.tree.map(moved, tree)


def join(*parts: Shaped[Array | np.ndarray, "_rows ..."]) -> Shaped[Array | np.ndarray, "n ..."]:
    if not all(map(_has_axes, parts)):
        raise ValueError("an output without one row per example cannot be joined across batches.")
    return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)
