"""Choose images, sounds or texts from a folder, a file, a table or a list."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Int
from natsort import natsorted
from PIL import Image

from jdsim.comparing import media
from jdsim.comparing.media import FileInCell, open_image
from jdsim.comparing.tables import Column, ExampleTable, gaps_in, is_table, tidy
from jdsim.core.arguments import as_array, check_count
from jdsim.io.readers import pass_over

Kind = Literal["images", "sound", "text"]

# Fewer images than this in a folder of sounds are taken to be covers or plots.
_MIN_IMAGES = 10
# How many rows of a table show which of its columns holds the examples.
_INSPECTED_ROWS = 300


@dataclass(frozen=True)
class Examples:
    kind: Kind
    # Texts, files, or images in memory.
    items: list
    # How many there were to choose from, and which of them these are.
    available: int
    numbers: Int[np.ndarray, " examples"] = field(default_factory=lambda: np.arange(0))
    column: Column = None
    # For each empty line that a file has between examples, how many examples come before it.
    gaps: tuple[int, ...] = ()
    # Gives all that there were to choose from.
    everything: Callable[[], Iterable] = tuple

    def read(self, number: int, rate: int = 16_000) -> Any:
        """A text, an RGB image, or a sound in one channel with `rate` samples a second."""
        item = self.items[number]
        if self.kind == "sound":
            return media.read_sound(item, rate)
        return open_image(item, self._white) if self.kind == "images" else item

    @cached_property
    def _white(self) -> int:
        # The scale must not depend on which images were chosen.
        is_deep = any(map(media.is_deep, self.items))
        images: Any = map(_as_item, self.everything()) if is_deep else self.items
        return media.white_level(images)

    def seconds(self) -> list[float]:
        return list(map(media.seconds_of, self.items))


def sample_rows(available: int, rows: int, seed: int = 0) -> Int[np.ndarray, " rows"]:
    """One row at random from each of `rows` equal stretches, or all if there are no more.

    The first rows of sorted data are of one class, and so are even steps where classes take turns.
    """
    check_count("rows", rows)
    if not (count := min(rows, available)):
        raise ValueError("the data holds no example.")
    edges = np.arange(count + 1) * available // count
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:])


def holds_examples(data: Any, column: Column = None) -> bool:
    """Whether `read_examples` is for this data, and not the model or the user's preprocessing."""
    if column is not None or isinstance(data, str | os.PathLike):
        return True
    if is_table(data):
        # A Hugging Face data set with a format, such as "torch", gives a model's arguments.
        return not (hasattr(data, "with_format") and data.format["type"])
    if len(shape := getattr(data, "shape", ())) > 1:
        is_pixels = len(shape) == 3 or tuple(shape[3:]) == (3,)
        return is_pixels and str(data.dtype).endswith("uint8")
    first = next(iter(data), None) if shape or isinstance(data, Sequence) else None
    return isinstance(first, str | os.PathLike | Image.Image)


def read_examples(data: Any, rows: int, *, column: Column = None, seed: int = 0) -> Examples:
    """`data` is a path, a table, or a sequence of strings, `Path`s, Pillow or uint8 images."""
    is_path = isinstance(data, str | os.PathLike)
    if is_path and not (data := Path(data)).exists():
        raise FileNotFoundError(f"{data} does not exist.")
    gaps: tuple[int, ...] = ()
    if is_table(data):
        table = ExampleTable(data, column)
        column = table.choose(column, sample_rows(len(table), _INSPECTED_ROWS))
        numbers = sample_rows(len(table), rows, seed)
        available, chosen, gaps = len(table), table.cells(column, numbers), table.gaps
        everything: Callable[[], Iterable] = partial(table.cells, column, np.arange(available))
    elif column is not None:
        raise ValueError(
            "column is for a CSV, TSV, JSON Lines or Parquet file, a DataFrame or one split of a "
            f"Dataset, but the data is {data if is_path else f'a {type(data).__name__}'}."
        )
    else:
        if is_path:
            data, gaps = (_files(data), ()) if data.is_dir() else _lines(data)
        data = as_array(data, "data") if getattr(data, "ndim", 1) > 1 else list(data)
        numbers = sample_rows(len(data), rows, seed)
        available, chosen = len(data), [data[number] for number in numbers]
        everything = partial(iter, data)
    items = list(map(_as_item, chosen))
    if len(kinds := set(map(_kind, items))) > 1:
        raise ValueError(f"the data mixes {' and '.join(sorted(kinds))}. Use one kind.")
    examples = Examples(kinds.pop(), items, available, numbers, column, gaps, everything)
    if examples.kind == "sound" and (cut := sum(s > media.MAX_SECONDS for s in examples.seconds())):
        warnings.warn(
            f"{cut} sounds are cut to their first {media.MAX_SECONDS} seconds.", stacklevel=2
        )
    return examples


def _as_item(item: Any) -> str | media.File | Image.Image:
    if isinstance(item, str):
        if not item.strip():
            raise ValueError("the data holds an empty string, which has no tokens. Remove it.")
        return str(item)
    if isinstance(item, os.PathLike | FileInCell | Image.Image):
        return Path(item) if isinstance(item, os.PathLike) else item
    pixels = np.asarray(item)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(
            f"an example is {pixels.dtype} of shape {pixels.shape}, but must be a string, a Path, "
            "a Pillow image, or uint8 pixels of shape (height, width, 3)."
        )
    return Image.fromarray(pixels)


def _kind(item: str | media.File | Image.Image) -> Kind:
    if isinstance(item, str):
        return "text"
    return "sound" if not isinstance(item, Image.Image) and media.is_sound(item) else "images"


def _files(folder: Path) -> list[Path]:
    inside = (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    names = [path.relative_to(folder) for path in inside]
    visible = natsorted(n.as_posix() for n in names if not any(p[0] == "." for p in n.parts))
    images, sounds = (
        dict.fromkeys(name for name in visible if Path(name).suffix.lower() in suffixes)
        for suffixes in (media.IMAGES, media.SOUNDS)
    )
    is_sound = len(images) < min(len(sounds), _MIN_IMAGES)
    if not (kept := sounds if is_sound else images):
        raise ValueError(
            f"{folder} holds no image or sound: no file in it ends in "
            f"{', '.join(media.IMAGES + media.SOUNDS)}. For a table or text, name the file itself."
        )
    others = [name for name in visible if name not in kept]
    pass_over(folder, f"files that are not {'sounds' if is_sound else 'images'}", others)
    return [folder / name for name in kept]


def _lines(path: Path) -> tuple[list[str], tuple[int, ...]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{path} is not UTF-8 text. Pass such a file with one example a line, a table, or a "
            "folder of images or sounds."
        )
    if not text.strip():
        raise ValueError(f"{path} is empty. Write one example a line.")
    lines = list(map(tidy, text.split("\n")))
    return list(filter(None, lines)), gaps_in(list(map(bool, lines)))
