"""The confounder that stands for a model's architecture: the mean Gram of untrained copies."""

import contextlib
import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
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
    check_count,
    check_fits,
    check_flags,
    check_positive,
    width,
    working_dtype,
)
from jdsim.core.columns import UNIFORM_COLUMNS, sum_columns
from jdsim.core.data_kinds import LinearFeatures
from jdsim.core.draws import as_key
from jdsim.io.layer_folder import check_writable, write_layers
from jdsim.linalg.decompose import ridged_root
from jdsim.linalg.devices import to_numpy

# Factoring one mean Gram holds this many n×n arrays.
_WORKING_ARRAYS = 4


def baseline(
    model: Any,
    *args: Any,
    key: PRNGKeyArray,
    networks: int = 8,
    randomize: Randomize = untrained,
    out: str | os.PathLike | None = None,
    overwrite: bool = False,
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
        randomize: Makes a random copy from the model and a key. The key also seeds torch, so
            `lambda model, key: MyNet()` will do.
        out: A folder to write the result to, as for `capture`. The work is then kept on disk too.
        overwrite: Replace other layers in `out`, once the baseline is whole.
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
    check_flags(overwrite=overwrite)
    key = as_key(key)
    copies = Copies.of(model, args, randomize, capture_options | {"progress": progress})
    outputs: list[Any] = []

    def layers_of(index: int) -> Mapping[str, Checked]:
        layers = copies.capture(copy_key(key, index), out=scratch and scratch / "copy")
        if capture_options.get("return_output"):
            output, layers = layers
            outputs.append(output)
        return layers

    with _scratch(out, overwrite) as scratch:
        quiet = None if progress else True
        bar = trange(networks, desc="baseline", unit="network", disable=quiet, leave=False)
        factors = _mean_grams(map(layers_of, bar), networks, scratch, max_bytes)
        _warn_useless(factors)
        if out is not None:
            factors = write_layers(
                Path(out).expanduser(), [factors], overwrite=overwrite, kind="baseline"
            )
    return (outputs, factors) if capture_options.get("return_output") else factors


def gram_factor(layer: Checked, name: str) -> Float[np.ndarray, "n columns"]:
    """One copy's part of a baseline, with at most n columns. Its Gram has a trace of 1."""
    return _mean_grams([{name: layer}], 1)[name]


def _mean_grams(
    copies: Iterable[Mapping[str, Checked]],
    networks: int,
    scratch: Path | None = None,
    max_bytes: float = math.inf,
) -> dict[str, Float[np.ndarray, "n columns"]]:
    """For each layer, a factor of its mean Gram over that many copies, which are read in turn."""
    means: dict[str, _MeanGram] = {}
    for layers in copies:
        means = means or _empty_means(layers, networks, scratch, max_bytes)
        if layers.keys() != means.keys():
            raise ValueError(
                f"only some random copies have the layer {min(layers.keys() ^ means.keys())}. "
                "Leave it out of layers."
            )
        for name, mean in means.items():
            mean.add(to_numpy(layers[name]), name)
        # Otherwise they would stay in memory while the next copy runs.
        del layers
    return OrderedDict((name, mean.factor()) for name, mean in means.items())


@contextlib.contextmanager
def _scratch(out: str | os.PathLike | None, overwrite: bool) -> Iterator[Path | None]:
    """A hidden folder inside `out`, which is the disk that the user chose for large data."""
    if out is None:
        yield None
        return
    check_writable(Path(out).expanduser(), overwrite, "baseline")
    with TemporaryDirectory(prefix=".partial-", dir=out, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


class _MeanGram:
    """One layer's mean Gram so far: the copies' features side by side, or the n×n sum itself."""

    def __init__(self, like: Checked, networks: int, file: Path | None) -> None:
        self.is_square = networks * width(like) > len(like)
        self._networks, self._added = networks, 0
        shape, dtype = (len(like), min(len(like), networks * width(like))), working_dtype(like)
        self._values = np.memmap(file, dtype, "w+", shape=shape) if file else np.zeros(shape, dtype)

    def add(self, layer: Checked, name: str) -> None:
        """Scaling is left to NumPy, as JAX would compile it for each width."""
        if self.is_square:
            gram = sum_columns(LinearFeatures(), layer, name, UNIFORM_COLUMNS, pad=True)
            matrix = np.asarray(gram.matrix) if gram.finite else np.full(gram.shape, np.nan)
            self._values += matrix / (self._networks * matrix.trace() or 1)
        else:
            with np.errstate(invalid="ignore"):
                # Subtracting the first row is exact, so a constant layer gives zeros.
                rows = np.subtract(layer, layer[0], dtype=np.float64).reshape(len(layer), -1)
                rows /= abs(rows).max() or 1
                rows -= rows.mean(0)
                share = rows / (np.sqrt(self._networks * np.sum(rows**2)) or 1)
            self._values[:, self._added : self._added + width(layer)] = share
            self._added += width(layer)

    def factor(self) -> Float[np.ndarray, "n columns"]:
        if self.is_square:
            self._values[...] = _root(self._values)
        return self._values


def _empty_means(
    layers: Mapping[str, Checked], networks: int, scratch: Path | None, max_bytes: float
) -> dict[str, _MeanGram]:
    if square := [layer for layer in layers.values() if networks * width(layer) > len(layer)]:
        n, arrays = len(square[0]), _WORKING_ARRAYS + (0 if scratch else len(square))
        needed = arrays * n * n * working_dtype(square[0]).itemsize
        check_fits("baseline", n, needed, max_bytes, "fewer rows, pooled layers or out=")
    return {
        name: _MeanGram(layer, networks, scratch and scratch / str(number))
        for number, (name, layer) in enumerate(layers.items())
    }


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
