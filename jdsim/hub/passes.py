"""Run each model once, and the untrained copies of each architecture once, and keep the layers."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from jdsim.capturing.baseline import Baselines
from jdsim.capturing.copy_layers import copy_key
from jdsim.capturing.pooling import SEVERAL_ROWS
from jdsim.hub.subject import ROUNDED, Subject, versions
from jdsim.hub.user_data import UserData, checksum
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


class Untrained(NamedTuple):
    """The passes that all models of one architecture share."""

    baselines: Baselines
    # For the sides x and y, the further copies that give p-values.
    null: dict[str, list[Archive]]


class Passes:
    """Keeps each capture in a folder named after all that decides it, so none is made twice."""

    def __init__(self, store: Path, seed: int, data: UserData, progress: bool) -> None:
        self._captures, self._seed = store / "captures", seed
        self._records = store / "architectures" / _name([seed, data.description, data.count])
        self._bar = partial(tqdm, unit="pass", disable=None if progress else True, leave=False)
        self._architectures: list[Architecture] = []

    def trained(
        self, subjects: Sequence[Subject]
    ) -> Iterator[tuple[Archive, np.ndarray | None, Architecture]]:
        """Each model's layers, each row's example where those differ, and its architecture."""
        return map(self._trained, self._bar(subjects, "models"))

    def untrained(self, networks: int, pairs: int, scratch: Path) -> dict[Architecture, Untrained]:
        """Each architecture's baselines, and the further copies for that many pairs of a null."""
        found = {}
        for one in self._architectures:
            key = self._key(one.number)
            keys = [copy_key(key, index) for index in range(networks)]
            # Models that share an architecture take both networks of a pair from it.
            further = pairs * min(2, len(one.subjects))
            copies = self._copies(one, keys + [jax.random.fold_in(key, i) for i in range(further)])
            null = {"x": copies[networks:][:pairs], "y": copies[len(copies) - pairs :]}
            found[one] = Untrained(Baselines(copies[:networks], scratch), null)
        return found

    def _trained(self, subject: Subject) -> tuple[Archive, np.ndarray | None, Architecture]:
        with subject.loaded() as model:
            self._choose_precision(subject, model)
            folder = self._folder(subject.setup.settings, None)
            has_groups = subject.setup.capturing["pool"] in SEVERAL_ROWS
            groups_file = folder.with_suffix(".npy")
            if not _read(folder, "") or (has_groups and not groups_file.exists()):
                subject.capture(model, folder)
                if has_groups:
                    with replacing(groups_file) as path, path.open("wb") as file:
                        np.save(file, np.asarray(subject.run.groups))
            layers = _read(folder, subject.name)
            architecture = self._architecture(subject, model, layers)
        if architecture.subjects:
            # Only the first model of an architecture runs again, so this one's batches can go.
            del subject.run
        else:
            self._architectures.append(architecture)
        architecture.subjects.append(subject)
        return layers, np.load(groups_file) if has_groups else None, architecture

    def _copies(self, one: Architecture, keys: list[PRNGKeyArray]) -> list[Archive]:
        subject, folders = one.subjects[0], [self._folder(one.settings, key) for key in keys]
        title = f"untrained {subject.name}"
        if missing := [pair for pair in zip(keys, folders, strict=True) if not _read(pair[1], "")]:
            with subject.loaded() as model:
                for key, folder in self._bar(missing, title):
                    subject.capture(subject.untrained(model, key), folder)
        del subject.run
        return [_read(folder, title) for folder in folders]

    def _choose_precision(self, subject: Subject, model: Any) -> None:
        """A pass that is stored already beats a quick one."""
        rounded = subject.setup._replace(marks=(*subject.setup.marks, ROUNDED))
        has_exact, has_rounded = (
            self._folder(one.settings, None).exists() for one in (subject.setup, rounded)
        )
        if subject.may_round(model) and (
            has_rounded or (not has_exact and subject.can_round(model))
        ):
            subject.setup = rounded

    def _key(self, number: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self._seed), number)

    def _folder(self, settings: Sequence[Any], key: PRNGKeyArray | None) -> Path:
        drawn = None if key is None else jax.random.key_data(key).tolist()
        return self._captures / _name([settings, drawn])

    def _architecture(self, subject: Subject, model: Any, layers: Archive) -> Architecture:
        """One of this comparison, or else one whose copies the store has, or else a new one."""
        settings = json.loads(_text(subject.setup.settings))
        taken = {one.number for one in self._architectures}
        stored = list(_stored(self._records))
        known = self._architectures + [one for one in stored if one.number not in taken]
        if same := [one for one in known if one.settings == settings]:
            return same[0]

        def first_copy(number: int) -> Any:
            return subject.untrained(model, copy_key(self._key(number), 0))

        shapes = {name: source.preview.shape for name, source in layers.sources.items()}
        batches = list(map(checksum, subject.run.batches(model)))
        outline = _name([batches, shapes, subject.setup.capturing, subject.is_rounded, versions()])
        for one in known:
            if one.outline == outline and one.gives(subject.run.sample(first_copy(one.number))):
                return one

        # A store from before architectures had records holds its copies under the model's place.
        place = len(self._architectures)
        has_copies = self._folder(settings, copy_key(self._key(place), 0)).exists()
        used = taken | {one.number for one in stored if not has_copies}
        number = next(number for number in itertools.count(place) if number not in used)
        copy = first_copy(number)
        sample = _sample(subject.run.sample(copy))
        # Drawing a copy takes long, so this one runs now.
        if not _read(captured := self._folder(settings, copy_key(self._key(number), 0)), ""):
            subject.capture(copy, captured)
        record = {"number": number, "settings": settings, "outline": outline, "sample": sample}
        self._records.mkdir(parents=True, exist_ok=True)
        with replacing(self._records / f"{number}-{_name(settings)}.json") as path:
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
