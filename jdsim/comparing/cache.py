"""Captures in a store, each named after all that decides it, so that none is made twice."""

import hashlib
import itertools
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jdsim.io.layer_folder import is_intact, read_index
from jdsim.sweeps.place import Place
from jdsim.sweeps.sources import Archive, Source, stand_in


def name_for(*parts: Any) -> str:
    # Layers may be chosen by their class, which JSON cannot hold.
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()


def cached(root: Place, name: str, capture: Callable[[Path], Any], scratch: Path) -> Path:
    """The local folder of a capture, which is made if `root` has none that is whole.

    One that is damaged, or cannot be read, stays as it is. The new one goes beside it.
    """
    places = (root / "captures" / f"{name}-{attempt}" for attempt in itertools.count())
    while (folder := (place := next(places)).fetch(scratch)).exists():
        if is_intact(folder):
            return folder
    capture(folder)
    place.send(folder)
    return folder


def layers_in(folder: Path, model: str) -> Archive:
    """No file stays open, as there may be thousands."""
    sources = {}
    for name, file in read_index(folder).items():
        read = partial(np.load, file, mmap_mode="r")
        layer = read()
        preview = stand_in(layer.shape, layer.dtype)
        sources[name] = Source(f"{model} {name}", read, preview, origin=file)
    return Archive(sources)
