"""How many programs a first call compiles, which is most of its time."""

import jax
import numpy as np
import pytest
from cases import assert_close, gaussian

from jdsim import CKA, DCKA, Deconfounded, stream, sweep
from jdsim.linalg import routes
from jdsim.selftest import reference


@pytest.fixture
def compiled(caplog):
    """The count so far. Each test has rows of its own, so that it finds nothing compiled."""
    with jax.log_compiles():
        yield lambda: sum(r.getMessage().startswith("Compiling") for r in caplog.records)


def layers(n, count):
    inputs = gaussian(n, 16)
    made = {p: np.tanh(inputs @ gaussian(16, p, seed=p)) for p in range(8, 8 + 8 * count, 8)}
    return made, inputs, reference.dcka(made[8], made[8 * count], inputs)


def test_a_sweep_of_twelve_widths(compiled):
    xs, inputs, wanted = layers(201, 12)
    assert_close(sweep(xs, inputs=inputs)[0, -1], wanted, 1e-5)
    assert 0 < compiled() <= 6


def test_equal_shapes_share_their_programs(compiled):
    xs = {i: gaussian(205, 8, seed=i) for i in range(19)}
    assert_close(sweep(xs, measure=CKA())[0, -1], reference.cka(xs[0], xs[18]), 1e-5)
    assert 0 < compiled() <= 5


@pytest.mark.slow
def test_removing_directions_takes_no_more_programs(compiled):
    xs, inputs, _ = layers(204, 8)
    scores = sweep(xs, inputs=inputs, measure=Deconfounded(CKA(), directions=5))
    ends = (reference.residual_features(xs[p], inputs, directions=5) for p in (8, 64))
    assert_close(scores[0, -1], reference.cka(*ends), 1e-5)
    assert 0 < compiled() <= 6


@pytest.mark.slow
def test_where_widths_need_programs_of_their_own_they_grow_linearly(compiled):
    xs, inputs, wanted = layers(202, 4)
    assert_close(sweep(xs, inputs=inputs, measure=DCKA(method="lowrank"))[0, -1], wanted, 1e-5)
    assert 4 < compiled() <= 4 + 2


@pytest.mark.slow
def test_a_stream_of_four_widths(compiled):
    xs, inputs, wanted = layers(203, 4)
    assert_close(stream([(xs, None, inputs)])[0, -1], wanted, 1e-5)
    assert 0 < compiled() <= 5


def test_auto_gives_a_gpu_no_eigh_that_it_cannot_run(monkeypatch):
    def has_eigh(n):
        shapes = [jax.ShapeDtypeStruct((n, p), np.float32) for p in (64, 64, 40_000)]
        traced = jax.jit(DCKA(max_bytes=2**40)).trace(*shapes)
        return "syev" in traced.lower(lowering_platforms=("cuda",)).as_text()

    # There is no GPU here, so the CPU takes its constants.
    monkeypatch.setitem(routes.PLATFORMS, "cpu", routes.PLATFORMS["gpu"])
    assert has_eigh(25_000)
    assert not has_eigh(25_001)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_no_float64_is_taken_apart_on_a_tpu(kernel):
    shapes = [jax.ShapeDtypeStruct((30, 20), np.float64)] * 3
    text = (
        jax.jit(DCKA(kernel=kernel, psd=False))
        .trace(*shapes)
        .lower(lowering_platforms=("tpu",))
        .as_text()
    )
    assert not [line for line in text.splitlines() if "bitcast" in line and "f64" in line]
