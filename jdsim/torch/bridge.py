"""Call a JAX loss on torch tensors, as one node of autograd's graph.

Tensors cross by DLPack. One compiled program gives the loss and its gradient together, so the
backward pass only scales that gradient.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from jdsim.core.arguments import Data, as_array, borrowed
from jdsim.core.conversion import for_device
from jdsim.linalg.devices import cuda_device, on_one_blas_thread, own_device, share_the_card, using


class _LossProgram(NamedTuple):
    """All that one compilation is fixed to, beside the shapes of its arrays."""

    function: Callable
    # The options and the arguments, as the structures of pytrees.
    options: Any
    option_values: tuple
    arguments: Any
    # Which array each leaf of the arguments is. A confounder given twice is prepared once.
    leaves: tuple[int, ...]
    # The arrays that need a gradient.
    varied: tuple[int, ...]


def call(function: Callable, options: Mapping[str, Any], **arguments: Data) -> Any:
    """`function(**arguments, **options)`, with tensors for its results, the first being the loss.

    `arguments` hold arrays and numbers, which may change between calls without compiling again.
    """
    share_the_card()
    paths, structure = jax.tree.flatten_with_path(_ordered(arguments))
    distinct = {id(leaf): (path[0].key, leaf) for path, leaf in paths}
    tensors = (leaf for _, leaf in distinct.values() if isinstance(leaf, Tensor))
    first = next(tensors, torch.zeros(()))
    # JAX may not have the device, as on Apple's GPUs, or when it is installed without CUDA.
    device = first.device if cuda_device(first) else torch.device("cpu")
    arrays = [_placed(leaf, name, device) for name, leaf in distinct.values()]
    varied = [i for i, array in enumerate(arrays) if getattr(array, "requires_grad", False)]
    values, option_structure = jax.tree.flatten(_ordered(options))
    program = _LossProgram(
        function,
        option_structure,
        tuple(values),
        structure,
        tuple(map(list(distinct).index, (id(leaf) for _, leaf in paths))),
        tuple(varied) if torch.is_grad_enabled() else (),
    )
    results, gradients = _run(program, arrays)
    results, shape = jax.tree.flatten(results)
    followed = _Followed.apply(program, (results, gradients), *arrays)
    return jax.tree.unflatten(shape, [result.to(first.device) for result in followed])


def _ordered(value: Any) -> Any:
    """JAX sorts the keys of a dict, and takes other mappings for leaves."""
    if isinstance(value, Mapping):
        return OrderedDict((key, _ordered(one)) for key, one in value.items())
    return value


def _placed(value: Data, name: str, device: torch.device) -> Data:
    if not isinstance(value, Tensor):
        return value if isinstance(value, int | float) else for_device(as_array(value, name), name)
    # Widened on this side, a float16 gradient is rounded only after a loss scale has raised it.
    wide = torch.promote_types(value.dtype, torch.float32)
    return value.to(device, torch.bool if value.dtype == torch.bool else wide)


def _run(
    program: _LossProgram, arrays: Sequence[Data], weights: Sequence[Tensor] | None = None
) -> tuple[Any, list[Tensor]]:
    is_double = any(isinstance(a, Tensor) and a.dtype == torch.float64 for a in arrays)
    with jax.enable_x64() if is_double else contextlib.nullcontext():
        # These share their memory with JAX, so they are held until its program has ended.
        held = jax.tree.map(_contiguous, (list(arrays), weights))
        given = jax.tree.map(lambda a: borrowed(a) if isinstance(a, Tensor) else a, held)
        with using(own_device(given)):
            results = on_one_blas_thread(partial(_value_and_gradient, program, *given))
            return jax.tree.map(torch.from_dlpack, jax.block_until_ready(results))


def _contiguous(value: Data) -> Data:
    return value.detach().contiguous() if isinstance(value, Tensor) else value


@partial(jax.jit, static_argnums=0)
def _value_and_gradient(
    program: _LossProgram, arrays: list, weights: list | None
) -> tuple[Any, list]:
    """The results, and the gradient of their weighted sum. Without `weights`, of the first."""

    def results(varied: list) -> Any:
        current = dict(enumerate(arrays)) | dict(zip(program.varied, varied, strict=True))
        arguments = jax.tree.unflatten(program.arguments, [current[i] for i in program.leaves])
        options = jax.tree.unflatten(program.options, program.option_values)
        return program.function(**arguments, **options)

    values, pull_back = jax.vjp(results, [arrays[i] for i in program.varied])
    leaves, structure = jax.tree.flatten(values)
    weights = weights or [jnp.full_like(leaf, i == 0) for i, leaf in enumerate(leaves)]
    return values, pull_back(jax.tree.unflatten(structure, weights))[0]


class _Followed(torch.autograd.Function):
    """Joins results that JAX has computed to the tensors that they came from."""

    @staticmethod
    def forward(
        ctx: Any, program: _LossProgram, computed: tuple, *arrays: Data
    ) -> tuple[Tensor, ...]:
        results, ctx.gradients = computed
        ctx.program, ctx.dtypes = program, [result.dtype for result in results]
        ctx.others = [None if isinstance(a, Tensor) else a for a in arrays]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in arrays))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *weights: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [weight for weight in weights if weight is not None]
        if not given:
            gradients: list = [None] * len(ctx.gradients)
        elif len(given) == 1 and weights[0] is not None:
            gradients = [weights[0] * gradient for gradient in ctx.gradients]
        else:
            # A score is part of the caller's loss too, and its gradient was not computed.
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            arrays = [other if tensor is None else tensor for tensor, other in pairs]
            filled = [
                given[0].new_zeros((), dtype=dtype) if weight is None else weight
                for weight, dtype in zip(weights, ctx.dtypes, strict=True)
            ]
            gradients = _run(ctx.program, arrays, filled)[1]
        if given and torch.is_grad_enabled():
            gradients = [_Final.apply(gradient, *ctx.saved_tensors) for gradient in gradients]
        by_array = dict(zip(ctx.program.varied, gradients, strict=True))
        return None, None, *map(by_array.get, range(len(ctx.others)))


class _Final(torch.autograd.Function):
    """A gradient that raises if it is differentiated. Autograd would take it for a constant."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> NoReturn:
        raise RuntimeError(
            "the losses of jdsim.torch have no second derivative. Leave them out of what is "
            "differentiated twice, such as a gradient penalty."
        )
