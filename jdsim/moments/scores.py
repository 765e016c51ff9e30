"""Scores from moments: the core prepares a few made-up rows that have the same moments."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jdsim.core import engine, steps
from jdsim.core.confounders import Confounders
from jdsim.core.grid import Grid
from jdsim.core.measure import Measure
from jdsim.core.prepared import Prepared
from jdsim.linalg.decompose import ridged_root, solve_triangular
from jdsim.linalg.guards import NOISE_ROUNDINGS, eps
from jdsim.linalg.products import matmul
from jdsim.linalg.routes import platform
from jdsim.linalg.sharding import compiled
from jdsim.measures.cka import CKA
from jdsim.moments import sums

Group = tuple[int, ...]

# A larger layer is padded only if that adds little to the size of its moments.
_MAX_GROWTH = 1.25


class Contents(NamedTuple):
    """What a state keeps. A group is the positions of an entry's confounders, then its own."""

    measure: Measure
    grid: Grid
    names: tuple[str, ...]
    widths: tuple[int, ...]
    x_groups: tuple[Group, ...]
    y_groups: tuple[Group, ...]

    def pairs(self) -> list[sums.Pair]:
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
    summed: sums.Moments, contents: Contents
) -> tuple[Float[Array, "..."], dict[str, Bool[Array, ""]]]:
    """The scores, and for each entry whether it is defined."""
    measure = contents.measure.by_method("lowrank")
    enough = summed.rows.total() >= measure.min_rows
    groups = list(dict.fromkeys(contents.x_groups + contents.y_groups))
    widths = _padded_widths({group: [contents.widths[i] for i in group] for group in groups})
    padding = {group: widths[group][-1] - contents.widths[group[-1]] for group in groups}

    def block(a: Group, b: Group) -> Float[Array, "a b"]:
        return sums.block(summed, a, b, (padding[a], padding[b]))

    summaries = {
        group: _summarize(
            measure, widths[group], block(group, group), enough & sums.is_finite(summed, group)
        )
        for group in groups
    }
    (rows, columns), index = contents.grid.cells()
    # The score is symmetric, so two widths need a program for only one of their orders.
    couples = [
        tuple(sorted((contents.x_groups[i], contents.y_groups[j]), key=lambda g: (widths[g], g)))
        for i, j in zip(rows, columns, strict=True)
    ]
    computed = {
        (a, b): _compare(measure, summaries[a], summaries[b], block(a, b))
        for a, b in dict.fromkeys(couples)
    }
    xp = summed.rows.value.__array_namespace__()
    values = xp.array([*(computed[a, b] for a, b in couples), np.nan], summed.rows.value.dtype)
    places = np.full(contents.grid.shape(), -1)
    places[index] = np.arange(len(couples))
    table = values[places]
    return table, {contents.names[group[-1]]: s.prepared.defined for group, s in summaries.items()}


def _padded_widths(own: dict[Group, list[int]]) -> dict[Group, tuple[int, ...]]:
    """Each layer takes the width of a wider one where that costs little, to share its programs."""
    padded, wider = {}, dict[tuple[int, ...], int]()
    for group, (*inputs, width) in sorted(own.items(), key=lambda item: -item[1][-1]):
        size = sum(inputs) + wider.setdefault(tuple(inputs), width)
        if size > max(platform().max_padded_moments, _MAX_GROWTH * (sum(inputs) + width)):
            wider[tuple(inputs)] = width
        padded[group] = (*inputs, wider[tuple(inputs)])
    return padded


@compiled(0, 1)
def _summarize(
    measure: Measure, widths: tuple[int, ...], joint: Float[Array, "m m"], usable: Bool[Array, ""]
) -> _Summary:
    joint = jnp.where(usable, joint, 0)
    root = ridged_root(joint)
    half = jnp.where(jnp.diagonal(joint) > 0, root.T, 0)
    # With their negatives the rows have mean zero, so centring leaves them as they are.
    *members, x = jnp.split(jnp.vstack([half, -half]), np.cumsum(widths[:-1]), axis=1)
    inputs = Confounders(*members) if members[1:] else members[0] if members else None
    prepared = steps.prepare(measure, x, inputs, None)
    if measure.deconfounded:
        # Moments are sums of squares, so a residual that should be 0 comes out near sqrt(eps).
        plain = steps.prepare(CKA(), x, None, None).value
        resolved = plain.weight**2 > NOISE_ROUNDINGS * eps(joint) * prepared.value.weight**2
        prepared = dataclasses.replace(prepared, defined=prepared.defined & resolved)
    return _Summary(root, prepared)


@steps.step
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

    carried = b.prepared.value._replace(form=jax.tree.map(carry, b.prepared.value.form))
    # Each pair has rows of its own, and so is a table of one cell.
    left, right = map(
        engine.stack_of_one, (a.prepared, dataclasses.replace(b.prepared, value=carried))
    )
    return engine.table(measure, [left], [right])[0, 0]
