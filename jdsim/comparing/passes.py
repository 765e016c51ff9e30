"""Run each model and its untrained copies on the examples, and keep their layers."""

import importlib.metadata
import importlib.util
import itertools
import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jaxtyping import Int, PRNGKeyArray
from tqdm.auto import tqdm

from jdsim.capturing.batches import Batch
from jdsim.capturing.capture import Capturer
from jdsim.capturing.copy_layers import Copies, Randomize, how_drawn
from jdsim.capturing.pooling import SEVERAL_ROWS
from jdsim.comparing.loading import Model
from jdsim.comparing.model_kinds import main_input, word_embeddings
from jdsim.core.arguments import as_array
from jdsim.core.checksum import checksum
from jdsim.core.files import to_disk
from jdsim.core.sources import Source, placeholder
from jdsim.core.version import __version__
from jdsim.io.layer_folder import is_intact, read_groups, read_index
from jdsim.linalg.devices import to_numpy
from jdsim.sweeps.store.place import Place

# Layers stay in memory up to this share of what is free.
_MEMORY_SHARE = 1 / 4
# Only running an object shows its code and its hooks. A model by name also has a config.
_TRIAL_ROWS, _TRIAL_ROWS_BY_NAME = 32, 2


def versions() -> dict[str, str]:
    modules = {name: name for name in ("jax", "torch", "timm", "transformers")} | {"pillow": "PIL"}
    installed = (name for name, module in modules.items() if importlib.util.find_spec(module))
    found = {f"{name}_version": importlib.metadata.version(name) for name in installed}
    return {"jdsim_version": __version__} | found


class Capture(NamedTuple):
    """One network on the examples."""

    layers: dict[str, Source]
    # What it was fed, if a confounder is made of that.
    inputs: Source | None
    # Each row's example, if an example has several.
    groups: Int[np.ndarray, " rows"] | None


class Passes:
    """Layers go to the store if there is one, and otherwise to memory, or to `scratch` if full.

    The options are those of `compare`. `with_inputs` also keeps what each network is fed.
    """

    def __init__(
        self,
        store: Place | None,
        scratch: Path,
        budget: float,
        *,
        with_inputs: bool,
        same_architecture: bool,
        progress: bool,
    ) -> None:
        self._store, self._scratch, self._with_inputs = store, scratch, with_inputs
        self._same_architecture = same_architecture
        self._bar = partial(tqdm, disable=None if progress else True, leave=False)
        self._room = _MEMORY_SHARE * min(budget, psutil.virtual_memory().available)
        self._inputs: dict[Model, Source] = {}

    def trained(self, models: Sequence[Model]) -> dict[Model, Capture]:
        found: dict[Model, Capture] = {}
        for model in self._bar(models, "models"):
            if self._same_architecture and found:
                model.namesakes = list(found[models[0]].layers)
            found[model] = self._trained(model)
            _check_alike(models[0], model, found, self._same_architecture)
        return found

    def _trained(self, model: Model) -> Capture:
        with model.loaded() as network:
            name = None
            # An object's code or hooks may have changed, so only a model by name is cached.
            if self._store and model.config:
                model.attrs["weights_sha256"] = _tree_checksum(list(network.state_dict().values()))
                name = _tree_checksum(
                    [model.attrs["weights_sha256"], _text(model.config), _fed(model)]
                )
            return self._capture(model, lambda: network, network, str(model.name), name)

    def untrained(
        self, trained: Mapping[Model, Capture], keys: Sequence[PRNGKeyArray], randomize: Randomize
    ) -> dict[Model, list[Capture]]:
        """A copy of each model for each key. Models of one architecture get the same list."""
        if not keys:
            return {model: [] for model in trained}
        if self._same_architecture and len(trained) > 1:
            first = next(iter(trained))
            (copies,) = self.untrained({first: trained[first]}, keys, randomize).values()
            return dict.fromkeys(trained, copies)
        outlines = [[(k, s.preview.shape) for k, s in c.layers.items()] for c in trained.values()]
        known: dict[str, list[Capture]] = {}

        def of_model(model: Model, network: Any, may_be_known: bool) -> list[Capture]:
            draw = lru_cache(1)(lambda i: Copies(network, model.run, randomize).draw(keys[i]))
            architecture = _architecture(model, draw(0)) if may_be_known else uuid.uuid4().hex
            if architecture not in known:
                title, known[architecture] = f"untrained {model.name}", []
                for i in self._bar(range(len(keys)), title):
                    parts = architecture, jax.random.key_data(keys[i])
                    name = _tree_checksum(parts) if self._store else None
                    copy = self._capture(model, partial(draw, i), network, title, name)
                    known[architecture].append(copy)
                    draw.cache_clear()
            return known[architecture]

        found = {}
        for model, outline in zip(trained, outlines, strict=True):
            with model.loaded() as network:
                model.attrs["copies_drawn"] = how_drawn(network, randomize)
                may_be_known = bool(self._store) or outlines.count(outline) > 1
                found[model] = of_model(model, network, may_be_known)
            del network
        return found

    def hold(self, name: str, array: np.ndarray) -> Source:
        """A further array, in memory if there is room."""
        read = (lambda: array) if self._takes(array.nbytes) else to_disk(array, self._scratch)
        return Source(name, read, placeholder(array.shape, array.dtype))

    def _takes(self, size: float) -> bool:
        fits = size <= self._room
        self._room -= size * fits
        return fits

    def _capture(
        self, model: Model, get: Callable[[], Any], like: Any, title: str, name: str | None
    ) -> Capture:
        """Of the network that `get` gives, which is built `like` the model. A `name` caches it."""
        layers, groups = self._layers(model, model.run, get, title, name)
        if not self._with_inputs:
            return Capture(layers, None, groups)
        if model.kind != "text":
            return Capture(layers, self._arguments(model), groups)
        run = model.run.changed(layers=word_embeddings(like), axes=None, progress=False)
        tables, _ = self._layers(
            model, run, get, title, name and _tree_checksum([name, "embeddings"])
        )
        return Capture(layers, next(iter(tables.values())), groups)

    def _layers(
        self, model: Model, run: Capturer, get: Callable[[], Any], title: str, name: str | None
    ) -> tuple[dict[str, Source], Int[np.ndarray, " rows"] | None]:
        if self._store and name:
            return _read(self._stored(self._store, name, lambda out: run(get(), out)), title)
        folder = self._scratch / uuid.uuid4().hex
        layers = run(get(), lambda size: None if self._takes(size * model.data.count) else folder)
        if folder.exists():
            return _read(folder, title)
        held = {key: np.asarray(layer) for key, layer in layers.items()}
        sources = {k: Source(f"{title} {k}", partial(held.get, k), a) for k, a in held.items()}
        return sources, run.groups

    def _stored(self, store: Place, name: str, capture: Callable[[Path], Any]) -> Path:
        """The local folder of a capture. A damaged one is left alone, and gets a successor."""
        places = (store / "captures" / f"{name}-{attempt}" for attempt in itertools.count())
        while (folder := (place := next(places)).fetch(self._scratch)).exists():
            if is_intact(folder):
                return folder
        capture(folder)
        place.send(folder)
        return folder

    def _arguments(self, model: Model) -> Source:
        """The pixels or features that the model and all its copies are fed."""
        if model.kind == "sound" or model.pool in SEVERAL_ROWS:
            raise ValueError(
                "this confounder needs word embeddings, or inputs with one row for each row of the "
                f"layers, and {model.name} has neither. Use 'baseline'."
            )
        if model not in self._inputs:
            parts = (to_numpy(as_array(main_input(b), "data")) for b in model.run.batches(None))
            self._inputs[model] = self.hold(
                f"the inputs of {model.name}", np.concatenate(list(parts))
            )
        return self._inputs[model]


