"""Cover the missing cells with blocks, and hand the values along their edges to the engine."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.core.prepared import Prepared
from jdsim.sweeps.known_scores import Table, as_y, record
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.prepared_files import Outline
from jdsim.sweeps.shelf import Shelf

_PADDING = ""
# The place of an edge that is not in the band.
_PASSING = -1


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
# The keys down and across a block, its scores on the devices, and the cells that it is for.
_Running = tuple[list[str], list[str], jax.Array, np.ndarray]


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
    return placement.plan.fits_an_edge(sum(stack.size for stack in edge), _nbytes(edge))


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


def _nbytes(edge: Edge) -> int:
    return sum(stack.size * stack.outline.nbytes for stack in edge)


def _bands(left: list[Edge], placement: Placement, shelf: Shelf) -> list[list[Edge]]:
    """Groups of edges that stay on the devices, while each edge of the other side passes once.

    They take the shelf's room, so they are formed only where that saves reading.
    """
    plan, bands = placement.plan, [[left[0]]]
    for edge in left[1:]:
        if sum(map(_nbytes, [*bands[-1], edge])) / plan.shards > plan.band_bytes:
            bands.append([])
        bands[-1].append(edge)
    spilled = max(placement.hosts.each(lambda: shelf.spilled_share))
    if spilled * len(left) <= len(bands) + 1:
        return [[edge] for edge in left]
    placement.hosts.own(lambda: shelf.make_room(math.inf))
    return bands


def compare_blocks(
    left: list[Edge], right: list[Edge], table: Table, placement: Placement, shelf: Shelf
) -> Iterator[dict[str, Any]]:
    """Records of the missing scores, a block at a time. The caller puts each in the table.

    The devices work on one block while the next is read and the last is saved.
    """
    plan, running = placement.plan, list[_Running]()

    def load(edge: Edge) -> list[Prepared]:
        def joined(stack: Stack) -> Prepared:
            own = stack.keys_by_device[placement.holder * placement.devices :][: placement.devices]
            parts = [shelf.stack(keys, d, stack.outline, stack.size) for d, keys in enumerate(own)]
            return placement.join(parts)

        if _nbytes(edge) > plan.edge_bytes:
            # There is no room for it beside the running block.
            jax.block_until_ready(running)
        return placement.hosts.own(lambda: list(map(joined, edge)))

    def finished(x: list[str], y: list[str], scores: Any, cells: np.ndarray) -> dict[str, Any]:
        return record(x, y, np.asarray(scores), cells, table.undefined)

    for band in _bands(left, placement, shelf) if left else []:
        held: dict[int, list[Prepared]] = {}
        for b in right:
            y = [as_y(key, symmetric=plan.measure.symmetric) for key in _keys(b)]
            place = band.index(b) if b in band else _PASSING
            held.pop(_PASSING, None)
            for i, a in enumerate(band):
                if not (missing := table.missing(x := _keys(a), y)).any():
                    continue
                table.expect(x, y, missing)
                for index, edge in ((i, a), (place, b)):
                    held[index] = held.get(index) or load(edge)
                last = jax.block_until_ready(running)
                scores = placement.compare(held[i], None if i == place else held[place], missing)
                running = [(x, y, scores, missing)]
                yield from itertools.starmap(finished, last)
    yield from itertools.starmap(finished, running)
