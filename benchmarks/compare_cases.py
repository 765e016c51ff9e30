"""`jdsim.compare` on published models: what it spends beside its passes, and how many those are.

As a script it makes one call, and prints its figures: `compare_cases.py DATA ROWS MODEL...`
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

VISION = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
TEXT = "distilbert/distilbert-base-uncased"
FINE_TUNES = f"{TEXT}-finetuned-sst-2-english", f"{TEXT}-distilled-squad"
ROWS = 48
# Trial passes run on at most this many examples.
FEW = 4


def one_call(data, rows, *models):
    start = time.perf_counter()
    import jdsim
    from jdsim.capturing.torch_hooks import Watcher

    figures, run = {"passes": 0, "examples": 0}, Watcher.run

    def timed(watcher, *arguments):
        began, result = time.perf_counter(), run(watcher, *arguments)
        if watcher._batch.rows > FEW:
            figures["passes"] += time.perf_counter() - began
            figures["examples"] += watcher._batch.rows
        return result

    given = models if len(models) == 2 else [{name: name for name in models}]
    with mock.patch.object(Watcher, "run", timed):
        jdsim.compare(*given, data=data, rows=int(rows), store=os.environ.get("STORE"))
    assert figures["examples"]
    print(json.dumps(figures | {"whole": time.perf_counter() - start}))


def run(data, *models, **environment):
    command = sys.executable, __file__, data, str(ROWS), *models
    done = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def beside_the_passes(report):
    from matplotlib import cbook
    from PIL import Image

    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    with tempfile.TemporaryDirectory() as folder:
        for i, (left, top) in enumerate(np.random.default_rng(0).integers(0, 256, (ROWS, 2))):
            photo.crop((left, top, left + 256, top + 256)).save(Path(folder, f"{i}.jpg"))
        figures = run(folder, *VISION)
    note = f"of {figures['whole']:.0f} s in all"
    assert figures["examples"] == 2 * (1 + 8) * ROWS, figures
    rest = figures["whole"] - figures["passes"]
    report.judge(f"compare on {ROWS} images, beside its passes", rest, " s", at_most=18, note=note)


def count_of_passes(report):
    with tempfile.TemporaryDirectory() as folder:
        # Lines of one length in tokens, so that no batch is as small as a trial.
        words = np.random.default_rng(0).choice(["red", "dog", "runs", "far", "the"], (ROWS, 6))
        (lines := Path(folder, "lines.txt")).write_text("\n".join(map(" ".join, words)))
        for work, second, most in (
            ("a model and its fine-tune", FINE_TUNES[0], 2 + 8),
            ("then another fine-tune, with the store", FINE_TUNES[1], 1),
        ):
            examples = run(lines, TEXT, second, STORE=folder)["examples"]
            report.judge(f"compare, {work}", examples / ROWS, " passes", at_most=most)


CASES = {"compare-images": beside_the_passes, "compare-passes": count_of_passes}

if __name__ == "__main__":
    one_call(*sys.argv[1:])
