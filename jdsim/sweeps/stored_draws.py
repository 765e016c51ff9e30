"""The scores of halves and of shuffles in a store, which are a cache."""

import numpy as np
from jaxtyping import Bool, Float, Int

from jdsim.core.costs import Sizes
from jdsim.core.draws import Draws, Shuffles
from jdsim.core.measure import Measure
from jdsim.sweeps.entries import Request
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.keys import key_for
from jdsim.sweeps.place import Where
from jdsim.sweeps.sources import digest
from jdsim.sweeps.store import Store

Tables = Float[np.ndarray, "draws xs ys"]


class StoredDraws:
    """The scores under one set of draws that a store holds, cell by cell."""

    def __init__(
        self,
        store: Where,
        measure: Measure,
        request: Request,
        sizes: list[Sizes],
        hosts: Hosts,
        draws: Draws,
    ) -> None:
        entries, xs, ys, *_ = request
        self._hosts, self._store = hosts, Store(store)
        sources = {entry.inputs.origin: entry.inputs for entry in entries if measure.deconfounded}
        inputs = {origin: digest(source.read()) for origin, source in sources.items()}
        keys = [
            key_for(measure, "exact", own, digest(x.read()), inputs.get(z.origin, ""))
            for (_, x, z), own in zip(entries, sizes, strict=True)
        ]
        self._x, self._y = np.array(keys)[xs], np.array(keys)[ys]
        # The rows themselves, since another version of JAX may draw others from the same key.
        ends = (np.asarray(draws.rows(index)) for index in (1, draws.count - 1))
        of_x = isinstance(draws, Shuffles) and draws.of_x
        self._kind = f"draws/{digest(np.hstack([draws.count, of_x, *ends]).astype('<i8'))}"

    def fill(self, scores: Tables, missing: Bool[np.ndarray, "xs ys"]) -> None:
        def records() -> list:
            self._store.begin()
            return self._store.records(self._kind)

        for record in self._hosts.first(records):
            rows, at_x = np.nonzero(np.equal.outer(self._x, record["x"]))
            columns, at_y = np.nonzero(np.equal.outer(self._y, record["y"]))
            held = np.array(record["scores"], float)[:, at_x[:, None], at_y]
            scores[:, rows[:, None], columns], missing[rows[:, None], columns] = held, False

    def write(
        self, scores: Tables, rows: Int[np.ndarray, " i"], columns: Int[np.ndarray, " j"]
    ) -> None:
        block = scores[:, rows[:, None], columns]
        record = {
            "x": self._x[rows].tolist(),
            "y": self._y[columns].tolist(),
            "scores": np.ma.masked_invalid(block).tolist(),
        }
        self._hosts.first(lambda: self._store.write(self._kind, record))
