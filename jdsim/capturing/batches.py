"""Cut a model's arguments into batches, and join what comes of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import length_hint
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from jdsim.capturing.axes import Layouts
from jdsim.capturing.loader_items import as_call, from_item
from jdsim.capturing.pooling import Pool
from jdsim.capturing.selection import Selector
from jdsim.core.arguments import Data, check_count


class Batch(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    pool_mask: Data

    @property
    def rows(self) -> int:
        """The length of the first array."""
        arrays = list(filter(_has_axes, jax.tree.leaves((self.args, self.kwargs))))
        if not arrays or not len(arrays[0]):
            raise ValueError(
                "the model's arguments hold no array with one row per example. Ask a tokenizer for "
                "arrays, as with return_tensors='pt'."
            )
        return len(arrays[0])

    def take(self, part: slice | np.ndarray) -> "Batch":
        """Those rows of every array that has as many as the first."""
        rows = self.rows
        return jax.tree.map(lambda a: a[part] if _has_axes(a) and len(a) == rows else a, self)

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


class Pass(NamedTuple):
    """What a model made of one batch."""

    output: Any
    layers: dict[str, Any]
    # What made the pass one of training, such as dropout.
    training: tuple[str, ...]
    # Other things to warn of.
    notices: tuple[str, ...] = ()


def _has_axes(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def is_stream(args: tuple) -> bool:
    """Whether the arguments are one source of batches. Lists and dicts are a model's own."""
    return (
        len(args) == 1
        and isinstance(args[0], Iterable)
        and not isinstance(args[0], Sequence | Mapping)
        and not hasattr(args[0], "shape")
    )


def batches(
    model: Any, given: Batch, batch_size: int | None, batch_args: int | None
) -> tuple[Iterator[Batch], int | None]:
    """The batches, and how many there are if that is known."""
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
        calls = (from_item(model, item, batch_args) for item in given.args[0])
        return (_with_mask(_with_call(given, *call)) for call in calls), length_hint(
            given.args[0]
        ) or None

    if batch_args is not None:
        raise ValueError("batch_args is for a data loader or an iterator of batches. Drop it.")
    given = _with_call(given, *as_call(model, given.args))
    rows = given.rows
    if given.pool_mask is not None and not callable(given.pool_mask):
        given = given._replace(pool_mask=_as_mask(given.pool_mask, rows))
    if batch_size is None:
        return iter([_with_mask(given)]), 1
    check_count("batch_size", batch_size)
    starts = range(0, rows, batch_size)
    return (_with_mask(given.take(slice(start, start + batch_size))) for start in starts), len(
        starts
    )


def _with_call(given: Batch, args: tuple, kwargs: dict[str, Any]) -> Batch:
    return given._replace(args=args, kwargs={**given.kwargs, **kwargs})


def _with_mask(batch: Batch) -> Batch:
    if not callable(batch.pool_mask):
        return batch
    mask = batch.pool_mask(*batch.args, **batch.kwargs)
    return batch._replace(pool_mask=_as_mask(mask, batch.rows))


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
        return leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf)

    return jax.tree.map(moved, tree)


def has_unmasked_padding(batch: Batch, pool: Pool) -> bool:
    """Whether a named pool would read positions that the model's own mask calls padding."""
    mask = batch.kwargs.get("attention_mask")
    if (
        batch.pool_mask is not None
        or not isinstance(pool, str)
        or isinstance(mask, jax.core.Tracer)
    ):
        return False
    if len(getattr(mask, "shape", ())) != 2:
        return False
    read = {"first": slice(1), "last": slice(-1, None)}.get(pool, slice(None))
    return not bool((mask[:, read] != 0).all())  # type: ignore[index]


def join(*parts: Shaped[Array | np.ndarray, "_rows ..."]) -> Shaped[Array | np.ndarray, "n ..."]:
    if not all(map(_has_axes, parts)):
        raise ValueError("an output without one row per example cannot be joined across batches.")
    return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)
