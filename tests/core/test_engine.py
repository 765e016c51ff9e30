"""The table engine: both orders of summation, and all that goes through it."""

import subprocess
import sys
import types
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    CKA_FAMILY,
    EPS,
    OnDemand,
    assert_close,
    cosines,
    equations,
    expected,
    gaussian,
    mesh_of,
    networks,
    triple,
)

import jdsim
from jdsim import CKA, DCKA, RSA, Confounders, Deconfounded, pairwise, sweep
from jdsim.core import engine, steps
from jdsim.core.arguments import from_cuda
from jdsim.selftest import reference
from jdsim.sweeps import programs

X, Y, Z = triple()
FACTORED = "auto", "lowrank"
LINEAR = [
    m for m in CKA_FAMILY if m.kernel == "linear" and getattr(m, "method", "auto") in FACTORED
]


def layers(n, widths):
    inputs = gaussian(n, 8)
    return [networks(inputs, p, seed=2 * i)[0] for i, p in enumerate(widths)], inputs


def bound(measure, x, z):
    """Debiasing drops a huge row's own entry, and so keeps little of the projected matrix."""
    is_projected = measure.deconfounded and measure.psd
    return max(1e-5, is_projected * EPS / reference.kept(x, z, debiased=measure.debiased))


def in_order(measure, order, xs, ys, inputs):
    def stacks(side):
        return side and [engine.stack_of_one(measure.prepare(x, inputs)) for x in side]

    return engine.table(measure, stacks(xs), stacks(ys), order=order)


@pytest.mark.parametrize("order", ["pairs", "tiles"])
@pytest.mark.parametrize("measure", LINEAR, ids=repr)
@pytest.mark.costly
def test_both_orders_with_mixed_widths_and_a_prime_count_of_rows(measure, order):
    # More columns than rows in all, so that pairs are multiplied in parts.
    xs, z = layers(61, [20, 20, 7, 20, 20])
    xs[1][3] *= 1e4
    table = jax.jit(in_order, static_argnums=(0, 1))
    wanted = cosines(measure, xs, z)
    assert_close(table(measure, order, xs, None, z), wanted, bound(measure, xs[1], z))
    assert_close(table(measure, order, xs[:2], xs[1:], z), wanted[:2, 1:], bound(measure, xs[1], z))


