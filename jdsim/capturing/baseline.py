"""The confounder that stands for a model's architecture: the mean Gram of untrained copies."""

import contextlib
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm.auto import trange

from jdsim.capturing.copy_layers import Copies, Randomize, copy_key
from jdsim.capturing.random_copies import untrained
from jdsim.core.arguments import (
    DEFAULT_MAX_BYTES,
    Checked,
    as_matrix,
    check_count,
    check_fits,
    check_positive,
    width,
    working_dtype,
)
from jdsim.core.columns import sum_columns
from jdsim.core.data_kinds import LinearFeatures
from jdsim.core.draws import as_key
from jdsim.linalg.column_sums import ColumnSum
from jdsim.linalg.decompose import ridged_root
from jdsim.linalg.guards import divide_or_zero
from jdsim.linalg.normalize import unit_centered
from jdsim.storage.layer_folder import check_writable, write_layers
from jdsim.storage.sources import Source, stand_in, to_disk

# Factoring one mean Gram holds this many n×n arrays.
_WORKING_ARRAYS = 4


def baseline(
    model: Any,
    *args: Any,
    key: PRNGKeyArray,
    networks: int = 8,
    randomize: Randomize = untrained,
    out: str | os.PathLike | None = None,
    progress: bool = True,
    max_bytes: float = DEFAULT_MAX_BYTES,
    **capture_options: Any,
) -> Any:
    """What a model's architecture makes of the examples before any training, as a confounder.

    Returns `{layer: Z}`, to pass as `inputs` or `inputs_y`. ZZᵀ is the mean over random copies of
    the layer's centred Gram, each scaled to a trace of 1. Z holds the copies' features side by
    side if that takes at most n columns, and is n×n otherwise. Two untrained networks still score
    above 0 against it: `jdsim.models.random_network_scores` says how far.

    It costs one pass over the data for each copy, and one copy is alive at a time. A layer that is
    constant in every copy gives zeros, which remove nothing, and NaN or inf in any gives NaN.

    Args:
        model: As for `capture`.
        *args: As for `capture`. A source of batches, such as a data loader, must give the
            same examples in the same order each time.
        key: Draws the copies. They are never those of `random_network_scores` with the same key.
        networks: How many copies. More lower the scores of untrained pairs.
        randomize: Makes a random copy from the model and a key.
        out: A folder to write the result to, as for `capture`. The work is then kept on disk too.
        progress: Show progress bars if standard error is a terminal.
        max_bytes: Refuse n×n arrays that would need more than this.
        **capture_options: Those that the model's own layers were captured with. With
            `return_output`, the result is a list of the copies' outputs, and the baseline.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(8, 4, rngs=rngs), nnx.relu, nnx.Linear(4, 9, rngs=rngs))
    >>> x = jax.random.normal(jax.random.key(0), (50, 8))
    >>> {name: z.shape for name, z in baseline(model, x, key=jax.random.key(1)).items()}
    {'layers.0': (50, 32), 'layers.2': (50, 50)}
    """
    check_count("networks", networks)
    check_positive("max_bytes", max_bytes)
    key = as_key(key)
    copies = Copies(model, args, randomize, capture_options | {"progress": progress})
    means: dict[str, _MeanGram] = {}
    outputs = []
    with _scratch(out) as scratch:
        quiet = None if progress else True
        for index in trange(networks, desc="baseline", unit="network", disable=quiet, leave=False):
            layers = copies.capture(copy_key(key, index), out=scratch and scratch / "copy")
            if capture_options.get("return_output"):
                output, layers = layers
                outputs.append(output)
            means = means or _empty_means(layers, networks, scratch, max_bytes)
            if layers.keys() != means.keys():
                raise ValueError(
                    f"only some random copies have the layer {min(layers.keys() ^ means.keys())}. "
                    "Leave it out of layers."
                )
            for name, mean in means.items():
                mean.add(layers.pop(name), name)
        factors = OrderedDict((name, mean.factor()) for name, mean in means.items())
        _warn_useless(factors)
        result = factors if out is None else write_layers(Path(out), [factors])
    return (outputs, result) if capture_options.get("return_output") else result


