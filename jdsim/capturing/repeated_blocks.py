"""Find a model's repeated blocks, which are the layers that one usually compares."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jdsim.capturing.libraries import is_a, is_torch
from jdsim.capturing.selection import Selector, fits, pieces
from jdsim.capturing.stacks import Path, shapes_of, stacks


class _Module(NamedTuple):
    """A module of any library. A Linen module's kind is its name without the number."""

    kind: Any
    children: dict[str, "_Module"]
    has_weights: bool
    is_list: bool
    # A list with no code of its own, such as `nn.Sequential` but not a subclass of it.
    is_plain_list: bool

    def all(self, path: Path = ()) -> Iterator[tuple[Path, "_Module"]]:
        yield path, self
        for name, child in self.children.items():
            yield from child.all((*path, name))

    @property
    def weighted(self) -> int:
        return sum(module.has_weights for _, module in self.all())

    @property
    def is_block(self) -> bool:
        lists = (self.children.get(name) for name in ("blocks", "layers"))
        is_stage = self.is_plain_list or any(one and one.is_list for one in lists)
        return not is_stage and self.weighted > 1

    def repeats(self, child: "_Module") -> bool:
        return sum(other.kind == child.kind for other in self.children.values()) > 1


def repeated_blocks(model: Any) -> list[str]:
    """The outermost modules beside others of their kind. A stage gives way to the blocks in it.

    In PyTorch they stand in a list. In Flax they stand anywhere, or are one stack for a scan.
    Failing those come the stages that a timm model names, and then the simpler members of lists.
    """
    root, is_flax = _tree(model), not is_torch(model)
    counts = Counter(module.kind for _, module in root.all())
    shapes = _flax_shapes(model) if is_flax else {}
    stacked = {path for path, members in stacks(shapes).items() if path and len(members) > 1}

    def blocks(module: _Module, path: Path) -> Iterator[Path]:
        holds_only_blocks = module.is_list and all(c.is_block for c in module.children.values())
        for name, child in module.children.items():
            is_listed = module.is_list and counts[child.kind] > 1
            is_repeated = is_listed or (is_flax and module.repeats(child))
            if holds_only_blocks or (is_repeated and child.is_block) or (*path, name) in stacked:
                yield *path, name
            else:
                yield from blocks(child, (*path, name))

    stages = [stage["module"] for stage in getattr(model, "feature_info", ()) if stage["module"]]
    return _names(blocks(root, ())) or stages or _names(_members(root, is_flax))


def _members(root: _Module, is_flax: bool) -> list[Path]:
    """Repeated modules of one weight, plain lists of layers, or else the single layers of lists."""
    modules = dict(root.all())
    found = {
        path: module
        for path, module in list(modules.items())[1:]
        if (parent := modules[path[:-1]]).repeats(module)
        and module.weighted
        and (parent.is_list or (is_flax and module.children))
    }
    groups = [path for path, module in found.items() if module.children]
    # Where a plain list holds such groups, take the groups and not the list.
    groups = [
        p for p in groups if not (found[p].is_plain_list and any(_is_in(q, p) for q in groups))
    ]
    if groups or root.is_plain_list:
        return [path for path in groups if not any(_is_in(path, other) for other in groups)]
    return list(found)


def matching(model: Any, layers: Iterable[str | type]) -> list[Selector]:
    """Those of the names, patterns and types that fit a module of the model, as far as it shows.

    A sown value, a Linen module's type and a Linen module without variables show only in a pass.
    """
    modules = {".".join(path): module.kind for path, module in _tree(model).all() if path}

    def fits_one(selector: Selector) -> bool:
        if isinstance(selector, type):
            return any(isinstance(k, type) and issubclass(k, selector) for k in modules.values())
        return any(fits(name, pieces(selector, name)[0]) for name in modules)

    return list(filter(fits_one, layers))


def under_wrapper(model: Any, layers: Sequence[str]) -> list[str]:
    """Another model's layers in this one, or inside a wrapper such as PEFT's, if all are there."""
    paths = dict.fromkeys(".".join(path) for path, _ in _tree(model).all())
    each = ([f"{prefix}.{name}".lstrip(".") for name in layers] for prefix in paths)
    return next((own for own in each if all(pieces(a, "")[0] in paths for a in own)), [])


def _names(paths: Iterable[Path]) -> list[str]:
    return [".".join(path) for path in paths]


def _is_in(path: Path, outer: Path) -> bool:
    return path != outer and path[: len(outer)] == outer


def _tree(model: Any) -> _Module:
    if is_a(model, "flax.linen"):
        return _linen_tree("", model.variables.get("params", {}))
    if is_torch(model):
        from torch import nn

        lists: tuple[type, ...] = nn.Sequential, nn.ModuleList
        children, has_weights = model.named_children(), any(True for _ in model.parameters(False))
    else:
        from flax import nnx

        lists = nnx.Sequential, nnx.List
        children = [pair for pair in nnx.iter_children(model) if isinstance(pair[1], nnx.Module)]
        has_weights = any(isinstance(one, nnx.Param) for one in vars(model).values())
    inside = {str(name): _tree(child) for name, child in children}
    return _Module(type(model), inside, has_weights, isinstance(model, lists), type(model) in lists)


def _linen_tree(name: str, parameters: Mapping) -> _Module:
    children = {k: _linen_tree(k, v) for k, v in parameters.items() if isinstance(v, Mapping)}
    return _Module(
        re.sub(r"\d+$", "", name), children, len(children) < len(parameters), False, False
    )


def _flax_shapes(model: Any) -> dict[Path, tuple[int, ...]]:
    from flax import nnx

    is_linen = is_a(model, "flax.linen")
    return shapes_of(model.variables.get("params", {}) if is_linen else nnx.state(model, nnx.Param))
