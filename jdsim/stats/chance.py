"""The tables of a null of untrained networks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray

from jdsim.core.arguments import Data
from jdsim.sweeps.sweep import sweep


class Network(NamedTuple):
    """Layers and their confounder, as one side of a sweep takes them."""

    layers: Mapping
    inputs: Data


def null_tables(pairs: Iterable[tuple[Network, Network]], **options: Any) -> xarray.DataArray:
    """The table of each pair of networks, along a first dim `draw`. The options are `sweep`'s."""
    tables = [
        sweep(x.layers, y.layers, inputs=x.inputs, inputs_y=y.inputs, **options) for x, y in pairs
    ]
    return tables[0].expand_dims(draw=np.arange(len(tables))).copy(data=np.stack(tables))
