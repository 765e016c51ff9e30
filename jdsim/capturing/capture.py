"""The layers of any model, as named arrays."""

import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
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
from jdsim.capturing.pooling import Pool, check_pool, real_tokens
from jdsim.capturing.selection import as_selectors
from jdsim.capturing.standardizing import as_floats, standardize_in_place, standardized
from jdsim.core.arguments import Data, check_flags
from jdsim.storage.layer_folder import write_layers

_PADDING_NOTICE = (
    "attention_mask marks padding, but there is no pool_mask, so the padding is pooled too. Pass "
    "pool_mask=lambda attention_mask, **_: attention_mask."
)


def capture(
    model: Any,
    *args: Any,
    layers: str | type | Iterable[str | type] | None = None,
    pool: Pool = None,
    pool_mask: Data = None,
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
    PyTorch model first runs on two examples, which shows where each output has its axes.

    Args:
        model: A Flax NNX module, a bound Linen module, or a PyTorch module.
        *args: The model's arguments with the examples on their first axis, a tokenizer's output, or
            one iterator (or data loader) of batches. A batch is an array, a tuple of arguments,
            or a dict of keyword arguments. Labels in a batch are left out: see `batch_args`.
        layers: Names, glob patterns or module types. By default, every module. A pattern does not
            look inside what it has matched, so `"block*"` gives just the blocks.
        pool: `"mean"` over positions or tokens, the `"first"` or `"last"` real one, or `"tokens"`
            for a row for each real one. These leave a matrix as it is. Or a function of a module's
            output with the examples first, and of `pool_mask` too if there is one.
        pool_mask: Which positions are not padding, of shape (n, tokens). With an iterator, a
            function from a batch's arguments to that array.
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
            call would, and without the warning. For a training step.
        progress: Show a progress bar over batches if standard error is a terminal.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.Linear(8, 2, rngs=rngs))
    >>> layers = capture(model, np.ones((10, 6, 6, 3)), pool="mean")
    >>> {name: layer.shape for name, layer in layers.items()}
    {'layers.0': (10, 8), 'layers.1': (10, 2)}
    """
    check_pool(pool, pool_mask is not None)
    check_flags(standardize=standardize)
    wanted = Wanted(as_selectors(layers), as_layouts(axes), pool, return_output, update_state)
    run = _runner(model, wanted)
    is_batched = batch_size is not None or is_stream(args)
    given = Batch(args, dict(model_kwargs or {}), pool_mask)
    pending, total = batches(model, given, batch_size, batch_args)
    if is_stream(args):
        warn_if_shuffled(args[0])
    notices: dict[str, None] = {}
    outputs = []
    training: set[str] = set()

    def passes() -> Iterator[dict[str, Any]]:
        quiet = None if progress and is_batched else True
        shapes: dict[str, tuple] = {}
        with tqdm(desc="capturing", total=total, unit="batch", disable=quiet, leave=False) as bar:
            for batch in pending:
                result = run(batch)
                if pool == "tokens":
                    unpad = partial(real_tokens, mask=batch.pool_mask)
                    result = result._replace(layers=jax.tree.map(unpad, result.layers))
                notices.update(dict.fromkeys(result.notices))
                if has_unmasked_padding(batch, pool):
                    notices[_PADDING_NOTICE] = None
                shapes = shapes or {name: a.shape[1:] for name, a in result.layers.items()}
                check_alike(shapes, result.layers)
                training.update(result.training)
                outputs.append(to_host(result.output) if is_batched else result.output)
                yield to_host(result.layers) if is_batched else result.layers
                bar.update()
        if not shapes:
            raise ValueError("the iterator gave no batch. Has it been used up?")

    if out is None:
        captured = _gather(list(passes()))
        for name in captured if standardize else ():
            captured[name] = standardized(captured[name])
    elif standardize:
        floats = (jax.tree.map(as_floats, layers) for layers in passes())
        captured = write_layers(Path(out), floats, edit=standardize_in_place)
    else:
        captured = write_layers(Path(out), passes())
    if training and not update_state:
        warnings.warn(
            f"the model is in training mode, so {' and '.join(sorted(training))} will change the "
            "scores. Put it in evaluation mode, or in a training step pass update_state=True.",
            stacklevel=2,
        )
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    if not return_output:
        return captured
    return jax.tree.map(join, *outputs) if outputs[1:] else outputs[0], captured


def _runner(model: Any, wanted: Wanted) -> Callable[[Batch], Pass]:
    if not is_torch(model):
        from jdsim.capturing import flax_pass

        return partial(flax_pass.run, model, wanted)
    from jdsim.capturing import torch_pass

    return torch_pass.Runner(model, wanted)


def _gather(parts: list[dict[str, Any]]) -> dict[str, Any]:
    if len(parts) == 1:
        return parts[0]
    # Popping frees a layer's pieces before the next is joined.
    return OrderedDict((name, join(*(p.pop(name) for p in parts))) for name in list(parts[0]))
