"""The one loop of a sweep: cover the missing cells with blocks, score each, and save it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.sweeps.plan import Plan
from jdsim.sweeps.run import Run
from jdsim.sweeps.store.table import Block, ScoreTable


class Stack(NamedTuple):
    """Layers of one shape, which go to the devices together."""

    # Only stacks of one group share a side of a block, so that it has few unwanted cells.
    group: Hashable
    # Those on each device, filled up with "" to one length.
    keys: list[list[str]]
    # On each device.
    nbytes: int
    load: Callable[[], Any]


# The stacks down or across one block.
Side = list[Stack]
# From the loaded sides, or None for a second that is the first, and the wanted cells.
Score = Callable[[list, list | None, np.ndarray], Any]


def fill(
    run: Run,
    plan: Plan,
    table: ScoreTable,
    stacks: list[Stack],
    score: Score,
    folder: str = "scores",
) -> None:
    """The devices work on one block while the next is read, and the last is saved in `folder`."""
    left, right = (
        _sides((s for s in stacks if not needed.isdisjoint(itertools.chain(*s.keys))), plan)
        for needed in table.unfinished()
    )
    running: Block | None = None

    def load(side: Side) -> list:
        if _nbytes(side) > plan.side_bytes:
            # There is no room for it beside the running block.
            jax.block_until_ready(running)
        return run.hosts.own(lambda: [stack.load() for stack in side])

    def save(block: Block | None) -> None:
        if block:
            done = block._replace(scores=np.asarray(block.scores))
            run.on_store(lambda store: store.write(folder, table.record(done)))
            table.put(done)
            bar.update(int(done.cells.sum()))

    with run.bar("comparing", "pair", total=table.count_missing()) as bar:
        for a in left:
            x, down = _keys(a), None
            for b in right:
                if not (cells := table.missing(x, y := table.as_y(_keys(b)))).any():
                    continue
                table.expect(x, y, cells)
                down = down or load(a)
                across = None if b == a else load(b)
                last = jax.block_until_ready(running)
                running, across = Block(x, y, cells, score(down, across, cells)), None
                save(last)
        save(running)


def _sides(stacks: Iterable[Stack], plan: Plan) -> list[Side]:
    def fits(side: Side) -> bool:
        count = sum(len(stack.keys[0]) for stack in side)
        return len(side) == 1 or plan.fits_a_side(count, _nbytes(side))

    by_group, sides = defaultdict(list), []
    for stack in stacks:
        by_group[stack.group].append(stack)
    for alike in by_group.values():
        # Dealt out in turn, the stacks give sides of the same shapes, which share their program.
        deals = ([alike[start::count] for start in range(count)] for count in itertools.count(1))
        sides += next(dealt for dealt in deals if all(map(fits, dealt)))
    return sides


def _keys(side: Side) -> list[str]:
    """In the order of the engine's rows: device by device."""
    by_device = zip(*(stack.keys for stack in side), strict=True)
    return [key for on_device in by_device for keys in on_device for key in keys]


def _nbytes(side: Side) -> int:
    return sum(stack.nbytes for stack in side)
