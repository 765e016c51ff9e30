"""Watch one pass through a PyTorch model, with hooks that are gone afterwards."""

import contextlib
import functools
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from jdsim.capturing.axes import check_token_order
from jdsim.capturing.batches import Batch, Wanted
from jdsim.capturing.libraries import own_methods
from jdsim.capturing.loader_items import arguments_by_name, padding_mask, real_positions
from jdsim.capturing.selection import Output, Selection, Selector

# One array of one call: the module's name, the array's suffix, and the count of earlier calls.
Place = tuple[str, str, int]
# Gets each picked array, the module that made it, and its real positions if the model tells them.
Reader = Callable[[Place, Output, nn.Module, Tensor, Tensor | None], None]

_TAKE_KEY_PADDING = (
    *(nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention),
    *(nn.TransformerDecoder, nn.TransformerDecoderLayer),
)


class _RunningModule(NamedTuple):
    module: nn.Module
    selectors: tuple[Selector, ...]
    # The real positions, by the `attention_mask` of the model or the tower that it is in.
    real: Tensor | None
    end: contextlib.ExitStack


class _Finished(BaseException):
    """Leaves a pass early. A model's own `except Exception` does not catch it."""


class Watcher:
    """Runs a model once, and hands the outputs of the picked modules to a reader.

    If the modules that will be picked are `expected`, the pass ends when all of them have run.
    """

    def __init__(
        self,
        wanted: Wanted,
        batch: Batch,
        read: Reader,
        expected: frozenset[tuple[str, str]] | None = None,
        is_trial: bool = False,
    ) -> None:
        self.selection = Selection(wanted.selectors, wanted.main_output)
        # By the name of the module and of the method, which is empty for a plain call.
        self.calls = Counter[tuple[str, str]]()
        # The arrays whose examples lay end to end. Their channels are last.
        self.packed: set[Place] = set()
        self._batch, self._read, self._expected, self._is_trial = batch, read, expected, is_trial
        self._rows, self._patches = batch.rows, batch.packed_patches
        self._follows_mask = wanted.own_mask
        self._running: list[_RunningModule] = []
        # The names and shapes of the layers with positions that were read without a mask.
        self._unmasked: list[tuple[str, torch.Size]] = []

    def run(self, model: nn.Module, method: str = "__call__") -> Any:
        with contextlib.ExitStack() as undo, contextlib.suppress(_Finished):
            for name, module in model.named_modules():
                enter, leave = (functools.partial(f, name, "") for f in (self._enter, self._leave))
                undo.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(leave))
                kind: Any = type(module)
                for own in ("forward", *own_methods(kind, nn.Module)) if name else ():
                    undo.enter_context(self._watching(name, module, own))
            # The fast path of transformers would hand over nested tensors.
            mha = torch.backends.mha
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:
                # Code that was compiled before the hooks came would bypass them.
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            # Replicas would run the hooks in several threads, each on a part of the batch.
            whole: Any = model.module if isinstance(model, nn.DataParallel) else model
            call = whole.get_encoder() if method == "encoder" else getattr(whole, method)
            return call(*self._batch.args, **self._batch.kwargs)

    @contextlib.contextmanager
    def _watching(self, name: str, module: nn.Module, attribute: str) -> Iterator[None]:
        """A parent that calls `child.forward(x)` or `child.encode(x)` passes the hooks by."""
        function, had_own = getattr(module, attribute), attribute in vars(module)
        method = "" if attribute == "forward" else attribute

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            is_inside = self._running and self._running[-1].module is module
            if is_inside or (method and not _arrays((args, kwargs))):
                return function(*args, **kwargs)
            self._enter(name, method, module, args, kwargs)
            result = function(*args, **kwargs)
            self._leave(name, method, module, args, result)
            return result

        vars(module)[attribute] = watched
        try:
            yield
        finally:
            vars(module).pop(attribute)
            vars(module).update({attribute: function} if had_own else {})

    def _enter(self, name: str, method: str, module: nn.Module, args: tuple, kwargs: dict) -> None:
        end = contextlib.ExitStack()
        selectors = end.enter_context(self.selection.calling(name, module, bool(method)))
        real = self._running[-1].real if self._running else None
        # Each tower of a transformers model, and its decoder, has a mask of its own or none.
        is_model = not self._running or hasattr(module, "main_input_name")
        if self._follows_mask and is_model and not method:
            mask = padding_mask(module, args, kwargs)
            if (own := real_positions(mask, self._rows)) is not None or mask is None:
                real = own
            _check_positions(module, own, args, kwargs)
        if self._follows_mask and isinstance(module, _TAKE_KEY_PADDING) and not method:
            real = self._by_key_padding(name, module, args, kwargs, real)
        self._running.append(call := _RunningModule(module, selectors, real, end))
        if self._is_trial:
            check_token_order(name, module, args, self._rows)
        if not method and (output := self.selection.input(name, selectors)):
            for _, array in _arrays((args, kwargs))[:1]:
                self._hand_over(call, output, self.calls[name, method], array)

    def _by_key_padding(
        self, name: str, module: nn.Module, args: tuple, kwargs: dict, around: Tensor | None
    ) -> Tensor | None:
        """The real positions in one of torch's own transformer modules, and in those around it."""
        given = arguments_by_name(module, args, kwargs)
        is_own = "query" not in given or given["query"] is given.get("key")
        masks = (given.get(f"{side}key_padding_mask") for side in ("tgt_", "src_", ""))
        mask = next(masks) if "tgt" in given else next((m for m in masks if m is not None), None)
        if mask is None or not is_own or mask.shape[:-1] != (self._rows,):
            return None if "tgt" in given else around
        real = mask == 0
        early = [one for one, shape in self._unmasked if real.shape[1] in shape]
        if early and around is None and self._batch.pool_mask is None and not real.all():
            raise ValueError(
                f"{early[0]} comes before {name} is told the padding, so it would be pooled with "
                "it. Pass pool_mask=, which is True for real tokens."
            )
        self._running = [c._replace(real=real) if c.real is None else c for c in self._running]
        return real

    def _leave(self, name: str, method: str, module: nn.Module, args: tuple, result: Any) -> None:
        call = self._running.pop()
        call.end.close()
        if not call.selectors:
            return
        arrays = _arrays(result)
        plain = [(path, a.data if isinstance(a, PackedSequence) else a) for path, a in arrays]
        for number, output in self.selection.outputs(name, method, call.selectors, plain):
            self._hand_over(call, output, self.calls[name, method], arrays[number][1])
        self.calls[name, method] += 1
        if self.calls.keys() == self._expected:
            raise _Finished

    def _hand_over(self, call: _RunningModule, output: Output, earlier: int, array: Any) -> None:
        layer, real = _unpacked(array, self._patches)
        place = output.module, output.part, earlier
        self.packed.update([] if real is None else [place])
        if call.real is None and real is None and layer.ndim > 2:
            self._unmasked.append((output.module, layer.shape))
        self._read(place, output, call.module, layer, call.real if real is None else real)


