"""The memory that a measure needs, from shapes alone. `max_bytes` and `memory` both read it."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jdsim.core.arguments import MAX_INDEXED_ROWS, check_fits, check_indexable
from jdsim.linalg.routes import platform

# Beside its work, a dense measure holds its result and two matrices on their way to the device.
_DENSE_HELD = 3
# How many arrays as large as its largest a program is taken to hold at once.
_LARGEST_HELD = 4


class Sizes(NamedTuple):
    """An entry's rows, its columns, those of its confounders, and the bytes of one number."""

    n: int
    p: int
    p0: int
    itemsize: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"f{self.itemsize}")


class Cost(NamedTuple):
    """The numbers held at the peak of preparing one representation, or of comparing two."""

    # In arrays that grow faster than the data: n×n, or as wide as the data on both axes.
    square: float
    # How many arrays of the data's own size there are.
    copies: float = 4
    # Whether some array is n×n.
    is_dense: bool = True
    # Whether pairs of rows are counted, which is done in 32 bits.
    counts_pairs: bool = False
    # What an error suggests in its place.
    instead: str = "a sample of the rows, or linear CKA or dCKA"
    # Whether a narrow layer may come as its n×n matrix, so that all widths share their programs.
    takes_any_width: bool = False

    def total(self, n: int, columns: float) -> float:
        """All the numbers, when that many columns of data are on the device."""
        return self.square + self.is_dense * _DENSE_HELD * n * n + self.copies * n * columns

    def gains_from_batching(self, n: int) -> bool:
        """Whether several representations are prepared faster under `vmap` than one by one."""
        return not self.is_dense or n <= platform().max_batched_rows

    def can_count_pairs(self, n: int) -> bool:
        return not self.counts_pairs or n <= MAX_INDEXED_ROWS

    def check(self, what: str, n: int, itemsize: int, max_bytes: float) -> None:
        """Refuse work whose square arrays would pass `max_bytes`."""
        check_fits(what, n, self.square * itemsize, max_bytes, self.instead)
        if self.counts_pairs:
            check_indexable(what, n)


def traced_cost(function: Callable, n: int, p: int) -> Cost:
    """The cost of a function of n×p data, from the largest array in its program."""
    jaxpr = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((n, p), "float32"))
    largest = max(_sizes(jaxpr), default=0)
    square = _LARGEST_HELD * (largest if largest > n * p else min(n, p) ** 2)
    instead = "a sample of the rows, or pooled layers"
    return Cost(square, copies=8, is_dense=largest >= n * n, instead=instead)


def _sizes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        # The compiler never stores a comparison that is summed at once.
        stored = (
            v.aval for v in equation.outvars if str(getattr(v.aval, "dtype", "bool")) != "bool"
        )
        yield from (math.prod(array.shape) for array in stored)
        for inner in jaxprs_in_params(equation.params):
            yield from _sizes(inner)
