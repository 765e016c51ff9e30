"""Agreement between the processes that share a mesh."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

AXIS = "devices"


class Hosts:
    """The processes that own the given devices. With only one, nothing is ever sent."""

    def __init__(self, devices: list[jax.Device]) -> None:
        self.devices = sorted(devices, key=lambda device: device.process_index)
        self.local = [d for d in self.devices if d.process_index == jax.process_index()]
        processes = [device.process_index for device in self.devices]
        self.count = len(set(processes))
        if any(processes.count(process) != len(self.local) for process in processes):
            raise ValueError(
                f"mesh has devices of processes {processes}, and this is process "
                f"{jax.process_index()}. Each caller needs the same number of devices in it."
            )
        self.rank = processes.index(jax.process_index()) // len(self.local)
        self.mesh = Mesh(np.array(self.devices), (AXIS,))
        self._has_stopped = False

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Every host's result of `work`, which must suit JSON. If one fails, all raise."""
        if self.count == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            # Or the others would wait for this one for ever. After one such message they are gone.
            if not self._has_stopped:
                self._has_stopped = True
                self._exchange({"error": f"{type(error).__name__}: {error}"})
            raise
        messages = self._exchange({"result": result})
        for rank, message in enumerate(messages):
            if "error" in message:
                self._has_stopped = True
                raise RuntimeError(f"host {rank} stopped the sweep with {message['error']}")
        return [message["result"] for message in messages]

    def own(self, work: Callable[[], Any]) -> Any:
        """This host's result of `work`, of any kind. If one fails, all raise."""
        results = []
        self.each(lambda: results.append(work()))
        return results[0]

    def first(self, work: Callable[[], Any]) -> Any:
        """The result of `work`, which only the first host does."""
        return self.each(work if self.rank == 0 else lambda: None)[0]

    def _exchange(self, message: dict) -> list[dict]:
        text = json.dumps(message).encode()
        # A power of two, so that few lengths are compiled. JSON ignores the padding.
        length = 1 << int(self._all_gather(np.array([len(text)], np.int32)).max()).bit_length()
        rows = self._all_gather(np.frombuffer(text.ljust(length), np.uint8))
        return [json.loads(row.tobytes()) for row in rows]

    def _all_gather(self, row: np.ndarray) -> np.ndarray:
        local = np.broadcast_to(row, (len(self.local), len(row)))
        rows = jax.make_array_from_process_local_data(NamedSharding(self.mesh, P(AXIS)), local)
        gathered = jax.jit(_identity, out_shardings=NamedSharding(self.mesh, P()))(rows)
        return np.asarray(gathered)[:: len(self.local)]


def _identity(rows: jax.Array) -> jax.Array:
    return rows
