"""A measure in words and as plain values: for the `attrs` of a result, and a store's keys."""

import json
import numbers
from dataclasses import fields
from typing import Any

import numpy as np

from jdsim.core.checksum import checksum
from jdsim.core.protocol import Protocol, scoring_options
from jdsim.core.version import __version__

Attributes = dict[str, str | float | int]

# What `attributes` itself records, and an option must not overwrite.
_RESERVED = {"measure", "implementation", "n", "jdsim_version", "title"}

_SHORT_NAMES = {
    "DCKA": "dCKA",
    "DRSA": "dRSA",
    "Deconfounded(CKA)": "dCKA",
    "Deconfounded(CKNNA)": "dCKNNA",
}
# How a title words an option that is not at its default. Others are written as `name=value`.
_PHRASES = {
    "kernel": "{} kernel",
    "distance": "{} distance",
    "correlation": "{} correlation",
    "directions": "{} directions removed",
}


def name_of(measure: Protocol) -> str:
    """Its class's name, with the measure that it wraps: `Deconfounded(Procrustes)`."""
    inner = scoring_options(measure).get("measure")
    return type(measure).__name__ + (f"({name_of(inner)})" if isinstance(inner, Protocol) else "")


def title(measure: Protocol, confounder: str | None = None) -> str:
    """The measure's exact variant in words: its name, and each option that is not at its default.

    `confounder` says what a deconfounded measure removes. A plain measure ignores it.

    >>> title(Deconfounded(CKA(debiased=True), directions=5), "untrained baseline")
    'dCKA, debiased, untrained baseline, 5 directions removed'
    """
    defaults = {field.name: field.default for field in fields(measure)}
    changed = {k: v for k, v in scoring_options(measure).items() if v != defaults[k]}
    source = [confounder] if confounder and measure.deconfounded else []
    name = type(measure).__name__
    if not (name == "Deconfounded" and is_ours(type(measure))):
        return ", ".join([_SHORT_NAMES.get(name, name), *map(_phrase, changed.items()), *source])
    inner = changed.pop("measure")
    name, *variant = title(inner).split(", ")
    # `DCKA` deconfounds the kernel matrix itself, which is the same only for a linear kernel.
    short = getattr(inner, "kernel", "linear") == "linear" and _SHORT_NAMES.get(name_of(measure))
    words = [short or f"deconfounded {name}", *variant, *source, *map(_phrase, changed.items())]
    return ", ".join(words)


def _phrase(option: tuple[str, Any]) -> str:
    name, value = option
    if isinstance(value, bool | np.bool_):
        return name if value else f"no {name}"
    if isinstance(value, Protocol):
        return f"{name}=({title(value)})"
    text = str(value if isinstance(value, numbers.Real) else _plain(value))
    if isinstance(value, tuple) and len(text) > 24:
        # A long option, such as one group for each row, is shortened to a checksum.
        text = "#" + checksum(text)[:6]
    phrase = _PHRASES.get(name, name + "={}").format(text)
    return "1 direction removed" if phrase == "1 directions removed" else phrase


def options(measure: Protocol) -> Attributes:
    """A measure's name and the options that decide its scores, in types that netCDF holds."""
    kind = type(measure)
    described: Attributes = {"measure": name_of(measure)}
    if not is_ours(kind):
        described["implementation"] = f"{kind.__module__}.{kind.__qualname__}"
    for name, value in scoring_options(measure).items():
        plain = _plain(value)
        text_or_number = plain if isinstance(plain, str | int | float) else json.dumps(plain)
        described[f"option_{name}" if name in _RESERVED else name] = text_or_number
    return described


def attributes(measure: Protocol, n: int, precision: str | float = "exact") -> Attributes:
    """The `attrs` of a result."""
    described: Attributes = {
        "title": title(measure),
        **options(measure),
        "n": n,
        "jdsim_version": __version__,
    }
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


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "jdsim"
