"""Cover the missing cells with tiles, and compare the prepared values along their edges."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax

from jdsim.core.prepared import Prepared
from jdsim.linalg.forms import Factor
from jdsim.storage.table import Table, record, without_side
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.shelf import Outline, Shelf

_PADDING = ""


class Item(NamedTuple):
    """A prepared value that some missing cell needs."""

    key: str
    outline: Outline
    # The number of the host that holds it.
    holder: int
    # Only items of one group share an edge.
    group: Hashable


class Edge(NamedTuple):
    """The values down or across one tile. Every device holds `size` of them, padding included."""

    keys: list[str]
    # The keys that this host holds.
    own: list[str]
    template: Prepared
    size: int


def edges(
    items: list[Item], opposite: list[Item], placement: Placement, shelf: Shelf
) -> list[Edge]:
    """Values stack only if their shapes agree, so each edge has those of one template."""
    templates = _templates(items, opposite, placement, shelf)
    groups: dict[tuple[Hashable, Hashable], list[dict[str, None]]] = defaultdict(
        lambda: [{} for _ in range(placement.holders)]
    )
    distinct: dict[Hashable, Prepared] = {}
    for item, template in zip(items, templates, strict=True):
        distinct[_shapes(template)] = template
        groups[_shapes(template), item.group][item.holder][item.key] = None

    found = []
    for (shapes, _), by_holder in groups.items():
        longest = max(map(len, by_holder))
        size = placement.plan.tile(longest, placement.devices, distinct[shapes])
        step = size * placement.devices
        for start in range(0, longest, step):
            chunks = [list(held)[start : start + step] for held in by_holder]
            keys = [key for chunk in chunks for key in chunk + [_PADDING] * (step - len(chunk))]
            found.append(Edge(keys, chunks[placement.holder], distinct[shapes], size))
    return found


def _shapes(template: Prepared) -> Hashable:
    leaves, structure = jax.tree.flatten(template)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def _factor_width(template: Prepared) -> int:
    """0 for a value that is no factor."""
    parts = jax.tree.leaves(template, is_leaf=lambda part: isinstance(part, Factor))
    return next((part.left.shape[1] for part in parts if isinstance(part, Factor)), 0)


def _templates(
    items: list[Item], opposite: list[Item], placement: Placement, shelf: Shelf
) -> list[Prepared]:
    """Each item's own template, or a wider one where padding costs less than another program."""
    templates = [shelf.template(item.outline) for item in items]
    widths = list(map(_factor_width, templates))
    columns = Counter[int]()
    for width in (_factor_width(shelf.template(item.outline)) for item in opposite):
        columns[width] += width or templates[0].rows
    wider: dict[Hashable, tuple[int, Prepared]] = {}
    chosen = {}
    for i in sorted((i for i, width in enumerate(widths) if width), key=lambda i: -widths[i]):
        own = _shapes(templates[i])
        if own not in chosen:
            leaves, structure = jax.tree.flatten(templates[i])
            kind = structure, leaves[0].dtype
            width, _ = wider.setdefault(kind, (widths[i], templates[i]))
            added = (width - widths[i]) * widths.count(widths[i])
            if not placement.plan.worth_widening(templates[i].rows, added, [*columns.values()]):
                wider[kind] = widths[i], templates[i]
            chosen[own] = wider[kind][1]
    return [chosen.get(_shapes(template), template) for template in templates]


def compare_tiles(
    left: list[Edge], right: list[Edge], table: Table, placement: Placement, shelf: Shelf
) -> Iterator[dict[str, Any]]:
    """Records of the missing scores, a tile at a time. The caller puts each in the table."""

    def load(edge: Edge) -> Prepared:
        values = placement.hosts.own(lambda: [shelf.get(without_side(key)) for key in edge.own])
        return placement.stack(values, edge.template, edge.size)

    for a in left:
        held = None
        for b in right:
            missing = table.missing(a.keys, b.keys)
            if not missing.any():
                continue
            held = load(a) if held is None else held
            is_same = a.keys == list(map(without_side, b.keys))
            scores = placement.compare(held, held if is_same else load(b), missing)
            yield record(a.keys, b.keys, scores, missing, table.undefined)
