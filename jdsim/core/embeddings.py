"""What a measure makes of a layer. The kind says when it has a score, and how to reorder it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdsim.core.data_kinds import Indices
from jdsim.linalg.column_sums import Rows
from jdsim.linalg.forms import Dense, Normed
from jdsim.linalg.normalize import Flag, spread

Reorder = Callable[[Indices], Any]


class Embedded(NamedTuple):
    """An embedding, which is finite even where its score is not `defined`."""

    value: Any
    defined: Flag
    # False if the data held NaN or inf.
    finite: Flag = True


class Embeddings:
    """Any pytree of arrays, as a user's `embed` makes. It has no score if it holds NaN."""

    def make(self, embed: Callable[[Rows], Any], x: Rows) -> Embedded:
        assert isinstance(x, jax.Array)
        varies = spread(x) > 0
        # `embed` may divide by zero on a constant layer, and that NaN would reach the gradients of
        # other layers. So it gets made-up rows instead, and its result is then discarded.
        harmless = jnp.sin(jnp.arange(x.size, dtype=x.dtype) ** 2).reshape(x.shape)
        value = jax.tree.map(jnp.asarray, embed(jnp.where(varies, x, harmless)))
        has_nan = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(value)]
        defined = varies & ~jnp.array(has_nan, bool).any()
        value = jax.tree.map(lambda leaf: jnp.where(defined, leaf, jnp.zeros_like(leaf)), value)
        return Embedded(value, defined)

    def reordering(self, value: Any, n: int) -> Reorder | None:
        """A short cut from an order of the n rows to the embedding of the rows in that order."""
        return None


class Judged(Embeddings):
    """Those of an `embed` that says itself whether they have a score."""

    def make(self, embed: Callable[[Rows], Embedded], x: Rows) -> Embedded:
        return embed(x)


class FiniteEmbeddings(Embeddings):
    """Those of an `embed` that stays finite on any layer, and whose result tells if it is empty."""

    def make(self, embed: Callable[[Rows], Any], x: Rows) -> Embedded:
        value = embed(x)
        return Embedded(value, self.is_defined(value))

    def is_defined(self, value: Any) -> Flag:
        raise NotImplementedError


class Matrices(Embeddings):
    """`Normed` n×n matrices, dense or as factors."""

    def make(self, embed: Callable[[Rows], Normed], x: Rows) -> Embedded:
        value = embed(x)
        finite = ~jnp.isnan(value.weight)
        weight = jnp.where(finite, value.weight, 0)
        return Embedded(value._replace(weight=weight), weight > 0, finite)

    def reordering(self, value: Normed, n: int) -> Reorder:
        form = value.form
        if isinstance(form, Dense):
            return lambda order: value._replace(form=Dense(form.matrix[order][:, order]))
        return lambda order: value._replace(
            form=jax.tree.map(lambda leaf: leaf[order] if leaf.ndim else leaf, form)
        )
