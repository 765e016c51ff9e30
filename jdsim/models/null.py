"""The scores of pairs of random networks: what sharing the inputs gives by itself."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import trange

from jdsim.measures.arguments import Data, check_count, describe_bytes
from jdsim.measures.base import Measure, check_measure
from jdsim.measures.dcka import DCKA
from jdsim.models.batches import is_stream
from jdsim.models.capture import capture
from jdsim.stats.loading import MAX_CHUNK_BYTES
from jdsim.sweeps.draws import as_key
from jdsim.sweeps.plan import parse_memory
from jdsim.sweeps.sweep import sweep

if TYPE_CHECKING:
    import xarray


def random_network_scores(
    model: Any,
    *args: Any,
    randomize: Callable[[Any, PRNGKeyArray], Any],
    key: PRNGKeyArray,
    inputs: Data = None,
    measure: Measure = DCKA(),
    pairs: int = 50,
    memory: float | str | None = None,
    progress: bool = True,
    **options: Any,
) -> xarray.DataArray:
    """Score independent pairs of random copies of a model, layer by layer (Cui et al. 2022, 4.1).

    The result is the null for `jdsim.stats.null.null_test`, which gives thresholds and p-values,
    for `jdsim.stats.protocols.detection`, and for `jdsim.plot.depth`. Small networks run in
    vmapped chunks. A large one runs alone, on as many rows at a time as `memory` allows.

    Args:
        model: A Flax NNX module.
        *args: Its arguments, on the examples that the real networks were scored on.
        randomize: Makes a random network from the model and a key, as `reinitialize`, `add_noise`
            and `permute_weights` do. It must work under `vmap`.
        key: Draws the networks. More pairs from one key begin with the same ones.
        inputs: The confounder, raw or prepared, or a mapping with one for each layer. Or a
            function that makes either from a network's own captured layers.
        measure: `CKA()`, `DCKA()`, `RSA()` or `DRSA()`, with their options.
        pairs: How many. A p-value of 0.05 takes 19.
        memory: The budget for running the networks, and then for scoring them, as for `sweep`.
        progress: Show a progress bar if standard error is a terminal.
        **options: `layers`, `pool`, `pool_mask`, `model_kwargs` or `batch_size`, as for `capture`.

    Returns:
        The scores over `pair` and `layer`.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 8, rngs=rngs))
    >>> x = jax.random.normal(jax.random.key(0), (16, 8))
    >>> null = random_network_scores(
    ...     model, x, randomize=models.reinitialize, key=jax.random.key(1), inputs=x, pairs=19
    ... )
    >>> dict(null.sizes)
    {'pair': 19, 'layer': 2}
    """
    import xarray

    key = as_key(key)
    check_measure(measure)
    check_count("pairs", pairs)
    if unknown := options.keys() - {"layers", "pool", "pool_mask", "model_kwargs", "batch_size"}:
        raise TypeError(f"random_network_scores has no option {min(unknown)!r}.")
    if is_stream(args):
        raise TypeError("every network reads the data again, so pass arrays, not an iterator.")
    if not callable(inputs) and not isinstance(inputs, Mapping):
        inputs = measure.prepare_inputs(inputs)
    budget = parse_memory(memory, jax.local_devices()[:1])
    networks = _captures(model, args, options, randomize, key, 2 * pairs, budget)

    def score(x: dict[str, Any], y: dict[str, Any]) -> xarray.DataArray:
        own, own_y = (inputs(x), inputs(y)) if callable(inputs) else (inputs, None)
        settings: dict[str, Any] = {"match": "layer", "memory": budget, "progress": False}
        return sweep(x, y, inputs=own, inputs_y=own_y, measure=measure, **settings)

    bar = trange(pairs, desc="random pairs", disable=None if progress else True, leave=False)
    scores = [score(next(networks), next(networks)) for _ in bar]
    return xarray.concat(scores, "pair").assign_coords(pair=np.arange(pairs))


def _captures(
    model: Any,
    args: tuple,
    options: dict[str, Any],
    randomize: Callable[[Any, PRNGKeyArray], Any],
    key: PRNGKeyArray,
    count: int,
    budget: float,
) -> Iterator[dict[str, Any]]:
    """The layers of each random network in turn."""
    everything = jax.eval_shape(
        lambda: capture(model, *args, model_kwargs=options.get("model_kwargs"), progress=False)
    )
    # The outputs of all modules bound what a pass holds at once.
    weights, outputs = _bytes(model), _bytes(everything)
    rows = len(next(iter(everything.values())))
    fitting = int(rows * (budget - weights) // outputs)
    if fitting < 1:
        raise ValueError(
            f"one random network would need about {describe_bytes(weights + outputs / rows)} for "
            f"a single row, but memory is {describe_bytes(budget)}. Raise memory."
        )
    if fitting < rows and options.get("batch_size") is None:
        options = options | {"batch_size": fitting}

    def run(index: Any) -> dict[str, Any]:
        network = randomize(model, jax.random.fold_in(key, index))
        return OrderedDict(capture(network, *args, progress=False, **options))

    chunk = min(count, int(min(budget, MAX_CHUNK_BYTES) // (weights + outputs)))
    if chunk < 2:
        yield from map(run, range(count))
        return
    for start in range(0, count, chunk):
        # The last chunk is as large as the others, so it is not compiled anew.
        stack = jax.device_get(jax.vmap(run)(start + jnp.arange(chunk)))
        yield from (jax.tree.map(itemgetter(i), stack) for i in range(chunk))


def _bytes(tree: Any) -> int:
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(tree) if hasattr(a, "dtype"))
