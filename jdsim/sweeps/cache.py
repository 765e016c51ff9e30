"""Where prepared layers wait to be compared: on the devices, and then in memory maps."""

import itertools
import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.core.arguments import describe_bytes
from jdsim.core.costs import Sizes
from jdsim.core.files import to_disk
from jdsim.core.prepared import Prepared
from jdsim.sweeps import programs
from jdsim.sweeps.blocks import Stack
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.store.place import Place
from jdsim.sweeps.store.prepared_files import Outline, PreparedFiles


class Cache:
    """Pytrees on the devices, by name. To make room, the oldest go to files in `folder`."""

    def __init__(self, room: float, folder: Path) -> None:
        self.room, self._folder = room, folder
        self.held: dict[Hashable, Any] = {}
        self._used: Counter[jax.Device] = Counter()
        self._on_disk: dict[Hashable, Callable[[], Any]] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self.held or name in self._on_disk

    def __getitem__(self, name: Hashable) -> Any:
        return self.held[name] if name in self.held else self._on_disk[name]()

    def put(self, name: Hashable, tree: Any) -> None:
        self.held[name] = tree
        self._used += _bytes_by_device(tree)

    def take(self, name: Hashable) -> Any:
        """Stop holding a tree on the devices, and return it."""
        tree = self.held.pop(name, None)
        self._used -= _bytes_by_device(tree)
        return tree

    def make_room(self, room: float = math.inf) -> None:
        """From now on, each device has at most that room."""
        self.room = min(self.room, room)
        while self.held and max(self._used.values(), default=0) > self.room:
            tree = self.take(name := next(iter(self.held)))
            if name not in self._on_disk:
                self._on_disk[name] = to_disk(tree, self._folder)


def _bytes_by_device(tree: Any) -> Counter[jax.Device]:
    used: Counter[jax.Device] = Counter()
    for leaf in jax.tree.leaves(tree):
        size = math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        used.update(dict.fromkeys(leaf.sharding.addressable_devices, size))
    return used


class Pile(NamedTuple):
    """One host's share of a `Stack`. Its layers are dealt out to the host's devices in turn."""

    group: int
    outline: Outline
    keys: list[str]


