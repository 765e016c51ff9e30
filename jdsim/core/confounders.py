"""Several confounders as one argument, and how to tell when two layers share a confounder."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax

T = TypeVar("T")


@jax.tree_util.register_pytree_node_class
class Confounders:
    """Several confounders to regress out at once. It goes wherever one confounder goes.

    Slopes on Grams are fitted by non-negative least squares, and slopes on distances by ordinary
    least squares. A repeated or constant member changes nothing. Each member is a raw array with
    one row per example or, where there are several layers, a mapping with one array for each.

    >>> a, b, noise_x, noise_y = jax.random.normal(jax.random.key(0), (4, 500, 5))
    >>> x, y = jnp.hstack([a, b, noise_x]), jnp.hstack([a, b, noise_y])
    >>> print(f"{dcka(x, y, a):.1f} {dcka(x, y, Confounders(a, b)):.1f}")
    0.5 0.0
    """

    def __init__(self, *members: Any) -> None:
        if not members or any(member is None for member in members):
            raise ValueError("Confounders needs at least one member, and none may be None.")
        self.members = tuple(one for member in members for one in members_of(member))

    def __repr__(self) -> str:
        return f"<Confounders with {len(self.members)} members>"

    def tree_flatten(self) -> tuple[tuple, None]:
        return self.members, None

    @classmethod
    def tree_unflatten(cls, _: None, members: Iterable) -> "Confounders":
        # JAX rebuilds a pytree around placeholders, which the constructor would refuse.
        rebuilt = cls.__new__(cls)
        rebuilt.members = tuple(members)
        return rebuilt


def members_of(inputs: Any) -> tuple:
    """The confounders that `inputs` stands for: none, itself, or its members."""
    if inputs is None:
        return ()
    return inputs.members if isinstance(inputs, Confounders) else (inputs,)


def map_members(function: Callable[[Any], Any], inputs: Any) -> Any:
    """`inputs` with `function` applied to each confounder in it."""
    if isinstance(inputs, Confounders):
        return Confounders(*map(function, inputs.members))
    return None if inputs is None else function(inputs)


def map_named(function: Callable[[Any, str], Any], inputs: Any, name: str) -> Any:
    """The same, where `function` also gets the name that errors give each confounder."""
    if not isinstance(inputs, Confounders):
        return map_members(lambda one: function(one, name), inputs)
    return Confounders(*(function(m, f"{name}.members[{i}]") for i, m in enumerate(inputs.members)))


def identity(inputs: Any) -> Hashable:
    """Equal for confounders that are the same arrays in memory, for as long as those live."""
    return isinstance(inputs, Confounders), *map(id, members_of(inputs))


def once_each(
    function: Callable[[Any], T], values: Iterable, confounder: Callable[[Any], Any] = lambda v: v
) -> list[T]:
    """`function` of each value. Values with the same `confounder` share the first one's result."""
    values, results = list(values), {}
    for value in values:
        if (key := identity(confounder(value))) not in results:
            results[key] = function(value)
    return [results[identity(confounder(value))] for value in values]
