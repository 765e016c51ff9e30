"""Stores and layer folders that earlier releases wrote. Their archives must never change."""

import atexit
import hashlib
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, expected, negated_copy, tolerance

import jdsim
from jdsim import CKA, DCKA, DRSA, RSA, Deconfounded, io, load_store, sweep
from jdsim.selftest import reference

STORES = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, STORES)
for archive in (Path(__file__).parents[1] / "stores").glob("*.zip"):
    shutil.unpack_archive(archive, STORES)
FIRST, SECOND = STORES / "format-1-every-option", STORES / "format-1-further-measures"
THIRD, FOURTH = STORES / "format-1-third-release", STORES / "format-1-fourth-release"
# Whole numbers, which every platform makes alike.
X, Y, Z = np.float32((np.arange(1, 109) ** 3 % 1009).reshape(3, 12, 3))
TALL = np.float32((np.arange(16000) ** 3 % 10007).reshape(2, 2000, 4))
OVERLAP = np.vdot(np.float64(X), Y) / np.linalg.norm(X) / np.linalg.norm(Y)
OTHER_CODE = "from another version of"

KERNELS = [{"kernel": "rbf"}, {"kernel": "rbf", "bandwidth": 2}, {"kernel": "precomputed"}]
DISTANCES = ["sqeuclidean", "euclidean", "cosine", "correlation", "precomputed"]
TITLES = {
    CKA(debiased=True): "CKA, debiased",
    DCKA(debiased=True): "dCKA, debiased",
    DRSA(): "dRSA",
    Deconfounded(CKA(debiased=True), directions=1): "dCKA, debiased, 1 direction removed",
}
# These keep their keys, so a sweep resumes.
RESUMING = [
    *((FIRST, m) for m in (CKA(), CKA(debiased=True), DCKA(), DCKA(intercept=False))),
    *((FIRST, DCKA(psd=False, debiased=debiased)) for debiased in (False, True)),
    *((FIRST, CKA(**kernel)) for kernel in KERNELS),
    *((FIRST, DCKA(**kernel, intercept=False)) for kernel in KERNELS),
    (SECOND, Deconfounded(CKA(), directions=1)),
    (THIRD / "sweeps", DCKA(method="polynomial", max_bytes=2**20)),
    *((FOURTH / "sweeps", measure) for measure in TITLES),
]
OPENING = [
    *((FIRST, RSA(distance=distance)) for distance in DISTANCES),
    *((FIRST, DRSA(distance=distance, intercept=False)) for distance in DISTANCES),
    (FIRST, RSA(correlation="pearson")),
    (FIRST, DRSA(correlation="pearson", intercept=False)),
    (FIRST, DRSA()),
    (SECOND, jdsim.Procrustes()),
    (SECOND, jdsim.CCA(weighted=True)),
    (SECOND, jdsim.MutualKNN(k=2)),
    (SECOND, jdsim.DistanceCorrelation()),
    (SECOND, jdsim.Predictivity()),
    (SECOND, RSA(correlation="rho_a")),
    (THIRD / "sweeps", DRSA(intercept=False)),
    (THIRD / "sweeps", Deconfounded(RSA())),
]


class Overlap(jdsim.Measure):
    def embed(self, x):
        return x / jnp.linalg.norm(x)

    def score(self, a, b):
        return jnp.sum(a * b)


def arrays(measure):
    if getattr(measure, "kernel", None) == "precomputed":
        return [a @ a.T for a in (X, Y, Z)]
    if getattr(measure, "distance", None) == "precomputed":
        return [abs(a[:, None] - a).sum(2) for a in (X, Y, Z)]
    return X, Y, Z


def run(measure, store):
    x, y, z = arrays(measure)
    return sweep({"x": x}, {"y": y}, inputs=z, measure=measure, store=store)


def name(value):
    return value.name if isinstance(value, Path) else repr(value)


@pytest.mark.parametrize(("store", "stored"), RESUMING + OPENING, ids=name)
def test_scores_open(store, stored):
    scores = load_store(store, measure=stored, dims=("x", "y"))
    assert_close(scores, expected(stored, *arrays(stored)), tolerance(stored))
    title = TITLES[stored] if FOURTH in store.parents else type(stored).__name__
    assert scores.attrs["title"].startswith(title)


@pytest.mark.parametrize(("store", "stored"), RESUMING, ids=name)
def test_sweeps_resume_with_nothing_scored(store, stored, tmp_path):
    scores = -run(stored, negated_copy(store, tmp_path / "s"))
    assert_close(scores, expected(stored, *arrays(stored)), tolerance(stored))


def test_labels_of_numbers_open():
    stored = load_store(STORES / "format-1")
    assert stored.x.values.tolist() == [100, 200]
    assert_close(stored, [[0.64], [1]], 1e-6)


@pytest.mark.parametrize("store", [FIRST, THIRD / "sweeps", FOURTH / "sweeps"], ids=name)
def test_old_prepared_values_give_a_new_cell_its_right_score(store, tmp_path):
    scores = sweep({"x": X}, {"y": Y**2}, inputs=Z, store=shutil.copytree(store, tmp_path / "s"))
    assert_close(scores, expected(DCKA(), X, Y**2, Z), 1e-5)


