"""Rows that belong together, such as the tokens of a sentence, and draws that keep them so."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jdsim.core.arguments import as_array
from jdsim.core.row_labels import RowLabels, indexes

_MIN_GROUPS = 8
# The fewest distinct shuffles at which a p-value can fall well below 0.05.
_MIN_ORDERS = 100
_IF_INDEPENDENT = (
    "Repeated row labels count as groups: if the rows are independent, pass groups=False."
)


class GroupedRows(np.ndarray):
    """A layer that knows each row's group. Arithmetic and indexing keep the groups in step."""

    groups: np.ndarray | None

    def __array_finalize__(self, source: Any) -> None:
        is_same = isinstance(source, GroupedRows) and source.shape[:1] == self.shape[:1]
        self.groups = source.groups if is_same else None

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False) -> Any:  # type: ignore[override]
        # Without this, a sum over all entries would be an array and not a number.
        return array[()] if scalar else super().__array_wrap__(array, context, scalar)

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        if isinstance(part, GroupedRows) and self.groups is not None:
            rows = key[0] if isinstance(key, tuple) and key else key
            groups: Any = self.groups[rows] if np.ndim(rows) < 2 else None
            part.groups = groups if np.shape(groups) == part.shape[:1] != () else None
        return part


def with_groups(array: Any, groups: Any) -> Any:
    """A view of a layer that carries one label for each row, which the statistics then find."""
    if groups is None:
        return array
    grouped = np.asarray(array).view(GroupedRows)
    grouped.groups = np.asarray(groups)
    return grouped


def carried_groups(value: Any) -> Any:
    """The groups that came with a layer: those of a capture, or row labels that repeat."""
    if isinstance(value, GroupedRows):
        return value.groups
    index = next(iter(indexes(value)), None)
    return None if index is None or index.is_unique else index.factorize(use_na_sentinel=False)[0]


def group_numbers(labels: Any, n: int) -> Int[np.ndarray, " n"]:
    """Each row's group, numbered from 0 in the order in which the groups appear."""
    import pandas

    labels = as_array(labels, "groups") if hasattr(labels, "detach") else labels
    # As objects, since NumPy would turn a NaN among text into the label "nan".
    labels = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if labels.shape != (n,):
        raise ValueError(f"groups has shape {labels.shape}, but needs one label a row: ({n},).")
    if (missing := pandas.isna(labels)).any():
        raise ValueError(
            f"groups has a missing label in row {missing.argmax()}. Give such a row a label of "
            "its own."
        )
    numbers: dict[Any, int] = {}
    # An entry of a list may be an array of one number, which cannot be hashed.
    plain = (a.item() if hasattr(a, "item") else a for a in labels.tolist())
    return np.array([numbers.setdefault(a, len(numbers)) for a in plain], np.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    # Each row's group, numbered from 0, and its place within that group.
    of_row: Int[np.ndarray, " n"]
    place: Int[np.ndarray, " n"]
    sizes: Int[np.ndarray, " groups"]
    # As many rows as two halves can always take without sharing a group.
    half_rows: int = field(metadata={"static": True})

    @classmethod
    def of(cls, labels: Any, n: int, rows: RowLabels | None = None) -> "Groups":
        """`rows` has seen the data, whose row labels those of a Series must agree with."""
        (rows or RowLabels()).check(labels, "groups")
        of_row = group_numbers(labels, n)
        sizes = np.bincount(of_row).astype(np.int32)
        place = np.empty(n, np.int32)
        place[np.argsort(of_row, kind="stable")] = np.arange(n) - np.repeat(
            sizes.cumsum() - sizes, sizes
        )
        largest = int(sizes.max())
        is_even = (sizes == largest).all()
        return cls(
            of_row, place, sizes, len(sizes) // 2 * largest if is_even else (n - largest + 1) // 2
        )

    @classmethod
    def agreed(cls, named: Mapping[str, Any], n: int, rows: RowLabels) -> "Groups | None":
        """The groups of arrays that each came with labels, or None if none did."""
        each = {name: cls.of(labels, n, rows) for name, labels in named.items()}
        for (name, one), (other_name, other) in itertools.pairwise(each.items()):
            if not np.array_equal(one.of_row, other.of_row):
                raise ValueError(
                    f"{name} and {other_name} put their rows into different groups. Pass groups=, "
                    "with one label a row."
                )
        return next(iter(each.values()), None)

    @property
    def effective_count(self) -> float:
        """As many equal groups as would give a mean of the same variance (Kish)."""
        return float(self.sizes.sum() ** 2 / np.sum(self.sizes.astype(float) ** 2))

    def check_for_intervals(self) -> None:
        if self.effective_count < _MIN_GROUPS:
            raise ValueError(
                f"an interval needs about {_MIN_GROUPS} groups of like size, but these "
                f"{len(self.sizes)} count as {self.effective_count:.1f}. Use more groups, or fewer "
                f"rows of the largest. {_IF_INDEPENDENT}"
            )

    def check_for_permutations(self) -> None:
        counts = np.unique(self.sizes, return_counts=True)[1]
        if (orders := math.prod(math.factorial(min(count, 9)) for count in counts)) < _MIN_ORDERS:
            raise ValueError(
                f"only groups of equal size can change places, which gives these just {orders} "
                "orders. Keep the same number of rows from each group, or pool each into one row. "
                f"{_IF_INDEPENDENT}"
            )

    def half(self, key: PRNGKeyArray, second: Int[Array, ""] | int) -> Int[Array, " half"]:
        """The first or the last rows, once the groups are in a random order."""
        order = jnp.argsort(jax.random.permutation(key, len(self.sizes))[self.of_row], stable=True)
        return jnp.stack([order[: self.half_rows], order[-self.half_rows :]])[second]

    def permutation(self, key: PRNGKeyArray) -> Int[Array, " n"]:
        """An order of the rows in which whole groups of equal size have changed places."""
        shuffled = jax.random.permutation(key, len(self.sizes))
        sizes = jnp.asarray(self.sizes)
        by_size = shuffled[jnp.argsort(sizes[shuffled], stable=True)]
        partner = jnp.zeros_like(by_size).at[jnp.argsort(sizes, stable=True)].set(by_size)
        starts = sizes.cumsum() - sizes
        return jnp.argsort(self.of_row, stable=True)[starts[partner[self.of_row]] + self.place]
