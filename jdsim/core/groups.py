"""Rows that belong together, such as the tokens of a sentence, and draws that keep them so."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jdsim.core.arguments import as_array
from jdsim.core.row_labels import RowLabels

_MIN_GROUPS = 8
# So many orders let a p-value fall well below 0.05.
_MIN_ORDERS = 100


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

    @property
    def effective_count(self) -> float:
        """As many equal groups as would give a mean of the same variance (Kish)."""
        return float(self.sizes.sum() ** 2 / np.sum(self.sizes.astype(float) ** 2))

    def check_for_intervals(self) -> None:
        if self.effective_count < _MIN_GROUPS:
            raise ValueError(
                f"an interval needs about {_MIN_GROUPS} groups of like size, but these "
                f"{len(self.sizes)} count as {self.effective_count:.1f}. Use more groups, or fewer "
                "rows of the largest."
            )

    def check_for_permutations(self) -> None:
        counts = np.unique(self.sizes, return_counts=True)[1]
        if (orders := math.prod(math.factorial(min(count, 9)) for count in counts)) < _MIN_ORDERS:
            raise ValueError(
                f"only groups of equal size can change places, which gives these just {orders} "
                "orders. Keep the same number of rows from each group, or pool each into one row."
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
