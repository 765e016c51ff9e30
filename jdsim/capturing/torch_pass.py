"""Passes through a PyTorch model, watched by hooks that are gone afterwards."""

import contextlib
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from jdsim.capturing.axes import Axes, example_axis, stated_axes
from jdsim.capturing.batches import Batch, Pass, Wanted
from jdsim.capturing.pooling import needs_channels, pooled
from jdsim.capturing.selection import Output, Selection, part_names
from jdsim.capturing.torch_channels import ChannelTracker
from jdsim.core.arguments import as_array

# One array of one call: the module's name, the array's suffix, and the count of earlier calls.
Place = tuple[str, str, int]
# Gets each picked array, the module that made it, and its real positions if it was packed.
Reader = Callable[[Place, Output, nn.Module, Tensor, Tensor | None], None]


class _Trial(NamedTuple):
    """What a pass over a few examples showed of one array."""

    shape: tuple[int, ...]
    rows: int
    channels: int | None


class Runner:
    """Runs the batches of one capture. A small trial pass before the first finds the axes."""

    def __init__(self, model: nn.Module, wanted: Wanted) -> None:
        self._model, self._wanted = model, wanted
        self._trials: dict[Place, _Trial] | None = None
        self._axes: dict[Place, Axes | None] = {}
        self._notices: dict[str, None] = {}

    def __call__(self, batch: Batch) -> Pass:
        wanted, rows = self._wanted, batch.rows
        like = next((p for p in self._model.parameters() if p.is_floating_point()), torch.zeros(()))
        batch = jax.tree.map(partial(_as_tensor, like=like), batch)
        if self._trials is None:
            self._trials = self._try(batch)
        kept, unclear = [], []

        def read(place: Place, output: Output, module: nn.Module, layer: Tensor, real: Any) -> None:
            if place not in self._axes:
                self._axes[place] = self._find_axes(place, module, layer, rows)
            axes = self._axes[place]
            if axes is None or layer.shape[axes.examples : axes.examples + 1] != (rows,):
                return
            if axes.channels is None and needs_channels(wanted.pool, layer.ndim):
                unclear.append((output, tuple(layer.shape)))
                return
            mask = batch.pool_mask
            if mask is None and wanted.pool in ("mean", "last"):
                mask = real
            layer = pooled(torch, output.module, layer, axes, wanted.pool, mask)
            kept.append((output, _as_numpy(layer)))

        watcher = _Watcher(Selection(wanted.selectors), read)
        result = watcher.run(self._model, batch, keep_state=wanted.update_state)
        output = jax.tree.map(_as_numpy, _as_tree(result)) if wanted.return_output else None
        layers = watcher.selection.name(kept, unclear)
        return Pass(
            output, layers, tuple(sorted(watcher.training)), (*self._notices, *watcher.notices)
        )

    def _try(self, batch: Batch) -> dict[Place, _Trial]:
        """Each picked array's shape and channels, on another number of examples if that runs."""
        for small in (batch.with_other_rows(), batch):
            # A model may insist on its batch size. Real errors come again in the real pass.
            with contextlib.suppress(Exception):
                return self._follow(small)
        return {}

    def _follow(self, batch: Batch) -> dict[Place, _Trial]:
        tracker, seen = ChannelTracker(), {}

        def read(place: Place, output: Output, module: nn.Module, layer: Tensor, real: Any) -> None:
            # How these work inside varies by device. The second output of attention is its weights.
            is_attended = isinstance(module, nn.MultiheadAttention) and place[1] != ":1"
            if real is not None or is_attended or isinstance(module, nn.RNNBase):
                tracker.declare(layer, -1)
            seen[place] = layer, tuple(layer.shape)

        device = next(self._model.parameters(), torch.zeros(())).device
        forked = [] if device.type == "cpu" else [device]
        # Copies, as the model may work in place on its arguments.
        copy = jax.tree.map(lambda a: a.clone() if isinstance(a, Tensor) else a, batch)
        follows = tracker if isinstance(self._wanted.pool, str) else contextlib.nullcontext()
        with (
            torch.random.fork_rng(forked, device_type=device.type),
            warnings.catch_warnings(action="ignore"),
        ):
            watcher = _Watcher(Selection(self._wanted.selectors), read)
            watcher.run(self._model, copy, follows)
        self._notices = watcher.notices
        return {
            place: _Trial(shape, batch.rows, tracker.axis(layer))
            for place, (layer, shape) in seen.items()
        }

    def _find_axes(self, place: Place, module: nn.Module, layer: Tensor, rows: int) -> Axes | None:
        assert self._trials is not None
        name, trial = place[0], self._trials.get(place)
        if stated := stated_axes(self._wanted.layouts, name, layer.shape, rows):
            return stated
        other = (trial.shape, trial.rows) if trial and trial.rows != rows else None
        examples = example_axis(name, layer.shape, rows, other)
        if examples is None:
            return None
        channels = None if trial is None or trial.channels is None else trial.channels % layer.ndim
        return Axes(examples, None if channels == examples else channels)


