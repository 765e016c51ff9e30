"""Random copies of PyTorch models, timm's and transformers' included.

No one call of those libraries resets everything. So an untrained copy starts out as NaN, their
initialisers fill it in, and what is still NaN gets the default rule.
"""

import contextlib
import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np
import torch
from jaxtyping import PRNGKeyArray
from torch import Tensor, nn

from jdsim.capturing.default_init import mean_and_std, refuse_stored
from jdsim.capturing.torch_constructors import buildable, built_buffers, take_from_constructors

# The magnitude of a weight-normalised layer, and its direction, in torch's two spellings.
_DIRECTIONS = {"weight_g": "weight_v", "original0": "original1"}
# Spectral norm's running estimates of its singular vectors.
_SINGULAR_VECTORS = ("_u", "_v", "weight_u", "weight_v")


def std(weights: Tensor) -> float:
    return float(weights.std(correction=0))


def normal(like: Tensor, key: None, std: float) -> Tensor:
    return float(std) * torch.randn_like(like)


def shuffled(weights: Tensor, key: None) -> Tensor:
    return weights.flatten()[torch.randperm(weights.numel())].reshape(weights.shape)


def with_parameters(
    model: nn.Module, key: PRNGKeyArray, change: Callable[[Tensor, None], Tensor]
) -> nn.Module:
    """A copy in which `change` has replaced each parameter. It draws from torch's generator."""
    with _seeded(key):
        return _placed_like(model, _copy(model, lambda p: change(_on_cpu(p), None), _on_cpu))


def untrained(model: nn.Module, key: PRNGKeyArray, args: tuple, kwargs: dict) -> nn.Module:
    saved = model.state_dict(keep_vars=True)
    # A buffer that checkpoints leave out, such as a causal mask, cannot have been learned.
    saved_ids = {id(tensor) for tensor in saved.values()}

    def blank(tensor: Tensor) -> Tensor:
        if id(tensor) in saved_ids and tensor.is_floating_point():
            return torch.full(tensor.shape, math.nan, dtype=_working_dtype(tensor))
        return _on_cpu(tensor)

    with _seeded(key):
        fresh = _copy(model, blank, blank)
        # The cache keeps what an initialiser writes into a weight that is computed from others.
        with nn.utils.parametrize.cached():
            for module in _children_first(fresh):
                _run_initializers(module)
            for module in fresh.modules():
                _store_computed_weights(module)
        take_from_constructors(model, fresh)
        if hasattr(getattr(fresh, "config", None), "initializer_range"):
            _keep_the_signal(fresh)
        blanks = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in fresh.named_modules()
            for name in _fill_by_rule(module)
        ]
        packed = [
            path
            for path, buffer in model.named_buffers()
            if path in saved and _may_be_packed(buffer)
        ]
        built = built_buffers(model, blanks + packed)
        for path in packed:
            if path not in built or not built[path].equal(model.get_buffer(path).cpu()):
                _refuse_quantized(path)
        for path in blanks:
            fresh.get_buffer(path).copy_(built[path] if path in built else refuse_stored(path))
        return _placed_like(model, fresh)


def _may_be_packed(buffer: Tensor) -> bool:
    """AWQ and GPTQ pack their weights into matrices of such integers. Indices have 64 bits."""
    return buffer.ndim > 1 and buffer.dtype in (torch.int8, torch.uint8, torch.int16, torch.int32)


def _refuse_quantized(name: str) -> NoReturn:
    raise TypeError(
        f"{name} does not hold floats of 16 bits or more, so it cannot be drawn anew. Pass the "
        "model as it was before it was quantised, or a function that builds one as randomize=."
    )


def how_drawn(model: nn.Module) -> str:
    built = dict.fromkeys(type(module).__name__ for _, module in buildable(model))
    return f"by building {', '.join(built)} anew" if built else "by each layer's own initialiser"


def randomized(model: nn.Module, key: PRNGKeyArray, randomize: Callable) -> nn.Module:
    """A user's function may just build a new model, so the key seeds torch too."""
    with _seeded(key):
        fresh = randomize(model, key)
    if not isinstance(fresh, nn.Module):
        raise TypeError(f"randomize returned a {type(fresh).__name__}, but must return a model.")
    return fresh if fresh is model else _placed_like(model, fresh)


@contextlib.contextmanager
def _seeded(key: PRNGKeyArray) -> Iterator[None]:
    """All draws are made on the CPU, so a key gives one copy whatever the model's device."""
    seed = np.asarray(jax.random.bits(key, (2,), "uint32")).view(np.uint64).item()
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def _working_dtype(tensor: Tensor) -> torch.dtype:
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor.dtype
    return torch.float32


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", _working_dtype(tensor), copy=True)


