"""Labels, laziness and the memory budget, on one device."""

import re
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pandas
import pytest
import xarray
from cases import OnDemand, assert_close, expected, gaussian, mesh_of, networks, tolerance, triple

import jdsim
from jdsim import CKA, DCKA, DRSA, RSA, sweep
from jdsim.selftest import reference
from jdsim.sweeps import programs

X, Y, Z = triple()
WIDE, OTHER, _ = networks(Z, 70, 20, seed=3)
LAYERS = {"block2": X, "block10": WIDE, "=1+1": OTHER}


def table(measure, xs, ys, inputs=Z):
    return [[expected(measure, x, y, inputs) for y in ys.values()] for x in xs.values()]


@pytest.mark.parametrize("measure", [CKA(), DCKA(), RSA(), DRSA()], ids=repr)
def test_labels_follow_the_callers_order(measure, capsys):
    ys = {100: Y, 20: WIDE}
    scores = sweep(LAYERS, ys, inputs=Z, measure=measure)
    assert scores.dims == ("x", "y")
    assert (list(scores.x), list(scores.y)) == (list(LAYERS), [100, 20])
    assert_close(scores, table(measure, LAYERS, ys), tolerance(measure))
    assert_close(sweep(ys, LAYERS, inputs=Z, measure=measure).T, scores, 1e-6)
    assert capsys.readouterr() == ("", "")


def test_attrs_say_what_was_measured():
    scores = sweep({1: X, "final": Y}, inputs=Z, measure=DCKA(psd=False))
    assert scores.x.values.tolist() == [1, "final"]
    assert scores.attrs == {
        "title": "dCKA, no psd",
        "measure": "DCKA",
        "kernel": "linear",
        "bandwidth": 1,
        "debiased": False,
        "psd": False,
        "intercept": True,
        "n": 60,
        "jdsim_version": jdsim.__version__,
    }


def test_nested_models_with_different_layers():
    models = {"b": {"late": X, "early": Y}, "a": {"late": OTHER}}
    scores = sweep(models, {"head": Y}, inputs=Z)
    assert scores.dims == ("x_model", "x_layer", "y")
    assert (list(scores.x_model), list(scores.x_layer)) == (["b", "a"], ["late", "early"])
    assert_close(scores.loc[:, "late", "head"], [reference.dcka(a, Y, Z) for a in (X, OTHER)], 1e-5)
    assert np.isnan(scores.loc["a", "early", "head"])


def test_each_unordered_pair_is_computed_once(tmp_path, work):
    layers = {"a": X, "b": Y, "c": OTHER, "d": X**2}
    scores = sweep(layers, inputs=Z, store=tmp_path)
    assert_close(scores, table(DCKA(), layers, layers), 1e-5)
    np.testing.assert_array_equal(scores, scores.T)
    assert work["cells"] == 4 * 5 // 2


def test_matching_layers_costs_those_pairs_alone(tmp_path, work):
    models = {step: {"a": X**step, "b": OTHER**step, "unmatched": Y} for step in (2, 3)}
    final = OnDemand({"b": X, "a": OTHER, "extra": Y})
    scores = sweep(models, final, inputs=Z, match="layer", store=tmp_path)
    assert scores.dims == ("x_model", "layer")
    wanted = [
        [reference.dcka(m["a"], OTHER, Z), reference.dcka(m["b"], X, Z)] for m in models.values()
    ]
    assert_close(scores, wanted, 1e-5)
    assert work["cells"] == 4
    assert "extra" not in final.reads
    assert sweep(models, inputs=Z, match="layer").dims == ("x_model", "y_model", "layer")
    assert sweep(LAYERS, LAYERS, inputs=Z, match="layer").dims == ("layer",)


