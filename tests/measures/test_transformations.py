"""jit, vmap, export and the precision of every product."""

import os
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import (
    DIFFERENTIABLE,
    MEASURES,
    assert_close,
    equations,
    expected,
    networks,
    patches,
    tolerance,
    triple,
)

import jdsim
from jdsim import CKA, DCKA, DRSA, RSA

# Between them these reach the dense, direct and iterated forms, and blocked products.
SHAPES = {
    "small": [(60, 20), (60, 24), (60, 8)],
    "iterated": [(20_000, 32), (20_000, 512), (20_000, 512)],
    "wide": [(640, 32), (640, 5000), (640, 700)],
}


def abstract(shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in SHAPES[shapes]]


def with_gradient(measure):
    if getattr(measure, "correlation", None) == "spearman":
        return lambda *arrays: measure(*arrays)
    return jax.value_and_grad(lambda *arrays: measure(*arrays), argnums=(0, 1, 2))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_same_score(self):
        x, y, z = triple()
        assert_close(self.variant(jdsim.cka)(x, y), expected(CKA(), x, y), 1e-5)
        assert_close(self.variant(jdsim.dcka)(x, y, z), expected(DCKA(), x, y, z), 1e-5)
        assert_close(self.variant(jdsim.rsa)(x, y), expected(RSA(), x, y), 1e-4)
        assert_close(self.variant(jdsim.drsa)(x, y, z), expected(DRSA(), x, y, z), 1e-4)


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
@pytest.mark.slow
@pytest.mark.costly
def test_vmap_over_model_pairs(measure):
    z = triple()[2]
    xs, ys, _ = map(np.stack, zip(*(networks(z, seed=seed) for seed in range(3)), strict=True))
    xs[2] = 1
    scores = jax.vmap(lambda x, y: measure(x, y, z))(xs, ys)
    assert_close(
        scores[:2], [expected(measure, xs[i], ys[i], z) for i in (0, 1)], tolerance(measure)
    )
    assert np.isnan(scores[2])


@pytest.mark.slow
def test_vmap_of_gradients_on_the_iterated_route():
    z = patches(620, 13)
    xs, ys, _ = map(np.stack, zip(*(networks(z, 24, 24, seed) for seed in (0, 5)), strict=True))
    step = jax.value_and_grad(lambda x, y: jdsim.dcka(x, y, z))
    scores, gradients = jax.jit(jax.vmap(step))(xs, ys)
    for x, y, score, gradient in zip(xs, ys, scores, np.float64(gradients), strict=True):
        up, down = (expected(DCKA(), x + s * gradient, y, z) for s in (1e-3, -1e-3))
        assert_close(score, (up + down) / 2, 1e-5)
        np.testing.assert_allclose(np.sum(gradient**2), (up - down) / 2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "function", [jdsim.dcka, jax.grad(jdsim.dcka), DCKA(psd=False)], ids=range(3)
)
def test_vmap_makes_no_batched_lapack_call_on_a_cpu(function):
    """Two of them at once can deadlock XLA's threads."""
    stacks = [jax.ShapeDtypeStruct((3, *shape), np.float32) for shape in SHAPES["iterated"]]
    traced = jax.jit(jax.vmap(function)).trace(*stacks)
    lines = traced.lower(lowering_platforms=("cpu",)).as_text().splitlines()
    calls = [line for line in lines if "@lapack_" in line]
    assert calls
    assert not any("tensor<3x" in call for call in calls)


@pytest.mark.slow
def test_a_second_call_compiles_nothing(caplog):
    def call_everything(seed):
        x, y, z = triple(33, 5, 6, 4, seed)
        jdsim.dcka_loss(x, y, z, target=0.1 * seed, mask=x[:, 0] > 0)
        jdsim.project_psd(jdsim.deconfound(jdsim.gram(x), jdsim.gram(z)))
        jdsim.hsic(jdsim.distances(x), jdsim.distances(y))
        for measure in (DCKA(), DRSA()):
            measure(x, y, z)
            jdsim.pairwise([x, y], inputs=z, measure=measure)

    with jax.log_compiles():
        call_everything(1)
        assert "Compiling" in caplog.text
        caplog.clear()
        call_everything(2)
    assert "Compiling" not in caplog.text


