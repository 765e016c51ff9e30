"""Titles, ticks and axis labels that stay short enough to read."""

import itertools
import math
import re
import textwrap
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.axis import Axis

# Names are the user's text, never TeX.
TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_TICKS = 17
_MAX_NAME_LENGTH = 28
_TITLE_WIDTH, _LABEL_WIDTH = 42, 60


def set_title(ax: Axes, title: str) -> None:
    """A long variant breaks after its commas."""
    first, *others = title.split(", ")
    lines = [first]
    for part in others:
        if len(lines[-1]) + len(part) < _TITLE_WIDTH:
            lines[-1] += f", {part}"
        else:
            lines[-1:] = f"{lines[-1]},", part
    ax.set_title("\n".join(lines), fontsize="medium", **TEXT)


def without_prefix(names: Sequence[Any]) -> tuple[list[str], str]:
    """The names less the whole parts that all begin with, and that prefix as a pattern."""
    texts = list(map(str, names))
    # Parts end in a slash or a dot, but a name such as "lr 0.1" is never cut inside its number.
    parts = [re.split(r"(?<=/)|(?<=\D\.)|(?<=\.)(?=\D)", text)[:-1] for text in texts]
    shared = itertools.takewhile(lambda same: len(set(same)) == 1, zip(*parts, strict=False))
    prefix = "".join(same[0] for same in shared) if len(set(texts)) > 1 else ""
    return [_shorten(text.removeprefix(prefix)) for text in texts], prefix and f"{prefix}*"


def model_of(cells: xarray.Dataset, side: str) -> str:
    """The one model on that side, if there is just one and it has a name."""
    for name in (f"model_of_{side}", f"{side}_model"):
        if name in cells.coords:
            names = set(np.ravel(cells[name]).tolist())
            return str(*names) if len(names) == 1 else ""
    return str(
        cells.attrs.get(f"{side}_model", cells.attrs.get("against", "") if side == "y" else "")
    )


def both_models(cells: xarray.Dataset) -> str:
    x, y = (model_of(cells, side) for side in "xy")
    # One model on two sets of examples is named once.
    model, on, _ = x.partition(" on ")
    text = f"{x} against {y.removeprefix(model + on) if on else y}".strip() if y else x
    return textwrap.fill(text, _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False)


def label_cells(axis: Axis, cells: xarray.Dataset, dims: list[Hashable], model: str) -> None:
    """Name each cell along those dims or, where several models have too many, each model."""
    labels = list(itertools.product(*(cells[dim].values.tolist() for dim in dims)))
    if f"model_of_{dims[0]}" in cells.coords:
        parts = (
            np.broadcast_to(cells[f"{k}_of_{dims[0]}"], len(labels)) for k in ("model", "layer")
        )
        labels = list(zip(*(part.tolist() for part in parts), strict=True))
    counts = {model: len(list(own)) for model, own in itertools.groupby(a[:-1] for a in labels)}
    sizes = np.array(list(counts.values()))
    if len(counts) == 1:
        set_ticks(axis, range(len(labels)), [label[-1] for label in labels], model)
    elif len(labels) > MAX_TICKS / 2:
        set_ticks(axis, sizes.cumsum() - (sizes + 1) / 2, [name for name, *_ in counts], "")
    else:
        set_ticks(axis, range(len(labels)), [" / ".join(map(str, one)) for one in labels], "")
    if len(labels) > len(counts) and len(counts) <= MAX_TICKS:
        draw = axis.axes.axhline if axis is axis.axes.yaxis else axis.axes.axvline
        for end in sizes.cumsum()[:-1]:
            draw(end - 0.5, color="0.2", linewidth=0.6)


def set_ticks(axis: Axis, positions: Any, names: Sequence[Any], model: str) -> None:
    """The axis is labelled with the `model`, and with the prefix that its ticks have lost."""
    texts, prefix = without_prefix(names)
    step = math.ceil(len(texts) / MAX_TICKS)
    texts = texts[::step]
    slanted = axis is axis.axes.xaxis and len(texts) * max(map(len, texts)) > 36
    turn: dict[str, Any] = {
        "rotation": 90 if len(texts) > 12 else 45,
        "ha": "right",
        "va": "center",
        "rotation_mode": "anchor",
    }
    axis.set_ticks(positions[::step], texts, fontsize="small", **TEXT, **(turn if slanted else {}))
    axis.set_label_text("\n".join(filter(None, (model, prefix))), fontsize="small", **TEXT)


def _shorten(text: str) -> str:
    """Models differ at the start of their names and layers at the end, so the middle goes."""
    half = _MAX_NAME_LENGTH // 2
    return text if len(text) <= _MAX_NAME_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