class _Watcher:
    """Runs a model once, and hands the outputs of the picked modules to a reader."""

    def __init__(self, selection: Selection, read: Reader) -> None:
        self.selection, self._read = selection, read
        self.training: set[str] = set()
        self.notices: dict[str, None] = {}
        self._running: list[tuple[contextlib.ExitStack, tuple]] = []
        self._calls = Counter[str]()
        self._rows = 0

    def run(
        self,
        model: nn.Module,
        batch: Batch,
        mode: contextlib.AbstractContextManager | None = None,
        *,
        keep_state: bool = False,
    ) -> Any:
        self._rows = batch.rows
        with contextlib.ExitStack() as undo, torch.no_grad():
            if not keep_state:
                undo.enter_context(_restoring(model))
            for name, module in model.named_modules():
                undo.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                undo.enter_context(module.register_forward_hook(partial(self._leave, name)))
            # The fast path of transformers would hand over nested tensors.
            mha = torch.backends.mha
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:
                # Code that was compiled before the hooks came would pass them by.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(mode or contextlib.nullcontext())
            # Replicas would run the hooks in several threads, each on a part of the batch.
            whole = model.module if isinstance(model, nn.DataParallel) else model
            return whole(*batch.args, **batch.kwargs)

    def _enter(self, name: str, module: nn.Module, args: tuple) -> None:
        call = contextlib.ExitStack()
        self._running.append((call, call.enter_context(self.selection.calling(name, module))))
        if module.training and getattr(module, "track_running_stats", False):
            self.training.add("batch statistics")
        is_token_first = getattr(module, "batch_first", True) is False and args
        if (
            is_token_first
            and getattr(args[0], "ndim", 0) == 3
            and len(args[0]) == self._rows != args[0].shape[1]
        ):
            self.notices[
                f"{name or 'the model'} takes tokens first, and so reads the examples as tokens. "
                "Wrap the model in one that takes the examples first, or use batch_first=True."
            ] = None
        if "BatchNorm" in type(module).__name__ and getattr(module, "running_mean", 0) is None:
            self.notices[
                "the model has batch norm without running statistics, so each example's layers "
                "depend on the others in its batch. Use the same batches for all that you compare."
            ] = None
        rates = (getattr(module, attribute, None) for attribute in ("p", "dropout", "drop_prob"))
        if module.training and any(isinstance(rate, float) and 0 < rate <= 1 for rate in rates):
            self.training.add("dropout")

    def _leave(self, name: str, module: nn.Module, args: tuple, result: Any) -> None:
        call, selectors = self._running.pop()
        call.close()
        if not selectors:
            return
        self._calls[name] += 1
        found = jax.tree.leaves_with_path(_as_tree(result), lambda a: isinstance(a, PackedSequence))
        arrays = {path: leaf for path, leaf in found if isinstance(leaf, Tensor | PackedSequence)}
        for part, layer in zip(part_names(list(arrays)), arrays.values(), strict=True):
            real = None
            if isinstance(layer, PackedSequence):
                layer, lengths = pad_packed_sequence(layer, batch_first=True)
                real = (torch.arange(layer.shape[1]) < lengths[:, None]).to(layer.device)
            place = name, part, self._calls[name]
            self._read(place, Output(name, part, selectors), module, layer, real)


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Undo what a pass does to buffers and attributes, as batch norm and dynamic RoPE do."""
    # A lazy module must keep what its first call sets up.
    modules = [m for m in model.modules() if not isinstance(m, nn.modules.lazy.LazyModuleMixin)]
    saved = [dict(vars(module)) for module in modules]
    for module in modules:
        buffers = vars(module)["_buffers"]
        vars(module)["_buffers"] = {k: b if b is None else b.clone() for k, b in buffers.items()}
    try:
        yield
    finally:
        for module, attributes in zip(modules, saved, strict=True):
            vars(module).clear()
            vars(module).update(attributes)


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


def _as_tree(output: Any) -> Any:
    """JAX does not look into subclasses of dict, such as the outputs of transformers."""
    if isinstance(output, Mapping):
        return OrderedDict((key, _as_tree(value)) for key, value in output.items())
    return type(output)(map(_as_tree, output)) if type(output) in (tuple, list) else output
