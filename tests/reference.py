"""The paper's equations in float64 NumPy and SciPy. It shares no code with jdsim."""

import numpy as np
from scipy import stats
from scipy.spatial.distance import pdist, squareform


def rows(x):
    x = np.asarray(x, np.float64)
    return x.reshape(len(x), -1)


def gram(x, kernel="linear", bandwidth=1.0):
    x = rows(x)
    if kernel == "precomputed":
        return x
    if callable(kernel):
        return kernel(x)
    if kernel == "linear":
        x = x - x.mean(0)
        return x @ x.T / (np.sum(x**2) or 1)
    squared = squareform(pdist(x, "sqeuclidean"))
    median = np.median(squared) or np.median(squared[squared > 0])
    return np.exp(-squared / (2 * bandwidth**2 * median))


def center(k):
    return k - k.mean(0) - k.mean(1, keepdims=True) + k.mean()


def u_center(k):
    n = len(k)
    k = k - np.diag(np.diag(k))
    k = k - (k.sum(0) + k.sum(1, keepdims=True)) / (n - 2) + k.sum() / ((n - 1) * (n - 2))
    return k - np.diag(np.diag(k))


def hsic(k, m, debiased=False):
    n = len(k)
    if not debiased:
        return np.sum(center(k) * center(m)) / (n - 1) ** 2
    # Song et al. 2012, which does not go through U-centring.
    k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
    total = np.sum(k * m) + k.sum() * m.sum() / ((n - 1) * (n - 2))
    return (total - 2 * k.sum(0) @ m.sum(0) / (n - 2)) / (n * (n - 3))


def alignment(k, m, debiased=False):
    return hsic(k, m, debiased) / np.sqrt(hsic(k, k, debiased) * hsic(m, m, debiased))


def deconfound(k, k0, intercept=False):
    if intercept:
        k, k0 = k - k.mean(), k0 - k0.mean()
    return k - np.sum(k * k0) / np.sum(k0 * k0) * k0


def project_psd(m):
    values, vectors = np.linalg.eigh(m)
    return (vectors * np.maximum(values, 0)) @ vectors.T


def kept(x, inputs):
    k = gram(x)
    return np.linalg.norm(project_psd(deconfound(k, gram(inputs)))) / np.linalg.norm(k)


def cka(x, y, *, debiased=False, **kernel):
    return alignment(gram(x, **kernel), gram(y, **kernel), debiased)


def dcka(x, y, inputs, inputs_y=None, *, psd=True, intercept=False, debiased=False, **kernel):
    def side(a, z):
        k, k0 = gram(a, **kernel), gram(z, **kernel)
        if debiased:
            k, k0 = u_center(k), u_center(k0)
        rest = deconfound(k, k0, intercept)
        return project_psd(rest) if psd else rest

    return alignment(side(x, inputs), side(y, inputs if inputs_y is None else inputs_y), debiased)


def triangle(x, distance="sqeuclidean"):
    x = rows(x)
    return x[np.triu_indices(len(x), 1)] if distance == "precomputed" else pdist(x, distance)


def correlate(a, b, correlation="spearman"):
    return {"spearman": stats.spearmanr, "pearson": stats.pearsonr}[correlation](a, b).statistic


def rsa(x, y, *, distance="sqeuclidean", correlation="spearman"):
    return correlate(triangle(x, distance), triangle(y, distance), correlation)


def drsa(x, y, inputs, inputs_y=None, *, distance="sqeuclidean", intercept=False, **correlation):
    def side(a, z):
        return deconfound(triangle(a, distance), triangle(z, distance), intercept)

    own = inputs if inputs_y is None else inputs_y
    return correlate(side(x, inputs), side(y, own), **correlation)
