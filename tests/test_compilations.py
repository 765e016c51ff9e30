"""How many programs a first call compiles, which is most of its time."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from cases import assert_close, gaussian

from jdsim import DCKA, stream, sweep
from jdsim.linalg import routes
from jdsim.selftest import reference
from jdsim.sweeps import plan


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


@pytest.mark.slow
def test_where_widths_need_programs_of_their_own_they_grow_linearly(compiled, monkeypatch):
    monkeypatch.setattr(plan, "_PREPARE_COMPILE_SECONDS", 0)
    xs, inputs, wanted = layers(202, 4)
    assert_close(sweep(xs, inputs=inputs)[0, -1], wanted, 1e-5)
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

    monkeypatch.setattr(routes, "current_device", lambda: SimpleNamespace(platform="gpu"))
    assert has_eigh(routes.MAX_GPU_EIGH)
    assert not has_eigh(routes.MAX_GPU_EIGH + 1)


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
