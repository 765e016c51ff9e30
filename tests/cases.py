"""Data, measures and assertions that the tests share."""

import dataclasses
import functools

import jax.extend
import numpy as np
import reference
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from jdsim import CKA, DCKA, DRSA, RSA, Deconfounded

ROUTES = ["eigh", "lowrank", "polynomial"]
EPS = np.finfo(np.float32).eps

# One measure for each path through the code.
CKA_FAMILY = [
    CKA(),
    CKA(debiased=True),
    CKA(kernel="rbf"),
    *(DCKA(method=route) for route in ROUTES),
    DCKA(psd=False),
    DCKA(psd=False, debiased=True),
    DCKA(kernel="rbf"),
]
RSA_FAMILY = [
    RSA(),
    RSA(distance="euclidean", correlation="pearson"),
    DRSA(),
    DRSA(correlation="pearson", intercept=True),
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


def expected(measure, x, y, inputs=None, inputs_y=None):
    if isinstance(measure, Deconfounded):
        sides = (x, inputs), (y, inputs if inputs_y is None else inputs_y)
        features = (reference.residual_features(*side, measure.directions) for side in sides)
        return expected(measure.measure, *features)
    options = dataclasses.asdict(measure)
    for cost in ("method", "ranking", "max_bytes"):
        options.pop(cost, None)
    confounders = (inputs, inputs_y) if measure.deconfounded else ()
    return getattr(reference, type(measure).__name__.lower())(x, y, *confounders, **options)


def tolerance(measure):
    loose = {"method": "polynomial", "kernel": "rbf", "correlation": "spearman"}
    return 1e-4 if any(getattr(measure, k, None) == v for k, v in loose.items()) else 1e-5


def assert_close(actual, wanted, atol):
    """Unlike NumPy's default, NaN is close to nothing."""
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=atol, equal_nan=False)


def assert_exact(measure, *arrays):
    assert_close(measure(*arrays), expected(measure, *arrays), tolerance(measure))


def equations(jaxpr):
    """All of a jaxpr's equations, those inside loops, branches and calls too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)
