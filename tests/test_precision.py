"""`precision="fast"`: its bound of 1e-3 against float64, and where it stays exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, equations, expected, gaussian, networks, patches, triple
from test_hard_inputs import replaced

from jdsim import (
    CCA,
    CKA,
    DCKA,
    DRSA,
    RSA,
    DistanceCorrelation,
    load_store,
    pairwise,
    sweep,
)

N = 1500
PIXELS = patches(N, 4)
X, Y, _ = networks(PIXELS, 20, 20)
LABELS = np.eye(20, dtype=np.float32)[np.minimum(np.arange(N) % 30, 2)]
HARD = {
    "plain": X,
    "huge": X * np.float32(1e25),
    "tiny": X * np.float32(1e-25),
    "offset": X + 1000,
    "dead units": replaced(X, np.s_[:, 1:15], 0),
    "duplicated columns": replaced(X, np.s_[:, 1:], X[:, :1]),
    "duplicated rows": X[np.arange(N) % 7],
    "one huge row": replaced(X, 5, 1e4 * X[5]),
    "one large row": replaced(X, 5, 10 * X[5]),
    "one huge column": replaced(X, np.s_[:, 5], 1e4 * X[:, 5]),
    "skewed labels": LABELS,
    "other labels": np.roll(LABELS, 1, 0) * np.float32(1.003),
    "counts": (2 * X).round(),
    "independent": gaussian(N, 20),
}
ROUNDED = [CKA(), DCKA(), CKA(kernel="rbf"), DRSA(correlation="pearson"), DistanceCorrelation()]


@pytest.mark.parametrize("measure", ROUNDED, ids=repr)
def test_the_bound_on_hard_inputs(measure):
    ys = {"y": Y, "labels": LABELS + np.roll(LABELS, 1, 0), "row": replaced(Y, 5, 100 * Y[5])}
    scores = sweep(HARD, ys, inputs=PIXELS, measure=measure, precision="fast")
    # Exact tables are held to float64 elsewhere. Here one row shows that they are the standard.
    exact = sweep(HARD, ys, inputs=PIXELS, measure=measure)
    assert_close(exact[0], [expected(measure, X, y, PIXELS) for y in ys.values()], 1e-4)
    assert_close(scores, exact, 9e-4)
    assert abs(scores - exact).max() > 2e-6


@pytest.mark.parametrize("n", [60, 420, 830])
@pytest.mark.slow
def test_the_bound_on_labels_whose_entries_are_all_alike(n):
    """The hardest kind: few columns, and scores near 1 or a half. Scales move the rounding."""
    rng = np.random.default_rng(n)
    labels = rng.integers(0, 2, n)
    flipped = [labels ^ (rng.random(n) < share) for share in np.geomspace(0.001, 0.3, 40)]
    xs = {i: np.float32(rng.uniform(1, 2) * np.eye(2)[one]) for i, one in enumerate(flipped)}
    wanted = np.corrcoef(flipped) ** 2
    assert_close(sweep(xs, measure=CKA(), precision="fast"), wanted, 1e-3)


@pytest.mark.parametrize("measure", [CKA(), RSA()], ids=repr)
def test_few_rows_stay_exact(measure):
    x, y = np.float32([[1.1, 2.3, 3.2, 4.9], [1.7, 3.1, 2.2, 4.3]])
    scores = sweep({0: x, 1: y}, measure=measure, precision="fast")
    assert_close(scores[0, 1], expected(measure, x, y), 1e-6)


@pytest.mark.parametrize("measure", [CKA(debiased=True), DCKA(psd=False), CCA()], ids=repr)
def test_measures_that_cannot_keep_the_bound_stay_exact(measure):
    scores = sweep({0: X, 1: Y}, inputs=PIXELS, measure=measure, precision="fast")
    assert_close(scores[0, 1], expected(measure, X, Y, PIXELS), 1e-5)


def test_bad_layers_spoil_only_their_own_cells():
    xs = {"x": X, "dead": 0 * X, "nan": replaced(X, (3, 3), np.nan)}
    with pytest.warns(RuntimeWarning, match=r"xs\['dead'\], xs\['nan'\]"):
        scores = sweep(xs, {"y": Y}, measure=CKA(), precision="fast")
    assert_close(scores[0], expected(CKA(), X, Y), 1e-3)
    assert np.isnan(scores[1:]).all()


def test_a_store_keeps_the_two_apart(tmp_path, work):
    def run(precision, **ys):
        return sweep({"x": X}, ys, measure=CKA(), store=tmp_path, precision=precision)

    fast = run("fast", y=Y)
    assert max(path.stat().st_size for path in tmp_path.rglob("*.npz")) < 0.6 * X.nbytes
    assert fast.attrs["precision"] == "fast"
    assert load_store(tmp_path, measure=CKA()).identical(fast)
    exact = run("exact", y=Y)
    assert_close(exact, expected(CKA(), X, Y), 1e-6)
    assert work == {"prepared": 4, "cells": 2}
    with pytest.raises(ValueError, match=r"precision='fast'.*precision='exact'"):
        load_store(tmp_path)
    assert load_store(tmp_path, precision="exact").identical(exact)
    assert load_store(tmp_path, precision="fast").identical(fast)
    assert_close(run("fast", y=Y, new=Y**2)[0], [expected(CKA(), X, y) for y in (Y, Y**2)], 1e-3)
    assert work == {"prepared": 5, "cells": 3}


def fast_table(x):
    return pairwise([x, x**2], [Y], measure=CKA(), precision="fast")


def test_pairwise_multiplies_in_bfloat16_on_accelerators_alone():
    traced = jax.jit(fast_table).trace(X)
    for platform in ("cuda", "tpu", "cpu"):
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        quick = [line for line in lines if "dot_general" in line and "bf16" in line]
        assert bool(quick) == (platform != "cpu")
        assert all(line.endswith("xf32>") for line in quick)
    exact = jax.make_jaxpr(lambda x: pairwise([x, x**2], [Y], measure=CKA()))(X).jaxpr
    assert all(v.aval.dtype != jnp.bfloat16 for e in equations(exact) for v in e.outvars)


@pytest.mark.slow
def test_an_accelerators_branches_run_on_a_cpu(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, default, **_: default(*a))
    measure, direction = CKA(max_bytes=2**30 + 1), np.float64(gaussian(N, 20))

    def total(x):
        return pairwise([x, x[::-1]], [Y], measure=measure, precision="fast").sum()

    def wanted(x):
        return expected(measure, x, Y) + expected(measure, x[::-1], Y)

    value, gradient = jax.value_and_grad(total)(X)
    assert 1e-6 < abs(value - wanted(X)) < 1e-3
    slope = (wanted(X + 1e-6 * direction) - wanted(X - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(np.vdot(gradient, direction), slope, rtol=2e-3)
    spiked = HARD["one huge row"]
    assert_close(total(spiked), wanted(spiked), 1e-6)


@pytest.mark.parametrize("function", [sweep, pairwise])
def test_an_unknown_precision(function):
    with pytest.raises(ValueError, match=r"precision='bf16' is not known\. Choose from 'exact'"):
        function({0: triple()[0]}, measure=CKA(), precision="bf16")
