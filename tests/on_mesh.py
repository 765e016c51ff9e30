"""Checks that need several devices or processes, which `test_mesh.py` starts this file with."""

import re
import sys
from functools import partial

import jax
import processes

processes.set_up_devices()

import gc
import tracemalloc

import numpy as np
import pytest
from cases import (
    ROUTES,
    OnDemand,
    assert_close,
    cosines,
    expected,
    gaussian,
    half_sample,
    mesh_of,
    networks,
    patches,
    tolerance,
    triple,
)
from core.test_own_measure import Coverage, coverage
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jdsim import (
    CKA,
    DCKA,
    DRSA,
    Confounders,
    capture,
    dcka_loss,
    dcka_regularizer,
    load_store,
    moments,
    pairwise,
    project_psd,
    sweep,
)
from jdsim.core import columns, steps
from jdsim.linalg.column_sums import ColumnSum
from jdsim.selftest import reference
from jdsim.stats import calibrate
from jdsim.sweeps import programs
from jdsim.sweeps.hosts import AXIS

X, Y, Z = triple()
LAYERS = {i: networks(Z, p, seed=i)[0] for i, p in enumerate([20, 20, 70, 20, 20, 20, 70])}
KEPT = np.arange(len(Z)) < 53
MESH = mesh_of(jax.device_count())
# Half of what one device needs for the matrix of 203 rows.
HALF_A_MATRIX = {DCKA: 1_230_000, CKA: 900_000}


def table(measure, xs, ys, inputs=Z):
    return [[expected(measure, x, y, inputs) for y in ys.values()] for x in xs.values()]


def spread():
    explicit = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    three = Mesh(np.array(jax.devices()[:0:-1]), ("a",))
    with jax.set_mesh(explicit):
        assert_close(sweep(LAYERS, inputs=Z, mesh=explicit), table(DCKA(), LAYERS, LAYERS), 1e-5)
    ys = {"y": Y}
    assert_close(
        sweep(LAYERS, ys, inputs=Z, measure=DRSA(), mesh=three), table(DRSA(), LAYERS, ys), 1e-4
    )
    own = {i: np.sin(Z * (1 + i)) for i in LAYERS}
    wanted = [[reference.dcka(LAYERS[i], Y, own[i], Z)] for i in LAYERS]
    assert_close(sweep(LAYERS, ys, inputs=own, inputs_y=Z, mesh=three), wanted, 1e-5)

    key = jax.random.key(0)
    orders = (jax.random.permutation(jax.random.fold_in(key, i), len(Y)) for i in range(19))
    highest = max(reference.cka(X, Y[np.asarray(order)]) for order in orders)
    result = calibrate({"x": X}, ys, measure=CKA(), key=key, permutations=19, mesh=three)
    assert_close(result.threshold, [[highest]], 1e-5)


def own_measures():
    wanted = [[coverage(x, y) for y in LAYERS.values()] for x in LAYERS.values()]
    assert_close(sweep(LAYERS, measure=Coverage(), mesh=MESH), wanted, 1e-5)


def abstract(tree, sharding):
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)


def device_bytes(lowered):
    used = lowered.compile().memory_analysis()
    return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes


def memory_falls():
    def comparing(count, layers, rows):
        mesh = mesh_of(count)
        xs = jax.ShapeDtypeStruct((layers, rows, 64), np.float32)
        stack = jax.eval_shape(jax.vmap(CKA().prepare), xs)
        wanted = np.ones((layers, layers), bool)
        stack, wanted = abstract((stack, wanted), NamedSharding(mesh, P(AXIS)))
        return device_bytes(programs.compare.lower(CKA(), mesh, [stack], [stack], wanted))

    # The first table is summed by tiles on any number of devices, and the second by pairs.
    for shape in (128, 1000), (8, 8000):
        one, two, four = np.array([comparing(count, *shape) for count in (1, 2, 4)])
        print(shape, "MiB a device:", *(np.round(b / 2**20, 1) for b in (one, two, four)))
        # Several devices also hold the pieces that are on their way.
        assert two < 0.75 * one
        assert four < 0.6 * two


def many_layers():
    """Both orders, stacks that were made while preparing, and overflow, all on a mesh."""
    z = gaussian(301, 8)
    widths = [40, 40, 24] * 24 + [320]
    many = {i: networks(z, p, seed=2 * i)[0] for i, p in enumerate(widths)}
    few = {i: many[i] for i in (0, 2, 5)}
    for measure in (DCKA(), CKA(debiased=True)):
        wanted = cosines(measure, many.values(), z)
        run = partial(sweep, inputs=z, measure=measure, mesh=MESH)
        assert_close(run(many), wanted, 1e-5)
        assert_close(run(few), wanted[np.ix_([*few], [*few])], 1e-5)
    assert_close(run(many, few, memory="12MiB"), wanted[:, [*few]], 1e-5)


