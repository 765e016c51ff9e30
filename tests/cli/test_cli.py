"""Files in, and tables, files and pictures out."""

import csv
import errno
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import xarray
from cases import assert_close, expected, half_sample, triple
from safetensors.numpy import save_file
from typer.testing import CliRunner

from jdsim import Confounders, Deconfounded, MutualKNN, io
from jdsim.cli.app import app
from jdsim.selftest import reference

X, Y, Z = triple()
LAYERS = {"block10": X, "block2": Y}
WANTED = {name: reference.dcka(x, X**2, Z, debiased=True) for name, x in LAYERS.items()}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("z.npy", Z)
    np.save("b.npy", X**2)
    np.savez("a.npz", **LAYERS)
    save_file(LAYERS, "a.safetensors")
    os.mkdir("a")
    for name, x in LAYERS.items():
        np.save(f"a/{name}.npy", x)
    for clutter in ("._block2.npy", "notes.txt"):
        (tmp_path / "a" / clutter).write_text("not data")


def compare(line):
    return CliRunner().invoke(app, ["compare", *line.split()], catch_exceptions=False)


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("path", "order"),
    [
        ("a.npz", ["block10", "block2"]),
        ("a.safetensors", ["block2", "block10"]),
        ("a", ["block2", "block10"]),
    ],
)
def test_each_format(path, order):
    result = compare(f"{path} b.npy --inputs z.npy --out scores.csv")
    notice = "jdsim: warning: passed over other files in a: notes.txt.\n" if path == "a" else ""
    assert (result.exit_code, result.stderr) == (0, notice)
    rows = read_csv("scores.csv")
    assert [(row["x"], row["y"]) for row in rows] == [(name, "b") for name in order]
    assert_close([float(row["DCKA"]) for row in rows], [WANTED[name] for name in order], 1e-5)
    assert all(f"{score:.4f}" in result.stdout for score in WANTED.values())
    assert result.stdout.startswith("dCKA, debiased, z.npy as confounder, on 60 examples:")
    assert [rows[0]["DCKA_variant"][:14], rows[0]["CKA_variant"]] == [
        "dCKA, debiased",
        "CKA, debiased",
    ]
    assert_close(float(rows[0]["CKA"]), reference.cka(LAYERS[order[0]], X**2, debiased=True), 1e-5)


def test_every_cell_is_printed_only_on_request():
    short, full = (compare(f"a.npz --measure cka {flag}").stdout for flag in ("", "--full"))
    score = f"{reference.cka(X, Y):.4f}"
    # Of a file against itself, a layer's best match is another one.
    assert (short.count(score), short.count("1.0000")) == (2, 0)
    assert (full.count(score), full.count("1.0000")) == (4, 2)


@pytest.mark.slow
def test_intervals_and_diagnostics():
    np.savez("c.npz", **LAYERS, **{"[red]": np.pad(Z, ((0, 0), (0, 12))) + X / 100})
    flags = "--measure dcka --full --resamples 10 --seed 3 --level 0.8 --diagnostics"
    flags += " --out s.csv --plot s.png"
    result = compare(f"c.npz b.npy --inputs z.npy {flags}")
    assert result.exit_code == 0
    halves = [half_sample(jax.random.key(3), i, len(X)) for i in range(10)]
    samples = np.array([reference.dcka(X[h], X[h] ** 2, Z[h]) for h in halves])
    reach = scipy.stats.t(5).ppf(0.9) * np.sqrt(np.mean((samples[::2] - samples[1::2]) ** 2)) / 2
    row = read_csv("s.csv")[0]
    found = [float(row[name]) for name in ("DCKA", "DCKA_low", "DCKA_high")]
    assert_close(found, reference.dcka(X, X**2, Z) + np.array([0, -reach, reach]), 1e-5)
    assert all(f"{value:.4f}" in result.stdout for value in (*found, reference.kept(Y, Z)))
    assert "c.npz['[red]']" in result.stdout
    assert result.stderr == (
        "jdsim: warning: the scores of c.npz['[red]'] rest on almost no residual.\n"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--resamples 3", "at least 10"), ("--level 95", "level"), ("--diagnostics", "only dcka")],
)
def test_bad_statistics_flags(flags, message):
    result = compare(f"a.npz --measure cka {flags}")
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.slow
def test_other_measures_and_repeated_inputs():
    np.savez("own.npz", block10=Z**2, block2=Z**3)
    names = "--measure svcca,pwcca --measure deconfounded-mutual-knn --measure dcka"
    result = compare(
        f"a.npz b.npy --inputs z.npy --inputs own.npz --inputs-y z.npy {names} --k 5 --out s.csv"
    )
    assert result.exit_code == 0
    row, inputs = read_csv("s.csv")[0], Confounders(Z, Z**2)
    wanted = {
        "SVCCA": reference.cca(X, X**2, variance=0.99),
        "PWCCA": reference.cca(X, X**2, weighted=True),
        "Deconfounded(MutualKNN)": expected(Deconfounded(MutualKNN(k=5)), X, X**2, inputs, Z),
        "DCKA": reference.dcka(X, X**2, inputs, Z),
    }
    assert_close([float(row[name]) for name in wanted], list(wanted.values()), 1e-5)


