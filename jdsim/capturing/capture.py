"""The layers of any model, as named arrays."""

import itertools
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int
from tqdm.auto import tqdm

from jdsim.capturing.axes import as_layouts
from jdsim.capturing.batches import (
    Batch,
    Pass,
    Wanted,
    batches,
    check_alike,
    is_stream,
    join,
    to_host,
)
from jdsim.capturing.libraries import is_torch
from jdsim.capturing.loader_items import check_not_shuffled
from jdsim.capturing.pooling import SEVERAL_ROWS, Pool, check_pool, real_rows
from jdsim.capturing.selection import as_selectors
from jdsim.capturing.standardizing import as_floats, standardize_in_place, standardized
from jdsim.core.arguments import Data, check_flags
from jdsim.io.layer_folder import grouped, write_layers

Out = str | os.PathLike | Callable[[float], Path | None] | None


def capture(
    model: Any,
    *args: Any,
    layers: str | type | Iterable[str | type] | None = None,
    pool: Pool = None,
    pool_mask: Data = None,
    grid: Sequence[int] | None = None,
    axes: str | Mapping[str, str] | None = None,
    standardize: bool = False,
    model_kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    batch_args: int | None = None,
    out: str | os.PathLike | None = None,
    overwrite: bool = False,
    return_output: bool = False,
    update_state: bool = False,
    progress: bool = True,
) -> Any:
    """Run `model(*args)`, and return `{name: array}` for its layers in the order of execution.

    A name is a module's dotted path. A module that runs several times, as under a scan, gives
    `name#0`, `name#1`, and so on. A tuple or dict output gives `name:0` or `name:key`, a method
    `name:encode`, and a value that Flax sows `name.key`. Arrays without one row per example are
    left out. The model runs in evaluation mode, and stays as it was. A layer that is random even
    so, or that depends on the other examples in its batch, is refused.

    For Flax the pass is compiled, and works under `jit`, `grad` and `vmap`. A PyTorch model first
    runs on a few examples, which shows where each output has its axes, and then stops after the
    last wanted layer. Float32 runs in full, not as a GPU's TF32, unless you have set your library's
    precision for matrix products.

    Args:
        model: A Flax NNX module, a bound Linen module, or a PyTorch module.
        *args: The model's arguments with the examples on their first axis, a tokenizer's output, or
            one iterator (or data loader) of batches. A batch is an array, a tuple of arguments,
            or a dict of keyword arguments. Labels in a batch are left out: see `batch_args`.
        layers: Names, glob patterns or module types. By default, every module. A pattern does not
            look inside what it has matched, so `"block*"` gives just the blocks. `"block*:1"`
            gives one part of each, and `"block*:input"` the first array that each is given.
        pool: `"mean"` over positions or tokens, the `"first"` or `"last"` real one, or `"patches"`
            for the mean without class and register tokens. `"tokens"` gives a row for each real
            token, `"words"` one for each word between spaces, and `"positions"` one for each cell
            of `grid`. Such rows carry their example as `.groups`, which the statistics read. All
            these leave a matrix as it is. Or a function of a module's output with the examples
            first, and of the mask too. Padding that is not pooled becomes 0.
        pool_mask: Which positions are not padding, of shape (n, tokens). By default the model's
            `attention_mask`, and with `False` all. With an iterator, a function from a batch's
            arguments to that array. For `"words"` it numbers each token's word from 1, and is not
            needed with the output of a transformers tokenizer.
        grid: For `"positions"`, the cells down and across, such as `(7, 7)`. Each is the mean of
            the part of a feature map, or of the patch tokens, that it covers.
        axes: The layout of outputs whose axes cannot be told, as text such as `"BCHW"` or `"TBC"`:
            B is the examples, C the channels and T the tokens. Or a mapping from names or patterns
            to layouts.
        standardize: After pooling, give every feature mean 0 and variance 1 over all rows, whatever
            the batches. A constant feature becomes 0. Language models need it, as a few huge
            features otherwise rule their scores.
        model_kwargs: Keyword arguments for the model.
        batch_size: Run this many rows at a time, and gather the layers in NumPy arrays. Every
            array with as many rows as the first is cut up.
        batch_args: How many leading parts of a loader's tuples are the model's arguments. By
            default the model's signature decides, and it is an error if labels could be meant.
        out: A folder to write the layers to, which come back as memory maps. It must be new or
            empty, or hold the same capture.
        overwrite: Replace other layers in `out`, once the new ones are whole.
        return_output: Return `(output, layers)`, both from the one pass. In batches, parts of
            the output that are not arrays, such as a cache, become None.
        update_state: Run the model as a plain call would: in its own mode, random or not, and
            updating its batch statistics and random state. For a training step in Flax. For one in
            PyTorch, `jdsim.torch.capture` keeps the gradients.
        progress: Show a progress bar over batches if standard error is a terminal.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.Linear(8, 2, rngs=rngs))
    >>> layers = capture(model, np.ones((10, 6, 6, 3)), pool="mean")
    >>> {name: layer.shape for name, layer in layers.items()}
    {'layers.0': (10, 8), 'layers.1': (10, 2)}
    """
    given = locals()
    return Capturer(*args, **{name: given[name] for name in OPTIONS})(model, out, overwrite)


