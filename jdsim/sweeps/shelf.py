"""Where prepared values wait to be compared: on the devices, then in RAM, then on disk."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil

from jdsim.core.costs import Sizes
from jdsim.core.prepared import Prepared
from jdsim.linalg.routes import platform
from jdsim.sweeps import programs
from jdsim.sweeps.disk_space import check_disk
from jdsim.sweeps.place import Place
from jdsim.sweeps.placement import Placement
from jdsim.sweeps.prepared_files import Outline, PreparedFiles, on_host
from jdsim.sweeps.sources import to_disk


class _Held(NamedTuple):
    keys: list[str]
    stack: Prepared
    device: int


class Shelf:
    """If `lasting`, every value is also written to `folder`, where later sweeps find it."""

    def __init__(
        self, placement: Placement, folder: Place, scratch: Path, *, lasting: bool
    ) -> None:
        self._placement, self._plan, self._lasting = placement, placement.plan, lasting
        self._files = PreparedFiles(placement.plan.way, folder, scratch)
        self._held: dict[str, _Held] = {}
        self._room, self._used = self._plan.shelf_bytes(0), np.zeros(placement.devices)
        # What gives back each value that left the devices, unless that is its file in `folder`.
        self._spilled: dict[str, Callable[[], Prepared]] = {}
        self._folder, self._scratch = folder, scratch
        # A CPU's budget is the host's RAM already.
        self._ram = 0 if platform().is_host else psutil.virtual_memory().available / 2
        # The latest values of each group and shape, which are too few yet for a stack.
        self._loose: dict[Hashable, list[str]] = defaultdict(list)
        self.outlines: dict[str, Outline] = {}
        self.undefined: set[str] = set()

    def put(self, key: str, value: Prepared, sizes: Sizes, group: Hashable) -> None:
        """Take a stack of one. Values of one `group` will be compared with the same others."""
        self._hold(key, value, sizes, group)
        if self._lasting:
            self._files.write(key, value)

    def find(self, key: str, sizes: Sizes, group: Hashable) -> bool:
        """Whether the value is here. A damaged file is not, and will be written again."""
        if self._lasting and key not in self.outlines and (value := self._files.find(key, sizes)):
            self._hold(key, self._placement.put(value, 0), sizes, group)
        return key in self.outlines

    def make_room(self, needed_bytes: float) -> None:
        """Move values away until an entry that needs so much can be prepared beside the rest."""
        self._room = min(self._room, self._plan.shelf_bytes(needed_bytes))
        while self._held and self._used.max() > self._room:
            keys, stack, device = self._held[next(reversed(self._held))]
            self._used[device] -= self._size(stack)
            for key in keys:
                self._spill(key, partial(self._get, key, device))
                del self._held[key]

    def check_room(self, layers: list[Sizes | None], read_sizes: Callable[[int], Sizes]) -> None:
        """Refuse those layers if they cannot all be kept."""
        folder, elsewhere = self._scratch, self._room * len(self._placement.hosts.local) + self._ram
        if self._lasting and self._folder.is_local:
            folder = self._folder.fetch(self._scratch)
            elsewhere = sum(file.stat().st_size for file in folder.glob("*.npz"))
        # Of a matrix that is sharded by rows, a host keeps its own.
        share = self._placement.holders / self._placement.hosts.count
        check_disk(
            self._plan,
            layers,
            read_sizes,
            lambda s: share * self._files.nbytes(s),
            folder,
            elsewhere,
        )

    @property
    def spilled_share(self) -> float:
        """Of all the values' bytes, the share that is not on the devices."""
        sizes = {key: outline.nbytes for key, outline in self.outlines.items()}
        return sum(sizes[key] for key in sizes.keys() - self._held) / max(1, sum(sizes.values()))

    def stack(self, keys: list[str], device: int, outline: Outline, size: int) -> Prepared:
        """Those values as one stack on that device, filled up with zeros to `size`."""
        held = [self._held.get(key) for key in keys]
        is_here = len(keys) == size and all(one and one.device == device for one in held)
        if is_here and self._held[keys[0]].keys == keys:
            return self._held[keys[0]].stack
        parts = [self._get(key, device) for key in keys]
        if len(keys) < size:
            parts += [self._placement.put(self._files.zeros(outline), device)] * (size - len(keys))
        stack = programs.concatenate(*parts) if size > 1 else parts[0]
        if is_here and all(self._held[key].keys == [key] for key in keys):
            self._held |= dict.fromkeys(keys, _Held(keys, stack, device))
        return stack

    def _hold(self, key: str, value: Prepared, sizes: Sizes, group: Hashable) -> None:
        """Keep the value on a device, if there is room."""
        outline = self.outlines[key] = self._files.outline(value, sizes)
        if not np.asarray(value.defined)[0]:
            self.undefined.add(key)
        loose, devices = self._loose[group, outline.shapes], self._placement.devices
        device = len(loose) % devices
        if self._used[device] + self._size(value) <= self._room:
            self._held[key] = _Held([key], self._placement.put(value, device), device)
            self._used[device] += self._size(value)
        else:
            self._spill(key, lambda: value)
        # Stacking now frees the single values, so that the engine's stacks are no second copy.
        loose.append(key)
        if len(loose) == devices * (size := self._plan.stack_size(outline.nbytes)):
            for device in range(devices) if all(key in self._held for key in loose) else []:
                self.stack(loose[device::devices], device, outline, size)
            loose.clear()

    def _spill(self, key: str, value: Callable[[], Prepared]) -> None:
        if (size := self.outlines[key].nbytes) <= self._ram:
            self._ram -= size
            kept = on_host(value())
            self._spilled[key] = lambda: kept
        elif not self._lasting:
            self._spilled[key] = to_disk(on_host(value()), self._scratch)

    def _get(self, key: str, device: int) -> Prepared:
        if key not in self._held:
            from_file = partial(self._files.read, key, self.outlines[key].sizes)
            return self._placement.put(self._spilled.get(key, from_file)(), device)
        keys, stack, _ = self._held[key]
        value = programs.part(stack, keys.index(key)) if keys[1:] else stack
        return self._placement.put(value, device)

    def _size(self, stack: Prepared) -> float:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(stack)) / self._plan.shards
