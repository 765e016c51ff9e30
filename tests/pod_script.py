"""Runs the manual's script for a pod, and dies as it sends the block of scores that it is told."""

import os
import re
import signal
import sys
from pathlib import Path

import fsspec
import jax
import processes

processes.set_up_devices()
jax.distributed.initialize = lambda: None
fatal, files, sent = int(sys.argv.pop(1)), fsspec.filesystem("s3"), []


def put_or_die(source, target, put=files.put_file):
    if "/scores/" in target:
        sent.append(target)
        if len(sent) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
    put(source, target)


files.put_file = put_or_die
page = (Path(__file__).parents[1] / "docs/run-sweeps.md").read_text(encoding="utf-8")
exec(re.search(r"```py\n(# python sweep_run.py.*?)```", page, re.DOTALL)[1], {})
