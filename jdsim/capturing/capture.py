"""The layers of any model, as named arrays."""

import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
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
    has_unmasked_padding,
    is_stream,
    join,
    to_host,
)
from jdsim.capturing.libraries import is_torch
from jdsim.capturing.loader_items import warn_if_shuffled
from jdsim.capturing.pooling import SEVERAL_ROWS, Pool, check_pool, real_rows
from jdsim.capturing.selection import as_selectors
from jdsim.capturing.standardizing import as_floats, standardize_in_place, standardized
from jdsim.core.arguments import Data, check_flags
from jdsim.storage.layer_folder import write_layers

_PADDING_NOTICE = (
    "attention_mask marks padding, but there is no pool_mask, so the padding is pooled too. Pass "
    "pool_mask=lambda attention_mask, **_: attention_mask."
)
_ONE_WORD_NOTICE = (
    "no example has more than one word. For pool='words', a pool_mask must number the words of "
    "each example 1, 2, 3 and so on."
)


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
    return_output: bool = False,
    update_state: bool = False,
    progress: bool = True,
) -> Any:
    """Run `model(*args)`, and return `{name: array}` for its layers in the order of execution.

    A name is a module's dotted path. A module that runs several times, as under a scan, gives
    `name#0`, `name#1`, and so on. A tuple or dict output gives `name:0` or `name:key`. Arrays
    without one row per example are left out. The model stays as it was, and one in training mode
    gets a warning. For Flax the pass is compiled, and works under `jit`, `grad` and `vmap`. A
    PyTorch model first runs on two examples, which shows where each output has its axes and whether
    the pass repeats, and then stops after the last wanted layer. Float32 runs in full, not as a
    GPU's TF32, unless you have set your library's precision for matrix products.

    Args:
        model: A Flax NNX module, a bound Linen module, or a PyTorch module.
        *args: The model's arguments with the examples on their first axis, a tokenizer's output, or
            one iterator (or data loader) of batches. A batch is an array, a tuple of arguments,
            or a dict of keyword arguments. Labels in a batch are left out: see `batch_args`.
        layers: Names, glob patterns or module types. By default, every module. A pattern does not
            look inside what it has matched, so `"block*"` gives just the blocks.
        pool: `"mean"` over positions or tokens, the `"first"` or `"last"` real one, or `"patches"`
            for the mean without class and register tokens. `"tokens"` gives a row for each real
            token, `"words"` one for each word between spaces, and `"positions"` one for each cell
            of `grid`. These leave a matrix as it is. Or a function of a module's output with the
            examples first, and of `pool_mask` too if there is one.
        pool_mask: Which positions are not padding, of shape (n, tokens). With an iterator, a
            function from a batch's arguments to that array. For `"words"` it numbers each token's
            word from 1, and is not needed with the output of a transformers tokenizer.
        grid: For `"positions"`, the cells down and across, such as `(7, 7)`. Each is the mean of
            the part of a feature map, or of the patch tokens, that it covers.
        axes: The layout of outputs whose axes cannot be told, as text such as `"BCHW"` or `"TBC"`:
            B is the examples and C the channels. Or a mapping from names or patterns to layouts.
        standardize: After pooling, give every feature mean 0 and variance 1 over all rows, whatever
            the batches. A constant feature becomes 0. Language models need it, as a few huge
            features otherwise rule their scores.
        model_kwargs: Keyword arguments for the model.
        batch_size: Run this many rows at a time, and gather the layers in NumPy arrays. Every
            array with as many rows as the first is cut up.
        batch_args: How many leading parts of a loader's tuples are the model's arguments. By
            default the model's signature decides, with a warning where labels could be meant.
        out: A folder to write the layers to, which come back as memory maps. It must be new,
            empty, or an earlier capture, which is replaced once the new one is whole.
        return_output: Return `(output, layers)`, both from the one pass. In batches, parts of
            the output that are not arrays, such as a cache, become None.
        update_state: Let the pass update batch statistics and dropout's random state, as a plain
            call would, and without the warning. For a training step in Flax. For one in PyTorch,
            `jdsim.torch.capture` keeps the gradients.
        progress: Show a progress bar over batches if standard error is a terminal.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.Linear(8, 2, rngs=rngs))
    >>> layers = capture(model, np.ones((10, 6, 6, 3)), pool="mean")
    >>> {name: layer.shape for name, layer in layers.items()}
    {'layers.0': (10, 8), 'layers.1': (10, 2)}
    """
    run = Capturer(
        *args,
        layers=layers,
        pool=pool,
        pool_mask=pool_mask,
        grid=grid,
        axes=axes,
        standardize=standardize,
        model_kwargs=model_kwargs,
        batch_size=batch_size,
        batch_args=batch_args,
        return_output=return_output,
        update_state=update_state,
        progress=progress,
    )
    return run(model, out)


