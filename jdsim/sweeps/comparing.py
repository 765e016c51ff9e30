"""Cover the missing cells with tiles of prepared values, and compare them."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jdsim.measures.prepared import Prepared
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.shelf import Layout, Shelf
from jdsim.sweeps.table import Table, record

_PADDING = ""


class Item(NamedTuple):
    """A prepared value, the part of each tile that holds it, and its company in them."""

    key: str
    layout: Layout
    part: int
    company: Hashable


class Side(NamedTuple):
    """One side of a tile: the keys of all its parts, each padded to `size` on every device."""

    keys: list[str]
    own: list[str]
    template: Prepared
    size: int


def tile_sides(items: Iterable[Item], placement: Placement, shelf: Shelf) -> list[Side]:
    groups: dict[tuple[str, Hashable], list[dict[str, None]]] = defaultdict(
        lambda: [{} for _ in range(placement.parts)]
    )
    for item in items:
        groups[json.dumps(item.layout), item.company][item.part][item.key] = None

    sides = []
    for (layout, _), parts in groups.items():
        template, longest = shelf.template(json.loads(layout)), max(map(len, parts))
        size = placement.plan.tile(longest, placement.lanes, template)
        step = size * placement.lanes
        for start in range(0, longest, step):
            chunks = [list(part)[start : start + step] for part in parts]
            keys = [key for chunk in chunks for key in chunk + [_PADDING] * (step - len(chunk))]
            sides.append(Side(keys, chunks[placement.own_part], template, size))
    return sides


def compare_tiles(
    left: list[Side], right: list[Side], table: Table, placement: Placement, shelf: Shelf
) -> Iterator[dict[str, Any]]:
    """Records of the missing scores, a tile at a time. The caller puts each in the table."""

    def load(side: Side) -> Prepared:
        return placement.tile([shelf.get(key) for key in side.own], side.template, side.size)

    for a in left:
        held = None
        for b in right:
            missing = table.missing(a.keys, b.keys)
            if not missing.any():
                continue
            held = load(a) if held is None else held
            scores = placement.compare(held, held if a.keys == b.keys else load(b), missing)
            yield record(a.keys, b.keys, scores, missing, table.undefined)