def test_new_sweeps_join_old_ones_whose_keys_have_changed(tmp_path):
    store, measure = shutil.copytree(THIRD / "sweeps", tmp_path / "s"), DRSA(intercept=False)
    with pytest.raises(ValueError, match="Choose one"):
        load_store(store, measure=DRSA())
    sweep({"x2": X**2}, {"y2": Y}, inputs=Z, measure=measure, store=store)
    wanted = [expected(measure, x, Y, Z) for x in (X, X**2)]
    assert_close(np.diag(load_store(store, measure=measure)), wanted, tolerance(measure))


@pytest.mark.parametrize("directions", [0, 1])
def test_scores_from_the_ordinary_slope_open_but_never_stand_in(directions, tmp_path):
    measure = Deconfounded(CKA(debiased=True), directions=directions)
    store = shutil.copytree(THIRD / "sweeps", tmp_path / "s")
    old = reference.cka(
        *(reference.residual_features(a, Z, directions) for a in (X, Y)), debiased=True
    )
    new = expected(measure, X, Y, Z)
    assert abs(old - new) > 1e-3
    with pytest.warns(UserWarning, match=OTHER_CODE):
        assert_close(load_store(store, measure=measure), old, 1e-5)
    assert_close(run(measure, store), new, 1e-5)
    assert_close(load_store(store, measure=measure), new, 1e-5)
    assert_close(load_store(store, measure=measure, program="0.1.0"), old, 1e-5)


def test_users_measures_open_and_are_scored_anew(tmp_path):
    store = negated_copy(SECOND, tmp_path / "s")
    with pytest.warns(UserWarning, match=OTHER_CODE):
        assert_close(load_store(store, measure=Overlap()), -OVERLAP, 1e-5)
    assert_close(run(Overlap(), store), OVERLAP, 1e-5)
    assert_close(load_store(store, measure=Overlap()), OVERLAP, 1e-5)
    assert_close(load_store(store, program="84b299ffa44e25df"), -OVERLAP, 1e-5)
    with pytest.warns(UserWarning, match=OTHER_CODE):
        assert 0 < load_store(THIRD / "sweeps", measure=Deconfounded(Overlap())).item() < 1


def test_a_measure_with_groups_opens_under_those_groups_alone():
    def load(size):
        measure = jdsim.Predictivity(ridge=0.01, groups=np.arange(12) // size)
        return load_store(THIRD / "sweeps", measure=measure)

    assert load(2).item() < 1
    with pytest.raises(ValueError, match="Choose one"):
        load(3)


def test_fast_scores_open_apart_from_exact_ones():
    with pytest.raises(ValueError, match="precision='fast'"):
        load_store(THIRD / "fast", measure=CKA())
    exact, fast = (
        load_store(THIRD / "fast", measure=CKA(), precision=p) for p in ("exact", "fast")
    )
    assert_close(exact, reference.cka(*TALL), 1e-6)
    assert 0 < abs(fast - exact).item() < 1e-3
    assert fast.attrs["precision"] == "fast"


@pytest.mark.parametrize("store", [FIRST, THIRD / "sweeps"], ids=name)
def test_each_half_sample_opens_as_a_store(store):
    """Its folder is named after its rows."""
    halves = {
        hashlib.sha256(np.array(rows, "<i8").tobytes()).hexdigest(): list(rows)
        for rows in itertools.combinations(range(12), 6)
    }
    folders = list((store / "halves").iterdir())
    assert len(folders) == 10
    for folder in folders:
        rows = halves[folder.name]
        assert_close(load_store(folder, measure=CKA()), reference.cka(X[rows], Y[rows]), 1e-5)


def test_coarse_scores_open():
    assert_close(load_store(FOURTH / "coarse"), reference.cka(*TALL), 0.05)


@pytest.mark.parametrize("release", [THIRD, FOURTH], ids=name)
def test_the_store_of_compare_opens(release):
    returned = json.loads((release / "compare-returned.json").read_text())
    for measure in (kind(debiased=release == FOURTH) for kind in (CKA, DCKA)):
        scores = load_store(release / "compare", measure=measure)
        assert_close(scores.values.reshape(2, 2), returned[type(measure).__name__], 0)
        null = load_store(release / "compare" / "chance", measure=measure, sweep=0)
        assert np.isfinite(null).all()
    captures = [io.load(folder) for folder in (release / "compare" / "captures").iterdir()]
    assert {tuple(layers) for layers in captures} == {("b10", "b2")}


@pytest.mark.parametrize("release", ["first", "second", "third", "fourth"])
def test_layer_folders_open_in_their_order(release):
    layers = io.load(STORES / f"layers-{release}")
    first = np.float64(Z) @ (X[:3] - 300)
    assert list(layers) == ["b10", "b2"]
    np.testing.assert_allclose(layers["b10"], first, rtol=1e-6)
    np.testing.assert_allclose(layers["b2"], abs(first) @ (X[3:6] - 300), rtol=1e-4)
