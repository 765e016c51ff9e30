"""Refuse, before any work, an output that would replace an input or another output."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path


def check_apart(outputs: Mapping[str, Path | None], inputs: Iterable[Path]) -> None:
    """`outputs` has each flag's path. A store may lie in an input folder, which skips it."""
    given = {flag: path for flag, path in outputs.items() if path}
    for (flag, path), (other_flag, other) in itertools.combinations(given.items(), 2):
        # Some disks do not tell upper from lower case.
        if _is_same(path, other) or str(path.resolve()).lower() == str(other.resolve()).lower():
            raise ValueError(f"{flag} and {other_flag} would both write {path}. Name two files.")
    for (flag, path), source in itertools.product(given.items(), filter(Path.exists, inputs)):
        # The folder may hold a link to the output.
        files = [source, *source.rglob("*")] if path.exists() else []
        if any(_is_same(path, file) for file in (files[:1] if flag == "--store" else files)):
            raise ValueError(f"{flag} would replace {path}, which is an input. Name another.")
        folders = [*path.resolve().parents, *(path.parent.resolve() / path.name).parents]
        is_inside = path.name != ".." and any(_is_same(folder, source) for folder in folders)
        if is_inside and flag != "--store":
            raise ValueError(
                f"{flag} would write {path} inside {source}, where the next run would read it as "
                "an input. Name a place outside."
            )


def _is_same(a: Path, b: Path) -> bool:
    return a.exists() and b.exists() and a.samefile(b)