def fingerprints():
    """One layer is nearly the inputs, and is prepared again with all of their directions."""
    z = patches(601, 8)
    layers = {i: networks(z, 700, seed=2 * i)[0] for i in range(4)}
    layers[4] = np.pad(z + 3 * gaussian(*z.shape), ((0, 0), (0, 508)))
    scores = sweep(layers, inputs=z, mesh=MESH, precision=0.05, memory="64MiB")
    assert scores.attrs["approximation"] == "fingerprints"
    assert scores.attrs["confounder_directions"] == "all"
    assert_close(scores, cosines(DCKA(), layers.values(), z), 0.05)


def own_device():
    """Data on another device than the default stays there."""
    other = jax.devices()[2]
    x, y = jax.device_put((X, Y), other)
    seen, compare = set(), programs.compare

    def watched(measure, mesh, left, right, wanted):
        seen.update(device for leaf in jax.tree.leaves((left, right)) for device in leaf.devices())
        return compare(measure, mesh, left, right, wanted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "compare", watched)
        scores = sweep({"x": x, "wide": LAYERS[2]}, {"y": y}, inputs=Z)
    assert seen == {other}
    assert_close(scores[:, 0], [reference.dcka(a, Y, Z) for a in (X, LAYERS[2])], 1e-5)
    assert pairwise([x], [Y], inputs=Z).devices() == {other}


def no_copy_stays_on_the_host():
    def sharded(seed):
        return jax.device_put(gaussian(8000, 64, seed=seed), NamedSharding(MESH, P(AXIS)))

    sweep({seed: sharded(seed) for seed in (0, 1)}, measure=CKA())
    layers = {seed: sharded(seed) for seed in (2, 3)}
    tracemalloc.start()
    sweep(layers, measure=CKA())
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] < layers[2].nbytes / 2
    tracemalloc.stop()


def assert_never_whole(lowered, n):
    shapes = re.findall(r"\w\[([\d,]+)\]", lowered.compile().as_text())
    assert max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes) == n * n // 4


def split_matrix():
    n = 520
    m = gaussian(n, n)
    for kind in (AxisType.Auto, AxisType.Explicit):
        sharded = jax.device_put(
            m, NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), P("rows"))
        )
        project = jax.jit(lambda m: project_psd(m, method="polynomial"))
        assert_never_whole(project.lower(sharded), n)
        assert_close(project(sharded), reference.project_psd(np.float64(m + m.T) / 2), 1e-3)

    rows, whole = programs.by_rows(MESH, 2), programs.by_rows(MESH, 0)
    block = abstract(gaussian(n, 30), rows)
    summed = ColumnSum(abstract(m, rows), *abstract((np.float32(1), np.True_), whole))
    mask = abstract(np.ones(n, bool), whole)
    for measure in (DCKA(method="polynomial"), DCKA(kernel="rbf", method="polynomial")):
        assert_never_whole(columns.add_block.lower(measure.data_kind, summed, block, mask), n)
        assert_never_whole(steps.prepare_inputs.lower(measure, summed, mask), n)
        assert_never_whole(programs.prepare_split.lower(measure, MESH, summed, summed, mask), n)


def split_sweep(store=None):
    x, y, z = triple(n=203, p=250, q=30, p0=40)
    xs, z = {"x": x, "y": y}, Confounders(z[:, :30], z[:, 30:]) if store else z
    for measure in (DCKA(), CKA(kernel="rbf", debiased=True)):
        budget = HALF_A_MATRIX[type(measure)]
        with pytest.raises(ValueError, match="more devices in mesh="):
            sweep(xs, inputs=z, measure=measure, memory=budget)
        prepared = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                programs,
                "prepare_split",
                lambda *a, f=programs.prepare_split, p=prepared: p.append(1) or f(*a),
            )
            scores = sweep(xs, inputs=z, measure=measure, memory=budget, mesh=MESH, store=store)
        assert len(prepared) == 2
        assert_close(scores, table(measure, xs, xs, z), tolerance(DCKA(method="polynomial")))


def moments_across_devices():
    empty = moments.init(X, Y, Z)

    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=P(AXIS), out_specs=P(AXIS))
    def summarize(x, y, z):
        return jax.tree.map(lambda leaf: leaf[None], moments.update(empty, x, y, z))

    states = jax.device_get(summarize(X, Y, Z))
    total, _ = jax.lax.scan(lambda a, b: (moments.merge(a, b), None), empty, states)
    assert_close(moments.finalize(total), reference.dcka(X, Y, Z), 1e-5)
    with jax.set_mesh(MESH):
        whole = jax.jit(moments.update)(empty, X, Y, Z)
    assert_close(moments.finalize(whole), reference.dcka(X, Y, Z), 1e-5)


class Student(nnx.Module):
    def __init__(self):
        self.hidden = nnx.Linear(8, 20, rngs=nnx.Rngs(0))
        self.act = nnx.PReLU()

    def __call__(self, z):
        return self.act(self.hidden(z))


def training_loss(model, y, z, mask, axis_name=None, method="auto"):
    output, layers = capture(model, z, layers="act", return_output=True)
    options = {"mask": mask, "axis_name": axis_name, "method": method}
    task = (output**2).mean()
    task = jax.lax.pmean(task, axis_name) if axis_name else task
    return task + dcka_regularizer(layers, {"act": y}, z, **options)[0]


