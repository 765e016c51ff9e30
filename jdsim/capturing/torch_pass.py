"""Passes through a PyTorch model, planned by a trial pass on a few examples."""

import contextlib
import traceback
from collections import OrderedDict
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from jdsim.capturing import torch_trial
from jdsim.capturing.axes import Axes, example_axis, stated_axes
from jdsim.capturing.batches import Batch, Pass, Wanted
from jdsim.capturing.grids import Picture, count_extra_tokens
from jdsim.capturing.pooling import Mask, pooled
from jdsim.capturing.selection import Output, Unclear
from jdsim.capturing.torch_hooks import Place, Watcher, as_tree, evaluating, full_float32, restoring
from jdsim.capturing.torch_trial import PassPlan, Trial
from jdsim.core.arguments import as_array

# The arguments in which transformers' models take sound.
_SOUND = {"input_values", "input_features"}
_DETACHED_NOTICE = (
    "capture gives a PyTorch model's layers as NumPy arrays, so no gradient flows through them. In "
    "a training step, use jdsim.torch.capture."
)
_ENCODER_NOTICE = "the model has no inputs for its decoder, so only its encoder is run."


class Runner:
    """Runs the batches of one capture.

    `plans` keeps what the trial pass finds, for later runners with the same `wanted`. With
    `attached`, the pass is a plain call of the model, and its layers are tensors with their graph.
    """

    def __init__(
        self, model: nn.Module, wanted: Wanted, plans: dict | None = None, *, attached: bool = False
    ) -> None:
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError("a TorchScript model hides its layers. Pass the module it was made of.")
        if offloaded := [name for name, p in model.named_parameters() if p.is_meta]:
            raise ValueError(
                f"{offloaded[0]} has no values: it is offloaded, or on the meta device. Load the "
                "whole model, onto the CPU if need be."
            )
        self._model, self._wanted, self._attached = model, wanted, attached
        self._plans: dict[tuple, PassPlan] = {} if plans is None else plans
        self._architecture = tuple((name, type(module)) for name, module in model.named_modules())
        self._extra_tokens = 0
        if wanted.pool in ("patches", "positions"):
            shapes = ((name, p.shape) for name, p in model.named_parameters())
            self._extra_tokens = count_extra_tokens(shapes)
        self._axes: dict[Place, Axes | None] = {}

    def __call__(self, batch: Batch) -> Pass:
        batch = self._placed(batch)
        if self._architecture not in self._plans:
            self._plans[self._architecture] = torch_trial.plan(self._model, self._wanted, batch)
        wanted, rows, plan = self._wanted, batch.rows, self._plans[self._architecture]
        picture = Picture(batch.image_shape[2:] or None, self._extra_tokens, wanted.grid)
        is_sound = _SOUND & {*batch.kwargs, getattr(self._model, "main_input_name", "")}
        needs_graph = self._attached and torch.is_grad_enabled()
        kept, unclear = [], []

        def read(place: Place, output: Output, module: nn.Module, layer: Tensor, real: Any) -> None:
            name = output.module + output.part
            if place not in self._axes:
                self._axes[place] = self._find_axes(output, plan.trials.get(place), layer, rows)
            axes = self._axes[place]
            if axes is None or layer.ndim <= axes.examples or layer.shape[axes.examples] % rows:
                return
            if needs_graph and not torch.is_grad_enabled():
                _check_not_reentrant(name)
            real = real if batch.pool_mask is None else batch.pool_mask
            real = _frames(real, layer, axes) if is_sound and real is not None else real
            if wanted.skips_first and layer.ndim == 3 and axes.channels is not None:
                real = _after_the_first(real, rows, _length(layer, axes))
            mask = (
                None if real is None else Mask(real.to(layer.device), batch.pool_mask is not None)
            )
            try:
                # Pooling saves its own tensors: a checkpoint around the module would not redo it.
                with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                    layer = pooled(torch, name, layer, axes, rows, wanted.pool, mask, picture)
            except Unclear as problem:
                unclear.append((output, problem))
            else:
                kept.append((output, (layer.clone() if self._attached else _as_numpy(layer), real)))

        watcher = Watcher(wanted, batch, read, plan.expected)
        with contextlib.ExitStack() as stack:
            contexts: list = [] if self._attached else [torch.no_grad(), full_float32()]
            if not wanted.update_state:
                contexts += [restoring(self._model), evaluating(self._model)]
            for context in contexts:
                stack.enter_context(context)
            output = watcher.run(self._model, plan.method)
        if not self._attached:
            output = jax.tree.map(_as_numpy, as_tree(output)) if wanted.return_output else None
        named = watcher.selection.name(kept, unclear)
        layers = OrderedDict((name, layer) for name, (layer, _) in named.items())
        notices = [_ENCODER_NOTICE] if plan.method == "encoder" else []
        if wanted.update_state and torch.is_grad_enabled() and not self._attached:
            notices.append(_DETACHED_NOTICE)
        masks = {name: real for name, (_, real) in named.items()}
        return Pass(output, layers, masks, tuple(notices))

    def _placed(self, batch: Batch) -> Batch:
        floats = (p for p in self._model.parameters() if p.is_floating_point() and p.itemsize > 1)
        like = next(floats, torch.zeros(()))
        if self._attached:
            return batch._replace(pool_mask=_as_tensor(batch.pool_mask, like))
        return jax.tree.map(partial(_as_tensor, like=like), batch)

    def _find_axes(
        self, output: Output, trial: Trial | None, layer: Tensor, rows: int
    ) -> Axes | None:
        name, stated = output.module + output.part, self._wanted.layouts
        axes = stated_axes(stated, output, layer.shape, rows)
        if axes is None:
            other = (trial.shape, trial.rows) if trial and trial.rows != rows else None
            examples = example_axis(name, layer.shape, rows, other)
            examples = trial.merged if examples is None and trial else examples
            if examples is None:
                return None
            channels = trial.channels % layer.ndim if trial and trial.channels else None
            channels = 1 - examples if layer.ndim == 2 else channels
            axes = Axes(examples, None if channels == examples else channels)
        if trial and axes.examples not in trial.steady and not self._wanted.update_state:
            raise ValueError(
                f"{name} gives other values for the same example in another batch, so its scores "
                "would be wrong. The model is random even in evaluation mode, as under masking, or "
                "it mixes the examples, as it does if it takes tokens first or has batch norm "
                "without running statistics. To take the pass as it is, pass update_state=True."
            )
        return axes


