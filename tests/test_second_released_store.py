"""A store from the release that added further measures and users' own.

`write` made the folder with that release, on Python 3.11. Never run it again.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, expected, negated_copy

import jdsim
from jdsim import CKA, Deconfounded, sweep

FOLDER = Path(__file__).parent / "stores" / "format-1-further-measures"
X, Y, Z = np.float32((np.arange(1, 109) ** 3 % 1009).reshape(3, 12, 3))
MEASURES = [
    jdsim.Procrustes(),
    jdsim.CCA(weighted=True),
    jdsim.MutualKNN(k=2),
    jdsim.DistanceCorrelation(),
    jdsim.Predictivity(),
    jdsim.RSA(correlation="rho_a"),
    Deconfounded(CKA(), directions=1),
]


@dataclass(frozen=True, kw_only=True)
class Overlap(jdsim.Measure):
    def embed(self, x):
        return x / jnp.linalg.norm(x)

    def score(self, a, b):
        return jnp.sum(a * b)


class Halved(CKA):
    symmetric = True

    def score(self, a, b):
        return super().score(a, b) / 2


class Halving:
    def score(self, a, b):
        return super().score(a, b) / 2


class HalvedOverlap(Halving, Overlap):
    pass


class HalvedByMixin(Halving, CKA):
    """That release's tables ignored the mixin, so the store holds a wrong score for it."""


def run(measure, store, y=Y):
    return sweep({"x": X}, {"y": y}, inputs=Z, measure=measure, store=store)


def write():
    for measure in [*MEASURES, Overlap(), Halved(), HalvedOverlap(), HalvedByMixin()]:
        run(measure, FOLDER)


@pytest.fixture
def store(tmp_path):
    return negated_copy(FOLDER, tmp_path / "store")


@pytest.mark.whole_grid
@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_it_opens_and_resumes_with_nothing_scored(measure, store):
    for scores in (jdsim.load_store(FOLDER, measure=measure), -run(measure, store)):
        assert_close(scores, expected(measure, X, Y, Z), 1e-5)


@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_its_prepared_values_serve_a_new_cell(measure, store, work):
    assert_close(run(measure, store, Y**2), expected(measure, X, Y**2, Z), 1e-5)
    assert work == {"prepared": 1, "cells": 1}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="their keys hash bytecode")
@pytest.mark.slow
def test_users_measures_resume_unless_their_stored_scores_are_wrong(store):
    overlap = np.vdot(np.float64(X), Y) / np.linalg.norm(X) / np.linalg.norm(Y)
    half = expected(CKA(), X, Y) / 2
    for measure, wanted in [(Overlap(), overlap), (Halved(), half), (HalvedOverlap(), overlap / 2)]:
        assert_close(-run(measure, store), wanted, 1e-5)
    assert_close(run(HalvedByMixin(), store), half, 1e-5)
