"""Refuse at its start a sweep whose prepared values the disk cannot hold."""

import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from jdsim.core.arguments import describe_bytes
from jdsim.core.costs import Sizes
from jdsim.sweeps.plan import Plan


def check_disk(
    plan: Plan,
    layers: Sequence[Sizes | None],
    read_sizes: Callable[[int], Sizes],
    nbytes: Callable[[Sizes], float],
    folder: Path,
    elsewhere: float,
) -> None:
    """`layers` has None where only reading can tell. `elsewhere` is the room outside `folder`."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    known = [sizes for sizes in layers if sizes]
    unknown = [index for index, sizes in enumerate(layers) if not sizes]

    def at_most(sizes: Sizes) -> int:
        n, p, p0, itemsize = sizes
        return 2 * itemsize * n * (n if plan.cost(n, p, p0).is_dense else p + p0)

    def needed(size_of: Callable[[Sizes], float], samples: Sequence[Sizes] = ()) -> float:
        """Unknown layers count as the smallest, so as not to refuse a sweep that fits."""
        smallest = min(map(size_of, [*known, *samples]), default=0)
        return sum(map(size_of, known)) + len(unknown) * smallest - elsewhere

    # Each step takes longer, and is made only if the one before found too little room.
    if needed(cache(at_most)) <= free or needed(nbytes := cache(nbytes)) <= free:
        return
    samples = [read_sizes(index) for index in unknown[len(unknown) // 2 :: -(-len(layers) // 4)]]
    if (short := needed(nbytes, samples)) > free:
        raise ValueError(
            f"the prepared layers need about {describe_bytes(short)} in {existing}, which has "
            f"{describe_bytes(free)} free. Pass a larger precision, such as 0.01, or fewer layers. "
            "Or use another disk: that of store=, or else of the TMPDIR variable."
        )
