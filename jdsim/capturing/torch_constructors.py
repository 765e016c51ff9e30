"""Starting values that a user's PyTorch module sets in its constructor, as with `nn.init`.

No method repeats those, so the module is built again, where its attributes hold the arguments.
"""

import functools
import inspect
import warnings
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# These libraries have methods that initialise their modules.
_LIBRARIES = "torch", "timm", "transformers"
_fresh_names = WeakKeyDictionary[nn.Module, list[str]]()


def buildable(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that can be built anew, each with its path."""
    if _fresh(module):
        yield path, module
        return
    for name, child in module.named_children():
        yield from buildable(child, f"{path}.{name}".lstrip("."))


def take_from_constructors(model: nn.Module, copy: nn.Module) -> None:
    """Give `copy` the parameters of newly built modules. It draws from torch's generator."""
    for path, module in buildable(model):
        built = _build(module, int(torch.randint(2**62, ())))
        for name, parameter in copy.get_submodule(path).named_parameters():
            if name in _fresh(module) and name in built:
                parameter.copy_(built[name])


def built_buffers(model: nn.Module, paths: list[str]) -> dict[str, Tensor]:
    """Those buffers, each from a new build of the innermost module around it that allows one."""

    @functools.cache
    def inside(prefix: str) -> dict[str, Tensor]:
        new = _new(model.get_submodule(prefix), int(torch.randint(2**62, ())))
        return {} if new is None else dict(new.named_buffers(prefix, remove_duplicate=False))

    found = {}
    for path in paths:
        parts, shape = path.split("."), model.get_buffer(path).shape
        around = (inside(".".join(parts[:depth])) for depth in reversed(range(len(parts))))
        fitting = (new[path] for new in around if path in new and new[path].shape == shape)
        if (buffer := next(fitting, None)) is not None:
            found[path] = buffer
    return found


def _fresh(module: nn.Module) -> list[str]:
    """The parameters that the constructor draws from torch's generator, or fills with one value.

    Any other may come from a checkpoint that the constructor loads.
    """
    if module not in _fresh_names:
        first = _build(module, 0)
        again, other = (_build(module, seed) if first else {} for seed in (0, 1))
        repeats = [name for name in first if name in again and first[name].equal(again[name])]
        drawn = [name for name in repeats if name in other and not first[name].equal(other[name])]
        filled = [name for name in repeats if (first[name] == first[name].flatten()[:1]).all()]
        _fresh_names[module] = drawn + filled if drawn else []
    return _fresh_names[module]


def _build(module: nn.Module, seed: int) -> dict[str, Tensor]:
    is_own = type(module).__module__.partition(".")[0] not in _LIBRARIES
    new = _new(module, seed) if is_own else None
    return {} if new is None else dict(new.named_parameters())


def _new(module: nn.Module, seed: int) -> nn.Module | None:
    """A new module of this class, unless some parameter would have another shape."""
    names = inspect.signature(type(module).__init__).parameters
    arguments = {name: value for name, value in vars(module).items() if name in names}
    arguments |= {"pretrained": False} if "pretrained" in names else {}
    # A constructor may seed the generator itself.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(seed)
        try:
            new = type(module)(**arguments)
            shapes = {name: parameter.shape for name, parameter in new.named_parameters()}
        except Exception:  # It needs arguments that the module did not keep.
            return None
    return new if shapes == {name: p.shape for name, p in module.named_parameters()} else None