def test_arrays_by_name_and_saved_diagnostics():
    ruled = X * np.float32([100] + [1] * 19)
    np.savez("all.npz", ruled=ruled, other=X, pixels=Z, names=["cat"])
    result = compare(
        "all.npz --layers ruled --inputs all.npz:pixels --measure dcka --diagnostics-out d.csv"
    )
    assert "one direction holds over 90% of all.npz['ruled']" in result.stderr
    (row,) = read_csv("d.csv")
    assert_close(float(row["kept"]), reference.kept(ruled, Z), 1e-5)


def test_bfloat16():
    half = np.asarray(jnp.asarray(X, jnp.bfloat16))
    save_file({"h": half}, "h.safetensors")
    assert compare("h.safetensors b.npy --inputs z.npy --out s.nc --store kept").exit_code == 0
    assert_close(
        xarray.load_dataset("s.nc").DCKA, reference.dcka(half, X**2, Z, debiased=True), 1e-5
    )


def test_a_folder_of_models_with_every_kind_of_flag():
    os.mkdir("run")
    os.rename("a", "run/step10")
    np.savez("run/step9.npz", block2=X, block10=Y)
    np.savez("own.npz", block2=Z**2, block10=Z)
    flags = "--measure dcka --measure rsa --no-psd --correlation pearson --match layer --mesh"
    result = compare(
        f"run a.npz --inputs z.npy --inputs-y own.npz {flags} --memory 1GiB --out s.nc --plot s.png"
    )
    assert result.exit_code == 0
    scores = xarray.load_dataset("s.nc")
    assert list(scores.x_model) == ["step9", "step10"]
    cell = scores.sel(x_model="step9", layer="block2")
    assert_close(cell["DCKA"], reference.dcka(X, Y, Z, Z**2, psd=False), 1e-5)
    assert_close(cell["RSA"], reference.rsa(X, Y, correlation="pearson"), 1e-5)
    assert (cell["DCKA"].attrs["psd"], cell["RSA"].attrs["n"]) == (0, 60)
    assert os.path.getsize("s.png")


def test_names_stay_text():
    names = ["=1+1", "a$b^$", "../x", "层1", "[red]:smile:", "a,b"]
    np.savez("odd.npz", **dict.fromkeys(names, X))
    result = compare("odd.npz b.npy --measure cka --out s.csv --plot s.svg --store kept")
    assert result.exit_code == 0
    assert all(name in result.stdout for name in names)
    assert [row["x"] for row in read_csv("s.csv")] == ["'=1+1", *names[1:]]
    compare("odd.npz b.npy --measure cka --out s.nc")
    assert list(xarray.load_dataarray("s.nc").x) == names


