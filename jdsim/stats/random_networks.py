"""The scores of pairs of random networks: what two models share without any learning."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import jax
import numpy as np
import xarray
from jaxtyping import PRNGKeyArray
from tqdm.auto import trange

from jdsim.capturing.batches import is_stream
from jdsim.capturing.capture import OPTIONS, capture
from jdsim.capturing.copy_layers import Copies, Randomize
from jdsim.capturing.libraries import is_a
from jdsim.capturing.random_copies import untrained
from jdsim.core.arguments import Data, check_count, describe_bytes
from jdsim.core.checks import check_measure
from jdsim.core.draws import as_key
from jdsim.core.measure import Measure
from jdsim.core.memory import parse_memory
from jdsim.linalg.devices import current_device
from jdsim.measures.dcka import DCKA
from jdsim.stats.chance import Network, null_tables

Layers = dict[str, Any]

# Larger chunks of networks gain nothing, and fall out of the caches.
_MAX_CHUNK_BYTES = 2**26


def random_network_scores(
    model: Any,
    *args: Any,
    key: PRNGKeyArray,
    randomize: Randomize = untrained,
    inputs: Data = None,
    model_y: Any = None,
    args_y: tuple | None = None,
    inputs_y: Data = None,
    options_y: Mapping[str, Any] | None = None,
    measure: Measure = DCKA(),
    pairs: int = 50,
    memory: float | str | None = None,
    progress: bool = True,
    **options: Any,
) -> xarray.DataArray:
    """Score independent pairs of random copies of one model, or of two (Cui et al. 2022, 4.1).

    The result is the null for `jdsim.stats.null_test`, which gives thresholds and p-values, for
    `jdsim.stats.detection`, and for the plots. Small NNX networks run in vmapped chunks, and a
    large one alone, on as many rows at a time as `memory` allows. Other kinds run one at a time.

    Args:
        model: A Flax NNX module, a bound Linen module, or a PyTorch module.
        *args: Its arguments, on the examples that the real networks were scored on: arrays, or a
            data loader that gives them in the same order each time.
        key: Draws the networks. More pairs from one key begin with the same ones, and none is
            among those of `baseline`.
        randomize: Makes a random network from the model and a key. For NNX it must work under
            `vmap`, as `untrained`, `reinitialize`, `add_noise` and `permute_weights` do.
        inputs: The confounder, raw or prepared, or a mapping with one for each layer, such as a
            `baseline`. Or a function that makes either from a network's own captured layers.
        model_y: A second model, of any kind. Each pair then holds a copy of each, and every layer
            of the first is scored against every layer of the second.
        args_y, inputs_y: The second model's tuple of arguments, and its confounder. By default
            they are the first's.
        options_y: The `**options` that differ for the second model.
        measure: Any measure, with its options.
        pairs: How many. A p-value of 0.05 takes 19.
        memory: The budget for running NNX networks, and for scoring, as for `sweep`.
        progress: Show a progress bar if standard error is a terminal.
        **options: Those of `capture` that choose, pool or batch the layers.

    Returns:
        The scores over `pair` and `layer`, or with `model_y` over `pair`, `x` and `y`.

    >>> from flax import nnx
    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 8, rngs=rngs))
    >>> x = jax.random.normal(jax.random.key(0), (16, 8))
    >>> null = random_network_scores(model, x, key=jax.random.key(1), inputs=x, pairs=19)
    >>> dict(null.sizes)
    {'pair': 19, 'layer': 2}
    """
    key = as_key(key)
    check_measure(measure)
    check_count("pairs", pairs)
    if unknown := {*options, *(options_y or {})} - (OPTIONS.keys() - {"return_output"}):
        raise TypeError(f"random_network_scores has no option {min(unknown)!r}.")
    if model_y is None and (args_y is not None or options_y is not None):
        raise ValueError("args_y and options_y are for a second model. Pass model_y too.")
    if not isinstance(args_y, tuple | None):
        raise TypeError(
            f"args_y is a {type(args_y).__name__}, but must be a tuple of the second model's "
            "arguments, such as (images,)."
        )
    confounder = _confounder(measure, inputs)
    confounder_y = confounder if inputs_y is None else _confounder(measure, inputs_y)
    budget = parse_memory(memory, [current_device()])
    copies = Copies.of(model, args, randomize, options | {"progress": False})
    if model_y is None:
        xs = ys = _captures(copies, key, range(2 * pairs), budget)
    else:
        own = options | dict(options_y or {}) | {"progress": False}
        copies_y = Copies.of(model_y, args if args_y is None else args_y, randomize, own)
        xs = _captures(copies, key, range(0, 2 * pairs, 2), budget)
        ys = _captures(copies_y, key, range(1, 2 * pairs, 2), budget)

    def pair() -> tuple[Network, Network]:
        x, y = next(xs), next(ys)
        return Network(x, confounder(x)), Network(y, confounder_y(y))

    bar = trange(pairs, desc="random pairs", disable=None if progress else True, leave=False)
    match = "layer" if model_y is None else None
    scoring = {"measure": measure, "match": match, "memory": budget, "progress": False}
    return null_tables((pair() for _ in bar), **scoring).rename(draw="pair")


def _confounder(measure: Measure, inputs: Data) -> Callable[[Layers], Data]:
    """From a network's layers to their confounder. One that all networks share is prepared once."""
    if callable(inputs):
        return inputs
    if not isinstance(inputs, Mapping):
        shared = measure.prepare_inputs(inputs)
        return lambda layers: shared
    prepared = dict(inputs)

    def by_layer(layers: Layers) -> Data:
        for name in layers.keys() & prepared.keys():
            prepared[name] = measure.prepare_inputs(prepared[name])
        return prepared

    return by_layer


def _captures(copies: Copies, key: PRNGKeyArray, numbers: range, budget: float) -> Iterator[Layers]:
    """The layers of each numbered random network in turn."""
    chunk = 1
    if is_a(copies.model, "flax.nnx") and not is_stream(copies.run.args):
        copies, chunk = _fit_to_budget(copies, budget)
    chunk = min(chunk, len(numbers))

    def run(number: Any) -> Layers:
        return OrderedDict(copies.capture(jax.random.fold_in(key, number)))

    if chunk < 2:
        yield from map(run, numbers)
        return
    for start in numbers[::chunk]:
        # The last chunk is as large as the others, so it is not compiled anew.
        stack = jax.device_get(jax.vmap(run)(start + numbers.step * np.arange(chunk)))
        yield from (jax.tree.map(itemgetter(i), stack) for i in range(chunk))


def _fit_to_budget(copies: Copies, budget: float) -> tuple[Copies, int]:
    """The copies, in batches if one cannot see all rows, and how many may run at once."""
    keywords = copies.run.options.get("model_kwargs")
    everything = jax.eval_shape(
        lambda: capture(copies.model, *copies.run.args, model_kwargs=keywords, progress=False)
    )
    # The outputs of all modules bound what a pass holds at once.
    weights, outputs = _bytes(copies.model), _bytes(everything)
    rows = len(next(iter(everything.values())))
    fitting = int(rows * (budget - weights) // outputs)
    if fitting < 1:
        raise ValueError(
            f"one random network would need about {describe_bytes(weights + outputs / rows)} for "
            f"a single row, but memory is {describe_bytes(budget)}. Raise memory."
        )
    if fitting < rows and copies.run.options.get("batch_size") is None:
        copies = copies._replace(run=copies.run.changed(batch_size=fitting))
    return copies, int(min(budget, _MAX_CHUNK_BYTES) // (weights + outputs))


def _bytes(tree: Any) -> int:
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(tree) if hasattr(a, "dtype"))
