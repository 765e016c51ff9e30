"""Data, measures and assertions that the tests share."""

import functools
import hashlib
import json
import shutil
import weakref
from collections import Counter
from collections.abc import Mapping

import jax.extend
import numpy as np
import pytest
from flax import nnx
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from jdsim import CKA, DCKA, DRSA, RSA, capture, compare
from jdsim.selftest import reference

ROUTES = ["eigh", "lowrank", "polynomial"]
EPS = np.finfo(np.float32).eps

# One measure for each path through the code.
CKA_FAMILY = [
    CKA(),
    CKA(debiased=True),
    CKA(kernel="rbf"),
    *(DCKA(method=route) for route in ROUTES),
    DCKA(debiased=True),
    DCKA(psd=False),
    DCKA(psd=False, debiased=True),
    DCKA(kernel="rbf"),
]
RSA_FAMILY = [
    RSA(),
    RSA(distance="euclidean", correlation="pearson"),
    DRSA(),
    DRSA(correlation="pearson", intercept=False),
]
MEASURES = CKA_FAMILY + RSA_FAMILY
DECONFOUNDED = [m for m in MEASURES if m.deconfounded]
DIFFERENTIABLE = [m for m in MEASURES if getattr(m, "correlation", None) != "spearman"]


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def networks(inputs, p=20, q=24, seed=0):
    """Two random ReLU layers on the inputs."""
    first, second = (gaussian(inputs.shape[1], w, seed=seed + i) for i, w in enumerate((p, q), 1))
    centered = (inputs - inputs.mean()) / (inputs.std() * inputs.shape[1] ** 0.5)
    return np.maximum(centered @ first, 0), np.maximum(centered @ second, 0), inputs


def triple(n=60, p=20, q=24, p0=8, seed=0):
    return networks(gaussian(n, p0, seed=seed), p, q, seed)


@functools.cache
def patches(n, side):
    """Real pixels, whose moments are ill-conditioned, from the photo that scikit-learn ships."""
    photo = load_sample_images().images[0]
    cut = extract_patches_2d(photo, (side, side), max_patches=n, random_state=0)
    return cut.reshape(n, -1).astype(np.float32)


expected, tolerance = reference.score, reference.tolerance


def cosines(measure, layers, inputs=None):
    """The float64 table of linear CKA or dCKA, with each layer's matrix made once."""
    center = reference.u_center if measure.debiased else reference.center
    matrices = [center(reference.gram(x)) for x in layers]
    if measure.deconfounded and measure.debiased and measure.psd:
        rests = (
            reference.debiased_residual(k, [reference.gram(inputs)])
            for k in map(reference.gram, layers)
        )
        matrices = [center(reference.project_psd(rest)) for rest in rests]
    elif measure.deconfounded:
        k0 = center(reference.gram(inputs))
        matrices = [reference.deconfound(k, k0) for k in matrices]
        matrices = list(map(reference.project_psd, matrices)) if measure.psd else matrices
    flat = np.array([k.ravel() / np.linalg.norm(k) for k in matrices])
    return flat @ flat.T


def assert_close(actual, wanted, atol):
    """Unlike NumPy's default, NaN is close to nothing."""
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=atol, equal_nan=False)


def assert_exact(measure, *arrays):
    assert_close(measure(*arrays), expected(measure, *arrays), tolerance(measure))


def half_sample(key, index, n):
    """The rows of a half. Halves 2i and 2i + 1 are the two sides of the i-th shuffle."""
    order = np.asarray(jax.random.permutation(jax.random.fold_in(key, index // 2), n))
    return np.sort(order[index % 2 * (n // 2) :][: n // 2])


def captured_tokens(x, tokens, **options):
    """The rows of `x` as `capture` gives them, when each so many are one example's tokens."""
    model = nnx.Sequential(nnx.PReLU(1.0))
    examples = x.reshape(-1, tokens, x.shape[1])
    return capture(model, examples, pool="tokens", **options)["layers.0"]


def examples_in(data, **options):
    """The examples that `compare` reads, as it hands them to `preprocess`."""

    class Read(Exception):
        pass

    def stop(examples):
        raise Read(examples)

    with pytest.raises(Read) as read:
        compare(nnx.Sequential(), data=data, preprocess=stop, batch_size=1000, **options)
    return read.value.args[0]


def default_layers(model, data, **options):
    return compare(model, data=data, measures=[CKA()], chance=False, **options).x.values.tolist()


def equations(jaxpr):
    """All of a jaxpr's equations, those inside loops, branches and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def negated_copy(store, folder):
    """A copy of a store with each score negated. A sweep that gives those has computed nothing."""
    for path in list(shutil.copytree(store, folder).glob("**/scores/*.json")):
        record = json.loads(path.read_bytes())
        record["cells"] = [[i, j, -score] for i, j, score in record["cells"]]
        content = json.dumps(record).encode()
        path.unlink()
        path.with_stem(hashlib.sha256(content).hexdigest()).write_bytes(content)
    return folder


def mesh_of(count):
    """The first devices as a sweep lays them out, for tests that lower its programs."""
    return jax.sharding.Mesh(np.array(jax.devices()[:count]), ("devices",))


class OnDemand(Mapping):
    """Makes each value when it is asked for, as a model would."""

    def __init__(self, values):
        self._values, self.reads, self.most_alive, self._made = values, Counter(), 0, []

    def __getitem__(self, key):
        self.reads[key] += 1
        self.most_alive = max(self.most_alive, sum(made() is not None for made in self._made))
        value = self._values[key].copy()
        if isinstance(value, np.ndarray):
            self._made.append(weakref.ref(value))
        return value

    def __iter__(self):
        return iter(self._values)

    def __len__(self):
        return len(self._values)


def replaced(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def largest_array(function, *shapes):
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
    return max(v.aval.size for equation in equations(jaxpr.jaxpr) for v in equation.outvars)
