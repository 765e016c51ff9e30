"""Passes through a PyTorch model, planned by a trial pass on a few examples."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch import Tensor, nn

from jdsim.capturing.axes import Axes, example_axis, stated_axes
from jdsim.capturing.batches import Batch, Pass, Wanted
from jdsim.capturing.grids import Picture, count_extra_tokens
from jdsim.capturing.pooling import needs_channels, pooled
from jdsim.capturing.selection import Output
from jdsim.capturing.torch_channels import ChannelTracker
from jdsim.capturing.torch_hooks import Place, Watcher, as_tree, full_float32, restoring
from jdsim.core.arguments import as_array

# The arguments in which transformers' models take sound.
_SOUND = {"input_values", "input_features"}
_DETACHED_NOTICE = (
    "capture gives a PyTorch model's layers as NumPy arrays, so no gradient flows through them. In "
    "a training step, use jdsim.torch.capture."
)
_ENCODER_NOTICE = "the model has no inputs for its decoder, so only its encoder is run."


class _Trial(NamedTuple):
    """What a pass over a few examples showed of one array."""

    shape: tuple[int, ...]
    rows: int
    channels: int | None


class _Plan(NamedTuple):
    """What a trial pass showed of an architecture. It holds no reference to the model."""

    trials: Mapping[Place, _Trial]
    method: str = "__call__"
    # The picked modules, if a pass can end once each has run.
    expected: frozenset[str] | None = None
    notices: tuple[str, ...] = ()


class Runner:
    """Runs the batches of one capture.

    `plans` keeps what the trial pass finds, for later runners with the same `wanted`. With
    `attached`, the pass is a plain call of the model, and its layers are tensors with their graph.
    """

    def __init__(
        self, model: nn.Module, wanted: Wanted, plans: dict | None = None, *, attached: bool = False
    ) -> None:
        self._model, self._wanted, self._attached = model, wanted, attached
        self._plans: dict[tuple, _Plan] = {} if plans is None else plans
        self._architecture = tuple((name, type(module)) for name, module in model.named_modules())
        self._extra_tokens = 0
        if wanted.pool in ("patches", "positions"):
            shapes = ((name, p.shape) for name, p in model.named_parameters())
            self._extra_tokens = count_extra_tokens(shapes)
        self._axes: dict[Place, Axes | None] = {}

    def __call__(self, batch: Batch) -> Pass:
        batch = self._placed(batch)
        if self._architecture not in self._plans:
            self._plans[self._architecture] = self._try(batch)
        wanted, rows, plan = self._wanted, batch.rows, self._plans[self._architecture]
        picture = Picture(batch.image_shape[2:] or None, self._extra_tokens, wanted.grid)
        keep = Tensor.clone if self._attached else _as_numpy
        kept, unclear = [], []

        def read(place: Place, output: Output, module: nn.Module, layer: Tensor, real: Any) -> None:
            if place not in self._axes:
                self._axes[place] = self._find_axes(place, plan.trials.get(place), layer, rows)
            axes = self._axes[place]
            if axes is None or layer.shape[axes.examples : axes.examples + 1] != (rows,):
                return
            if axes.channels is None and needs_channels(wanted.pool, layer.ndim):
                unclear.append((output, tuple(layer.shape)))
                return
            mask = _layers_mask(batch, layer, axes)
            if mask is None and isinstance(wanted.pool, str):
                mask = real
            layer = pooled(torch, output.module, layer, axes, wanted.pool, mask, picture)
            kept.append((output, (keep(layer), mask)))

        watcher = Watcher(wanted, batch, read, plan.expected)
        with contextlib.nullcontext() if self._attached else self._inference(wanted.update_state):
            output = watcher.run(self._model, plan.method)
        if not self._attached:
            output = jax.tree.map(_as_numpy, as_tree(output)) if wanted.return_output else None
        named = watcher.selection.name(kept, unclear)
        layers = OrderedDict((name, layer) for name, (layer, _) in named.items())
        notices = (*plan.notices, *watcher.notices)
        if wanted.update_state and torch.is_grad_enabled() and not self._attached:
            notices += (_DETACHED_NOTICE,)
        masks = {name: mask for name, (_, mask) in named.items()}
        return Pass(output, layers, tuple(sorted(watcher.training)), notices, masks)

    def _placed(self, batch: Batch) -> Batch:
        like = next((p for p in self._model.parameters() if p.is_floating_point()), torch.zeros(()))
        if self._attached:
            return batch._replace(pool_mask=_as_tensor(batch.pool_mask, like))
        return jax.tree.map(partial(_as_tensor, like=like), batch)

    @contextlib.contextmanager
    def _inference(self, keep_state: bool = False) -> Iterator[None]:
        state = contextlib.nullcontext() if keep_state else restoring(self._model)
        with torch.no_grad(), full_float32(), state:
            yield

    def _try(self, batch: Batch) -> _Plan:
        """On another number of examples if that runs: a model may insist on its batch size."""
        device = next(self._model.parameters(), torch.zeros(())).device
        with (
            torch.random.fork_rng(
                [] if device.type == "cpu" else [device], device_type=device.type
            ),
            warnings.catch_warnings(action="ignore"),
        ):
            for method in _methods(self._model, batch):
                for small in (batch.with_other_rows(), batch):
                    # Real errors come again in the real pass.
                    with contextlib.suppress(Exception):
                        return self._plan(small, method)
        return _Plan({})

    def _plan(self, batch: Batch, method: str) -> _Plan:
        wanted, tracker = self._wanted, ChannelTracker()
        seen: dict[Place, tuple[Tensor, Tensor]] = {}
        changed = []

        def note(place: Place, output: Output, module: nn.Module, layer: Tensor, real: Any) -> None:
            # How these work inside varies by device. The second output of attention is its weights.
            is_attended = isinstance(module, nn.MultiheadAttention) and place[1] != ":1"
            if real is not None or is_attended or isinstance(module, nn.RNNBase):
                tracker.declare(layer, -1)
            seen[place] = layer, layer.clone()

        def check(place: Place, output: Output, module: nn.Module, layer: Tensor, _: Any) -> None:
            if place not in seen or _differs(seen[place][1], layer):
                changed.append(place[0])

        watcher = Watcher(wanted, _cloned(batch), note)
        needs_axes = isinstance(wanted.pool, str) or _SOUND & batch.kwargs.keys()
        with self._inference(), tracker if needs_axes else contextlib.nullcontext():
            watcher.run(self._model, method)
        # How often a module in a loop runs may depend on the batch.
        can_stop = set(watcher.calls.values()) == {1} and None not in wanted.selectors
        can_stop = can_stop and not (wanted.return_output or wanted.update_state)
        expected = frozenset(watcher.calls) if can_stop else None
        if "dropout" not in watcher.training and not wanted.update_state:
            with self._inference():
                Watcher(wanted, _cloned(batch), check, expected).run(self._model, method)
        notices = [*watcher.notices, *([_ENCODER_NOTICE] if method == "encoder" else [])]
        notices += [
            f"the model's pass does not repeat: {name} differs between two runs on the same "
            "examples, which lowers its scores. Turn off what is random in it, such as masking."
            for name in changed[:1]
        ]
        trials = {
            place: _Trial(tuple(values.shape), batch.rows, tracker.axis(layer))
            for place, (layer, values) in seen.items()
        }
        return _Plan(trials, method, expected, tuple(notices))

    def _find_axes(
        self, place: Place, trial: _Trial | None, layer: Tensor, rows: int
    ) -> Axes | None:
        if stated := stated_axes(self._wanted.layouts, place[0], layer.shape, rows):
            return stated
        other = (trial.shape, trial.rows) if trial and trial.rows != rows else None
        examples = example_axis(place[0], layer.shape, rows, other)
        if examples is None:
            return None
        channels = None if trial is None or trial.channels is None else trial.channels % layer.ndim
        return Axes(examples, None if channels == examples else channels)


def _differs(a: Tensor, b: Tensor) -> bool:
    """Whether by more than the rounding of sums taken in another order."""
    if a.shape != b.shape or not a.is_floating_point():
        return not torch.equal(a, b)
    is_half = a.itemsize < 4 or torch.is_autocast_enabled(a.device.type)
    return bool((a - b).float().norm() > (0.05 if is_half else 1e-3) * a.float().norm())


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


def _layers_mask(batch: Batch, layer: Tensor, axes: Axes) -> Any:
    """A sound's mask marks its samples, of which a layer has one position for each few."""
    mask = batch.pool_mask
    if mask is None or layer.ndim != 3 or axes.channels is None or not _SOUND & batch.kwargs.keys():
        return mask
    (length,) = (size for axis, size in enumerate(layer.shape) if axis not in axes)
    return mask[:, torch.arange(length) * mask.shape[1] // length]


def _cloned(batch: Batch) -> Batch:
    """The model may work in place on its arguments."""
    return jax.tree.map(lambda a: a.clone() if isinstance(a, Tensor) else a, batch)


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
