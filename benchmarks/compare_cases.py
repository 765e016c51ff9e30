"""`jdsim.compare` as a whole process, beside one that only runs the models.

As a script it prints how many examples one call ran: `compare_cases.py DATA ROWS MODEL...`
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from process_cases import seconds
from run_once import VISION
from timing import Timing

TEXT = "distilbert/distilbert-base-uncased"
FINE_TUNES = f"{TEXT}-finetuned-sst-2-english", f"{TEXT}-distilled-squad"
ROWS, PHOTOS, RUNS = 48, 100, 2
RUN_ONCE = Path(__file__).with_name("run_once.py").resolve()
# Trial passes run on at most this many examples.
FEW = 4


def one_call(data, rows, *models):
    import jdsim
    from jdsim.capturing.torch_hooks import Watcher

    counts, run = [], Watcher.run

    def counted(watcher, *arguments):
        counts.append(watcher._batch.rows)
        return run(watcher, *arguments)

    with mock.patch.object(Watcher, "run", counted):
        jdsim.compare(*models, data=data, rows=int(rows), store=os.environ.get("STORE"))
    print(json.dumps({"examples": sum(count for count in counts if count > FEW)}))


def run(data, *models, **environment):
    command = sys.executable, __file__, data, str(ROWS), *models
    done = subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def race(report, work, plain, contestants):
    """Each contestant is a command and its target. Every run starts with nothing compiled."""
    commands = {"only running the models": plain} | {k: c for k, (c, _) in contestants.items()}
    times = {by: [] for by in commands}
    for by in [*commands] * RUNS:
        with tempfile.TemporaryDirectory() as folder:
            times[by].append(seconds(folder, *commands[by]))
    least, *others = (report.show(work, by, Timing(np.zeros(()), times[by], 0)) for by in times)
    for (by, (_, target)), own in zip(contestants.items(), others, strict=True):
        report.judge(f"{work}, {by}", own.seconds / least.seconds, "× as long", at_most=target)


def published(report):
    from matplotlib import cbook
    from PIL import Image

    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    with tempfile.TemporaryDirectory() as folder:
        for i, (left, top) in enumerate(np.random.default_rng(0).integers(0, 256, (PHOTOS, 2))):
            photo.crop((left, top, left + 256, top + 256)).save(Path(folder, f"{i}.jpg"))
        command = "-m", "jdsim", "compare", *VISION, "--data", folder
        contestants = {
            "jdsim compare": (command, 4.2),
            "without chance or baseline": ((*command, "--no-chance", "--confounder=inputs"), 1.5),
        }
        work = f"ResNet-18 and DINOv2-small on {PHOTOS} photos"
        race(report, work, (RUN_ONCE, "published", folder), contestants)


def mlps(report):
    for width in ("32", "128", "1024"):
        plain = RUN_ONCE, "mlps", width
        race(report, f"two MLPs of width {width}", plain, {"compare": ((*plain, "compare"), 2.5)})


def count_of_passes(report):
    with tempfile.TemporaryDirectory() as folder:
        # Lines of one length in tokens, so that no batch is as small as a trial.
        words = np.random.default_rng(0).choice(["red", "dog", "runs", "far", "the"], (ROWS, 6))
        (lines := Path(folder, "lines.txt")).write_text("\n".join(map(" ".join, words)))
        for work, second, most in (
            ("a model and its fine-tune", FINE_TUNES[0], 2 + 4),
            ("then another fine-tune, with the store", FINE_TUNES[1], 1),
        ):
            examples = run(lines, TEXT, second, STORE=folder)["examples"]
            report.judge(f"compare, {work}", examples / ROWS, " passes", at_most=most)


CASES = {"compare-images": published, "compare-mlps": mlps, "compare-passes": count_of_passes}

if __name__ == "__main__":
    one_call(*sys.argv[1:])
