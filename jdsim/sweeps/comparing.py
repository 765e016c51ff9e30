"""Cover the missing cells with tiles, and compare the prepared values along their edges."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jdsim.core.prepared import Prepared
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


def edges(items: Iterable[Item], placement: Placement, shelf: Shelf) -> list[Edge]:
    """Values stack only if their shapes agree, so each edge has those of one template."""
    templates: dict[Hashable, Prepared] = {}
    groups: dict[tuple[Hashable, Hashable], list[dict[str, None]]] = defaultdict(
        lambda: [{} for _ in range(placement.holders)]
    )
    for item in items:
        template = shelf.template(item.outline)
        leaves, structure = jax.tree.flatten(template)
        shapes: Hashable = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        templates[shapes] = template
        groups[shapes, item.group][item.holder][item.key] = None

    found = []
    for (shapes, _), by_holder in groups.items():
        longest = max(map(len, by_holder))
        size = placement.plan.tile(longest, placement.devices, templates[shapes])
        step = size * placement.devices
        for start in range(0, longest, step):
            chunks = [list(held)[start : start + step] for held in by_holder]
            keys = [key for chunk in chunks for key in chunk + [_PADDING] * (step - len(chunk))]
            found.append(Edge(keys, chunks[placement.holder], templates[shapes], size))
    return found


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
