"""Stores at URLs: in fsspec's memory, and in a real S3 server on 127.0.0.1."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import processes
import pytest
import xarray
from cases import assert_close, cosines, gaussian, triple

from jdsim import DCKA, load_store, sweep

X, Y, Z = triple()
MANY = {step: X + gaussian(60, 20, seed=step) for step in range(8)}
WANTED = cosines(DCKA(), MANY.values(), Z)
# So small that most prepared values must wait on disk, in several blocks.
SMALL = "128KiB"


@pytest.fixture(autouse=True)
def no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not os.listdir(tmp_path)


def test_a_url_has_the_format_of_a_folder(tmp_path_factory, work):
    url = f"memory://{uuid.uuid4().hex}/run [1]"
    scores = sweep(MANY, inputs=Z, store=url, memory=SMALL)
    assert_close(scores, WANTED, 1e-5)
    assert load_store(url).identical(scores)

    folder, (memory, root) = tmp_path_factory.mktemp("copy"), fsspec.url_to_fs(url)
    for file in memory.find(root):
        memory.get_file(file, str(folder / file.removeprefix(f"{root}/")))
    assert sweep(MANY, inputs=Z, store=folder.as_uri()).identical(scores)
    sweep({"new": X}, MANY, inputs=Z, store=folder)
    assert work == {"prepared": 1, "cells": 8}


def test_a_server_with_real_folders(tmp_path_factory):
    url = f"dir::{(tmp_path_factory.mktemp('server')).as_uri()}"
    assert sweep(MANY, inputs=Z, store=url).identical(load_store(url))


@pytest.mark.parametrize(
    ("url", "error", "words"),
    [
        ("nosuch://bucket/run", ValueError, "cannot open nosuch://bucket/run: Protocol not known"),
        ("lacking://bucket/run", ImportError, "cannot open lacking://bucket/run: Install it"),
        (Path("memory://bucket/run"), ValueError, "a URL that has lost a slash"),
    ],
)
def test_a_url_never_becomes_a_local_folder(url, error, words):
    fsspec.register_implementation("lacking", "no_such_driver.Files", errtxt="Install it")
    for call in (lambda: sweep(MANY, inputs=Z, store=url), lambda: load_store(url)):
        with pytest.raises(error, match=words):
            call()


class Denied(Exception):
    """As Google Cloud's driver answers a write to a public bucket."""

    code = 401


def mocked(protocol, **methods):
    """A file system that has the files of `memory://`, and those methods."""
    inner = type(fsspec.filesystem("memory"))
    strip = classmethod(lambda _, path: inner._strip_protocol(path.rpartition("host")[2]))
    driver = type("Mocked", (inner,), methods | {"_strip_protocol": strip})
    fsspec.register_implementation(protocol, driver, clobber=True)


def test_a_public_bucket_that_wants_a_login_to_write_serves_what_it_holds():
    def put_file(*_):
        raise Denied("Anonymous caller does not have storage.objects.create access")

    mocked("public", put_file=put_file)
    sweep(MANY, inputs=Z, store=f"memory://{(name := uuid.uuid4().hex)}")
    assert_close(sweep(MANY, inputs=Z, store=f"public://host/{name}"), WANTED, 1e-5)
    with pytest.raises(PermissionError, match="Anonymous caller"):
        sweep({"new": Y}, inputs=Z, store=f"public://host/{name}")


def test_a_failed_read_raises_its_own_error():
    def cat_file(self, path, *_, **__):
        if "scores" in path:
            raise TimeoutError("the bucket is slow")
        return b""

    mocked("slow", cat_file=cat_file)
    sweep(MANY, inputs=Z, store=f"memory://{(name := uuid.uuid4().hex)}")
    with pytest.raises(TimeoutError, match="the bucket is slow"):
        sweep(MANY, inputs=Z, store=f"slow://host/{name}")


@pytest.mark.parametrize("protocol", ["nosuch", "empty", "quoting"])
@pytest.mark.parametrize("secret", ["hunter2", "hun@ter/2"])
def test_a_password_is_never_shown(protocol, secret):
    url = f"{protocol}://user:{secret}@host/run"

    def refuse(*_, **__):
        raise ConnectionError(f"no answer from {url}")

    mocked("empty", put_file=refuse)
    mocked("quoting", ls=refuse)
    for call in (lambda: sweep(MANY, inputs=Z, store=url), lambda: load_store(url)):
        with pytest.raises((OSError, ValueError), match=r"user:\*\*\*@host") as caught:
            call()
        assert "hun" not in "".join(traceback.format_exception(caught.value))


class Server:
    """moto's S3, and the requests that it has answered."""

    def __init__(self, log):
        self._log, self.files = log, fsspec.filesystem("s3")

    def requests(self, pattern=""):
        found = re.findall(r"([A-Z]+ /\S*) HTTP", self._log.read_text())
        return [request for request in found if re.match(pattern, request)]

    def new_store(self):
        self.files.mkdir(bucket := uuid.uuid4().hex)
        return f"s3://{bucket}/run", f"/{bucket}/run"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint, log = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("s3") / "log"
    # With all of these given, no client looks for credentials or for any other host.
    given = {"endpoint_url": endpoint, "key": "test", "secret": "test"}
    given["client_kwargs"] = {"region_name": "eu-west-1"}
    environment = {
        "FSSPEC_S3": json.dumps(given),
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        patch.setitem(fsspec.config.conf, "s3", given)
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in environment.items():
            patch.setenv(name, value)
        with subprocess.Popen(command, stdout=output, stderr=output) as server:
            try:
                while "Running on" not in log.read_text():
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.1)
                yield Server(log)
            finally:
                server.kill()


