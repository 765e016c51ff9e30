"""CIFAR-10, DomainNet and PACS."""

import io
import os
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import psutil
from jaxtyping import Int, UInt8
from PIL import Image, ImageOps

from jdsim.core.arguments import check_choice, check_count, describe_bytes
from jdsim.datasets.downloads import Folder, locate, reading, search

Split = Literal["train", "test"]

_CIFAR10 = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_CIFAR10_FILES = {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]}
_DOMAINNET = "https://csr.bu.edu/ftp/visda/2019/multi-source"
# Two domains were cleaned, and published again in another place.
_DOMAINNET_PLACES = dict.fromkeys(["infograph", "quickdraw", "real", "sketch"], "")
_DOMAINNET_PLACES |= dict.fromkeys(["clipart", "painting"], "groundtruth/")


class Images(NamedTuple):
    """RGB pixels from 0 to 255, channels last, and their classes."""

    images: UInt8[np.ndarray, "n height width 3"]
    labels: Int[np.ndarray, " n"]


def cifar10(split: Split = "test", folder: Folder = None) -> Images:
    """CIFAR-10 (Krizhevsky, Nair and Hinton).

    Args:
        folder: Holds the publisher's binary version, unpacked, or the Parquet files of the
            Hugging Face data set `uoft-cs/cifar10`. The Python version is pickled, and is not
            read. Without a folder, the binary version is downloaded (162 MB).
    """
    check_choice("split", split, _CIFAR10_FILES)
    if folder is not None and (tables := search(folder, f"{split}-*.parquet")):
        return _from_parquet(tables, "img", 32, None)
    parts = []
    for name in _CIFAR10_FILES[split]:
        path = locate(folder, name, _CIFAR10)
        with reading(path, "records of 3,073 bytes"):
            parts.append(np.memmap(path, np.uint8, "r").reshape(-1, 1 + 3 * 32 * 32))
    records = np.concatenate(parts)
    images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Images(np.ascontiguousarray(images), records[:, 0].astype(int))


def domainnet(
    domain: str,
    split: Split = "test",
    folder: Folder = None,
    *,
    size: int = 224,
    limit: int | None = None,
) -> Images:
    """One domain of DomainNet (Peng et al. 2019), in the publisher's order, which is by class.

    Args:
        domain: `"real"`, `"clipart"`, `"sketch"`, `"quickdraw"`, `"painting"` or `"infograph"`.
        folder: Holds the domain's unpacked folder and its lists, such as `real_test.txt`.
            Without one, they are downloaded (up to 6 GB a domain).
        size: Each image is scaled and cropped about its centre to this square.
        limit: Read at most this many images, evenly spaced over the list.
    """
    check_choice("domain", domain, _DOMAINNET_PLACES)
    check_choice("split", split, ["train", "test"])
    check_count("size", size)
    name = f"{domain}_{split}.txt"
    listing = locate(folder, name, f"{_DOMAINNET}/domainnet/txt/{name}")
    with reading(listing, "lines of a path and a class"):
        lines = filter(str.strip, listing.read_text(encoding="utf-8-sig").splitlines())
        entries = [(file, int(label)) for file, label in (s.rsplit(None, 1) for s in lines)]
        if not entries:
            raise ValueError("it is empty")
    if limit is not None:
        check_count("limit", limit)
        count = min(limit, len(entries))
        entries = [entries[i * len(entries) // count] for i in range(count)]
    if (needed := len(entries) * size * size * 3) > psutil.virtual_memory().total:
        raise ValueError(
            f"{len(entries):,} images of {size}×{size} need {describe_bytes(needed)}, more than "
            "this machine has. Pass a smaller size, or a limit."
        )
    root = locate(folder, domain, f"{_DOMAINNET}/{_DOMAINNET_PLACES[domain]}{domain}.zip")
    images = np.empty((len(entries), size, size, 3), np.uint8)
    for i, (file, _) in enumerate(entries):
        with reading(root.parent / file, "an image"):
            images[i] = _decode(root.parent / file, size)
    return Images(images, np.array([label for _, label in entries]))


def pacs(domain: str, folder: str | os.PathLike, *, size: int = 64) -> Images:
    """One domain of PACS (Li, Yang, Song and Hospedales 2017), a small stand-in for DomainNet.

    Args:
        domain: `"photo"`, `"art_painting"`, `"cartoon"` or `"sketch"`.
        folder: Holds Parquet files with the columns `image`, `domain` and `label`.
        size: As for `domainnet`.
    """
    check_choice("domain", domain, ["photo", "art_painting", "cartoon", "sketch"])
    check_count("size", size)
    if not (tables := search(folder, "*.parquet")):
        raise FileNotFoundError(f"{folder} holds no Parquet file.")
    return _from_parquet(tables, "image", size, domain)


def _from_parquet(paths: list[Path], column: str, size: int, domain: str | None) -> Images:
    try:
        from pyarrow import parquet
    except ModuleNotFoundError:
        raise ModuleNotFoundError("Parquet needs pyarrow: install jdsim's extra [data].") from None
    with reading(paths[0], f"a Parquet table of {column} and label"):
        table = parquet.read_table(paths).to_pydict()
        labels = np.array(table["label"])
        if labels.dtype.kind == "U":
            # Numbered before choosing rows, as a domain may lack a class.
            labels = np.unique(labels, return_inverse=True)[1]
        rows = [i for i in range(len(labels)) if domain is None or table["domain"][i] == domain]
        images = np.stack([_decode(io.BytesIO(table[column][i]["bytes"]), size) for i in rows])
    return Images(images, labels[rows])


def _decode(file: Path | io.BytesIO, size: int) -> UInt8[np.ndarray, "size size 3"]:
    with Image.open(file) as image:
        return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))
