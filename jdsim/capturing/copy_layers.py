"""Run random copies of one model on the same examples."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from jdsim.capturing.batches import Batch, batches, is_stream
from jdsim.capturing.capture import capture
from jdsim.capturing.libraries import is_a, is_torch
from jdsim.capturing.random_copies import untrained
from jdsim.core.arguments import as_array
from jdsim.storage.sources import digest

Randomize = Callable[[Any, PRNGKeyArray], Any]


class Copies:
    """Captures one random copy of a model for each key. Only one copy is alive at a time."""

    def __init__(
        self, model: Any, args: tuple, randomize: Randomize, options: Mapping[str, Any]
    ) -> None:
        is_torch(model)
        if is_stream(args) and isinstance(args[0], Iterator):
            raise TypeError(
                "every network reads the data again, so pass arrays or a data loader, not an "
                "iterator."
            )
        self.model, self.options = model, dict(options)
        self.args = (_SameEachTime(args[0]),) if is_stream(args) else args
        self._randomize = randomize
        if randomize is untrained and is_a(model, "flax.linen"):
            given = Batch(args, dict(options.get("model_kwargs") or {}), None)
            example = next(
                batches(model, given, options.get("batch_size"), options.get("batch_args"))[0],
                given,
            )
            self._randomize = lambda m, key: untrained(m, key, *example.args, **example.kwargs)

    def capture(self, key: PRNGKeyArray, **options: Any) -> Any:
        return capture(self._randomize(self.model, key), *self.args, **self.options | options)


class _SameEachTime:
    """A source of batches that raises if one reading differs from the first."""

    def __init__(self, source: Iterable) -> None:
        self._source = source
        self._first: bytes | None = None

    def __iter__(self) -> Iterator:
        hasher = hashlib.sha256()
        for batch in self._source:
            for array in _arrays(batch):
                hasher.update(digest(as_array(array, "a batch")).encode())
            yield batch
        self._first = self._first or hasher.digest()
        if hasher.digest() != self._first:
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