def _copy(
    model: nn.Module, parameter: Callable[[Tensor], Tensor], buffer: Callable[[Tensor], Tensor]
) -> nn.Module:
    """A deep copy with other tensors. Those that were tied stay tied."""
    quantized = [
        name
        for name, tensor in _tensors(model).items()
        if (
            tensor.itemsize == 1 if tensor.is_floating_point() else isinstance(tensor, nn.Parameter)
        )
    ]
    if quantized := quantized or [name for name in model.state_dict() if "_packed_params" in name]:
        _refuse_quantized(quantized[0])
    memo: dict[int, Any] = {id(b): buffer(b) for b in model.buffers()}
    memo |= {id(p): nn.Parameter(parameter(p), p.requires_grad) for p in model.parameters()}
    # The older weight norm keeps its result as an attribute, and computes it anew for each call.
    computed = (vars(module)["weight"] for module in model.modules() if _older_source(module))
    memo |= {id(weight): torch.full(weight.shape, math.nan) for weight in computed}
    return copy.deepcopy(model, memo)


def _placed_like(model: nn.Module, other: nn.Module) -> nn.Module:
    """Give each tensor of `other` the device and dtype that it has in `model`."""
    originals = _tensors(model)
    for name, tensor in _tensors(other).items():
        tensor.data = tensor.data.to(originals.get(name, tensor))
    return other


def _tensors(module: nn.Module, *, recurse: bool = True) -> dict[str, Tensor]:
    options: dict[str, Any] = {"recurse": recurse, "remove_duplicate": False}
    return dict(module.named_parameters(**options)) | dict(module.named_buffers(**options))


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    """The order of constructors, in which a parent's initialiser overrides its children's."""
    for child in module.children():
        yield from _children_first(child)
    yield module


def _run_initializers(module: nn.Module) -> None:
    # transformers skips the modules that carry this mark.
    vars(module).pop("_is_hf_initialized", None)
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    methods = ["reset_parameters", "_reset_parameters"]
    methods += ["init_weights"] if "timm" in packages else []
    methods += ["initialize_weights"] if "transformers" in packages else []
    for method in methods:
        if hasattr(type(module), method):
            getattr(module, method)()
    if "timm" in packages and "architecture" in vars(module).get("pretrained_cfg", {}):
        _take_from_timm(module)


def _keep_the_signal(model: nn.Module) -> None:
    """Give He's variance to each convolution before a batch norm, and the norm a scale of 1.

    transformers draws both at one small size. In training, batch statistics undo that. Fresh
    running statistics do not, so the deep blocks of EfficientNet would underflow to 0.
    """
    with_weights = (m for m in model.modules() if isinstance(getattr(m, "weight", None), Tensor))
    for convolution, norm in itertools.pairwise(with_weights):
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            weight = convolution.weight
            weight *= (2 / weight[0].numel() / weight.square().mean()).sqrt()
            norm.reset_parameters()


def _older_source(module: nn.Module) -> str | None:
    """The parameter that the older weight norm, spectral norm or pruning computes `weight` from."""
    names = (name for name in ("weight_v", "weight_orig") if hasattr(module, name))
    return next(names, None) if "weight" in vars(module) else None


def _store_computed_weights(module: nn.Module) -> None:
    if source := _older_source(module):
        module.get_parameter(source).copy_(vars(module)["weight"])
    for name, steps in getattr(module, "parametrizations", {}).items():
        weight = getattr(module, name)
        if all(hasattr(step, "right_inverse") for step in steps) and not weight.isnan().any():
            setattr(module, name, weight)


def _take_from_timm(model: nn.Module) -> None:
    """Many timm models initialise only in their constructor, so build one and take what fits.

    That one cannot stand in for the copy: it lacks the user's arguments and later changes.
    """
    timm, architecture = sys.modules["timm"], vars(model)["pretrained_cfg"]["architecture"]
    if timm.is_model(architecture):
        built = timm.create_model(architecture).state_dict()
        for name, tensor in _tensors(model).items():
            if name in built and built[name].shape == tensor.shape and tensor.is_floating_point():
                tensor.copy_(built[name])


def _fill_by_rule(module: nn.Module) -> list[str]:
    """Draw the module's own tensors that are still NaN. Returns the buffers that it cannot."""
    tensors, constants = _tensors(module, recurse=False), []
    blank = [name for name, tensor in tensors.items() if tensor.sum().isnan()]
    for name in blank:
        tensor = tensors[name]
        # A frozen batch norm holds its scale and bias as buffers too.
        is_learned = "running_var" in tensors or name in _SINGULAR_VECTORS
        if isinstance(tensor, nn.Parameter) or is_learned:
            mean, spread = mean_and_std(name, tensor.shape, math.prod(tensor.shape[1:]))
            tensor.copy_(tensor.where(~tensor.isnan(), mean + normal(tensor, None, spread)))
        else:
            constants.append(name)
    for magnitude, direction in _DIRECTIONS.items():
        if magnitude in blank and direction in tensors:
            squares = tensors[direction].square().sum_to_size(tensors[magnitude].shape)
            tensors[magnitude].copy_(squares.sqrt())
    return constants
