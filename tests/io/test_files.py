"""Activations as researchers hold them, and scores with any labels."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas
import pytest
import scipy.io
import scipy.sparse
import xarray
from cases import assert_close, triple
from flax import nnx

from jdsim import CKA, Predictivity, capture, io, sweep
from jdsim.selftest import reference

X, Y, _ = triple()
TABLE = pandas.DataFrame(np.float64(X))
NAMED = TABLE.add_prefix("unit")
UNITS = TABLE.set_axis(101 + 7 * np.random.default_rng(0).permutation(20), axis=1)
LABELLED, TITLES = np.column_stack([np.arange(60) % 3, X]), ["label", *NAMED]
pytestmark = pytest.mark.filterwarnings("ignore:passed over")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_layers(loaded, wanted):
    assert list(loaded) == list(wanted)
    for name, layer in wanted.items():
        assert_close(np.float32(loaded[name]), layer, 1e-6)


CSV = {
    "bare": lambda: np.savetxt("x.csv", X, delimiter=","),
    "pandas": lambda: TABLE.to_csv("x.csv"),
    "numbered header": lambda: TABLE.to_csv("x.csv", index=False),
    "semicolons and a mark": lambda: NAMED.to_csv("x.csv", sep=";", encoding="utf-8-sig"),
    "tabs": lambda: NAMED.to_csv("x.tsv", sep="\t", index=False, lineterminator="\r\n"),
    "ids last": lambda: NAMED.assign(image_id=np.arange(60) * 7).to_csv("x.csv", index=False),
    "labels": lambda: NAMED.assign(label=np.arange(60) % 3, kind="a, b").to_csv("x.csv"),
    "names, no header": lambda: TABLE.rename(index="cat{}".format).to_csv("x.csv", header=False),
    "empty rows at the ends": lambda: Path("x.csv").write_text(f",,\n{NAMED.to_csv()},,\n\n"),
    "numbers after 'id'": lambda: UNITS.rename(index="cat{}".format).to_csv(
        "x.csv", index_label="id"
    ),
    "savetxt's header": lambda: np.savetxt(
        "x.csv", LABELLED, delimiter=",", header=",".join(TITLES)
    ),
    "numbers in that header": lambda: np.savetxt("x.txt", X, header=" ".join(map(str, UNITS))),
    "spaces": lambda: np.savetxt("x.txt", X, "%14.8f"),
    "spaces and comments": lambda: np.savetxt(
        "x.txt", LABELLED, header="run 3\n" + " ".join(TITLES), footer="end"
    ),
    "a title": lambda: Path("x.csv").write_text("My table, 2\n\n" + NAMED.to_csv()),
    "titles from a spreadsheet": lambda: Path("x.csv").write_bytes(
        f"Run,3{',' * 19}\n{',' * 20}\n{TABLE.to_csv()}".replace("\n", "\r\n").encode("utf-8-sig")
    ),
    "a title, no header": lambda: np.savetxt("x.csv", X, "%.8f", ",", header="Run", comments=""),
    "Excel's sep=": lambda: Path("x.csv").write_text("sep=|\n" + NAMED.to_csv(sep="|")),
    "decimal commas": lambda: NAMED.to_csv("x.csv", sep=";", decimal=","),
    "those, no header": lambda: TABLE.to_csv(
        "x.csv", sep=";", decimal=",", header=False, index=False
    ),
    "those in quotes": lambda: NAMED.to_csv("x.csv", decimal=","),
    "doubled line ends": lambda: NAMED.to_csv("x.csv", lineterminator="\r\r\n"),
    "floats named like labels": lambda: NAMED.rename(
        columns={"unit0": "target", "unit1": "refractive_index", "unit2": "row", "unit3": "unit_id"}
    ).to_csv("x.csv"),
    "words that are no summary": lambda: NAMED.set_axis(
        ["true", "1990", *(f"word{i}" for i in range(57)), "mean"]
    ).to_csv("x.csv", index_label="word"),
    "parquet": lambda: NAMED.assign(label=np.arange(60) % 3, kind="a").to_parquet("x.parquet"),
    "a list column": lambda: pandas.DataFrame({"f": list(X), "age": 3}).to_parquet("x.parquet"),
    "netCDF": lambda: xarray.DataArray(X).to_netcdf("x.nc", engine="scipy"),
}


def with_total(name):
    return pandas.concat([NAMED.rename(index="cat{}".format), NAMED.sum().to_frame(name).T])


@pytest.mark.parametrize("how", CSV)
def test_tables_give_the_clean_layer(how):
    CSV[how]()
    assert_layers(io.load(next(Path().iterdir())), {"x": X})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: TABLE.to_csv("x.csv", header=False), "column 1 .* as ids and labels do"),
        (lambda: NAMED.rename_axis("stimulus").to_csv("x.csv"), "column stimulus .* as ids"),
        (lambda: Path("x.csv").write_text("a;b\n1,234;5\n2,500;7\n"), "line 2 has '1,234'"),
        (lambda: Path("x.csv").write_text("a;b\n0,5;1.234\n2,5;7,5\n"), "line 2 has '1.234'"),
        (lambda: NAMED.where(NAMED < 1).to_csv("x.csv"), "has '' in column"),
        (
            lambda: Path("x.csv").write_text("0.5,1.5\n1,2.5,3\n2.5,3,.5\n"),
            "line 1 has 2 cells",
        ),
        (lambda: Path("x.csv").write_text("n/a,1.5\n1.5,2.5\n2.5,.5\n"), "a header or an example"),
        (lambda: NAMED.to_csv("x.csv", encoding="utf-16"), "not UTF-8"),
        (lambda: Path("x.csv").write_text("0,1,2\n4,4,3\n2,2,5\n"), "a header or an example"),
        (lambda: Path("x.csv").write_text("a,b\n1.5,2\n,\n3,4\n"), "line 3 is an empty row"),
        (lambda: Path("x.csv").write_text("1.5\n\n3.5\n"), "line 2 is an empty row"),
        (lambda: with_total("Total").to_csv("x.csv"), "line 62 is a 'Total' row"),
        (lambda: with_total("").to_csv("x.csv", index=False), "line 62 is the total"),
        (lambda: Path("x.csv").write_text("1,5\n-2,25\n1,75\n"), "a decimal comma"),
        (lambda: Path("x.csv").write_text("size\n1,5\n-2,25\n"), "a decimal comma"),
    ],
)
def test_tables_that_are_refused(write, cause):
    write()
    with pytest.raises(ValueError, match=cause):
        io.load("x.csv")


@pytest.mark.parametrize(
    "table",
    [
        UNITS,
        UNITS.iloc[:, :1],
        (4 * UNITS).astype(int),
        TABLE.set_axis(np.arange(20) ** 2 / 400, axis=1),
        TABLE.iloc[:, :3].set_axis([0.1, 0.2, 0.3], axis=1),
    ],
)
def test_a_header_of_numbers_is_asked_about(table):
    table.to_csv("x.csv", index=False)
    with pytest.raises(ValueError, match=r"a header or an example.*header=True.*--header"):
        io.load("x.csv")
    assert_layers(io.load(".", header=True), {"x": table})
    assert_layers(io.load("x.csv", header=False), {"x": np.vstack([table.columns, table])})


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda: np.savetxt("x.csv", LABELLED, delimiter=","), "1"),
        (lambda: pandas.DataFrame(LABELLED, columns=["y", *NAMED]).to_csv("x.csv"), "y"),
        (lambda: pandas.DataFrame(LABELLED, columns=["y", *NAMED]).to_parquet("x.parquet"), "y"),
    ],
)
def test_whole_numbers_among_floats_are_asked_about(write, name):
    write()
    with pytest.raises(ValueError, match=f"column {name} .*drop='{name}'.*keep='{name}'.*--drop"):
        io.load(".")
    assert_layers(io.load(".", keep=name), {"x": LABELLED})
    assert_layers(io.load(".", drop=name), {"x": X})


@pytest.mark.parametrize(
    "table",
    [NAMED.assign(dead=0), NAMED.assign(is_face=X[:, 0] > 0), (4 * NAMED).astype(int)],
)
def test_whole_numbers_that_are_features(table):
    table.to_csv("a.csv", index=False)
    table.to_parquet("b.parquet")
    assert_layers(io.load("a.csv"), {"a": np.float64(table)})
    assert_layers(io.load("b.parquet"), {"b": np.float64(table)})


@pytest.mark.parametrize(
    ("widths", "by_image"), [((20, 24), True), ((20, 20), True), ((20, 24), False)]
)
def test_a_folder_of_arrays_that_have_one_row(widths, by_image):
    layers = {"conv": X[:12, : widths[0]], "fc": Y[:12, : widths[1]]}
    images = [f"image{i}" for i in range(12)]
    for i, image in enumerate(images if by_image else ()):
        np.savez(image, **{name: layer[i, None] for name, layer in layers.items()})
    for name, layer in () if by_image else layers.items():
        np.savez(name, **dict(zip(images, layer[:, None], strict=True)))
    assert_layers(io.load("."), layers)
    with pytest.raises(ValueError, match="'image0' in the one and 'image11'"):
        sweep(io.load("."), {"y": TABLE[:12].set_axis(images[::-1])}, measure=CKA())


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ((4 * NAMED).astype(int), np.arange(60) ** 2),
        (NAMED, 0.5 + np.arange(60) * 1.25),
        (NAMED[:21], np.arange(21) % 7),
    ],
)
def test_a_column_of_items_or_times_is_asked_about(table, column):
    table.assign(trial=column).to_csv("x.csv", index=False)
    with pytest.raises(ValueError, match=r"column trial .*drop='trial'.*keep='trial'"):
        io.load("x.csv")
    assert_layers(io.load("x.csv", drop="trial"), {"x": table})
    assert_layers(io.load("x.csv", keep="trial"), {"x": table.assign(trial=column)})


def test_files_that_could_be_examples_or_layers_are_refused():
    for name in ("a", "b"):
        np.savez(name, *X[:12, None])
    with pytest.raises(ValueError, match=r"could be an example or a layer.*np\.concatenate"):
        io.load(".")


def test_a_column_is_dropped_whatever_it_holds_and_floats_are_kept_whatever_their_title():
    NAMED.assign(label=Y[:, 0]).to_csv("x.csv")
    assert_layers(io.load("x.csv"), {"x": np.column_stack([X, Y[:, 0]])})
    assert_layers(io.load("x.csv", drop=["label", "unit0"]), {"x": X[:, 1:]})


def test_a_folder_of_vectors_is_refused():
    for i, row in enumerate(X):
        np.save(f"image{i}.npy", row)
    with pytest.raises(ValueError, match=r"could be an example or a layer.*x\[None\]"):
        io.load(".")


def test_a_captured_folder_keeps_its_groups():
    sentences = np.arange(60) // 4
    model = nnx.Sequential(nnx.PReLU(1.0), lambda tokens: tokens[:, 0], nnx.PReLU(1.0))
    capture(model, X.reshape(15, 4, 20), pool="tokens", out="layers")
    loaded = io.load("layers")
    assert_layers(loaded, {"layers.0": X, "layers.2": X[::4]})
    assert_close(loaded["layers.0"].groups, sentences, 0)
    with pytest.raises(ValueError, match="labelled as repeats or groups"):
        sweep(io.load("layers", "layers.0"), measure=Predictivity())


def test_a_title_that_looks_like_a_formula_stays_text():
    io.save(xarray.DataArray([0.5], [("@layer", ["=a"])], name="=1+1"), "s.csv")
    assert Path("s.csv").read_text().split() == ["'@layer,'=1+1", "'=a,0.5"]


def test_parquet_and_netcdf_keep_their_labels():
    ids = [f"cat{i}" for i in range(60)]
    columns = {"id": ids, "a": list(X), "b": Y.reshape(60, 4, 6).tolist()}
    pandas.DataFrame(columns).to_parquet("lists.parquet")
    NAMED.set_axis(ids).to_parquet("index.parquet")
    xarray.Dataset({"y": (("row", "unit"), Y)}, {"row": ids}).isel(row=np.s_[::-1]).to_netcdf(
        "y.nc", engine="scipy"
    )
    assert_layers(io.load("lists.parquet"), {"a": X, "b": Y})
    assert_layers(io.load("lists.parquet", "b"), {"lists": Y})
    for name in ("lists.parquet", "index.parquet"):
        with pytest.raises(ValueError, match="'cat0' in the one and 'cat59'"):
            sweep(io.load(name), io.load("y.nc"), measure=CKA())
    pandas.DataFrame({"a": [[1.0, 2], [3.0]]}).to_parquet("ragged.parquet")
    with pytest.raises(ValueError, match="2 numbers in row 0 and 1 in row 1"):
        io.load("ragged.parquet")


def test_notes_and_scores_beside_tables_are_no_layers():
    NAMED.to_csv("x.csv")
    Path("notes.txt").write_text("Run 3")
    xarray.DataArray(Y).to_netcdf("scores.nc", engine="scipy")
    assert_layers(io.load("."), {"x": X})


@pytest.mark.slow
def test_what_else_matlab_saves():
    others = {"rate": 2.5, "empty": np.zeros((0, 0)), "name": "cat"}
    scipy.io.savemat("old.mat", {"x": X, "sparse": scipy.sparse.csc_array(Y * 1.0), **others})
    with pytest.warns(UserWarning, match="old.mat: name, rate, empty"):
        assert_layers(io.load("old.mat"), {"x": X, "sparse": Y})

    sparse = scipy.sparse.csc_array(Y)
    with pytest.importorskip("h5py").File("new.mat", "w", userblock_size=512) as file:
        file["x"], file["rate"], file["empty"] = X.T, [[2.5]], np.uint64([0, 0])
        file["name"] = np.uint32([[3707764736, 2, 1, 1, 1, 1]])
        file["sparse/data"], file["sparse/ir"] = sparse.data, np.uint64(sparse.indices)
        file["sparse/jc"] = np.uint64(sparse.indptr)
        for name in file:
            file[name].attrs["MATLAB_class"] = np.bytes_("string" if name == "name" else "double")
        file["sparse"].attrs["MATLAB_sparse"], file["empty"].attrs["MATLAB_empty"] = 60, 1
    with open("new.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    with pytest.warns(UserWarning, match="new.mat: empty, name, rate"):
        assert_layers(io.load("new.mat"), {"sparse": Y, "x": X})


def test_a_mat_file_is_loaded_once(monkeypatch):
    calls, loadmat = [], scipy.io.loadmat
    monkeypatch.setattr(
        scipy.io, "loadmat", lambda path, **k: calls.append(path) or loadmat(path, **k)
    )
    layers = {f"layer{i}": X + i for i in range(465)}
    scipy.io.savemat("a.mat", {"net": layers})
    loaded = io.load("a.mat")
    loaded["net/layer0"][:] = 0
    assert_layers(loaded, {f"net/{name}": layer for name, layer in layers.items()})
    assert len(calls) == 1


@pytest.mark.slow
def test_hdf5_links():
    h5py = pytest.importorskip("h5py")
    with h5py.File("far.h5", "w") as far, h5py.File("a.h5", "w") as file:
        far["y"], file["x"] = Y, X
        file["again"], file["soft"] = file["x"], h5py.SoftLink("/x")
        file["far"], file["gone"] = h5py.ExternalLink("far.h5", "y"), h5py.ExternalLink("no", "y")
        file["loop"] = h5py.SoftLink("/")
    with pytest.warns(UserWarning, match="nowhere or in a circle in a.h5: gone, loop"):
        assert_layers(io.load("a.h5"), {"again": X, "far": Y, "soft": X, "x": X})


def test_a_name_that_netcdf_cannot_hold():
    scores = xarray.DataArray([0.5], [("layer", ["层1"])], name="ρ")
    with pytest.raises(ValueError, match=r"one is 'ρ'\. Rename it, or save as \.csv"):
        io.save(scores, "s.nc")
    io.save(scores, "s.csv")
    assert pandas.read_csv("s.csv").to_dict("list") == {"layer": ["层1"], "ρ": [0.5]}


def test_columns_by_name_and_ids_in_another_order():
    NAMED.to_csv("x.csv")
    NAMED[::-1].to_csv("y.csv")
    assert_layers(io.load("x.csv", ["unit3"]), {"x": X[:, 3:4]})
    with pytest.raises(ValueError, match="row 0 is '0' in the one and '59'"):
        sweep(io.load("x.csv"), io.load("y.csv"), measure=CKA())


@pytest.mark.slow
def test_matlab_and_hdf5():
    h5py = pytest.importorskip("h5py")
    scipy.io.savemat("a.mat", {"x": X, "names": ["cat", "dog"], "deep": {"y": Y}})
    with h5py.File("a.h5", "w") as file:
        file["x"], file["deep/y"], file["names"] = X, Y, ["cat", "dog"]
    # MATLAB 7.3 is HDF5 behind a header, with its axes in reverse.
    with h5py.File("new.mat", "w", userblock_size=512) as file:
        file["x"] = X.T
    with open("new.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    with pytest.warns(UserWarning, match="not an array of numbers in a.mat: names"):
        assert_layers(io.load("a.mat"), {"x": X, "deep/y": Y})
    assert_layers(io.load("a.h5"), {"deep/y": Y, "x": X})
    assert_layers(io.load("a.h5", "deep/*"), {"deep/y": Y})
    assert_layers(io.load("new.mat"), {"x": X})
    with pytest.raises(ValueError, match=r"no array 'xx'.*\['x'"):
        io.load("a.h5", "xx")
    for name in ("a.mat", "a.h5"):
        Path(name).write_bytes(Path(name).read_bytes()[:300])
        with pytest.raises(ValueError, match="cut off"):
            io.load(name)


@pytest.mark.slow
def test_torch_files_and_no_code_runs():
    torch = pytest.importorskip("torch")
    half = torch.tensor(X).bfloat16()
    torch.save({"b": half, "labels": ["cat"], "deep": [torch.tensor(Y)]}, "a.pt")
    torch.save(torch.tensor(X, requires_grad=True), "one.pt")
    assert_layers(io.load("a.pt"), {"b": half.float(), "deep/0": Y})
    assert_layers(io.load("one.pt"), {"one": X})

    for held, cause in [([{"x": half}] * 2, "a list of dicts"), (3, "no arrays of numbers")]:
        torch.save(held, "other.pt")
        with pytest.raises(ValueError, match=cause):
            io.load("other.pt")

    class Touches:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"x": Touches()}, "bad.pt")
    with pytest.raises(ValueError, match="could run code"):
        io.load("bad.pt")
    assert not Path("ran").exists()


def test_float8():
    small = X.astype(ml_dtypes.float8_e4m3fn)
    entry = {"dtype": "F8_E4M3", "shape": X.shape, "data_offsets": [0, X.size]}
    header = json.dumps({"x": entry}).encode()
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + small.tobytes())
    scores = sweep(io.load("a.safetensors"), {"y": Y}, measure=CKA())
    assert_close(scores, reference.cka(small, Y), 1e-5)


def test_a_folder_with_other_files_and_a_store():
    np.save("x.npy", X)
    np.save("names.npy", ["cat", "dog"])
    NAMED.to_csv("scores.csv")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"other files in \.: scores\.csv\.|text in \.: names"):
            assert sweep(io.load("."), measure=CKA(), store="kept").x.values.tolist() == ["x"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [({"a": X}, r"np\.savez"), (np.zeros(3, "f4,f4"), "records with the fields")],
)
def test_what_np_save_makes_of_other_things(value, cause):
    np.save("x.npy", value)
    with pytest.raises(ValueError, match=cause):
        io.load("x.npy")


@pytest.mark.parametrize(
    "names",
    [
        ["noise_2", "noise_10"],
        ["layer1.2", "layer1.11", "layer2.0"],
        ["block_1.2", "block_1.10", "block_2.1"],
        ["h.2.mlp", "h.10.mlp"],
    ],
)
def test_natural_order(names):
    for name in reversed(names):
        np.save(f"{name}.npy", X)
    assert list(io.load(".")) == names


@pytest.mark.parametrize(
    ("labels", "read"),
    [
        ([2**31, 2**40], [2**31, 2**40]),
        ([2**60, 2**70], [str(2**60), str(2**70)]),
        ([1, "final"], ["1", "final"]),
        ([1, "1"], ["1", "'1'"]),
        ([("a", 1), ("a", 2)], ["('a', 1)", "('a', 2)"]),
    ],
)
def test_whatever_sweep_returns_can_be_saved(labels, read):
    layers = dict(zip(labels, (X, X**2), strict=True))
    for scores in (sweep(layers, measure=CKA()), sweep(layers, measure=CKA(), match="depth")):
        io.save(scores, "s.nc")
        io.save(scores, "s.csv")
        assert xarray.load_dataarray("s.nc").x.values.tolist() == read
        assert_close(pandas.read_csv("s.csv")["CKA"], scores.values.ravel(), 1e-6)


@pytest.mark.parametrize("suffix", [".csv", ".nc"])
def test_saving_keeps_permissions_and_follows_links(suffix):
    private, link = Path(f"private{suffix}"), Path(f"link{suffix}")
    private.touch(0o600)
    link.symlink_to(private)
    io.save(sweep({"x": X}, measure=CKA()), link)
    assert link.is_symlink()
    assert private.stat().st_size > 0
    assert private.stat().st_mode & 0o777 == 0o600


def test_a_carriage_return_in_a_name_stays_in_its_row():
    io.save(sweep({"a\rb": X, "c\nd": Y}, {"y": Y}, measure=CKA()), "s.csv")
    assert pandas.read_csv("s.csv")["x"].tolist() == ["a\rb", "c\nd"]
