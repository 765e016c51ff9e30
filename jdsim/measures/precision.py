"""The quickest way to score a table within a precision, from rough counts of operations."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from jdsim.core.arguments import Data, as_array, width
from jdsim.core.confounders import members_of
from jdsim.core.costs import Sizes
from jdsim.core.data_checks import is_concrete, spaced
from jdsim.core.measure import Measure
from jdsim.core.prepared import PreparedInputs
from jdsim.linalg.devices import on_one_blas_thread, to_numpy
from jdsim.linalg.routes import platform
from jdsim.linalg.sharding import on_automatic_axes
from jdsim.measures.approximate import Approximation, Folded, Sampled, Truncated
from jdsim.measures.cka import CKA
from jdsim.measures.dcka import DCKA
from jdsim.measures.deconfounded import Deconfounded
from jdsim.measures.rsa import DRSA, RSA, DistanceMeasure

# Approximations from the quickest to the finest. A layer takes the first that keeps the bound.
Ways = tuple[Approximation, ...]

# The counts are rough, so an approximation must beat the exact way by this much.
_MARGIN = 0.8
# Pooled layers of image models need about this number / precision of the pixels' directions.
_RANK_TIMES_PRECISION = 0.72
_MIN_RANK = 32
# Wider layers are mostly unpooled. They follow the inputs closely, and need twice as many.
_UNPOOLED = 2048
_FINER = 4
# A sample of the confounder is flat if its leading directions leave this share of its Gram.
_FLAT_SHARE = 0.25
_SAMPLED_ROWS, _SAMPLED_RANK = 256, 64
# Costs in operations of a matrix product: of reading one number, of sorting one, and of an eigh
# of size n, divided by n³.
_PASS, _SORT, _EIGH = 150, 5000, 12
# The layers along one side of a block, which share the work of forming their tiles.
_SIDE = 128


class Job(NamedTuple):
    """A table: the sizes of its layers, how many confounders they have, and the cells to score."""

    layers: Sequence[Sizes]
    confounders: int
    cells: float


def fingerprint_ways(measure: Measure, precision: float, sizes: Sizes, **options: Any) -> Ways:
    """Those that give fingerprints, if the measure has any. `sizes` are the widest layer's."""
    if isinstance(measure, DistanceMeasure):
        can_sample = type(measure) in (RSA, DRSA) and measure.distance != "precomputed"
        return (Sampled(measure, precision, **options),) * can_sample
    plain = measure.measure if type(measure) is Deconfounded else measure
    if type(plain) not in (CKA, DCKA) or getattr(plain, "kernel", None) != "linear":
        return ()
    finest = Folded(measure, precision, **options)
    return _with_ranks(finest, sizes) if isinstance(measure, DCKA) and measure.psd else (finest,)


def _with_ranks(finest: Approximation, sizes: Sizes) -> Ways:
    """`finest`, after the tries with fewer of the confounder's directions that are worth making."""
    rank = max(_MIN_RANK, 8 * round(_RANK_TIMES_PRECISION / finest.precision / 8))
    rank *= 1 + (sizes.p > _UNPOOLED)
    ranks = [rank, _FINER * rank] if sizes.p0 > rank else [rank]
    most = sum(_operations(finest, *sizes[:3])) / 2
    tries = (replace(finest, rank=rank) for rank in ranks)
    return *(way for way in tries if sum(_operations(way, *sizes[:3])) < most), finest


def quickest_ways(
    measure: Measure, precision: float, job: Job, inputs: Sequence, fits: Callable[[Measure], bool]
) -> Ways:
    """The quickest approximations that fit in memory, or none if the exact way is quicker.

    `inputs` has the confounders, with None for those that cannot be looked at yet.
    """
    widest = max(job.layers, key=lambda sizes: sizes.p)
    choices = [fingerprint_ways(measure, precision, widest)]
    if type(measure) is DCKA and measure.psd and not measure.estimate_cost(*widest[:3]).is_dense:
        choices.append(_with_ranks(Truncated(measure, precision), widest))
    choices = [tuple(way for way in ways if all(takes(way, z) for z in inputs)) for ways in choices]

    def quickest(choices: list[Ways]) -> Ways:
        if not any(choices):
            return ()
        limit = _MARGIN * operations(measure, job) if fits(measure) else math.inf
        counts = {ways: operations(ways[0], job) for ways in choices if ways and fits(ways[0])}
        return min((w for w in counts if counts[w] < limit), key=counts.__getitem__, default=())

    ways = quickest(choices)
    if ways and ways[0].rank and any(_is_flat(z, ways[0].rank) for z in members_of(inputs[0])):
        return quickest([ways[-1:] for ways in choices])
    return ways


