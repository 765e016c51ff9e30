"""Read a model's signature: which parts of a batch it takes, and which one marks the padding."""

import inspect
import re
import sys
from collections import UserDict
from collections.abc import Mapping
from typing import Any

from jdsim.capturing.libraries import is_a

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_LABEL_KEYS = "label", "labels"
_LABEL_ARGUMENT = re.compile("y|labels?|targets?")
# No model of these takes one number for each example as an optional second argument.
_LIBRARIES = {"timm", "transformers", "jdsim"}


def as_call(model: Any, args: tuple) -> tuple[tuple, dict[str, Any]]:
    """A tokenizer's or image processor's output stands for keyword arguments."""
    inner = _inner(model)
    if (
        type(inner).__module__.startswith("torchvision.models.detection")
        and args
        and isinstance(args[0], list)
    ):
        if len({image.shape for image in args[0]}) > 1:
            raise ValueError("a detector would pad images of several sizes. Resize them to one.")
        return (sys.modules["torch"].stack(args[0]), *args[1:]), {}
    if len(args) > 1 and "grid_thw" in (names := list(_parameters(inner))):
        # It tells where each image's patches end, and is found by its name.
        return (), dict(zip(names, args, strict=False))
    if len(args) != 1 or not isinstance(given := args[0], Mapping):
        return args, {}
    is_keywords = isinstance(given, UserDict) or (
        hasattr(inner, "main_input_name") and next(iter(given), None) in _parameters(inner)
    )
    is_keywords = is_keywords or getattr(inner, "main_input_name", ()) in given
    return ((), dict(given)) if is_keywords else (args, {})


def from_item(model: Any, item: Any, batch_args: int | None) -> tuple[tuple, dict[str, Any]]:
    """The arguments in one item of a loader: an array, a tuple of them, or a dict of keywords."""
    inner = _inner(model)
    parameters = _parameters(inner)
    if isinstance(item, Mapping):
        return (), {k: v for k, v in item.items() if k not in _LABEL_KEYS or k in parameters}
    parts = tuple(item) if isinstance(item, tuple | list) else (item,)
    return as_call(model, parts[: batch_args or _count(inner, list(parameters.values()), parts)])


def arguments_by_name(model: Any, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters(_inner(model)), args, strict=False)) | dict(kwargs)


def padding_mask(model: Any, args: tuple, kwargs: Mapping[str, Any]) -> Any:
    """What a call gives the model as its `attention_mask`, by position or by name, or None."""
    inner, given = _inner(model), arguments_by_name(model, args, kwargs)
    if given.get("decoder_input_ids") is not None:
        # What such a model computes outside its encoder has the decoder's tokens.
        return given.get("decoder_attention_mask")
    return given.get("mask" if _library(inner) == "jdsim" else "attention_mask")


def real_positions(mask: Any, rows: int) -> Any:
    """An `attention_mask` as booleans of shape (rows, tokens), or None if it is of another kind."""
    if len(getattr(mask, "shape", ())) != 2 or len(mask) != rows:
        return None
    if "float" not in str(mask.dtype):
        return mask != 0
    # A mask that is added to the attention scores has 0 for real tokens, and nothing above.
    return (mask > 0) | ((mask == 0) & (mask.max() <= 0))


def _library(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def _parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(
        model.forward if is_a(model, "torch.nn") else model.__call__
    ).parameters


def _inner(model: Any) -> Any:
    """The module whose signature counts, inside wrappers that pass on whatever they get."""
    if is_a(model, "flax.nnx", "Sequential") and is_a(model.layers[0], "flax.nnx"):
        return _inner(model.layers[0])
    wrappers = {
        "OptimizedModule": "_orig_mod",
        "DataParallel": "module",
        "DistributedDataParallel": "module",
    }
    name = wrappers.get(type(model).__name__)
    return _inner(getattr(model, name)) if name else model


def _count(model: Any, parameters: list[inspect.Parameter], parts: tuple) -> int:
    """How many of the leading parts are the model's arguments."""
    slots = [p for p in parameters if p.kind in _POSITIONAL]
    is_open = any(p.kind is inspect.Parameter.VAR_POSITIONAL for p in parameters)
    for index, part in enumerate(parts[1:], 1):
        slot = slots[index] if index < len(slots) else None
        if slot is None and not is_open:
            return index
        name = slot.name if slot else ""
        is_required = slot is not None and slot.default is inspect.Parameter.empty
        if is_required or not (_looks_like_labels(part) or _LABEL_ARGUMENT.fullmatch(name)):
            continue
        if _library(model) in _LIBRARIES:
            return index
        raise ValueError(
            f"part {index + 1} of each batch looks like labels, but the model can take it"
            f"{f' as {name}' if name else ''}. Pass batch_args={index} to leave it out, or "
            f"batch_args={len(parts)} if it is an argument."
        )
    return len(parts)


def _looks_like_labels(part: Any) -> bool:
    if isinstance(part, tuple | list):
        return all(isinstance(one, str) for one in part)
    return hasattr(part, "shape") and len(part.shape) > 0 and tuple(part.shape[1:]) in [(), (1,)]


def check_not_shuffled(loader: Any) -> None:
    batch_sampler = getattr(loader, "batch_sampler", None)
    for sampler in (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)):
        if "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", False) is True:
            raise ValueError(
                "the data loader shuffles, so these rows would not match those of any other "
                "capture. Make it with shuffle=False, or pass iter(loader) to take any order."
            )
