"""One published model on the examples, with the captures of itself and of its untrained copies."""

import hashlib
import importlib.metadata
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jdsim.capturing.capture import capture
from jdsim.capturing.random_copies import untrained
from jdsim.core.arguments import check_choice, check_count
from jdsim.hub.examples import Examples, read_examples
from jdsim.models.weights import Location
from jdsim.storage.layer_folder import read_index

POOLS = "mean", "first", "last", "none"
ROWS = 500
BATCH_SIZE = 32


def versions() -> dict[str, str]:
    names = "jax", "torch", "timm", "transformers", "pillow"
    return {f"{name}_version": importlib.metadata.version(name) for name in names}


class Subject:
    """The defaults are the model's repeated blocks, mean pooled, and standardised for text."""

    def __init__(
        self,
        source: Location,
        examples: Examples,
        *,
        layers: str | Iterable[str] | None,
        pool: str,
        axes: str | Mapping[str, str] | None,
        standardize: bool | None,
        batch_size: int,
        device: str | None,
    ) -> None:
        try:
            from jdsim.hub import published, repeated_blocks
        except ModuleNotFoundError as error:
            raise ValueError(
                f"running a published model needs {error.name}: install jdsim's extra [hub]."
            ) from None
        check_count("batch_size", batch_size)
        check_choice("pool", pool, (*POOLS, "tokens"))
        self.device = device or published.best_device()
        self.published = published.load(source, examples, self.device, pad_alike=pool == "none")
        self._batches = published.Batches(self.published.encode, len(examples.items), batch_size)
        is_text = examples.kind == "text"
        chosen = [layers] if isinstance(layers, str) else list(layers or [])
        if not (chosen := chosen or repeated_blocks.repeated_blocks(self.published.model)):
            raise ValueError(f"found no repeated blocks in {source}. Name its layers.")
        self.options: dict[str, Any] = {
            "layers": chosen,
            "pool": None if pool == "none" else pool,
            "axes": axes,
            "standardize": is_text if standardize is None else standardize,
        }
        self._masking: dict[str, Any] = {}
        if is_text and pool != "none":
            self._masking = {"pool_mask": lambda attention_mask, **_: attention_mask}

    def capture(self, out: Path, key: PRNGKeyArray | None = None, *, progress: bool) -> dict:
        """The layers of the model itself, or with a key of an untrained copy."""
        model = self.published.model if key is None else untrained(self.published.model, key)
        return capture(
            model, self._batches, out=out, progress=progress, **self.options, **self._masking
        )


def capture_published(
    source: Location,
    data: Path,
    out: Path,
    *,
    rows: int = ROWS,
    batch_size: int = BATCH_SIZE,
    progress: bool,
    **options: Any,
) -> dict[str, np.ndarray]:
    subject = Subject(source, read_examples(data, rows), batch_size=batch_size, **options)
    return subject.capture(out, progress=progress)


class Captures:
    """Keeps each capture of a subject in a folder named after all that decides it."""

    def __init__(self, subject: Subject, folder: Path, data_checksum: str, progress: bool) -> None:
        self._subject, self._folder, self._progress = subject, folder, progress
        self.weights_checksum = subject.published.checksum()
        self._settings = [
            *(self.weights_checksum, data_checksum, subject.published.preprocessing),
            *(subject.options, versions()),
        ]

    def of(self, key: PRNGKeyArray | None = None) -> dict[str, np.ndarray]:
        drawn = None if key is None else jax.random.key_data(key).tolist()
        name = hashlib.sha256(json.dumps([self._settings, drawn]).encode()).hexdigest()
        try:
            files = read_index(self._folder / name)
            layers = {layer: np.load(file, mmap_mode="r") for layer, file in files.items()}
        except (OSError, ValueError, EOFError):
            shutil.rmtree(self._folder / name)
            layers = {}
        return layers or self._subject.capture(self._folder / name, key, progress=self._progress)
