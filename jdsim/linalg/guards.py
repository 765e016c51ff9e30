"""Arithmetic and control flow that stay finite, accurate and cheap on hard input."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt

T = TypeVar("T")

# A matrix within this many roundings of zero, relative to where it came from, is noise.
NOISE_ROUNDINGS = 100


class Sum(NamedTuple):
    """A running sum and what rounding took from it, so that its error does not grow."""

    value: Float[Array, "*shape"]
    lost: Float[Array, "*shape"]

    @classmethod
    def of(cls, value: Float[Array, "*shape"]) -> "Sum":
        return cls(value, jnp.zeros_like(value))

    def total(self) -> Float[Array, "*shape"]:
        return self.value + self.lost

    def plus(self, term: Float[Array, "*shape"]) -> "Sum":
        term = term + self.lost
        value = self.value + term
        taken = value - self.value
        return Sum(value, (self.value - (value - taken)) + (term - taken))

    def times(self, power_of_two: Float[Array, ""]) -> "Sum":
        return Sum(self.value * power_of_two, self.lost * power_of_two)


def eps(x: Float[Array, "..."]) -> float:
    return float(jnp.finfo(x.dtype).eps)


def above_noise(squared_norm: Float[Array, ""], source: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether what is left of a matrix, whose squared norm was `source`, still means anything."""
    return squared_norm > (NOISE_ROUNDINGS * eps(source)) ** 2 * source


def divide_or_zero(a: Float[Array, "..."] | float, b: Float[Array, "..."]) -> Float[Array, "..."]:
    """`a / b` where `b` is positive and 0 elsewhere, in value and gradient."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def sqrt_or_zero(a: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The root where `a` is positive and 0 elsewhere, in value and gradient."""
    return jnp.where(a > 0, jnp.sqrt(jnp.where(a > 0, a, 1)), 0)


@jax.custom_jvp
def with_gradient_of(
    value: Float[Array, "*shape"], smooth: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """`value`, differentiated as `smooth`: the same quantity by a less exact formula."""
    return value


@with_gradient_of.defjvp
def _with_gradient_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return with_gradient_of(*primals), tangents[1]


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_gradient(value: Float[Array, "*shape"], message: str) -> Float[Array, "*shape"]:
    """`value`, which raises if it is differentiated. A gradient of zero would go unnoticed."""
    return value


@refuse_gradient.defjvp
def _refuse_gradient_jvp(message: str, primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise TypeError(message)


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def redo_if(needed: Bool[Array, ""], redo: Callable[[T], T], result: T) -> T:
    """`redo(result)` if needed. Under `vmap` a `cond` would always pay for it; a loop does not."""
    return jax.lax.while_loop(
        lambda state: state[0], lambda state: (state[0] & False, redo(state[1])), (needed, result)
    )[1]


def scrambled(shape: tuple[int, ...]) -> UInt[Array, "..."]:
    """32 bits for each position, which look random and are the same in every call."""
    mixed = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
    return mixed ^ (mixed >> 16)
