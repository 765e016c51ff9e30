"""The inner product of each of M matrices with each of N, summed in the cheaper of two orders.

For factors A and B, ⟨AAᵀ, BBᵀ⟩ is ‖AᵀB‖². That sums by **pairs**, in MNnp² multiply-adds. By
**tiles**, each layer forms one small square of its n×n matrix, the squares of both sides are
multiplied as flat vectors, and the next square follows: (M + N)n²p/2 + MNn²/2 in all.

A side is a list of stacks, so that its layers may have any widths, and be dense or factors.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jdsim.linalg.forms import Dense, Factor, Form, diagonal, off_diagonal_inner
from jdsim.linalg.guards import Sum, with_gradient_of
from jdsim.linalg.products import outer, row_products
from jdsim.linalg.routes import platform
from jdsim.linalg.sharding import deal_columns, pass_round
from jdsim.linalg.stacks import cell_table, window

Order = Literal["pairs", "tiles"]
Table = Float[Array, "M N"]

# Smaller tiles multiply more slowly, and larger ones waste more work below the diagonal.
_TILE_ROWS = 340
# Dense matrices alone are cut into runs of rows with about this many entries, quick to copy.
_RUN_ENTRIES = 2**13
# An accelerator multiplies many such runs at once, so that all take this many steps.
_BATCHED_STEPS = 8
# The share of a symmetric product that `outer` computes.
_MIRRORED_SHARE = 5 / 8


def inner_table(
    left: list[Form], right: list[Form] | None, axis: str | None = None, order: Order | None = None
) -> Table:
    """The table of `left` against `right`, or without `right` against itself.

    Inside `shard_map`, each device along `axis` passes its own layers of both sides. It gets the
    rows of its own `left`, against the `right` of every device in turn.
    """
    if not _width(left + (right or [])):
        return _of_dense(left, right, axis)
    order = order or cheaper_order(left, right, _device_count(axis))
    table = (_by_pairs if order == "pairs" else _by_tiles)(left, right, axis)
    a, b = _removed(left), _removed(right or left)
    if a is None or b is None:
        return table
    return table - pass_round(lambda b, _: row_products(a, b), b, axis)


def cheaper_order(left: list[Form], right: list[Form] | None, devices: int = 1) -> Order:
    costs, rates = multiply_adds(left, right, devices), platform()
    costs["tiles"] *= rates.tile_slowdown
    sent = numbers_sent(left, right, devices)
    return min(costs, key=lambda order: costs[order] + rates.products_per_send * sent[order])


def numbers_sent(left: list[Form], right: list[Form] | None, devices: int) -> dict[Order, float]:
    """What each order sends from one device: factors round a ring, or each tile dealt out once."""
    stacks = left + (right or [])
    n, size, corners = _tiling(stacks)
    by_tiles = len(corners) * size**2 * _count(stacks) * (devices - 1) / devices
    return {"pairs": n * _width(right or left) * devices * (devices > 1), "tiles": by_tiles}


def multiply_adds(
    left: list[Form], right: list[Form] | None, devices: int = 1
) -> dict[Order, float]:
    """What each order computes on one device. A dense matrix among the factors needs tiles."""
    stacks, others = left + (right or []), right or left
    n, size, corners = _tiling(stacks)
    by_tiles = len(corners) * size**2 * (_width(stacks) + _count(left) * _count(others) * devices)
    if any(isinstance(stack, Dense) for stack in stacks):
        return {"pairs": math.inf, "tiles": by_tiles}
    is_indefinite = cast(Factor, left[0]).right is not None
    share = 2 if is_indefinite else _MIRRORED_SHARE if right is None and devices == 1 else 1
    by_pairs = share * n * _width(left) * _width(others) * devices
    return {"pairs": by_pairs, "tiles": by_tiles}


def _device_count(axis: str | None) -> int:
    return 1 if axis is None else jax.lax.axis_size(axis)


def _entries(stack: Form) -> Float[Array, "m rows columns"]:
    return stack.matrix if isinstance(stack, Dense) else stack.left


def _take(stack: Array, start: Int[Array, ""], size: int) -> Float[Array, "m size ..."]:
    return jax.lax.dynamic_slice_in_dim(stack, start, size, 1, allow_negative_indices=False)


def _count(stacks: list[Form]) -> int:
    return sum(len(_entries(stack)) for stack in stacks)


def _width(stacks: list[Form]) -> int:
    """The columns of all factors together."""
    return sum(len(s.left) * s.left.shape[2] for s in stacks if isinstance(s, Factor))


def _removed(stacks: list[Form]) -> Float[Array, "M n"] | None:
    """What U-centring takes from each factor. A dense matrix has lost it already."""
    parts = [getattr(stack, "removed", None) for stack in stacks]
    if all(part is None for part in parts):
        return None
    pairs = zip(parts, map(_entries, stacks), strict=True)
    return jnp.concatenate([jnp.zeros_like(x[..., 0]) if r is None else r for r, x in pairs])


def _sum_of_products(
    cut: Callable[[Form, Array], Float[Array, "m entries"]],
    places: np.ndarray,
    weights: Float[np.ndarray, " places"],
    left: list[Form],
    right: list[Form] | None,
    axis: str | None,
    multiply: Callable[[Array, Array], Table] = row_products,
) -> Table:
    """At each place, cut a piece from every matrix, and multiply those of the two sides.

    Each device along `axis` sums its share of the entries for all cells. The sums meet at the end.
    """

    def pieces(side: list[Form], place: Array) -> Float[Array, "layers entries"]:
        return deal_columns(jnp.concatenate([cut(stack, place) for stack in side]), axis)

    # A gradient cuts each piece again, as keeping them all would take every n×n matrix.
    @jax.checkpoint
    def at(place: Array) -> Table:
        a = pieces(left, place)
        return multiply(a, a if right is None else pieces(right, place))

    def add(total: Sum, step: tuple[Array, Array]) -> tuple[Sum, None]:
        return total.plus(step[1] * at(step[0])), None

    # Under `shard_map`, zeros made from the data are known to differ between devices as it does.
    sample = sum((_entries(s)[0, 0, 0] for s in left + (right or [])), start=np.float32(0))
    shape = [_count(side) * _device_count(axis) for side in (left, right or left)]
    steps = jnp.asarray(places), jnp.asarray(weights, jnp.float32)
    table = jax.lax.scan(add, Sum.of(jnp.zeros_like(sample, shape=shape)), steps)[0].total()
    return table if axis is None else jax.lax.psum_scatter(table, axis, tiled=True)


def _in_short_runs(a: Float[Array, "M entries"], b: Float[Array, "N entries"]) -> Table:
    """One batched product, since a single long float32 sum would drift."""

    def runs(x: Float[Array, "m entries"]) -> Float[Array, "runs m run"]:
        size = min(x.shape[1], _RUN_ENTRIES)
        padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size)))
        return padded.reshape(len(x), -1, size).swapaxes(0, 1)

    return row_products(runs(a), runs(b)).sum(0)


def _of_dense(left: list[Form], right: list[Form] | None, axis: str | None) -> Table:
    """Dense matrices need no forming, and may be folded triangles. So they are read in order."""

    def runs(start: int, stop: int, height: int, a: list[Form], b: list[Form] | None) -> Table:
        def cut(stack: Form, top: Int[Array, ""]) -> Float[Array, "m entries"]:
            run = _take(_entries(stack), top, height)
            if rows == columns:
                run = _off_diagonal(run, top + jnp.arange(height), jnp.arange(columns))
            return run.reshape(len(run), -1)

        tops = np.arange(start, stop, height)
        return _sum_of_products(cut, tops, np.ones(len(tops)), a, b, axis, multiply)

    _, rows, columns = _entries(left[0]).shape
    height, multiply = min(rows, math.ceil(_RUN_ENTRIES / columns)), row_products
    if not platform().is_host:
        height, multiply = max(height, rows // _BATCHED_STEPS), _in_short_runs
    a, b = jax.lax.stop_gradient((left, right))
    whole = rows - rows % height
    table = runs(0, whole, height, a, b)
    table += runs(whole, rows, rows - whole, a, b) if whole < rows else 0
    # One run of all rows would drift, but its gradient is a single product.
    table = with_gradient_of(table, runs(0, rows, rows, left, right))
    return table + _of_diagonals(left, right, axis) if rows == columns else table


def _off_diagonal(
    piece: Float[Array, "m i j"], rows: Int[Array, " i"], columns: Int[Array, " j"]
) -> Float[Array, "m i j"]:
    """Diagonals are summed apart: after a huge row's entry, a sum would round the others away."""
    return jnp.where(rows[:, None] == columns, 0, piece)


