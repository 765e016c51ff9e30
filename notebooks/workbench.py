"""What the notebooks share: the scale, the data at that scale, and a cache on disk.

JDSIM_SCALE is `paper`, `quick` (the default) or `smoke`. JDSIM_DATA names a folder that may hold
`cifar10`, `cifar10-c`, `domainnet`, `pacs` and `stsb`. What it lacks is downloaded.
"""

import functools
import hashlib
import os
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import tokenizers
import xarray as xr
from flax import nnx
from safetensors.flax import load_file, save_file

from jdsim import CKA, DCKA, DRSA, RSA, datasets, models, sweep
from jdsim.stats import transfer

SCALE = os.environ.get("JDSIM_SCALE", "quick")
if SCALE not in ("paper", "quick", "smoke"):
    raise ValueError(f"JDSIM_SCALE is {SCALE!r}, but must be paper, quick or smoke.")
DATA = os.environ.get("JDSIM_DATA", "")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "jdsim", "notebooks", SCALE)
# The paper's forms: its regression has no intercept, which changes nothing for linear dCKA.
MEASURES = {"CKA": CKA(), "dCKA": DCKA(), "RSA": RSA(), "dRSA": DRSA(intercept=False)}

jax.config.update("jax_compilation_cache_dir", str(CACHE / "compiled"))
plt.rcParams.update({"figure.dpi": 72, "figure.constrained_layout.use": True})
pd.options.display.precision = 3


def pick(*, paper, quick, smoke):
    return {"paper": paper, "quick": quick, "smoke": smoke}[SCALE]


def folder(name):
    return Path(DATA, name) if DATA and Path(DATA, name).is_dir() else None


def made_up_images(count, seed):
    """Blocky noise, whose label is its brightest colour."""
    coarse = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)
    return datasets.Images(coarse.repeat(8, 1).repeat(8, 2), coarse.mean((1, 2)).argmax(1))


@functools.cache
def cifar10(split):
    if SCALE == "smoke":
        return made_up_images(64, seed=len(split))
    return datasets.cifar10(split, folder("cifar10"))


def corrupted(corruption, severity, count):
    """The first test images of CIFAR-10-C, or where it is not at hand, a stand-in."""
    if SCALE == "paper" or (SCALE == "quick" and folder("cifar10-c")):
        return datasets.cifar10_c(corruption, severity, folder("cifar10-c")).images[:count]
    return datasets.corrupt(cifar10("test").images[:count], corruption, severity)