def _check_alike(
    first: Model, model: Model, trained: Mapping[Model, Capture], same_architecture: bool
) -> None:
    """All layers must have the same rows."""
    wanted, (layers, _, groups) = trained[first], trained[model]
    if same_architecture and len(layers) != len(wanted.layers):
        raise ValueError(
            f"same_architecture pairs the layers in order, but {first.name} has "
            f"{len(wanted.layers)} and {model.name} has {len(layers)}. Name the layers."
        )
    if groups is None or wanted.groups is None:
        return
    odd = [name for name, layer in layers.items() if len(layer.preview) != len(groups)]
    if odd or not np.array_equal(groups, wanted.groups):
        other = f"its own layer {odd[0]}" if odd else first.name
        raise ValueError(
            f"with pool={model.pool!r}, {model.name} cuts the examples into other rows than "
            f"{other} does. For text 'words' lines them up, and for images 'positions'."
        )


def _read(folder: Path, title: str) -> tuple[dict[str, Source], Int[np.ndarray, " rows"] | None]:
    """No file stays open, as there may be thousands."""
    sources = {}
    for name, file in read_index(folder).items():
        read = partial(np.load, file, mmap_mode="r")
        layer = read()
        sources[name] = Source(f"{title} {name}", read, placeholder(layer.shape, layer.dtype))
    return sources, read_groups(folder)


def _architecture(model: Model, copy: Any) -> str:
    """Equal for models whose copies of one key give the same layers on the first examples."""

    def first(rows: int) -> Iterator[Batch]:
        for batch in model.run.batches(None):
            # An object may insist on its batch size.
            yield batch.take(slice(rows)) if model.config else batch
            if (rows := rows - batch.rows) <= 0:
                return

    trial = first(_TRIAL_ROWS_BY_NAME if model.config else _TRIAL_ROWS)
    run = model.run.changed(trial, standardize=False, order=None, progress=False)
    return _tree_checksum([run(copy), _fed(model)])


def _fed(model: Model) -> str:
    """A checksum of all that decides a pass, but for the network."""
    if "data_sha256" not in model.attrs:
        model.attrs["data_sha256"] = _tree_checksum(
            list(map(_tree_checksum, model.run.batches(None)))
        )
    options = model.run.options | {"pool": model.pool, "progress": None}
    return _tree_checksum([model.attrs["data_sha256"], _text([options, versions()])])


def _text(settings: Any) -> str:
    # Layers may be chosen by their class, which JSON cannot hold.
    return json.dumps(settings, default=repr)


def _tree_checksum(tree: Any) -> str:
    """Of all the arrays and plain values in a tree."""
    leaves = jax.tree.leaves(tree)
    arrays = (to_numpy(as_array(a, "a batch")) if hasattr(a, "shape") else a for a in leaves)
    parts = (checksum(a) if isinstance(a, np.ndarray) else repr(a) for a in arrays)
    return checksum(" ".join(parts))