def test_an_undefined_layer_is_one_warning():
    np.savez("dead.npz", good=X, dead=0 * X)
    result = compare("dead.npz --measure cka")
    assert result.exit_code == 0
    (line,) = result.stderr.splitlines()
    assert "dead.npz['dead']" in line


def assert_refused(line, *causes):
    with open("old.csv", "w") as file:
        file.write("earlier")
    result = compare(line if "--out" in line else f"{line} --out old.csv")
    assert result.exit_code == 1
    (message,) = result.stderr.splitlines()
    assert all(cause in message for cause in causes), message
    with open("old.csv") as file:
        assert file.read() == "earlier"


@pytest.mark.parametrize("kept", [0, 5, 100, -20])
@pytest.mark.parametrize("path", ["b.npy", "a.npz", "a.safetensors", "a/block2.npy"])
def test_cut_off_files(path, kept):
    os.truncate(path, kept % os.path.getsize(path))
    assert_refused(f"{path.split('/')[0]} --inputs z.npy", path, "cut off")


def test_other_bad_files_and_flags():
    np.save("short.npy", X[1:])
    np.save("objects.npy", np.array([{}, {}]), allow_pickle=True)
    np.savez("objects.npz", a=np.array([{}, {}]))
    np.save("half.npy", np.asarray(jnp.asarray(X, jnp.bfloat16)))
    os.mkdir("empty")
    assert_refused("missing.npz --inputs z.npy", "missing.npz", "not exist")
    assert_refused("a.npz short.npy --inputs z.npy", "short.npy", "59")
    assert_refused("a.npz --inputs short.npy", "short.npy", "a.npz")
    assert_refused("objects.npy --measure cka", "objects.npy")
    assert_refused("objects.npz --measure cka", "objects.npz")
    assert_refused("half.npy --measure cka", "half.npy", "bfloat16")
    assert_refused("a/notes.txt --measure cka", "notes.txt", "no rows")
    assert_refused("empty --measure cka", "empty holds no")
    assert_refused("b.npy --inputs a.npz", "a.npz", "no confounder")
    assert_refused("a.npz", "--inputs")
    assert_refused("a.npz --measure sine", "'sine'", "'drsa'")
    assert_refused("a.npz --measure cka --distance cosine", "--distance")
    assert_refused("a.npz --measure cka --out s.xlsx", "s.xlsx", ".csv")
    np.savez("a/model.npz", x=X)
    assert_refused("a --measure cka", "mixes layers", "model.npz")


