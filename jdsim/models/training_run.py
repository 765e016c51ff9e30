"""One model at each saved step of its training."""

import copy
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
from natsort import natsorted

from jdsim.capturing.libraries import is_torch
from jdsim.models import adapters
from jdsim.models.checkpoint_files import SUFFIXES, files_of, flattened, plain_name, read_arrays
from jdsim.models.location import pretrained

# An optimiser keeps its moments under the same names as the weights.
_OPTIMIZER = re.compile(r"\b(opt_state|optimizer(_state)?s?)\b")
_STEP = re.compile(r"(?:step|iter|checkpoint|ckpt)s?[-_= ]?(\d+)(?![a-z\d])", re.IGNORECASE)
# With its decimals and its unit, so that neither 0.05 nor 10k is taken for a step.
_NUMBER = re.compile(r"\d+(?:\.\d+)?[kKmMB]?")

# `_weights`, with its first three arguments given.
_Find = Callable[[dict[str, Any], list[list[str]]], dict[str, Any]]


def checkpoints(
    model: Any,
    paths: str | os.PathLike | Iterable[str | os.PathLike] | Mapping,
    *,
    part: str | None = None,
) -> Mapping[Any, Any]:
    """A mapping from each step of a run to a copy of `model` with that step's weights.

    A checkpoint is read only when its model is asked for, so `compare` holds one at a time. The
    keys are the step numbers in the names, in rising order, and then any other names, such as
    "last", without their suffix.

    Args:
        model: A PyTorch, NNX or bound Linen module of the run's architecture. It stays as it is.
        paths: A pattern such as `"run/step*.pt"`, a list of paths, or `{step: path}`. Each is a
            state dict from `torch.save`, a safetensors file or a folder of them, a folder from
            transformers or PEFT, or an Orbax folder. The weights may be nested beside other things,
            such as the optimiser's state. No file runs code.
        part: Where a checkpoint holds several sets of weights, the one to take, such as `"ema"`.

    >>> import tempfile
    >>> import orbax.checkpoint as ocp
    >>> from flax import nnx
    >>> with tempfile.TemporaryDirectory() as run:
    ...     for step in (50, 100):
    ...         model = nnx.Linear(2, 3, rngs=nnx.Rngs(step))
    ...         ocp.PyTreeCheckpointer().save(f"{run}/step{step}", nnx.state(model))
    ...     list(checkpoints(model, f"{run}/step*"))
    [50, 100]
    """
    is_torch(model)  # Refuses what is no model.
    if isinstance(paths, str | os.PathLike):
        matches = [paths] if os.path.exists(paths) else glob.glob(os.path.expanduser(paths))
        found, others = [Path(one) for one in matches if files_of(Path(one))], []
    else:
        found = list(map(Path, paths.values() if isinstance(paths, Mapping) else paths))
        others = [path for path in found if not (path.exists() and files_of(path))]
    if others or not found:
        raise FileNotFoundError(
            f"found no checkpoint at {others[0] if others else paths}. Give a pattern such as "
            f"'run/*' that matches Orbax folders, or files that end in {', '.join(SUFFIXES)}."
        )
    keyed = dict(zip(paths, found, strict=True)) if isinstance(paths, Mapping) else _by_step(found)
    return _Checkpoints(model, keyed, part)


class _Checkpoints(Mapping):
    def __init__(self, model: Any, paths: dict[Any, Path], part: str | None) -> None:
        self._model, self._paths, self._part = model, paths, part

    def __getitem__(self, key: Any) -> Any:
        model, path = self._model, self._paths[key]
        if is_torch(model) and adapters.is_adapter(path):
            return adapters.merged(copy.deepcopy(model), path)
        if hasattr(model, "main_input_name") and (path / "config.json").is_file():
            return _by_transformers(model, path)
        find = partial(_weights, read_arrays(path, is_torch(model)), path, self._part)
        return (_torch_copy if is_torch(model) else _flax_copy)(model, find)

    def __contains__(self, key: object) -> bool:
        return key in self._paths

    def __iter__(self) -> Iterator:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<checkpoints of a {type(self._model).__name__}: {list(self)}>"


def steps_in(names: list[str], pattern: re.Pattern = _STEP) -> list[int] | None:
    """The one whole number that differs among all the names, if there is one."""
    places = zip(*(pattern.findall(name)[::-1] for name in names), strict=False)
    distinct = [place for place in places if len(set(place)) == len(names)]
    if len(distinct) != 1 or not all(map(str.isdigit, distinct[0])):
        return None
    steps = list(map(int, distinct[0]))
    return steps if len(set(steps)) == len(steps) else None


def _by_step(paths: list[Path]) -> dict[Any, Path]:
    # The names leave out the folders that all share.
    paths = [path.absolute() for path in paths]
    root = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(root).as_posix() for path in paths]
    stems = [name.removesuffix(Path(name).suffix) for name in names]
    if all(map(Path.is_file, paths)) and len(set(stems)) == len(stems):
        names = stems
    by_name = dict(zip(names, paths, strict=True))
    # Names such as "last" have no number, and follow the steps.
    numbered = [name for name in names if re.search(r"\d", name)]
    steps = steps_in(numbered) or steps_in(names, _NUMBER) or []
    found = {step: by_name.pop(name) for step, name in sorted(zip(steps, numbered, strict=False))}
    return found | {name: by_name[name] for name in natsorted(by_name)}


