"""One pass through a PyTorch model, watched by hooks that are gone afterwards."""

import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from jdsim.capturing.batches import Batch, Pass
from jdsim.capturing.pooling import Pool, pooled
from jdsim.capturing.selection import Output, Selection, Selector, part_names
from jdsim.core.arguments import as_array

# The attribute that counts a module's channels, and their axis in its output.
_CHANNELS = {"out_channels": 1, "num_features": 1, "out_features": -1, "embedding_dim": -1}


def run(
    model: torch.nn.Module,
    batch: Batch,
    selectors: tuple[Selector, ...],
    pool: Pool,
    *,
    return_output: bool,
    update_state: bool,
) -> Pass:
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.zeros(()))
    batch = jax.tree.map(partial(_as_tensor, like=like), batch)
    watcher = _Watcher(selectors, pool, batch)
    with contextlib.ExitStack() as undo, torch.no_grad():
        for name, module in model.named_modules():
            undo.enter_context(module.register_forward_pre_hook(partial(watcher.enter, name)))
            undo.enter_context(module.register_forward_hook(partial(watcher.leave, name)))
        # The fast path of transformers would hand over nested tensors.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        # Copies of the buffers take the updates of batch norm.
        buffers = {} if update_state else {n: b.clone() for n, b in model.named_buffers()}
        result = torch.func.functional_call(model, buffers, batch.args, batch.kwargs)
    output = jax.tree.map(_as_numpy, _as_tree(result)) if return_output else None
    return Pass(output, watcher.selection.name(watcher.kept), tuple(sorted(watcher.training)))


def _as_tensor(value: Any, like: torch.Tensor) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = torch.from_numpy(np.array(value))
        value = value.to(like.dtype) if value.is_floating_point() else value
    return value.to(like.device) if isinstance(value, torch.Tensor) else value


def _as_numpy(value: Any) -> Any:
    # A copy, as the next module may work in place.
    return np.array(as_array(value, "a layer")) if isinstance(value, torch.Tensor) else value


def _as_tree(output: Any) -> Any:
    """JAX does not look into subclasses of dict, such as the outputs of transformers."""
    if isinstance(output, Mapping):
        return OrderedDict((key, _as_tree(value)) for key, value in output.items())
    return type(output)(map(_as_tree, output)) if type(output) in (tuple, list) else output


class _Watcher:
    def __init__(self, selectors: tuple[Selector, ...], pool: Pool, batch: Batch) -> None:
        self.selection = Selection(selectors)
        self.kept: list[tuple[Output, np.ndarray]] = []
        self.training: set[str] = set()
        self._pool, self._mask, self._rows = pool, batch.pool_mask, batch.rows
        self._calls: list[tuple[contextlib.ExitStack, tuple[Selector, ...]]] = []
        # The count, axis and rank of the output of the last module that set the channels.
        self._channels = 0, -1, 0

    def enter(self, name: str, module: torch.nn.Module, args: tuple) -> None:
        call = contextlib.ExitStack()
        self._calls.append((call, call.enter_context(self.selection.calling(name, module))))
        if module.training and getattr(module, "track_running_stats", False):
            self.training.add("batch statistics")
        rates = (getattr(module, attribute, None) for attribute in ("p", "dropout", "drop_prob"))
        if module.training and any(isinstance(rate, float) and 0 < rate <= 1 for rate in rates):
            self.training.add("dropout")

    def leave(self, name: str, module: torch.nn.Module, args: tuple, result: Any) -> None:
        call, selectors = self._calls.pop()
        call.close()
        if isinstance(result, torch.Tensor) and not any(module.children()):
            for attribute, axis in _CHANNELS.items():
                if hasattr(module, attribute):
                    self._channels = getattr(module, attribute), axis, result.ndim
        found = jax.tree.leaves_with_path(_as_tree(result)) if selectors else []
        tensors = {path: leaf for path, leaf in found if isinstance(leaf, torch.Tensor)}
        for part, layer in zip(part_names(list(tensors)), tensors.values(), strict=True):
            if layer.shape[:1] == (self._rows,):
                layer = pooled(torch, name, layer, self._pool, self._mask, self._axis(layer))
                self.kept.append((Output(name, part, selectors), _as_numpy(layer)))

    def _axis(self, layer: torch.Tensor) -> int:
        """Where the channels are. An activation or a block does not say, so their count tells."""
        count, axis, rank = self._channels
        fitting = [a for a in (1, -1) if layer.ndim > 2 and layer.shape[a] == count]
        if len(fitting) == 1:
            return fitting[0]
        return axis if layer.ndim == rank else 1 if layer.ndim > 3 else -1
