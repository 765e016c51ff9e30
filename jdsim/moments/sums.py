"""Centred moments of several arrays with the same rows, which merge exactly across batches."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.linalg.guards import Sum, divide_or_zero
from jdsim.linalg.normalize import Mask, anchor_row, count_rows, keep_rows, scale_for, spread
from jdsim.linalg.products import matmul, outer

Pair = tuple[int, int]


class Columns(NamedTuple):
    """One array's units: it is held as (x - anchor) / 2, times the scale for `extent`."""

    anchor: Float[Array, " p"]
    extent: Float[Array, ""]
    mean: Sum


class Moments(NamedTuple):
    """NaN or inf in an array stays in its own mean and blocks."""

    rows: Sum
    columns: tuple[Columns, ...]
    blocks: dict[Pair, Sum]


def empty(widths: Sequence[int], pairs: Sequence[Pair], dtype: jnp.dtype) -> Moments:
    def zeros(*shape: int) -> Sum:
        # NumPy's, as JAX would compile a program for each shape.
        return Sum(*jax.device_put((np.zeros(shape, dtype), np.zeros(shape, dtype))))

    columns = tuple(Columns(zeros(p).value, zeros().value, zeros(p)) for p in widths)
    return Moments(zeros(), columns, {(i, j): zeros(widths[i], widths[j]) for i, j in pairs})


def summarize(arrays: Sequence[Float[Array, "n _"]], pairs: Sequence[Pair], mask: Mask) -> Moments:
    rows = count_rows(arrays[0], mask)
    columns, centered = [], []
    for x in arrays:
        anchor, extent = (jnp.where(rows > 0, a, 0) for a in (anchor_row(x, mask), spread(x, mask)))
        shifted = keep_rows(x / 2 - anchor / 2, mask) * scale_for(extent)
        mean = divide_or_zero(shifted.sum(0), rows)
        columns.append(Columns(anchor, extent, Sum.of(mean)))
        centered.append(keep_rows(shifted - mean, mask).T)
    blocks = {
        (i, j): Sum.of(outer(centered[i]) if i == j else matmul(centered[i], centered[j].T))
        for i, j in pairs
    }
    return Moments(Sum.of(rows), tuple(columns), blocks)


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of rows together (Chan, Golub and LeVeque, 1979)."""
    rows_a, rows_b, rows = a.rows.total(), b.rows.total(), a.rows.plus(b.rows.total())
    share = divide_or_zero(rows_b, rows.total())
    columns, gaps, ratios = [], [], []
    for first, second in zip(a.columns, b.columns, strict=True):
        anchor = jnp.where(rows_a > 0, first.anchor, second.anchor)
        offset = jnp.where(rows_b > 0, second.anchor / 2 - anchor / 2, 0)
        extent = jnp.max(jnp.array([first.extent, second.extent, jnp.abs(offset).max()]))
        scale = scale_for(extent)
        ratio = [jnp.where(c.extent > 0, scale / scale_for(c.extent), 1) for c in (first, second)]
        mean = first.mean.times(ratio[0])
        gap = offset * scale + second.mean.total() * ratio[1] - mean.total()
        columns.append(Columns(anchor, extent, mean.plus(share * gap)))
        gaps.append(gap)
        ratios.append(ratio)

    def merge_block(i: int, j: int) -> Sum:
        between = rows_a * share * gaps[i][:, None] * gaps[j]
        added = b.blocks[i, j].total() * (ratios[i][1] * ratios[j][1]) + between
        return a.blocks[i, j].times(ratios[i][0] * ratios[j][0]).plus(added)

    return Moments(rows, tuple(columns), {pair: merge_block(*pair) for pair in a.blocks})


def block(
    moments: Moments, first: Sequence[int], second: Sequence[int], padding: tuple[int, int]
) -> Float[Array, "a b"]:
    """The moments between two groups of arrays side by side, each followed by zero columns.

    Moments that have been brought to the host stay there, which compiles nothing.
    """
    xp = moments.rows.value.__array_namespace__()

    def one(i: int, j: int) -> Float[Array, "p q"]:
        return moments.blocks[i, j].total() if i <= j else moments.blocks[j, i].total().T

    return xp.pad(xp.block([[one(i, j) for j in second] for i in first]), [(0, p) for p in padding])


def is_finite(moments: Moments, group: Sequence[int]) -> jax.Array:
    xp = moments.rows.value.__array_namespace__()
    return xp.array([xp.isfinite(moments.columns[i].mean.value).all() for i in group]).all()
