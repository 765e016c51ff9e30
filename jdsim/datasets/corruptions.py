"""CIFAR-10-C (Hendrycks and Dietterich 2019), and its corruptions for any images."""

import contextlib

import numpy as np
from jaxtyping import UInt8

from jdsim.core.arguments import check_choice
from jdsim.datasets.downloads import Folder, locate, reading
from jdsim.datasets.images import Images

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
)
_SEVERITIES = 5
_CIFAR10_C = "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar"


def cifar10_c(corruption: str, severity: int, folder: Folder = None) -> Images:
    """CIFAR-10's test images under one of `CORRUPTIONS`, at a severity from 1 to 5.

    Args:
        folder: Holds the publisher's `.npy` files. Without one, they are downloaded (2.9 GB).
    """
    _check(corruption, severity)
    arrays = []
    for name, row in ((corruption, (32, 32, 3)), ("labels", ())):
        path = locate(folder, f"{name}.npy", _CIFAR10_C)
        with reading(path, "CIFAR-10-C"):
            stored = np.lib.format.open_memmap(path, mode="r")
            if stored.shape[1:] != row:
                raise ValueError(f"it has shape {stored.shape}")
            arrays.append(np.array(np.split(stored, _SEVERITIES)[severity - 1]))
    return Images(arrays[0], arrays[1].astype(int))


def corrupt(
    images: UInt8[np.ndarray, "n h w 3"], corruption: str, severity: int, *, seed: int = 0
) -> UInt8[np.ndarray, "n h w 3"]:
    """Images of at least 32×32 under one of `CORRUPTIONS`, by the `imagecorruptions` library.

    This stands in for CIFAR-10-C, and is not the same: the library has the strengths of
    ImageNet-C, which are harsher on small images. It needs the extra `[data]`.
    """
    _check(corruption, severity)
    if images.dtype != np.uint8 or images.ndim != 4 or min(images.shape[1:3]) < 32:
        raise ValueError(
            f"images is {images.dtype} of shape {images.shape}, but must be uint8 of shape "
            "(n, height, width, 3), and at least 32×32."
        )
    try:
        import imagecorruptions
    except ModuleNotFoundError:
        raise ModuleNotFoundError("corrupt needs jdsim's extra [data]. Install it.") from None

    # Two corruptions take a seed. The others draw from NumPy's global state, which is put back.
    takes_seed = corruption in ("impulse_noise", "glass_blur")
    state, results = np.random.get_state(), images.copy()  # noqa: NPY002
    try:
        for i, own in enumerate(np.random.SeedSequence(seed).generate_state(len(images))):
            np.random.seed(own)  # noqa: NPY002
            options = {"seed": int(own)} if takes_seed else {}
            # Where no drop of spatter lands on a small image, 0 / 0 would turn it black.
            guard = np.errstate(invalid="raise" if corruption == "spatter" else None)
            with guard, contextlib.suppress(FloatingPointError):
                results[i] = imagecorruptions.corrupt(images[i], severity, corruption, **options)
    finally:
        np.random.set_state(state)  # noqa: NPY002
    return results


def _check(corruption: str, severity: int) -> None:
    check_choice("corruption", corruption, CORRUPTIONS)
    if severity not in range(1, _SEVERITIES + 1):
        raise ValueError(f"severity is {severity!r}, but must be 1, 2, 3, 4 or 5.")
