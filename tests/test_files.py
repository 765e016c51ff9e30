"""Activations as researchers hold them, and scores with any labels."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas
import pytest
import scipy.io
import xarray
from cases import assert_close, triple

from jdsim import CKA, io, sweep
from jdsim.selftest import reference
from jdsim.storage.natural_order import natural

X, Y, _ = triple()
TABLE = pandas.DataFrame(np.float64(X))
NAMED = TABLE.add_prefix("unit")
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
}


@pytest.mark.parametrize("how", CSV)
def test_tables_give_the_clean_layer(how):
    CSV[how]()
    assert_layers(io.load(next(Path().iterdir())), {"x": X})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda: TABLE.to_csv("x.csv", header=False), "column 1 .* as ids do"),
        (lambda: NAMED.rename_axis("stimulus").to_csv("x.csv"), "column stimulus .* as ids do"),
        (
            lambda: NAMED.to_csv("x.csv", sep=";", decimal=","),
            "line 2 has '0,0' in column unit0|not a number",
        ),
        (lambda: NAMED.where(NAMED < 1).to_csv("x.csv"), "has '' in column"),
        (lambda: Path("x.csv").write_text("My table\n" + NAMED.to_csv()), "line 1 has 1 cells"),
        (lambda: NAMED.to_csv("x.csv", encoding="utf-16"), "not UTF-8"),
        (lambda: Path("x.csv").write_text("0,1\n4,4\n2,2\n"), "a header or an example"),
    ],
)
def test_tables_that_are_refused(write, cause):
    write()
    with pytest.raises(ValueError, match=cause):
        io.load("x.csv")


def test_columns_by_name_and_ids_in_another_order():
    NAMED.to_csv("x.csv")
    NAMED[::-1].to_csv("y.csv")
    assert_layers(io.load("x.csv", ["unit3"]), {"x": X[:, 3:4]})
    with pytest.raises(ValueError, match="row 0 is '0' in the one and '59'"):
        sweep(io.load("x.csv"), io.load("y.csv"), measure=CKA())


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


def test_torch_files_and_no_code_runs():
    torch = pytest.importorskip("torch")
    half = torch.tensor(X).bfloat16()
    torch.save({"b": half, "labels": ["cat"], "deep": [torch.tensor(Y)]}, "a.pt")
    torch.save(torch.tensor(X, requires_grad=True), "one.pt")
    assert_layers(io.load("a.pt"), {"b": half.float(), "deep/0": Y})
    assert_layers(io.load("one.pt"), {"one": X})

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
        ["noise_0.05", "noise_0.1", "noise_0.15", "noise_2", "noise_10"],
        ["layer1.2", "layer1.11", "layer2.0"],
        ["block_1.2", "block_1.10", "block_2.1"],
        ["h.2.mlp", "h.10.mlp"],
        ["lr=1e-5", "lr=3e-4", "lr=0.01"],
    ],
)
def test_natural_order(names):
    assert natural(names[::-1]) == names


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
