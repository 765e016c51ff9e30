"""Where a published model's files are: in a folder, or on the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

from jdsim.models.checkpoint_files import files_of

Location = str | os.PathLike

_WEIGHTS = (
    " Weights alone do not say how to run them: build the model in Python, and load them with "
    "jdsim.models.checkpoints(model, paths)."
)


def with_revision(source: Location) -> tuple[str, str | None]:
    """A name on the Hub may end in `@revision`. A folder is taken as it is."""
    name, _, revision = os.fspath(source).partition("@")
    return (os.fspath(source), None) if Path(source).exists() else (name, revision or None)


def pretrained(kind: Any, source: Location, **options: Any) -> Any:
    """`from_pretrained` of one of transformers' classes, which runs no code of the model's own."""
    name, revision = with_revision(source)
    return kind.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def fetch(source: Location, file: str) -> Path:
    """A file of a folder, or else of a model on the Hugging Face Hub."""
    if Path(source, file).is_file():
        return Path(source, file)
    is_folder = Path(source).is_dir()
    if is_folder or not isinstance(source, str) or Path(source).exists() or files_of(Path(source)):
        cause = f"holds no {file}" if is_folder else "is not a folder"
        raise FileNotFoundError(f"{source} {cause}.{_WEIGHTS if files_of(Path(source)) else ''}")
    from huggingface_hub import hf_hub_download

    name, revision = with_revision(source)
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source!r} is not a folder, and the Hugging Face Hub gave no {file} for it: {error}"
        ) from error
