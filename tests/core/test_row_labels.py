"""Whatever carries row labels is checked against the others, and `align` puts them in one order."""

import jax
import numpy as np
import pandas
import pytest
import scipy.io
import scipy.stats
import xarray
from cases import assert_close, gaussian, triple
from scipy.spatial.distance import pdist, squareform

import jdsim
from jdsim import CKA, DCKA, RSA, Confounders, align, io, moments, sweep
from jdsim.selftest import reference

X, Y, Z = triple()
IDS = np.array([f"image{i}" for i in range(60)])
SHUFFLE = np.random.default_rng(0).permutation(60)
FX, FY, FZ = (pandas.DataFrame(a, IDS).add_prefix("unit") for a in (X, Y, Z))
RDMS = RSA(distance="precomputed")
RDM = squareform(pdist(X[:30])).astype(np.float32)
ORDER = SHUFFLE[SHUFFLE < 30]
pytestmark = pytest.mark.filterwarnings("ignore:passed over")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        lambda mask: jdsim.cka(FX, Y, mask=mask),
        lambda mask: jdsim.pairwise([X, FY], measure=CKA(), mask=mask),
        lambda mask: DCKA().prepare_inputs(FZ, mask=mask),
        lambda mask: jdsim.dcka_loss(X, Y, FZ, mask=mask),
        lambda mask: jdsim.dcka_regularizer({0: X}, {0: FY}, Z, mask=mask),
        lambda mask: moments.update(moments.init(X, Y, Z), FX, Y, Z, mask=mask),
    ],
)
def test_a_mask_in_another_order(call):
    with pytest.raises(ValueError, match=r"and mask have the same labels in different.*align"):
        call(pandas.Series(np.arange(60) < 40, IDS)[::-1])


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: jdsim.permutation_test(FX, Y, **options),
        lambda **options: jdsim.interval(X, FY, **options),
        lambda **options: jdsim.stats.calibrate({"a": FX}, {"b": Y}, **options),
        lambda **options: sweep({"a": X}, {"b": FY}, resamples=20, **options),
    ],
)
def test_groups_in_another_order(call):
    groups = pandas.Series(np.arange(60) // 3, IDS)[::-1]
    with pytest.raises(ValueError, match=r"groups.* have the same labels in different orders"):
        call(measure=CKA(), key=jax.random.key(0), groups=groups)


@pytest.mark.parametrize("step", [jdsim.hsic, jdsim.deconfound])
def test_matrices_in_another_order(step):
    k = pandas.DataFrame(X @ X.T, IDS, IDS)
    with pytest.raises(ValueError, match="same labels in different orders"):
        step(k, k.iloc[SHUFFLE, SHUFFLE])


@pytest.mark.parametrize(
    "groups",
    [
        pandas.Series(["a", "b", pandas.NA] * 20, dtype="string"),
        pandas.Categorical(["a", "b", None] * 20),
        ["a", "b", np.nan] * 20,
    ],
)
def test_groups_with_a_missing_label(groups):
    with pytest.raises(ValueError, match="missing label in row 2"):
        jdsim.permutation_test(X, Y, measure=CKA(), key=jax.random.key(0), groups=groups)


@pytest.mark.parametrize("default_index", [False, True])
@pytest.mark.parametrize(
    ("x", "y", "named", "lost"),
    [
        (FX, FY.rename({"image7": "Image7"}), "x.csv has 'image7', .*y.csv has 'Image7'", [7]),
        (FX.drop("image3"), FY.drop("image9"), "x.csv has 'image9', .*y.csv has 'image3'", [3, 9]),
        (FX, FY.drop("image9"), "only x.csv has 'image9'. ", [9]),
    ],
)
def test_tables_whose_ids_partly_agree(x, y, named, lost, default_index):
    for name, table in [("x.csv", x), ("y.csv", y.sample(frac=1, random_state=0))]:
        table.reset_index(names="id").to_csv(name, index=default_index)
    xs, ys = io.load("x.csv"), io.load("y.csv")
    with pytest.raises(ValueError, match=f"{named}.*jdsim.align, or --align"):
        sweep(xs, ys, measure=CKA())
    with pytest.warns(UserWarning, match=f"dropped 'image{lost[-1]}' from x.csv"):
        xs, ys = align(xs, ys)
    assert_close(xs["x"], np.delete(X, lost, 0), 1e-6)
    assert_close(ys["y"], np.delete(Y, lost, 0), 1e-6)


def test_labels_that_may_be_right():
    wanted, plain = reference.cka(X, Y), pandas.DataFrame(Y)
    assert_close(jdsim.cka(FX, plain), wanted, 1e-5)
    numbered = FX.set_axis(list(map(str, SHUFFLE)))
    assert_close(jdsim.cka(numbered, plain.set_axis(SHUFFLE * 1.0)), wanted, 1e-5)
    counted_from_one = plain.set_axis([str(i + 1) for i in range(60)])
    for x, y in [
        (FX, FY.add_suffix(".png", axis=0)),
        (FX, counted_from_one),
        (FX.set_axis(2 * SHUFFLE).rename_axis("id"), plain),
    ]:
        assert_close(jdsim.cka(x, y), wanted, 1e-5)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (FX, FY.add_suffix(".jpg", axis=0)[::-1]),
        (FX, FY.add_prefix("es_", axis=0)),
        (pandas.DataFrame(X).iloc[:50], pandas.DataFrame(Y).iloc[10:]),
        (pandas.DataFrame(X).iloc[:30], pandas.DataFrame(Y).iloc[30:]),
    ],
)
def test_labels_that_disagree(x, y):
    x.to_csv("x.csv")
    y.to_csv("y.csv")
    with pytest.raises(ValueError, match=r"labels.*by position on purpose.*np\.asarray"):
        jdsim.cka(x, y)
    with pytest.raises(ValueError, match=r"labels.*labels=False or --no-labels"):
        sweep(io.load("x.csv"), io.load("y.csv"), measure=CKA())
    assert_close(io.load(".", labels=False)["y"], y, 1e-6)
    with pytest.raises(ValueError, match="no row labels"):
        align(io.load("x.csv", labels=False))


