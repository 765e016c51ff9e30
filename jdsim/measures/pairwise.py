"""Many representations against many: one preparation each, then products."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.measures import checks, steps
from jdsim.measures.arguments import Data, as_array
from jdsim.measures.base import Measure, check_measure
from jdsim.measures.dcka import DCKA
from jdsim.measures.prepared import Prepared

T = TypeVar("T")
Collection = Sequence[Data] | Mapping[Hashable, Data] | Data


def pairwise(
    xs: Collection,
    ys: Collection = None,
    *,
    inputs: Collection = None,
    inputs_y: Collection = None,
    measure: Measure = DCKA(),
    mask: Data = None,
) -> Float[Array, "M N"]:
    """The score of each of M representations against each of N.

    Each representation and each distinct confounder is prepared once, so the cost is M + N
    preparations, not M·N. All prepared values are held at once. An undefined layer gives NaN in
    its own cells only. It works under `jit`, `vmap` and `grad`.

    Args:
        xs, ys: Sequences or mappings of arrays of any widths, or one stacked array of shape
            (M, n, ...). Without `ys`, `xs` is compared with itself.
        inputs: One confounder for all, raw or prepared, or a list, tuple or mapping with one for
            each of `xs`. A plain measure ignores it.
        inputs_y: The same for `ys`, which otherwise use `inputs`.
        measure: `CKA()`, `DCKA()`, `RSA()` or `DRSA()`, with their options.
        mask: Which rows count, for the CKA family.

    >>> inputs = jax.random.normal(jax.random.key(0), (200, 8))
    >>> layers = [jnp.tanh(inputs), inputs**2, jax.nn.relu(inputs[:, :5])]
    >>> pairwise(layers[:2], layers, inputs=inputs).shape
    (2, 3)
    """
    check_measure(measure)
    if not measure.deconfounded:
        inputs = inputs_y = None
    given = _sides("xs", xs, "inputs", inputs)
    count = len(given)
    symmetric = ys is None and inputs_y is None
    if not symmetric:
        confounder = ("inputs", inputs) if inputs_y is None else ("inputs_y", inputs_y)
        given += _sides("ys", xs if ys is None else ys, *confounder)
    sides, mask = checks.sides(measure, given, mask)

    distinct = {id(side.inputs): side.inputs for side in sides}
    confounders = {key: steps.prepare_inputs(measure, z, mask) for key, z in distinct.items()}

    def prepare_all(sides: list[checks.Side]) -> tuple[list[Prepared], np.ndarray]:
        """Stacks of prepared values, and where in them each side ended up."""
        alike = _group(
            enumerate(sides), lambda s: (s[1].data.shape, s[1].data.dtype, id(s[1].inputs))
        )
        stacks = []
        for group in alike:
            confounder = confounders[id(group[0][1].inputs)]
            stack = steps.prepare_stack(measure, [side.data for _, side in group], confounder, mask)
            stacks.append(([index for index, _ in group], stack))
        merged = _group(stacks, lambda stack: _layout(stack[1]))
        order = [index for group in merged for indices, _ in group for index in indices]
        return [_concatenate([stack for _, stack in group]) for group in merged], np.argsort(order)

    left, rows = prepare_all(sides[:count])
    right, columns = (None, rows) if symmetric else prepare_all(sides[count:])
    return _compare_all(measure, left, right)[np.ix_(rows, columns)]


def _sides(name: str, many: Collection, inputs_name: str, inputs: Collection) -> list[checks.Side]:
    """Each representation with its confounder."""
    if not isinstance(many, Mapping | Sequence):
        many = as_array(many, name)
        if many.ndim < 3:
            raise ValueError(
                f"{name} has shape {many.shape}, but must be a list of representations or a stack "
                f"of shape (M, n, ...). For one representation, pass [{name}]."
            )
    named = dict(many) if isinstance(many, Mapping) else dict(enumerate(many))
    if not named:
        raise ValueError(f"{name} is empty. Pass at least one representation.")
    if not isinstance(inputs, Mapping | Sequence):
        return [checks.Side(f"{name}[{k!r}]", x, inputs_name, inputs) for k, x in named.items()]

    inputs = checks.by_name(inputs, inputs_name, name, list(named), named)
    return [
        checks.Side(f"{name}[{k!r}]", x, f"{inputs_name}[{k!r}]", inputs[k])
        for k, x in named.items()
    ]


def _group(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _layout(stack: Prepared) -> Hashable:
    leaves, structure = jax.tree.flatten(stack)
    return structure, *((leaf.shape[1:], leaf.dtype) for leaf in leaves)


def _concatenate(stacks: list[Prepared]) -> Prepared:
    if len(stacks) == 1:
        return stacks[0]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *stacks)


@steps.compiled
def _compare_all(
    measure: Measure, left: list[Prepared], right: list[Prepared] | None
) -> Float[Array, "M N"]:
    """The table of all stacks. Without `right`, each unordered pair of stacks is compared once."""
    block = partial(steps.compare_stacks, measure)
    if right is not None:
        return jnp.block([[block(a, b) for b in right] for a in left])
    upper = jnp.block(
        [
            [
                block(a, b) if i <= j else jnp.zeros((len(a.weight), len(b.weight)), a.weight.dtype)
                for j, b in enumerate(left)
            ]
            for i, a in enumerate(left)
        ]
    )
    return jnp.where(jnp.tri(len(upper), dtype=bool), upper.T, upper)