def test_a_failed_write_leaves_the_earlier_output(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert_refused("a.npz --measure cka", "old.csv", "No space")


@pytest.mark.filterwarnings("ignore:passed over")
def test_npy_files_are_memory_mapped():
    assert isinstance(io.load("a")["block2"], np.memmap)


def test_precision():
    assert compare("a.npz b.npy --inputs z.npy --precision fast --out scores.nc").exit_code == 0
    with xarray.open_dataset("scores.nc") as scores:
        assert scores["DCKA"].attrs["precision"] == "fast"
        assert_close(scores["DCKA"].squeeze(), list(WANTED.values()), 1e-3)
    assert_refused("a.npz --measure cka --precision x", "'exact'", "'fast'")


def test_permutations_add_calibrated_scores():
    np.savez("ys.npz", same=X, shuffled=X[::-1])
    result = compare("a.npz ys.npz --measure cka --permutations 19 --out s.csv --plot s.svg")
    rows = {(row["x"], row["y"]): row for row in read_csv("s.csv")}
    same, unrelated = rows["block10", "same"], rows["block10", "shuffled"]
    assert_close([float(same[f"CKA_{name}"]) for name in ("calibrated", "pvalue")], [1, 0.05], 1e-5)
    assert_close(float(unrelated["CKA"]), reference.cka(X, X[::-1]), 1e-5)
    assert "at 1.00. As the best of all, that has p = 0.050" in result.stdout
    assert_refused("a.npz --measure cka --permutations 1000000000", "at most")

    line = "a.npz --measure cka --permutations 19 --match layer --store kept --mesh --out s.csv"
    assert compare(line).exit_code == 0
    assert [row["CKA_above_chance"] for row in read_csv("s.csv")] == ["True", "True"]


def test_pure_noise_has_few_best_matches_above_chance():
    for seed, name in enumerate("xy"):
        np.savez(f"{name}.npz", *np.random.default_rng(seed).normal(size=(24, 30, 40)))
    said = compare("x.npz y.npz --measure cka --permutations 99").stdout
    # At most 5% should pass. The best of 24 cells beats one cell's chance 71% of the time.
    assert int(re.search(r"(\d+) of 24 layers have a best match", said)[1]) <= 4


@pytest.mark.slow
def test_groups():
    """Unrelated layers of 12 sentences, each of which has 5 tokens that are alike."""
    np.save("x.npy", X[:12].repeat(5, 0) + X / 100)
    np.save("y.npy", Y[12:24].repeat(5, 0) + Y / 100)
    sentences = np.arange(60) // 5
    np.save("numbers.npy", sentences)
    write_table("names.csv", ["word", "sentence"], (["a", f"s{i}"] for i in sentences))
    write_table("bare.txt", ["s0"], ([f"s{i}"] for i in sentences[1:]))

    def pvalue(flags):
        result = compare(f"x.npy y.npy --measure cka --permutations 19 --out s.csv {flags}")
        assert result.exit_code == 0, result.stderr
        return float(read_csv("s.csv")[0]["CKA_pvalue"])

    (grouped,) = {
        pvalue(f"--groups {g}") for g in ("numbers.npy", "names.csv:sentence", "bare.txt")
    }
    assert pvalue("") == 0.05 < grouped
    assert_refused("x.npy --measure cka --resamples 10 --groups names.csv", "names.csv:sentence")
    assert_refused("x.npy --measure cka --groups numbers.npy", "--groups is for")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out x.csv", "is an input"),
        ("--out a/../x.csv", "is an input"),
        ("--out link.csv", "is an input"),
        ("--inputs z.csv:a --out ./z.csv", "is an input"),
        ("--out linked.csv", "is an input"),
        ("--out r.csv --diagnostics-out a/../r.csv", "both write"),
        ("--out a/r.csv", "inside a"),
        ("--plot shortcut/r.png", "inside a"),
        ("--store a", "is an input"),
    ],
)
def test_an_output_never_replaces_an_input(flags, cause, tmp_path):
    for name in ("x.csv", "z.csv", "linked.csv"):
        write_table(name, ["a", "b"], X[:, :2])
    os.symlink("x.csv", "link.csv")
    os.symlink("../linked.csv", "a/link.csv")
    os.symlink("a", "shortcut")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    result = compare(f"a x.csv --inputs z.npy {flags}")
    assert (result.exit_code, cause in result.stderr) == (1, True), result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_outputs_beside_the_inputs_are_fine():
    for _ in range(2):
        assert compare("a/../a --measure cka --out a/../a.csv --store a/kept").exit_code == 0


def write_table(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def test_align_keeps_the_rows_that_both_tables_have():
    for path, x, rows in (("x.csv", X, range(1, len(X))), ("y.csv", Y, range(len(X) - 2, -1, -1))):
        write_table(path, ["id", "a", "b"], ([f"n{row}", *x[row, :2]] for row in rows))
    assert_refused("x.csv y.csv --measure cka", "align")
    assert compare("x.csv y.csv --measure cka --align --out s.csv").exit_code == 0
    assert_close(float(read_csv("s.csv")[0]["CKA"]), reference.cka(X[1:-1, :2], Y[1:-1, :2]), 1e-5)


def test_a_header_of_numbers():
    write_table("x.csv", [101, 205, 317], X[:, :3])
    assert_refused("x.csv b.npy --measure cka", "--header")
    assert compare("x.csv b.npy --measure cka --header --out s.csv").exit_code == 0
    assert_close(float(read_csv("s.csv")[0]["CKA"]), reference.cka(X[:, :3], X**2), 1e-5)
