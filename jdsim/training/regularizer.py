"""The loss over several layers of a student and a frozen reference."""

import difflib
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim.core import checks, stacking, steps
from jdsim.core.arguments import Data, as_array
from jdsim.core.confounders import identity
from jdsim.core.entries import for_each
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared
from jdsim.core.stacking import PreparedStack
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.sharding import AxisName
from jdsim.training.loss import (
    check_real_rows,
    check_target,
    chosen_measure,
    distance_to_target,
    refuse_torch_gradients,
    whole_batch,
)

PerPair = Data | Sequence[Data] | Mapping[Hashable, Data]
# For each pair, which stack holds one of its sides, and at which index.
Places = tuple[tuple[int, int], ...]


@on_own_device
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
    axis_name: AxisName | None = None,
    **options: Any,
) -> tuple[Float[Array, ""], dict[Hashable, Float[Array, ""]]]:
    """The weighted sum of `dcka_loss` over pairs of layers, and each pair's score.

    No gradient reaches the reference. A pair whose score is undefined, as for a collapsed layer,
    has the score NaN, and adds its worst loss with a zero gradient. Pairs of one shape are scored
    together, so they compile once.

    Inside `shard_map`, pass `axis_name`. The penalty is then already the whole batch's, so take
    the mean of the other losses, and then the mean, never the sum, of the gradients::

        def loss(params):
            ...
            penalty, scores = dcka_regularizer(layers, teacher, x, axis_name="data")
            return jax.lax.pmean(task_loss, "data") + penalty

        gradients = jax.lax.pmean(jax.grad(loss)(params), "data")

    Args:
        student, reference: `{name: array}`, as `capture` returns, of any widths.
        inputs: The confounder, usually the batch.
        inputs_y: A confounder of its own for the reference.
        pairs: Names that both sides have, `(student name, reference name)` tuples, or a mapping
            from the one to the other. By default, every name in `student`. These key the scores.
        weights, target: One number for all pairs, or a list or mapping with one for each. The
            confounders may be given so too, as a `baseline` is.
        measure, mask, options: As for `dcka_loss`: by default the score is debiased dCKA.
        axis_name: The mesh axis that the rows are split over, inside `shard_map`.

    >>> inputs = jax.random.normal(jax.random.key(0), (64, 8))
    >>> student = {"early": inputs**2, "late": jnp.zeros((64, 4))}
    >>> teacher = {"early": 2 * inputs**2, "late": inputs**3}
    >>> penalty, scores = dcka_regularizer(student, teacher, inputs, weights=[1, 0.5])
    >>> print(f"{penalty:.2f} {scores['early']:.2f} {scores['late']:.2f}")
    1.00 1.00 nan
    """
    measure = chosen_measure(measure, options)
    names = _pair_names(student, pairs)
    keys = list(names)
    refuse_torch_gradients(student=dict(_mapping("student", student)), inputs=inputs)
    targets, factors = _per_pair("target", target, keys), _per_pair("weights", weights, keys)
    for one in targets:
        check_target(measure, one)
    own = for_each(inputs, "inputs", "pairs", keys)
    theirs = own if inputs_y is None else for_each(inputs_y, "inputs_y", "pairs", keys)
    our_names, their_names = zip(*names.values(), strict=True)
    ours, our_of_pair = _distinct_operands("student", student, our_names, own)
    others, other_of_pair = _distinct_operands("reference", reference, their_names, theirs)

    given = ours + others
    mask, *arrays = whole_batch(axis_name, mask, *(a for o in given for a in (o.data, o.inputs)))
    whole = zip(given, arrays[::2], arrays[1::2], strict=True)
    ready, mask = checks.operands(
        measure, [o._replace(data=x, inputs=z) for o, x, z in whole], mask
    )
    check_real_rows(measure, mask)
    ready = stacking.with_prepared_inputs(measure, ready, mask)
    # The two sides have stacks of their own, so that the backward pass skips the reference.
    left = stacking.prepare(measure, ready[: len(ours)], mask)
    right = stacking.prepare(measure, ready[len(ours) :], mask)

    scores, finite = _score_pairs(
        (measure, _places(left, our_of_pair), _places(right, other_of_pair)),
        [stack.values for stack in left],
        jax.lax.stop_gradient([stack.values for stack in right]),
    )
    losses = distance_to_target(measure, scores, finite, jnp.stack(targets))
    return (jnp.stack(factors) * losses).sum(), OrderedDict(zip(keys, scores, strict=True))


