"""Where a published model's files are: in a folder, or on the Hugging Face Hub."""

import os
from pathlib import Path

from jdsim.models.checkpoint_files import files_of

Location = str | os.PathLike

_WEIGHTS = (
    " Weights alone do not say how to run them: build the model in Python, and load them with "
    "jdsim.models.checkpoints(model, paths)."
)


def fetch(source: Location, file: str) -> Path:
    """A file of a folder, or else of a model on the Hugging Face Hub."""
    if Path(source, file).is_file():
        return Path(source, file)
    is_folder = Path(source).is_dir()
    if is_folder or not isinstance(source, str) or Path(source).exists() or files_of(Path(source)):
        cause = f"holds no {file}" if is_folder else "is not a folder"
        raise FileNotFoundError(f"{source} {cause}.{_WEIGHTS if files_of(Path(source)) else ''}")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, file))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source!r} is not a folder, and the Hugging Face Hub gave no {file} for it: {error}"
        ) from error
