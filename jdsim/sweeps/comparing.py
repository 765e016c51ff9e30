"""Cover the missing cells with blocks, and hand the values along their edges to the engine."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jdsim.core.prepared import Prepared
from jdsim.storage.known_scores import Table, as_y, record
from jdsim.storage.prepared_files import Outline
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.shelf import Shelf

_PADDING = ""


class Value(NamedTuple):
    """A prepared value that some missing cell needs."""

    key: str
    outline: Outline
    # The number of the host that holds it.
    holder: int
    # Only values of one group share an edge.
    group: Hashable


class Stack(NamedTuple):
    """Values of one shape. Each device of the mesh holds up to `size` of them, and then zeros."""

    keys_by_device: list[list[str]]
    outline: Outline
    size: int


# The values down or across one block.
Edge = list[Stack]


def edges(values: Iterable[Value], placement: Placement) -> list[Edge]:
    alike: dict[Hashable, dict[str, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for value in values:
        alike[value.group][value.outline.shapes].append(value)

    found = []
    for by_shape in alike.values():
        stacks = [s for shapes in sorted(by_shape) for s in _stacks(by_shape[shapes], placement)]
        # Dealt out in turn, the stacks give edges of the same shapes, which share their program.
        for count in itertools.count(1):
            dealt = [stacks[start::count] for start in range(count)]
            if all(len(edge) == 1 or _fits(edge, placement) for edge in dealt):
                break
        found += dealt
    return found


def _fits(edge: Edge, placement: Placement) -> bool:
    nbytes = sum(stack.size * stack.outline.nbytes for stack in edge)
    return placement.plan.fits_an_edge(sum(stack.size for stack in edge), nbytes)


def _stacks(values: list[Value], placement: Placement) -> Iterator[Stack]:
    """They are cut as the shelf cuts them, so that it has most of them ready."""
    outline, devices = values[0].outline, placement.devices
    held = [[v.key for v in values if v.holder == holder] for holder in range(placement.holders)]
    step = placement.plan.stack_size(outline.nbytes) * devices
    for start in range(0, max(map(len, held)), step):
        parts = [keys[start : start + step] for keys in held]
        by_device = [keys[device::devices] for keys in parts for device in range(devices)]
        yield Stack(by_device, outline, math.ceil(max(map(len, parts)) / devices))


def _keys(edge: Edge) -> list[str]:
    """In the order of the engine's rows: device by device."""
    padded = ([k + [_PADDING] * (s.size - len(k)) for k in s.keys_by_device] for s in edge)
    return [key for on_device in zip(*padded, strict=True) for keys in on_device for key in keys]


def compare_blocks(
    left: list[Edge], right: list[Edge], table: Table, placement: Placement, shelf: Shelf
) -> Iterator[dict[str, Any]]:
    """Records of the missing scores, a block at a time. The caller puts each in the table."""

    def load(stack: Stack) -> Prepared:
        own = stack.keys_by_device[placement.holder * placement.devices :][: placement.devices]
        parts = [shelf.stack(keys, d, stack.outline, stack.size) for d, keys in enumerate(own)]
        return placement.join(parts)

    def load_edge(edge: Edge) -> list[Prepared]:
        return placement.hosts.own(lambda: list(map(load, edge)))

    symmetric = placement.plan.measure.symmetric
    columns = [[as_y(key, symmetric=symmetric) for key in _keys(edge)] for edge in right]
    for a in left:
        x, held = _keys(a), None
        for b, y in zip(right, columns, strict=True):
            missing = table.missing(x, y)
            if missing.any():
                held = held or load_edge(a)
                scores = placement.compare(held, None if a == b else load_edge(b), missing)
                yield record(x, y, scores, missing, table.undefined)
