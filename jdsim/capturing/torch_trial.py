"""Try a PyTorch model on a few examples, to learn each output's axes and what it depends on."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn

from jdsim.capturing.axes import TokensFirstError
from jdsim.capturing.batches import Batch, Wanted, other_rows
from jdsim.capturing.selection import Output
from jdsim.capturing.torch_channels import ChannelTracker
from jdsim.capturing.torch_hooks import Place, Watcher, evaluating, full_float32, restoring

# How far rounding may move a layer, as a share of its norm: in float32, and in fewer bits.
_FINE, _COARSE = 1e-3, 0.05


class Trial(NamedTuple):
    """What the passes showed of one array."""

    shape: tuple[int, ...]
    rows: int
    channels: int | None
    # The axes along which the last example's entries stayed the same when another example changed.
    steady: tuple[int, ...]
    # An axis that holds several entries of each example, one example after another.
    merged: int | None


class PassPlan(NamedTuple):
    """What the passes showed of an architecture. It holds no reference to the model."""

    trials: Mapping[Place, Trial]
    method: str = "__call__"
    # The picked modules, if a pass can end once each has run.
    expected: frozenset[tuple[str, str]] | None = None


def plan(model: nn.Module, wanted: Wanted, batch: Batch) -> PassPlan:
    device = next(model.parameters(), torch.zeros(())).device
    few = np.arange(other_rows(batch.rows)) % batch.rows
    # A few examples, the same with another in the first place, and one more of them.
    choices = few, np.r_[batch.rows - 1, few[1:]], np.r_[few, 0]
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        warnings.catch_warnings(action="ignore"),
    ):
        for method in _methods(model, batch):
            # A model may insist on its batch size.
            for batches in ([batch.take(rows) for rows in choices], [batch] * 3):
                try:
                    return _plan(model, wanted, method, *batches)
                except TokensFirstError:
                    raise
                except Exception:
                    continue  # A real error comes again in the real pass.
    return PassPlan({})


def _plan(
    model: nn.Module, wanted: Wanted, method: str, few: Batch, changed: Batch, more: Batch
) -> PassPlan:
    tracker, expected = ChannelTracker(), None

    def run(batch: Batch, *contexts: Any) -> tuple[Watcher, dict[Place, tuple[Tensor, Tensor]]]:
        """Each array, and a copy of it that later work in place does not reach."""
        seen: dict[Place, tuple[Tensor, Tensor]] = {}

        def note(place: Place, output: Output, module: nn.Module, layer: Tensor, _: Any) -> None:
            # How these work inside varies by device. The second output of attention is its weights.
            is_attended = isinstance(module, nn.MultiheadAttention) and output.part != ":1"
            if is_attended or isinstance(module, nn.RNNBase) or place in watcher.packed:
                tracker.declare(layer, -1)
            seen[place] = layer, layer.clone()

        cloned = jax.tree.map(lambda a: a.clone() if isinstance(a, Tensor) else a, batch)
        watcher = Watcher(wanted, cloned, note, expected, is_trial=True)
        with torch.no_grad(), full_float32(), restoring(model), contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            watcher.run(model, method)
        return watcher, seen

    mode = [] if wanted.update_state else [evaluating(model)]
    watcher, seen = run(few, *mode, *[tracker] * _needs_channels(model, wanted, few))
    # How often a module in a loop runs may depend on the batch.
    can_stop = set(watcher.calls.values()) == {1} and None not in wanted.selectors
    if can_stop and not (wanted.return_output or wanted.update_state):
        expected = frozenset(watcher.calls)
    may_be_merged = any(layer.shape[:1] != (few.rows,) for layer, _ in seen.values())
    before, after, longer = seen, {}, {}
    if may_be_merged and wanted.update_state:
        before = run(few, evaluating(model))[1]
    if may_be_merged or not wanted.update_state:
        after = run(changed, evaluating(model))[1]
    if may_be_merged and more.rows > few.rows:
        longer = run(more, evaluating(model))[1]
    is_quantised = any("quant" in type(module).__module__ for module in model.modules())

    def trial(place: Place, layer: Tensor, values: Tensor) -> Trial:
        steady, merged = tuple(range(layer.ndim)), None
        if place in before and place in after:
            steady = _steady_axes(before[place][1], after[place][1], few.rows, is_quantised)
        if place in longer and longer[place][1].ndim == values.ndim:
            sizes = values.shape, longer[place][1].shape
            growing = (a for a in steady if sizes[0][a] * more.rows == sizes[1][a] * few.rows > 0)
            merged = next((axis for axis in growing if sizes[0][axis] > few.rows), None)
        return Trial(tuple(values.shape), few.rows, tracker.axis(layer), steady, merged)

    return PassPlan({place: trial(place, *pair) for place, pair in seen.items()}, method, expected)


def _needs_channels(model: nn.Module, wanted: Wanted, batch: Batch) -> bool:
    """To pool, or to find the padding. Following them is slow, and not all operations allow it."""
    takes_mask = any(hasattr(module, "main_input_name") for module in model.modules())
    has_more_arguments = len(jax.tree.leaves(batch)) > 1
    return isinstance(wanted.pool, str) or takes_mask or has_more_arguments


def _steady_axes(a: Tensor, b: Tensor, rows: int, is_quantised: bool) -> tuple[int, ...]:
    if a.shape != b.shape:  # The model cuts its batch to the longest example.
        return tuple(range(a.ndim))
    is_half = a.itemsize < 4 or torch.is_autocast_enabled(a.device.type)
    tolerance = _COARSE if is_half or is_quantised else _FINE

    def is_steady(axis: int) -> bool:
        x, y = (values.chunk(rows, axis)[-1].float() for values in (a, b))
        return not (x - y).norm() > tolerance * x.norm()

    return tuple(axis for axis in range(a.ndim) if a.shape[axis] % rows == 0 and is_steady(axis))


def _methods(model: nn.Module, batch: Batch) -> Iterator[str]:
    """The model's call, and then the part of a transformers model that takes these arguments."""
    yield "__call__"
    has_images = "pixel_values" in batch.kwargs or batch.image_shape
    tower = "get_image_features" if has_images else "get_text_features"
    if hasattr(model, tower) and not {"input_ids", "pixel_values"} <= batch.kwargs.keys():
        yield tower
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if has_decoder and "decoder_input_ids" not in batch.kwargs:
        yield "encoder"
