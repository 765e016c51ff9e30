"""Resuming, and what can go wrong with a store."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cases import assert_close, gaussian, triple

from jdsim import CKA, DCKA, load_store, sweep
from jdsim.selftest import reference

X, Y, Z = triple()
STEPS = {step: X + gaussian(60, 20, seed=step) for step in (300, 20, 1000)}


def table(xs, ys, inputs=Z):
    return [[reference.dcka(x, y, inputs) for y in ys.values()] for x in xs.values()]


def test_only_new_work_is_done(tmp_path, work):
    first = sweep(STEPS, inputs=Z, store=tmp_path)
    assert first.identical(sweep(STEPS, inputs=Z, store=tmp_path, measure=DCKA(method="eigh")))
    assert first.identical(load_store(tmp_path))
    assert work == {"prepared": 3, "cells": 6}
    more = {"new": X, **STEPS}
    assert_close(sweep(more, inputs=Z, store=tmp_path), table(more, more), 1e-5)
    assert work == {"prepared": 4, "cells": 10}


def test_scores_outlive_the_cache_of_prepared_values(tmp_path, work):
    sweep(STEPS, inputs=Z, store=tmp_path)
    shutil.rmtree(tmp_path / "prepared-1")
    assert_close(sweep(STEPS, inputs=Z, store=tmp_path), table(STEPS, STEPS), 1e-5)
    assert work["prepared"] == 3
    assert_close(sweep(STEPS, {"x": X}, inputs=Z, store=tmp_path), table(STEPS, {"x": X}), 1e-5)


def test_checkpoints_swept_alone_join(tmp_path, work):
    for step, x in STEPS.items():
        sweep({step: {"../x": x}}, {"../x": Y}, inputs=Z, store=tmp_path / "s", match="layer")
    joined = load_store(tmp_path / "s")
    assert (joined.dims, list(joined.x_model)) == (("x_model", "layer"), list(STEPS))
    assert_close(joined, table(STEPS, {"y": Y}), 1e-5)
    assert work == {"prepared": 4, "cells": 3}
    assert os.listdir(tmp_path) == ["s"]


def test_changed_data_never_gives_a_stale_score(tmp_path):
    x, z = X.copy(), Z.copy()
    for array in (x, z, x):
        sweep({"x": x}, {"y": Y}, inputs=z, store=tmp_path)
        array[31, 5] += 5
        wanted = reference.dcka(x, Y, z)
        assert_close(sweep({"x": x}, {"y": Y}, inputs=z, store=tmp_path), wanted, 1e-5)
        assert_close(load_store(tmp_path), wanted, 1e-5)


def test_no_score_vanishes_when_a_reference_changes(tmp_path):
    for step, final in [(300, Y), (20, Y**2)]:
        sweep({step: STEPS[step]}, {"final": final}, inputs=Z, store=tmp_path)
    with pytest.warns(UserWarning, match="different data under one name"):
        joined = load_store(tmp_path)
    wanted = [reference.dcka(STEPS[300], Y, Z), reference.dcka(STEPS[20], Y**2, Z)]
    assert_close(joined[:, 0], wanted, 1e-5)
    assert joined["sweep"].values.tolist() == [[0], [1]]
    assert_close(load_store(tmp_path, sweep=0), wanted[0], 1e-5)


def test_no_score_vanishes_when_a_sweep_is_interrupted(tmp_path, monkeypatch):
    sweep({"x": X}, {"y": Y}, inputs=Z, store=tmp_path)
    monkeypatch.delattr("jdsim.sweeps.programs.compare")
    with pytest.raises(AttributeError):
        sweep({"x": X**2}, {"y": Y}, inputs=Z, store=tmp_path)
    with pytest.warns(UserWarning, match="different data under one name"):
        assert_close(load_store(tmp_path), reference.dcka(X, Y, Z), 1e-5)


def test_different_confounders_are_marked(tmp_path):
    for name, inputs in [("a", Z), ("b", Z**2)]:
        sweep({name: X}, {name: Y}, inputs=inputs, store=tmp_path)
    with pytest.warns(UserWarning, match="different confounders"):
        assert load_store(tmp_path)["sweep"].values.tolist() == [[0, -1], [-1, 1]]


@pytest.mark.slow
def test_a_flipped_bit_in_a_prepared_file_never_changes_a_score(tmp_path):
    sweep({"x": X}, inputs=Z, store=tmp_path)
    (path,) = tmp_path.rglob("*.npz")
    whole, wanted = path.read_bytes(), reference.dcka(X, Y, Z)
    # The headers at the start, the numbers, and the archive's index at the end.
    for place in [*range(0, 600, 23), len(whole) // 2, *range(len(whole) - 700, len(whole), 23)]:
        flipped = bytes([whole[place] ^ 1 << place % 8])
        path.write_bytes(whole[:place] + flipped + whole[place + 1 :])
        for folder in ("scores", "sweeps"):
            shutil.rmtree(tmp_path / folder)
        assert_close(sweep({"x": X}, {"y": Y}, inputs=Z, store=tmp_path), wanted, 1e-5)


def test_measures_share_a_folder(tmp_path):
    for measure in (DCKA(), DCKA(psd=False), CKA()):
        sweep({"x": X}, {"y": Y}, inputs=Z, measure=measure, store=tmp_path)
    with pytest.raises(ValueError, match="Choose one with measure="):
        load_store(tmp_path)
    unprojected = load_store(tmp_path, measure=DCKA(psd=False))
    assert_close(unprojected, reference.dcka(X, Y, Z, psd=False), 1e-5)


def test_an_undefined_layer_is_remembered(tmp_path, work):
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="dead"):
            assert np.isnan(sweep({"dead": 0 * X}, {"y": Y}, inputs=Z, store=tmp_path))
    assert work == {"prepared": 2, "cells": 1}


@pytest.mark.parametrize("pattern", ["scores/*", "**/*.*"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"0.", b"1."),
    ],
    ids=["cut", "empty", "altered"],
)
def test_damaged_files_are_recomputed(tmp_path, pattern, damage):
    sweep(STEPS, inputs=Z, store=tmp_path)
    for path in tmp_path.glob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    assert_close(sweep(STEPS, inputs=Z, store=tmp_path), table(STEPS, STEPS), 1e-5)
    assert_close(load_store(tmp_path), table(STEPS, STEPS), 1e-5)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    sweep(STEPS, inputs=Z, store=tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot write .*No space left"):
        sweep({"x": X}, STEPS, inputs=Z, store=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("version", [2, "2.0"])
@pytest.mark.parametrize("has_marker", [True, False])
def test_a_newer_store_is_left_alone(tmp_path, version, has_marker):
    text = json.dumps({"format": version}).encode()
    name = "jdsim-store" if has_marker else f"sweeps/{hashlib.sha256(text).hexdigest()}"
    (tmp_path / "sweeps").mkdir()
    (tmp_path / f"{name}.json").write_bytes(text)
    before = contents(tmp_path)
    for call in (lambda: sweep(STEPS, inputs=Z, store=tmp_path), lambda: load_store(tmp_path)):
        with pytest.raises(ValueError, match=f"format {version}, from a newer jdsim"):
            call()
    assert contents(tmp_path) == before


@pytest.fixture
def shared_store():
    """A store with all of STEPS, outside pytest's folders, which only their owner may enter."""
    with tempfile.TemporaryDirectory() as folder:
        sweep(STEPS, inputs=Z, store=folder)
        yield Path(folder)


