"""A user's own measure, with nothing written but `embed` and `score`."""

import shutil
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, half_sample, triple
from flax import nnx

import jdsim
from jdsim import CKA, DCKA, Deconfounded, Measure, io, load_store, models, pairwise, sweep
from jdsim.selftest import reference

X, Y, Z = triple()
KEY = jax.random.key(0)
LAYERS = {"a": X, "b": Y, "c": X**2}


class Parts(NamedTuple):
    unit: jax.Array
    extra: dict


@dataclass(frozen=True, kw_only=True)
class Coverage(Measure):
    """How much of y's Gram lies along x's. It is asymmetric, and NaN on a constant layer."""

    powers: tuple = (1, 1)
    n: int | None = None

    def embed(self, x):
        x = x - x.mean(0)
        x = x / jnp.linalg.norm(x)
        return Parts(x, {"size": jnp.sum((x.T @ x) ** 2)})

    def score(self, a, b):
        shared = jnp.sum((a.unit.T @ b.unit) ** 2)
        return shared ** self.powers[0] / b.extra["size"] ** self.powers[1]


def coverage(x, y):
    k, m = reference.gram(x), reference.gram(y)
    return np.sum(k * m) / np.sum(m * m)


WANTED = [[coverage(x, y) for y in LAYERS.values()] for x in LAYERS.values()]


@pytest.mark.slow
def test_calls_and_transformations():
    measure = Coverage()
    assert abs(coverage(X, Y) - coverage(Y, X)) > 0.01
    assert_close(jax.jit(measure)(X, Y), coverage(X, Y), 1e-5)
    scores = jax.vmap(measure, (0, None))(np.stack([X, 0 * X, X * np.nan]), Y)
    assert_close(scores[0], coverage(X, Y), 1e-5)
    assert np.isnan(scores[1:]).all()
    gradient = np.float64(jax.jit(jax.grad(measure))(X, Y))
    up, down = (coverage(X + step * gradient, Y) for step in (1e-3, -1e-3))
    np.testing.assert_allclose(np.sum(gradient**2), (up - down) / 2e-3, rtol=1e-3)


def test_a_bad_layer_stays_out_of_other_gradients():
    def total(x, others):
        return jnp.nansum(pairwise([x], others, measure=Coverage()))

    gradient = jax.jit(jax.grad(total))
    assert_close(gradient(X, [Y, 0 * Y, Y * np.nan]), gradient(X, [Y] * 3) / 3, 1e-6)


@pytest.mark.slow
def test_tables_are_not_mirrored(tmp_path, work):
    assert_close(pairwise(LAYERS, measure=Coverage()), WANTED, 1e-5)
    scores = sweep(LAYERS, measure=Coverage(), store=tmp_path)
    assert_close(scores, WANTED, 1e-5)
    assert_close(sweep(LAYERS, LAYERS, measure=Coverage(), store=tmp_path), WANTED, 1e-5)
    assert load_store(tmp_path, measure=Coverage()).identical(scores)
    assert work == {"prepared": 3, "cells": 9}
    assert (scores.attrs["n"], scores.attrs["option_n"]) == (60, "null")
    io.save(scores, tmp_path / "scores.nc")


def test_a_store_tells_the_two_orders_apart_and_keeps_any_pytree(tmp_path, work):
    for x, y in ("ab", "ba"):
        scores = sweep({x: LAYERS[x]}, {y: LAYERS[y]}, measure=Coverage(), store=tmp_path)
        assert_close(scores, coverage(LAYERS[x], LAYERS[y]), 1e-5)
    assert work == {"prepared": 2, "cells": 2}


