"""The arrays in a PyTorch file, a safetensors file or an Orbax folder, by dotted name."""

import argparse
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

SUFFIXES = ".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors"


def files_of(path: Path) -> list[Path]:
    """What a checkpoint is read from, and nothing for any other path."""
    if not path.is_dir():
        return [path] if path.suffix in SUFFIXES else []
    # Orbax gives a folder this name until it is whole.
    if "orbax-checkpoint-tmp" in path.name:
        return []
    # Its CheckpointManager puts each item of a step into a folder of its own.
    orbax = [found.parent for found in (*path.glob("_METADATA"), *path.glob("*/_METADATA"))]
    return sorted(orbax or path.glob("*.safetensors"))


def read_arrays(path: Path, for_torch: bool) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for file in files_of(path):
        try:
            if file.is_dir():
                tree = _orbax(file) if file == path else {file.name: _orbax(file)}
            elif file.suffix == ".safetensors":
                with safetensors.safe_open(file, "pt" if for_torch else "np") as opened:
                    tree = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
            elif for_torch:
                tree = _torch(file)
            else:
                raise ValueError("a Flax model needs safetensors or an Orbax folder")
        except (OSError, ValueError, RuntimeError, EOFError, safetensors.SafetensorError) as error:
            raise ValueError(f"cannot read the checkpoint {file}: {error}") from None
        found = dict(flattened(tree))
        if repeated := found.keys() & arrays.keys():
            raise ValueError(f"several files in {path} hold {min(repeated)}. Name one of them.")
        arrays |= found
    return arrays


def flattened(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from flattened(branch, f"{name}.{key}")
    elif hasattr(tree, "shape"):
        yield plain_name(name[1:]), tree


def plain_name(name: str) -> str:
    """Without what `torch.compile` and the variables of Flax add to it."""
    return name.replace("/", ".").replace("_orig_mod.", "").removesuffix(".value")


def _torch(file: Path) -> Any:
    import torch

    # Trainers save their arguments and a metric beside the weights. These types only hold data.
    number: Any = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("f4", "f8", "i4", "i8")]
    older = number, "numpy.core.multiarray.scalar"
    try:
        with torch.serialization.safe_globals(
            [argparse.Namespace, np.dtype, number, older, *dtypes]
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, KeyError, IndexError):
        raise ValueError(
            "it holds more than tensors and plain values, and loading that could run code. If you "
            "trust the file, load it yourself and save the model's state_dict() alone."
        ) from None


def _orbax(folder: Path) -> Any:
    import orbax.checkpoint as ocp  # type: ignore[import-untyped]
    from etils import epath  # type: ignore[import-untyped]

    # Orbax's Checkpointer would log a warning for each item that a CheckpointManager saved.
    handler, place = ocp.PyTreeCheckpointHandler(), epath.Path(folder.absolute())
    # NumPy arrays need none of the devices that the run was saved from.
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    each = jax.tree.map(
        lambda item: as_numpy if hasattr(item, "shape") else ocp.RestoreArgs(),
        handler.metadata(place).tree,
    )
    return handler.restore(place, args=ocp.args.PyTreeRestore(restore_args=each))
