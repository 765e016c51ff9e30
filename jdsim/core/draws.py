"""Random keys, levels, counts of draws, and the rows of half-samples and of shuffles."""

import math
import numbers
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jdsim.core.arguments import check_count
from jdsim.core.groups import Groups

_MIN_RESAMPLES = 10
_MAX_DRAWS = 10**6
# Halves of fewer rows score high whatever they hold.
_MIN_ROWS_TO_HALVE = 10
# Three rows have only six orders.
_MIN_ROWS_TO_SHUFFLE = 4


def as_key(key: object) -> PRNGKeyArray:
    """One typed random key, from either kind that JAX makes."""
    if isinstance(key, jax.Array):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ():
            return key
        if key.dtype == "uint32" and key.shape == (2,):
            return jax.random.wrap_key_data(key)
    raise TypeError(f"key is {key!r}, but must be one random key, such as jax.random.key(0).")


def check_level(level: object) -> None:
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level is {level!r}, but must lie between 0 and 1, as 0.95 does.")


def draws_needed(level: float) -> int:
    """The fewest draws from a null at which a p-value can reach 1 - level."""
    return math.ceil(round(level / (1 - level), 6))


def check_draws(name: str, count: int, least: int, reason: str) -> None:
    check_count(name, count)
    if count < least:
        raise ValueError(f"{name} is {count}, but must be at least {least} {reason}.")
    if count > _MAX_DRAWS:
        raise ValueError(f"{name} is {count:,}, but must be at most {_MAX_DRAWS:,}.")


def check_permutations(permutations: int, level: float, name: str = "permutations") -> None:
    check_level(level)
    check_draws(name, permutations, draws_needed(level), f"for a p-value of {1 - level:.2g}")


def check_resamples(resamples: int) -> None:
    check_draws("resamples", resamples, _MIN_RESAMPLES, "to show a spread")
    if resamples % 2:
        raise ValueError(f"resamples is {resamples}, but must be even: a split gives two halves.")


def check_halvable(name: str, rows: int, groups: Groups | None) -> None:
    if rows < _MIN_ROWS_TO_HALVE:
        raise ValueError(
            f"resampling splits the rows in half and needs at least {_MIN_ROWS_TO_HALVE}, "
            f"but {name} has {rows}."
        )
    if groups:
        groups.check_for_intervals()


def half_sample(
    key: PRNGKeyArray, index: Int[Array, ""] | int, n: int, groups: Groups | None = None
) -> Int[Array, " half"]:
    """The rows of one half, in order. Halves 2i and 2i + 1 are the two sides of one split.

    Drawing with replacement would duplicate rows, and duplicates inflate every score.
    """
    key = jax.random.fold_in(key, index // 2)
    if groups is not None:
        return jnp.sort(groups.half(key, index % 2))
    order = jax.random.permutation(key, n)
    return jnp.sort(order[: n - n % 2].reshape(2, -1)[index % 2])


@dataclass(frozen=True)
class Draws:
    """`count` sets of indices into n rows, each made only when it is needed."""

    key: PRNGKeyArray
    groups: Groups | None
    count: int = field(metadata={"static": True})
    n: int = field(metadata={"static": True})

    def rows(self, index: Int[Array, ""] | int) -> Int[Array, " rows"]:
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Halves(Draws):
    @classmethod
    def of(cls, key: object, count: int, name: str, n: int, groups: Groups | None) -> Self:
        check_halvable(name, n, groups)
        return cls(as_key(key), groups, count, n)

    def rows(self, index: Int[Array, ""] | int) -> Int[Array, " half"]:
        return half_sample(self.key, index, self.n, self.groups)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shuffles(Draws):
    """Draw 0 is the rows as they are, so that one program gives a score and its null."""

    # Whether the xs are shuffled, in place of the ys.
    of_x: bool = field(default=False, metadata={"static": True})
    is_inverse: bool = False

    @classmethod
    def of(cls, key: object, count: int, name: str, n: int, groups: Groups | None) -> Self:
        if n < _MIN_ROWS_TO_SHUFFLE:
            raise ValueError(f"shuffling needs {_MIN_ROWS_TO_SHUFFLE} rows, but {name} has {n}.")
        if groups:
            groups.check_for_permutations()
        return cls(as_key(key), groups, 1 + count, n)

    def rows(self, index: Int[Array, ""] | int) -> Int[Array, " n"]:
        key = jax.random.fold_in(self.key, jnp.maximum(index, 1) - 1)
        order = self.groups.permutation(key) if self.groups else jax.random.permutation(key, self.n)
        rows = jnp.arange(self.n)
        order = jnp.where(self.is_inverse, rows.at[order].set(rows), order)
        return jnp.where(index == 0, rows, order)

    def as_shuffles_of_y(self) -> Self:
        """They give the same scores where only the rows' pairing counts, and share one program."""
        return replace(self, of_x=False, is_inverse=self.of_x)