@pytest.mark.parametrize("order", ["pairs", "tiles"])
@pytest.mark.parametrize("measure", LINEAR, ids=repr)
@pytest.mark.costly
def test_gradients_and_vmap_in_both_orders(measure, order):
    (x, *others), z = layers(61, [20, 20, 7])
    # The projection rounds at the size of that row's own entry, which debiasing then drops.
    others[1][3] *= 1e2 if measure == DCKA(debiased=True) else 1e4
    weights, direction = gaussian(2, 3), np.float64(gaussian(61, 20, seed=9))

    def total(x):
        return jnp.sum(weights * in_order(measure, order, [x, x**2], [x, *others], z))

    def wanted(x):
        return np.sum(weights * cosines(measure, [x, x**2, x, *others], z)[:2, 2:])

    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(np.stack([x, x[::-1]]))
    assert_close(values, [wanted(x), wanted(x[::-1])], 3e-5)
    slope = (wanted(x + 1e-6 * direction) - wanted(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(np.vdot(gradients[0], direction), slope, rtol=2e-3)


@pytest.mark.parametrize("measure", LINEAR, ids=repr)
def test_dense_layers_beside_factors(measure):
    xs, z = layers(301, [20, 400, 20, 7])
    assert_close(pairwise(xs, inputs=z, measure=measure), cosines(measure, xs, z), 1e-5)


@pytest.mark.parametrize("measure", [jdsim.Procrustes(), jdsim.CCA(weighted=True)], ids=repr)
def test_whole_rows_of_cells_pass_bad_layers_by(measure):
    def row(x):
        return pairwise([x], [Y, np.nan * Y, Y**2, X], measure=measure)[0]

    wanted = [expected(measure, X**3, y) for y in (Y, Y**2, X)]
    assert_close(np.delete(row(X**3), 1), wanted, 1e-5)
    assert np.isnan(row(X**3)[1])
    assert np.isfinite(jax.grad(lambda x: jnp.nansum(row(x)))(X**3)).all()


def products(count, n, widths):
    """The shapes that the matrix products in a table of CKA give."""
    xs = [jax.ShapeDtypeStruct((n, p), np.float32) for p in widths] * count
    jaxpr = jax.make_jaxpr(lambda xs, ys: pairwise(xs, ys, measure=CKA()))(xs, xs).jaxpr
    found = (e for e in equations(jaxpr) if e.primitive.name == "dot_general")
    return [e.outvars[0].aval.shape for e in found]


def test_the_cheaper_order_is_taken():
    assert (2 * 512, 2 * 512) in products(2, 2000, [512])
    many = products(32, 2000, [512])
    assert (32, 32) in many
    assert max(map(np.prod, many)) < 2000**2


@pytest.mark.parametrize(("count", "n"), [(1, 5000), (60, 200)], ids=["pairs", "tiles"])
def test_the_program_grows_with_the_widths_and_not_with_their_pairs(count, n):
    two, four, six = (len(products(count, n, range(10, 10 + 10 * k, 10))) for k in (2, 4, 6))
    assert six - four == four - two


@pytest.mark.parametrize(
    ("measure", "n", "widths"),
    [
        (CKA(), 3000, [64, 512]),
        (CKA(), 500, [8]),
        (CKA(debiased=True), 20_000, [16, 256]),
        (DCKA(psd=False), 500, [64]),
        (DCKA(psd=False), 20_000, [64]),
        (RSA(), 500, [8]),
        (jdsim.CCA(), 2000, [64, 64, 128]),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_a_block_takes_no_more_memory_than_the_plan_allows(measure, n, widths):
    z = jax.ShapeDtypeStruct((n, 8), np.float32)
    edge = [
        jax.eval_shape(jax.vmap(measure.prepare, (0, None)), np.zeros((16, n, p), "f4"), z)
        for p in widths
    ]
    mesh = mesh_of(1)
    used = programs.compare.lower(measure, mesh, edge, edge, None).compile().memory_analysis()
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(edge))
    assert used.argument_size_in_bytes + used.temp_size_in_bytes <= 8 * size


def test_values_reach_the_disk_only_if_they_do_not_fit(monkeypatch):
    written, memmap = set(), np.memmap
    monkeypatch.setattr(np, "memmap", lambda *a, **k: written.add(a[0]) or memmap(*a, **k))
    xs, z = layers(60, [20] * 40)
    for memory, overflows in [("1MiB", False), ("200KiB", True)]:
        scores = sweep(dict(enumerate(xs)), inputs=z, memory=memory)
        assert_close(scores, cosines(DCKA(), xs, z), 1e-5)
        assert bool(written) == overflows


@pytest.mark.slow
def test_a_large_lazy_entry_moves_earlier_values_off_the_device():
    xs, _ = layers(60, [20] * 20 + [50])
    scores = sweep(OnDemand(dict(enumerate(xs))), measure=CKA(), memory=165_000)
    assert_close(scores, cosines(CKA(), xs), 1e-5)


def test_the_next_entry_is_read_before_the_last_is_waited_for(tmp_path):
    seen = []

    class Watching(OnDemand):
        def __getitem__(self, key):
            seen.append(len(list(tmp_path.rglob("*.npz"))))
            return super().__getitem__(key)

    sweep(Watching({k: X**k for k in (1, 2, 3)}), measure=CKA(), store=tmp_path)
    # At each read, the entry before it has not yet been taken back from the device.
    assert seen == [0, 0, 1]


CHECKPOINTS = {step: {"a": np.tanh(X * step), "b": np.sin(X * step)} for step in (1, 2, 3)}
BASELINES = {"b": Z**2, "a": Z}


def against_the_last(baselines):
    return [
        [reference.dcka(x, CHECKPOINTS[3][layer], baselines[layer]) for layer, x in model.items()]
        for model in CHECKPOINTS.values()
    ]


@pytest.mark.parametrize(("mapping", "memory"), [(dict, None), (OnDemand, None), (dict, 120_000)])
def test_checkpoints_share_each_layers_confounder(mapping, memory, monkeypatch):
    """With little memory, some confounders wait on disk while another is used."""
    prepared, prepare_inputs = [], steps.prepare_inputs

    def counting(measure, inputs, mask):
        prepared.extend([1] * (not isinstance(inputs, steps.PreparedInputs)))
        return prepare_inputs(measure, inputs, mask)

    monkeypatch.setattr(steps, "prepare_inputs", counting)
    baselines = {power: Z**power for power in (4, 3, 2, 1)}
    models = {s: {p: np.sin(X * s / p / 10) for p in (1, 2, 3, 4)} for s in (10, 20, 30)}
    inputs = mapping(baselines)
    scores = sweep(models, models[30], inputs=inputs, match="layer", memory=memory)
    wanted = [
        [reference.dcka(x, models[30][p], baselines[p]) for p, x in model.items()]
        for model in models.values()
    ]
    assert_close(scores, wanted, 1e-5)
    assert len(prepared) == 4
    assert mapping is dict or inputs.reads == dict.fromkeys(baselines, 1)


@pytest.mark.slow
def test_confounders_by_layer_among_others_in_streams_and_in_halves():
    both = {layer: Confounders(z, Y[:, :1]) for layer, z in BASELINES.items()}
    options = {"inputs": Confounders(BASELINES, Y[:, :1]), "match": "layer"}
    scores = sweep(CHECKPOINTS, CHECKPOINTS[3], resamples=10, key=jax.random.key(0), **options)
    assert_close(scores.sel(resample=0), against_the_last(both), 1e-5)
    streamed = jdsim.stream([(CHECKPOINTS, CHECKPOINTS[3], BASELINES)], match="layer")
    assert_close(streamed, against_the_last(BASELINES), 1e-4)


def test_keys_that_could_be_models_or_layers():
    models = {"a": CHECKPOINTS[1], "b": CHECKPOINTS[2]}
    with pytest.raises(ValueError, match="either the models or the layers"):
        sweep(models, {"y": Y}, inputs=BASELINES, inputs_y=Z)
    scores = sweep(models, {"y": Y}, inputs=dict.fromkeys(models, BASELINES), inputs_y=Z)
    assert_close(scores.loc["b", "b"], reference.dcka(CHECKPOINTS[2]["b"], Y, Z**2, Z), 1e-5)
    with pytest.raises(ValueError, match=r"no confounder for xs\[...\]\['b'\]"):
        sweep(CHECKPOINTS, inputs={"a": Z})


class Angular:
    def score(self, a, b):
        return jnp.arccos(super().score(a, b))


class Squaring:
    def embed(self, x):
        return super().embed(x**2)


@dataclass(frozen=True, kw_only=True)
class Angle(Angular, CKA):
    pass


@dataclass(frozen=True, kw_only=True)
class OfSquares(Squaring, CKA):
    pass


class AngleOfSquares(Angular, OfSquares):
    pass


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        (Angle, lambda x, y: np.arccos(reference.cka(x, y))),
        (OfSquares, lambda x, y: reference.cka(x**2, y**2)),
        (AngleOfSquares, lambda x, y: np.arccos(reference.cka(x**2, y**2))),
    ],
)
def test_a_mixin_gets_its_own_answer_everywhere(kind, wanted):
    measure, key, ys = kind(), jax.random.key(0), {0: Y, 1: Y**2}
    row = [wanted(X, y) for y in ys.values()]
    assert_close(measure(X, Y), row[0], 1e-5)
    assert_close(pairwise([X], ys, measure=measure)[0], row, 1e-5)
    assert_close(sweep({0: X}, ys, measure=measure, precision="fast")[0], row, 1e-3)
    order = np.asarray(jax.random.permutation(jax.random.fold_in(key, 2), 60))
    test = jdsim.permutation_test(X, Y, measure=measure, key=key, resamples=19)
    assert_close(test.samples[2], wanted(X, Y[order]), 1e-5)
    assert np.isfinite(pairwise([X, X**2], measure=measure)).all()
    with pytest.raises(ValueError, match="cannot be streamed"):
        jdsim.stream([(X, Y)], measure=measure)


def test_a_mixin_inside_and_on_a_deconfounded_measure():
    wanted = [[np.arccos(reference.dcka(X, y, Z)) for y in (Y, Y**2)]]
    for measure in (Deconfounded(Angle()), type("DeconfoundedAngle", (Angular, DCKA), {})()):
        assert_close(pairwise([X], [Y, Y**2], inputs=Z, measure=measure), wanted, 1e-5)


@pytest.mark.slow
def test_a_cuda_tensor_comes_over_by_dlpack(monkeypatch):
    """A CPU tensor that claims to be on a GPU, and a JAX that calls its CPU one."""
    torch = pytest.importorskip("torch")

    class OnGpu(torch.Tensor):
        is_cuda = True
        device = types.SimpleNamespace(index=jax.devices()[0].local_hardware_id)

        def cpu(self):
            raise AssertionError("it went through the host")

        def contiguous(self):
            return self.as_subclass(torch.Tensor).contiguous()

    monkeypatch.setattr(jax, "local_devices", lambda backend=None: jax.devices())
    x = torch.from_numpy(X.T.copy()).T.bfloat16().requires_grad_()
    wanted = expected(DCKA(), x.detach().float().numpy(), Y, Z)
    assert_close(jdsim.dcka(x.as_subclass(OnGpu), Y, Z), wanted, 1e-5)
    assert_close(sweep({0: x.as_subclass(OnGpu)}, {0: Y}, inputs=Z), wanted, 1e-5)

    # JAX must have a copy of its own before torch may use the memory again.
    tensor = torch.tensor(X)
    array = from_cuda(tensor.as_subclass(OnGpu))
    assert array.is_ready()
    tensor.zero_()
    assert_close(array, X, 0)


SHARING = """
import os, jax, jdsim, numpy, torch
from jax._src import xla_bridge

def start(start=xla_bridge.backends):
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    return start()
assert not xla_bridge.backends_are_initialized()
xla_bridge.backends = start
x = torch.randn(12, 4)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "jdsim.compare(torch.nn.Sequential(torch.nn.Linear(4, 4)), data=x, chance=False)",
        "jdsim.torch.dcka_loss(x, x**2, x**3)",
    ],
)
def test_jax_starts_without_taking_the_card_from_pytorch(call, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    subprocess.run([sys.executable, "-c", SHARING + call], check=True)