@pytest.mark.parametrize("lazy", [dict, OnDemand])
@pytest.mark.slow
def test_confounders_for_each_layer_and_each_model(lazy):
    own = np.sin(Z)
    models = {"m": {"a": X, "b": OTHER}, "n": {"a": OTHER, "b": X}}
    inputs = lazy({"n": own, "m": {"b": X, "a": Z}})
    scores = sweep(models, {"y": Y}, inputs=inputs, inputs_y=[DCKA().prepare_inputs(Z)])
    sides = [[(X, Z), (OTHER, X)], [(OTHER, own), (X, own)]]
    assert_close(scores[..., 0], [[reference.dcka(x, Y, z, Z) for x, z in m] for m in sides], 1e-5)


@pytest.mark.slow
def test_lazy_entries_are_read_once_and_dropped_even_when_tiled():
    layers = {step: np.tanh(X + gaussian(60, 20, seed=step)) for step in range(30)}
    lazy = OnDemand(layers)
    budget = 110_000  # barely enough for one layer
    assert_close(sweep(lazy, inputs=Z, memory=budget), table(DCKA(), layers, layers), 1e-5)
    assert lazy.reads == dict.fromkeys(layers, 1)
    assert lazy.most_alive <= 1


def test_a_model_on_demand_runs_for_its_names_and_then_once_for_all_layers():
    models = OnDemand({name: {"a": X, "b": OTHER} for name in "mn"})
    assert_close(sweep(models, {"y": Y}, inputs=Z).loc["n", "b"], reference.dcka(OTHER, Y, Z), 1e-5)
    assert models.reads == {"m": 2, "n": 2}


def test_a_model_on_demand_may_reuse_its_buffers():
    buffer = np.empty_like(X)

    class Reusing(OnDemand):
        def __getitem__(self, key):
            buffer[:] = self._values[key]
            return {"layer": buffer}

    layers = {"m": X, "n": OTHER}
    scores = sweep(Reusing(layers), {"y": Y}, inputs=Z)
    assert_close(scores[:, 0], table(DCKA(), layers, {"y": Y}), 1e-5)


@pytest.mark.slow
def test_pairing_layers_whose_names_differ(tmp_path):
    xs, ys = {"early": X, "late": OTHER}, {"a": Y, "b": X**2, "c": Y**2, "d": OTHER**2}
    wanted = [reference.dcka(X, X**2, Z), reference.dcka(OTHER, OTHER**2, Z)]
    for match in ("depth", {"late": "d", "early": "b"}):
        scores = sweep(xs, ys, inputs=Z, match=match, store=tmp_path)
        assert (list(scores.layer), list(scores.y)) == (["early", "late"], ["b", "d"])
        assert_close(scores, wanted, 1e-5)
        assert jdsim.load_store(tmp_path).identical(scores)
    assert list(sweep(ys, xs, inputs=Z, match="depth").y) == ["early", "early", "early", "late"]
    assert_close(jdsim.stream([(xs, ys, Z)], match="depth"), wanted, 1e-4)


def test_a_list_of_confounders_follows_the_names_of_xs():
    xs, inputs = {"a": X, "b": OTHER}, [Z, Z**2]
    swapped = dict(reversed(xs.items()))
    assert_close(sweep(xs, swapped, inputs=inputs, match="layer"), 1, 1e-5)
    assert_close(np.diag(jdsim.pairwise(xs, swapped, inputs=inputs)[:, ::-1]), 1, 1e-5)
    with pytest.raises(ValueError, match="has one place in xs and another in ys"):
        sweep(xs, {"new": Y, "a": X}, inputs=inputs)


def test_the_same_row_labels_in_another_order_are_refused():
    x = pandas.DataFrame(X, [f"image{i}" for i in range(60)])
    y = xarray.DataArray(Y, {"row": list(x.index[::-1])}, ("row", "unit"))
    assert_close(jdsim.dcka(x, y[::-1], pandas.DataFrame(Z)), reference.dcka(X, Y[::-1], Z), 1e-5)
    for call in [
        lambda: jdsim.cka(x, y),
        lambda: jdsim.dcka(x, Y, jdsim.Confounders(Z, y)),
        lambda: sweep(OnDemand({"x": x, "y": y}), measure=CKA()),
        lambda: jdsim.stream([(x, y)], measure=CKA()),
    ]:
        with pytest.raises(ValueError, match=r"row 0 is 'image0' in the one and 'image59'"):
            call()