def _check_not_reentrant(name: str) -> None:
    """Gradients are off, either by the model's own `no_grad` or by a custom autograd function."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "forward")
    if any(isinstance(one, FunctionCtx) for frame in frames for one in frame.f_locals.values()):
        raise ValueError(
            f"{name} runs inside checkpoint(use_reentrant=True) or another custom autograd "
            "function, where it has no gradient. Checkpoint with use_reentrant=False. For a model "
            "that is not trained, capture it under torch.no_grad()."
        )


def _frames(mask: Tensor, layer: Tensor, axes: Axes) -> Tensor:
    """A sound's mask marks its samples, of which a layer has one position for each few."""
    if layer.ndim != 3 or axes.channels is None:
        return mask
    length = _length(layer, axes)
    return mask[:, torch.arange(length) * mask.shape[1] // length]


def _length(layer: Tensor, axes: Axes) -> int:
    """The positions of a layer with three axes."""
    return next(size for axis, size in enumerate(layer.shape) if axis not in axes[:2])


def _after_the_first(mask: Tensor | None, rows: int, length: int) -> Tensor:
    real = torch.ones(rows, length, dtype=torch.bool) if mask is None else mask != 0
    return real & ((real.cumsum(1) > 1) | (real.sum(1, keepdim=True) == 1))


def _as_tensor(value: Any, like: Tensor) -> Any:
    is_foreign = isinstance(value, np.ndarray | jax.Array)
    if is_foreign:
        # torch cannot read NumPy's bfloat16.
        value = torch.from_numpy(np.array(value, np.float32 if value.dtype.kind == "V" else None))
    if not isinstance(value, Tensor):
        return value
    # A tensor of one number for each example, such as a time step, may need its own precision.
    is_cast = value.is_floating_point() and (is_foreign or (like.itemsize < 4 and value.ndim > 1))
    return value.to(like.device, like.dtype if is_cast else None)


def _as_numpy(value: Any) -> Any:
    # A copy, as the next module may work in place.
    return np.array(as_array(value, "a layer")) if isinstance(value, Tensor) else value
