"""A folder of images, or a text file with one example a line."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from jdsim.core.arguments import check_count
from jdsim.storage.natural_order import natural
from jdsim.storage.readers import pass_over

# Not all that Pillow opens: some of its formats start other programs.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
_SUFFIXES = [".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"]


@dataclass(frozen=True)
class Examples:
    kind: Literal["images", "text"]
    # The paths of the images, or the lines.
    items: list
    # How many there were to choose from.
    available: int

    def checksum(self) -> str:
        hasher = hashlib.sha256()
        for item in self.items:
            content = item.read_bytes() if self.kind == "images" else item.encode()
            hasher.update(hashlib.sha256(content).digest())
        return hasher.hexdigest()


def read_examples(path: Path, rows: int) -> Examples:
    """At most `rows`, evenly spaced: the first ones of a sorted folder would be of one class."""
    check_count("rows", rows)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    items: list = _image_paths(path) if path.is_dir() else _lines(path)
    count = min(rows, len(items))
    chosen = [items[i * len(items) // count] for i in range(count)]
    return Examples("images" if path.is_dir() else "text", chosen, len(items))


def _image_paths(folder: Path) -> list[Path]:
    inside = (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    names = [path.relative_to(folder) for path in inside]
    visible = natural(n.as_posix() for n in names if not any(p[0] == "." for p in n.parts))
    images = dict.fromkeys(name for name in visible if Path(name).suffix.lower() in _SUFFIXES)
    if not images:
        raise ValueError(f"{folder} holds no image: no file in it ends in {', '.join(_SUFFIXES)}.")
    pass_over(folder, "files that are not images", [n for n in visible if n not in images])
    return [folder / name for name in images]


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(
            f"{path} is not UTF-8 text. Pass such a file with one example a line, or a folder of "
            "images."
        )
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{path} is empty. Write one example a line.")
    return lines


def open_image(path: Path) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its pixels are floats, whose range is unknown")
        if image.mode.startswith("I"):
            # Converting would cut 16 bits off at 255.
            image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}. Replace or remove it.") from None
