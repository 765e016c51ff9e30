"""Centred kernel alignment, and the kernel options that dCKA shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim import equations
from jdsim.core.arguments import DEFAULT_MAX_BYTES, Data, check_choice, check_flags, check_positive
from jdsim.core.costs import Cost
from jdsim.core.data_kinds import (
    EuclideanFeatures,
    Features,
    Grams,
    LinearFeatures,
    UCenteredFeatures,
)
from jdsim.core.embeddings import Matrices
from jdsim.core.measure import Measure
from jdsim.core.protocol import Traits
from jdsim.linalg.column_sums import ColumnSum, Rows
from jdsim.linalg.distances import squared_distances
from jdsim.linalg.forms import Dense, Factor, Form, Normed, squared_norm
from jdsim.linalg.guards import above_noise
from jdsim.linalg.kernels import linear_gram, rbf_gram
from jdsim.linalg.normalize import Flag, Mask, rescale, zero_unless_finite
from jdsim.linalg.routes import choose

KernelName = Literal["linear", "rbf", "precomputed"]
Kernel = KernelName | Callable[[Float[Array, "n p"]], Float[Array, "n n"]]

NARROWER = "a sample of the rows, or pooled layers with fewer features than rows"
_DATA_KINDS = {"linear": LinearFeatures(), "rbf": EuclideanFeatures(), "precomputed": Grams()}


@dataclass(frozen=True, kw_only=True, repr=False)
class KernelMeasure(Measure):
    kernel: Kernel = "linear"
    bandwidth: float = 1.0
    debiased: bool = False

    symmetric = True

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

    def gram(self, x: Rows, mask: Mask) -> tuple[Form, Flag]:
        """The Gram at a scale near 1, and whether the kernel gave finite values."""
        if self.kernel == "rbf":
            squared = x.matrix if isinstance(x, ColumnSum) else squared_distances(x, mask)[0]
            return Dense(rbf_gram(squared, float(self.bandwidth), mask)), True
        if isinstance(x, ColumnSum):
            return Dense(x.matrix), x.finite
        if self.kernel == "linear":
            return linear_gram(x, mask)
        k, finite = zero_unless_finite(call_kernel(self.kernel, x) if callable(self.kernel) else x)
        k = rescale(k)
        return Dense((k + k.T) / 2), finite

    def score(self, a: Normed, b: Normed) -> Float[Array, ""]:
        return self._clipped(equations.alignment(a, b))

    def _center(self, k: Form, mask: Mask) -> Form:
        if self.debiased:
            return equations.centered(k, mask, debiased=True)
        return self._double_centered(k, mask)

    def _double_centered(self, k: Form, mask: Mask) -> Form:
        """Linear Grams, and all that is made from them, have HSIC's usual centring already."""
        return k if self.kernel == "linear" else equations.centered(k, mask)

    def _normed(self, k: Form, mask: Mask, finite: Flag = True) -> Normed:
        centered = self._center(k, mask)
        size = squared_norm(centered)
        # A U-centred factor has columns of its own, whose product `size` has formed already.
        source = Factor(centered.left) if isinstance(centered, Factor) else k
        return equations.normed(centered, size, above_noise(size, squared_norm(source)), finite)

    def _clipped(self, cosine: Float[Array, "*cells"]) -> Float[Array, "*cells"]:
        return jnp.clip(cosine, self._lowest, 1)

    @property
    def _lowest(self) -> float:
        return 0.0 if self.kernel in ("linear", "rbf") and not self.debiased else -1.0

    @property
    def score_range(self) -> tuple[float, float]:
        return self._lowest, 1.0

    def _kernel_traits(self, cost: Callable[[int, int, int], Cost]) -> Traits:
        is_function = callable(self.kernel)
        return Traits(
            reads=Features() if callable(self.kernel) else _DATA_KINDS[self.kernel],
            makes=Matrices(),
            takes_mask=not is_function,
            cost=cost,
            splits_rows=not is_function,
            from_cosine=self._clipped,
            from_moments=self.kernel == "linear" and not self.debiased,
            weighs_rows_by_scale=self.kernel == "linear",
        )

    def _dense_cost(self, n: int, arrays: int, *, takes_any_width: bool = True) -> Cost:
        if self.kernel != "linear":
            instead = "kernel='linear' or a sample of the rows"
            return Cost(arrays * n * n, counts_pairs=self.kernel == "rbf", instead=instead)
        return Cost(arrays * n * n, instead=NARROWER, takes_any_width=takes_any_width)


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

    def embed(self, x: Rows, mask: Mask = None) -> Normed:
        k, finite = self.gram(x, mask)
        return self._normed(k, mask, finite)

    def own_traits(self) -> Traits:
        traits = self._kernel_traits(self._cost)
        is_u_centered = self.debiased and self.kernel == "linear"
        return traits._replace(reads=UCenteredFeatures()) if is_u_centered else traits

    def _cost(self, n: int, p: int, p0: int) -> Cost:
        route = choose(n, p, 0, method="auto", psd=False, is_linear=self.kernel == "linear")
        if route.is_factored:
            # The only square arrays are the products of two factors.
            return Cost(2 * p * p, copies=8, is_dense=False, instead=NARROWER)
        return self._dense_cost(n, 4)

    @property
    def min_rows(self) -> int:
        return 4 if self.debiased else 2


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
        max_bytes: Refuse work whose n×n or p×p arrays would need more than this.

    >>> print(f"{cka([1, 2, 3, 4], [1, 3, 2, 4]):.2f}")
    0.64
    """
    measure = CKA(kernel=kernel, bandwidth=bandwidth, debiased=debiased, max_bytes=max_bytes)
    return measure(x, y, mask=mask)
