"""Which outputs of one pass are kept, and under which names."""

import contextlib
import difflib
import fnmatch
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

# A name, a glob pattern or a module type. None stands for every module.
Selector = str | type | None


class Output(NamedTuple):
    """One array that a module returned, and the selectors that picked the module."""

    module: str
    part: str
    selectors: tuple[Selector, ...]


def as_selectors(layers: Selector | Iterable[str | type]) -> tuple[Selector, ...]:
    if layers is None or isinstance(layers, str | type):
        return (layers,)
    given = tuple(layers) if isinstance(layers, Iterable) else (layers,)
    if not given:
        raise ValueError("layers is empty. Pass at least one name, or None for every module.")
    for one in given:
        if not isinstance(one, str | type):
            raise TypeError(
                f"layers holds a {type(one).__name__}, but takes names, patterns and module types."
            )
    return given


class Selection:
    """Follows the calls of one pass through a model."""

    def __init__(self, selectors: tuple[Selector, ...]) -> None:
        self._selectors = selectors
        self._running: list[tuple[str, tuple[Selector, ...]]] = []
        self._called: dict[str, None] = {}
        self._matched: set[Selector] = set()

    @contextlib.contextmanager
    def calling(self, name: str, module: object) -> Iterator[tuple[Selector, ...]]:
        """Wraps a module's call, and gives the selectors that pick it."""
        # The model itself is no layer, and `super().__call__` is no second call.
        if not name or (self._running and self._running[-1][0] == name):
            yield ()
            return
        picked = tuple(one for one in self._selectors if self._picks(one, name, module))
        self._called[name] = None
        self._matched.update(picked)
        self._running.append((name, picked))
        try:
            yield picked
        finally:
            self._running.pop()

    def _picks(self, selector: Selector, name: str, module: object) -> bool:
        if not isinstance(selector, str):
            return selector is None or isinstance(module, selector)
        if selector == name or _names_a_part(selector, name):
            return True
        # So "block*" gives the blocks, and not all that is inside them.
        is_inside_a_match = any(selector in picked for _, picked in self._running)
        return fnmatch.fnmatchcase(name, selector) and not is_inside_a_match

    def name(
        self, kept: Sequence[tuple[Output, Any]], unclear: Sequence[tuple[Output, tuple]] = ()
    ) -> OrderedDict[str, Any]:
        """The arrays by name. JAX would sort the keys of a plain dict.

        `unclear` has the shapes of those that could not be pooled, as their channels are unknown.
        """
        totals, calls = Counter(output[:2] for output, _ in kept), Counter[tuple]()
        layers, served, names = OrderedDict(), set(), list(self._called)
        for output, array in kept:
            call = f"#{calls[output[:2]]}" if totals[output[:2]] > 1 else ""
            calls[output[:2]] += 1
            names.append(name := f"{output.module}{call}{output.part}")
            for one in output.selectors:
                if not _names_a_part(one, output.module) or one in (name, output.module + call):
                    layers[name] = array
                    served.add(one)
        for output, shape in unclear:
            problem = (
                f"cannot tell which axis of {output.module}{output.part}, of shape {shape}, holds "
                f"the channels. Name its axes, as in axes={{{output.module!r}: "
                f"'BC{'DHW'[2 - len(shape) :]}'}}, or pass a function as pool."
            )
            if not served.issuperset(output.selectors):
                raise ValueError(problem)
            if not all(_names_a_part(one, output.module) for one in output.selectors):
                warnings.warn(f"a layer is left out: {problem}", stacklevel=2)
        for one in self._selectors:
            if one not in served:
                raise ValueError(self._explain(one, names))
        return layers

    def _explain(self, selector: Selector, names: list[str]) -> str:
        if not names:
            return "the model calls no module of its own, so it has no layers to capture."
        asked = f"layers={getattr(selector, '__name__', selector)!r}"
        is_part = any(_names_a_part(selector, name) for name in self._called)
        if selector in self._matched and not is_part:
            return (
                f"{asked} gave no array with one row per example. Choose a module around it, "
                "or name its axes with axes=. A Flax module cannot be read inside cond, "
                "while_loop, shard_map or a custom derivative."
            )
        nearest = difflib.get_close_matches(str(selector), dict.fromkeys(names), 5, cutoff=0)
        return f"{asked} matches nothing that the model calls. The nearest names are {nearest}."


def _names_a_part(selector: Selector, module: str) -> bool:
    return isinstance(selector, str) and selector.startswith((f"{module}#", f"{module}:"))


def part_names(paths: Sequence[jax.tree_util.KeyPath]) -> list[str]:
    """The suffix of each array in one output. An only array needs none."""
    if len(paths) == 1:
        return [""]
    return [":" + jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
