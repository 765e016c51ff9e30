"""Watch one pass through a PyTorch model, with hooks that are gone afterwards."""

import contextlib
import functools
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from jdsim.capturing.batches import Batch, Wanted
from jdsim.capturing.selection import Output, Selection, part_names

# One array of one call: the module's name, the array's suffix, and the count of earlier calls.
Place = tuple[str, str, int]
# Gets each picked array, the module that made it, and its real positions if it was packed.
Reader = Callable[[Place, Output, nn.Module, Tensor, Tensor | None], None]


class _Finished(BaseException):
    """Leaves a pass early. A model's own `except Exception` does not catch it."""


class Watcher:
    """Runs a model once, and hands the outputs of the picked modules to a reader.

    If the modules that will be picked are `expected`, the pass ends when all of them have run.
    """

    def __init__(
        self, wanted: Wanted, batch: Batch, read: Reader, expected: frozenset[str] | None = None
    ) -> None:
        self.selection = Selection(wanted.selectors)
        self.training: set[str] = set()
        self.notices: dict[str, None] = {}
        self.calls = Counter[str]()
        self._batch, self._read, self._expected = batch, read, expected
        self._rows, self._patches = batch.rows, batch.packed_patches
        self._count = 1 if wanted.main_output else None
        self._running: list[tuple[nn.Module, contextlib.ExitStack, tuple]] = []

    def run(self, model: nn.Module, method: str = "__call__") -> Any:
        with contextlib.ExitStack() as undo, contextlib.suppress(_Finished):
            for name, module in model.named_modules():
                enter, leave = (functools.partial(f, name) for f in (self._enter, self._leave))
                undo.enter_context(module.register_forward_pre_hook(enter))
                undo.enter_context(module.register_forward_hook(leave))
                if name:
                    undo.enter_context(self._watching_forward(name, module))
            # The fast path of transformers would hand over nested tensors.
            mha = torch.backends.mha
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:
                # Code that was compiled before the hooks came would pass them by.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            # Replicas would run the hooks in several threads, each on a part of the batch.
            whole: Any = model.module if isinstance(model, nn.DataParallel) else model
            call = whole.get_encoder() if method == "encoder" else getattr(whole, method)
            return call(*self._batch.args, **self._batch.kwargs)

    @contextlib.contextmanager
    def _watching_forward(self, name: str, module: nn.Module) -> Iterator[None]:
        """A parent that calls `child.forward(x)` in place of `child(x)` passes the hooks by."""
        forward, had_own = module.forward, "forward" in vars(module)

        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._running and self._running[-1][0] is module:
                return forward(*args, **kwargs)
            self._enter(name, module, args)
            result = forward(*args, **kwargs)
            self._leave(name, module, args, result)
            return result

        vars(module)["forward"] = watched
        try:
            yield
        finally:
            vars(module).pop("forward")
            vars(module).update({"forward": forward} if had_own else {})

    def _enter(self, name: str, module: nn.Module, args: tuple) -> None:
        call = contextlib.ExitStack()
        selectors = call.enter_context(self.selection.calling(name, module))
        self._running.append((module, call, selectors))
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
        _, call, selectors = self._running.pop()
        call.close()
        if not selectors:
            return
        self.calls[name] += 1
        found = jax.tree.leaves_with_path(as_tree(result), lambda a: isinstance(a, PackedSequence))
        arrays = [pair for pair in found if isinstance(pair[1], Tensor | PackedSequence)]
        kept = dict(arrays[: self._count])
        for part, array in zip(part_names(list(kept)), kept.values(), strict=True):
            place, output = (name, part, self.calls[name]), Output(name, part, selectors)
            self._read(place, output, module, *_unpacked(array, self._patches))
        if self.calls.keys() == self._expected:
            raise _Finished


def _unpacked(layer: Any, patches: np.ndarray | None) -> tuple[Tensor, Tensor | None]:
    """A layer whose examples lie end to end becomes a padded one, with its real positions."""
    if isinstance(layer, PackedSequence):
        layer, lengths = pad_packed_sequence(layer, batch_first=True)
    elif patches is not None and layer.ndim == 2 and not any(patches * len(layer) % patches.sum()):
        # A later layer may have merged each few patches into one.
        lengths = torch.from_numpy(patches * len(layer) // patches.sum())
        layer = pad_sequence(list(layer.split(lengths.tolist())), batch_first=True)
    else:
        return layer, None
    return layer, (torch.arange(layer.shape[1]) < lengths[:, None]).to(layer.device)


def as_tree(output: Any) -> Any:
    """JAX does not look into subclasses of dict, such as the outputs of transformers."""
    if isinstance(output, Mapping):
        return OrderedDict((key, as_tree(value)) for key, value in output.items())
    return type(output)(map(as_tree, output)) if type(output) in (tuple, list) else output


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[None]:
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


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """cuDNN rounds to TF32 by default. Whoever has allowed that for products has asked for it."""
    try:
        is_unasked = torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    except RuntimeError:  # These cannot be read once the user has set `fp32_precision`.
        is_unasked = False
    if is_unasked:
        torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        if is_unasked:
            torch.backends.cudnn.allow_tf32 = True