def assert_whole_batch(model, value, gradients):
    """Against the float64 loss, and its central difference along a random direction."""

    def loss(kernel):
        h = Z @ kernel
        h = np.where(h > 0, h, 0.01 * h)
        return (h**2).mean() + 1 - reference.dcka(h[KEPT], Y[KEPT], Z[KEPT], debiased=True)

    kernel = np.asarray(model.hidden.kernel[...], np.float64)
    step = 1e-6 * gaussian(8, 20, seed=5).astype(np.float64)
    assert_close(value, loss(kernel), 2e-5)
    change = (loss(kernel + step) - loss(kernel - step)) / 2
    assert_close(np.vdot(np.asarray(gradients.hidden.kernel[...]), step) / change, 1, 2e-3)


def sharded_batch():
    model = Student()
    for kind in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.make_mesh((4,), ("data",), (kind,))
        x, y, z, mask = jax.device_put((X, Y, Z, KEPT), NamedSharding(mesh, P("data")))
        assert_close(DCKA()(x, Y, z), reference.dcka(X, Y, Z), 1e-5)
        with jax.set_mesh(mesh):
            assert_whole_batch(
                model, *jax.jit(jax.value_and_grad(training_loss))(model, y, z, mask)
            )
            assert_close(pairwise([x], [y], inputs=z), [[reference.dcka(X, Y, Z)]], 1e-5)
            assert_close(DRSA()(x, y, z), reference.drsa(X, Y, Z), 1e-4)


def inside_shard_map():
    model, mesh = Student(), jax.make_mesh((2, 2), ("a", "b"))
    axes, rows = ("a", "b"), P(("a", "b"))
    with jax.set_mesh(mesh):
        x, y, z, mask = jax.device_put((X, Y, Z, KEPT), NamedSharding(mesh, rows))
        for method, check in [*((route, True) for route in ROUTES), ("auto", False)]:

            def step(model, *batch, method=method):
                value, gradients = jax.value_and_grad(training_loss)(model, *batch, axes, method)
                return value, jax.lax.pmean(gradients, axes)

            specs = {"in_specs": (P(), rows, rows, rows), "out_specs": P(), "check_vma": check}
            assert_whole_batch(model, *jax.jit(jax.shard_map(step, **specs))(model, y, z, mask))

        each = jax.shard_map(lambda *a: dcka_loss(*a, axis_name=axes)[None], out_specs=rows)
        assert_close(jax.jit(each)(x, y, z), [1 - reference.dcka(X, Y, Z, debiased=True)] * 4, 1e-5)


def sharded_capture():
    mesh, model = jax.make_mesh((4,), ("rows",)), nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
    tokens, real = gaussian(16, 5, 4), np.arange(5) < np.arange(16)[:, None] % 4 + 2
    full = tokens @ np.asarray(model.layers[0].kernel[...], float)
    x, mask = jax.device_put((tokens, real), NamedSharding(mesh, P("rows")))
    for options, wanted in [
        ({"batch_size": 8}, full),
        ({"batch_size": 5}, full),
        ({"standardize": True}, (full - full.mean(0)) / full.std(0)),
        ({"pool": "tokens", "pool_mask": mask}, full[real]),
    ]:
        assert_close(capture(model, x, **options)["layers.0"], wanted, 1e-5)


def two_hosts(folder="store"):
    rank = jax.process_index()
    lazy = OnDemand(LAYERS)
    wanted = table(DCKA(), LAYERS, LAYERS)
    assert_close(sweep(lazy, inputs=Z, mesh=MESH, store=folder), wanted, 1e-5)
    # Both look at the first entry, to tell a flat mapping from a nested one.
    assert lazy.reads == dict.fromkeys([0, 1, 2, 3] if rank == 0 else [0, 4, 5, 6], 1)
    assert_close(load_store(folder), wanted, 1e-5)

    more = {"new": X, **LAYERS, "last": X**2}
    assert_close(sweep(more, inputs=Z, mesh=MESH, store=folder), table(DCKA(), more, more), 1e-5)
    few, key = {0: X, 1: Y}, jax.random.key(0)
    halves = sweep(few, measure=CKA(), mesh=MESH, resamples=10, key=key).sel(x=0, y=1)
    rows = half_sample(key, 9, len(X))
    assert_close(halves.sel(resample=10), reference.cka(X[rows], Y[rows]), 1e-5)
    with pytest.raises((ValueError, RuntimeError), match=r"xs\['bad'\] has 59"):
        sweep(OnDemand({"good": X, "bad": X[1:]}), inputs=Z, mesh=MESH)
    split_sweep(folder)

    class Unreadable(OnDemand):
        def __getitem__(self, key):
            if rank == 1 and key == "second":
                raise OSError("the disk is gone")
            return super().__getitem__(key)

    x, _, z = triple(n=203, p=250, q=30, p0=40)
    budget = HALF_A_MATRIX[DCKA]
    with pytest.raises((OSError, RuntimeError), match="the disk is gone"):
        sweep(Unreadable({"first": x, "second": x**2}), inputs=z, memory=budget, mesh=MESH)


for check in sys.argv[1:]:
    globals()[check]()