def _weights(
    saved: dict[str, Any],
    path: Path,
    part: str | None,
    own: dict[str, Any],
    needed: list[list[str]],
) -> dict[str, Any]:
    """The saved arrays by the model's `own` names, whatever they are nested in.

    `needed` holds the names of each array that must be there. A tied weight has several.
    """
    prefixes = {name[: dot.end()] for name in saved for dot in re.finditer(r"^|\.", name)}
    allowed = [
        p for p in prefixes if (f".{part}." in f".{p}" if part else not _OPTIMIZER.search(p))
    ]
    if not allowed:
        raise ValueError(f"{path} holds no weights{f' under part={part!r}' if part else ''}.")
    lacking = {
        p: [names[0] for names in needed if all(p + name not in saved for name in names)]
        for p in sorted(allowed)
    }
    prefix = min(lacking, key=lambda p: len(lacking[p]))
    if lacking[prefix]:
        raise ValueError(
            f"{path} lacks the model's {lacking[prefix][0]}. It holds names such as "
            f"{next(name for name in saved if name.startswith(prefix))}."
        )
    whole = [p[:-1] for p in lacking if not lacking[p]]
    if whole[1:] and part != prefix[:-1]:
        raise ValueError(f"{path} holds several sets of weights. Choose part= from {whole}.")
    arrays = {name.removeprefix(prefix): a for name, a in saved.items() if name.startswith(prefix)}
    # A head that the model lacks changes no layer, but a further block or bias would.
    modules = {name.partition(".")[0] for name in own}
    for name, array in arrays.items():
        if name in own and tuple(array.shape) != tuple(own[name].shape):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)} in {path}, but "
                f"{tuple(own[name].shape)} in the model."
            )
        if name not in own and name.partition(".")[0] in modules and "float" in str(array.dtype):
            raise ValueError(f"{path} holds {name}, which the model lacks.")
    return arrays


def _by_transformers(model: Any, folder: Path) -> Any:
    """Only it knows the names under which it saves each weight."""
    options = {"config": copy.deepcopy(model.config), "output_loading_info": True}
    loaded, report = pretrained(type(model), folder, dtype=model.dtype, **options)
    if lacking := report["missing_keys"]:
        raise ValueError(f"{folder} lacks the model's {min(lacking)}.")
    modules = {name for name, _ in model.named_children()}
    if further := [key for key in report["unexpected_keys"] if key.partition(".")[0] in modules]:
        raise ValueError(f"{folder} holds {min(further)}, which the model lacks.")
    return loaded.to(model.device).train(model.training)


def _torch_copy(model: Any, find: _Find) -> Any:
    import torch

    state = model.state_dict(keep_vars=True)
    # Of tied weights, a safetensors file keeps only one.
    tied: dict[int, list[str]] = {}
    for key, tensor in state.items():
        tied.setdefault(id(tensor), []).append(plain_name(key))
    # This counter changes no layer, and older checkpoints lack it.
    needed = [names for names in tied.values() if not names[0].endswith("num_batches_tracked")]
    arrays = find(dict(flattened(state)), needed)
    found = {
        key: torch.as_tensor(arrays[name]) for key in state if (name := plain_name(key)) in arrays
    }
    # Pruning keeps each masked weight as an attribute, and computes it anew for each call.
    values = (value for module in model.modules() for value in vars(module).values())
    computed = {id(a): a.detach().clone() for a in values if isinstance(a, torch.Tensor)}
    made = copy.deepcopy(model, computed)
    made.load_state_dict(found, strict=False)
    return made


def _flax_copy(model: Any, find: _Find) -> Any:
    from flax import nnx

    if isinstance(model, nnx.Module):
        graph, *states = nnx.split(model, nnx.RngState, (nnx.Param, nnx.BatchStat), ...)
        return nnx.merge(graph, states[0], *_filled(find, *states[1:]), copy=True)
    module, rest = model.unbind()[0], dict(model.variables)
    learned = {name: rest.pop(name) for name in ("params", "batch_stats") if name in rest}
    if rest or "batch_stats" in learned:
        learned, rest = _filled(find, learned, rest)
    else:
        # Parameters are often saved alone, without the name of their collection.
        learned["params"], _ = _filled(find, learned["params"], {})
    return module.bind(learned | rest, rngs=model.scope.rngs, mutable=model.scope.mutable)


def _filled(find: _Find, needed: Any, optional: Any) -> list[Any]:
    """Both trees with the saved values, in the types and on the devices of their own."""

    def name(path: jax.tree_util.KeyPath) -> str:
        return plain_name(jax.tree_util.keystr(path[1:], simple=True, separator="."))

    def value(path: jax.tree_util.KeyPath, old: Any) -> Any:
        if name(path) not in own or name(path) not in arrays:
            return old
        place = old.sharding if getattr(old, "committed", False) else None
        return jax.device_put(arrays[name(path)].astype(old.dtype), place)

    trees = [needed, optional]
    own = {name(path): a for path, a in jax.tree.leaves_with_path(trees) if hasattr(a, "shape")}
    arrays = find(own, [[name(path)] for path, _ in jax.tree.leaves_with_path([needed])])
    return jax.tree.map_with_path(value, trees)
