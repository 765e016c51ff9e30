"""Decode one image or sound, from a file or from the bytes in a table."""

import contextlib
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageOps

IMAGES = ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"
SOUNDS = ".wav", ".flac", ".mp3", ".ogg"
# The first is one frame of wav2vec2. The second is Whisper's window, and all models hear as much.
MIN_SECONDS, MAX_SECONDS = 0.025, 30
# Not all that Pillow opens: some of its formats start other programs.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_DEPTHS = 8, 10, 12, 14, 16


@dataclass(frozen=True)
class FileInCell:
    """A file that a table holds in one of its cells. It is read as a `Path` is."""

    content: bytes
    place: str

    def read_bytes(self) -> bytes:
        return self.content

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return f"in {self.place}"


File = Path | FileInCell


def is_sound(file: File) -> bool:
    if isinstance(file, Path):
        return file.suffix.lower() in SOUNDS
    # The first bytes of FLAC, Ogg and MP3. WAV shares its first four with WebP.
    starts = b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3"
    return file.content.startswith(starts) or file.content[8:12] == b"WAVE"


@contextlib.contextmanager
def _opened_image(source: File | Image.Image) -> Iterator[Image.Image]:
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with source.open("rb") as raw, Image.open(raw, formats=_FORMATS) as image:
                yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = (
            "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        raise ValueError(
            f"cannot read the image {source}: {cause}. Replace or remove it."
        ) from None


def is_deep(source: File | Image.Image) -> bool:
    """Whether it is a grey image of over 8 bits."""
    with _opened_image(source) as image:
        return image.mode.startswith("I")


def white_level(sources: Iterable[File | Image.Image]) -> int:
    """The value of white in those images that have over 8 bits.

    A camera's 12 bits are saved in 16 or 32, and no file says so. The fewest bits that hold all the
    images serve for each, so that a dark one stays darker than the others.
    """
    brightest, brightest_colour = 0, None
    for source in sources:
        with _opened_image(source) as image:
            if image.mode.startswith("I"):
                pixels = np.asarray(image)
                if pixels.min() < 0 or pixels.max() >= 2**16:
                    raise ValueError("its pixels are not between 0 and 65535, so white is unknown")
                brightest = max(brightest, int(pixels.max()))
            elif image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", "")):
                brightest_colour = max(brightest_colour or 0, np.asarray(image)[..., :3].max())
    # Pillow keeps only the upper 8 of a colour's 16 bits.
    if brightest_colour is not None and brightest_colour < 64:
        raise ValueError(
            "the colour images use at most 14 of their 16 bits, and would be read as nearly black. "
            "Scale them to the full range, or save them with 8 bits."
        )
    return next(2**bits - 1 for bits in _DEPTHS if brightest < 2**bits)


def open_image(source: File | Image.Image, white: int = 2**16 - 1) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    with _opened_image(source) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown")
        if image.mode.startswith("I"):
            # Pillow's own conversion would cut the values off at 255.
            image = Image.fromarray((np.asarray(image) * (255 / white)).round().astype(np.uint8))
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


@contextlib.contextmanager
def _opened_sound(source: File) -> Iterator[Any]:
    try:
        import soundfile
    except ModuleNotFoundError:
        raise ValueError("reading sound needs soundfile: install jdsim's extra [hub].") from None
    try:
        with source.open("rb") as raw, soundfile.SoundFile(raw) as file:
            yield file
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise ValueError(
            f"cannot read the sound {source}: {cause}. Replace or remove it."
        ) from None


def seconds_of(source: File) -> float:
    with _opened_sound(source) as file:
        if (seconds := file.frames / file.samplerate) < MIN_SECONDS:
            raise ValueError(f"it is shorter than {MIN_SECONDS} seconds")
        return seconds


def read_sound(source: File, rate: int) -> Float[np.ndarray, " samples"]:
    from scipy.signal import resample_poly

    with _opened_sound(source) as file:
        samples = file.read(MAX_SECONDS * file.samplerate, "float32", always_2d=True).mean(1)
        if not np.isfinite(samples).all():
            raise ValueError("it holds NaN or inf")
        return resample_poly(samples, rate, file.samplerate).astype(np.float32)
