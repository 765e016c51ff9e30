"""Which arrays of one pass are kept, and under which names."""

import contextlib
import difflib
import re
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax

# A name, a glob pattern or a module type. None stands for every module.
Selector = str | type | None
INPUT = ":input"


class Output(NamedTuple):
    """One array of a module's call, and the selectors that pick it."""

    module: str
    part: str
    selectors: tuple[Selector, ...]
    # Whether one array is wanted of the call, and this is among several that could be it.
    has_rivals: bool = False


class Unclear(Exception):
    """An array that cannot be read without the user's word on its axes or its padding."""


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


def pieces(selector: Selector, module: str) -> tuple[str, str, str]:
    """`"blocks.*#2:1"` as its patterns for the module, the call and the part. Any may be empty."""
    if not isinstance(selector, str) or selector == module:
        return module, "", ""
    match = re.fullmatch(r"(.*?)(#[^:]*|)(:.*|)", selector, re.DOTALL)
    assert match is not None
    return match[1], match[2], match[3]


def fits(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)


class _PickedCall(NamedTuple):
    name: str
    is_method: bool
    selectors: tuple[Selector, ...]


class Selection:
    """Follows the calls of one pass through a model.

    With `main_output`, each call is to give one array: not its attention maps or its indices.
    """

    def __init__(self, selectors: tuple[Selector, ...], main_output: bool) -> None:
        self._selectors, self._main_output = selectors, main_output
        self._running: list[_PickedCall] = []
        self._names: dict[str, None] = {}
        self._matched: set[Selector] = set()

    @contextlib.contextmanager
    def calling(
        self, name: str, module: object, is_method: bool = False
    ) -> Iterator[tuple[Selector, ...]]:
        """Wraps a call of a module or of its methods, and gives the selectors that pick it."""
        caller = self._running[-1] if self._running else None
        # The model itself is no layer, and nor is a call of `super().__call__` or of a helper.
        if not name or (caller and caller.name == name and is_method >= caller.is_method):
            yield ()
            return
        picked = tuple(one for one in self._selectors if self._picks(one, name, module))
        self._names[name] = None
        self._running.append(_PickedCall(name, is_method, picked))
        try:
            yield picked
        finally:
            self._running.pop()

    def _picks(self, selector: Selector, name: str, module: object) -> bool:
        if not isinstance(selector, str):
            return selector is None or isinstance(module, selector)
        pattern = pieces(selector, name)[0]
        # So "block*" gives the blocks, and not all that is inside them.
        is_inside_a_match = any(selector in call.selectors for call in self._running)
        return pattern == name or (fnmatchcase(name, pattern) and not is_inside_a_match)

    def input(self, name: str, selectors: tuple[Selector, ...]) -> Output | None:
        """A module's first array argument is a layer only where it is asked for by name."""
        asking = tuple(one for one in selectors if pieces(one, name)[2] == INPUT)
        self._matched.update(asking)
        return Output(name, INPUT, asking) if asking else None

    def outputs(
        self,
        name: str,
        method: str,
        selectors: tuple[Selector, ...],
        arrays: Sequence[tuple[jax.tree_util.KeyPath, Any]],
    ) -> Iterator[tuple[int, Output]]:
        """The wanted ones of the arrays that a call returned, each with its number among them."""
        numbers = list(range(len(arrays)))
        if self._main_output:
            numbers = _states([array for _, array in arrays]) or numbers
        for number in numbers:
            path = jax.tree_util.keystr(arrays[number][0], simple=True, separator=".")
            part = ".".join(filter(None, [method, path if len(arrays) > 1 else ""]))
            part = f":{part}" if part else ""
            self._names[name + part] = None
            wanted = tuple(one for one in selectors if fits(part, pieces(one, name)[2] or "*"))
            self._matched.update(wanted)
            if wanted:
                yield number, Output(name, part, wanted, self._main_output and len(numbers) > 1)

    def name(
        self, kept: Sequence[tuple[Output, Any]], unclear: Sequence[tuple[Output, Unclear]]
    ) -> OrderedDict[str, Any]:
        """The arrays by name. JAX would sort the keys of a plain dict."""
        _check_rivals([output for output, _ in (*kept, *unclear)])
        totals, calls = Counter(output[:2] for output, _ in kept), Counter[tuple]()
        layers, served = OrderedDict(), set()
        for output, array in kept:
            call = f"#{calls[output[:2]]}" if totals[output[:2]] > 1 else ""
            calls[output[:2]] += 1
            self._names[name := f"{output.module}{call}{output.part}"] = None
            for one in output.selectors:
                if fits(call, pieces(one, output.module)[1] or "*"):
                    layers[name] = array
                    served.add(one)
        for output, problem in unclear:
            if not served.issuperset(output.selectors):
                raise ValueError(str(problem))
            warnings.warn(f"a layer is left out: {problem}", stacklevel=2)
        for one in self._selectors:
            if one not in served:
                is_kept = any(one in output.selectors for output, _ in kept)
                raise ValueError(self._explain(one, one in self._matched and not is_kept))
        return layers

    def _explain(self, selector: Selector, is_unreadable: bool) -> str:
        if not self._names:
            return "the model calls no module of its own, so it has no layers to capture."
        asked = f"layers={getattr(selector, '__name__', selector)!r}"
        if is_unreadable:
            return (
                f"{asked} gave no array with one row per example. Choose a module around it, or "
                "name its axes with axes=, where B may stand for all tokens of one example after "
                "another. A Flax module cannot be read inside cond, while_loop, shard_map or a "
                "custom derivative."
            )
        nearest = difflib.get_close_matches(str(selector), self._names, 5, cutoff=0)
        return f"{asked} matches nothing that the model calls. The nearest names are {nearest}."


def _states(arrays: Sequence[Any]) -> list[int]:
    """The numbers of those that hold floats and are no attention map over the first's tokens."""

    def is_attention(shape: tuple, first: tuple) -> bool:
        if len(first) != 3 or len(shape) < 3 or shape == first:
            return False
        is_square, has_queries = shape[-1] == shape[-2], shape[-2] == first[1]
        if len(shape) == 3:
            return is_square and has_queries
        # Attention in windows has a square map for each window of each example.
        return has_queries or (is_square and shape[0] != first[0])

    return [
        number
        for number, array in enumerate(arrays)
        if "float" in str(array.dtype) and not is_attention(array.shape, arrays[0].shape)
    ]


def _check_rivals(outputs: Sequence[Output]) -> None:
    rivals: dict[str, dict[str, None]] = {}
    for output in outputs:
        if output.has_rivals:
            rivals.setdefault(output.module, {})[output.module + output.part] = None
    for module, names in rivals.items():
        if len(names) > 1:
            raise ValueError(
                f"{module} returns several arrays that could be its layer: {list(names)}. Name "
                "those that you mean in layers=, where a pattern may stand before the colon. If "
                f"the model adds them up, name the module that gets the sum, followed by {INPUT!r}."
            )
