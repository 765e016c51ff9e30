"""The PyTorch namesakes of `capture`, `dcka_loss` and `dcka_regularizer`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import torch
from torch import Tensor, nn

from jdsim.capturing.batches import Wanted, is_stream
from jdsim.capturing.capture import Capturer
from jdsim.capturing.pooling import Pool
from jdsim.capturing.torch_pass import Runner
from jdsim.core.arguments import Data, as_array
from jdsim.core.measure import Measure
from jdsim.torch import bridge
from jdsim.training import loss, regularizer
from jdsim.training.regularizer import PerPair

# For each model and choice of layers, what its trial pass showed.
_PLANS: WeakKeyDictionary[nn.Module, dict[Wanted, dict]] = WeakKeyDictionary()


class _AttachedCapturer(Capturer):
    def _runner(self, model: nn.Module) -> Runner:
        wanted = self._wanted
        # A function may be a new lambda at each step, and the trial does not depend on it.
        choice = wanted._replace(pool=None) if callable(wanted.pool) else wanted
        plans = _PLANS.setdefault(model, {}).setdefault(choice, {})
        return Runner(model, wanted, plans, attached=True)


@torch.compiler.disable
def capture(
    model: nn.Module,
    *args: Any,
    layers: str | type | Iterable[str | type] | None = None,
    pool: Pool = None,
    pool_mask: Data = None,
    grid: Sequence[int] | None = None,
    axes: str | Mapping[str, str] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> tuple[Any, dict[str, Tensor]]:
    """`model(*args)` and `{name: tensor}` for its layers, from one pass and with their graph.

    It is a plain call of the model, which updates batch statistics and follows autocast and
    `torch.no_grad`. Names and options are those of `jdsim.capture`. The first call for a model and
    its layers also tries it on two examples, which changes nothing, to find each output's axes.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
    >>> output, layers = capture(model, torch.ones(10, 3, 6, 6), layers="1", pool="mean")
    >>> tuple(output.shape), tuple(layers["1"].shape), layers["1"].requires_grad
    ((10, 8, 4, 4), (10, 8), True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a torch.nn.Module. For Flax, use "
            "jdsim.capture(update_state=True)."
        )
    if is_stream(args):
        raise TypeError("this capture takes one batch. For a data loader, use jdsim.capture.")
    run = _AttachedCapturer(
        *args,
        layers=layers,
        pool=pool,
        pool_mask=pool_mask,
        grid=grid,
        axes=axes,
        model_kwargs=model_kwargs,
        return_output=True,
        update_state=True,
    )
    return run(model)


@torch.compiler.disable
def dcka_loss(
    x: Data,
    y: Data,
    inputs: Data = None,
    inputs_y: Data = None,
    *,
    target: float | Tensor = 1.0,
    measure: Measure | None = None,
    mask: Data = None,
    axis_name: None = None,
    **options: Any,
) -> Tensor:
    """`|dCKA - target|` as a tensor that autograd follows, by `jdsim.dcka_loss`.

    It takes the same arguments, and gradients reach every tensor among them that requires one.
    Half precision is widened to float32, and float64 tensors are scored in float64. Each new shape
    is compiled once. There is no second derivative.

    >>> x, teacher, inputs = torch.randn(3, 64, 8, generator=torch.Generator().manual_seed(0))
    >>> loss = dcka_loss(x.requires_grad_(), teacher, inputs)
    >>> loss.backward()
    >>> bool(dcka_loss(x - x.grad, teacher, inputs) < loss)
    True
    """
    measure = loss.chosen_measure(measure, options)
    _check(measure, target, mask, axis_name)
    arrays = {"x": x, "y": y, "inputs": inputs, "inputs_y": inputs_y, "mask": mask}
    return bridge.call(loss.dcka_loss, {"measure": measure}, **arrays, target=target)


@torch.compiler.disable
def dcka_regularizer(
    student: Mapping[Hashable, Data],
    reference: Mapping[Hashable, Data],
    inputs: PerPair = None,
    inputs_y: PerPair = None,
    *,
    pairs: Iterable[Hashable] | Mapping[Hashable, Hashable] | None = None,
    weights: PerPair = 1.0,
    target: PerPair = 1.0,
    measure: Measure | None = None,
    mask: Data = None,
    axis_name: None = None,
    **options: Any,
) -> tuple[Tensor, dict[Hashable, Tensor]]:
    """The penalty and each pair's score as tensors, by `jdsim.dcka_regularizer`.

    It takes the same arguments. No gradient reaches the reference. `weights` and `target` may
    change at every step without compiling again. Under `DistributedDataParallel`, each rank scores
    its own batch.

    >>> inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    >>> student = {"early": inputs**2, "late": torch.zeros(64, 4)}
    >>> teacher = {"early": 2 * inputs**2, "late": inputs**3}
    >>> penalty, scores = dcka_regularizer(student, teacher, inputs, weights=[1, 0.5])
    >>> print(f"{penalty:.2f} {scores['early']:.2f} {scores['late']:.2f}")
    1.00 1.00 nan
    """
    measure = loss.chosen_measure(measure, options)
    _check(measure, target, mask, axis_name)
    if isinstance(reference, Mapping):
        # A gradient of zero would still be passed back through the whole teacher.
        reference = {k: a.detach() if isinstance(a, Tensor) else a for k, a in reference.items()}
    pairs = pairs if isinstance(pairs, Mapping | str | None) else list(pairs)
    return bridge.call(
        regularizer.dcka_regularizer,
        {"measure": measure, "pairs": pairs},
        student=student,
        reference=reference,
        inputs=inputs,
        inputs_y=inputs_y,
        weights=weights,
        target=target,
        mask=mask,
    )


def _check(measure: Measure, target: PerPair, mask: Data, axis_name: object) -> None:
    """What the compiled program cannot check."""
    loss.check_real_rows(measure, None if mask is None else as_array(mask, "mask"))
    for one in jax.tree.leaves(list(target.values()) if isinstance(target, Mapping) else target):
        loss.check_target(measure, one)
    if axis_name is not None:
        raise ValueError(
            "axis_name is for JAX's shard_map. In PyTorch each rank scores its own batch: for the "
            "whole one, gather the rows with torch.distributed.nn.functional.all_gather."
        )
