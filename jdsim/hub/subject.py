"""One model of a comparison: how it is loaded, how the examples reach it, and its layers."""

import contextlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from PIL import Image

from jdsim.capturing.batches import Batch, Remembered
from jdsim.capturing.capture import Capturer
from jdsim.capturing.copy_layers import with_example
from jdsim.capturing.libraries import is_a, is_torch
from jdsim.capturing.random_copies import untrained
from jdsim.capturing.selection import as_selectors
from jdsim.core.arguments import check_choice
from jdsim.hub.examples import Examples
from jdsim.hub.user_data import Preprocess, UserData, checksum, kind_of

ONE_ROW_POOLS = "mean", "first", "last", "patches"
POOLS = *ONE_ROW_POOLS, "none", "tokens", "words", "positions"
ROWS = 500
BATCH_SIZE = 32
# Marks the setup of a model whose passes run in that type.
ROUNDED = "bfloat16"
# Data that is already preprocessed only tells a model such as CLIP which of its towers to load.
_STAND_INS = {
    "images": Examples("images", [Image.new("RGB", (32, 32))], 1),
    "text": Examples("text", ["a"], 1),
    "other": Examples("sound", [], 0),
}


def versions() -> dict[str, str]:
    modules = {name: name for name in ("jax", "torch", "timm", "transformers")} | {"pillow": "PIL"}
    installed = (name for name, module in modules.items() if importlib.util.find_spec(module))
    return {f"{name}_version": importlib.metadata.version(name) for name in installed}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `compare` that decide a model's passes."""

    layers: Any = None
    preprocess: Preprocess | None = None
    pool: str = "mean"
    pool_mask: Callable | None = None
    grid: Sequence[int] | None = None
    axes: Any = None
    standardize: bool | None = None
    image_size: int | None = None
    device: str | None = None
    precision: str = "exact"
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("pool", self.pool, POOLS)


class Setup(NamedTuple):
    """What a model's first loading settles."""

    kind: str
    device: str
    weights_checksum: str
    data_checksum: str
    preprocessing: str
    capturing: dict[str, Any]
    # Whatever else decides its layers.
    marks: tuple[str, ...] = ()

    @property
    def settings(self) -> list[Any]:
        """A store names its captures after this, so what is here already must stay as it is."""
        fixed = self.weights_checksum, self.data_checksum, self.preprocessing, self.capturing
        return [*fixed, versions(), *self.marks]


