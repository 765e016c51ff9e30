"""Which axis of a module's output holds the examples, and which the channels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jdsim.capturing.selection import Output, fits
from jdsim.linalg.sharding import on_automatic_axes

# Patterns of layers' names, each with a layout such as "BCHW".
Layouts = tuple[tuple[str, str], ...]


class Axes(NamedTuple):
    # It may also hold several entries of each example, one example after another.
    examples: int
    # None where they are not known.
    channels: int | None
    tokens: int | None = None


class TokensFirstError(ValueError):
    pass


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


def stated_axes(layouts: Layouts, output: Output, shape: Sequence[int], rows: int) -> Axes | None:
    """What the user said of this output, in the first layout that fits its name and its rank."""
    names = output.module, output.module + output.part
    for pattern, layout in layouts:
        if len(layout) == len(shape) and any(fits(name, pattern) for name in names):
            size = shape[layout.index("B")]
            # A matrix may have a row for each token, as a router's scores do.
            if size == rows or (len(shape) == 2 and size % rows == 0):
                tokens = layout.index("T") if layout.count("T") == 1 else None
                return Axes(layout.index("B"), layout.index("C"), tokens)
            if pattern in names:
                raise ValueError(
                    f"axes gives {pattern} the layout {layout!r}, but its shape is {tuple(shape)}, "
                    f"and the batch has {rows} examples."
                )
    return None


def ask_for_axes(name: str) -> str:
    """It gives no layout as an example, since a wrong one would be copied."""
    return (
        f"Pass axes={{{name!r}: ...}} with a letter for each axis: B for the examples, C for the "
        "channels, T for the tokens, and any others for positions."
    )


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
            f"examples. Use another batch size. Or: {ask_for_axes(name)}"
        )
    return 0 if tuple(shape[:1]) == (rows,) else None


def take_rows(array: Any, rows: slice | np.ndarray) -> Any:
    """`array[rows]`. On a mesh's explicit axes the rows stay sharded if they divide evenly."""
    if not isinstance(array, jax.Array):
        return array[rows]
    sharding, count = jax.typeof(array).sharding, len(np.arange(len(array))[rows])
    shards = (
        len(array) // sharding.shard_shape(array.shape)[0] if sharding.mesh.explicit_axes else 1
    )
    spec = PartitionSpec(None, *sharding.spec[1:]) if count % shards else sharding.spec
    return on_automatic_axes(lambda whole: whole[rows], array, spec=spec)


def check_token_order(name: str, module: Any, args: tuple, rows: int) -> None:
    """Refuse a module that takes its tokens first, and is given the examples first."""
    flags = vars(module)
    takes_tokens_first = flags.get("batch_first") is False or flags.get("time_major") is True
    shape: Sequence[int] = getattr(args[0], "shape", ()) if args else ()
    if takes_tokens_first and len(shape) == 3 and shape[0] == rows != shape[1]:
        raise TokensFirstError(
            f"{name or 'the model'} takes tokens first, but capture's arguments have the examples "
            "first, so it would read the examples as tokens. Build it with batch_first=True or "
            "time_major=False, or wrap the model in one that swaps the two axes."
        )