def test_equal_measures_are_one_static_argument():
    chex.clear_trace_counter()
    score = jax.jit(chex.assert_max_traces(lambda m, x, y: m(x, y), n=1), static_argnums=0)
    x, y, _ = triple()
    for _ in range(2):
        assert_close(score(CKA(debiased=True), x, y), expected(CKA(debiased=True), x, y), 1e-5)


CASES = [
    *(
        (measure, "small")
        for measure in [*MEASURES, DRSA(distance="cosine", correlation="pearson")]
    ),
    (DCKA(), "iterated"),
    (DCKA(), "wide"),
]


@pytest.mark.parametrize(("measure", "shapes"), CASES, ids=repr)
def test_value_and_gradient_export_for_accelerators(measure, shapes):
    export = jax.export.export(jax.jit(with_gradient(measure)), platforms=["tpu", "cuda"])
    module = export(*abstract(shapes)).mlir_module()
    assert "dot_general" in module
    assert "lapack" not in module
    assert "callback" not in module


def test_device_ranking_exports_for_a_cpu():
    exported = jax.export.export(jax.jit(lambda x, y: jdsim.rsa(x, y, ranking="device")))
    x, y, _ = triple()
    assert_close(exported(x, y).call(x, y), expected(RSA(), x, y), 1e-4)


def test_auto_keeps_eigh_off_accelerators_for_dense_matrices():
    matrix = jax.ShapeDtypeStruct((300, 300), np.float32)
    lowered = jax.jit(jdsim.project_psd).trace(matrix)
    assert "syev" in lowered.lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call" not in lowered.lower(lowering_platforms=("cuda",)).as_text()


def assert_highest_precision(function, *arguments):
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    products = [e for e in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert {e.params["precision"] for e in products} == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize(("measure", "shapes"), CASES, ids=repr)
def test_every_product_states_its_precision(measure, shapes):
    assert_highest_precision(with_gradient(measure), *abstract(shapes))


def test_tables_and_building_blocks_state_it_too():
    def everything(x, y, z):
        table = jdsim.pairwise([x, y], inputs=z, measure=DIFFERENTIABLE[3])
        k = jdsim.project_psd(jdsim.deconfound(jdsim.gram(x), jdsim.gram(z)), rescale=True)
        return (
            jnp.sum(table)
            + jdsim.pairwise([x, y], inputs=z).sum()
            + jdsim.hsic(k, jdsim.distances(y))
        )

    assert_highest_precision(jax.value_and_grad(everything, (0, 1, 2)), *abstract("wide"))


@pytest.mark.slow
def test_import_is_light_and_changes_no_setting():
    program = (
        "import sys, jax; before = dict(jax.config.values); import jdsim\n"
        "jdsim.dcka, jdsim.pairwise, jdsim.dcka_loss, jdsim.interval, jdsim.permutation_test\n"
        "assert not {'flax', 'xarray', 'matplotlib', 'torch'} & set(sys.modules)\n"
        "assert before.items() <= jax.config.values.items()\n"
        "jdsim.plot.heatmap, jdsim.io.load, jdsim.models.ResNet, jdsim.datasets.cifar10"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_ranking_does_not_hang_on_a_single_core():
    """The wide inputs are still being prepared when the layers are queued behind them."""
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, jdsim
z = np.random.default_rng(0).standard_normal((500, 3000), dtype=np.float32)
for _ in range(10):
    scores = jdsim.sweep({"a": z[:, :20], "b": 2 * z[:, :20]}, inputs=z, measure=jdsim.DRSA())
    assert abs(scores - 1).max() < 1e-4
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_spearman_inside_shard_map():
    x, y, _ = triple(40)
    mesh, by_pair = jax.make_mesh((1,), ("pairs",)), jax.P("pairs")
    each = jax.shard_map(jax.vmap(RSA()), mesh=mesh, in_specs=by_pair, out_specs=by_pair)
    stacks = jax.device_put((x[None], y[None]), jax.NamedSharding(mesh, by_pair))
    assert_close(jax.jit(each)(*stacks)[0], expected(RSA(), x, y, None), 1e-4)