@contextlib.contextmanager
def as_a_reader(store, unreadable=()):
    """Root may write to any file, so it becomes an ordinary user for the while."""
    for path in [store, *store.rglob("*")]:
        path.chmod(0 if path in unreadable else 0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        for path in [store, *store.rglob("*")]:
            path.chmod(0o755)


def test_a_read_only_store_serves_what_it_holds(shared_store):
    before, some = contents(shared_store), {"renamed": STEPS[20]}
    # Python may be out of an ordinary user's reach, so all that it needs is loaded first.
    sweep(some | {"new": X}, STEPS, inputs=Z)
    with as_a_reader(shared_store):
        assert_close(load_store(shared_store), table(STEPS, STEPS), 1e-5)
        assert_close(sweep(some, STEPS, inputs=Z, store=shared_store), table(some, STEPS), 1e-5)
        with pytest.raises(PermissionError, match=f"cannot write {shared_store}/prepared-1/"):
            sweep({"new": X}, STEPS, inputs=Z, store=shared_store)
    assert contents(shared_store) == before


def test_a_file_that_cannot_be_read_is_named_and_kept(shared_store):
    before, records = contents(shared_store), list(shared_store.glob("scores/*"))
    with as_a_reader(shared_store, records), pytest.raises(PermissionError, match="scores/"):
        sweep(STEPS, inputs=Z, store=shared_store)
    assert contents(shared_store) == before


def test_writers_at_once(tmp_path):
    with ThreadPoolExecutor() as pool:
        parts = [{step: x} for step, x in STEPS.items()] * 2
        list(pool.map(lambda xs: sweep(xs, {"y": Y}, inputs=Z, store=tmp_path), parts))
    assert_close(load_store(tmp_path).sel(x=list(STEPS)), table(STEPS, {"y": Y}), 1e-5)


KILLED = """
import os, signal, sys
import jdsim, test_store

written, replace = [], os.replace
def die_on_the_third_file(source, target):
    written.extend([target] * (target.parent.name == sys.argv[2]))
    if len(written) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = die_on_the_third_file
jdsim.sweep(test_store.MANY, inputs=test_store.Z, store=sys.argv[1], memory="128KiB")
"""
MANY = {step: X + gaussian(60, 20, seed=step) for step in range(8)}


@pytest.mark.parametrize("phase", ["prepared-1", "scores"])
@pytest.mark.slow
def test_a_killed_sweep_goes_on_where_it_stopped(tmp_path, phase, work):
    command = [sys.executable, "-c", KILLED, tmp_path, phase]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == -signal.SIGKILL
    assert_close(sweep(MANY, inputs=Z, store=tmp_path), table(MANY, MANY), 1e-5)
    assert work["prepared"] == (6 if phase == "prepared-1" else 0)
    assert 0 < work["cells"] <= (36 if phase == "prepared-1" else 34)


def test_mistakes(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no sweep"):
        load_store(tmp_path / "nothing")
    with pytest.raises(ValueError, match="one kernel function from another"):
        sweep(STEPS, measure=CKA(kernel=lambda a: a @ a.T), store=tmp_path)
    with pytest.raises(TypeError, match=r"text or numbers, but one is \(1, 2\)"):
        sweep({(1, 2): X}, inputs=Z, store=tmp_path)
    with pytest.raises(TypeError, match="measure is 'dcka', but must be an object"):
        load_store(tmp_path, measure="dcka")
    with pytest.raises(NotADirectoryError, match="a store is a folder"):
        sweep(STEPS, inputs=Z, store=__file__)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    scores = sweep(STEPS, inputs=Z, store="~/run")
    assert os.listdir() == ["home"]
    assert load_store(tmp_path / "home" / "run").identical(scores)