class PreparedLayers:
    """Those of this host. With a `folder` of a store, each is also kept there for later sweeps."""

    def __init__(self, placement: Placement, folder: Place | None, scratch: Path) -> None:
        self._placement, self._plan, self._folder = placement, placement.plan, folder
        self._files, self._scratch = PreparedFiles(self._plan.way, folder, scratch), scratch
        self.cache = Cache(self._plan.cache_bytes(0), scratch)
        self._piles: dict[Hashable, list[Pile]] = defaultdict(list)
        self.is_defined: dict[str, bool] = {}

    def put(self, key: str, value: Prepared, sizes: Sizes, group: int) -> None:
        """Take a stack of one."""
        self._hold(key, value, sizes, group)
        self._files.write(key, value)

    def find(self, key: str, sizes: Sizes, group: int) -> bool:
        """Whether the layer is here. A damaged file is not, and will be written again."""
        if key not in self.is_defined and (value := self._files.find(key, sizes)):
            self._hold(key, value, sizes, group)
        return key in self.is_defined

    def piles(self) -> list[Pile]:
        """Call it once all layers are here."""
        for *_, last in self._piles.values():
            self._stack_up(last)
        return list(itertools.chain(*self._piles.values()))

    def stacks(self, by_host: Sequence[list[Pile]]) -> list[Stack]:
        """Each host's first pile of a group and shape joins the others' first, and so on."""
        alike: dict[tuple, list[list[Pile]]] = defaultdict(lambda: [[] for _ in by_host])
        for host, piles in enumerate(by_host):
            for group, (sizes, shapes, nbytes), keys in piles:
                alike[group, shapes][host].append(
                    Pile(group, Outline(Sizes(*sizes), shapes, nbytes), keys)
                )
        rows = (row for kind in sorted(alike) for row in itertools.zip_longest(*alike[kind]))
        return list(map(self._stack, rows))

    def _stack(self, by_host: Sequence[Pile | None]) -> Stack:
        group, outline, _ = next(filter(None, by_host))
        dealt = [self._by_device(pile.keys if pile else []) for pile in by_host]
        size = max(len(keys[0]) for keys in dealt)
        padded = [[*keys, *[""] * (size - len(keys))] for keys in itertools.chain(*dealt)]
        load = partial(self._load, dealt[self._placement.holder], outline, size)
        return Stack(group, padded, size * outline.nbytes, load)

    def _load(self, by_device: list[tuple[str, ...]], outline: Outline, size: int) -> Prepared:
        def on_device(device: int, keys: tuple[str, ...]) -> Prepared:
            parts = [self.cache[name] for name in ([keys] if keys in self.cache else keys)]
            if lacking := size - len(keys):
                parts += [self._placement.put(self._files.zeros(outline), device)] * lacking
            return programs.concatenate(*parts) if parts[1:] else parts[0]

        return self._placement.join(list(itertools.starmap(on_device, enumerate(by_device))))

    def _hold(self, key: str, value: Prepared, sizes: Sizes, group: int) -> None:
        outline, devices = self._files.outline(value, sizes), self._placement.devices
        piles, full = (
            self._piles[group, outline.shapes],
            devices * self._plan.stack_size(outline.nbytes),
        )
        if not piles or len(piles[-1].keys) == full:
            piles.append(Pile(group, outline, []))
        self.cache.put(key, self._placement.put(value, len(piles[-1].keys) % devices))
        self.is_defined[key] = bool(np.asarray(value.defined)[0])
        piles[-1].keys.append(key)
        if len(piles[-1].keys) == full:
            self._stack_up(piles[-1])
        self.cache.make_room()

    def _stack_up(self, pile: Pile) -> None:
        """Doing so at once frees the single layers, so that a block needs no second copy."""
        for keys in self._by_device(pile.keys):
            if keys[1:] and all(key in self.cache.held for key in keys):
                self.cache.put(keys, programs.concatenate(*map(self.cache.take, keys)))

    def _by_device(self, keys: list[str]) -> list[tuple[str, ...]]:
        devices = self._placement.devices
        return [tuple(keys[device::devices]) for device in range(devices)]

    def check_disk(self, layers: list[Sizes | None], read_sizes: Callable[[int], Sizes]) -> None:
        """Refuse those layers if they cannot all be kept. One is None if only reading can tell."""
        hosts = self._placement.hosts
        # Each folder that the layers go to, and how many of their bytes need no room there.
        spared = {self._scratch: self.cache.room * len(hosts.local)}
        if self._folder and self._folder.is_local:
            folder = self._folder.fetch(self._scratch)
            existing = next(path for path in (folder, *folder.parents) if path.exists())
            spared[existing] = sum(file.stat().st_size for file in folder.glob("*.npz"))
        known = [sizes for sizes in layers if sizes]
        unknown = [index for index, sizes in enumerate(layers) if not sizes]

        def at_most(sizes: Sizes) -> int:
            n, p, p0, itemsize = sizes
            return 2 * itemsize * n * (n if self._plan.cost(n, p, p0).is_dense else p + p0)

        def shortage(size_of: Callable[[Sizes], float], samples: Sequence[Sizes] = ()) -> str:
            # Unknown layers count as the smallest, so as not to refuse a sweep that fits.
            smallest = min(map(size_of, [*known, *samples]), default=0)
            total = sum(map(size_of, known)) + len(unknown) * smallest
            needed: dict[int, float] = defaultdict(float)
            for path, spare in spared.items():
                # Of a matrix that is sharded by rows, a host keeps its own.
                disk = path.stat().st_dev
                needed[disk] += max(0, total * self._placement.holders / hosts.count - spare)
                if needed[disk] > (free := shutil.disk_usage(path).free):
                    wanted, free_bytes = map(describe_bytes, (needed[disk], free))
                    return f"{wanted} in {path}, which has {free_bytes}"
            return ""

        # Each step takes longer, and is made only if the one before found too little room.
        if shortage(cache(at_most)) and shortage(nbytes := cache(self._files.nbytes)):
            samples = map(read_sizes, unknown[len(unknown) // 2 :: -(-len(layers) // 4)])
            if short := shortage(nbytes, list(samples)):
                raise ValueError(
                    f"the prepared layers need about {short} free. Pass a larger precision, such "
                    "as 0.01, or fewer layers. Or choose another disk, with store= or with the "
                    "TMPDIR variable."
                )