def test_an_open_npz(tmp_path):
    np.savez_compressed(tmp_path / "layers.npz", **LAYERS)
    with np.load(tmp_path / "layers.npz") as file:
        assert_close(sweep(file, inputs=Z), table(DCKA(), LAYERS, LAYERS), 1e-5)


def test_large_dense_layers():
    measure, n = RSA(correlation="pearson"), 640
    layers = {i: gaussian(n, 20) + gaussian(n, 20, seed=i + 1) for i in range(3)}
    wanted = table(measure, layers, layers, None)
    assert_close(sweep(layers, measure=measure), wanted, 1e-5)
    assert_close(jdsim.pairwise(list(layers.values()), measure=measure), wanted, 1e-5)


@pytest.mark.parametrize(
    "measure",
    [CKA(debiased=True), DCKA(), DCKA(kernel="rbf"), DRSA(distance="euclidean")],
    ids=repr,
)
def test_wide_memory_maps_are_read_in_column_blocks(measure, tmp_path):
    def mapped(name, array):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    pixels = np.random.default_rng(0).integers(0, 256, (40, 30, 30, 3), np.uint8)
    x, y, _ = networks(np.float32(pixels.reshape(40, -1)), 2500, 12)
    x *= np.float32(1e-25) * np.linspace(1, 9, 2500, dtype=np.float32)
    x[:, :700] = 0

    xs, inputs = {"x": mapped("x", x)}, mapped("z", np.asfortranarray(pixels))
    scores = sweep(xs, {"y": y}, inputs=inputs, measure=measure, memory="3MiB")
    assert_close(scores, expected(measure, x, y, pixels), tolerance(measure))


@pytest.mark.parametrize(
    ("measure", "n", "p", "p0"),
    [
        (CKA(), 3000, 200, 0),
        (CKA(kernel="rbf"), 800, 50, 0),
        (DCKA(), 3000, 300, 200),
        (DCKA(), 2000, 64, 1500),
        (DCKA(), 800, 64, 3000),
        (DCKA(), 600, 900, 700),
        (DCKA(method="polynomial"), 800, 64, 50),
        (DCKA(psd=False), 3000, 300, 200),
        (DRSA(distance="cosine"), 800, 900, 700),
    ],
    ids=repr,
)
@pytest.mark.slow
def test_the_plan_bounds_what_the_compiler_allocates(measure, n, p, p0):
    x, own = (jax.ShapeDtypeStruct((n, w), np.float32) if w else None for w in (p, p0))
    mesh = mesh_of(1)
    used = programs.prepare_each.lower(measure, mesh, [(x, own)], None).compile().memory_analysis()
    total = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    layer, inputs = (np.broadcast_to(np.float32(0), (n, w)) if w else None for w in (p, p0))
    # Preparing may take three quarters of the budget.
    with pytest.raises(ValueError, match="would need about") as refusal:
        sweep({"x": layer}, inputs=inputs, measure=measure, memory=total / 0.75)
    assert 0.75 * float(re.search(r"about (\S+) MiB", str(refusal.value))[1]) * 2**20 <= 6 * total


def test_what_cannot_fit_is_refused_before_any_work(tmp_path, work):
    many = np.broadcast_to(np.float32(1), (500_000, 8))
    with pytest.raises(ValueError, match=r"xs\['a'\].*500,000 rows.*GiB.*sample of the rows"):
        sweep({"a": many}, measure=RSA())
    wider = np.broadcast_to(np.float32(1), (500_000, 4000))
    with pytest.raises(ValueError, match=r"xs\['b'\].*memory is 1 GiB.*stream"):
        sweep({"a": many, "b": wider}, inputs=many, memory="1GiB", store=tmp_path)
    assert work["prepared"] == 0


