"""Cut a model's arguments into batches, and join what comes of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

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
            raise ValueError("the model's arguments hold no array with one row per example.")
        return len(arrays[0])


class Pass(NamedTuple):
    """What a model made of one batch."""

    output: Any
    layers: dict[str, Any]
    # What made the pass one of training, such as dropout.
    training: tuple[str, ...]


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


def batches(given: Batch, batch_size: int | None) -> tuple[Iterator[Batch], int | None]:
    """The batches, and their total of rows if that is known."""
    if is_stream(given.args):
        if batch_size is not None:
            raise ValueError("batch_size cuts up arrays, but these are batches already. Drop it.")
        if given.pool_mask is not None and not callable(given.pool_mask):
            raise TypeError(
                "with an iterator of batches, pool_mask must be a function of the model's "
                "arguments, such as `lambda ids, mask: mask`."
            )
        return (_with_mask(_from_item(item, given)) for item in given.args[0]), None

    rows = given.rows
    if given.pool_mask is not None and not callable(given.pool_mask):
        given = given._replace(pool_mask=_as_mask(given.pool_mask, rows))
    if batch_size is None:
        return iter([_with_mask(given)]), rows
    check_count("batch_size", batch_size)

    def cut(start: int) -> Batch:
        part = slice(start, start + batch_size)
        return jax.tree.map(lambda a: a[part] if _has_axes(a) and len(a) == rows else a, given)

    return (_with_mask(cut(start)) for start in range(0, rows, batch_size)), rows


def _from_item(item: Any, given: Batch) -> Batch:
    if isinstance(item, Mapping):
        return given._replace(args=(), kwargs={**given.kwargs, **item})
    return given._replace(args=tuple(item) if isinstance(item, tuple | list) else (item,))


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
    """Frees the device for the next batch, unless the values are being traced."""
    return jax.tree.map(lambda a: a if isinstance(a, jax.core.Tracer) else np.asarray(a), tree)


def join(*parts: Shaped[Array | np.ndarray, "_rows ..."]) -> Shaped[Array | np.ndarray, "n ..."]:
    if not all(map(_has_axes, parts)):
        raise ValueError("an output without one row per example cannot be joined across batches.")
    return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts)
