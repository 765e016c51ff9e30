"""The two ways to hold an n×n matrix, and the inner product between any two of them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.linalg.products import dot, matmul, outer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    """A matrix entry by entry: all n×n, or its folded triangle."""

    matrix: Float[Array, "rows columns"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor:
    """The matrix `left @ left.T`, or `left @ right.T` where it is indefinite.

    U-centring is an orthogonal projection that would fill the matrix in. So a U-centred factor
    keeps its columns, and `removed` holds the coordinates of what the projection takes away.
    """

    left: Float[Array, "n k"]
    right: Float[Array, "n k"] | None = None
    removed: Float[Array, " n"] | None = None

    @property
    def columns(self) -> tuple[Float[Array, "n k"], Float[Array, "n k"]]:
        return self.left, self.left if self.right is None else self.right


Form = Dense | Factor


def densify(form: Form) -> Float[Array, "n n"]:
    """The entries of a dense form, or of a plain factor `left @ left.T`."""
    return form.matrix if isinstance(form, Dense) else outer(form.left)


def inner(a: Form, b: Form) -> Float[Array, ""]:
    """tr(AB): O(n²) for two dense forms, O(n²k) for one, O(nk²) for two factors."""
    if isinstance(a, Dense):
        return dot(a.matrix, b.matrix) if isinstance(b, Dense) else inner(b, a)
    left, right = a.columns
    if isinstance(b, Dense):
        return dot(right, matmul(b.matrix, left))
    if a.right is None and b.right is None:
        cross = outer(left.T) if a is b else matmul(left.T, b.left)
        total = dot(cross, cross)
    else:
        other_left, other_right = b.columns
        total = dot(matmul(right.T, other_left), matmul(left.T, other_right))
    if a.removed is None or b.removed is None:
        return total
    return total - jnp.sum(a.removed * b.removed)


def squared_norm(form: Form) -> Float[Array, ""]:
    return inner(form, form)


def column_count(k: Form) -> int:
    return (k.left if isinstance(k, Factor) else k.matrix).shape[1]


def trace(k: Form) -> Float[Array, ""]:
    return jnp.trace(k.matrix) if isinstance(k, Dense) else jnp.sum(k.left**2, axis=1).sum()
