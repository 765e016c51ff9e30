"""Fold an n×n matrix into a short vector, so that dot products estimate ⟨A, B⟩ without bias.

The rows of its factor get random signs and are mixed in small groups by a Hadamard matrix, which
spreads a few large entries over many. They are then shuffled, cut into T tiles of b rows, and mixed
across the tiles. The vector holds the T Grams of b×b. That takes about 2npb operations for a factor
of n×p, and the vector's length is about n² / 2T. One tile is exact.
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
    # How many rows are mixed before they are dealt out.
    group: int
    seed: int

    @classmethod
    def of(cls, n: int, length: float, seed: int) -> "Tiling":
        """The most tiles, a power of two, whose pairs of rows number at least `length`."""
        most = min(n * n / (2 * length), n / _MIN_TILE_ROWS)
        tiles = 2 ** int(math.log2(max(most, 1)))
        # One entry becomes group² small ones, so that two which collide move a score by less than
        # its standard error.
        group = 2 ** math.ceil(math.log2(2 * length**0.25)) if tiles > 1 else 1
        return cls(n, tiles, group, seed)

    @property
    def rows(self) -> int:
        """Those of the whole groups."""
        return self.group * math.ceil(self.n / self.group)

    @property
    def height(self) -> int:
        return 2 * math.ceil(self.rows / self.tiles / 2)

    @property
    def length(self) -> int:
        """The size of a folded matrix."""
        return self.tiles * self.height * (self.height + 4) // 2


class _Deal(NamedTuple):
    """Spare rows and places have the sign 0."""

    row_signs: Float[np.ndarray, " rows"]
    # The row in each place, and that place's sign.
    order: Int[np.ndarray, " places"]
    signs: Float[np.ndarray, " places"]


@functools.lru_cache(maxsize=8)
def _deal(tiling: Tiling) -> _Deal:
    # Stored vectors must meet new ones, and only this generator's stream never changes.
    random = np.random.RandomState(tiling.seed)
    order = random.permutation(tiling.tiles * tiling.height).astype(np.int32)
    row_signs, signs = (2 * random.randint(2, size=(2, len(order))) - 1).astype(np.float32)
    row_signs[tiling.n :] = 0
    return _Deal(row_signs[: tiling.rows], order, signs * (order < tiling.rows))


def _hadamard(size: int, stack: Float[Array, "m ..."]) -> Float[Array, "size part"]:
    """Each of `size` equal parts as a sum of all, with the signs of a row of Hadamard's matrix."""
    bits, done = size.bit_length() - 1, 0
    for stages_left in range(math.ceil(bits / _MAX_HADAMARD_BITS), 0, -1):
        step = (bits - done) // stages_left
        signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], "f")] * step)
        parts = stack.reshape(2**done, 2**step, -1)
        stack = matmul(jnp.broadcast_to(signs, (2**done, *signs.shape)), parts)
        done += step
    return stack.reshape(size, -1)


def _signed(
    columns: Float[Array, "n p"], order: Int[np.ndarray, " m"], signs: Float[np.ndarray, " m"]
) -> Float[Array, "m p"]:
    return columns.at[order % len(columns)].get(mode="promise_in_bounds") * signs[:, None]


def _mixed(
    columns: Float[Array, "n p"], tiling: Tiling
) -> tuple[Float[Array, "rows p"], Float[Array, "tiles height p"]]:
    """The rows once they are mixed in groups, and once they are also mixed across the tiles."""
    row_signs, order, signs = _deal(tiling)
    signed = _signed(columns, np.arange(tiling.rows), row_signs / math.sqrt(tiling.group))
    spread = _hadamard(tiling.group, signed).reshape(signed.shape)
    dealt = _signed(spread, order, signs)
    return spread, _hadamard(tiling.tiles, dealt).reshape(tiling.tiles, tiling.height, -1)


class _Folded(NamedTuple):
    grams: Float[Array, "tiles height height"]
    # That of the matrix whose rows and columns are mixed in groups.
    diagonal: Float[Array, " rows"]


