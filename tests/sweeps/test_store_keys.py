"""A store scores a user's measure anew when, and only when, what it computes has changed."""

import importlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, gaussian

from jdsim import DRSA, Deconfounded, Measure, load_store, sweep

X, Y, Z = (gaussian(12, 3, seed=seed) for seed in range(3))


def product(x, y):
    return np.vdot(np.float64(x), y)


class Helped(Measure):
    def embed(self, x):
        return sys.modules["edited_helper"].transform(x)

    def score(self, a, b):
        return jnp.sum(a * b)


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Rewrites the helper's module and imports it anew, as a notebook's autoreload does."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(body):
        text = f"import jax, numpy as np\ndef transform(x):\n    return {body}\n"
        (tmp_path / "edited_helper.py").write_text(text)
        importlib.invalidate_caches()
        sys.modules.pop("edited_helper", None)
        importlib.import_module("edited_helper")

    yield write
    del sys.modules["edited_helper"]


def run(measure, store):
    return sweep({"x": X}, {"y": Y}, inputs=Z, measure=measure, store=store)


@pytest.mark.parametrize(
    "body",
    [
        "x * {}",
        # An array, inside a loop inside a call, where the program's text leaves out its values.
        "jax.jit(lambda a: jax.lax.map(lambda row: row * np.full(len(row), {}.0), a))(x)",
    ],
    ids=["number", "array"],
)
def test_an_edited_helper_in_another_module(edit, tmp_path, work, body):
    edit(body.format(3))
    run(Helped(), None)
    for factor in (2, 3, 2):
        edit(body.format(factor))
        assert_close(run(Helped(), tmp_path / "s"), factor**2 * product(X, Y), 1e-4)
        assert_close(load_store(tmp_path / "s", measure=Helped()), factor**2 * product(X, Y), 1e-4)
    assert work["cells"] == 2
    with pytest.raises(ValueError, match=r"program='.*program='"):
        load_store(tmp_path / "s")


@pytest.mark.slow
def test_an_edit_that_only_some_shapes_meet(edit, tmp_path):
    for factor in (2, 3):
        edit(f"x * {factor} if x.shape == (12, 3) else x")
        jax.clear_caches()
        assert_close(run(Helped(), tmp_path / "s"), factor**2 * product(X, Y), 1e-4)


@pytest.mark.slow
def test_an_edit_under_deconfounded_but_not_its_route(edit, tmp_path, work):
    edit("x")
    first = run(Deconfounded(Helped(), method="eigh"), tmp_path / "s")
    assert run(Deconfounded(Helped(), method="lowrank"), tmp_path / "s").identical(first)
    assert work["cells"] == 1
    edit("2 * x")
    assert_close(run(Deconfounded(Helped(), method="eigh"), tmp_path / "s"), 4 * first, 1e-5)


def test_python_callbacks_are_refused(edit, tmp_path):
    edit("jax.pure_callback(np.square, x, x, vmap_method='sequential')")
    with pytest.raises(ValueError, match="Helped calls back into Python"):
        run(Helped(), tmp_path / "s")


class Jittered(DRSA):
    """Its program holds a key, an array and jdsim's own callback, which prints an address."""

    def score(self, a, b):
        noise = jax.random.normal(KEY, (3,))
        return super().score(a, b) + noise @ np.ones(3)


KEY = jax.random.key(0)


@pytest.mark.slow
def test_another_process_has_the_same_keys(tmp_path, work):
    program = "import sys, test_store_keys as t; t.run(t.Jittered(), sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parent, check=True)
    assert run(Jittered(ranking="device"), tmp_path).identical(load_store(tmp_path))
    assert work == {"prepared": 0, "cells": 0}
