"""ResNet-18 and ResNet-50 (He et al. 2016), laid out as timm's and torchvision's are."""

import itertools
from typing import Literal, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from jdsim.core.arguments import as_array
from jdsim.models.location import Location
from jdsim.models.weights import Checkpoint

Maps = Float[Array, "n height width channels"]

_STAGES = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def standardize(images: UInt8[np.ndarray, "n h w 3"]) -> Float[np.ndarray, "n h w 3"]:
    """Pixels from 0 to 255 on the scale that the published ResNets were trained on.

    >>> models.standardize(np.full((1, 1, 1, 3), 255, np.uint8)).round(1).ravel()
    array([2.2, 2.4, 2.6], dtype=float32)
    """
    pixels = as_array(images, "images")
    if pixels.shape[-1:] != (3,) or not jnp.issubdtype(pixels.dtype, jnp.integer):
        raise ValueError(
            f"images is {pixels.dtype} of shape {pixels.shape}, but must be integers from 0 to "
            "255, with the three colours last."
        )
    return (pixels.astype(np.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD  # type: ignore[return-value]


class _Conv(nnx.Conv):
    # Kept on the class, where `untrained` finds it.
    kernel_init = staticmethod(nnx.initializers.variance_scaling(2, "fan_out", "normal"))

    def __call__(self, x: Maps) -> Maps:  # type: ignore[override]
        """XLA on a CPU is 20 to 100 times slower on maps smaller than the window than this product.

        32×32 images have shrunk that far by the third stage.
        """
        kernel, stride = self.kernel[...], cast(int, self.strides)
        if x.ndim != 4 or max(x.shape[1:3]) >= len(kernel):
            return super().__call__(x)
        half = len(kernel) // 2
        padded = jnp.pad(x, ((0, 0), (half, half), (half, half), (0, 0)))
        # The offsets at which some window meets the map, and not just its padding.
        rows, columns = (
            range(max(0, half - (size - 1) // stride * stride), min(len(kernel), half + size))
            for size in x.shape[1:3]
        )
        height, width = x.shape[1:3]
        views = [
            padded[:, i : i + height : stride, j : j + width : stride]
            for i in rows
            for j in columns
        ]
        patches = jnp.concatenate(views, -1)
        taps = kernel[rows.start : rows.stop, columns.start : columns.stop]
        product = patches.reshape(-1, patches.shape[-1]) @ taps.reshape(-1, taps.shape[-1])
        return product.reshape(*patches.shape[:3], -1)


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = _Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=_Conv.kernel_init,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    """Two 3×3 convolutions, or a bottleneck of three, beside a shortcut."""

    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, rngs: nnx.Rngs
    ) -> None:
        self.outputs = 4 * width if bottleneck else width
        steps = [(width, 3, stride), (width, 3, 1)]
        if bottleneck:
            steps = [(width, 1, 1), (width, 3, stride), (self.outputs, 1, 1)]
        self.branch = nnx.List(
            [ConvNorm(width if i else inputs, *step, rngs) for i, step in enumerate(steps)]
        )
        reshapes = stride > 1 or inputs != self.outputs
        self.shortcut = ConvNorm(inputs, self.outputs, 1, stride, rngs) if reshapes else None

    def __call__(self, x: Maps) -> Maps:
        h = self.branch[0](x)
        for step in self.branch[1:]:
            h = step(nnx.relu(h))
        return nnx.relu(h + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """A ResNet on channels-last images, with the layers `stem`, `block1`, `block2`, …, `head`.

    ResNet-18 has 8 blocks and ResNet-50 has 16. The first convolution is `stem.conv`. A new
    model is in training mode.

    Args:
        depth: 18 or 50.
        classes: The number of logits.
        width: The channels of the first stage.
        small_images: Start with a 3×3 convolution and no pooling, as is usual at 32×32.

    >>> model = models.ResNet(18, classes=10, width=4, rngs=nnx.Rngs(0))
    >>> model(np.ones((2, 32, 32, 3))).shape
    (2, 10)
    """

    def __init__(
        self,
        depth: Literal[18, 50] = 18,
        *,
        classes: int = 1000,
        width: int = 64,
        small_images: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if depth not in _STAGES:
            raise ValueError(f"depth={depth!r} is not known. Choose from 18, 50.")
        self.depth, self.small_images = depth, small_images
        self.stem = ConvNorm(3, width, *((3, 1) if small_images else (7, 2)), rngs)
        channels = width
        for name, (stage, place) in _blocks(depth).items():
            stride = 2 if stage > 0 and place == 0 else 1
            block = Block(channels, width * 2**stage, stride, depth == 50, rngs)
            setattr(self, name, block)
            channels = block.outputs
        self.head = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, images: Float[Array, "n height width 3"]) -> Float[Array, "n classes"]:
        if images.shape[-1] != 3:
            raise ValueError(f"images has shape {images.shape}, but the 3 colours must come last.")
        h = nnx.relu(self.stem(images))
        if not self.small_images:
            h = nnx.max_pool(h, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for name in _blocks(self.depth):
            h = getattr(self, name)(h)
        return self.head(h.mean((-3, -2)))

    @classmethod
    def pretrained(cls, source: Location = "timm/resnet18.a1_in1k") -> "ResNet":
        """A published model in evaluation mode. It expects images from `standardize`.

        Args:
            source: A name on the Hugging Face Hub, such as `"timm/resnet50.a1_in1k"`, or a folder
                with a `model.safetensors` in timm's or torchvision's names.
        """
        checkpoint = Checkpoint(source)
        depth: Literal[18, 50] = 50 if any(".conv3." in n for n in checkpoint.unread) else 18
        (classes, *_), (width, *_) = map(checkpoint.shape, ("fc.weight", "conv1.weight"))
        model = nnx.eval_shape(lambda: cls(depth, classes=classes, width=width, rngs=nnx.Rngs(0)))

        def fill(step: ConvNorm, conv: str, norm: str) -> None:
            checkpoint.fill(step.conv, conv)
            checkpoint.fill(step.norm, norm)

        fill(model.stem, "conv1", "bn1")
        for name, (stage, place) in _blocks(depth).items():
            block, prefix = getattr(model, name), f"layer{stage + 1}.{place}"
            for i, step in enumerate(block.branch, 1):
                fill(step, f"{prefix}.conv{i}", f"{prefix}.bn{i}")
            if block.shortcut is not None:
                fill(block.shortcut, f"{prefix}.downsample.0", f"{prefix}.downsample.1")
        checkpoint.fill(model.head, "fc")
        if extra := sorted(n for n in checkpoint.unread if "num_batches_tracked" not in n):
            raise ValueError(f"{checkpoint.path} has {extra[0]!r}, which ResNet-{depth} lacks.")
        model.eval()
        return model


def _blocks(depth: int) -> dict[str, tuple[int, int]]:
    """Each block's stage, and its place in that stage."""
    places = (itertools.product([stage], range(size)) for stage, size in enumerate(_STAGES[depth]))
    return {f"block{i}": place for i, place in enumerate(itertools.chain(*places), 1)}
