"""The ways to hold an n×n matrix, and the inner product between any two of them."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt

from jdsim.linalg.products import dot, matmul, outer

_MIN_BLOCK_ROWS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    """A matrix entry by entry: all n×n, or its folded triangle."""

    matrix: Float[Array, "rows columns"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor:
    """The matrix `left @ left.T`, or `left @ right.T` where it is indefinite.

    U-centring would fill the matrix in. So a U-centred factor keeps its columns, and stands for
    their matrix without its diagonal, less a projection whose coordinates are `removed`. It is
    `spiky` if that diagonal is so large that subtracting it would leave only rounding.
    """

    left: Float[Array, "n k"]
    right: Float[Array, "n k"] | None = None
    removed: Float[Array, " n"] | None = None
    spiky: Bool[Array, ""] | None = None

    @property
    def columns(self) -> tuple[Float[Array, "n k"], Float[Array, "n k"]]:
        return self.left, self.left if self.right is None else self.right


Form = Dense | Factor


class Diagonal(NamedTuple):
    """A matrix in the basis of its own eigenvectors."""

    entries: Float[Array, " m"]


class Normed(NamedTuple):
    """A matrix, and one over its norm, which is 0 where the score is undefined.

    Fresh from `embed`, it is NaN if the data was not finite.
    """

    form: Form
    weight: Float[Array, ""]
    # For distances that may have missing pairs: which are there, and a checksum of that.
    present: Bool[Array, "i j"] | None = None
    pattern: UInt[Array, ""] | None = None


def densify(form: Form) -> Float[Array, "n n"]:
    """The entries of a dense form, or of a plain factor `left @ left.T`."""
    return form.matrix if isinstance(form, Dense) else outer(form.left)


def inner(a: Form | Diagonal, b: Form | Diagonal) -> Float[Array, ""]:
    """tr(AB): O(n²) for two dense forms, O(n²k) for one, O(nk²) for two factors."""
    if isinstance(a, Diagonal) or isinstance(b, Diagonal):
        return jnp.sum(diagonal(a) * diagonal(b))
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
    quick = total - jnp.sum(diagonal(a) * diagonal(b))
    spiky = a.spiky | b.spiky  # type: ignore[operator]
    off_diagonal = jax.lax.cond(spiky, lambda: off_diagonal_inner(a, b), lambda: quick)
    return off_diagonal - jnp.sum(a.removed * b.removed)


def diagonal(form: Form | Diagonal) -> Float[Array, " n"]:
    if not isinstance(form, Factor):
        return form.entries if isinstance(form, Diagonal) else jnp.diagonal(form.matrix)
    return jnp.sum(jnp.multiply(*form.columns), axis=1)


def off_diagonal_inner(a: Factor, b: Factor) -> Float[Array, ""]:
    """Σ AᵢⱼBᵢⱼ over i ≠ j, in which no row ever meets itself.

    Each block of rows meets itself entry by entry, and all earlier blocks through their moments.
    """
    n, p, q = len(a.left), a.left.shape[1], b.left.shape[1]
    height = min(n, max(p, q, _MIN_BLOCK_ROWS))

    def blocks(columns: Float[Array, "n k"]) -> Float[Array, "blocks height k"]:
        return jnp.pad(columns, ((0, -n % height), (0, 0))).reshape(-1, height, columns.shape[1])

    def add_block(earlier: tuple[Array, Array], block: list[Array]) -> tuple[tuple, Array]:
        a_left, a_right, b_left, b_right = block
        own = matmul(a_right.T, b_left), matmul(a_left.T, b_right)
        entries = jnp.where(jnp.eye(height, dtype=bool), 0, matmul(a_left, a_right.T))
        within = dot(entries, matmul(b_right, b_left.T))
        across = dot(own[0], earlier[1]) + dot(earlier[0], own[1])
        return (earlier[0] + own[0], earlier[1] + own[1]), within + across

    zeros = jnp.zeros_like(a.left[0, 0] * b.left[0, 0], shape=(p, q))
    _, sums = jax.lax.scan(add_block, (zeros, zeros), list(map(blocks, a.columns + b.columns)))
    return sums.sum()


def squared_norm(form: Form | Diagonal) -> Float[Array, ""]:
    return inner(form, form)


def shape_of(k: Form) -> tuple[int, ...]:
    """n, and the columns that stand for the matrix."""
    return (k.left if isinstance(k, Factor) else k.matrix).shape


def trace(k: Form) -> Float[Array, ""]:
    return diagonal(k).sum()
