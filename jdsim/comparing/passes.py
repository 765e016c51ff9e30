"""Load one model of a comparison, and run it and its untrained copies on the examples."""

import contextlib
import importlib.metadata
import importlib.util
import os
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from PIL import Image
from tqdm.auto import tqdm

from jdsim.capturing.batches import Batch, Remembered
from jdsim.capturing.capture import Capturer
from jdsim.capturing.copy_layers import Randomize, how_drawn, random_copy
from jdsim.capturing.libraries import is_a, is_torch
from jdsim.capturing.pooling import SEVERAL_ROWS
from jdsim.capturing.random_copies import untrained
from jdsim.capturing.repeated_blocks import matching, repeated_blocks
from jdsim.comparing.cache import cached, layers_in, name_for
from jdsim.comparing.examples import Examples
from jdsim.comparing.user_data import Preprocess, UserData, checksum, kind_of, main_array
from jdsim.core.arguments import as_array, check_choice
from jdsim.core.version import __version__
from jdsim.io.layer_folder import read_groups, write_layers
from jdsim.linalg.devices import to_numpy
from jdsim.sweeps.place import Place
from jdsim.sweeps.sources import Archive, Source

ONE_ROW_POOLS = "mean", "first", "last", "patches"
POOLS = *ONE_ROW_POOLS, "none", "tokens", "words", "positions"
# Data that is already preprocessed only tells a model such as CLIP which of its towers to load.
_STAND_INS = {
    "images": Examples("images", [Image.new("RGB", (32, 32))], 1),
    "text": Examples("text", ["a"], 1),
    "other": Examples("sound", [], 0),
}
_TRIAL_ROWS = 32


def versions() -> dict[str, str]:
    modules = {name: name for name in ("jax", "torch", "timm", "transformers")} | {"pillow": "PIL"}
    installed = (name for name, module in modules.items() if importlib.util.find_spec(module))
    found = {f"{name}_version": importlib.metadata.version(name) for name in installed}
    return {"jdsim_version": __version__} | found


class Capture(NamedTuple):
    """One network on the examples. It has `inputs` if a confounder is made of those."""

    layers: Archive
    inputs: Source | None


class Trained(NamedTuple):
    """A model, once it has run."""

    name: Hashable
    capture: Capture
    # Each row's example, if an example has several.
    groups: np.ndarray | None
    is_pooled_images: bool
    # Equal for models whose untrained copies compute the same layers.
    architecture: str
    # What the result records of it.
    attrs: dict[str, Any]


