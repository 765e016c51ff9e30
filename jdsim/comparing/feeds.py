"""Turn examples into the batches of a published model, with its own preprocessing."""

import contextlib
import inspect
import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import transformers
from PIL import ImageOps

from jdsim.capturing.batches import Batch, with_mask
from jdsim.capturing.torch_hooks import full_float32
from jdsim.capturing.words import words_of_text
from jdsim.comparing.examples import Examples
from jdsim.comparing.media import MAX_SECONDS
from jdsim.models.location import Location, fetch, pretrained

_MAX_TOKENS = 512
_MAX_PADDING_SHARE = 0.1
# Padding that a model ignores changes its output by rounding alone, which is near 1e-6.
_PADDING_TOLERANCE = 1e-4


class Feed(NamedTuple):
    # From the largest size of a batch to all batches.
    batches: Callable[[int], Iterator[Batch]]
    # The preprocessing, in words.
    description: str
    # The numbers of the examples as they come, if that is not their own order.
    order: Sequence[int] | None = None
    # The most tokens in a line of text.
    longest: int | None = None

    def with_mask(self, pool_mask: Callable | bool | None) -> "Feed":
        """With the user's own mask. The padding of text is jdsim's, and stays out in any case."""
        is_text = self.longest is not None

        def masked(batch: Batch) -> Batch:
            if not callable(pool_mask):
                return batch if is_text or pool_mask is None else batch._replace(pool_mask=None)
            mask = torch.as_tensor(with_mask(batch._replace(pool_mask=pool_mask)).pool_mask)
            if is_text and mask.shape == batch.pool_mask.shape:
                mask = batch.pool_mask * (mask != 0)
            return batch._replace(pool_mask=mask)

        return self._replace(batches=lambda size: map(masked, self.batches(size)))

    def unpooled(self, layer: torch.Tensor, mask: Any = None) -> torch.Tensor:
        """With zeros for padding, and for text at the length that all batches share."""
        if mask is None or layer.ndim != 3 or layer.shape[:2] != mask.shape:
            return layer
        missing = self.longest - layer.shape[1] if self.longest else 0
        return torch.nn.functional.pad(layer.where(mask[..., None] != 0, 0), (0, 0, 0, missing))


