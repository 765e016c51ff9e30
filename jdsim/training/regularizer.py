"""The loss over several layers of a student and a frozen reference."""

import difflib
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core import checks, steps
from jdsim.core.arguments import Data, as_array
from jdsim.core.checks import check_measure
from jdsim.core.confounders import once_each
from jdsim.core.measure import Measure
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.sharding import AxisName
from jdsim.measures.dcka import DCKA
from jdsim.training.loss import (
    check_target,
    distance_to_target,
    refuse_torch_gradients,
    whole_batch,
)

PerPair = Data | Sequence[Data] | Mapping[Hashable, Data]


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
    measure: Measure = DCKA(),
    mask: Data = None,
    axis_name: AxisName | None = None,
) -> tuple[Float[Array, ""], dict[Hashable, Float[Array, ""]]]:
    """The weighted sum of `dcka_loss` over pairs of layers, and each pair's score.

    No gradient reaches the reference. A pair whose score is undefined, as for a collapsed layer,
    has the score NaN, and adds its worst loss with a zero gradient.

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
        measure: Any measure that has a gradient.
        mask: Which rows count, as in a padded last batch.
        axis_name: The mesh axis that the rows are split over, inside `shard_map`.

    >>> inputs = jax.random.normal(jax.random.key(0), (64, 8))
    >>> student = {"early": inputs**2, "late": jnp.zeros((64, 4))}
    >>> teacher = {"early": 2 * inputs**2, "late": inputs**3}
    >>> penalty, scores = dcka_regularizer(student, teacher, inputs, weights=[1, 0.5])
    >>> print(f"{penalty:.2f} {scores['early']:.2f} {scores['late']:.2f}")
    0.50 1.00 nan
    """
    check_measure(measure)
    names = _pair_names(student, pairs)
    refuse_torch_gradients(student=dict(_mapping("student", student)), inputs=inputs)
    keys = list(names)
    targets, factors = _per_pair("target", target, keys), _per_pair("weights", weights, keys)
    for _, one in targets.values():
        check_target(measure, one)
    own = _confounders("inputs", inputs, keys)
    theirs = own if inputs_y is None else _confounders("inputs_y", inputs_y, keys)
    given = [
        checks.Operand(f"{side}[{name!r}]", _layer(side, layers, name), *confounder)
        for key, (ours, other) in names.items()
        for side, layers, name, confounder in (
            ("student", student, ours, own[key]),
            ("reference", reference, other, theirs[key]),
        )
    ]
    mask, *arrays = whole_batch(axis_name, mask, *(a for s in given for a in (s.data, s.inputs)))
    whole = zip(given, arrays[::2], arrays[1::2], strict=True)
    given = [operand._replace(data=x, inputs=z) for operand, x, z in whole]
    ready, mask = checks.operands(measure, given, mask)
    prepared = once_each(
        lambda z: steps.prepare_inputs(measure, z, mask), (o.inputs for o in ready)
    )
    sides = [(operand.data, z) for operand, z in zip(ready, prepared, strict=True)]

    terms, scores = [], OrderedDict()
    for key, ours, other in zip(keys, sides[::2], sides[1::2], strict=True):
        a = steps.prepare(measure, *ours, mask)
        b = steps.prepare(measure, *jax.lax.stop_gradient(other), mask)
        scores[key] = steps.compare(measure, a, b)
        loss = distance_to_target(scores[key], a.finite & b.finite, targets[key][1])
        terms.append(_as_weight(*factors[key]) * loss)
    return jnp.stack(terms).sum(), scores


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


def _per_pair(name: str, value: PerPair, keys: list) -> dict[Hashable, tuple[str, Data]]:
    """Each pair's value, with the name that errors give it."""
    if not isinstance(value, Mapping | Sequence):
        return dict.fromkeys(keys, (name, value))
    if len(value) != len(keys) or (isinstance(value, Mapping) and set(value) != set(keys)):
        given = list(value) if isinstance(value, Mapping) else f"{len(value)} entries"
        raise ValueError(f"{name} has {given}, but needs one value, or one for each of {keys}.")
    values = [value[key] for key in keys] if isinstance(value, Mapping) else value
    return {key: (f"{name}[{key!r}]", one) for key, one in zip(keys, values, strict=True)}


def _confounders(name: str, inputs: PerPair, keys: list) -> dict[Hashable, tuple[str, Data]]:
    return dict(zip(keys, checks.for_each(inputs, name, "pairs", keys), strict=True))


def _as_weight(name: str, value: Data) -> Data:
    if as_array(value, name).ndim:
        raise ValueError(f"{name} must be one number, or a list or mapping with one for each pair.")
    return value
