"""Fold an n×n matrix into a short vector, so that dot products estimate ⟨A, B⟩ without bias.

The rows of its factor are shuffled, given random signs, cut into T tiles of b rows, and mixed
across the tiles by a Hadamard matrix. The vector holds the T Grams of b×b. That takes about 2npb
operations for a factor of n×p, and the vector's length is about n² / 2T. One tile is exact.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jdsim.linalg.centering import row_effects
from jdsim.linalg.distances import fold_triangle
from jdsim.linalg.forms import Dense, Form, diagonal
from jdsim.linalg.normalize import Mask, count_rows, keep_rows
from jdsim.linalg.products import matmul, row_products
from jdsim.linalg.routes import platform
from jdsim.linalg.stacks import window

Vector = Float[Array, "rows columns"]

_MIN_TILE_ROWS = 8
# A larger Hadamard matrix is a Kronecker product of ones up to this size, applied in turn.
_MAX_HADAMARD_BITS = 6
# A CPU mixes about this many entries at once. Fresh memory for more costs as much as the products.
_BLOCK_ENTRIES = 3_300_000


class Tiling(NamedTuple):
    """A seeded way to deal n rows out to tiles of an even height, with places to spare."""

    n: int
    tiles: int
    seed: int

    @classmethod
    def of(cls, n: int, length: float, seed: int) -> "Tiling":
        """The most tiles, a power of two, whose pairs of rows number at least `length`."""
        most = min(n * n / (2 * length), n / _MIN_TILE_ROWS)
        return cls(n, 2 ** int(math.log2(max(most, 1))), seed)

    @property
    def height(self) -> int:
        return 2 * math.ceil(self.n / self.tiles / 2)

    @property
    def length(self) -> int:
        """The size of a folded matrix."""
        return self.tiles * self.height * (self.height + 3) // 2


@functools.lru_cache(maxsize=8)
def _rows_and_signs(tiling: Tiling) -> tuple[Int[np.ndarray, " m"], Float[np.ndarray, " m"]]:
    """The row in each place, and its sign, which is 0 for a spare place."""
    # Stored vectors must meet new ones, and only this generator's stream never changes.
    random = np.random.RandomState(tiling.seed)
    order = random.permutation(tiling.tiles * tiling.height).astype(np.int32)
    signs = np.where(order < tiling.n, 2 * random.randint(2, size=len(order)) - 1, 0)
    return np.minimum(order, tiling.n - 1), signs.astype(np.float32)


def _hadamard(bits: int) -> Float[np.ndarray, "size size"]:
    return functools.reduce(
        np.kron, [np.array([[1, 1], [1, -1]], "f")] * bits, np.ones((1, 1), "f")
    )


def _mixed(columns: Float[Array, "n p"], tiling: Tiling) -> Float[Array, "tiles height p"]:
    """Each tile as a sum of all tiles with the signs of one row of the Hadamard matrix."""
    rows, signs = _rows_and_signs(tiling)
    mixed = columns.at[rows].get(mode="promise_in_bounds") * signs[:, None]
    bits, done = tiling.tiles.bit_length() - 1, 0
    for stages_left in range(math.ceil(bits / _MAX_HADAMARD_BITS), 0, -1):
        step = (bits - done) // stages_left
        parts = mixed.reshape(2**done, 2**step, -1)
        mixed = matmul(jnp.broadcast_to(_hadamard(step), (2**done, 2**step, 2**step)), parts)
        done += step
    return mixed.reshape(tiling.tiles, tiling.height, -1)


def _mixed_grams(
    left: Float[Array, "n p"], right: Float[Array, "n p"], tiling: Tiling
) -> Float[Array, "tiles height height"]:
    """The product of both sides' mixed tiles, summed over blocks of their columns."""
    width = left.shape[1]
    count = math.ceil(left.size / _BLOCK_ENTRIES) if platform().is_host else 1
    size = math.ceil(width / count)

    def of_block(cut: Callable[[Array], Array]) -> Float[Array, "tiles height height"]:
        mixed = _mixed(cut(left), tiling)
        return row_products(mixed, mixed if right is left else _mixed(cut(right), tiling))

    def add(index: Int[Array, ""], total: Array) -> Float[Array, "tiles height height"]:
        start, _, is_new = window(index * size, size, width)
        take = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        return total + of_block(lambda x: jnp.where(is_new, take(x, axis=1), 0))

    if count <= 1:
        return of_block(lambda x: x)
    zeros = jnp.zeros_like(left, shape=(tiling.tiles, tiling.height, tiling.height))
    return jax.lax.fori_loop(0, math.ceil(width / size), add, zeros)


def fold(form: Form, tiling: Tiling, mask: Mask = None, *, u_centered: bool = False) -> Vector:
    """The vector of a matrix that is zero outside the mask, or of that matrix U-centred.

    It is linear in the matrix. It comes as a rectangle, which has rows to sum by.
    """
    if isinstance(form, Dense):
        left, right = form.matrix, jnp.eye(tiling.n, dtype=form.matrix.dtype)
    else:
        left, right = form.columns
    grams, own = _mixed_grams(left, right, tiling), diagonal(form)
    if u_centered:
        # That takes e1ᵀ + 1eᵀ from the matrix, for a vector of row effects e, and its diagonal.
        sums = matmul(left, right.sum(0)) - own
        effects = row_effects(sums, jnp.maximum(count_rows(left, mask), 3))
        both = _mixed(keep_rows(jnp.stack([effects, jnp.ones_like(own)], 1), mask), tiling)
        e, ones = both[:, :, None, 0], both[:, :, None, 1]
        grams, own = grams - e * ones.mT - ones * e.mT, jnp.zeros_like(own)

    # The matrix's own diagonal adds the same to every tile's, so the mean takes it out.
    diagonals = jnp.diagonal(grams, axis1=1, axis2=2)
    parts = (
        jax.vmap(fold_triangle)(grams) * math.sqrt(2 / tiling.tiles),
        (diagonals - diagonals.mean(0)) / math.sqrt(tiling.tiles),
        jnp.pad(own, (0, diagonals.size - tiling.n)),
    )
    return jnp.hstack([part.reshape(diagonals.size // 2, -1) for part in parts])


def sample_tiles(x: Float[Array, "n p"], tiles: int, seed: int) -> Float[Array, "tiles height p"]:
    """The rows in a seeded order, as tiles. A few rows come twice, to fill the last ones."""
    order = np.random.RandomState(seed).permutation(len(x)).astype(np.int32)
    return x[np.resize(order, (tiles, math.ceil(len(x) / tiles)))]
