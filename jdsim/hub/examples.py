"""Images, sounds or lines of text: from a folder, from a file or from memory."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageOps

from jdsim.core.arguments import check_count
from jdsim.storage.natural_order import natural
from jdsim.storage.readers import pass_over

Kind = Literal["images", "sound", "text"]

# Not all that Pillow opens: some of its formats start other programs.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_IMAGES = [".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"]
_SOUNDS = [".wav", ".flac"]
# Fewer images than this in a folder of sounds are taken to be covers or plots.
_MIN_IMAGES = 10
# The first is one frame of wav2vec2. The second is Whisper's window, and all models hear as much.
_MIN_SECONDS, _MAX_SECONDS = 0.025, 30


@dataclass(frozen=True)
class Examples:
    kind: Kind
    # The lines, the paths of the files, or images in memory.
    items: list
    # How many there were to choose from.
    available: int

    def read(self, number: int, rate: int = 16_000) -> Any:
        """A line, an RGB image, or a sound in one channel with `rate` samples a second."""
        item = self.items[number]
        if self.kind == "sound":
            return _read_sound(item, rate)
        return open_image(item) if self.kind == "images" else item

    def seconds(self) -> list[float]:
        return list(map(_seconds, self.items))

    def checksum(self) -> str:
        hasher = hashlib.sha256()
        for item in self.items:
            if isinstance(item, Image.Image):
                image = open_image(item)
                content = str(image.size).encode() + image.tobytes()
            else:
                content = item.encode() if self.kind == "text" else item.read_bytes()
            hasher.update(hashlib.sha256(content).digest())
        return hasher.hexdigest()


def read_examples(data: Any, rows: int) -> Examples:
    """At most `rows`, evenly spaced: the first ones of a sorted folder would be of one class.

    `data` is a path, or a sequence of strings, of `Path`s, of Pillow images or of uint8 images.
    """
    check_count("rows", rows)
    if is_path := isinstance(data, str | os.PathLike):
        path = Path(data)
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        data = _files(path) if path.is_dir() else _lines(path)
    if not (count := min(rows, len(data))):
        raise ValueError("the data holds no example.")
    chosen = [data[i * len(data) // count] for i in range(count)]
    chosen = chosen if is_path else list(map(_as_item, chosen))
    if len(kinds := set(map(_kind, chosen))) > 1:
        raise ValueError(f"the data mixes {' and '.join(sorted(kinds))}. Use one kind.")
    examples = Examples(kinds.pop(), chosen, len(data))
    if examples.kind == "sound" and (cut := sum(s > _MAX_SECONDS for s in examples.seconds())):
        warnings.warn(f"{cut} sounds are cut to their first {_MAX_SECONDS} seconds.", stacklevel=2)
    return examples


def _as_item(item: Any) -> str | Path | Image.Image:
    if isinstance(item, str):
        if not item.strip():
            raise ValueError("the data holds an empty string, which has no tokens. Remove it.")
        return str(item)
    if isinstance(item, os.PathLike | Image.Image):
        return item if isinstance(item, Image.Image) else Path(item)
    pixels = np.asarray(item)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(
            f"an example is {pixels.dtype} of shape {pixels.shape}, but must be a string, a Path, "
            "a Pillow image, or uint8 pixels of shape (height, width, 3)."
        )
    return Image.fromarray(pixels)


def _kind(item: str | Path | Image.Image) -> Kind:
    if isinstance(item, str):
        return "text"
    return "sound" if isinstance(item, Path) and item.suffix.lower() in _SOUNDS else "images"


def _files(folder: Path) -> list[Path]:
    inside = (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    names = [path.relative_to(folder) for path in inside]
    visible = natural(n.as_posix() for n in names if not any(p[0] == "." for p in n.parts))
    images, sounds = (
        dict.fromkeys(name for name in visible if Path(name).suffix.lower() in suffixes)
        for suffixes in (_IMAGES, _SOUNDS)
    )
    is_sound = len(images) < min(len(sounds), _MIN_IMAGES)
    if not (kept := sounds if is_sound else images):
        raise ValueError(
            f"{folder} holds no image or sound: no file in it ends in "
            f"{', '.join(_IMAGES + _SOUNDS)}."
        )
    others = [name for name in visible if name not in kept]
    pass_over(folder, f"files that are not {'sounds' if is_sound else 'images'}", others)
    return [folder / name for name in kept]


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{path} is not UTF-8 text. Pass such a file with one example a line, or a folder of "
            "images or sounds."
        )
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{path} is empty. Write one example a line.")
    return lines


def open_image(source: Path | Image.Image) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        if isinstance(source, Image.Image):
            image = ImageOps.exif_transpose(source)
        else:
            with Image.open(source, formats=_FORMATS) as file:
                image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown")
        if image.mode.startswith("I"):
            # Converting would cut 16 bits off at 255.
            image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"cannot read the image {source}: {error}. Replace or remove it."
        ) from None


@contextlib.contextmanager
def _open_sound(path: Path) -> Iterator[Any]:
    try:
        import soundfile
    except ModuleNotFoundError:
        raise ValueError("reading sound needs soundfile: install jdsim's extra [hub].") from None
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            yield file
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise ValueError(f"cannot read the sound {path}: {cause}. Replace or remove it.") from None


def _seconds(path: Path) -> float:
    with _open_sound(path) as file:
        if (seconds := file.frames / file.samplerate) < _MIN_SECONDS:
            raise ValueError(f"it is shorter than {_MIN_SECONDS} seconds")
        return seconds


def _read_sound(path: Path, rate: int) -> Float[np.ndarray, " samples"]:
    from scipy.signal import resample_poly

    with _open_sound(path) as file:
        samples = file.read(_MAX_SECONDS * file.samplerate, "float32", always_2d=True).mean(1)
        if not np.isfinite(samples).all():
            raise ValueError("it holds NaN or inf")
        return resample_poly(samples, rate, file.samplerate).astype(np.float32)