def description(used: Ways, n: int) -> dict[str, str | int]:
    """For the `attrs` of a result, from the ways that some layer took."""
    if not used:
        return {"approximation": "none"}
    finest = used[-1]
    found: dict[str, str | int] = {"approximation": "leading directions"}
    if length := finest.length(n):
        found = {"approximation": "fingerprints", "fingerprint_length": length}
    return found | ({"confounder_directions": finest.rank or "all"} if finest.deconfounded else {})


def is_within_max_bytes(measure: Measure, sizes: Sizes) -> bool:
    cost = measure.estimate_cost(*sizes[:3])
    return cost.can_count_pairs(sizes.n) and cost.square * sizes.itemsize <= measure.max_bytes


def takes(way: Approximation, inputs: Any) -> bool:
    """A confounder that the user prepared serves only the ways that prepare exactly."""
    return not isinstance(inputs, PreparedInputs) or inputs.kind == way.traits.inputs_kind


def _is_flat(z: Data, rank: int) -> bool:
    z = as_array(z, "inputs")
    if width(z) <= rank or not is_concrete(z):
        return False
    rows = itemgetter(spaced(len(z), _SAMPLED_ROWS))
    sample = to_numpy(on_automatic_axes(rows, z)).astype(np.float64)
    sample = sample.reshape(len(sample), -1)
    # Padding may hold anything.
    sample = sample[np.isfinite(sample).all(1)]
    sample -= sample.sum(0) / max(len(sample), 1)
    squares = on_one_blas_thread(lambda: np.linalg.eigvalsh(sample @ sample.T)) ** 2
    return bool(squares[:-_SAMPLED_RANK].sum() > _FLAT_SHARE**2 * squares.sum())


def operations(measure: Measure, job: Job) -> float:
    """Those of a whole table, for a measure that is a cosine."""
    n, total = job.layers[0].n, 0.0
    for sizes, count in Counter(job.layers).items():
        for_inputs, for_layer = _operations(measure, *sizes[:3])
        total += count * (for_layer + for_inputs * job.confounders / len(job.layers))
    if isinstance(measure, Folded | Sampled):
        total += 4 * job.cells * measure.length(n)
    elif any(measure.estimate_cost(*sizes[:3]).is_dense for sizes in set(job.layers)):
        total += 2 * job.cells * n * n
    else:
        p = np.mean([s.p + (not getattr(measure, "psd", True)) * s.p0 for s in job.layers])
        formed = max(len(job.layers), 2 * job.cells / _SIDE)
        by_tiles = platform().tile_slowdown * n * n * (formed * p + job.cells)
        total += min(2 * job.cells * n * p * p, by_tiles)
    return float(total)


def layer_operations(measure: Measure, sizes: Sizes) -> float:
    return _operations(measure, *sizes[:3])[1]


def dense_operations(measure: Measure, n: int) -> float:
    """To prepare a layer that comes as its n×n matrix."""
    projects = measure.deconfounded and getattr(measure, "psd", True)
    return n * n * (8 * _PASS + projects * _EIGH * n)


def _operations(measure: Measure, n: int, p: int, p0: int) -> tuple[float, float]:
    """To prepare one confounder, and one layer. benchmarks/README.md has the main terms."""
    if isinstance(measure, Approximation):
        return _of_approximation(measure, n, p, p0)
    if isinstance(measure, DistanceMeasure):
        sorts = measure.correlation != "pearson"
        return n * n * (p0 + 4 * _PASS) * bool(p0), n * n * (p + 8 * _PASS + sorts * _SORT / 2)
    projects = measure.deconfounded and getattr(measure, "psd", True)
    if measure.estimate_cost(n, p, p0).is_dense:
        return n * n * p0, n * n * p + dense_operations(measure, n)
    if not projects:
        return _PASS * n * p0, n * (_PASS * p + 2 * (p + p0) ** 2)
    size = min(n, p0)
    for_layer = n * p * (2 * _PASS + 8 * size + 5 * p) + 100 * min(n, p + p0) * p * p
    return 3 * n * p0 * size + _EIGH * size**3, for_layer


def _of_approximation(way: Approximation, n: int, p: int, p0: int) -> tuple[float, float]:
    rank, length = min(way.rank or 0, p0), way.length(n)
    for_leading = n * p0 * (8 * rank + 4 * _PASS)
    if isinstance(way, Truncated):
        for_inputs, for_layer = _operations(way.measure, n, p, rank or p0)
        return for_inputs + bool(rank) * for_leading, for_layer

    def folding(columns: int) -> float:
        return columns * (4 * length + 3 * _PASS * n) + 3 * _PASS * length if columns else 0

    if not isinstance(way, Folded):
        return folding(p0), folding(p) + _SORT * length
    if way.prepares_exactly:
        for_inputs, for_layer = _operations(way.measure, n, p, p0)
        return for_inputs, for_layer + folding(min(n, p))
    for_negative_part = n * rank * (12 * p + 40 * rank) + 3 * _EIGH * (2 * rank) ** 3
    return folding(p0) + bool(rank) * for_leading, folding(p) + folding(rank) + for_negative_part
