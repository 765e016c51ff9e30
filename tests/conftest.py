"""The tiers of tests, and the settings that keep them quick. Most of their time is compilation."""

import gc
import json
import os
from importlib.metadata import version
from pathlib import Path

# Unoptimised machine code compiles several times faster, and so does the older code generator,
# which later releases lack. `XLA_FLAGS= make test` runs the code that users get.
FLAGS = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    FLAGS += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", FLAGS)
# Tracing makes many small objects, and looking for cycles among them takes 5% of the time.
gc.set_threshold(100_000, 20, 100)
# Scripts that tests start share their helpers.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
)

import jax
import pytest

from jdsim import CKA, DCKA, DRSA

# A test over a grid of measures or routes runs on these in `make test`, and on all in `test-all`.
# If it is marked `costly`, the others run in `test-grid`.
QUICK = {"measure": [CKA(), DCKA(), DCKA(method="lowrank"), DRSA()], "route": ["lowrank"]}
# Linux allows a process 65,530, and each compiled program takes dozens.
MAX_MEMORY_MAPS = 30_000


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_further = any(given[name] not in QUICK[name] for name in QUICK.keys() & given.keys())
        if is_further and not item.get_closest_marker("whole_grid"):
            item.add_marker("grid" if item.get_closest_marker("costly") else "slow")


@pytest.fixture
def work(monkeypatch):
    """Counts of the prepared values and of the cells that were written to any store."""
    done, replace = {"prepared": 0, "cells": 0}, os.replace

    def counting(source, target):
        replace(source, target)
        folder = Path(target).parent.name
        done["prepared"] += any(part.startswith("prepared-") for part in Path(target).parts)
        if folder == "scores":
            done["cells"] += len(json.loads(Path(target).read_bytes())["cells"])

    monkeypatch.setattr(os, "replace", counting)
    return done


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _share_compiled_programs_while_they_fit():
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        jax.clear_caches()
