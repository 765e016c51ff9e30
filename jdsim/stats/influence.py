"""Which examples make two representations alike, and which set them apart."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.core import checks, steps
from jdsim.core.arguments import Data, as_matrix
from jdsim.core.confounders import members_of
from jdsim.core.groups import Groups
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.core.row_labels import indexes, is_default
from jdsim.linalg.devices import on_own_device, to_numpy
from jdsim.linalg.normalize import unit_centered
from jdsim.linalg.sharding import compiled
from jdsim.measures.dcka import DCKA


@on_own_device
def influence(
    x: Data,
    y: Data,
    inputs: Data = None,
    inputs_y: Data = None,
    *,
    measure: Measure = DCKA(),
    groups: Data = None,
) -> Any:
    """Each row's effect on the score: leaving row i out moves the score by about minus entry i.

    It is the derivative of the score by the row's weight, uᵢ = ½ Σ ⟨∂score/∂rowᵢ, centred rowᵢ⟩
    over x, y and the confounders, from one gradient. The entries sum to 0, and their norm is a
    standard error. All are NaN if the score is.

    Args:
        x, y, inputs, inputs_y: As for the measure. Confounders must be raw, not prepared.
        measure: One that depends on the rows through their second moments: linear CKA or dCKA,
            `Procrustes`, `CCA`, or `Deconfounded` of those.
        groups: One label for each row, such as a token's sentence. Each group then gets the sum of
            its rows' effects. By default each row keeps its own, even where rows came in groups.

    Returns:
        A JAX array over the rows. With `groups`, or where `x` or `y` has labelled rows, an
        `xarray.DataArray` with those labels. Groups come in the order of their first rows.

    >>> x, noise = jax.random.normal(jax.random.key(0), (2, 100, 4))
    >>> y = (x + noise / 4).at[7].multiply(-1).at[7, 0].set(8)
    >>> int(influence(x, y, measure=CKA()).argmin())
    7
    """
    effects = score_and_influence(x, y, inputs, inputs_y, measure)[1]
    if groups is not None and groups is not False:
        grouped = Groups.of(groups, len(effects))
        effects = jax.ops.segment_sum(effects, grouped.of_row, len(grouped.sizes))
        given = np.array(groups.tolist() if hasattr(groups, "detach") else groups)
        dim, labels = "group", given[grouped.place == 0]
    else:
        found = (index for one in (x, y) for index in indexes(one)[:1] if index is not None)
        index = next((index for index in found if not is_default(index)), None)
        dim = getattr(index, "name", None) or "row"
        labels = None if index is None else index.to_numpy()
    if labels is None or isinstance(effects, jax.core.Tracer):
        return effects
    import xarray

    return xarray.DataArray(to_numpy(effects), {dim: labels}, [dim], "influence")


def score_and_influence(
    x: Data, y: Data, inputs: Data, inputs_y: Data, measure: Measure
) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    *arrays, _ = checks.pair(measure, x, y, inputs, inputs_y, None)
    if not measure.traits.weighs_rows_by_scale:
        raise ValueError(
            f"one gradient does not give a row's influence on {measure}. Use linear CKA or dCKA, "
            "Procrustes or CCA, or for an interval method='halves'."
        )
    if any(isinstance(one, PreparedInputs) for one in arrays):
        raise ValueError("a row's influence also runs through the confounder. Pass it raw.")
    return _compiled(measure, arrays)


@compiled(0)
def _compiled(measure: Measure, arrays: list[Any]) -> tuple[Float[Array, ""], Float[Array, " n"]]:
    matrices = jax.tree.map(as_matrix, arrays)
    finite = jnp.array([jnp.isfinite(m).all() for one in matrices for m in members_of(one)]).all()
    centered = jax.tree.map(lambda matrix: unit_centered(matrix)[0], matrices)

    def score(weights: Float[Array, " n"]) -> Float[Array, ""]:
        weighted = jax.tree.map(lambda matrix: matrix * jnp.sqrt(weights)[:, None], centered)
        return steps.score_pair(measure, *weighted, None)[0]

    value, effects = jax.value_and_grad(score)(jnp.ones(len(centered[0]), centered[0].dtype))
    defined = finite & ~jnp.isnan(value)
    return jnp.where(defined, value, jnp.nan), jnp.where(defined, effects, jnp.nan)
