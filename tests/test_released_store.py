"""A store that jdsim 0.1.0 wrote, with every measure and option that it had.

`write` made the folder with that release. Never run it again: the keys in it must not change.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from cases import assert_close, expected, negated_copy, tolerance

from jdsim import CKA, DCKA, DRSA, RSA, load_store, sweep

FOLDER = Path(__file__).parent / "stores" / "format-1-every-option"
# Whole numbers, which every platform makes alike.
X, Y, Z = np.float32((np.arange(1, 109) ** 3 % 1009).reshape(3, 12, 3))
KERNELS = [{}, {"kernel": "rbf"}, {"kernel": "rbf", "bandwidth": 2}, {"kernel": "precomputed"}]
DISTANCES = ["sqeuclidean", "euclidean", "cosine", "correlation", "precomputed"]
MEASURES = [
    *(kind(**kernel) for kind in (CKA, DCKA) for kernel in KERNELS),
    CKA(debiased=True),
    DCKA(psd=False),
    DCKA(psd=False, debiased=True),
    DCKA(intercept=True),
    *(kind(distance=distance) for kind in (RSA, DRSA) for distance in DISTANCES),
    RSA(correlation="pearson"),
    DRSA(correlation="pearson"),
    DRSA(intercept=True),
]
HALVES = {"resamples": 10, "key": jax.random.key(0)}


def arrays(measure):
    if getattr(measure, "kernel", None) == "precomputed":
        return [a @ a.T for a in (X, Y, Z)]
    if getattr(measure, "distance", None) == "precomputed":
        return [abs(a[:, None] - a).sum(2) for a in (X, Y, Z)]
    return X, Y, Z


def run(measure, store, **options):
    x, y, z = arrays(measure)
    return sweep({"x": x}, {"y": y}, inputs=z, measure=measure, store=store, **options)


def write():
    for measure in MEASURES:
        run(measure, FOLDER)
    shutil.rmtree(FOLDER / "prepared-1")
    sweep({"x": X, "y": Y}, inputs=Z, store=FOLDER, match="layer")
    run(CKA(), FOLDER, **HALVES)


@pytest.mark.whole_grid
@pytest.mark.parametrize("measure", MEASURES, ids=repr)
def test_it_opens_and_resumes_with_nothing_scored(measure, tmp_path):
    wanted = expected(measure, *arrays(measure))
    assert_close(load_store(FOLDER, measure=measure, dims=("x", "y")), wanted, tolerance(measure))
    assert_close(-run(measure, negated_copy(FOLDER, tmp_path / "s")), wanted, tolerance(measure))


def test_options_of_cost_and_half_samples_resume_too(tmp_path):
    store = negated_copy(FOLDER, tmp_path / "s")
    for measure in (DCKA(method="polynomial", max_bytes=2**20), DRSA(ranking="device")):
        assert_close(-run(measure, store), expected(measure, X, Y, Z), tolerance(measure))
    assert (run(CKA(), store, **HALVES) < 0).all()


def test_its_prepared_values_serve_a_new_cell(tmp_path, work):
    store = shutil.copytree(FOLDER, tmp_path / "s")
    scores = sweep({"x": X}, {"new": Y**2}, inputs=Z, store=store)
    assert_close(scores, expected(DCKA(), X, Y**2, Z), 1e-5)
    assert work == {"prepared": 1, "cells": 1}