class Baselines:
    """The baselines of any subset of some copies. Each copy's Gram is formed only once."""

    def __init__(self, copies: Sequence[Mapping[str, Checked]], scratch: Path) -> None:
        self.copies, self._scratch = copies, scratch
        self._grams: dict[tuple[int, str], Callable[[], ColumnSum]] = {}

    def without(self, *left_out: int) -> dict[str, Source]:
        """A layer's baseline is made when a sweep reads it, so that only one is in memory."""
        kept = [index for index in range(len(self.copies)) if index not in left_out]
        return {
            name: Source(
                f"the baseline of {name}",
                partial(self._factor, kept, name),
                stand_in(_shape(layer, len(kept)), working_dtype(layer)),
            )
            for name, layer in self.copies[0].items()
        }

    def _factor(self, kept: list[int], name: str) -> Float[np.ndarray, "n columns"]:
        mean = _MeanGram(self.copies[0][name], len(kept), None)
        for index in kept:
            mean.add(self._gram(index, name) if mean.is_square else self.copies[index][name], name)
        return mean.factor()

    def _gram(self, index: int, name: str) -> ColumnSum:
        if (index, name) not in self._grams:
            gram = sum_columns(LinearFeatures(), self.copies[index][name], name)
            self._grams[index, name] = to_disk(jax.device_get(gram), self._scratch)
        return self._grams[index, name]()


@contextlib.contextmanager
def _scratch(out: str | os.PathLike | None) -> Iterator[Path | None]:
    """A hidden folder inside `out`, which is the disk that the user chose for large data."""
    if out is None:
        yield None
        return
    check_writable(Path(out))
    with TemporaryDirectory(prefix=".partial-", dir=out, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class _MeanGram:
    """One layer's mean Gram so far: the copies' features side by side, or the n×n sum itself."""

    def __init__(self, like: Checked, networks: int, file: Path | None) -> None:
        self.is_square = networks * width(like) > len(like)
        self._networks, self._added = networks, 0
        shape, dtype = _shape(like, networks), working_dtype(like)
        self._values = np.memmap(file, dtype, "w+", shape=shape) if file else np.zeros(shape, dtype)

    def add(self, layer: Checked | ColumnSum, name: str) -> None:
        kind = LinearFeatures()
        if isinstance(layer, ColumnSum):
            self._values += np.asarray(_share_of_gram(layer, self._networks))
        elif self.is_square:
            self.add(sum_columns(kind, layer, name), name)
        else:
            share = _share_of_factor(kind.for_device(layer, name), self._networks)
            self._values[:, self._added : self._added + width(layer)] = share
            self._added += width(layer)

    def factor(self) -> Float[np.ndarray, "n columns"]:
        if self.is_square:
            self._values[...] = _root(self._values)
        return self._values


def _shape(layer: Checked, networks: int) -> tuple[int, int]:
    return len(layer), min(len(layer), networks * width(layer))


def _empty_means(
    layers: dict[str, Checked], networks: int, scratch: Path | None, max_bytes: float
) -> dict[str, _MeanGram]:
    if square := [layer for layer in layers.values() if networks * width(layer) > len(layer)]:
        n, arrays = len(square[0]), _WORKING_ARRAYS + (0 if scratch else len(square))
        needed = arrays * n * n * working_dtype(square[0]).itemsize
        check_fits("baseline", n, needed, max_bytes, "fewer rows, pooled layers or out=")
    return {
        name: _MeanGram(layer, networks, scratch and scratch / str(number))
        for number, (name, layer) in enumerate(layers.items())
    }


@partial(jax.jit, static_argnums=1)
def _share_of_factor(layer: Checked, networks: int) -> Float[Array, "n p"]:
    unit, finite = unit_centered(as_matrix(layer))
    return jnp.where(finite, unit / networks**0.5, jnp.nan)


@jax.jit
def _share_of_gram(gram: ColumnSum, networks: int) -> Float[Array, "n n"]:
    share = divide_or_zero(gram.matrix, networks * jnp.trace(gram.matrix))
    return jnp.where(gram.finite, share, jnp.nan)


@jax.jit
def _root(gram: Float[Array, "n n"]) -> Float[Array, "n n"]:
    # The ridge that lets Cholesky finish must not turn a zero row into a direction of its own.
    return jnp.where(jnp.diagonal(gram)[:, None] == 0, 0, ridged_root(gram))


def _warn_useless(factors: dict[str, np.ndarray]) -> None:
    if constant := [name for name, z in factors.items() if not z.any()]:
        warnings.warn(
            f"the baseline removes nothing from {', '.join(constant)}: such a layer is constant "
            "in every random copy, as a branch that starts at zero is. Choose the block around it.",
            RuntimeWarning,
            stacklevel=3,
        )
    if broken := [name for name, z in factors.items() if np.isnan(z.sum())]:
        warnings.warn(
            f"the baseline is NaN for {', '.join(broken)}: a random copy gave NaN or inf there.",
            RuntimeWarning,
            stacklevel=3,
        )