def _check_positions(model: nn.Module, real: Tensor | None, args: tuple, kwargs: dict) -> None:
    """GPT-2 and BERT number their positions from the first column, even if that is padding."""
    if real is None or not hasattr(model, "main_input_name") or real[:, 0].all():
        return
    embeddings = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    table = getattr(model, "wpe", embeddings)
    # RoBERTa, whose table has a row for padding, skips it.
    is_absolute = isinstance(table, nn.Embedding) and table.padding_idx is None
    is_shifted = (~real[:, 0] & real.any(1)).any()
    if (
        is_absolute
        and is_shifted
        and arguments_by_name(model, args, kwargs).get("position_ids") is None
    ):
        raise ValueError(
            f"padding on the left shifts the positions in a {type(model).__name__}. Pad on the "
            "right, or pass position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0)."
        )


def _arrays(tree: Any) -> list[tuple[jax.tree_util.KeyPath, Tensor | PackedSequence]]:
    found = jax.tree.leaves_with_path(as_tree(tree), lambda a: isinstance(a, PackedSequence))
    return [pair for pair in found if isinstance(pair[1], Tensor | PackedSequence)]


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
def evaluating(model: nn.Module) -> Iterator[None]:
    """It sets the flags itself, since a module's own `eval` may do more, as merge LoRA weights."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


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
