"""One layer as a unit vector, whose dot product with another's is their score."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jdsim.core import checks, steps
from jdsim.core.arguments import Checked, Data
from jdsim.core.engine import Precision, bound_of
from jdsim.core.measure import Measure
from jdsim.core.prepared import Inputs, Prepared
from jdsim.linalg.devices import on_own_device
from jdsim.linalg.guards import is_traced, with_gradient_of
from jdsim.linalg.normalize import Mask
from jdsim.measures.approximate import is_too_rough, within_bound
from jdsim.measures.dcka import DCKA
from jdsim.measures.precision import Ways, fingerprint_ways, is_within_max_bytes, takes


@on_own_device
def fingerprint(
    x: Data,
    inputs: Data = None,
    *,
    measure: Measure = DCKA(),
    precision: Precision = 0.01,
    seed: int = 0,
    mask: Data = None,
) -> Float[Array, " length"]:
    """A unit vector, so that `a @ b` is the score of two layers, off by at most `precision`.

    Both must have the same rows, measure, precision and seed. The bound is statistical: five
    standard errors lie within it. The length is 46 to 92 over precision², or n² / 2 if that is
    less, whatever the layer's width. It works under `jit`, `vmap` and `grad`.

    The vector is NaN where the score is undefined. dCKA uses the confounder's leading directions
    alone if those keep the bound, which takes O(np) time and no n×n array, and is otherwise as
    dear as `prepare`. A layer that no fingerprint can hold to the bound, such as a thousand
    one-hot classes under RSA, is an error, or NaN under `jit`.

    Args:
        x: One row per example. Further axes are flattened.
        inputs: The confounder, or `Confounders` of several. A plain measure ignores it.
        measure: CKA or dCKA with the linear kernel, or RSA or dRSA of features, with any options.
        precision: A number between 0 and 1.
        seed: Draws the order and the signs of the rows.
        mask: Which rows count, for the CKA family.

    >>> inputs, noise = jax.random.normal(jax.random.key(0), (2, 5000, 8))
    >>> x, y = inputs**2, inputs**2 + noise
    >>> a, b = fingerprint(x, inputs), fingerprint(y, inputs)
    >>> bool(abs(a @ b - dcka(x, y, inputs)) < 0.01)
    True
    """
    if not (bound := bound_of(precision)):
        raise ValueError("a fingerprint is never exact. Pass a precision between 0 and 1.")
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
        raise ValueError(f"seed is {seed!r}, but must be a whole number from 0 to 2³² - 1.")
    (given,), mask = checks.shapes(measure, [checks.Operand("x", x, "inputs", inputs)], mask)
    sizes = checks.sizes_of(given.data, given.inputs)
    ways = fingerprint_ways(measure, bound, sizes, seed=int(seed), is_compact=False)
    if not ways:
        raise ValueError(
            f"{measure} has no fingerprint. CKA and dCKA have one with the linear kernel, and RSA "
            "and dRSA on features. For this measure, use its prepare and compare."
        )
    if not (ways := tuple(way for way in ways if takes(way, given.inputs))):
        raise ValueError(f"a fingerprint of {measure} needs raw inputs, but these are prepared.")
    ways = ways[:1] + tuple(way for way in ways[1:] if is_within_max_bytes(way, sizes))
    (ready,) = checks.on_device(ways[0], [given], mask)

    arguments = ready.data, ready.inputs, mask
    if is_traced(arguments):
        return _traced(ways, *arguments)
    value = _within_bound(ways, *arguments)
    if not is_traced(rough := is_too_rough(value)) and rough:
        raise ValueError(
            f"no fingerprint of x keeps precision={precision} under {measure}, within its "
            "max_bytes. Score it exactly, with the measure itself or pairwise."
        )
    return _as_vector(value)


def _within_bound(ways: Ways, x: Checked, inputs: Inputs, mask: Mask) -> Prepared:
    return within_bound(ways, x, lambda way: steps.prepare_inputs(way, inputs, mask), mask)


@steps.step
def _traced(ways: Ways, *arguments: Any) -> Float[Array, " length"]:
    """The search for enough directions has no derivative, so the finest way lends its own."""
    found = _within_bound(ways, *jax.lax.stop_gradient(arguments))
    return with_gradient_of(_as_vector(found), _as_vector(_within_bound(ways[-1:], *arguments)))


@jax.jit
def _as_vector(prepared: Prepared) -> Float[Array, " length"]:
    vector = prepared.value.form.matrix.ravel() * prepared.value.weight
    return jnp.where(prepared.defined, vector, jnp.nan)