def _of_product(left: Float[Array, "n p"], right: Float[Array, "n p"], tiling: Tiling) -> _Folded:
    """Of `left @ right.T`, summed over blocks of their columns."""
    width = left.shape[1]
    count = math.ceil(left.size / _BLOCK_ENTRIES) if platform().is_host else 1
    size = math.ceil(width / count)

    def of_block(cut: Callable[[Array], Array]) -> _Folded:
        rows, tiles = _mixed(cut(left), tiling)
        other_rows, other_tiles = (rows, tiles) if right is left else _mixed(cut(right), tiling)
        return _Folded(row_products(tiles, other_tiles), jnp.sum(rows * other_rows, axis=1))

    def add(index: Int[Array, ""], total: _Folded) -> _Folded:
        start, _, is_new = window(index * size, size, width)
        take = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        block = of_block(lambda x: jnp.where(is_new, take(x, axis=1), 0))
        return jax.tree.map(jnp.add, total, block)

    if count <= 1:
        return of_block(lambda x: x)
    shapes = (tiling.tiles, tiling.height, tiling.height), tiling.rows
    zeros = _Folded(*(jnp.zeros_like(left, shape=shape) for shape in shapes))
    return jax.lax.fori_loop(0, math.ceil(width / size), add, zeros)


def _of_diagonal(entries: Float[Array, " n"], tiling: Tiling) -> _Folded:
    """Of a diagonal matrix, which mixing turns into one small block for each group.

    The product of rows i and j of Hadamard's matrix is its row i ^ j. So that is the sum which an
    entry of a block holds, and the place to which it goes from tiles i and j.
    """
    (_, order, signs), group, height = _deal(tiling), tiling.group, tiling.height
    places = np.argsort(order)[: tiling.rows].astype(np.int32).reshape(group, -1)
    # Or the compiler would spend long on working out constants.
    places, signs = jax.lax.optimization_barrier((places, signs[places]))
    sums = _hadamard(group, jnp.pad(entries, (0, tiling.rows - tiling.n))) / group
    blocks = sums[np.bitwise_xor.outer(*[np.arange(group)] * 2)] * signs[:, None] * signs
    tile, row = jnp.divmod(places, height)
    targets = ((tile[:, None] ^ tile) * height + row[:, None]) * height + row
    added = jnp.zeros_like(sums, shape=tiling.tiles * height**2).at[targets].add(blocks)
    grams = _hadamard(tiling.tiles, added).reshape(-1, height, height)
    return _Folded(grams, jnp.tile(sums[0], group))


def fold(form: Form, tiling: Tiling, mask: Mask = None, *, u_centered: bool = False) -> Vector:
    """The vector of a matrix that is zero outside the mask, or of that matrix U-centred.

    It is linear in the matrix. It comes as a rectangle, which has rows to sum by.
    """
    if isinstance(form, Dense):
        left, right = form.matrix, jnp.eye(tiling.n, dtype=form.matrix.dtype)
    else:
        left, right = form.columns
    grams, own = folded = _of_product(left, right, tiling)
    if u_centered:
        # That takes e1ᵀ + 1eᵀ from the matrix, for a vector of row effects e, and its diagonal.
        sums = matmul(left, right.sum(0)) - diagonal(form)
        effects = row_effects(sums, jnp.maximum(count_rows(left, mask), 3))
        both = keep_rows(jnp.stack([effects, jnp.ones_like(effects)], 1), mask)
        removed = (
            _of_product(both, both[:, ::-1], tiling),
            _of_diagonal(diagonal(form) - 2 * both[:, 0], tiling),
        )
        grams, own = jax.tree.map(lambda whole, a, b: whole - a - b, folded, *removed)

    # The diagonal, which is kept exactly, adds the same to every tile's. The mean takes it out.
    diagonals = jnp.diagonal(grams, axis1=1, axis2=2)
    parts = (
        jax.vmap(fold_triangle)(grams) * math.sqrt(2 / tiling.tiles),
        (diagonals - diagonals.mean(0)) / math.sqrt(tiling.tiles),
        # Vectors from jdsim 0.2 are folded otherwise. More zeros give these another length.
        jnp.pad(own, (0, 3 * diagonals.size // 2 - tiling.rows)),
    )
    return jnp.hstack([part.reshape(diagonals.size // 2, -1) for part in parts])


def sample_tiles(x: Float[Array, "n p"], tiles: int, seed: int) -> Float[Array, "tiles height p"]:
    """The rows in a seeded order, as tiles. A few rows come twice, to fill the last ones."""
    order = np.random.RandomState(seed).permutation(len(x)).astype(np.int32)
    return x[np.resize(order, (tiles, math.ceil(len(x) / tiles)))]
