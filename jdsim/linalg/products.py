"""Every matrix product in jdsim, so that each one states its precision."""

import itertools

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Anything lower means TF32 on a GPU and bfloat16 on a TPU.
PRECISION = jax.lax.Precision.HIGHEST

_MIN_BLOCK_ROWS = 250
_MAX_BLOCKS = 4


def matmul(a: Float[Array, "i j"], b: Float[Array, "j k"]) -> Float[Array, "i k"]:
    return jnp.matmul(a, b, precision=PRECISION)


def dot(a: Float[Array, "i j"], b: Float[Array, "i j"]) -> Float[Array, ""]:
    """The Frobenius inner product, row by row: one float32 sum of n² terms would drift."""
    chex.assert_equal_shape([a, b])
    return jnp.einsum("ij,ij->i", a, b, precision=PRECISION).sum()


@jax.custom_jvp
def outer(x: Float[Array, "n p"]) -> Float[Array, "n n"]:
    """`x @ x.T` from the blocks on and above the diagonal, as XLA has no symmetric product."""
    count = min(_MAX_BLOCKS, len(x) // _MIN_BLOCK_ROWS)
    if count < 2 or x.shape[1] < _MIN_BLOCK_ROWS:
        return matmul(x, x.T)
    rows = [slice(len(x) * i // count, len(x) * (i + 1) // count) for i in range(count)]
    gram = jnp.zeros_like(x, shape=(len(x), len(x)))
    for i, j in itertools.combinations_with_replacement(rows, 2):
        block = matmul(x[i], x[j].T)
        gram = jax.lax.dynamic_update_slice(gram, block, (i.start, j.start))
        if i != j:
            gram = jax.lax.dynamic_update_slice(gram, block.T, (j.start, i.start))
    return gram


@outer.defjvp
def _outer_jvp(
    primals: tuple[Float[Array, "n p"]], tangents: tuple[Float[Array, "n p"]]
) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    (x,), (dx,) = primals, tangents
    half = matmul(dx, x.T)
    return outer(x), half + half.T
