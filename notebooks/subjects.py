"""The networks of the benchmark, and their layers on three domains of data.

Every layer is kept as n×n features with the layer's own inner products. That changes no score of
the benchmark, and lets all widths share their compiled programs.
"""

import functools

import jax
import numpy as np
import timm
import torch
import transformers
import xarray as xr
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import scale
from training import FROM_SCRATCH, MEMORISING, SCRATCH_WIDTH, from_scratch, memorising
from workbench import cached, cifar10, image_domain, pick, stack, stsb

from jdsim import capture, models

ROWS = pick(paper=300, quick=200, smoke=32)
SEEDS = range(pick(paper=24, quick=12, smoke=6))
STEPS = [max(1, FROM_SCRATCH.steps // 16), max(1, FROM_SCRATCH.steps // 4), None]
DEPTHS = [1, 2, 3, 4]
COPIES = pick(paper=8, quick=8, smoke=3)
SIZE = pick(paper=224, quick=64, smoke=32)
VISION = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
]
LANGUAGE = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M",
]
# The rows of STS-B's test file that each genre fills.
GENRES = {"captions": slice(625), "forums": slice(625, 879), "news": slice(879, None)}
# All that decides the layers, for the keys of the cache.
SETTINGS = ROWS, COPIES, SIZE, FROM_SCRATCH, MEMORISING, SCRATCH_WIDTH

transformers.utils.logging.set_verbosity_error()
transformers.utils.logging.disable_progress_bar()


def square(layer):
    x = np.asarray(layer, np.float64).reshape(len(layer), -1)
    x = np.linalg.qr(x.T, mode="r").T if x.shape[1] > len(x) else x
    return np.pad(x, ((0, 0), (0, len(x) - x.shape[1]))).astype(np.float32)


def _labelled(array):
    return xr.DataArray(array, dims=("row", "column"))


@functools.cache
def examples(family):
    """The three domains. All tests but one use only the first."""

    def pacs(domain, size):
        return np.concatenate([part.images for part in image_domain(domain, size)])[:ROWS]

    if family == "text":
        first, second, _ = stsb("en", "test")
        unique = (list(dict.fromkeys([*first[rows], *second[rows]])) for rows in GENRES.values())
        drawn = (np.random.default_rng(0).permutation(one)[:ROWS].tolist() for one in unique)
        # Batches of like lengths have little padding.
        return [sorted(one, key=len) for one in drawn]
    size = 32 if family == "zoo" else SIZE
    first = cifar10("test").images[:ROWS] if family == "zoo" else pacs("photo", size)
    return [
        models.standardize(a) for a in (first, pacs("art_painting", size), pacs("sketch", size))
    ]


def inputs(family):
    """The pixels, or each sentence's word counts, for each domain."""
    counts = CountVectorizer(token_pattern=r"\w+").fit_transform
    return [square(counts(a).toarray() if family == "text" else a) for a in examples(family)]


def _image_views(layer, positions):
    return {"flattened": layer, "pooled": np.mean(layer, positions)}


def _collect(run, model, domains):
    """Over domain, depth and view. `run` gives each depth's views of one domain."""

    def of_depth(views):
        return stack("view", {name: _labelled(square(a)) for name, a in views.items()})

    def of_domain(data):
        return stack("depth", dict(zip(DEPTHS, map(of_depth, run(model, data)), strict=True)))

    return stack("domain", dict(enumerate(map(of_domain, domains))))


def _mean_gram_factor(layers):
    centered = (np.float64(x) - np.float64(x).mean(0) for x in layers)
    return square(np.hstack([x / np.linalg.norm(x) for x in centered]) / len(layers) ** 0.5)


def _copies(run, model, domains, seed):
    keys = enumerate(jax.random.split(jax.random.key(1000 + seed), COPIES))
    return stack("copy", {i: _collect(run, models.untrained(model, k), domains) for i, k in keys})


def baseline_of(copies):
    """What `jdsim.baseline` gives for each view, from the layers of its untrained copies."""
    return xr.apply_ufunc(
        _mean_gram_factor,
        copies,
        input_core_dims=[["copy", "row", "column"]],
        output_core_dims=[["row", "column"]],
        vectorize=True,
    )


def _run_flax(model, images):
    layers = capture(model, images, layers="block[2468]").values()
    return [_image_views(np.asarray(layer), (1, 2)) for layer in layers]


@cached(*SETTINGS)
def zoo_layers(kind, seed, stop=None):
    domains = examples("zoo")
    if kind == "copies":
        return _copies(_run_flax, from_scratch(0), domains, 0)
    if kind == "untrained":
        model = models.untrained(from_scratch(seed), jax.random.key(seed))
    else:
        model = from_scratch(seed, stop) if kind == "trained" else memorising(seed, seed % 2 == 1)
    return _collect(_run_flax, model, domains)


def _quarters(model):
    """The last block of each stage of a ResNet, or of each quarter of a transformer."""
    if hasattr(model, "layer4"):
        return [f"layer{depth}" for depth in DEPTHS]
    name, found = next(m for m in model.named_modules() if isinstance(m[1], torch.nn.ModuleList))
    blocks = [f"{name}.{index}" for index in range(len(found))]
    return [blocks[-(-len(blocks) * depth // len(DEPTHS)) - 1] for depth in DEPTHS]


def _run_vision(model, images):
    pixels, options = torch.from_numpy(images).permute(0, 3, 1, 2), {}
    is_resnet = hasattr(model, "layer4")
    if not is_resnet:
        patch = model.config.patch_size
        size = -(-SIZE // patch) * patch
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bilinear")
    if isinstance(model, transformers.ViTModel):
        # This one was trained on pixels from -1 to 1.
        low, high = torch.from_numpy(models.standardize(np.uint8([[0] * 3, [255] * 3])))[
            ..., None, None
        ]
        pixels, options = 2 * (pixels - low) / (high - low) - 1, {"interpolate_pos_encoding": True}
    layers = capture(model, pixels, layers=_quarters(model), model_kwargs=options, batch_size=100)
    return [_image_views(layer, (2, 3) if is_resnet else 1) for layer in layers.values()]


def _run_language(model, sentences, tokenizer):
    batches = (
        tokenizer(sentences[i : i + 25], padding=True, return_tensors="pt")
        for i in range(0, len(sentences), 25)
    )
    pooling = {"pool": "mean", "pool_mask": lambda attention_mask, **_: attention_mask}
    layers = capture(model, batches, layers=_quarters(model), **pooling)
    return [{"raw": a, "standardised": scale(np.float64(a))} for a in layers.values()]


@cached(*SETTINGS)
def published_layers(name, kind):
    """Those of the "trained" model, of an "untrained" one, or of the "copies" in its baseline."""
    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    else:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        model.config.use_cache = False
    run, domains = _run_vision, examples("images" if name in VISION else "text")
    if name in LANGUAGE:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        run = functools.partial(_run_language, tokenizer=tokenizer)
    seed = [*VISION, *LANGUAGE].index(name)
    if kind == "copies":
        return _copies(run, model, domains, seed)
    if kind == "untrained":
        model = models.untrained(model, jax.random.key(seed))
    return _collect(run, model, domains)
