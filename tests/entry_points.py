"""Every public function that takes examples, on one layout of them. `test_mesh.py` starts this."""

import contextlib
import sys
import traceback
import warnings

import jax
import processes

processes.set_up_devices()

import numpy as np
import pytest
from cases import OnDemand, assert_close, cosines, gaussian, networks, triple
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdsim
from jdsim import CCA, CKA, DCKA, RSA, Confounders, Deconfounded, moments, stats
from jdsim.selftest import reference

LAYOUT, *ONLY = sys.argv[1:]
AXIS_TYPE = AxisType.Auto if LAYOUT == "automatic" else AxisType.Explicit
MESH = jax.make_mesh((4,), ("rows",), (AXIS_TYPE,))
BOUND = 1e-4


def placed(*arrays):
    if LAYOUT == "unsharded":
        return jax.device_put(arrays)
    rows = NamedSharding(MESH, P("rows"))
    return [jax.make_array_from_callback(a.shape, rows, a.__getitem__) for a in arrays]


def whole(array):
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return np.asarray(array)
    return np.asarray(jax.jit(lambda a: a, out_shardings=NamedSharding(MESH, P()))(array))


def check(found, wanted, bound=BOUND):
    assert_close(whole(found), wanted, bound)


X, Y, Z = triple(n=64)
x, y, z = placed(X, Y, Z)
DCKA_XY = reference.dcka(X, Y, Z)
MODEL = nnx.Sequential(nnx.Linear(8, 12, rngs=nnx.Rngs(0)), nnx.relu)
nnx.update(MODEL, jax.tree.map(np.asarray, nnx.state(MODEL)))
HIDDEN = np.float64(Z) @ MODEL.layers[0].kernel[...]


def pairs():
    check(jdsim.cka(x, y), reference.cka(X, Y))
    check(jdsim.dcka(x, y, z), DCKA_XY)
    check(jdsim.rsa(x, y), reference.rsa(X, Y))
    check(jdsim.drsa(x, y, z), reference.drsa(X, Y, Z))
    (mask,) = placed(kept := np.arange(64) < 50)
    check(jdsim.dcka(x, y, z, mask=mask), reference.dcka(X[kept], Y[kept], Z[kept]))


def other_measures():
    others = jdsim.Procrustes(), jdsim.CKNNA(), jdsim.MutualKNN(), jdsim.Predictivity()
    for measure in (*others, jdsim.DistanceCorrelation(), CCA(max_chance=1)):
        check(measure(x, y), reference.score(measure, X, Y))
    measure = Deconfounded(CKA(debiased=True), directions=2)
    check(measure(x, y, z), reference.score(measure, X, Y, Z))


def refusals():
    (distances,) = placed(np.float32(np.linalg.norm(X[:, None] - X, axis=2)))
    with pytest.raises(ValueError, match="precomputed"):
        jdsim.cka(distances, y)


def prepared():
    confounder = DCKA().prepare_inputs(z)
    check(DCKA().compare(*(DCKA().prepare(a, confounder) for a in (x, y))), DCKA_XY)


def dense_steps():
    k, k0, wanted = jdsim.gram(x), jdsim.gram(z), [reference.gram(a) for a in (X, Z)]
    check(jdsim.hsic(k, k0) / reference.hsic(*wanted), 1)
    rest = reference.project_psd(reference.deconfound(*wanted))
    check(jdsim.project_psd(jdsim.deconfound(k, k0)), rest)
    check(jdsim.distances(z), ((Z[:, None] - Z) ** 2).sum(2), 1e-3)


def fingerprint():
    a, b = (whole(jdsim.fingerprint(layer, z, precision=0.05)) for layer in (x, y))
    check(a @ b, DCKA_XY, 0.05)


def pairwise():
    check(jdsim.pairwise([x, y], inputs=z), cosines(DCKA(), [X, Y], Z))
    check(jdsim.pairwise([x], [y], inputs=z, precision=0.05), [[DCKA_XY]], 0.05)


def losses():
    wanted = 1 - reference.dcka(X, Y, Z, debiased=True)
    check(jdsim.dcka_regularizer({"a": x}, {"a": y}, z)[0], wanted)
    value, gradient = jax.jit(jax.value_and_grad(jdsim.dcka_loss))(x, y, z)
    step = 1e-6 * np.float64(gaussian(*X.shape, seed=9))
    up, down = (1 - reference.dcka(X + s, Y, Z, debiased=True) for s in (step, -step))
    check(value, wanted)
    check(2 * np.vdot(whole(gradient), step) / (up - down), 1, 1e-2)
    # A program cannot close over an array of several hosts.
    if LAYOUT != "hosts":
        check(jax.jit(lambda student: jdsim.dcka_loss(student, y, z))(x), wanted)


