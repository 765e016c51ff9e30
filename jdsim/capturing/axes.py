"""Which axis of a module's output holds the examples, and which the channels."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Patterns of module names, each with a layout such as "BCHW".
Layouts = tuple[tuple[str, str], ...]


class Axes(NamedTuple):
    examples: int
    # None where it is not known.
    channels: int | None


def as_layouts(axes: str | Mapping[str, str] | None) -> Layouts:
    named = {"*": axes} if isinstance(axes, str) else dict(axes or {})
    for layout in named.values():
        is_text = isinstance(layout, str) and layout.isalpha()
        if not is_text or layout.upper().count("B") != 1 or layout.upper().count("C") != 1:
            raise ValueError(
                f"axes has {layout!r}, but takes a letter for each axis: one B for the examples, "
                "one C for the channels, and any others for positions, as in 'BCHW' or 'TBC'."
            )
    return tuple((pattern, layout.upper()) for pattern, layout in named.items())


def stated_axes(layouts: Layouts, name: str, shape: Sequence[int], rows: int) -> Axes | None:
    """What the user said of this output, in the first layout that fits its name and its rank."""
    for pattern, layout in layouts:
        if len(layout) == len(shape) and (pattern == name or fnmatch.fnmatchcase(name, pattern)):
            if shape[layout.index("B")] == rows:
                return Axes(layout.index("B"), layout.index("C"))
            if pattern == name:
                raise ValueError(
                    f"axes gives {name} the layout {layout!r}, but its shape is {tuple(shape)}, "
                    f"and the batch has {rows} examples."
                )
    return None


def example_axis(
    name: str, shape: Sequence[int], rows: int, trial: tuple[Sequence[int], int] | None
) -> int | None:
    """The axis with one entry for each example, or None if there is none.

    A size can equal `rows` by chance. So `trial` holds the same output's shape in a pass with
    another number of examples, and that number. Without one, only an unambiguous shape will do.
    """
    if trial is not None:
        other, other_rows = trial
        pairs = zip(shape, other, strict=True) if len(shape) == len(other) else ()
        return next((axis for axis, pair in enumerate(pairs) if pair == (rows, other_rows)), None)
    if len(shape) > 2 and shape[0] == shape[1] == rows > 1:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, so either of its first two axes could be the {rows} "
            f"examples. Name its axes, as in axes={{{name!r}: 'BTC'}}, or use another batch size."
        )
    return 0 if tuple(shape[:1]) == (rows,) else None