@pytest.mark.slow
def test_statistics():
    measure, rows = Coverage(), half_sample(KEY, 3, 60)
    result = jdsim.interval(X, Y, measure=measure, key=KEY, resamples=10)
    halves = sweep({"x": X}, {"y": Y}, measure=measure, key=KEY, resamples=10)
    assert_close([result.samples[3], halves[0, 0, 4]], coverage(X[rows], Y[rows]), 1e-5)
    order = np.asarray(jax.random.permutation(jax.random.fold_in(KEY, 2), 60))
    test = jdsim.permutation_test(X, Y, measure=measure, key=KEY, resamples=19)
    assert_close(test.samples[2], coverage(X, Y[order]), 1e-5)
    model = nnx.Sequential(nnx.Linear(8, 20, rngs=nnx.Rngs(0)))
    null = models.random_network_scores(model, Z, key=KEY, measure=measure, pairs=1)
    copies = (models.untrained(model, jax.random.fold_in(KEY, i)) for i in (0, 1))
    assert_close(null, coverage(*(copy(Z) for copy in copies)), 1e-5)


def test_its_deconfounded_form():
    wanted = coverage(*(reference.residual_features(a, Z) for a in (X, Y)))
    assert_close(sweep({0: X}, {0: Y}, inputs=Z, measure=Deconfounded(Coverage())), wanted, 1e-5)


def scaled(factor):
    @dataclass(frozen=True, kw_only=True)
    class Scaled(Coverage):
        def score(self, a, b):
            return factor * super().score(a, b)

    return Scaled()


@pytest.mark.slow
def test_two_classes_of_one_name_never_share_scores(tmp_path, work):
    for factor in (1, 2, 1):
        scores = sweep({0: X}, {0: Y}, measure=scaled(factor), store=tmp_path)
        assert_close(scores, factor * coverage(X, Y), 1e-5)
    assert work["cells"] == 2
    assert_close(load_store(tmp_path, measure=scaled(2)), 2 * coverage(X, Y), 1e-5)
    shutil.rmtree(tmp_path)

    impostor = type("CKA", (Coverage,), {"__module__": __name__})
    sweep({0: X}, {0: Y}, measure=CKA(), store=tmp_path)
    assert_close(sweep({0: X}, {0: Y}, measure=impostor(), store=tmp_path), coverage(X, Y), 1e-5)


@pytest.mark.slow
def test_a_subclass_loses_the_fast_paths_of_what_it_rewrites():
    class Tilted(CKA):
        def score(self, a, b):
            return super().score(a, b) * a.form.left.shape[1]

    class Squared(CKA):
        def embed(self, x):
            return super().embed(x**2)

    assert_close(
        pairwise([X, Y], measure=Tilted())[[0, 1], [1, 0]] / reference.cka(X, Y), [20, 24], 1e-3
    )
    assert_close(sweep({0: X}, {0: Y}, measure=Squared()), reference.cka(X**2, Y**2), 1e-5)
    with pytest.raises(ValueError, match="cannot be streamed"):
        jdsim.stream([(X, Y)], measure=Squared())


def test_mistakes():
    with pytest.raises(TypeError, match="must define embed"):
        type("Empty", (Measure,), {})()
    own = {"compare": lambda self, a, b: 0}
    for bases, methods in [((CKA,), own), ((type("Mixin", (), own), CKA), {})]:
        with pytest.raises(TypeError, match=r"overrides compare.*override embed or score"):
            type("Old", bases, methods)
    with pytest.raises(TypeError, match="never sees the confounder"):
        type("Own", (DCKA,), {"embed": lambda self, x: x})
    with pytest.raises(TypeError, match=r"unhashable type: 'list'.*tuples"):
        Coverage(powers=[1, 1])(X, Y)
    with pytest.raises(ValueError, match=r"one real number.*shape \(60,\)"):
        type("Rows", (Coverage,), {"score": lambda self, a, b: a.unit[:, 0]})()(X, Y)
    with pytest.raises(ValueError, match="takes no mask"):
        Coverage()(X, Y, mask=X[:, 0] > 0)
    square = type("Square", (Coverage,), {"embed": lambda s, x: Coverage().embed(x @ x.T)})
    with pytest.raises(ValueError, match="500,000 rows would need"):
        square()(*np.zeros((2, 500_000, 1)))