# The options that decide a pass, with their defaults.
OPTIONS = {k: v for k, v in (capture.__kwdefaults__ or {}).items() if k not in ("out", "overwrite")}
_INTERNAL_OPTIONS = {"main_output": False, "skips_first": False, "order": None}


class Capturer:
    """`capture` with its examples and options fixed, to run on a model and on its copies.

    What a trial pass shows of one of them serves all. It has three further options. `main_output`
    keeps one array of each module, or asks which. `skips_first` leaves each example's first token
    out of a PyTorch model's pooling. `order` holds the numbers of examples that come in another
    order, which the rows are put back from.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        if unknown := options.keys() - OPTIONS.keys() - _INTERNAL_OPTIONS.keys():
            raise TypeError(f"capture has no option {min(unknown)!r}.")
        self.args = args
        self.options: dict[str, Any] = OPTIONS | _INTERNAL_OPTIONS | options
        own = SimpleNamespace(**self.options)
        check_pool(own.pool, own.grid)
        check_flags(standardize=own.standardize)
        self._wanted = Wanted(
            as_selectors(own.layers),
            as_layouts(own.axes),
            own.pool,
            own.return_output,
            own.update_state,
            grid=None if own.grid is None else tuple(own.grid),
            main_output=own.main_output,
            own_mask=own.pool_mask is None,
            skips_first=own.skips_first,
        )
        pool_mask = None if own.pool_mask is False else own.pool_mask
        self._given = Batch(args, dict(own.model_kwargs or {}), pool_mask)
        self._cutting = own.batch_size, own.batch_args
        self._is_batched = own.batch_size is not None or is_stream(args)
        self._standardize, self._progress = own.standardize, own.progress
        self._order = None if own.order is None else np.asarray(own.order)
        self._plans: dict = {}
        # After a pass with a pool that gives several rows for each example: each row's example.
        self.groups: Int[np.ndarray, " rows"] | None = None

    def changed(self, *args: Any, **options: Any) -> "Capturer":
        """The same on other examples, if any are given, or with other options."""
        return Capturer(*(args or self.args), **self.options | options)

    def __call__(self, model: Any, out: Out = None, overwrite: bool = True) -> Any:
        """`out` may be a function from the bytes of one example's layers to a folder or None."""
        check_flags(overwrite=overwrite)
        record = _Record()
        passes: Iterator[dict[str, Any]] = self._passes(model, record)
        if callable(out):
            passes = itertools.chain([first := next(passes)], passes)
            out = out(sum(layer.nbytes for layer in first.values()) / record.rows)
        if out is None:
            captured = _gather(list(passes))
            for name, places in zip(captured, self._places(record), strict=True):
                layer = captured[name] if places is None else captured[name][places]
                layer = standardized(layer) if self._standardize else layer
                captured[name] = grouped(layer, self.groups) if _is_local(layer) else layer
        else:
            captured = self._write(Path(out).expanduser(), overwrite, passes, record)
        for notice in record.notices:
            warnings.warn(notice, stacklevel=3)
        if not self._wanted.return_output:
            return captured
        outputs = record.outputs
        return jax.tree.map(join, *outputs) if outputs[1:] else outputs[0], captured

    def batches(self, model: Any) -> Iterator[Batch]:
        """Those that a pass of the model would see."""
        return batches(model, self._given, *self._cutting, self._wanted.pool)[0]

    def _passes(self, model: Any, record: "_Record") -> Iterator[dict[str, Any]]:
        pool, run = self._wanted.pool, self._runner(model)
        pending, total = batches(model, self._given, *self._cutting, pool)
        if is_stream(self._given.args):
            check_not_shuffled(self._given.args[0])
        quiet = None if self._progress and self._is_batched else True
        moved = to_host if self._is_batched else lambda tree: tree
        shapes: dict[str, tuple] = {}
        with tqdm(desc="capturing", total=total, unit="batch", disable=quiet, leave=False) as bar:
            for batch in pending:
                result, layers = run(batch), OrderedDict[str, Any]()
                for name, layer in result.layers.items():
                    layers[name], examples = real_rows(layer, pool, result.masks[name])
                    record.arrivals.setdefault(name, []).append(record.rows + examples)
                shapes = shapes or {name: a.shape[1:] for name, a in layers.items()}
                check_alike(shapes, layers)
                record.rows += batch.rows
                record.notices.update(dict.fromkeys(result.notices))
                record.outputs.append(moved(result.output))
                yield moved(layers)
                bar.update()
        if not shapes:
            raise ValueError("the iterator gave no batch. Has it been used up?")
        if pool in SEVERAL_ROWS:
            self.groups = np.sort(max(record.examples(self._order), key=len))
        has_own_numbers = pool == "words" and self._given.pool_mask is not None
        if has_own_numbers and np.bincount(np.asarray(self.groups), minlength=1).max() < 2:
            raise ValueError(
                "pool_mask gives no example more than one word. For pool='words' it must number "
                "the words of each example 1, 2, 3 and so on. For one row each, use pool='mean'."
            )

    def _runner(self, model: Any) -> Callable[[Batch], Pass]:
        if not is_torch(model):
            from jdsim.capturing import flax_pass

            return partial(flax_pass.run, model, self._wanted)
        from jdsim.capturing import torch_pass

        return torch_pass.Runner(model, self._wanted, self._plans)

    def _places(self, record: "_Record") -> Iterator[np.ndarray | None]:
        """For each layer, the rows in the order of the examples, if they came in another."""
        for examples in record.examples(self._order):
            yield None if self._order is None else np.argsort(examples, kind="stable")

    def _write(self, out: Path, overwrite: bool, passes: Iterator[dict], record: "_Record") -> Any:
        # It is not read until all passes are done.
        each_layers_places = self._places(record)

        def finish(layer: np.memmap) -> None:
            if (places := next(each_layers_places)) is not None:
                layer[...] = layer[places]
            if self._standardize:
                standardize_in_place(layer)

        if self._standardize:
            passes = (jax.tree.map(as_floats, layers) for layers in passes)
        return write_layers(
            out, passes, overwrite=overwrite, edit=finish, groups=lambda: self.groups
        )


@dataclass
class _Record:
    """What the passes of one capture gave, beside their layers."""

    rows: int = 0
    # For each layer and batch, each row's example, counted in the order in which they came.
    arrivals: dict[str, list[np.ndarray]] = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)
    notices: dict[str, None] = field(default_factory=dict)

    def examples(self, order: np.ndarray | None) -> Iterator[np.ndarray]:
        for arrivals in map(np.concatenate, self.arrivals.values()):
            yield arrivals if order is None else order[arrivals]


def _is_local(layer: Any) -> bool:
    """Whether NumPy can hold it: it is not traced, part of a graph, or spread over hosts."""
    is_jax = isinstance(layer, jax.Array) and not isinstance(layer, jax.core.Tracer)
    return isinstance(layer, np.ndarray) or (is_jax and layer.is_fully_addressable)


def _gather(parts: list[dict[str, Any]]) -> dict[str, Any]:
    if len(parts) == 1:
        return parts[0]
    # Popping frees a layer's pieces before the next is joined.
    return OrderedDict((name, join(*(p.pop(name) for p in parts))) for name in list(parts[0]))
