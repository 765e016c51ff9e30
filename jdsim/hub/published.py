"""A timm or transformers model with its own preprocessing, by Hub name or from a folder."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import transformers

from jdsim.hub.examples import Examples, open_image
from jdsim.models.weights import Location, fetch

_MAX_TOKENS = 512

# From the positions of some examples to the model's arguments.
Encode = Callable[[slice], Any]


@dataclass(frozen=True)
class Published:
    name: str
    model: torch.nn.Module
    encode: Encode
    # The preprocessing, in words.
    preprocessing: str

    def checksum(self) -> str:
        hasher = hashlib.sha256(str(self.model).encode())
        for tensor in self.model.state_dict().values():
            hasher.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        return hasher.hexdigest()


@dataclass(frozen=True)
class Batches:
    """Can be read again and again, and holds one batch at a time."""

    encode: Encode
    rows: int
    size: int

    def __len__(self) -> int:
        return -(-self.rows // self.size)

    def __iter__(self) -> Iterator[Any]:
        return (self.encode(slice(i, i + self.size)) for i in range(0, self.rows, self.size))


def best_device() -> str:
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def load(source: Location, examples: Examples, device: str, *, pad_alike: bool) -> Published:
    path = fetch(source, "config.json")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a model's configuration: {error}") from None
    if "architecture" in config and "model_type" not in config:
        model, encode, steps = _from_timm(source, examples)
    else:
        model = _from_transformers(source, examples.kind)
        is_text = examples.kind == "text"
        encode, steps = (
            _tokens(source, model, examples, pad_alike) if is_text else _pixels(source, examples)
        )
    return Published(str(source), model.eval().to(device), encode, " ".join(steps.split()))


def _check_kind(source: Location, takes: str, given: str) -> None:
    if takes != given:
        raise ValueError(
            f"{source} takes {takes}, but the data is {given}. A folder holds images, and a file "
            "holds text."
        )


def _from_timm(source: Location, examples: Examples) -> tuple[torch.nn.Module, Encode, str]:
    _check_kind(source, "images", examples.kind)
    place = "local-dir" if Path(source).is_dir() else "hf-hub"
    model = timm.create_model(f"{place}:{source}", pretrained=True)
    settings = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**settings)

    def encode(part: slice) -> torch.Tensor:
        return torch.stack([transform(open_image(path)) for path in examples.items[part]])

    return model, encode, json.dumps(settings)


def _from_transformers(source: Location, kind: str) -> torch.nn.Module:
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
            "pass it to jdsim.capture."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise ValueError(f"the checkpoint of {source} lacks {missing[0]}, which would be random.")
    # A model such as CLIP has a tower for each kind of data.
    model = getattr(model, "vision_model" if kind == "images" else "text_model", model)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    model.config.use_cache = False
    argument = getattr(model, "main_input_name", "")
    _check_kind(
        source, {"input_ids": "text", "pixel_values": "images"}.get(argument, argument), kind
    )
    return model


def _pixels(source: Location, examples: Examples) -> tuple[Encode, str]:
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)

    def encode(part: slice) -> Any:
        # One at a time, as a photo at its full size can be a hundred times the model's input.
        each = (processor(open_image(path), return_tensors="pt") for path in examples.items[part])
        pixels = [one["pixel_values"] for one in each]
        if len({one.shape for one in pixels}) > 1:
            raise ValueError(f"{source} keeps each image's own shape. Use a batch size of 1.")
        return {"pixel_values": torch.cat(pixels)}

    return encode, processor.to_json_string()


def _tokens(
    source: Location, model: Any, examples: Examples, pad_alike: bool
) -> tuple[Encode, str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    positions = getattr(model.config, "max_position_embeddings", _MAX_TOKENS)
    limit = min(_MAX_TOKENS, tokenizer.model_max_length, positions)
    lengths = list(map(len, tokenizer(examples.items, verbose=False)["input_ids"]))
    if cut := sum(length > limit for length in lengths):
        warnings.warn(f"{cut} examples are cut to {limit} tokens for {source}.", stacklevel=2)
    rows = tokenizer(examples.items, truncation=True, max_length=limit)["input_ids"]
    longest = max(map(len, rows))

    def encode(part: slice) -> dict[str, torch.Tensor]:
        # Padding on the right leaves each real token at its own position.
        size = longest if pad_alike else max(map(len, rows[part]))
        ids = [row + [tokenizer.pad_token_id or 0] * (size - len(row)) for row in rows[part]]
        mask = [[1] * len(row) + [0] * (size - len(row)) for row in rows[part]]
        return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}

    return encode, f"{type(tokenizer).__name__}, up to {limit} tokens"
