"""Run random copies of one model on the same examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jdsim.capturing.batches import Batch, is_stream
from jdsim.capturing.capture import Capturer
from jdsim.capturing.libraries import is_a, is_torch
from jdsim.capturing.random_copies import untrained
from jdsim.core.arguments import as_array
from jdsim.core.checksum import checksum

Randomize = Callable[[Any, PRNGKeyArray], Any]

# Nulls fold 0, 1, 2 and so on into the key, so they never share a network with a baseline.
_BASELINE_BRANCH = np.uint32(2**32 - 1)


def copy_key(key: PRNGKeyArray, index: int) -> PRNGKeyArray:
    """The key of one copy of a baseline."""
    return jax.random.fold_in(jax.random.fold_in(key, _BASELINE_BRANCH), index)


def how_drawn(model: Any, randomize: Randomize) -> str:
    """In words that follow "the copies were drawn"."""
    if randomize is not untrained:
        return f"by {getattr(randomize, '__name__', 'randomize')}"
    if is_torch(model):
        from jdsim.capturing import torch_copies

        return torch_copies.how_drawn(model)
    return "by the model's init" if is_a(model, "flax.linen") else "by Flax's default initialisers"


class Copies(NamedTuple):
    """Draws one random copy of a model for each key, and captures it."""

    model: Any
    run: Capturer
    randomize: Randomize

    @classmethod
    def of(cls, model: Any, args: tuple, randomize: Randomize, options: Mapping) -> "Copies":
        """From a user's arguments and options, as `capture` takes them."""
        is_torch(model)
        if is_stream(args) and isinstance(args[0], Iterator):
            raise TypeError(
                "every network reads the data again, so pass arrays or a data loader, not an "
                "iterator."
            )
        args = (_SameEachTime(args[0]),) if is_stream(args) else args
        return cls(model, Capturer(*args, **options), randomize)

    def draw(self, key: PRNGKeyArray) -> Any:
        if is_torch(self.model):
            from jdsim.capturing.torch_copies import randomized

            return randomized(self.model, key, self.randomize)
        if self.randomize is untrained and is_a(self.model, "flax.linen"):
            # A Linen model reveals its initialisers only in a call.
            example = next(self.run.batches(self.model), Batch((), {}, None))
            return untrained(self.model, key, *example.args, **example.kwargs)
        return self.randomize(self.model, key)

    def capture(self, key: PRNGKeyArray, out: Path | None = None) -> Any:
        return self.run(self.draw(key), out)


class _SameEachTime:
    """A source of batches that raises if one reading differs from the first."""

    def __init__(self, source: Iterable) -> None:
        self._source = source
        self._first: str | None = None

    def __iter__(self) -> Iterator:
        seen = ""
        for batch in self._source:
            for array in _arrays(batch):
                seen = checksum(seen + checksum(as_array(array, "a batch")))
            yield batch
        self._first = self._first or seen
        if seen != self._first:
            raise ValueError(
                "the data differed when it was read again, but all networks must see the same "
                "examples in the same order. Turn off shuffling and random augmentation."
            )


def _arrays(batch: Any) -> Iterator[Any]:
    """JAX would not look into a tokenizer's output."""
    if isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _arrays(part)
    elif hasattr(batch, "shape"):
        yield batch
