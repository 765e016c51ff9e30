"""Follow the channel axis through a PyTorch pass, from the operations that define one.

Sizes cannot tell it: a map may be as wide as it has channels. A convolution has its channels
second and a linear layer last, and what happens to them afterwards can be read off each operation.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

# The channel axis of an operation's result, by the operation's name.
_SECOND = ("convolution", "batch_norm", "group_norm", "instance_norm")
_LAST = ("linear", "addmm", "mm", "layer_norm", "rms_norm", "embedding", "_grouped_mm")
_REDUCING = ("sum", "mean", "amax", "amin")
# These keep the number of axes but not their meaning.
_MIXING = ("bmm", "baddbmm", "matmul", "attention", "im2col", "col2im", "cdist", "as_strided")


class ChannelTracker(TorchDispatchMode):
    """Axes count from the end, where broadcasting leaves them in place."""

    def __init__(self) -> None:
        super().__init__()
        self._axes = WeakIdKeyDictionary()

    def axis(self, tensor: Tensor) -> int | None:
        return self._axes.get(tensor)

    def declare(self, tensor: Tensor, axis: int) -> None:
        self._axes[tensor] = axis - tensor.ndim if axis >= 0 else axis

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        output = result[0] if isinstance(result, tuple | list) and result else result
        flat = (one for a in args for one in (a if isinstance(a, tuple | list) else [a]))
        inputs = [one for one in flat if isinstance(one, Tensor)]
        if not inputs or not isinstance(output, Tensor) or output.ndim < 2:
            return result
        name = operation.overloadpacket.__name__
        if operation.is_view or name == "_unsafe_view":
            for view in result if isinstance(result, list) else [output]:
                self._set(view, self._in_view(inputs[0], view))
        elif (defined := _defined_by(name, args, output)) is not None:
            self._set(output, defined)
            if name.endswith(("convolution", "layer_norm")):
                # These also tell the channels of what they were given.
                self._axes.setdefault(inputs[0], defined)
        elif torch.Tag.inplace_view in operation.tags or any(part in name for part in _MIXING):
            self._set(output, None)
        elif output.ndim != inputs[0].ndim and name in (*_REDUCING, "stack"):
            self._set(output, self._past(inputs[0], output, args[1] if args[1:] else 0))
        else:
            is_pointwise = torch.Tag.pointwise in operation.tags
            alike = (one for one in inputs if is_pointwise or one.ndim == output.ndim)
            axes = {self.axis(one) for one in alike} - {None}
            self._set(output, axis := axes.pop() if len(axes) == 1 else None)
            if name in ("add", "add_") and axis is not None:
                # A residual sum also tells the channels of its branch.
                for one in inputs:
                    self._set(one, axis if one.shape == output.shape else self.axis(one))
        return result

    def _set(self, tensor: Tensor, axis: int | None) -> None:
        if axis is None:
            self._axes.pop(tensor, None)
        else:
            self._axes[tensor] = axis

    def _past(self, given: Tensor, output: Tensor, changed: int | list[int]) -> int | None:
        """The channel axis once those axes have been summed away, or that one has been added."""
        axis, ndim = self.axis(given), max(given.ndim, output.ndim)
        from_end = [a % ndim - ndim for a in (changed if isinstance(changed, list) else [changed])]
        if axis is None:
            return None
        if output.ndim > given.ndim:
            return axis - (from_end[0] >= axis)
        return None if axis in from_end else axis + sum(a > axis for a in from_end)

    def _in_view(self, base: Tensor, view: Tensor) -> int | None:
        """A view shares its memory, so the channels are the axis that steps through it alike."""
        if (axis := self.axis(base)) is None:
            return None
        size, stride = base.shape[axis], base.stride(axis)
        if base.stride() == view.stride() and (base.shape == view.shape or size > 1):
            return axis
        same_size = [a for a in range(1 - view.ndim, 0) if view.shape[a] == size]
        # The stride of an axis of size 1 means nothing.
        fitting = [a for a in same_size if view.stride(a) == stride or size == 1]
        return fitting[0] if len(fitting) == 1 else None


def _defined_by(name: str, args: tuple, output: Tensor) -> int | None:
    if any(part in name for part in _SECOND):
        return 1 - output.ndim
    if name.endswith("layer_norm") and len(args[1]) > 1:
        return None
    # A linear layer on rows that are not contiguous becomes a product with one repeated weight.
    is_linear = name == "bmm" and args[1].stride(0) == 0
    return (
        -1 if is_linear or name.removeprefix("native_").removeprefix("_fused_") in _LAST else None
    )
