"""One model of a comparison: how it is loaded, how the examples reach it, and its layers."""

import contextlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from PIL import Image

from jdsim.capturing.batches import Remembered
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
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("pool", self.pool, POOLS)


class Subject:
    """`get` gives a name, a folder or an object. The model is held only inside `loaded`."""

    def __init__(self, name: str, get: Callable[[], Any], data: UserData, options: Options) -> None:
        self.name, self._get, self._data, self._options = name, get, data, options
        # These are known once the model has been loaded.
        self.run: Capturer
        self.kind = self.device = self.preprocessing = self.weights_checksum = (
            self.data_checksum
        ) = ""
        self.capturing: dict[str, Any] = {}
        self._behaviour: list[str] = []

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
            if not self.capturing:
                self._meet(model, published)
            yield model

    @property
    def settings(self) -> list[Any]:
        """All that decides the model's layers. A store names its captures after this."""
        fixed = self.weights_checksum, self.data_checksum, self.preprocessing, self.capturing
        return [*fixed, versions(), *self._behaviour]

    def untrained(self, model: Any, key: PRNGKeyArray) -> Any:
        return with_example(untrained, model, self.run)(model, key)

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
            kind = kind_of(options.preprocess(part) if options.preprocess else part)
            examples = _STAND_INS[kind]
        device = options.device or published.best_device()
        sizes = {"layers": options.layers, "pool": options.pool, "image_size": options.image_size}
        return published.load(source, examples, device, **sizes)

    def _check_arguments(self) -> None:
        if not (self._options.preprocess or self._data.is_arguments):
            raise ValueError(
                f"{self.name} has no preprocessing of its own for such data. Pass preprocess=, a "
                "function from a list of examples to the model's arguments."
            )

    def _meet(self, model: Any, published: Any) -> None:
        """Settle how the examples reach the model."""
        options, data = self._options, self._data
        pool = None if options.pool == "none" else options.pool
        layers = published.layers if published else _layers(model, options.layers)
        has_own = bool(published and data.examples and not options.preprocess)
        if not has_own:
            self._check_arguments()
            if options.image_size and not published:
                raise ValueError(
                    f"image_size is for models by name. Resize for {self.name} in preprocess=."
                )
            batches = data.batches(model, options.preprocess, pool, options.pool_mask)
        self.kind = data.examples.kind if data.examples else kind_of(batches[0][:2])
        standardize = (
            self.kind in ("text", "sound") if options.standardize is None else options.standardize
        )
        self.capturing = {
            "layers": layers,
            "pool": pool,
            "axes": options.axes,
            "standardize": standardize,
        }
        self.capturing |= {"grid": options.grid} if options.grid else {}
        rest = {"grid": options.grid, "axes": options.axes, "standardize": standardize}
        rest["progress"] = options.progress
        self.device = str(_device_of(model)) if is_torch(model) else jax.default_backend()
        self.weights_checksum = published.checksum() if published else _weights_checksum(model)
        if has_own:
            assert data.examples
            self.run = published.capturer(batch_size=data.batch_size, **rest)
            self.data_checksum, self.preprocessing = (
                data.examples.checksum(),
                published.preprocessing,
            )
            return
        stream = Remembered(partial(iter, batches))
        self.run = Capturer(
            stream, layers=layers, pool=pool, main_output=not options.layers, **rest
        )
        self.data_checksum = checksum(batches)
        self.preprocessing = (
            getattr(options.preprocess, "__qualname__", "") if options.preprocess else "none"
        )
        # The weights do not show an edit to the model's code, or a switch that it reads.
        self._behaviour = [checksum(self.run.sample(model))]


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
        return subject.run(model, out)
