"""A file or folder, on a local disk or at an fsspec URL such as `s3://bucket/run`."""

import contextlib
import copy
import errno
import os
import posixpath
import re
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from jdsim.core.checksum import checksum
from jdsim.core.files import naming_failure, replacing

# A scheme has two letters or more, unlike a Windows drive.
_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+:/")
_PASSWORD = re.compile(r"(:/+[^/:\s]*):\S*@")


def _hidden(text: str) -> str:
    return _PASSWORD.sub(r"\1:***@", text)


@contextlib.contextmanager
def _hiding_passwords() -> Iterator[None]:
    """A driver's error may quote the URL."""
    try:
        yield
    except Exception as error:
        if _hidden(text := "".join(traceback.format_exception(error))) == text:
            raise
        raise OSError(getattr(error, "errno", None) or errno.EIO, _hidden(str(error))) from None


class Place:
    """Making one reads and writes nothing. `place / name` is a file or folder inside it."""

    def __init__(self, where: "Where") -> None:
        # Imported here, as `import jdsim` stays light.
        from fsspec import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        if isinstance(where, Place):
            vars(self).update(vars(where))
            return
        given = os.fspath(where)
        is_url = _SCHEME.match(given) is not None
        self._name = _hidden(given) if is_url else given
        if is_url and "://" not in self._name:
            raise ValueError(
                f"{self._name} looks like a URL that has lost a slash, as it does in a Path. Pass "
                f"the URL as text, or for a local folder of that name pass './{self._name}'."
            )
        if not is_url:
            self._fs, self._path = LocalFileSystem(), Path(given).expanduser().absolute().as_posix()
        else:
            try:
                with _hiding_passwords():
                    self._fs, self._path = url_to_fs(given)
            except (ImportError, ValueError) as error:
                kind = ImportError if isinstance(error, ImportError) else ValueError
                raise kind(f"cannot open {self._name}: {error}") from error
        self.is_local: bool = isinstance(self._fs, LocalFileSystem)

    def __str__(self) -> str:
        return self._name

    def __truediv__(self, name: str) -> Self:
        child = copy.copy(self)
        child._name, child._path = (posixpath.join(p, name) for p in (self._name, self._path))
        return child

    @property
    def _uncached(self) -> Any:
        """The file system, made to forget its listings, as other writers may have added files."""
        self._fs.invalidate_cache(self._path)
        return self._fs

    @_hiding_passwords()
    def is_file(self) -> bool:
        return self._uncached.isfile(self._path)

    @_hiding_passwords()
    def check_bucket(self) -> None:
        """Call it only after a failure: a user with rights to one folder may not see its bucket."""
        bucket = self._path.partition("/")[0]
        if bucket and not self._fs.exists(bucket):
            raise FileNotFoundError(errno.ENOENT, f"the bucket {bucket!r} does not exist")

    @_hiding_passwords()
    def read(self) -> bytes | None:
        """The file's content, or None if there is no such file."""
        try:
            return self._uncached.cat_file(self._path)
        except FileNotFoundError:
            return None

    @_hiding_passwords()
    def names(self) -> list[str]:
        """Those of the folder's files, in order, or none if there is no such folder."""
        try:
            return sorted(map(posixpath.basename, self._uncached.ls(self._path, detail=False)))
        except FileNotFoundError:
            return []

    @_hiding_passwords()
    def read_all(self, suffix: str) -> dict[str, bytes]:
        """The folder's files with that suffix, by name. A bucket is asked for many at once."""
        names = [name for name in self.names() if name.endswith(suffix)]
        paths = [posixpath.join(self._path, name) for name in names]
        contents = self._fs.cat_ranges(paths, None, None, on_error="raise")
        return dict(zip(names, contents, strict=True))

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives a local path to write, which then becomes this file, whole or not at all."""
        if self.is_local:
            with replacing(Path(self._path)) as path:
                path.parent.mkdir(parents=True, exist_ok=True)
                yield path
        else:
            with tempfile.TemporaryDirectory(prefix="jdsim-") as scratch:
                path = Path(scratch, "file")
                with naming_failure(f"{path}, on its way to {self}"):
                    yield path
                self.send(path)

    @_hiding_passwords()
    def fetch(self, scratch: Path) -> Path:
        """A local path for it: its own, or that of a copy in `scratch`, which is downloaded once.

        If there is no such file or folder, then nothing is at that path either.
        """
        if self.is_local:
            return Path(self._path)
        target = scratch / checksum(f"{self._name} {self._path}")[:32]
        for file in [] if target.exists() else self._uncached.find(self._path):
            path = target / posixpath.relpath(file, self._path)
            # A bucket allows any name, such as one with "..", or with a last slash for a folder.
            if ".." not in path.relative_to(target).parts and not file.endswith("/"):
                with replacing(path) as partial:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self._fs.get_file(file, str(partial))
        return target

    @_hiding_passwords()
    def send(self, path: Path) -> None:
        """Upload what was written at the path that `fetch` gave. A local place has it already."""
        if self.is_local:
            return
        if path.is_dir():
            for child in sorted(path.iterdir()):
                (self / child.name).send(child)
            return
        with naming_failure(self, Exception):
            try:
                self._fs.put_file(str(path), self._path)
            except FileNotFoundError:
                # Some servers have real folders. On others, `makedirs` would create a bucket.
                self.check_bucket()
                self._fs.makedirs(posixpath.dirname(self._path), exist_ok=True)
                self._fs.put_file(str(path), self._path)


Where = str | os.PathLike | Place
