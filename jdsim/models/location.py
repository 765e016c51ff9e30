"""Where a published model's files are: in a folder, or on the Hugging Face Hub."""

import os
from pathlib import Path

Location = str | os.PathLike


def fetch(source: Location, file: str) -> Path:
    """A file of a folder, or else of a model on the Hugging Face Hub."""
    if Path(source).is_dir():
        if not Path(source, file).is_file():
            raise FileNotFoundError(f"{source} holds no {file}.")
        return Path(source, file)
    if not isinstance(source, str):
        raise FileNotFoundError(f"{source} is not a folder.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, file))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source!r} is not a folder, and the Hugging Face Hub gave no {file} for it: {error}"
        ) from error