class Subject:
    """`get` gives a name, a folder or an object. The model is held only inside `loaded`."""

    # These are there once the model has been loaded.
    run: Capturer
    setup: Setup

    def __init__(self, name: str, get: Callable[[], Any], data: UserData, options: Options) -> None:
        self.name, self._get, self._data, self._options = name, get, data, options

    @property
    def is_rounded(self) -> bool:
        return ROUNDED in self.setup.marks

    @contextlib.contextmanager
    def loaded(self) -> Iterator[Any]:
        source, options = self._get(), self._options
        with contextlib.ExitStack() as undo:
            if isinstance(source, str | os.PathLike):
                published = self._load(source)
                model = published.model
            else:
                published, model = None, source
                if is_torch(model) and options.device:
                    undo.callback(model.to, _device_of(model))
                    model.to(options.device)
            if not hasattr(self, "setup"):
                self.run, self.setup = self._set_up(model, published)
            yield model

    def untrained(self, model: Any, key: PRNGKeyArray) -> Any:
        return with_example(untrained, model, self.run)(model, key)

    def capture(self, model: Any, out: Path) -> dict[str, np.ndarray]:
        """The layers of the model, or of a copy of it."""
        if not self.is_rounded:
            return self.run(model, out)
        from jdsim.hub import bfloat16

        with bfloat16.casting(self.setup.device):
            return self.run(model, out)

    def may_round(self, model: Any) -> bool:
        if self._options.precision != "fast" or not is_torch(model):
            return False
        from jdsim.hub import bfloat16

        return bfloat16.is_quicker(self.setup.device)

    def can_round(self, model: Any) -> bool:
        """Whether bfloat16 keeps the scores of the first examples."""
        from jdsim.hub import bfloat16

        first: list[Batch] = []
        for batch in self.run.batches(model):
            first.append(batch)
            if sum(one.rows for one in first) >= BATCH_SIZE:
                break
        # Unpooled batches of text differ in length, so there the first alone serves.
        first = first if self.setup.capturing["pool"] else first[:1]
        run = self._capturer(first, self.setup.capturing, progress=False)
        copy = self.untrained(model, jax.random.key(0))
        return bfloat16.keeps_scores(run, model, copy, self.setup.device)

    def _load(self, source: str | os.PathLike) -> Any:
        try:
            from jdsim.hub import published
        except ModuleNotFoundError as error:
            raise ValueError(
                f"running a published model needs {error.name}: install jdsim's extra [hub]."
            ) from None
        options, examples = self._options, self._data.examples
        if examples is None:
            self._check_arguments()
            part = next(self._data.parts())
            examples = _STAND_INS[kind_of(options.preprocess(part) if options.preprocess else part)]
        device = options.device or published.best_device()
        choices = {"layers": options.layers, "pool": options.pool, "image_size": options.image_size}
        return published.load(source, examples, device, **choices)

    def _check_arguments(self) -> None:
        if not (self._options.preprocess or self._data.is_arguments):
            raise ValueError(
                f"{self.name} has no preprocessing of its own for such data. Pass preprocess=, a "
                "function from a list of examples to the model's arguments."
            )

    def _set_up(self, model: Any, published: Any) -> tuple[Capturer, Setup]:
        options, examples = self._options, self._data.examples
        device = str(_device_of(model)) if is_torch(model) else jax.default_backend()
        weights = published.checksum() if published else _weights_checksum(model)
        layers = published.layers if published else _layers(model, options.layers)
        pool = None if options.pool == "none" else options.pool

        def capturing(kind: str) -> dict[str, Any]:
            is_default = options.standardize is None
            standardize = kind in ("text", "sound") if is_default else options.standardize
            own = {"layers": layers, "pool": pool, "axes": options.axes, "standardize": standardize}
            return own | ({"grid": options.grid} if options.grid else {})

        if published and examples and not options.preprocess:
            chosen = capturing(examples.kind)
            rest = {name: chosen[name] for name in chosen.keys() - {"layers", "pool"}}
            run = published.capturer(self._data.batch_size, progress=options.progress, **rest)
            fed = examples.checksum(), published.preprocessing
            return run, Setup(examples.kind, device, weights, *fed, chosen)

        self._check_arguments()
        if options.image_size:
            raise ValueError(
                f"image_size is for models by name, with their own preprocessing. Resize for "
                f"{self.name} in preprocess=."
            )
        batches = self._data.batches(model, options.preprocess, pool, options.pool_mask)
        kind = examples.kind if examples else kind_of((batches[0].args, batches[0].kwargs))
        run = self._capturer(batches, capturing(kind), progress=options.progress)
        steps = (
            getattr(options.preprocess, "__qualname__", "given") if options.preprocess else "none"
        )
        # The weights do not show an edit to the model's code, or a switch that it reads.
        marks = (checksum(run.sample(model)),)
        return run, Setup(kind, device, weights, checksum(batches), steps, capturing(kind), marks)

    def _capturer(self, batches: list[Batch], options: dict[str, Any], progress: bool) -> Capturer:
        stream = Remembered(partial(iter, batches), len(batches))
        return Capturer(stream, main_output=not self._options.layers, progress=progress, **options)


def _layers(model: Any, given: Any) -> list:
    """By default a PyTorch model's repeated blocks, or else the modules that the model calls."""
    if given:
        return list(as_selectors(given))
    if not is_torch(model):
        return ["*"]
    from jdsim.hub.repeated_blocks import repeated_blocks

    return repeated_blocks(model) or ["*"]


def _device_of(model: Any) -> Any:
    return next((parameter.device for parameter in model.parameters()), "cpu")


def _weights_checksum(model: Any) -> str:
    if is_torch(model):
        return checksum([str(model), model.state_dict()])
    weights = jax.tree.leaves(model if is_a(model, "flax.nnx") else model.variables)
    arrays = (leaf for leaf in weights if hasattr(leaf, "shape"))
    return checksum([a for a in arrays if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)])


def capture_published(
    source: str,
    data: Path,
    out: Path,
    *,
    rows: int = ROWS,
    batch_size: int = BATCH_SIZE,
    **options: Any,
) -> dict[str, np.ndarray]:
    subject = Subject(source, lambda: source, UserData(data, rows, batch_size), Options(**options))
    with subject.loaded() as model:
        return subject.capture(model, out)