def arguments_of(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def timm_images(model: Any, examples: Examples, size: int | None, is_whole: bool) -> Feed:
    settings = timm.data.resolve_model_data_config(model)
    if size:
        settings["input_size"] = (settings["input_size"][0], size, size)
    if is_whole:
        settings |= {"crop_pct": 1.0, "crop_mode": "center"}
    transform = timm.data.create_transform(**settings)

    def encode(number: int) -> Batch:
        return Batch((transform(examples.read(number))[None],), {}, None)

    return Feed(partial(_stacked, encode, range(len(examples.items))), json.dumps(settings))


def images(
    source: Location, model: Any, examples: Examples, size: int | None, is_whole: bool
) -> Feed:
    """With `is_whole`, every model sees the same central square, in place of its own crop."""
    processor = pretrained(transformers.AutoImageProcessor, source)
    names, steps = arguments_of(model), [processor.to_json_string()]
    if is_whole and not size:
        size = min(processor(examples.read(0), return_tensors="pt")["pixel_values"].shape[-2:])
    if size:
        processor.do_resize = processor.do_center_crop = False
        steps.append(f"on the central square at {size} pixels")
    # ViT-MAE hides and shuffles its patches by random noise, even in evaluation mode.
    patch = model.config.patch_size if model.config.model_type == "vit_mae" else None
    if patch:
        model.config.mask_ratio = 0.0
        steps.append("with no patch masked")

    def encode(number: int) -> Batch:
        image = examples.read(number)
        made = processor(ImageOps.fit(image, (size, size)) if size else image, return_tensors="pt")
        pixels = made["pixel_values"]
        if "grid_thw" in names:
            return Batch((), {names[0]: pixels, "grid_thw": made["image_grid_thw"]}, None)
        kwargs = {"pixel_values": pixels} | {k: v for k, v in made.items() if k in names}
        if size and "interpolate_pos_encoding" in names:
            kwargs["interpolate_pos_encoding"] = True
        if patch:
            kwargs["noise"] = torch.arange(float(pixels[0, 0].numel() // patch**2))[None]
        if (mask := made.get("pixel_attention_mask")) is not None and "attention_mask" in names:
            kwargs["attention_mask"] = mask
        return Batch((), kwargs, mask if pixels.ndim == 3 else None)

    return Feed(partial(_stacked, encode, range(len(examples.items))), " ".join(steps))


def sounds(source: Location, model: Any, examples: Examples) -> Feed:
    """No clip is padded to another's length, as wav2vec2 normalises over its padding too."""
    extractor = pretrained(transformers.AutoFeatureExtractor, source)
    names, rate = arguments_of(model), extractor.sampling_rate
    # CLAP would crop a longer clip at random, and AST drops all after its frames of 10 ms.
    heard = getattr(extractor, "max_length_s", MAX_SECONDS)
    if type(extractor).__name__ == "ASTFeatureExtractor":
        heard = min(heard, extractor.max_length / 100 + 0.015)
    seconds = examples.seconds()
    if heard < MAX_SECONDS and (cut := sum(length > heard for length in seconds)):
        warnings.warn(
            f"{cut} sounds are cut to their first {heard:.3g} seconds for {source}.", stacklevel=2
        )

    def encode(number: int) -> Batch:
        made = extractor(
            examples.read(number, rate)[: round(heard * rate)],
            sampling_rate=rate,
            return_attention_mask=True,
            return_tensors="pt",
        )
        # Whisper pads every clip to 30 seconds.
        return Batch((), {k: v for k, v in made.items() if k in names}, made.get("attention_mask"))

    order = _longest_first(seconds)
    return Feed(partial(_stacked, encode, order), extractor.to_json_string(), order)


def _stacked(encode: Callable[[int], Batch], order: Iterable[int], size: int) -> Iterator[Batch]:
    """Join neighbours of one shape. A photo can be 100 times its input, so each is read alone."""

    def shapes(one: Batch) -> list:
        return [getattr(part, "shape", None) for part in (*one.args, *one.kwargs.values())]

    def joined(parts: Sequence) -> Any:
        return torch.cat(tuple(parts)) if isinstance(parts[0], torch.Tensor) else parts[0]

    for _, alike in itertools.groupby(map(encode, order), shapes):
        while some := list(itertools.islice(alike, size)):
            args, kwargs, masks = zip(*some, strict=True)
            yield Batch(
                tuple(map(joined, zip(*args, strict=True))),
                {name: joined([one[name] for one in kwargs]) for name in kwargs[0]},
                joined(masks),
            )


def text(source: Location, model: Any, examples: Examples, pool: str) -> Feed:
    tokenizer = pretrained(transformers.AutoTokenizer, source)
    _check_vocabulary(source, tokenizer)
    # A model without a limit, such as XLNet, gives -1.
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    # RoBERTa numbers its positions from one past its padding token.
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    limit = min(_MAX_TOKENS, tokenizer.model_max_length, *([positions] if positions > 0 else []))
    rows, marks = _tokens(source, tokenizer, examples.items, limit, pool == "words")
    if model.config.model_type.startswith("siglip"):
        # It was trained on texts of one length, and attends to their padding.
        rows = [row + [tokenizer.pad_token_id] * (limit - len(row)) for row in rows]
    encode = _Padder(model, rows, marks, tokenizer.pad_token_id or 0)
    lengths = list(map(len, rows))
    order = _longest_first(lengths)
    can_pad = len(set(lengths)) == 1 or _ignores_padding(model, encode, order[-1], lengths)
    steps = [f"{type(tokenizer).__name__}, up to {limit} tokens"]
    steps += [] if can_pad else ["in batches of one length"]
    steps += ["with zeros for padding"] if pool == "none" and len(set(lengths)) > 1 else []
    common = max(lengths) if pool == "none" and can_pad else None

    def batches(size: int) -> Iterator[Batch]:
        share = 1 if common else _MAX_PADDING_SHARE if can_pad else 0
        for some in _of_like_length(order, lengths, size, share):
            yield encode(some, common or lengths[some[0]])

    return Feed(batches, ", ".join(steps), order, max(lengths))


def _check_vocabulary(source: Location, tokenizer: Any) -> None:
    """transformers makes up an empty tokenizer for a folder that has none."""
    files = ["tokenizer.json", *tokenizer.vocab_files_names.values()]
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            fetch(source, file)
            return
    # A tokenizer of bytes or characters needs no file.
    if files[1:]:
        raise ValueError(
            f"{source} has no tokenizer, so every word would be unknown. Save one there, with "
            "tokenizer.save_pretrained, or pass preprocess=."
        )


def _tokens(
    source: Location, tokenizer: Any, lines: list[str], limit: int, by_word: bool
) -> tuple[list[list[int]], list[list[int]]]:
    """Each line's tokens, and for each token its word's number, or else 1."""
    lengths = list(map(len, tokenizer(lines, verbose=False)["input_ids"]))
    if cut := sum(length > limit for length in lengths):
        warnings.warn(f"{cut} examples are cut to {limit} tokens for {source}.", stacklevel=2)
    made = tokenizer(lines, truncation=True, max_length=limit, return_offsets_mapping=by_word)
    if not by_word:
        return made["input_ids"], [[1] * len(row) for row in made["input_ids"]]
    if "offset_mapping" not in made:
        raise ValueError(f"the tokenizer of {source} does not tell each token's word.")
    words = list(map(words_of_text, lines, made["offset_mapping"]))
    for line, numbers in zip(lines, words, strict=True):
        if lost := set(range(1, len(line.split()) + 1)) - set(numbers):
            raise ValueError(
                f"{source} has no token for the word {line.split()[min(lost) - 1]!r} of the line "
                f"{line[:60]!r}, so its rows would not match another model's. Remove that word, "
                f"or split the line if it is over {limit} tokens."
            )
    return made["input_ids"], words


class _Padder:
    """Makes a batch of some lines. Padding on the right leaves each token at its own position."""

    def __init__(self, model: Any, rows: list[list[int]], marks: list[list[int]], pad: int) -> None:
        self._rows, self._marks, self._pad = rows, marks, pad
        self._names, config = arguments_of(model), model.config
        # Longformer would pad to a multiple of its window itself, beyond the mask.
        window = getattr(config, "attention_window", 1)
        self._multiple = max(window) if isinstance(window, list | tuple) else window
        start = getattr(config, "decoder_start_token_id", None)
        self._start = pad if start is None else start

    def __call__(self, numbers: Sequence[int], length: int) -> Batch:
        length += -length % self._multiple

        def padded(rows: Iterable[list[int]], value: int) -> torch.Tensor:
            return torch.tensor([row + [value] * (length - len(row)) for row in rows])

        rows = [self._rows[number] for number in numbers]
        kwargs = {"input_ids": padded(rows, self._pad)}
        if "attention_mask" in self._names:
            kwargs["attention_mask"] = padded(([1] * len(row) for row in rows), 0)
        if "decoder_input_ids" in self._names:
            # As in training, the decoder reads the tokens before the one that it is to predict.
            kwargs["decoder_input_ids"] = padded(([self._start, *r[:-1]] for r in rows), self._pad)
        return Batch((), kwargs, padded((self._marks[number] for number in numbers), 0))


def _ignores_padding(model: Any, encode: _Padder, shortest: int, lengths: list[int]) -> bool:
    """FNet and ConvBERT do not: they mix positions in ways that no mask reaches."""
    length = lengths[shortest]

    def output(padded_length: int) -> torch.Tensor:
        kwargs, device = encode([shortest], padded_length).kwargs, next(model.parameters()).device
        return model(**{k: v.to(device) for k, v in kwargs.items()})[0][:, :length]

    with torch.no_grad(), full_float32():
        alone, padded = output(length), output(min(max(lengths), length + 8))
    return bool((alone - padded).norm() <= _PADDING_TOLERANCE * alone.norm())


def _longest_first(lengths: Sequence[float]) -> list[int]:
    """So that a batch too large for the device fails at once."""
    return sorted(range(len(lengths)), key=lambda number: -lengths[number])


def _of_like_length(
    order: list[int], lengths: list[int], size: int, share: float
) -> Iterator[list[int]]:
    """Runs of up to `size` examples, each with under that share of padding, or with none."""
    some: list[int] = []
    for number in order:
        grown = [lengths[one] for one in (*some, number)]
        padding = 1 - sum(grown) / (len(grown) * grown[0])
        if len(some) == size or (padding and padding >= share):
            yield some
            some = []
        some.append(number)
    yield some