def image_domain(domain, size):
    """A domain's training and test images: DomainNet, PACS cut 2 to 1, or noise."""
    if SCALE == "paper":
        load = functools.partial(datasets.domainnet, folder=folder("domainnet"), size=size)
        return load(domain, "train", limit=30_000), load(domain, "test", limit=3000)
    if SCALE == "quick" and not folder("pacs"):
        raise FileNotFoundError("PACS cannot be downloaded. Put it in $JDSIM_DATA/pacs.")
    if SCALE == "quick":
        images, labels = datasets.pacs(domain, folder("pacs"), size=size)
    else:
        images, labels = made_up_images(96, seed=len(domain))
    # Equal samples, as scores depend on the number of rows.
    rows = np.random.default_rng(0).permutation(len(images))[:480]
    return tuple(
        datasets.Images(images[r], labels[r]) for r in np.split(rows, [len(rows) * 2 // 3])
    )


def stsb(language, split):
    if SCALE != "smoke":
        return datasets.stsb(language, split, folder("stsb"))
    rng = np.random.default_rng([len(split), *language.encode()])
    words = [" ".join(rng.choice([*language, *"abc"], 6)) for _ in range(128)]
    return datasets.SentencePairs(words[:64], words[64:], rng.uniform(0, 5, 64))


def resnet(name):
    """A published ResNet, or a tiny untrained one."""
    if SCALE != "smoke":
        return models.ResNet.pretrained(name)
    model = models.ResNet(classes=10, width=4, rngs=nnx.Rngs(99))
    model.eval()
    return model


def encoder(name):
    """A published encoder and its tokenizer, or tiny untrained ones."""
    if SCALE != "smoke":
        return models.Encoder.pretrained(name), models.Tokenizer.pretrained(name)
    letters = {letter: i for i, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(letters))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model = models.Encoder(26, width=8, depth=2, heads=2, mlp_width=8, rngs=nnx.Rngs(0))
    model.eval()
    return model, models.Tokenizer(tokenizer)


def by_layer(xs, ys, measures=MEASURES, *, baselines=None, **options):
    """Each layer against its namesake, over the dims `measure` and `layer`.

    With `baselines`, one for each side, there is a further measure, "baseline dCKA".
    """
    matched = functools.partial(sweep, xs, ys, match="layer", progress=False)
    scores = {name: matched(measure=MEASURES[name], **options) for name in measures}
    if baselines:
        scores["baseline dCKA"] = matched(inputs=baselines[0], inputs_y=baselines[1])
    return stack("measure", scores)


def each_measure(function, scores):
    return stack("measure", {m: function(scores.sel(measure=m)) for m in scores.measure.values})


def stack(dim, parts):
    """The values of a dict along a new dim, labelled by its keys."""
    return xr.concat(
        list(parts.values()), xr.DataArray(list(parts), dims=dim, name=dim), combine_attrs="drop"
    )


def show(values, errors):
    """A table of "value ± error", with the first dim down."""
    cells = xr.apply_ufunc(lambda a, b: f"{a:.3f} ± {b:.3f}", values, errors, vectorize=True)
    return cells.to_pandas()


def average(values, over):
    """A table of means over the dim `over`, with their standard errors."""
    return show(values.mean(over), values.std(over, ddof=1) / values.count(over) ** 0.5)


def gains(values):
    """What deconfounding adds, case by case, so that errors are those of paired differences."""
    pairs = [(name, name[-3:]) for name in values["measure"].values if name not in ("CKA", "RSA")]
    return stack(
        "measure",
        {
            f"{a} − {b}": values.sel(measure=a, drop=True) - values.sel(measure=b, drop=True)
            for a, b in pairs
        },
    )


def with_gains(values):
    return xr.concat([values, gains(values)], "measure")


def transfer_table(scores, similarity):
    """The paper's Table 1: rank correlations across domains, with errors over seeds."""

    def correlations(scores):
        found = {seed: transfer(scores.sel(seed=seed), similarity) for seed in scores.seed.values}
        return stack("seed", found)[["spearman", "kendall"]].to_dataarray("correlation")

    return average(with_gains(each_measure(correlations, scores)), "seed")


def cache_file(name, settings, suffix, write):
    """A file that is named by all that decides its content, and is written whole or not at all."""
    key = hashlib.sha256(repr((settings, DATA)).encode()).hexdigest()[:16]
    path = CACHE / f"{name}-{key}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        write(partial := path.with_suffix(f".{os.getpid()}.partial"))
        partial.replace(path)
    return path


def cached(*settings):
    """Keep a function's labelled results on disk, by its name, its arguments and `settings`.

    The key does not cover code: after editing an experiment, delete its files from the cache.
    """

    def decorate(function):
        @functools.wraps(function)
        def load(*args):
            def write(path):
                function(*args).to_netcdf(path, engine="scipy")

            path = cache_file(function.__name__, (settings, args), ".nc", write)
            return xr.load_dataarray(path, engine="scipy")

        return load

    return decorate


def cached_weights(name, settings, model, train, changed=(nnx.Param, nnx.BatchStat)):
    """`model` in evaluation mode, as `train(model)` leaves it."""

    def state():
        return nnx.state(model, changed)

    def write(path):
        train(model)
        save_file({str(i): a for i, a in enumerate(jax.tree.leaves(state()))}, path)

    saved = load_file(cache_file(name, settings, ".safetensors", write))
    arrays = [saved[str(i)] for i in range(len(saved))]
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(state()), arrays))
    model.eval()
    return model