def test_one_label_in_two_spellings():
    composed, apart = FX.add_prefix("caf\u00e9", axis=0), FY.add_prefix("cafe\u0301", axis=0)
    assert_close(align(composed, apart.add_suffix(".JPG", axis=0)[::-1])[1], Y, 0)


def test_align_takes_all_that_a_call_takes():
    y = xarray.DataArray(Y, {"row": IDS}, ("row", "unit"))[SHUFFLE]
    mask = pandas.Series(np.arange(60) < 40, IDS)[::-1]
    xs, ys, inputs, mask, none = align({"m": {"a": FX}}, [y], Confounders(FZ[::-1]), mask, None)
    score = jdsim.dcka(xs["m"]["a"], ys[0], inputs, none, mask=mask)
    assert_close(score, reference.dcka(X[:40], Y[:40], Z[:40]), 1e-5)
    plain = pandas.DataFrame(X)
    assert_close(align(plain, plain.take(SHUFFLE))[1], X, 0)
    square = pandas.DataFrame(gaussian(60, 60), SHUFFLE)
    assert_close(align(plain, square)[1], gaussian(60, 60)[SHUFFLE.argsort()], 0)


def test_align_takes_a_batch_of_symmetric_matrices_as_examples():
    matrices = np.array(list(map(np.corrcoef, gaussian(60, 20, 9))))
    assert_close(align(FX, xarray.DataArray(matrices, {"dim_0": IDS})[SHUFFLE])[1], matrices, 0)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Y, "argument 2 has no row labels"),
        (pandas.DataFrame(Y), "argument 2 has no row labels"),
        (FY.rename({"image1": "image0"}), "'image0' more than once"),
        (FY.add_suffix("_es", axis=0), "none of the labels.*'image0_es'"),
    ],
)
def test_what_cannot_be_aligned(other, cause):
    with pytest.raises(ValueError, match=cause):
        align(FX, other)


def as_rsatoolbox(rdms, names):
    with pytest.importorskip("h5py").File("y.h5", "w") as file:
        file["dissimilarities"] = [squareform(rdm) for rdm in rdms]
        file["pattern_descriptors/conds"] = names.astype("S")
        file["pattern_descriptors/index"] = np.arange(len(names))
        file["rdm_descriptors/index"] = np.arange(len(rdms))
    return io.load("y.h5")


def as_meadows(rdms, names):
    stimuli = [f"{name}.png" for name in names]
    scipy.io.savemat("y.mat", {"rdmutv": squareform(rdms[0]), "stimuli": stimuli})
    return io.load("y.mat")


def as_csv(rdms, names, **options):
    pandas.DataFrame(rdms[0], names, names).to_csv("y.csv", **options)
    return io.load("y.csv")


@pytest.mark.parametrize(
    "saved",
    [
        as_rsatoolbox,
        as_meadows,
        as_csv,
        lambda rdms, names: as_csv(rdms, names, index=False),
        lambda rdms, names: {"y": pandas.DataFrame(rdms[0], names)},
        lambda rdms, names: {"y": pandas.DataFrame(rdms[0], names, names).iloc[:, ::-1]},
        lambda rdms, names: {"y": xarray.DataArray(rdms, [("s", [1]), ("a", names), ("b", names)])},
    ],
)
@pytest.mark.slow
def test_one_rdm_in_two_orders(saved):
    xs = {"x": pandas.DataFrame(RDM, IDS[:30], IDS[:30])}
    ys = saved([RDM[ORDER][:, ORDER]], IDS[ORDER])
    with pytest.raises(ValueError, match="same labels in different orders"):
        sweep(xs, ys, measure=RDMS)
    assert_close(sweep(*align(xs, ys), measure=RDMS), [[1]], 1e-5)
    assert_close(sweep(*align(ys, xs), measure=RDMS), [[1]], 1e-5)


@pytest.mark.slow
def test_a_stack_gives_a_score_for_each_subject():
    subjects = np.float32([squareform(pdist(X[:30] + gaussian(30, 20, seed=i))) for i in range(3)])
    wanted = [scipy.stats.spearmanr(squareform(s), squareform(RDM)).statistic for s in subjects]
    assert_close(RDMS(subjects, RDM), wanted, 1e-5)
    assert_close(RDMS(subjects, subjects), [1, 1, 1], 1e-5)
    beside_features = jdsim.rsa(X[:30], subjects, distance="precomputed", features="euclidean")
    assert_close(beside_features, wanted, 1e-5)
    np.save("it.npy", subjects)
    scores = sweep(io.load("it.npy"), {"model": RDM}, measure=RDMS)
    assert scores.x.values.tolist() == ["it/0", "it/1", "it/2"]
    assert_close(scores[:, 0], wanted, 1e-5)
    with pytest.raises(ValueError, match="a stack of 3 RDMs"):
        RDMS.prepare(subjects)
    with pytest.raises(ValueError, match="stack of 3 matrices and y of 2"):
        RDMS(subjects, subjects[:2])

    saved, model = as_rsatoolbox(subjects[:, ORDER][:, :, ORDER], IDS[ORDER]), FX[:30]
    with pytest.raises(ValueError, match="same labels in different orders"):
        jdsim.pairwise(saved["dissimilarities"], [model], measure=RDMS)
    _, saved = align(model, saved)
    assert_close(sweep(saved, {"model": RDM}, measure=RDMS)[:, 0], wanted, 1e-5)
