"""Every choice that `method="auto"` makes. Routes change the cost, never the answer."""

from functools import partial
from typing import Literal

import jax
from jaxtyping import Array, Float

from jdsim.linalg import psd_eigh, psd_polynomial
from jdsim.linalg.devices import current_device

Method = Literal["auto", "eigh", "lowrank", "polynomial"]

# cuSOLVER is reported to fail on larger matrices.
MAX_GPU_EIGH = 25_000
# On two CPU cores, one eigh of size n takes about this times n³.
_EIGH_SECONDS = 1.2e-10


def dense_seconds(n: int) -> float:
    """Roughly what the dense route costs for one layer, to weigh against compiling another."""
    return _EIGH_SECONDS * n**3


def worth_iterating(size: int, p: int) -> bool:
    """Whether a few O(size·p²) rounds find the top p eigenpairs sooner than one O(size³) eigh."""
    return size >= max(5 * p, 512)


def stays_factored(method: Method, n: int, p: int, p0: int, *, psd: bool) -> bool:
    """Whether linear dCKA works on factors, given the widths p of a layer and p0 of the inputs.

    The result's form must be known while tracing, so shapes decide, with the default backend.
    """
    if p >= n or (p0 >= n and not psd):
        return False
    if method != "auto":
        return method == "lowrank"
    if psd and min(n, p + p0) > MAX_GPU_EIGH and current_device().platform == "gpu":
        return False
    # Dense costs O(n³). Factors cost O(n(p + p0)²), or the inputs' eigh, shared by all layers.
    return p + p0 < n or (psd and worth_iterating(n, p))


def project_dense(a: Float[Array, "n n"], method: Method, rank: int) -> Float[Array, "n n"]:
    """The PSD part of a symmetric matrix with at most `rank` positive eigenvalues."""
    by_eigh = partial(psd_eigh.project, rank=rank)
    if method == "polynomial":
        return psd_polynomial.project(a)
    if method == "auto":
        # Thirty products lose to LAPACK, but an accelerator's eigh is slow and cannot be sharded.
        return jax.lax.platform_dependent(a, cpu=by_eigh, default=psd_polynomial.project)
    return by_eigh(a)