def test_one_warning_names_the_undefined_layers():
    layers = {"good": X, "dead": 0 * X, "broken": np.where(X > 1, np.nan, X)}
    with pytest.warns(RuntimeWarning, match=r"for xs\['dead'\], xs\['broken'\]\. ") as caught:
        scores = sweep(layers, {"y": Y}, inputs=Z)
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(scores[0], reference.dcka(X, Y, Z), 1e-5)
    assert np.isnan(scores[1:]).all()


def test_progress_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    sweep(LAYERS, inputs=Z)
    shown = capsys.readouterr().err
    assert "preparing" in shown
    assert "0/6 [00:00<" in shown


MISTAKES = {
    r"xs is a list.*pairwise": lambda: sweep([X], inputs=Z),
    "ys is empty": lambda: sweep(LAYERS, {}, inputs=Z),
    r"inputs is None.*CKA\(\)": lambda: sweep(LAYERS),
    r"has 60 rows but .*\['b'\] has 59": lambda: sweep({"a": X, "b": X[1:]}, measure=CKA()),
    r"\['late'\] has 59": lambda: sweep(OnDemand({"a": X, "late": X[1:]}), measure=CKA()),
    r"xs\['b'\] is a ndarray.*not a mix": lambda: sweep({"a": LAYERS, "b": X}, inputs=Z),
    r"no confounder for xs\['block10'\]": lambda: sweep(LAYERS, inputs={"block2": Z}),
    r"nearest to 'blok2' in ys are \['block2'": lambda: sweep(
        {"blok2": X}, LAYERS, inputs=Z, match="layer"
    ),
    "match='name' is not known": lambda: sweep(LAYERS, inputs=Z, match="name"),
    "memory='lots' is not a size": lambda: sweep(LAYERS, inputs=Z, memory="lots"),
    "ys has no such layer": lambda: sweep(LAYERS, inputs=Z, match={"block2": "block3"}),
    "mesh is a list": lambda: sweep(LAYERS, inputs=Z, mesh=jax.devices()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_layers_of_one_model_matched_with_each_other():
    x, y, z = triple()
    scores = sweep({"a": x, "b": y}, inputs=z, match={"a": "b"})
    assert_close(scores, [expected(DCKA(), x, y, z)], 1e-5)


@pytest.mark.parametrize("kind", [dict, OnDemand])
@pytest.mark.parametrize("is_stored", [False, True])
def test_too_little_disk_is_refused_before_any_work(kind, is_stored, tmp_path, monkeypatch, work):
    layers = kind({i: gaussian(60, 20, seed=i) for i in range(40)})
    options = {"measure": CKA(), "memory": "128KiB", "store": tmp_path if is_stored else None}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(ValueError, match=r"prepared layers need about 0\.1\d MiB in .*precision"):
        sweep(layers, **options)
    assert work["prepared"] == 0
    assert len(getattr(layers, "reads", ())) <= 3


def test_one_large_layer_does_not_stand_for_all_of_a_lazy_mapping(monkeypatch):
    layers = {i: gaussian(60, 2 if i else 50, seed=i) for i in range(40)}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    scores = sweep(OnDemand(layers), {0: layers[1]}, measure=CKA(), memory="256KiB")
    assert_close(scores[0], [reference.cka(layers[0], layers[1])], 1e-5)


def test_a_table_that_cannot_fit_is_refused_before_any_layer_is_read():
    lazy = OnDemand(dict.fromkeys(range(200_000), X))
    with pytest.raises(ValueError, match="a table of 40,000,000,000 scores would need"):
        sweep(lazy, measure=CKA())
    assert sum(lazy.reads.values()) == 1
