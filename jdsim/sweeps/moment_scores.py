"""Scores from moments: the core prepares a few made-up rows that have the same moments."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim.linalg import moments
from jdsim.linalg.decompose import ridged_root, solve_triangular
from jdsim.linalg.guards import NOISE_ROUNDINGS, eps
from jdsim.linalg.products import matmul
from jdsim.measures import steps
from jdsim.measures.base import Measure
from jdsim.measures.cka import CKA
from jdsim.measures.dcka import DCKA
from jdsim.measures.prepared import Prepared
from jdsim.sweeps.grid import Grid


class Layout(NamedTuple):
    """What a state keeps. Arrays are numbered, and an entry is a group: its inputs and itself."""

    measure: Measure
    grid: Grid
    names: tuple[str, ...]
    widths: tuple[int, ...]
    x_groups: tuple[tuple[int, ...], ...]
    y_groups: tuple[tuple[int, ...], ...]

    def pairs(self) -> list[moments.Pair]:
        """The blocks of moments that the wanted cells need."""
        couples = [(group, group) for group in self.x_groups + self.y_groups]
        couples += [
            (self.x_groups[i], self.y_groups[j]) for i, j in np.argwhere(self.grid.wanted())
        ]
        return sorted({(min(i, j), max(i, j)) for a, b in couples for i in a for j in b})


class _Summary(NamedTuple):
    """An entry prepared on the rows of `root.T`, which have its moments, and so its scores."""

    root: Float[Array, "m m"]
    prepared: Prepared


def scores(
    summed: moments.Moments, layout: Layout
) -> tuple[Float[Array, "..."], dict[str, Bool[Array, ""]]]:
    """The scores, and for each entry whether it is defined."""
    measure = layout.measure
    if isinstance(measure, DCKA):
        measure = dataclasses.replace(measure, method="lowrank")
    enough = summed.rows.total() >= measure._min_rows
    summaries = {
        group: _summarize(
            measure,
            layout.widths[group[-1]],
            moments.block(summed, group, group),
            enough & moments.is_finite(summed, group),
        )
        for group in dict.fromkeys(layout.x_groups + layout.y_groups)
    }
    (rows, columns), index = layout.grid.cells()
    couples = [(layout.x_groups[i], layout.y_groups[j]) for i, j in zip(rows, columns, strict=True)]
    computed = {
        (a, b): _compare(measure, summaries[a], summaries[b], moments.block(summed, a, b))
        for a, b in dict.fromkeys(tuple(sorted(couple)) for couple in couples)
    }
    values = jnp.stack([computed[min(couple), max(couple)] for couple in couples])
    table = jnp.full(layout.grid.shape(), jnp.nan, values.dtype).at[index].set(values)
    return table, {layout.names[group[-1]]: s.prepared.weight > 0 for group, s in summaries.items()}


@partial(jax.jit, static_argnums=(0, 1))
def _summarize(
    measure: Measure, p: int, joint: Float[Array, "m m"], usable: Bool[Array, ""]
) -> _Summary:
    joint = jnp.where(usable, joint, 0)
    root = ridged_root(joint)
    half = jnp.where(jnp.diagonal(joint) > 0, root.T, 0)
    # With their negatives the rows have mean zero, so centring leaves them as they are.
    z, x = jnp.split(jnp.vstack([half, -half]), [len(joint) - p], axis=1)
    prepared = steps.prepare(measure, x, z if measure.deconfounded else None, None)
    if measure.deconfounded:
        # Moments hold squares, so their rounding leaves its root of a residual that should be 0.
        plain = steps.prepare(CKA(), x, None, None)
        resolved = plain.weight**2 > NOISE_ROUNDINGS * eps(joint) * prepared.weight**2
        prepared = dataclasses.replace(prepared, weight=jnp.where(resolved, prepared.weight, 0))
    return _Summary(root, prepared)


@steps.compiled
def _compare(
    measure: Measure, a: _Summary, b: _Summary, cross: Float[Array, "ma mb"]
) -> Float[Array, ""]:
    """The score, once the cross moments have carried `b`'s factor over to `a`'s rows."""
    cross = jnp.where(jnp.isfinite(cross), cross, 0)

    def carry(columns: Float[Array, "rows k"]) -> Float[Array, "other_rows k"]:
        upper, lower = jnp.split(columns, 2)
        coefficients = solve_triangular(b.root, (upper - lower) / 2, lower=True, trans="T")
        half = solve_triangular(a.root, matmul(cross, coefficients), lower=True)
        return jnp.vstack([half, -half])

    carried = dataclasses.replace(b.prepared, form=jax.tree.map(carry, b.prepared.form))
    return steps.compare(measure, a.prepared, carried)
