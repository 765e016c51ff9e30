"""Find the repeated blocks of a PyTorch model, which are the layers that one usually compares."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_CONTAINERS = nn.Sequential, nn.ModuleList


def repeated_blocks(model: nn.Module) -> list[str]:
    """The outermost modules in lists of their like. A stage gives way to the blocks in it.

    A timm model without such lists, such as VGG, gives the stages that its `feature_info` names.
    """
    counts = Counter(map(type, model.modules()))

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        is_list = isinstance(module, _CONTAINERS)
        holds_only_blocks = is_list and all(map(_is_block, module.children()))
        for name, child in module.named_children():
            if holds_only_blocks or (is_list and counts[type(child)] > 1 and _is_block(child)):
                yield prefix + name
            else:
                yield from search(child, f"{prefix}{name}.")

    stages = (stage["module"] for stage in getattr(model, "feature_info", ()))
    return list(search(model, "")) or list(filter(None, stages))


def _is_block(module: nn.Module) -> bool:
    lists = (getattr(module, name, None) for name in ("blocks", "layers"))
    is_stage = type(module) in _CONTAINERS or any(isinstance(one, _CONTAINERS) for one in lists)
    with_weights = [one for one in module.modules() if any(True for _ in one.parameters(False))]
    return not is_stage and len(with_weights) > 1
