"""The linear and RBF Gram matrices."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt

from jdsim.linalg.forms import Dense, Factor, Form
from jdsim.linalg.guards import divide_or_zero, with_gradient_of
from jdsim.linalg.normalize import Mask, center, centered_columns, keep_pairs, scale_for, spread
from jdsim.linalg.products import outer
from jdsim.linalg.stacks import in_cached_chunks

# Wide data is centred this many columns at a time, so that it is never copied whole.
_BLOCK_COLUMNS = 2048


def linear_gram(x: Float[Array, "n p"], mask: Mask = None) -> tuple[Form, Bool[Array, ""]]:
    """The centred Gram at a scale near 1, in the smaller form, and whether `x` was finite."""
    n, p = x.shape
    if n <= p < 2 * _BLOCK_COLUMNS:
        return _dense_gram(x, mask)
    scale = scale_for(spread(x, mask))
    centered, finite = center(x, scale, mask)
    if p < n:
        return Factor(centered), finite

    def gram_of(columns: Float[Array, "n block"]) -> tuple[Float[Array, "n n"], Bool[Array, ""]]:
        block, finite = center(jax.lax.stop_gradient(columns), scale, mask)
        return outer(block), finite

    def add_block(index: Array, total: tuple[Array, Array]) -> tuple[Array, Array]:
        columns = jax.lax.dynamic_slice_in_dim(x, index * _BLOCK_COLUMNS, _BLOCK_COLUMNS, axis=1)
        gram, finite = gram_of(columns)
        return total[0] + gram, total[1] & finite

    whole = (p - 1) // _BLOCK_COLUMNS
    gram, finite = jax.lax.fori_loop(0, whole, add_block, gram_of(x[:, whole * _BLOCK_COLUMNS :]))
    return Dense(with_gradient_of(gram, outer(centered))), finite


@in_cached_chunks
def _dense_gram(x: Float[Array, "n p"], mask: Mask) -> tuple[Dense, Bool[Array, ""]]:
    centered, finite = centered_columns(x, mask)
    return Dense(outer(centered)), finite


def rbf_gram(
    squared: Float[Array, "n n"], bandwidth: float, mask: Mask = None
) -> Float[Array, "n n"]:
    """exp(-d² / (2 bandwidth² m)) from the squared distances d², with m their median."""
    pairs = keep_pairs(jnp.ones_like(squared, bool), mask)
    positive = pairs & (squared > 0)
    median_is_zero = _count(positive) < (_count(pairs) + 1) // 2
    median = _median(squared, jnp.where(median_is_zero, positive, pairs))
    return keep_pairs(jnp.exp(-squared * divide_or_zero(0.5 / bandwidth**2, median)), mask)


def _count(chosen: Bool[Array, "n n"]) -> UInt[Array, ""]:
    return chosen.sum(dtype=jnp.uint32)


def _median(values: Float[Array, "n n"], chosen: Bool[Array, "n n"]) -> Float[Array, ""]:
    """The median of the chosen values, which are not negative, or 0 if there are none.

    Such floats order as their bits do, so it is found bit by bit: far faster than XLA's sort. A TPU
    cannot take a float64 apart, so there it is sorted.
    """
    candidates = jnp.where(chosen, jax.lax.stop_gradient(values), jnp.inf)
    count = _count(chosen)

    def by_bits(candidates: Float[Array, "n n"], rank: UInt[Array, ""]) -> Float[Array, ""]:
        width = jnp.finfo(values.dtype).bits
        bits = jax.lax.bitcast_convert_type(candidates, f"int{width}")

        def set_next_bit(found: Array, bit: Array) -> tuple[Array, None]:
            trial = found | (1 << bit)
            return jnp.where(_count(bits < trial) <= rank, trial, found), None

        positions = jnp.arange(width - 2, -1, -1, dtype=bits.dtype)
        found, _ = jax.lax.scan(set_next_bit, jnp.zeros_like(count, bits.dtype), positions)
        return jax.lax.bitcast_convert_type(found, values.dtype)

    def by_sorting(candidates: Float[Array, "n n"], rank: UInt[Array, ""]) -> Float[Array, ""]:
        return jnp.sort(candidates, axis=None)[rank]

    on_tpu = by_sorting if values.dtype == jnp.float64 else by_bits
    lower = jax.lax.platform_dependent(candidates, (count - 1) // 2, tpu=on_tpu, default=by_bits)
    following = jnp.where(candidates > lower, candidates, jnp.inf).min()
    upper = jnp.where(_count(candidates <= lower) > count // 2, lower, following)

    def entry(value: Float[Array, ""]) -> Float[Array, ""]:
        matches = candidates == value
        mean = jnp.where(matches, values, 0).sum() / jnp.maximum(_count(matches), 1)
        return with_gradient_of(value, mean)

    return jnp.where(count > 0, (entry(lower) + entry(upper)) / 2, 0)
