"""The measures whose score is the cosine of two matrices: CKA, RSA and distance correlation."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core.measure import Measure
from jdsim.core.protocol import Embedded, Permuter
from jdsim.linalg.forms import Dense, Form, Normed, inner
from jdsim.linalg.guards import divide_or_zero, sqrt_or_zero
from jdsim.linalg.normalize import Flag


def normed(
    form: Form, squared_norm: Float[Array, ""], defined: Flag, finite: Flag = True
) -> Embedded:
    weight = divide_or_zero(1.0, sqrt_or_zero(jnp.where(defined, squared_norm, 0)))
    return Embedded(Normed(form, weight), weight > 0, finite)


def reordering(value: Normed) -> Permuter:
    """From an order of the rows to the n×n matrix, or its factor, in that order."""
    form = value.form
    if isinstance(form, Dense):
        return lambda order: value._replace(form=Dense(form.matrix[order][:, order]))
    return lambda order: value._replace(
        form=jax.tree.map(lambda leaf: leaf[order] if leaf.ndim else leaf, form)
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class CosineMeasure(Measure):
    symmetric = True

    def score(self, a: Normed, b: Normed) -> Float[Array, ""]:
        score = self._from_cosine(inner(a.form, b.form) * a.weight * b.weight)
        return score if a.pattern is None else jnp.where(a.pattern == b.pattern, score, jnp.nan)

    @property
    def cosine_rule(self) -> Callable[[Array], Array] | None:
        return self._from_cosine

    def score_pooled(
        self, values: list[Normed], pools: Float[Array, "k m m"]
    ) -> Float[Array, "k m"]:
        cosines = jnp.array(
            [[inner(a.form, b.form) * a.weight * b.weight for b in values] for a in values]
        )
        norms = jnp.sqrt(jnp.sum(pools[..., None] * cosines * pools[..., None, :], axis=(2, 3)))
        return self._from_cosine(jnp.sum(pools * cosines, axis=2) / norms)

    def _from_cosine(self, cosine: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.clip(cosine, self._lowest_cosine, 1)

    @property
    def _lowest_cosine(self) -> float:
        """Apart from `score_range`, which belongs to a subclass's own `score`."""
        return -1.0

    @property
    def score_range(self) -> tuple[float, float]:
        return self._lowest_cosine, 1.0