def _distinct_operands(
    side: str, layers: Mapping, names: Sequence[Hashable], confounders: list[tuple[str, Data]]
) -> tuple[list[checks.Operand], list[int]]:
    """Each layer with its confounder, once however many pairs have it, and each pair's index."""
    keys = [(name, identity(z)) for name, (_, z) in zip(names, confounders, strict=True)]
    distinct = dict(zip(keys, confounders, strict=True))
    operands = [
        checks.Operand(f"{side}[{name!r}]", _layer(side, layers, name), *confounder)
        for (name, _), confounder in distinct.items()
    ]
    return operands, list(map(list(distinct).index, keys))


def _places(stacks: list[PreparedStack], operands: list[int]) -> Places:
    found = {m: (s, i) for s, stack in enumerate(stacks) for i, m in enumerate(stack.members)}
    return tuple(found[operand] for operand in operands)


@steps.step
def _score_pairs(
    layout: tuple[Measure, Places, Places], left: list[Prepared], right: list[Prepared]
) -> tuple[Float[Array, " pairs"], Bool[Array, " pairs"]]:
    """Each pair's score, and whether its data was finite. Two stacks meet in one `vmap`."""
    measure, ours, others = layout
    groups = stacking.groups((a, b) for (a, _), (b, _) in zip(ours, others, strict=True))
    scores, finite = [], []
    for group in groups:
        a, b = _take(left, [ours[i] for i in group]), _take(right, [others[i] for i in group])
        scores.append(jax.vmap(partial(steps.compare, measure))(a, b))
        finite.append(a.finite & b.finite)
    order = np.argsort(np.concatenate(groups))
    return jnp.concatenate(scores)[order], jnp.concatenate(finite)[order]


def _take(stacks: list[Prepared], places: list[tuple[int, int]]) -> Prepared:
    """The values at these places, which are all in one stack."""
    stack, indices = stacks[places[0][0]], [index for _, index in places]
    if indices == list(range(np.size(stack.defined))):
        return stack
    return jax.tree.map(lambda leaf: leaf[np.array(indices)], stack)


def _pair_names(student: Mapping, pairs: Iterable | None) -> dict[Hashable, tuple]:
    """For each key of the scores, its names in the student and in the reference."""
    if isinstance(pairs, Mapping):
        names = {ours: (ours, other) for ours, other in pairs.items()}
    else:
        chosen = _mapping("student", student) if pairs is None else pairs
        listed = [chosen] if isinstance(chosen, str) else list(chosen)
        are_pairs = pairs is not None
        names = {k: k if are_pairs and isinstance(k, tuple) else (k, k) for k in listed}
    if not names:
        raise ValueError("there is no pair of layers to regularise. Pass at least one.")
    return names


def _mapping(side: str, layers: Mapping) -> Mapping:
    if not isinstance(layers, Mapping):
        raise TypeError(
            f"{side} is a {type(layers).__name__}, but must map names to arrays, as capture's "
            "result does. For two arrays, use dcka_loss."
        )
    return layers


def _layer(side: str, layers: Mapping, name: Hashable) -> Data:
    if name not in _mapping(side, layers):
        nearest = difflib.get_close_matches(str(name), list(map(str, layers)), cutoff=0)
        raise ValueError(f"{side} has no layer {name!r}. The nearest names are {nearest}.")
    return layers[name]


def _per_pair(name: str, value: PerPair, keys: list) -> list[Data]:
    """One number for each pair."""
    if not isinstance(value, Mapping | Sequence):
        value = [value] * len(keys)
    if len(value) != len(keys) or (isinstance(value, Mapping) and set(value) != set(keys)):
        given = list(value) if isinstance(value, Mapping) else f"{len(value)} entries"
        raise ValueError(f"{name} has {given}, but needs one value, or one for each of {keys}.")
    listed = [value[key] for key in keys] if isinstance(value, Mapping) else value
    numbers = [as_array(one, name) for one in listed]
    if any(number.ndim for number in numbers):
        raise ValueError(f"{name} must be one number, or a list or mapping with one for each pair.")
    return numbers
