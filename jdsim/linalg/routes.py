"""The choice between ways to one answer, and every constant that it rests on."""

import math
import os
from typing import Literal, NamedTuple

from jdsim.linalg.devices import current_device

Method = Literal["auto", "eigh", "lowrank", "polynomial"]
# What finds a PSD part. "auto" leaves that to the platform that a program is lowered for.
Solver = Literal["eigh", "iteration", "polynomial", "auto"]


class Platform(NamedTuple):
    """What work costs on one kind of device. The defaults were measured on two CPU cores."""

    is_measured: bool
    # Whether the device is the host itself: it shares its memory, and gains little from batches.
    is_host: bool = True
    # Up to this size products beat an eigh. They also batch, and leave no LAPACK threads spinning.
    max_polynomial_rows: float = 128
    max_eigh: float = math.inf
    # A larger eigh takes so long to compile that factors are projected by products instead.
    max_quick_eigh: float = math.inf
    # Iterating finds p eigenpairs sooner than one eigh of at least this size, and this many p.
    min_iterated_size: int = 512
    min_iterated_ratio: int = 5
    # Operations a second in the products of a sweep, for the notice before a long one.
    product_rate: float = 1e11
    # Compiling for one more width takes as long as this many of them.
    compile_operations: float = 1e11
    # A batch of larger n×n arrays spends more on getting fresh memory than it saves in calls.
    max_batched_rows: float = 600
    # A multiply-add takes this many times as long in a table's tiles as in one large product.
    tile_slowdown: float = 1.3
    # Moving one entry of a matrix takes as long as about this many terms of a product.
    products_per_gather: int = 128
    # And sending one to another device as long as this many.
    products_per_send: int = 50
    # Up to this width, building a matrix anew is as fast as picking its entries from a stored one.
    max_rebuilt_width: int = 32
    # Moments of up to this size take less time to score than to compile for.
    max_padded_moments: int = 768


_ACCELERATOR = Platform(
    is_measured=False,
    is_host=False,
    product_rate=1e13,
    products_per_send=200,
    # An accelerator's eigh is slow, and cannot be sharded.
    max_polynomial_rows=math.inf,
    max_batched_rows=math.inf,
)
PLATFORMS = {
    "cpu": Platform(is_measured=True),
    # cuSOLVER is reported to fail on larger matrices.
    "gpu": _ACCELERATOR._replace(max_eigh=25_000),
    "tpu": _ACCELERATOR._replace(max_quick_eigh=256),
}

# Read once, since compiled programs keep the routes that they were traced with.
_CHOSEN = os.environ.get("JDSIM_ROUTES")
if _CHOSEN and _CHOSEN not in PLATFORMS:
    raise ValueError(f"JDSIM_ROUTES is {_CHOSEN!r}, but must be one of {', '.join(PLATFORMS)}.")


def platform(name: str | None = None) -> Platform:
    """The row of that name, or of the device that holds the data. JDSIM_ROUTES overrides both."""
    return PLATFORMS.get(_CHOSEN or name or current_device().platform, _ACCELERATOR)


class Route(NamedTuple):
    """How a layer's Gram is deconfounded."""

    # Whether it stays a factor, with no n×n array.
    is_factored: bool
    # None where nothing is projected.
    solver: Solver | None


def choose(n: int, p: int, p0: int, *, method: Method, psd: bool, is_linear: bool = True) -> Route:
    """The route for n rows of a layer p wide, and of inputs p0 wide."""
    costs = platform()
    # The size of the residual in a basis of the inputs and the layer.
    size = n if p0 >= n else p + p0
    iterates = size >= max(costs.min_iterated_ratio * p, costs.min_iterated_size)

    is_factored = is_linear and p < n and (psd or p0 < n)
    if method != "auto":
        is_factored &= method == "lowrank"
    elif psd and min(n, size) > costs.max_eigh:
        is_factored = False
    elif p + p0 >= n:
        # Factors then gain only by iterating, after one eigh of the inputs that all layers share.
        is_factored &= psd and n >= max(costs.min_iterated_ratio * p, costs.min_iterated_size)
    if is_factored and psd and method == "auto" and size > costs.max_quick_eigh:
        return Route(True, "polynomial")
    if is_factored:
        return Route(True, ("iteration" if iterates else "eigh") if psd else None)

    solver: Solver = "eigh" if method == "lowrank" else method
    return Route(False, solver if psd else None)
