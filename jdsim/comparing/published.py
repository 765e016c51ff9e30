"""A timm or transformers model with its own preprocessing, by Hub name or from a folder."""

import json
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers

from jdsim.capturing.batches import Remembered
from jdsim.capturing.capture import Capturer
from jdsim.capturing.repeated_blocks import repeated_blocks
from jdsim.comparing import feeds
from jdsim.comparing.examples import Examples
from jdsim.core.arguments import check_count
from jdsim.models.location import Location, fetch

# For each kind of data, where a model such as CLIP or Gemma 3 keeps the part that takes it.
_TOWERS = {
    "images": ("vision_model", "vision_tower", "visual"),
    "text": ("text_model", "language_model"),
    "sound": ("audio_model", "audio_tower"),
}
# The kind of data that each argument of a model takes.
_KINDS = {
    "input_ids": "text",
    "pixel_values": "images",
    "grid_thw": "images",
    "input_values": "sound",
    "input_features": "sound",
}
# Checkpoints often lack these, and no block depends on them outside training.
_UNUSED = re.compile("pooler|masked_spec_embed")


@dataclass(frozen=True)
class Published:
    model: torch.nn.Module
    config: dict
    feed: feeds.Feed
    # Those that the user named, or else the model's repeated blocks.
    layers: list[str]
    has_default_layers: bool
    pool: str

    def capturer(self, batch_size: int, **options: Any) -> Capturer:
        """It runs the model or a copy on the examples, and does not keep the model alive."""
        pool: Any = self.pool
        if pool == "none":
            pool = partial(_zeros_for_padding, length=self.feed.longest)
        own: dict[str, Any] = {"layers": self.layers, "main_output": self.has_default_layers}
        batches = Remembered(partial(self.feed.batches, batch_size))
        return Capturer(batches, pool=pool, order=self.feed.order, **own | options)


def _zeros_for_padding(layer: torch.Tensor, mask: Any = None, *, length: int | None) -> Any:
    """Also brings a layer of tokens to the `length` that all batches share."""
    if mask is None or layer.ndim != 3 or layer.shape[:2] != mask.shape:
        return layer
    layer = layer.where(mask[..., None] != 0, 0)
    return torch.nn.functional.pad(layer, (0, 0, 0, length - layer.shape[1] if length else 0))


def best_device() -> str:
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def load(
    source: Location,
    examples: Examples,
    device: str,
    *,
    layers: str | Iterable[str] | None = None,
    pool: str = "mean",
    image_size: int | None = None,
) -> Published:
    if image_size is not None:
        check_count("image_size", image_size)
    if examples.kind != "images" and (image_size or pool == "positions"):
        option = "image_size" if image_size else "pool='positions'"
        raise ValueError(f"{option} is for images, but the data is {examples.kind}.")
    if examples.kind != "text" and pool == "words":
        raise ValueError(f"pool='words' is for text, but the data is {examples.kind}.")
    path = fetch(source, "config.json")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a model's configuration: {error}") from None
    named = [layers] if isinstance(layers, str) else list(layers or [])
    # The cells of a common grid must show the same part of the image in every model.
    is_whole = pool == "positions"
    if "architecture" in config and "model_type" not in config:
        _check_kind(source, ["images"], examples.kind)
        model = _from_timm(source, config, image_size).eval().to(device)
        feed = feeds.timm_images(model, examples, image_size, is_whole)
    else:
        model = _from_transformers(source, examples.kind, named).eval().to(device)
        if examples.kind == "images":
            feed = feeds.images(source, model, examples, image_size, is_whole)
        elif examples.kind == "sound":
            feed = feeds.sounds(source, model, examples)
        else:
            feed = feeds.text(source, model, examples, pool)
    if not (chosen := named or repeated_blocks(model)):
        raise ValueError(f"found no repeated blocks in {source}. Name its layers.")
    return Published(model, config, feed, chosen, not named, pool)


def _check_kind(source: Location, takes: list[str], given: str) -> None:
    if given not in takes:
        raise ValueError(
            f"{source} takes {' and '.join(takes) or 'no images, text or sound'}, but the data is "
            f"{given}. A folder holds images or sounds, and a file holds text."
        )


def _from_timm(source: Location, config: dict, size: int | None) -> torch.nn.Module:
    place = "local-dir" if Path(source).is_dir() else "hf-hub"
    # timm resamples the position embeddings of a model that is built for one size.
    is_fixed = config.get("pretrained_cfg", config).get("fixed_input_size")
    options: dict[str, Any] = {"img_size": size} if size and is_fixed else {}
    return timm.create_model(f"{place}:{source}", pretrained=True, **options)


def _from_transformers(source: Location, kind: str, layers: list[str]) -> torch.nn.Module:
    whole, missing = _pretrained(source)
    model = next((getattr(whole, name) for name in _TOWERS[kind] if hasattr(whole, name)), whole)
    # An encoder-only checkpoint of T5 says that it is none, and is still built with both stacks.
    has_stacks = model.config.is_encoder_decoder or "decoder_input_ids" in feeds.arguments_of(model)
    takes = [_KINDS[name] for name in feeds.arguments_of(model) if name in _KINDS]
    _check_kind(source, takes[:1] if has_stacks else list(dict.fromkeys(takes)), kind)
    if has_stacks:
        model = _stacks(source, model, kind, layers, missing)
    prefix = next(name for name, module in whole.named_modules() if module is model)
    if lacking := [key for key in missing if key.startswith(prefix) and not _UNUSED.search(key)]:
        raise ValueError(f"the checkpoint of {source} lacks {lacking[0]}, which would be random.")
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config.use_cache = False
    return model


def _stacks(source: Location, model: Any, kind: str, layers: list[str], missing: list[str]) -> Any:
    """Both stacks where the data allows. The encoder alone has names such as `block.0`."""
    children = [name for name, _ in model.named_children()]
    names_a_stack = any(name.partition(".")[0] in children for name in layers)
    if (layers and not names_a_stack) or any(key.startswith("decoder.") for key in missing):
        return model.get_encoder()
    # DETR's decoder reads learned queries.
    if kind == "text" or hasattr(model.config, "num_queries"):
        return model
    warnings.warn(
        f"only the encoder of {source} is used: its decoder takes text, and the data is {kind}.",
        stacklevel=2,
    )
    return model.get_encoder()


def _pretrained(source: Location) -> tuple[Any, list[str]]:
    """The model without its heads, and the weights that the checkpoint lacks."""
    logging = transformers.utils.logging
    verbosity, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    # It would list every head that the checkpoint has and the bare model lacks.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModel.from_pretrained(
            source, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
        )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"{source} needs code of its own, which jdsim never runs. Load the model yourself, and "
            "pass the object."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
    return model, sorted(report["missing_keys"])
