"""From the user's mappings to a flat list of representations, each with its confounder."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from jdsim.core.arguments import Data
from jdsim.core.confounders import Confounders
from jdsim.core.grid import Grid, Label, Match
from jdsim.core.measure import Measure
from jdsim.core.sources import Reader, Source, in_memory, together, unstacked
from jdsim.linalg.devices import spans_hosts


class Entry(NamedTuple):
    label: Label
    data: Source
    inputs: Source


class Request(NamedTuple):
    """The representations that some cell needs, and the places in that list of each side's."""

    entries: list[Entry]
    xs: list[int]
    ys: list[int]
    grid: Grid
    # Whether reading an entry may take all hosts.
    spans_hosts: bool = False

    def groups(self) -> list[int]:
        """A number for each entry, which is equal for those that meet the same others."""
        kinds = [
            (index < len(self.xs), entry.label[-1] if self.grid.match else None)
            for index, entry in enumerate(self.entries)
        ]
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        return [numbers[kind] for kind in kinds]


def gather(
    xs: Mapping,
    ys: Mapping | None,
    inputs: Data,
    inputs_y: Data,
    measure: Measure,
    match: Match,
    mesh: Mesh | None = None,
) -> Request:
    """Values that a mapping computes on demand are read with `mesh` set."""
    if not measure.deconfounded:
        inputs = inputs_y = None
    reader = Reader(mesh)
    x_sources = unstacked(_flatten(reader, "xs", xs), measure.data_kind)
    y_sources = (
        x_sources if ys is None else unstacked(_flatten(reader, "ys", ys), measure.data_kind)
    )
    grid = Grid.of(list(x_sources), list(y_sources), match)

    def side(
        name: str,
        sources: dict[Label, Source],
        labels: Sequence[Label],
        z: Source,
        listed_for: Sequence[Label] = (),
    ) -> list[Entry]:
        confounders = _confounders(reader, z, name, list(sources), labels, listed_for)
        return [Entry(label, sources[label], confounders[label]) for label in labels]

    shared = _source("inputs", inputs)
    left = side("xs", x_sources, grid.x, shared)
    rows = list(range(len(left)))
    if ys is None and inputs_y is None and grid.x == grid.y:
        right = []
    elif inputs_y is None:
        right = side("ys", y_sources, grid.y, shared, list(x_sources))
    else:
        right = side("ys", y_sources, grid.y, _source("inputs_y", inputs_y))
    columns = [len(left) + i for i in range(len(right))] or rows
    is_spanning = reader.spans_hosts or spans_hosts([inputs, inputs_y])
    return Request(left + right, rows, columns, grid, is_spanning)


def for_each(
    inputs: Data, inputs_name: str, side: str, names: list, listed_for: Sequence = ()
) -> list[tuple[str, Data]]:
    """The confounder of each named layer, with the name that errors give it."""
    labels, owners = ([(name,) for name in some] for some in (names, listed_for))
    found = _confounders(Reader(None), in_memory(inputs_name, inputs), side, labels, labels, owners)
    return [(found[label].name, found[label].read()) for label in labels]


def _source(name: str, value: Data) -> Source:
    return value if isinstance(value, Source) else in_memory(name, value)


def _flatten(reader: Reader, name: str, mapping: Mapping) -> dict[Label, Source]:
    if not isinstance(mapping, Mapping):
        raise TypeError(
            f"{name} is a {type(mapping).__name__}, but must map names to arrays, as in "
            "{'layer1': array}. For a list, use dict(enumerate(arrays)) or pairwise."
        )
    children = reader.children(name, mapping)
    if children and reader.is_nested(mapping, children):
        sources: dict[Label, Source] = {
            (model, layer): source
            for model, child in children.items()
            for layer, source in reader.layers(child).items()
        }
    else:
        sources = {(key,): source for key, source in children.items()}
    if not sources:
        raise ValueError(f"{name} is empty. Pass at least one representation.")
    return sources


def _confounders(
    reader: Reader,
    source: Source,
    side: str,
    given: Sequence[Label],
    needed: Sequence[Label],
    listed_for: Sequence[Label],
) -> dict[Label, Source]:
    """The confounder of each needed label. One array serves all the labels below it.

    `listed_for` has the labels of xs where ys borrows its confounders, and is otherwise empty.
    """
    value = source.preview
    if isinstance(value, Confounders):
        members = [_source(f"{source.name}.members[{i}]", m) for i, m in enumerate(value.members)]
        each = [_confounders(reader, member, side, given, needed, listed_for) for member in members]
        return {label: together(source.name, [one[label] for one in each]) for label in needed}
    if not needed[0] or not isinstance(value, Mapping | Sequence):
        return dict.fromkeys(needed, source)
    if isinstance(value, Mapping) and len(needed[0]) == 2 and _is_by_layer(source, side, needed):
        # Every model then has the same confounders.
        layers = [label[1:] for label in needed]
        by_layer = _confounders(reader, source, f"{side}[...]", layers, layers, ())
        return {label: by_layer[label[1:]] for label in needed}
    groups = given, needed, listed_for
    names, wanted, owners = (list(dict.fromkeys(a[0] for a in labels if a)) for labels in groups)
    named = _by_name(value, source.name, side, names, wanted, owners)
    children = reader.children(source.name, named)

    found: dict[Label, Source] = {}
    for name in wanted:
        below = [[a[1:] for a in labels if a[:1] == (name,)] for labels in groups]
        child = children[name]
        if below[1][0] and child.is_opaque:
            child = reader.resolve(child)
        inside = _confounders(reader, child, f"{side}[{name!r}]", *below)
        found |= {(name, *label): confounder for label, confounder in inside.items()}
    return found


def _is_by_layer(inputs: Source, side: str, labels: Sequence[Label]) -> bool:
    """Whether the keys of a mapping of confounders name the layers of a nested side."""
    keys, (models, layers) = set(inputs.preview), map(set, zip(*labels, strict=True))
    if not models <= keys:
        return layers <= keys or not (models & keys or layers.isdisjoint(keys))
    values = inputs.preview.values() if isinstance(inputs.preview, dict) else []
    if layers <= keys and not any(isinstance(value, Mapping) for value in values):
        raise ValueError(
            f"the keys of {inputs.name} could name either the models or the layers of {side}. "
            "Pass {model: {layer: array}}."
        )
    return False


def _by_name(
    values: Mapping | Sequence,
    values_name: str,
    side: str,
    names: list,
    needed: Iterable,
    listed_for: Sequence = (),
) -> Mapping:
    """One confounder for each of a side's `names`, as a mapping with all that are `needed`.

    `listed_for` has the names of xs, if ys borrows a list of confounders that was made for those.
    """
    needed = list(needed)
    if isinstance(values, Sequence):
        if len(values) == len(listed_for) and set(needed) <= set(listed_for):
            return dict(zip(listed_for, values, strict=True))
        if moved := [
            n for i, n in enumerate(names) if n in listed_for and listed_for.index(n) != i
        ]:
            raise ValueError(
                f"{values_name} is a list, but {moved[0]!r} has one place in xs and another in ys. "
                "Pass a mapping by name, or inputs_y."
            )
        if len(values) != len(names):
            raise ValueError(
                f"{values_name} lists {len(values)} confounders, but {side} has {len(names)} "
                "entries. Pass one for each, or one array for all."
            )
        return dict(zip(names, values, strict=True))
    keys = list(values)  # `in` would make a lazy mapping compute the value
    if missing := [name for name in needed if name not in keys]:
        raise ValueError(
            f"{values_name} has no confounder for {side}[{missing[0]!r}]. Its keys are {keys}."
        )
    return values
