"""Put labelled arrays on the same rows."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jdsim.core.confounders import Confounders, map_named
from jdsim.core.matrices import holds_pairs
from jdsim.core.row_labels import CondensedRDMs, as_text, indexes, is_default, some
from jdsim.core.sources import Archive, Source, placeholder


class _Rows(NamedTuple):
    """The labels of one array, for each axis that runs over the examples."""

    name: str
    by_axis: dict[int, list[str]]
    is_default: bool

    @property
    def labels(self) -> list[str]:
        return next(iter(self.by_axis.values()))


def align(*labelled: Any) -> tuple:
    """The arguments on the row labels that they all have, in the first one's order.

    A warning names the labels that were dropped. Labels are compared as text, without an ending
    such as `.jpg`, and each may stand only once. Both axes are aligned in an RDM: a square matrix
    that is symmetric, or an array whose last two axes have the same labels.

    Args:
        labelled: DataFrames, Series, DataArrays or what `jdsim.io.load` gives, or mappings, lists
            or `Confounders` of those. Masks and groups go here too. `None` stays `None`.

    >>> import pandas
    >>> x = pandas.Series([1, 2, 3], ["cat", "dog", "fox"])
    >>> y = pandas.Series([30, 10, 20], ["fox", "cat", "dog"])
    >>> align(x, y)[1].tolist()
    [10, 20, 30]
    """
    found: list[_Rows] = []

    def collect(value: Any, name: str) -> Any:
        found.append(_rows(value, name))
        return value

    for number, value in enumerate(labelled, 1):
        _map_arrays(collect, value, f"argument {number}")
    common = _common(found) if found else []
    # The arrays come in the same order again.
    rows = iter(found)
    return tuple(_map_arrays(lambda a, _: _take(a, next(rows), common), v, "") for v in labelled)


def _map_arrays(function: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    if isinstance(value, Source):
        new = _map_arrays(function, value.read(), value.name)
        preview = new if isinstance(new, Mapping) else placeholder(new.shape, np.asarray(new).dtype)
        return replace(value, read=lambda: new, preview=preview, origin=object())
    if isinstance(value, Archive):
        return Archive({key: _map_arrays(function, one, "") for key, one in value.sources.items()})
    if isinstance(value, Mapping):
        return {key: _map_arrays(function, value[key], f"{name}[{key!r}]") for key in value}
    if isinstance(value, Confounders):
        return map_named(lambda member, name: _map_arrays(function, member, name), value, name)
    if isinstance(value, list | tuple):
        return [_map_arrays(function, one, f"{name}[{i}]") for i, one in enumerate(value)]
    return None if value is None else function(value, name)


def _rows(value: Any, name: str) -> _Rows:
    axes = indexes(value)
    own = {i: index for i, index in enumerate(axes) if index is not None and not is_default(index)}
    by_axis = {0: axes[0]} if axes else {}
    last = len(axes) - 1
    if {last - 1, last} <= own.keys() and set(as_text(own[last - 1])) == set(as_text(own[last])):
        by_axis = {axis: own[axis] for axis in (last - 1, last)}
    elif len(axes) == 2 and holds_pairs(value):
        # The two axes of a symmetric matrix are in one order, so either one's labels serve both.
        by_axis = dict.fromkeys([0, 1], own.get(0, own.get(1, axes[1])))
    if (index := next(iter(by_axis.values()), None)) is None:
        raise ValueError(_unlabelled(name))
    rows = _Rows(name, {axis: as_text(one) for axis, one in by_axis.items()}, is_default(index))
    for labels in rows.by_axis.values():
        if repeated := [label for label, count in Counter(labels).items() if count > 1]:
            raise ValueError(
                f"{name} has {some(repeated)} more than once, so its rows cannot be matched by "
                "label. Average the repeats, or give each a label of its own."
            )
    return rows


def _unlabelled(name: str) -> str:
    return (
        f"{name} has no row labels to align by. Give it some, as in pandas.DataFrame(array, "
        "index=labels), or in a file a column headed 'id'."
    )


def _common(found: list[_Rows]) -> list[str]:
    sets = [set(rows.labels) for rows in found]
    everything = set().union(*sets)
    common = found[0].labels
    for rows, labels in zip(found, sets, strict=True):
        # Row numbers are labels only if the others' labels were taken from them.
        if rows.is_default and labels != everything:
            raise ValueError(_unlabelled(rows.name))
        if labels.isdisjoint(common):
            raise ValueError(
                f"{rows.name} has none of the labels of the arrays before it. It has "
                f"{some(rows.labels)}, and they have {some(common)}."
            )
        common = [label for label in common if label in labels]
    kept = set(common)
    dropped: dict[str, str] = {}
    for rows in found:
        if lost := [label for label in rows.labels if label not in kept]:
            dropped.setdefault(some(lost), rows.name)
    if dropped:
        listed = "; ".join(f"{lost} from {name}" for lost, name in dropped.items())
        warnings.warn(f"align kept {len(common)} rows, and dropped {listed}.", stacklevel=3)
    return common


def _take(value: Any, rows: _Rows, common: list[str]) -> Any:
    for axis, labels in rows.by_axis.items():
        place = {label: i for i, label in enumerate(labels)}
        order = np.array([place[label] for label in common])
        if isinstance(value, CondensedRDMs):
            pairs = _condensed_places(order, len(labels))
            value = CondensedRDMs.of(value[..., pairs], value.conditions[order])
        elif hasattr(value, "iloc"):
            if is_default(value.axes[axis]) and not rows.is_default:
                value = value.set_axis(labels, axis=axis)
            value = value.take(order, axis=axis)
        else:
            value = value[(slice(None),) * axis + (order,)]
    return value


def _condensed_places(order: Int[np.ndarray, " m"], n: int) -> Int[np.ndarray, " pairs"]:
    """Where each pair of those conditions lies in a condensed matrix of n."""
    low, high = np.sort(order[np.array(np.triu_indices(len(order), 1))], axis=0)
    return low * (2 * n - low - 3) // 2 + high - 1
