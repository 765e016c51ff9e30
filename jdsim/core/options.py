"""A measure as plain values: for the `attrs` of a result, and for the keys of a store."""

import hashlib
import json
import numbers
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jdsim.core.protocol import Protocol, scoring_options, written_in
from jdsim.core.version import __version__

Attributes = dict[str, str | float | int]

# What `attributes` itself records, and an option must not overwrite.
_RESERVED = {"measure", "implementation", "n", "jdsim_version"}

# The keys in released stores hash these names with each class that writes `embed` or `score`. They
# were once its hooks, and must stay as they are, whatever the hooks become.
_HASHED_WITH = {
    "embed": "embed_rows data_kind mask_obstacle estimate_cost permuter dense_seconds "
    "on_split_rows on_moments zero_columns_are_free weighs_rows_by_scale",
    "score": "score_table score_pooled symmetric score_range on_moments zero_columns_are_free "
    "weighs_rows_by_scale",
}


class _Text(NamedTuple):
    """Text to be hashed as it is."""

    text: str


def name_of(measure: Protocol) -> str:
    """Its class's name, with the measure that it wraps: `Deconfounded(Procrustes)`."""
    inner = scoring_options(measure).get("measure")
    return type(measure).__name__ + (f"({name_of(inner)})" if isinstance(inner, Protocol) else "")


def options(measure: Protocol) -> Attributes:
    """All that decides a measure's scores, in types that netCDF holds.

    Stores hash this. So a new option of a released measure must be a `later_option`.
    """
    described: Attributes = {"measure": name_of(measure)}
    if not _is_ours(type(measure)):
        described["implementation"] = _implementation(type(measure))
    for name, value in scoring_options(measure).items():
        plain = _plain(value)
        text_or_number = plain if isinstance(plain, str | int | float) else json.dumps(plain)
        described[f"option_{name}" if name in _RESERVED else name] = text_or_number
    return described


def attributes(measure: Protocol, n: int, precision: str = "exact") -> Attributes:
    described: Attributes = {**options(measure), "n": n, "jdsim_version": __version__}
    if precision != "exact":
        # A user's measure may have an option of that name.
        described.setdefault("precision", precision)
    return described


def unkeyed_option(value: Any) -> Any:
    """An option, such as a function, whose description would not tell it from another, or None."""
    if isinstance(value, Protocol):
        value = tuple(scoring_options(value).values())
    if isinstance(value, tuple):
        return next((found for v in value if (found := unkeyed_option(v)) is not None), None)
    return None if isinstance(value, str | numbers.Real | np.bool_ | None) else value


def _plain(value: Any) -> Any:
    if isinstance(value, Protocol):
        return options(value)
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, bool | np.bool_):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if float(value) == value else str(value)
    if isinstance(value, str | None):
        return value
    return getattr(value, "__name__", "function" if callable(value) else repr(value))


def _is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").partition(".")[0] == "jdsim"


def _implementation(kind: type) -> str:
    """A user's class by its full name and its code: a notebook redefines classes under one name."""
    bases = [base for base in kind.__mro__[:-1] if not _is_ours(base)]
    parts = [part for base in bases for part in _content(base, base.__module__, set())]
    checksum = hashlib.sha256("\n".join(parts).encode()).hexdigest()
    return f"{kind.__module__}.{kind.__qualname__} {checksum[:16]}"


def _content(value: Any, module: str, seen: set[int]) -> Iterator[str]:
    """Text that changes with a value, and with the code of `module` that it leads to."""
    inside: list = []
    if isinstance(value, _Text):
        yield value.text
    elif isinstance(value, type | types.FunctionType):
        yield value.__qualname__
        is_followed = value.__module__ == module and id(value) not in seen
        seen.add(id(value))
        inside = _parts(value) if is_followed else []
    elif isinstance(value, types.CodeType):
        yield value.co_code.hex()
        inside = [value.co_names, value.co_consts]
    elif isinstance(value, np.ndarray | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        yield hashlib.sha256(array.tobytes()).hexdigest()
    elif isinstance(value, str | bytes | numbers.Number | None):
        yield repr(value)
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, tuple):
        inside = list(value)
    else:
        # Decorators and partial functions keep what they wrap under one of these names.
        names = "__wrapped__", "fget", "func"
        inside = [getattr(value, name) for name in names if hasattr(type(value), name)]
        inside += [v for k, v in getattr(value, "__dict__", {}).items() if k == "__wrapped__"]
    for part in inside:
        yield from _content(part, module, seen)


def _parts(value: type | types.FunctionType) -> list:
    if isinstance(value, type):
        return sorted(item for item in _members(value).items() if not item[0].startswith("__"))
    code = value.__code__
    used = [value.__globals__[name] for name in _names(code) if name in value.__globals__]
    return [code, value.__defaults__, *(c.cell_contents for c in value.__closure__ or ()), *used]


def _members(kind: type) -> dict[str, Any]:
    """What the user wrote in a class, and the fixed names that go with its methods."""
    if not issubclass(kind, Protocol):
        return dict(vars(kind))
    names = " ".join(_HASHED_WITH[method] for method in _HASHED_WITH.keys() & vars(kind)).split()
    fixed = {name: False if name == "symmetric" else _Text(f"Protocol.{name}") for name in names}
    # Released stores hold scores that ignored a plain mixin's `embed`, so those get another key.
    writer = next(base for base in kind.__mro__ if "embed" in vars(base))
    if not issubclass(writer, Protocol) and kind.own_traits is not Protocol.own_traits:
        fixed["embed"] = _Text("from a mixin")
    return fixed | written_in(kind)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
