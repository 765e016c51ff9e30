"""Find a data set's files in the user's folder, or download them once."""

import contextlib
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from jdsim.datasets.checksums import CHECKSUMS

Folder = str | os.PathLike | None

_ARCHIVES: dict[str, dict] = {".gz": {"filter": "data"}, ".tar": {"filter": "data"}, ".zip": {}}


def search(folder: str | os.PathLike, pattern: str) -> list[Path]:
    """The matches at the shallowest level that has any, as archives unpack into subfolders."""
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"{folder} is not a folder.")
    for depth in range(3):
        if found := sorted(Path(folder).glob("*/" * depth + pattern)):
            if len(places := sorted({str(path.parent) for path in found})) > 1:
                raise ValueError(f"{' and '.join(places)} each hold {pattern}. Name one of them.")
            return [path for path in found if not path.name.startswith(".")]
    return []


def locate(folder: Folder, name: str, url: str) -> Path:
    """The file in `folder`, or without one, in the download of `url`."""
    folder = _download(url) if folder is None else folder
    if found := search(folder, name):
        return found[0]
    raise FileNotFoundError(f"{folder} holds no {name}. It comes from {url}.")


def _download(url: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jdsim", "datasets")
    name = url.rsplit("/", 1)[1]
    if (cache / name).is_dir():
        return cache / name
    import pooch

    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=cache) as scratch:
        content = Path(scratch, "content")
        try:
            file = Path(pooch.retrieve(url, CHECKSUMS.get(name), name, content))
            if file.suffix in _ARCHIVES:
                shutil.unpack_archive(file, content, **_ARCHIVES[file.suffix])
                file.unlink()
        except (OSError, ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise OSError(
                f"cannot download {url}: {error}. Pass folder= to read a copy of it."
            ) from error
        content.replace(cache / name)
    return cache / name


@contextlib.contextmanager
def reading(path: Path, wanted: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError) as error:
        raise ValueError(f"cannot read {path} as {wanted}: {error}") from None
