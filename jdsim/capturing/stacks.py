"""Find the parameters of Flax layers that are stacked along a first axis, to be run by a scan."""

from collections.abc import Mapping
from typing import Any

import jax

Path = tuple[str, ...]


def names_of(path: jax.tree_util.KeyPath) -> Path:
    """The keys of the dicts on a path. What follows them is a variable's wrapper."""
    return tuple(str(step.key) for step in path if isinstance(step, jax.tree_util.DictKey))


def shapes_of(tree: Any) -> dict[Path, tuple[int, ...]]:
    return {names_of(path): jax.numpy.shape(a) for path, a in jax.tree.leaves_with_path(tree)}


def stacks(shapes: Mapping[Path, tuple[int, ...]]) -> dict[Path, list[Path]]:
    """For each module that holds a stack, the paths of the stacked parameters.

    Nothing but the shapes shows a stack. Its parameters share their first axis, and one of them has
    three or more axes, with fewer layers along the first than it has inputs along the second.
    """
    found: dict[Path, list[Path]] = {}
    for path, shape in shapes.items():
        if len(shape) < 3 or not 1 < shape[0] < shape[1]:
            continue
        for module in (path[:end] for end in range(len(path))):
            inside = [other for other in shapes if other[: len(module)] == module]
            if all(shapes[other][:1] == shape[:1] for other in inside):
                break
        else:
            # Plain parameters may stand beside others. A kernel with a plain bias is a convolution.
            if len(shapes.get((*module, "bias"), ())) == 1:
                continue
            inside = [one for one in inside if one[:-1] == module and shapes[one][:1] == shape[:1]]
        # A module whose only child is a stack of layers is a wrapper, and not the stack.
        while len({one[: len(module) + 1] for one in inside}) == 1 and inside[0][:-1] != module:
            module = inside[0][: len(module) + 1]
        found[module] = inside
    return found
