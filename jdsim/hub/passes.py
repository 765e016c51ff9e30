"""Run each model once, and the untrained copies of each architecture once, and keep the layers."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from jdsim.capturing.copy_layers import copy_key
from jdsim.hub.subject import Subject, versions
from jdsim.hub.user_data import checksum
from jdsim.storage.atomic import replacing
from jdsim.storage.layer_folder import read_index
from jdsim.storage.sources import Archive, Source, stand_in

# How many numbers of each layer tell two architectures apart, and how far rounding may move them.
_SAMPLE_SIZE = 128
_TOLERANCE = 1e-4


@dataclass(eq=False)
class Architecture:
    """Models are of one architecture if one key draws copies that compute the same layers."""

    # Draws its copies. No two architectures of a comparison have the same, or their copies might
    # share weights, as BERT's and DistilBERT's embeddings would.
    number: int
    # The `settings` of the first such model, which its copies are stored under.
    settings: list[Any]
    # A checksum of its arguments and of its layers' shapes, and a few numbers from its first copy.
    outline: str
    sample: list[list[float]]
    subjects: list[Subject] = field(default_factory=list)

    def gives(self, layers: Mapping[str, np.ndarray]) -> bool:
        return all(
            np.linalg.norm(np.subtract(own, other)) <= _TOLERANCE * np.linalg.norm(own)
            for own, other in zip(self.sample, _sample(layers), strict=True)
        )


class Passes:
    """Keeps each capture in a folder named after all that decides it, so none is made twice."""

    def __init__(self, store: Path, seed: int, bar: tqdm) -> None:
        self._captures, self._records = store / "captures", store / "architectures"
        self._seed, self._bar = seed, bar
        self.architectures: list[Architecture] = []

    def trained(self, subject: Subject) -> tuple[Archive, np.ndarray | None, Architecture]:
        """A model's layers, each row's example if an example has several, and its architecture."""
        with subject.loaded() as model:
            folder = self._folder(subject.settings, None)
            if not (layers := _read(folder, subject.name)):
                subject.run(model, folder)
                layers = _read(folder, subject.name)
            groups_file = folder.with_suffix(".npy")
            if subject.run.groups is not None:
                with replacing(groups_file) as path, path.open("wb") as file:
                    np.save(file, subject.run.groups)
            architecture = self._architecture(subject, model, layers)
        if architecture.subjects:
            # Only the first model of an architecture runs again, so this one's batches can go.
            del subject.run
        else:
            self.architectures.append(architecture)
        architecture.subjects.append(subject)
        self._bar.update()
        return layers, np.load(groups_file) if groups_file.exists() else None, architecture

    def untrained(self, one: Architecture, networks: int, further: int) -> tuple[list, list]:
        """The layers of the copies in the baseline, and of further copies for a null."""
        subject, key = one.subjects[0], self._key(one.number)
        keys = [copy_key(key, index) for index in range(networks)]
        keys += [jax.random.fold_in(key, index) for index in range(further)]
        folders = [self._folder(one.settings, own) for own in keys]
        title = f"untrained {subject.name}"
        missing = [pair for pair in zip(keys, folders, strict=True) if not _read(pair[1], title)]
        self._bar.update(len(keys) - len(missing))
        if missing:
            with subject.loaded() as model:
                for own, folder in missing:
                    subject.run(subject.untrained(model, own), folder)
                    self._bar.update()
        del subject.run
        copies = [_read(folder, title) for folder in folders]
        return copies[:networks], copies[networks:]

    def _key(self, number: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self._seed), number)

    def _folder(self, settings: Sequence[Any], key: PRNGKeyArray | None) -> Path:
        drawn = None if key is None else jax.random.key_data(key).tolist()
        return self._captures / _name([settings, drawn])

    def _architecture(self, subject: Subject, model: Any, layers: Archive) -> Architecture:
        """One of this comparison, or else one whose copies the store has, or else a new one."""
        settings = json.loads(_text(subject.settings))
        folder = self._records / _name([self._seed, subject.data_checksum])
        taken = {one.number for one in self.architectures}
        stored = list(_stored(folder))
        known = self.architectures + [one for one in stored if one.number not in taken]
        if same := [one for one in known if one.settings == settings]:
            return same[0]

        def first_copy(number: int) -> Any:
            return subject.untrained(model, copy_key(self._key(number), 0))

        shapes = {name: source.preview.shape for name, source in layers.sources.items()}
        batches = list(map(checksum, subject.run.batches(model)))
        outline = _name([batches, shapes, subject.capturing, versions()])
        for one in known:
            if one.outline == outline and one.gives(subject.run.sample(first_copy(one.number))):
                return one

        # A store from before architectures had records holds its copies under the model's place.
        place = len(self.architectures)
        has_copies = self._folder(settings, copy_key(self._key(place), 0)).exists()
        used = taken | {one.number for one in stored if not has_copies}
        number = next(number for number in itertools.count(place) if number not in used)
        copy = first_copy(number)
        sample = _sample(subject.run.sample(copy))
        # Drawing a copy takes long, so this one runs now.
        if not _read(captured := self._folder(settings, copy_key(self._key(number), 0)), ""):
            subject.run(copy, captured)
        record = {"number": number, "settings": settings, "outline": outline, "sample": sample}
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"{number}-{_name(settings)}.json") as path:
            path.write_text(json.dumps(record))
        return Architecture(**record)


def _text(value: Any) -> str:
    """Layers may be chosen by their class."""
    return json.dumps(value, default=repr)


def _name(value: Any) -> str:
    return hashlib.sha256(_text(value).encode()).hexdigest()


def _sample(layers: Mapping[str, np.ndarray]) -> list[list[float]]:
    return [
        layer.ravel()[np.linspace(0, layer.size - 1, _SAMPLE_SIZE, dtype=int)]
        .astype(float)
        .tolist()
        for layer in layers.values()
    ]


def _stored(folder: Path) -> Iterator[Architecture]:
    """A damaged record is passed over, and costs at most the passes of its copies."""
    for path in sorted(folder.glob("*.json")):
        try:
            yield Architecture(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            continue


def _read(folder: Path, title: str) -> Archive:
    """A capture, or nothing unless it is whole. No file stays open, as there may be thousands."""
    sources = {}
    try:
        for name, file in read_index(folder).items():
            read = partial(np.load, file, mmap_mode="r")
            layer = read()
            sources[name] = Source(f"{title} {name}", read, stand_in(layer.shape, layer.dtype))
    except (OSError, ValueError, EOFError):
        shutil.rmtree(folder)
        return Archive({})
    return Archive(sources)
