"""A timm or transformers model with its own preprocessing, by Hub name or from a folder."""

import json
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import transformers

from jdsim.comparing import feeds
from jdsim.comparing.examples import Examples
from jdsim.comparing.model_kinds import KINDS
from jdsim.models import adapters
from jdsim.models.location import Location, fetch, pretrained

# For each kind of data, where a model such as CLIP or Gemma 3 keeps the part that takes it.
_TOWERS = {
    "images": ("vision_model", "vision_tower", "visual"),
    "text": ("text_model", "language_model"),
    "sound": ("audio_model", "audio_tower"),
}
# Checkpoints often lack these, and no block depends on them outside training.
_UNUSED = re.compile("pooler|masked_spec_embed")


@dataclass(frozen=True)
class Published:
    source: Location
    model: torch.nn.Module
    config: dict
    image_size: int | None

    def feed(self, examples: Examples, pool: str, pool_mask: Any = None) -> feeds.Feed:
        """The examples as the model's own preprocessing gives them."""
        for option, kind in (("positions", "images"), ("words", "text")):
            if pool == option and examples.kind != kind:
                raise ValueError(f"pool={pool!r} is for {kind}, but the data is {examples.kind}.")
        # The cells of a common grid must show the same part of the image in every model.
        sizing = self.image_size, pool == "positions"
        if _is_timm(self.config):
            feed = feeds.timm_images(self.model, examples, *sizing)
        elif examples.kind == "images":
            feed = feeds.images(self.source, self.model, examples, *sizing)
        elif examples.kind == "sound":
            feed = feeds.sounds(self.source, self.model, examples)
        else:
            feed = feeds.text(self.source, self.model, examples, pool)
        return feed.with_mask(pool_mask)


def load(
    source: Location,
    kind: str | None,
    device: str | None = None,
    *,
    layers: list | None = None,
    image_size: int | None = None,
) -> Published:
    """The part of the model that takes that kind of data, which is None if it must have just one.

    By default it goes to an accelerator, if there is one.
    """
    adapter = source if adapters.is_adapter(source) else None
    source = adapters.base_of(adapter) if adapter else source
    path = fetch(source, "config.json")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a model's configuration: {error}") from None
    if _is_timm(config):
        _check_kind(source, ["images"], kind or "images")
        model = _from_timm(source, config, image_size)
        model = adapters.merged(model, adapter) if adapter else model
    else:
        names = [layer for layer in layers or [] if isinstance(layer, str)]
        model = _from_transformers(source, adapter, kind, names)
    best = torch.accelerator.current_accelerator(check_available=True)
    return Published(source, model.eval().to(device or best or "cpu"), config, image_size)


def _is_timm(config: dict) -> bool:
    return "architecture" in config and "model_type" not in config


def _check_kind(source: Location, takes: list[str], given: str) -> None:
    if given and given not in takes:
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


def _from_transformers(
    source: Location, adapter: Location | None, kind: str | None, layers: list[str]
) -> torch.nn.Module:
    whole, missing = _pretrained(source)
    whole = adapters.merged(whole, adapter) if adapter else whole
    if kind is None:
        kind, *others = _kinds_taken(whole) or [""]
        if others:
            raise ValueError(
                f"{source} takes {kind} or {others[0]}, and a bare array does not say which it is. "
                "Pass its arguments by name, as in {'pixel_values': images} or {'input_ids': ids}."
            )
    towers = _TOWERS.get(kind, ())
    model = next((getattr(whole, name) for name in towers if hasattr(whole, name)), whole)
    _check_kind(source, _kinds_taken(model), kind)
    if _has_stacks(model):
        model = _stacks(source, model, kind, layers, missing)
    prefix = next(name for name, module in whole.named_modules() if module is model)
    if lacking := [key for key in missing if key.startswith(prefix) and not _UNUSED.search(key)]:
        raise ValueError(f"the checkpoint of {source} lacks {lacking[0]}, which would be random.")
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config.use_cache = False
    return model


def _has_stacks(model: Any) -> bool:
    # An encoder-only checkpoint of T5 says that it is none, and is still built with both stacks.
    return model.config.is_encoder_decoder or "decoder_input_ids" in feeds.arguments_of(model)


def _kinds_taken(model: Any) -> list[str]:
    kinds = [KINDS[name] for name in feeds.arguments_of(model) if name in KINDS]
    return kinds[:1] if _has_stacks(model) else list(dict.fromkeys(kinds))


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
        options = {"dtype": torch.float32, "output_loading_info": True}
        model, report = pretrained(transformers.AutoModel, source, **options)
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