KILLED = """
import os, signal, sys
import fsspec, jdsim, test_store_urls as test

files, sent = fsspec.filesystem("s3"), []
def die_on_the_third_block(source, target, put=files.put_file):
    sent.extend([target] * ("/scores/" in target))
    if len(sent) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    put(source, target)
files.put_file = die_on_the_third_block
jdsim.sweep(test.MANY, inputs=test.Z, store=sys.argv[1], memory=test.SMALL)
"""


@pytest.mark.slow
def test_a_killed_sweep_resumes_from_another_folder(s3, tmp_path_factory):
    url, path = s3.new_store()
    scratch = {"TMPDIR": str(tmp_path_factory.mktemp("lost"))}
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, url], cwd=Path(__file__).parent, env=os.environ | scratch
    )
    assert killed.returncode == -signal.SIGKILL
    assert len(s3.requests(f"PUT {path}/scores/")) == 2

    assert_close(sweep(MANY, inputs=Z, store=url, memory=SMALL), WANTED, 1e-5)
    assert_close(load_store(url), WANTED, 1e-5)
    records = [json.loads(text) for text in s3.files.cat(f"{url}/scores/*").values()]
    assert sum(len(record["cells"]) for record in records) == 8 * 9 // 2
    assert len(s3.requests(f"PUT {path}/scores/")) == len(records)
    assert len(s3.requests(f"PUT {path}/prepared-1/")) == 8


@pytest.mark.slow
def test_the_manuals_script_on_two_hosts_is_killed_and_resumes(s3, tmp_path_factory):
    import orbax.checkpoint as ocp
    from flax import nnx

    (url, path), run = s3.new_store(), tmp_path_factory.mktemp("run")
    np.save(run / "examples.npy", Z)
    outputs = []
    for step in range(3):
        rngs = nnx.Rngs(step)
        model = nnx.Sequential(*(nnx.Linear(p, 32, rngs=rngs) for p in (8, 32, 32)))
        ocp.PyTreeCheckpointer().save(run / f"step{step}", nnx.state(model))
        outputs.append([np.float64(Z)])
        for layer in model.layers:
            outputs[-1].append(outputs[-1][-1] @ np.float64(layer.kernel[...]))
    arguments = run / "step*", run / "examples.npy", url

    first, second = map(tmp_path_factory.mktemp, ("first", "second"))
    with processes.started("pod_script.py", "2", *arguments, hosts=2, cwd=first) as running:
        assert running[0].wait(timeout=600) == -signal.SIGKILL
    assert len(s3.requests(f"PUT {path}/scores/")) == 1
    processes.run("pod_script.py", "0", *arguments, hosts=2, cwd=second)

    wanted = np.stack(
        [cosines(DCKA(), layers, Z) for layers in [*zip(*outputs, strict=True)][1:]], 2
    )
    assert_close(xarray.load_dataarray(second / "scores.nc"), wanted, 1e-5)
    assert_close(load_store(url), wanted, 1e-5)
    records = [json.loads(text) for text in s3.files.cat(f"{url}/scores/*").values()]
    assert sum(len(record["cells"]) for record in records) == 3 * 6
    assert len(s3.requests(f"PUT {path}/prepared-1/")) == 9


@pytest.mark.slow
def test_two_writers_both_succeed(s3):
    url, _ = s3.new_store()
    parts = [dict(list(MANY.items())[rows]) for rows in (slice(5), slice(3, 8))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda xs: sweep(xs, MANY, inputs=Z, store=url), parts))
    assert_close(load_store(url).sel(x=list(MANY)), WANTED, 1e-5)


@pytest.mark.slow
def test_requests_do_not_grow_with_the_cells(s3):
    url, path = s3.new_store()
    layers = {step: X + gaussian(60, 20, seed=step) for step in range(40)}
    counts = [len(s3.requests())]
    for _ in range(2):
        sweep(layers, inputs=Z, store=url)
        counts += [len(s3.requests())]
    blocks = len(s3.requests(f"PUT {path}/scores/"))
    assert blocks < 10
    assert counts[1] - counts[0] <= 20 + blocks + len(layers)
    assert counts[2] - counts[1] <= 20 + blocks


@pytest.mark.slow
def test_a_bucket_that_refuses_writes_serves_what_it_holds(s3):
    url, path = s3.new_store()
    first, bucket = sweep(MANY, inputs=Z, store=url), path.split("/")[1]
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject"}
    policy = {
        "Version": "2012-10-17",
        "Statement": [rule | {"Resource": f"arn:aws:s3:::{bucket}/*"}],
    }
    s3.files.call_s3("put_bucket_policy", Bucket=bucket, Policy=json.dumps(policy))
    assert sweep(MANY, inputs=Z, store=url).identical(first)
    with pytest.raises(PermissionError, match=f"cannot write {url}/prepared-1/"):
        sweep({"new": X}, MANY, inputs=Z, store=url)


@pytest.mark.slow
def test_a_missing_bucket_is_named_before_any_work_and_is_not_made(s3):
    before = s3.files.ls("", refresh=True)
    with pytest.raises(FileNotFoundError, match=r"s3://misspelt/run.*bucket 'misspelt' does not"):
        sweep(MANY, inputs=Z, store="s3://misspelt/run")
    with pytest.raises(FileNotFoundError, match="bucket 'misspelt' does not exist"):
        load_store("s3://misspelt/run")
    assert not s3.requests("PUT /misspelt/run/(prepared|scores|sweeps)")
    assert s3.files.ls("", refresh=True) == before