def sweep():
    many = [networks(Z, seed=2 * i)[0] for i in range(7)]
    layers, wanted = dict(enumerate(placed(*many))), cosines(DCKA(), many, Z)
    check(jdsim.sweep(layers, inputs=z), wanted)
    check(jdsim.sweep(OnDemand(layers), inputs=z, mesh=MESH, precision=0.05), wanted, 0.05)
    (extra,) = placed(Z**2)
    several = jdsim.sweep({0: x}, {0: y}, inputs=Confounders(z, extra))
    check(several, [[reference.dcka(X, Y, Confounders(Z, Z**2))]])
    measure = CCA(max_chance=1)
    cells = [[reference.cca(a, b) for b in many] for a in many]
    check(jdsim.sweep(layers, measure=measure, mesh=MESH), cells)


def resampled_sweeps():
    halves = jdsim.sweep({0: x}, {0: y}, inputs=z, resamples=10, key=jax.random.key(0))
    check(halves.sel(resample=0), [[DCKA_XY]])
    found = stats.calibrate({0: x}, {0: y}, measure=CKA(), key=jax.random.key(0), permutations=19)
    check(found.score, [[reference.cka(X, Y)]])


def streams():
    batches = [placed(X[rows], Y[rows], Z[rows]) for rows in (slice(24), slice(24, None))]
    check(jdsim.stream(batches).item(), DCKA_XY)
    state = moments.init(x, y, z)
    state = moments.merge(*(moments.update(state, *batch) for batch in batches))
    check(moments.finalize(state), DCKA_XY)


def statistics():
    check(jdsim.interval(x, y, z, key=jax.random.key(0), resamples=10).value, DCKA_XY)
    check(jdsim.permutation_test(x, y, z, key=jax.random.key(0), resamples=19).value, DCKA_XY)
    check(jdsim.diagnose(x, z).kept, reference.kept(X, Z))


def influence():
    """Leaving a row out moves the score by about its influence, up to a factor and a sign."""
    without = [reference.dcka(*(np.delete(a, i, 0) for a in (X, Y, Z))) for i in range(64)]
    assert abs(np.corrcoef(jdsim.influence(x, y, z), without)[0, 1]) > 0.95


def subjects_and_domains():
    measure = RSA(correlation="pearson")
    ceiling = stats.noise_ceiling([x, y], measure=measure)
    check(ceiling.lower, reference.score(measure, X, Y))
    near, far = (
        stats.domain_similarity(z, a, key=jax.random.key(0)) for a in placed(Z + 0.01, Z + 9)
    )
    assert near > far


def capture():
    def layer(*data, **options):
        return jdsim.capture(MODEL, *data, **options)["layers.0"]

    check(layer(z), HIDDEN)
    check(layer(z, batch_size=24), HIDDEN)
    check(layer(iter(placed(Z[:24], Z[24:]))), HIDDEN)
    check(layer(z, standardize=True), (HIDDEN - HIDDEN.mean(0)) / HIDDEN.std(0))
    real = np.arange(4) < np.arange(16)[:, None] % 4 + 1
    tokens, mask = placed(Z.reshape(16, 4, 8), real)
    check(layer(tokens, pool="tokens", pool_mask=mask), HIDDEN[real.ravel()])
    wanted = [[reference.dcka(HIDDEN, Y, Z)]]
    check(jdsim.sweep(jdsim.capture(MODEL, z), {0: y}, inputs=z), wanted)


def lazy_captures():
    """The values are NumPy arrays, but making one takes all hosts."""

    class Captures(OnDemand):
        def __getitem__(self, key):
            return jdsim.capture(MODEL, super().__getitem__(key), batch_size=32)["layers.0"]

    data = [Z, np.abs(Z), np.sin(Z)]
    layers = [np.float64(a) @ MODEL.layers[0].kernel[...] for a in data]
    found = jdsim.sweep(Captures(dict(enumerate(placed(*data)))), measure=CKA(), mesh=MESH)
    check(found, cosines(CKA(), layers))


def baseline():
    copies = []

    def randomize(model, key):
        copies.append(jdsim.models.untrained(model, key))
        return copies[-1]

    factor = jdsim.baseline(MODEL, z, key=jax.random.key(0), networks=2, randomize=randomize)[
        "layers.0"
    ]
    grams = [reference.gram(Z @ whole(one.layers[0].kernel[...])) for one in copies[-2:]]
    check(factor @ factor.T, np.mean(grams, 0))


def compare():
    other = nnx.Sequential(nnx.Linear(8, 12, rngs=nnx.Rngs(1)), nnx.relu)
    nnx.update(other, jax.tree.map(np.asarray, nnx.state(other)))
    result = jdsim.compare(MODEL, other, z, measures=[CKA()], networks=3)
    check(result.CKA.item(), reference.cka(HIDDEN, Z @ other.layers[0].kernel[...]))


CHECKS = [pairs, other_measures, refusals, prepared, dense_steps, fingerprint, pairwise, losses]
CHECKS += [sweep, resampled_sweeps, streams, statistics, influence, subjects_and_domains]
CHECKS += [capture, lazy_captures, baseline, compare]

warnings.simplefilter("error", RuntimeWarning)
failed = []
with jax.set_mesh(MESH) if LAYOUT == "explicit" else contextlib.nullcontext():
    for run in CHECKS:
        try:
            if run.__name__ in ONLY or not ONLY:
                run()
        except Exception:
            failed.append(run.__name__)
            traceback.print_exc()
sys.exit(f"failed: {failed}" if failed else 0)
