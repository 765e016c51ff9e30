"""The `Measure` protocol: prepare each representation once, then compare any two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.forms import Form
from jdsim.linalg.normalize import Flag, Mask, keep_pairs, keep_rows, zero_unless_finite
from jdsim.measures import checks, steps
from jdsim.measures.arguments import (
    DEFAULT_MAX_BYTES,
    Checked,
    Data,
    check_fits,
    check_indexable,
    check_positive,
    width,
    working_dtype,
)
from jdsim.measures.prepared import Confounder, Prepared, PreparedInputs

Indices = Int[Array | np.ndarray, " rows"]
Permuter = Callable[[Indices], Form]


class Embedding(NamedTuple):
    """A representation as a matrix whose cosine with another is the score."""

    form: Form
    squared_norm: Float[Array, ""]
    defined: Bool[Array, ""]
    finite: Flag = True


@dataclass(frozen=True, kw_only=True, repr=False)
class Measure(ABC):
    """A similarity measure with its options: frozen, hashable, and usable as a static argument.

    A new measure implements `_embed`, and `_embed_inputs` too if it is deconfounded.
    """

    max_bytes: float = DEFAULT_MAX_BYTES

    deconfounded: ClassVar[bool] = False
    # Options that cannot change a score, and options that shape a prepared confounder.
    _cost_options: ClassVar[tuple[str, ...]] = ("max_bytes",)
    _input_options: ClassVar[tuple[str, ...]] = ()
    # How many n×n arrays a dense pair holds at its peak.
    _dense_arrays: ClassVar[int] = 6

    def __post_init__(self) -> None:
        check_positive("max_bytes", self.max_bytes)

    def __repr__(self) -> str:
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"{type(self).__name__}({options})"

    def __call__(
        self, x: Data, y: Data, inputs: Data = None, inputs_y: Data = None, *, mask: Data = None
    ) -> Float[Array, ""]:
        """The score of one pair. A plain measure ignores the inputs."""
        return steps.score_pair(self, *checks.pair(self, x, y, inputs, inputs_y, mask))[0]

    def prepare_inputs(self, inputs: Data, *, mask: Data = None) -> PreparedInputs | None:
        """Prepare a confounder once, to pass wherever inputs go. `None` for a plain measure.

        It remembers `mask`, which then applies to every representation prepared with it.
        """
        if not self.deconfounded:
            return None
        return steps.prepare_inputs(self, *checks.inputs_alone(self, inputs, mask))

    def prepare(self, x: Data, inputs: Data = None, *, mask: Data = None) -> Prepared:
        """Do all the work that depends on `x` alone. `inputs` may be raw or prepared."""
        (side,), mask = checks.sides(self, [checks.Side("x", x, "inputs", inputs)], mask)
        return steps.prepare(self, side.data, side.inputs, mask)

    def compare(self, a: Prepared, b: Prepared) -> Float[Array, ""]:
        """The score of two representations that this measure prepared on the same rows."""
        checks.comparable(self, a=a, b=b)
        return steps.compare(self, a, b)

    def _clean(self, x: Float[Array, "n p"], mask: Mask) -> tuple[Array, Flag]:
        """`x` with zeros for its masked rows, or for all if one is not finite, and that flag."""
        return zero_unless_finite((keep_pairs if self._precomputed else keep_rows)(x, mask))

    @abstractmethod
    def _embed(self, x: Rows, confounder: Any, mask: Mask) -> Embedding:
        """The mathematics, on what `_clean` returns."""

    def _embed_inputs(self, z: Rows, mask: Mask) -> tuple[Any, Flag]:
        """What `_embed` takes as its confounder, and whether that is usable."""
        raise TypeError(f"{self} takes no confounder.")

    def _sum_columns(self, block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
        """A block's term of the sum that `_embed` can take in place of wide data."""
        raise TypeError(f"{self} needs all columns at once.")

    def _take_rows(self, x: Any, rows: Indices) -> Any:
        """The data of those examples alone, from an array or a sum over its columns."""
        if isinstance(x, ColumnSum):
            return replace(x, matrix=x.matrix[rows][:, rows])
        return x[rows[:, None], rows] if self._precomputed else x[rows]

    def _permuter(self, form: Form, n: int) -> Permuter | None:
        """A short cut from a prepared form to that of the same rows in another order, if any.

        A deconfounded measure has none: the confounder would be reordered with the rows.
        """
        return None

    @property
    def _sums_over_columns(self) -> bool:
        return False

    def _is_dense(self, n: int, p: int, p0: int) -> bool:
        """Whether n×n arrays are built for widths p and p0, which is 0 without a confounder."""
        return True

    @property
    def _counts_pairs(self) -> bool:
        return False

    @property
    def _instead(self) -> str:
        return "a sample of the rows, or linear CKA or dCKA"

    def _check_size(self, x: Checked, inputs: Confounder) -> None:
        """Refuse, from shapes alone, work that would pass `max_bytes`."""
        n = len(x)
        if self._is_dense(n, width(x), width(inputs)):
            needed = self._dense_arrays * n * n * working_dtype(x).itemsize
            check_fits(repr(self), n, needed, self.max_bytes, self._instead)
        if self._counts_pairs:
            check_indexable(repr(self), n)

    @property
    def _precomputed(self) -> bool:
        return False

    @property
    def _min_rows(self) -> int:
        return 3

    @property
    def _lowest_score(self) -> float:
        return -1.0

    @property
    def _mask_obstacle(self) -> str | None:
        return f"{type(self).__name__} takes no mask"

    @property
    def _kind(self) -> Hashable:
        names = [f.name for f in fields(self) if f.name not in self._cost_options]
        return type(self), *(getattr(self, name) for name in names)

    @property
    def _input_kind(self) -> Hashable:
        return type(self), *(getattr(self, name) for name in self._input_options)


def check_measure(measure: object) -> None:
    if not isinstance(measure, Measure):
        raise TypeError(f"measure is {measure!r}, but must be an object such as DCKA() or RSA().")
