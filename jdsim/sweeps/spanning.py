"""Entries that lie on several hosts. Reading one takes all hosts, so they read them in step."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

from jdsim.core.arguments import Data
from jdsim.linalg.devices import spans_hosts, to_numpy
from jdsim.sweeps.entries import Entry, Request
from jdsim.sweeps.hosts import Hosts
from jdsim.sweeps.sources import Source, in_memory, to_disk


def gathered(request: Request, kept: Collection[int], hosts: Hosts, folder: Path) -> Request:
    """The same entries. This host can read the `kept` ones by itself, from `folder`."""
    if not request.spans_hosts:
        return request
    wanted = {source.origin for index in kept for source in request.entries[index][1:]}
    done: dict[Hashable, Source] = {}

    def keep(source: Source, value: Data) -> Source:
        if not spans_hosts(value):
            return in_memory(source.name, value) if source.origin in wanted else source
        whole = jax.tree.map(to_numpy, value)
        if source.origin not in wanted:
            return source
        read = to_disk(whole, folder)
        return replace(source, read=read, is_in_memory=False)

    def local(source: Source) -> Source:
        if source.origin not in done:
            # All hosts learn of a failure before they wait for each other's parts.
            value = hosts.own(source.read)
            done[source.origin] = hosts.own(partial(keep, source, value))
        return done[source.origin]

    entries = [Entry(e.label, local(e.data), local(e.inputs)) for e in request.entries]
    return request._replace(entries=entries, spans_hosts=False)
