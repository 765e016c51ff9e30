"""Choose how to run a sweep, from all that can be known before its entries are read."""

import sys
from dataclasses import replace

from jdsim.core.costs import Sizes
from jdsim.core.engine import bound_of
from jdsim.core.entries import Request
from jdsim.core.prepared import PreparedInputs
from jdsim.linalg.routes import platform
from jdsim.measures.precision import Job, Ways, operations, quickest_ways
from jdsim.sweeps.placement import Placement, Split, Spread
from jdsim.sweeps.run import Run

_LONG_SECONDS = 600
_SUGGESTED_PRECISION = 0.01


def choose(run: Run, previews: list[Sizes | None], *, exactly: bool) -> Placement:
    """The way to the scores, and how it uses the devices. Work that cannot fit is refused.

    `previews` has the sizes of each entry, or None where only reading can tell.
    """
    request, plan, hosts, inspector = run.request, run.plan, run.hosts, run.inspector
    known = [(e, sizes) for e, sizes in zip(request.entries, previews, strict=True) if sizes]
    bound, first = 0.0 if exactly else bound_of(plan.precision), request.entries[0]
    if bound and not known:
        known = [(first, Sizes(*hosts.first(lambda: inspector.sizes(first, first.data.read()))))]
    names = {sizes: entry.data.name for entry, sizes in reversed(known)}
    job = _job(request, [sizes for _, sizes in known])

    def quickest(bound: float) -> Ways:
        def fits(way: object) -> bool:
            trial = replace(plan, ways=() if way is plan.measure else (way,))  # type: ignore[arg-type]
            return all(trial.fits(sizes) for sizes in names)

        previews = [entry.inputs.preview for entry in request.entries]
        return quickest_ways(plan.measure, bound, job, previews, fits)

    if bound and (ways := quickest(bound)):
        return Spread(replace(plan, ways=ways).with_shared_widths(job.layers), hosts)

    too_large = [sizes for sizes in names if not plan.fits(sizes)]
    can_split = hosts.devices[1:] and plan.measure.traits.splits_rows
    exact = plan
    if can_split and any(plan.cost(s.n, s.p, s.p0).is_dense for s in too_large):
        measure = plan.measure.by_method("polynomial")
        exact = replace(plan, measure=measure, shards=len(hosts.devices))
    for sizes, name in reversed(names.items()):
        exact.check(name, *sizes)
    if known and hosts.rank == 0 and plan.measure.traits.from_cosine:
        rate = len(hosts.devices) * platform().product_rate
        if (slow := operations(plan.measure, job) / rate) > _LONG_SECONDS:
            ways = quickest(_SUGGESTED_PRECISION) if plan.precision == "exact" else ()
            _announce(slow, operations(ways[0], job) / rate if ways else None)
    if exact.shards > 1:
        return Split(exact, hosts, too_large[0].n)
    # Whoever prepares a confounder will sweep again, and that pays for compiling.
    first_time = [s for e, s in known if not isinstance(e.inputs.preview, PreparedInputs)]
    return Spread(exact.for_first_call(first_time), hosts)


def _job(request: Request, known: list[Sizes]) -> Job:
    """Entries of unknown size are taken to be like the others."""
    count = len(request.entries)
    layers = [known[index % len(known)] for index in range(count)] if known else []
    cells = int(request.grid.wanted().sum()) / (2 if request.xs == request.ys else 1)
    return Job(layers, len({entry.inputs.origin for entry in request.entries}), cells)


def _announce(exact: float, quick: float | None) -> None:
    message = f"jdsim: scoring this sweep exactly takes about {_duration(exact)}."
    if quick is not None:
        message += f" With precision={_SUGGESTED_PRECISION} it would take about {_duration(quick)}."
    print(message, file=sys.stderr)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
