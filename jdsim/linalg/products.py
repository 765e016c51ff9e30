"""Every matrix product in jdsim, so that each one states its precision."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Anything lower means TF32 on a GPU and bfloat16 on a TPU.
PRECISION = jax.lax.Precision.HIGHEST

_MIN_BLOCK_ROWS = 250
_MAX_BLOCKS = 4
_MIN_PANELS = 8
_MAX_PANEL_COLUMNS = 2048


def matmul(a: Float[Array, "i j"], b: Float[Array, "j k"]) -> Float[Array, "i k"]:
    return jnp.matmul(a, b, precision=PRECISION)


def row_products(a: Float[Array, "*m i k"], b: Float[Array, "*m j k"]) -> Float[Array, "*m i j"]:
    """`a @ b.T`, in float32 at least."""
    dtype = jnp.result_type(a, b, jnp.float32)
    return jnp.einsum("...ik,...jk->...ij", a.astype(dtype), b.astype(dtype), precision=PRECISION)


def dot(a: Float[Array, "i j"], b: Float[Array, "i j"]) -> Float[Array, ""]:
    """The Frobenius inner product, row by row: one float32 sum of n² terms would drift."""
    assert a.shape == b.shape
    return jnp.einsum("ij,ij->i", a, b, precision=PRECISION).sum()


def spans_devices(x: Array) -> bool:
    """Whether `x` lies on a mesh that the compiler may shard it over."""
    mesh = jax.typeof(x).sharding.mesh
    return any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def square_matmul(a: Float[Array, "n n"], b: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`a @ b`. With rows sharded, devices gather `b` a panel of columns at a time, never whole."""
    if not spans_devices(a):
        return matmul(a, b)
    n = len(a)
    count = max(_MIN_PANELS, -(-n // _MAX_PANEL_COLUMNS))
    columns = -(-n // count)

    def add_panel(index: Array, product: Float[Array, "n n"]) -> Float[Array, "n n"]:
        # The last panel may overlap the one before it.
        start = jnp.minimum(index * columns, n - columns)
        panel = matmul(a, jax.lax.dynamic_slice_in_dim(b, start, columns, axis=1))
        return jax.lax.dynamic_update_slice_in_dim(product, panel, start, axis=1)

    return jax.lax.fori_loop(0, count, add_panel, jnp.zeros_like(a))


@jax.custom_jvp
def outer(x: Float[Array, "n p"]) -> Float[Array, "n n"]:
    """`x @ x.T` from the blocks on and above the diagonal, as XLA has no symmetric product."""
    count = min(_MAX_BLOCKS, len(x) // _MIN_BLOCK_ROWS)
    if count < 2 or x.shape[1] < _MIN_BLOCK_ROWS or spans_devices(x):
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