def _of_diagonals(left: list[Form], right: list[Form] | None, axis: str | None) -> Table:
    def of_stack(stack: Form) -> Float[Array, "m n"]:
        entries = jax.vmap(diagonal)(stack)
        return entries if getattr(stack, "removed", None) is None else jnp.zeros_like(entries)

    a, b = (jnp.concatenate(list(map(of_stack, side))) for side in (left, right or left))
    return pass_round(lambda b, _: row_products(a, b), b, axis)


def _tiling(stacks: list[Form]) -> tuple[int, int, Int[np.ndarray, "tiles 2"]]:
    """n, the size of a tile, and the corners of the tiles that cover the upper triangle."""
    n = _entries(stacks[0]).shape[1]
    # Tiles of half a layer's size keep the scratch memory under that of the layers.
    fitting = math.isqrt(sum(_entries(stack).size for stack in stacks) // (2 * _count(stacks)))
    count = math.ceil(n / max(1, min(fitting, _TILE_ROWS)))
    size = math.ceil(n / count)
    return n, size, size * np.transpose(np.triu_indices(count))


def _by_tiles(left: list[Form], right: list[Form] | None, axis: str | None) -> Table:
    n, size, corners = _tiling(left + (right or []))

    def only(new: Array, x: Array) -> Array:
        return jnp.where(new, x, 0) if n % size else x

    def cut(stack: Form, corner: Int[Array, " 2"]) -> Float[Array, "m entries"]:
        (top, rows, new_rows), (start, columns, new_columns) = (window(c, size, n) for c in corner)
        if isinstance(stack, Dense):
            shape = len(stack.matrix), size, size
            tile = jax.lax.dynamic_slice(stack.matrix, (0 * top, top, start), shape)
            tile = only(new_rows[:, None] & new_columns, tile)
        else:
            down, across = stack.columns
            tile = row_products(
                only(new_rows[:, None], _take(down, top, size)),
                only(new_columns[:, None], _take(across, start, size)),
            )
        return _off_diagonal(tile, rows, columns).reshape(len(tile), -1)

    # A tile above the diagonal stands for its mirror image too.
    weights = np.where(corners[:, 0] < corners[:, 1], 2, 1)
    table = _sum_of_products(cut, corners, weights, left, right, axis)
    return table + _of_diagonals(left, right, axis)


@jax.tree_util.register_static
class _Widths(tuple[tuple[int, int], ...]):
    """The number of layers and their width, for each stack of a side."""

    def sum_layers(self, values: Float[Array, "... P"]) -> Float[Array, "... M"]:
        """From one number for each column to their sum for each layer."""
        parts = jnp.split(values, np.cumsum([count * p for count, p in self])[:-1], axis=-1)
        pairs = zip(parts, self, strict=True)
        return jnp.concatenate([v.reshape(*v.shape[:-1], *shape).sum(-1) for v, shape in pairs], -1)

    @property
    def each(self) -> Int[np.ndarray, " M"]:
        return np.array([p for count, p in self for _ in range(count)])


class _Columns(NamedTuple):
    """The factors of a side next to each other. U-centred ones have the last two fields too."""

    left: Float[Array, "n P"]
    right: Float[Array, "n P"] | None
    widths: _Widths
    diagonals: Float[Array, "M n"] | None = None
    spiky: Bool[Array, " M"] | None = None

    @classmethod
    def of(cls, stacks: list[Factor]) -> "_Columns":
        def beside(parts: list[Array]) -> Float[Array, "n P"]:
            return jnp.hstack([x.swapaxes(0, 1).reshape(x.shape[1], -1) for x in parts])

        columns = cls(
            beside([s.left for s in stacks]),
            None if stacks[0].right is None else beside([s.columns[1] for s in stacks]),
            _Widths((len(s.left), s.left.shape[2]) for s in stacks),
        )
        if stacks[0].spiky is None:
            return columns
        diagonals = jnp.concatenate([jax.vmap(diagonal)(s) for s in stacks])
        spiky = jnp.concatenate([cast(Array, s.spiky) for s in stacks])
        return columns._replace(diagonals=diagonals, spiky=spiky)

    def layer(self, index: Int[Array, ""]) -> Factor:
        """One layer's factor, filled up with zeros to the largest width."""
        widths = self.widths.each
        start, width = (jnp.asarray(a)[index] for a in (widths.cumsum() - widths, widths))
        moved, places, is_own = window(start, int(widths.max()), self.left.shape[1])

        def take(columns: Float[Array, "n P"]) -> Float[Array, "n widest"]:
            taken = _take(columns, moved, len(places))
            return jnp.where(is_own & (places < start + width), taken, 0)

        return Factor(*jax.tree.map(take, (self.left, self.right)))


def _by_pairs(left: list[Form], right: list[Form] | None, axis: str | None) -> Table:
    a = _Columns.of(cast(list[Factor], left))
    b = a if right is None else _Columns.of(cast(list[Factor], right))
    return pass_round(lambda b, _: _of_columns(a, b), b, axis)


def _of_columns(a: _Columns, b: _Columns) -> Table:
    def of_part(left: Float[Array, "n P"], right: Float[Array, "n P"] | None) -> Array:
        if right is not None and b.right is not None:
            terms = row_products(right.T, b.left.T) * row_products(left.T, b.right.T)
        elif left is b.left:
            terms = outer(left.T) ** 2
        else:
            terms = row_products(left.T, b.left.T) ** 2
        return b.widths.sum_layers(terms)

    table = a.widths.sum_layers(_in_parts(of_part, a.left, a.right).T).T
    if a.diagonals is None or b.diagonals is None or a.spiky is None or b.spiky is None:
        return table

    # U-centring drops the diagonals. Where subtracting them would cancel, the cell is summed anew.
    quick, spiky = table - row_products(a.diagonals, b.diagonals), a.spiky[:, None] | b.spiky
    cell = jax.checkpoint(lambda i, j: off_diagonal_inner(a.layer(i), b.layer(j)))

    def carefully() -> Table:
        rows, columns = map(jnp.arange, spiky.shape)
        return jnp.where(spiky, cell_table(cell, rows, columns, spiky), quick)

    return jax.lax.cond(spiky.any(), carefully, lambda: quick)


def _in_parts(function: Callable, left: Float[Array, "n P"], right: Array | None) -> Array:
    """`function` of at most n columns at a time, so that no product outgrows the data."""
    n, columns = left.shape
    count = math.ceil(columns / n)
    if count == 1:
        return function(left, right)

    def parts(x: Float[Array, "n P"]) -> Float[Array, "count n part"]:
        return jnp.pad(x, ((0, 0), (0, -columns % count))).reshape(n, count, -1).swapaxes(0, 1)

    done = jax.lax.map(lambda part: function(*part), jax.tree.map(parts, (left, right)))
    return done.reshape(-1, done.shape[2])[:columns]
