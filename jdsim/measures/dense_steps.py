"""The steps of the method as functions of dense matrices, to inspect or recombine.

They build n×n arrays, so for a score the measures are faster.
"""

from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jdsim import equations
from jdsim.core.arguments import (
    DEFAULT_MAX_BYTES,
    Checked,
    Data,
    as_matrix,
    as_rows,
    check_choice,
    check_fits,
    check_flags,
    check_indexable,
    check_positive,
    check_same_rows,
    working_dtype,
)
from jdsim.core.conversion import for_device
from jdsim.core.row_labels import RowLabels
from jdsim.linalg.distances import squared_distances
from jdsim.linalg.forms import Dense, densify
from jdsim.linalg.guards import divide_or_zero
from jdsim.linalg.kernels import linear_gram, rbf_gram
from jdsim.linalg.normalize import unit_scale, zero_unless_finite
from jdsim.linalg.regression import regressor, subtract_mean
from jdsim.linalg.routes import Method, Solver
from jdsim.linalg.sharding import compiled, on_automatic_axes
from jdsim.measures.cka import CKA, Kernel, call_kernel
from jdsim.measures.rdm import Distance, scaled_distances


def gram(
    x: Data,
    *,
    kernel: Kernel = "linear",
    bandwidth: float = 1.0,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Float[Array, "n n"]:
    """The Gram matrix of the rows of `x`, with the options of `cka`. O(n²p).

    As in the paper (Cui et al. 2022, section 2.1), the linear kernel first centres the columns
    and divides by the Frobenius norm, so its Gram has trace 1, or is 0 for a constant `x`.
    NaN or inf in `x` makes all of the result NaN.

    >>> gram([1, 3]).tolist()
    [[0.5, -0.5], [-0.5, 0.5]]
    """
    measure = CKA(kernel=kernel, bandwidth=bandwidth, max_bytes=max_bytes)
    array = _rows_that_fit(
        "gram", x, kernel == "precomputed", max_bytes, kernel in ("linear", "rbf")
    )
    if kernel == "rbf":
        check_indexable("gram(kernel='rbf')", len(array))
    return _gram(array, measure)


def distances(
    x: Data, *, distance: Distance = "sqeuclidean", max_bytes: float = DEFAULT_MAX_BYTES
) -> Float[Array, "n n"]:
    """The distances between the rows of `x`, in its own units, as SciPy defines them. O(n²p).

    NaN or inf in `x` makes all of the result NaN. A row with no direction under `"cosine"` or
    `"correlation"` makes its own distances NaN.

    >>> distances([[0, 0], [3, 4]], distance="euclidean").tolist()
    [[0.0, 5.0], [5.0, 0.0]]
    """
    check_choice("distance", distance, get_args(Distance))
    check_positive("max_bytes", max_bytes)
    return _distances(
        _rows_that_fit(
            "distances", x, distance == "precomputed", max_bytes, "euclidean" in distance
        ),
        distance,
    )


def hsic(k: Data, l: Data, *, debiased: bool = False) -> Float[Array, ""]:  # noqa: E741
    """The Hilbert-Schmidt independence criterion of two symmetric n×n Grams. O(n²).

    Returns tr(KHLH) / (n - 1)², with H the centring matrix (Cui et al. 2022, Eq. 9), or the
    unbiased estimator if `debiased`. It is NaN if either holds NaN or inf.

    >>> print(f"{hsic(jnp.eye(5), jnp.eye(5)):.2f}")
    0.25
    """
    check_flags(debiased=debiased)
    k, other = _square_matrices(k=k, l=l)
    if len(k) < (needed := 4 if debiased else 2):
        raise ValueError(f"hsic(debiased={debiased}) needs {needed} rows, but k has {len(k)}.")
    return _hsic(k, other, debiased)


def deconfound(k: Data, k0: Data, *, intercept: bool = False) -> Float[Array, "n n"]:
    """Remove from the n×n matrix `k` the part that the input's matrix `k0` explains. O(n²).

    Returns `k - alpha * k0` with the least-squares `alpha` over all entries (Cui et al. 2022,
    Eq. 3 and 5), less a fitted constant if `intercept`. A zero `k0` leaves `k` as it is, and NaN
    or inf in either gives NaN. The result is not positive semi-definite: see `project_psd`.

    >>> deconfound(jnp.diag(jnp.array([3, 1])), jnp.eye(2)).tolist()
    [[1.0, 0.0], [0.0, -1.0]]
    """
    check_flags(intercept=intercept)
    return _deconfound(*_square_matrices(k=k, k0=k0), intercept)


def project_psd(m: Data, *, rescale: bool = False, method: Method = "auto") -> Float[Array, "n n"]:
    """The positive semi-definite matrix nearest to `m`: its negative eigenvalues become 0. O(n³).

    Gradients are finite on repeated eigenvalues. NaN or inf in `m` gives NaN.

    Args:
        m: An n×n matrix, of which the symmetric part is taken.
        rescale: Multiply by ρ² = (tr m / tr m⁺)² (Cui et al. 2022, Eq. 8). dCKA does not, since
            ρ² cancels in the score and is 0 when alpha is 1.
        method: `"eigh"`, `"polynomial"`, or `"auto"`: the first on a CPU, else the second.

    >>> project_psd(jnp.diag(jnp.array([4, -1]))).round(3).tolist()
    [[4.0, 0.0], [0.0, 0.0]]
    """
    check_flags(rescale=rescale)
    if method == "lowrank":
        raise ValueError(
            "method='lowrank' works on features, but project_psd has only their matrix. "
            "Use method='auto', or call dcka."
        )
    check_choice("method", method, ("auto", "eigh", "polynomial"))
    return _project_psd(*_square_matrices(m=m), rescale, method)


def _rows_that_fit(
    what: str, x: Data, square: bool, max_bytes: float, ignores_offsets: bool
) -> Checked:
    array = as_rows(x, "x", square=square)
    needed = 3 * len(array) ** 2 * working_dtype(array).itemsize
    check_fits(what, len(array), needed, max_bytes, "a sample of the rows, or linear CKA or dCKA")
    return for_device(array, "x", ignores_offsets=ignores_offsets)


def _square_matrices(**given: Data) -> list[Checked]:
    labels = RowLabels()
    for name, value in given.items():
        labels.check(value, name, square=True)
    arrays = {name: as_rows(value, name, square=True) for name, value in given.items()}
    check_same_rows({name: array.shape for name, array in arrays.items()})
    return [for_device(array, name) for name, array in arrays.items()]


def _near_one(m: Checked) -> tuple[Float[Array, "n n"], Float[Array, ""], Bool[Array, ""]]:
    """The matrix times a scale that makes it safe to square, that scale, and if it is finite."""
    matrix, finite = zero_unless_finite(as_matrix(m))
    scale = unit_scale(matrix)[0, 0]
    return matrix * scale, scale, finite


@compiled(1)
def _gram(x: Checked, measure: CKA) -> Float[Array, "n n"]:
    k, finite = zero_unless_finite(as_matrix(x))
    if callable(measure.kernel):
        k = call_kernel(measure.kernel, k)
    elif measure.kernel == "rbf":
        k = rbf_gram(squared_distances(k)[0], float(measure.bandwidth))
    elif measure.kernel == "linear":
        k = densify(linear_gram(k)[0])
        k = divide_or_zero(k, jnp.trace(k))
    return jnp.where(finite, k, jnp.nan)


@compiled(1)
def _distances(x: Checked, distance: Distance) -> Float[Array, "n n"]:
    rows, finite = zero_unless_finite(as_matrix(x))
    if distance == "precomputed":
        return jnp.where(finite, rows, jnp.nan)
    matrix, scale, usable = scaled_distances(rows, distance)
    matrix = matrix / scale / scale if distance == "sqeuclidean" else matrix / scale
    return jnp.where(finite & usable[:, None] & usable, matrix, jnp.nan)


@compiled(2)
def _hsic(k: Checked, other: Checked, debiased: bool) -> Float[Array, ""]:
    (a, scale_a, finite_a), (b, scale_b, finite_b) = _near_one(k), _near_one(other)
    value = equations.hsic(Dense(a), Dense(b), debiased=debiased)
    return jnp.where(finite_a & finite_b, value / scale_a / scale_b, jnp.nan)


@compiled(2)
def _deconfound(k: Checked, k0: Checked, intercept: bool) -> Float[Array, "n n"]:
    (a, scale, finite), (b, _, finite0) = _near_one(k), _near_one(k0)
    fitted = Dense(subtract_mean(a) if intercept else a), Dense(regressor(b, intercept))
    return jnp.where(finite & finite0, densify(equations.residual(*fitted)) / scale, jnp.nan)


@partial(jax.jit, static_argnums=(1, 2))
def _project_psd(m: Checked, rescale: bool, solver: Solver) -> Float[Array, "n n"]:
    def project(m: Checked) -> Float[Array, "n n"]:
        a, scale, finite = _near_one(m)
        positive = equations.positive_part((a + a.T) / 2, solver, rank=len(a))
        if rescale:
            positive *= equations.rho(a, positive) ** 2
        return jnp.where(finite, positive / scale, jnp.nan)

    return on_automatic_axes(project, m, spec=jax.typeof(m).sharding.spec)