@dataclass(eq=False)
class Model:
    """`get` gives a name, a folder or an object, which is held only while it runs.

    The options are those of `compare`.
    """

    name: Hashable
    get: Callable[[], Any]
    data: UserData
    _: KW_ONLY
    layers: list | None = None
    # Another model's layers. Without its own, this one takes those of them that it has.
    layers_of_other: list | None = None
    preprocess: Preprocess | None = None
    pool: str = "mean"
    pool_mask: Any = None
    batch_args: int | None = None
    grid: Sequence[int] | None = None
    axes: Any = None
    standardize: bool | None = None
    image_size: int | None = None
    device: str | None = None
    confounder: str = "baseline"
    randomize: Randomize = untrained
    precision: Any = "exact"
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("pool", self.pool, POOLS)
        self._is_set_up = self._is_rounded = False

    def capture(self, out: Path, overwrite: bool) -> Mapping[str, np.ndarray]:
        with self._loaded() as model:
            return self._run(model, out, overwrite)

    def trained(self, store: Place, scratch: Path) -> Trained:
        with self._loaded() as model:
            copy = random_copy(model, jax.random.key(0), self.randomize, self._run)
            self._is_rounded = self.precision == "fast" and self._can_round(model, copy)
            self._fed = name_for(list(map(checksum, self._run.batches(model))), self._order)
            settings = (
                self._fed,
                self._options,
                self.pool_mask is False,
                self._is_rounded,
                versions(),
            )
            # Only running an object shows its code and its hooks. A config needs fewer examples.
            trial = self._trial(model, 2 if self._config else _TRIAL_ROWS, standardize=False)
            self._architecture = name_for(checksum(trial(copy)), settings)
            del copy

            weights = _weights_checksum(model)
            # So too, only a model by name can be known to have run before.
            name = name_for(weights, self._config, settings) if self._config else uuid.uuid4().hex
            root = store if self._config else Place(scratch)
            capture, groups = self._captured(lambda: model, str(self.name), root, name, scratch)
            attrs = {
                "model": str(self.name),
                "weights_sha256": weights,
                "data_sha256": self._fed,
                "preprocessing": self._preprocessing,
                "standardize": int(self._options["standardize"]),
                "copies_drawn": how_drawn(model, self.randomize),
                "device": _device_of(model),
                "bfloat16": int(self._is_rounded),
            }
        is_pooled_images = self._kind == "images" and self.pool in ONE_ROW_POOLS
        return Trained(self.name, capture, groups, is_pooled_images, self._architecture, attrs)

    def untrained(self, keys: Sequence[PRNGKeyArray], store: Place, scratch: Path) -> list[Capture]:
        """After `trained`. The model is loaded again only if the store lacks a copy."""
        title, quiet = f"untrained {self.name}", None if self.progress else True
        with contextlib.ExitStack() as stack:
            model = cache(lambda: stack.enter_context(self._loaded()))

            def run(key: PRNGKeyArray) -> Capture:
                copy = cache(lambda: random_copy(model(), key, self.randomize, self._run))
                name = name_for(self._architecture, jax.random.key_data(key).tolist())
                return self._captured(copy, title, store, name, scratch)[0]

            return list(map(run, tqdm(keys, title, unit="pass", disable=quiet, leave=False)))

    def _captured(
        self, network: Callable[[], Any], title: str, root: Place, name: str, scratch: Path
    ) -> tuple[Capture, np.ndarray | None]:
        def folder_of(run: Capturer, name: str) -> Path:
            def capture(out: Path) -> None:
                model = network()
                with self._casting(model):
                    run(model, out)

            return cached(root, name, capture, scratch)

        folder, inputs = folder_of(self._run, name), None
        if self.confounder != "baseline":
            if self._embed:
                fed = folder_of(self._embed, name_for(name, "embeddings"))
            else:
                fed = cached(Place(scratch), self._fed, self._write_inputs, scratch)
            inputs = next(iter(layers_in(fed, title).sources.values()))
        return Capture(layers_in(folder, title), inputs), read_groups(folder)

    def _write_inputs(self, out: Path) -> None:
        if self._kind == "sound" or self.pool in SEVERAL_ROWS:
            raise ValueError(
                f"confounder={self.confounder!r} needs word embeddings, or inputs with one row for "
                f"each row of the layers, and {self.name} has neither. Use 'baseline'."
            )
        arrays = (main_array(batch) for batch in self._run.batches(None))
        write_layers(out, ({"inputs": to_numpy(as_array(a, "data"))} for a in arrays))

    @contextlib.contextmanager
    def _loaded(self) -> Iterator[Any]:
        model, published = self.get(), None
        with contextlib.ExitStack() as undo:
            if isinstance(model, str | os.PathLike):
                published = self._load(model)
                model = published.model
            elif is_torch(model) and self.device:
                undo.callback(model.to, _device_of(model))
                model.to(self.device)
            if not self._is_set_up:
                self._set_up(model, published)
            yield model

    def _load(self, source: str | os.PathLike) -> Any:
        try:
            from jdsim.comparing import published
        except ModuleNotFoundError as error:
            raise ValueError(
                f"running a published model needs {error.name}: install jdsim's extra [hub]."
            ) from None
        if (examples := self.data.examples) is None:
            self._check_arguments()
            part = next(self.data.parts())
            examples = _STAND_INS[kind_of(self.preprocess(part) if self.preprocess else part)]
        device = self.device or published.best_device()
        return published.load(
            source, examples, device, layers=self.layers, pool=self.pool, image_size=self.image_size
        )

    def _check_arguments(self) -> None:
        if not (self.preprocess or self.data.is_arguments):
            raise ValueError(
                f"{self.name} has no preprocessing of its own for such data. Pass preprocess=, a "
                "function from a list of examples to the model's arguments."
            )

    def _set_up(self, model: Any, published: Any) -> None:
        """Settle, at the first loading, how the examples reach the model and what is captured."""
        examples = self.data.examples
        pool: Any = None if self.pool == "none" else self.pool
        self._kind: str
        self._config = published and published.config
        if published and examples and not self.preprocess:
            self._kind, self._order = examples.kind, published.feed.order
            self._preprocessing = " ".join(published.feed.description.split())
            capturer = partial(published.capturer, self.data.batch_size)
        else:
            self._check_arguments()
            if self.image_size:
                raise ValueError(
                    f"image_size is for models by name, with their own preprocessing. Resize for "
                    f"{self.name} in preprocess=."
                )
            batches = self.data.batches(
                model, self.preprocess, pool, self.pool_mask, self.batch_args
            )
            self._kind, self._order = examples.kind if examples else kind_of(batches[0]), None
            self._preprocessing = getattr(self.preprocess or "", "__qualname__", "as given")
            off = False if self.pool_mask is False else None
            capturer = partial(Capturer, _stream(batches), pool=pool, pool_mask=off)

        given = self.layers or (self.layers_of_other and matching(model, self.layers_of_other))
        is_sequence = self._kind in ("text", "sound")
        self._options: dict[str, Any] = {
            "layers": given or repeated_blocks(model) or ["*"],
            "main_output": not given,
            "grid": self.grid,
            "axes": self.axes,
            "standardize": is_sequence if self.standardize is None else self.standardize,
        }
        self._run = capturer(**self._options, progress=self.progress)
        table = self.confounder != "baseline" and self._kind == "text" and _word_embeddings(model)
        own = {"layers": table, "axes": None, "progress": False}
        self._embed = capturer(**self._options | own) if table else None
        self._options["pool"] = pool
        self._is_set_up = True

    def _trial(self, model: Any, rows: int, **changes: Any) -> Capturer:
        """Captures only the first examples."""
        first: list[Batch] = []
        for batch in self._run.batches(model):
            first.append(batch if batch.rows <= rows else batch.take(slice(rows)))
            # Unpooled batches of text differ in length, so there the first alone serves.
            if (rows := rows - batch.rows) < 2 or self.pool == "none":
                break
        return Capturer(_stream(first), **self._options | changes, progress=False)

    def _can_round(self, model: Any, copy: Any) -> bool:
        if not is_torch(model):
            return False
        from jdsim.comparing import bfloat16

        run, device = self._trial(model, _TRIAL_ROWS), _device_of(model)
        return bfloat16.is_quicker(device) and bfloat16.keeps_scores(run, model, copy, device)

    def _casting(self, model: Any) -> contextlib.AbstractContextManager:
        if not self._is_rounded:
            return contextlib.nullcontext()
        from jdsim.comparing import bfloat16

        return bfloat16.casting(_device_of(model))


def _stream(batches: list[Batch]) -> Remembered:
    return Remembered(partial(iter, batches), len(batches))


def _device_of(model: Any) -> str:
    if not is_torch(model):
        return jax.default_backend()
    return str(next((parameter.device for parameter in model.parameters()), "cpu"))


def _weights_checksum(model: Any) -> str:
    if is_torch(model):
        return checksum(list(model.state_dict().values()))
    weights = jax.tree.leaves(model if is_a(model, "flax.nnx") else model.variables)
    arrays = (leaf for leaf in weights if hasattr(leaf, "shape"))
    return checksum([a for a in arrays if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)])


def _word_embeddings(model: Any) -> list:
    """The layers among which the first to run looks up the tokens."""
    if not is_torch(model):
        from flax import linen, nnx

        return [nnx.Embed if is_a(model, "flax.nnx") else linen.Embed]
    tables = {m: name for name, m in model.named_modules() if is_a(m, "torch.nn", "Embedding")}
    if is_a(model, "transformers", "PreTrainedModel"):
        reader = model.get_encoder() if model.config.is_encoder_decoder else model
        return [tables[reader.get_input_embeddings()]]
    return list(tables.values())