class Capturer:
    """`capture` with its examples and options fixed, to run on a model and on its copies.

    What a trial pass shows of one of them serves all. Beside the options of `capture`,
    `main_output` keeps only the first array that each module returns, and `order` holds the
    numbers of examples that come in another order, which the rows are put back from.
    """

    def __init__(
        self,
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
        return_output: bool = False,
        update_state: bool = False,
        progress: bool = True,
        main_output: bool = False,
        order: Sequence[int] | None = None,
    ) -> None:
        check_pool(pool, pool_mask is not None, grid)
        check_flags(standardize=standardize)
        cells = None if grid is None else tuple(grid)
        selectors, layouts = as_selectors(layers), as_layouts(axes)
        self._wanted = Wanted(
            selectors, layouts, pool, return_output, update_state, cells, main_output
        )
        self._given = Batch(args, dict(model_kwargs or {}), pool_mask)
        self._cutting = batch_size, batch_args
        self._is_batched = batch_size is not None or is_stream(args)
        self._standardize, self._progress = standardize, progress
        self._order = None if order is None else np.asarray(order)
        self._plans: dict = {}
        # After a pass with a pool that gives several rows for each example: each row's example.
        self.groups: Int[np.ndarray, " rows"] | None = None

    def __call__(self, model: Any, out: str | os.PathLike | None = None) -> Any:
        record = _Record()
        passes = self._passes(model, record)
        if out is None:
            captured = _gather(list(passes))
            for name, places in zip(captured, self._places(record), strict=True):
                layer = captured[name] if places is None else captured[name][places]
                captured[name] = standardized(layer) if self._standardize else layer
        else:
            captured = self._write(Path(out), passes, record)
        if self._wanted.pool in SEVERAL_ROWS:
            self.groups = groups = np.sort(max(record.examples(self._order), key=len))
            if self._wanted.pool == "words" and len(groups) <= record.rows:
                record.notices[_ONE_WORD_NOTICE] = None
        if record.training and not self._wanted.update_state:
            warnings.warn(
                f"the model is in training mode, so {' and '.join(sorted(record.training))} will "
                "change the scores. Put it in evaluation mode, or in a training step pass "
                "update_state=True.",
                stacklevel=3,
            )
        for notice in record.notices:
            warnings.warn(notice, stacklevel=3)
        if not self._wanted.return_output:
            return captured
        outputs = record.outputs
        return jax.tree.map(join, *outputs) if outputs[1:] else outputs[0], captured

    def batches(self, model: Any) -> Iterator[Batch]:
        """Those that a pass of the model would see."""
        return batches(model, self._given, *self._cutting, self._wanted.pool)[0]

    def sample(self, model: Any) -> dict[str, np.ndarray]:
        """The layers on two or three examples of the first batch, not standardised."""
        return to_host(self._runner(model)(next(self.batches(model)).with_other_rows()).layers)

    def _passes(self, model: Any, record: "_Record") -> Iterator[dict[str, Any]]:
        pool, run = self._wanted.pool, self._runner(model)
        pending, total = batches(model, self._given, *self._cutting, pool)
        if is_stream(self._given.args):
            warn_if_shuffled(self._given.args[0])
        quiet = None if self._progress and self._is_batched else True
        moved = to_host if self._is_batched else lambda tree: tree
        shapes: dict[str, tuple] = {}
        with tqdm(desc="capturing", total=total, unit="batch", disable=quiet, leave=False) as bar:
            for batch in pending:
                result, layers = run(batch), OrderedDict[str, Any]()
                for name, layer in result.layers.items():
                    mask = result.masks.get(name, batch.pool_mask)
                    layers[name], examples = real_rows(layer, pool, mask)
                    record.arrivals.setdefault(name, []).append(record.rows + examples)
                shapes = shapes or {name: a.shape[1:] for name, a in layers.items()}
                check_alike(shapes, layers)
                record.rows += batch.rows
                record.notices.update(dict.fromkeys(result.notices))
                if has_unmasked_padding(batch, pool):
                    record.notices[_PADDING_NOTICE] = None
                record.training.update(result.training)
                record.outputs.append(moved(result.output))
                yield moved(layers)
                bar.update()
        if not shapes:
            raise ValueError("the iterator gave no batch. Has it been used up?")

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

    def _write(self, out: Path, passes: Iterator[dict[str, Any]], record: "_Record") -> Any:
        # It is first read when all passes are done.
        each_layers_places = self._places(record)

        def finish(layer: np.memmap) -> None:
            if (places := next(each_layers_places)) is not None:
                layer[...] = layer[places]
            if self._standardize:
                standardize_in_place(layer)

        if self._standardize:
            passes = (jax.tree.map(as_floats, layers) for layers in passes)
        return write_layers(out, passes, edit=finish)


@dataclass
class _Record:
    """What the passes of one capture gave, beside their layers."""

    rows: int = 0
    # For each layer and batch, each row's example, counted in the order in which they came.
    arrivals: dict[str, list[np.ndarray]] = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)
    training: set[str] = field(default_factory=set)
    notices: dict[str, None] = field(default_factory=dict)

    def examples(self, order: np.ndarray | None) -> Iterator[np.ndarray]:
        for arrivals in map(np.concatenate, self.arrivals.values()):
            yield arrivals if order is None else order[arrivals]


def _gather(parts: list[dict[str, Any]]) -> dict[str, Any]:
    if len(parts) == 1:
        return parts[0]
    # Popping frees a layer's pieces before the next is joined.
    return OrderedDict((name, join(*(p.pop(name) for p in parts))) for name in list(parts[0]))
