"""Centred kernel alignment, and the kernel options that dCKA shares."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.centering import double_center, u_center
from jdsim.linalg.column_sums import ColumnSum, Rows, sum_gram, sum_squared_distances
from jdsim.linalg.distances import squared_distances
from jdsim.linalg.forms import Dense, Form, densify, squared_norm
from jdsim.linalg.guards import above_noise
from jdsim.linalg.kernels import linear_gram, rbf_gram
from jdsim.linalg.normalize import Flag, Mask, rescale, zero_unless_finite
from jdsim.measures.arguments import (
    DEFAULT_MAX_BYTES,
    Data,
    check_choice,
    check_flags,
    check_positive,
)
from jdsim.measures.base import Embedding, Indices, Measure, Permuter

KernelName = Literal["linear", "rbf", "precomputed"]
Kernel = KernelName | Callable[[Float[Array, "n p"]], Float[Array, "n n"]]


@dataclass(frozen=True, kw_only=True, repr=False)
class KernelMeasure(Measure):
    kernel: Kernel = "linear"
    bandwidth: float = 1.0
    debiased: bool = False

    _dense_arrays: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.kernel):
            other = ", or a function from an n×p array to its Gram"
            check_choice("kernel", self.kernel, get_args(KernelName), other)
        check_positive("bandwidth", self.bandwidth)
        check_flags(debiased=self.debiased)
        if self.bandwidth != 1 and self.kernel != "rbf":
            raise ValueError(
                f"bandwidth={self.bandwidth} has no effect on kernel={self.kernel!r}. "
                "Pass kernel='rbf' too."
            )

    def _clean(self, x: Float[Array, "n p"], mask: Mask) -> tuple[Array, Flag]:
        # Centring cleans too, which saves a copy of the data.
        return (x, True) if self.kernel == "linear" else super()._clean(x, mask)

    def _gram(self, x: Rows, mask: Mask) -> tuple[Form, Flag]:
        """The Gram at a scale near 1, and whether the kernel gave finite values."""
        if self.kernel == "rbf":
            squared = x.matrix if isinstance(x, ColumnSum) else squared_distances(x, mask)[0]
            return Dense(rbf_gram(squared, float(self.bandwidth), mask)), True
        if isinstance(x, ColumnSum):
            return Dense(x.matrix), True
        if self.kernel == "linear":
            return linear_gram(x, mask)
        k, finite = zero_unless_finite(call_kernel(self.kernel, x) if callable(self.kernel) else x)
        k = rescale(k)
        return Dense((k + k.T) / 2), finite

    def _center(self, k: Form, mask: Mask) -> Form:
        """HSIC's centring. Linear Grams, and all that is made from them, have it already."""
        if self.debiased:
            return u_center(k, mask)
        return k if self.kernel == "linear" else Dense(double_center(densify(k), mask))

    def _sum_columns(self, block: Float[Array, "n p"], mask: Mask) -> ColumnSum:
        return (sum_gram if self.kernel == "linear" else sum_squared_distances)(block, mask)

    def _take_rows(self, x: Any, rows: Indices) -> Any:
        taken = super()._take_rows(x, rows)
        if self.kernel != "linear" or not isinstance(taken, ColumnSum):
            return taken
        # Fewer rows have another mean. If they are all equal, centring leaves only rounding.
        centered = double_center(taken.matrix)
        usable = above_noise(squared_norm(Dense(centered)), squared_norm(Dense(taken.matrix)))
        return replace(taken, matrix=jnp.where(usable, centered, 0))

    @property
    def _sums_over_columns(self) -> bool:
        return self.kernel in ("linear", "rbf")

    def _is_dense(self, n: int, p: int, p0: int) -> bool:
        return self.kernel != "linear" or p >= n

    @property
    def _counts_pairs(self) -> bool:
        return self.kernel == "rbf"

    @property
    def _instead(self) -> str:
        if self.kernel == "linear":
            return "a sample of the rows, or fewer features than rows with method='auto'"
        return "kernel='linear' or a sample of the rows"

    @property
    def _precomputed(self) -> bool:
        return self.kernel == "precomputed"

    @property
    def _mask_obstacle(self) -> str | None:
        return "mask cannot hide rows from a kernel function" if callable(self.kernel) else None


def call_kernel(kernel: Callable[[Array], Array], x: Float[Array, "n p"]) -> Float[Array, "n n"]:
    k = jnp.asarray(kernel(x))
    if k.shape != (len(x), len(x)) or jnp.iscomplexobj(k):
        raise ValueError(
            f"kernel returned {k.dtype} of shape {k.shape} for {len(x)} rows, "
            f"but must return their real ({len(x)}, {len(x)}) Gram."
        )
    return k.astype(x.dtype)


@dataclass(frozen=True, kw_only=True, repr=False)
class CKA(KernelMeasure):
    """The options of `cka` as an object, to prepare once and compare many times.

    >>> measure = CKA()
    >>> a, b = measure.prepare([1, 2, 3, 4]), measure.prepare([1, 3, 2, 4])
    >>> print(f"{measure.compare(a, b):.2f}")
    0.64
    """

    def _embed(self, x: Rows, confounder: None, mask: Mask) -> Embedding:
        k, finite = self._gram(x, mask)
        centered = self._center(k, mask)
        size = squared_norm(centered)
        return Embedding(centered, size, above_noise(size, squared_norm(k)), finite)

    def _permuter(self, form: Form, n: int) -> Permuter:
        if isinstance(form, Dense):
            return lambda order: Dense(form.matrix[order][:, order])
        return lambda order: jax.tree.map(lambda leaf: leaf[order], form)

    @property
    def _min_rows(self) -> int:
        return 4 if self.debiased else 2

    @property
    def _lowest_score(self) -> float:
        return 0.0 if self.kernel in ("linear", "rbf") and not self.debiased else -1.0


def cka(
    x: Data,
    y: Data,
    *,
    kernel: Kernel = "linear",
    bandwidth: float = 1.0,
    debiased: bool = False,
    mask: Data = None,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, ""]:
    """Centred kernel alignment of two representations (Kornblith et al. 2019).

    Returns HSIC(K, L) / sqrt(HSIC(K, K) HSIC(L, L)) for the Grams K of `x` and L of `y`. It is
    NaN if either is constant or holds NaN or inf. The linear kernel costs O(n p min(n, p)), and
    builds no n×n array when p < n. Other kernels cost O(n²p).

    Args:
        x, y: One row per example, in the same order. Further axes are flattened.
        kernel: `"linear"`, `"rbf"`, `"precomputed"` (all arrays are n×n Grams), or a JAX function
            from an n×p array to its Gram. A function gets the rows as given, not centred.
        bandwidth: For `"rbf"`, which is exp(-d² / (2 bandwidth² m)). m is the median of all n²
            squared distances, or of the positive ones where that is 0.
        debiased: Use U-centred Grams, which score independent data near 0 at any width. The
            score may then be negative.
        mask: A boolean for each row, which may be traced. Rows marked False have no effect,
            whatever they hold, and get a zero gradient. Not for kernel functions.
        max_bytes: Refuse work whose n×n arrays would need more than this.

    >>> print(f"{cka([1, 2, 3, 4], [1, 3, 2, 4]):.2f}")
    0.64
    """
    measure = CKA(kernel=kernel, bandwidth=bandwidth, debiased=debiased, max_bytes=max_bytes)
    return measure(x, y, mask=mask)
