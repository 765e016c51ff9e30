"""Where a layer's positions lie in the image, and their means over the cells of a common grid."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# How timm, transformers, torchvision and Flax's ViTs name the tokens that go before the patches.
_EXTRA_TOKENS = re.compile(
    r"\b(cls|class_embedding|(cls|class|reg|register|storage|dist|distillation)_tokens?)\W*(value)?$"
)


class Picture(NamedTuple):
    """What is known of the images in a pass."""

    # The height and width of the model's input, if it is a batch of images.
    size: tuple[int, ...] | None
    # How many class and register tokens the model has.
    extra_tokens: int
    # The cells that `pool="positions"` asks for.
    grid: tuple[int, ...] | None


def count_extra_tokens(parameters: Iterable[tuple[str, Sequence[int]]]) -> int:
    """From the name and shape of each parameter."""
    return sum(math.prod(shape[:-1]) for name, shape in parameters if _EXTRA_TOKENS.search(name))


def patch_layout(name: str, tokens: int, picture: Picture) -> tuple[int, ...]:
    """The shape that the patches make. They are the last of the tokens, row by row."""
    if picture.size is None:
        return (tokens - picture.extra_tokens,)
    aspect = picture.size[1] / picture.size[0]
    # An early layer may come before the extra tokens are added.
    for patches in (tokens - picture.extra_tokens, tokens):
        shapes = [(h, patches // h) for h in range(1, patches + 1) if patches % h == 0]
        if fitting := [(h, w) for h, w in shapes if abs(w - h * aspect) < max(1, aspect)]:
            return min(fitting, key=lambda shape: abs(shape[1] - shape[0] * aspect))
    raise ValueError(
        f"cannot tell which of the {tokens} tokens of {name} are patches: with or without the "
        f"model's {picture.extra_tokens} class and register tokens, they make no grid in the shape "
        "of the images. Use pool='mean', or pass a function as pool."
    )


def cell_weights(positions: int, cells: int) -> Float[np.ndarray, "positions cells"]:
    """The share of each cell that each position covers, along one axis."""
    edges = np.linspace(0, cells, positions + 1)
    return np.diff(np.clip(edges[:, None] - np.arange(cells), 0, 1), axis=0)
