"""The paper's equations in float64 NumPy and SciPy. It shares no code with jdsim."""

import numpy as np
from scipy import linalg, optimize, stats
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


def regress(k, members, intercept=False, non_negative=False):
    """The slopes of several confounders, and what they leave."""
    columns, target = np.column_stack([m.ravel() for m in members]), k.ravel()
    if intercept:
        columns, target = columns - columns.mean(0), target - target.mean()
    slopes = (optimize.nnls if non_negative else np.linalg.lstsq)(columns, target)[0]
    return slopes, (target - columns @ slopes).reshape(k.shape)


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
        k, *members = (gram(b, **kernel) for b in (a, *getattr(z, "members", [z])))
        if debiased:
            k, *members = map(u_center, (k, *members))
        if hasattr(z, "members"):
            rest = regress(k, members, intercept, non_negative=True)[1]
        else:
            rest = deconfound(k, *members, intercept)
        return project_psd(rest) if psd else rest

    return alignment(side(x, inputs), side(y, inputs if inputs_y is None else inputs_y), debiased)


def triangle(x, distance="sqeuclidean"):
    x = rows(x)
    return x[np.triu_indices(len(x), 1)] if distance == "precomputed" else pdist(x, distance)


def correlate(a, b, correlation="spearman"):
    if correlation == "rho_a":
        a, b = (stats.rankdata(v) - (len(v) + 1) / 2 for v in (a, b))
        return 12 * a @ b / (len(a) ** 3 - len(a))
    return {"spearman": stats.spearmanr, "pearson": stats.pearsonr}[correlation](a, b).statistic


def rsa(x, y, *, distance="sqeuclidean", correlation="spearman"):
    return correlate(triangle(x, distance), triangle(y, distance), correlation)


def drsa(
    x, y, inputs, inputs_y=None, *, distance="sqeuclidean", intercept=False, correlation="spearman"
):
    is_partial = correlation == "partial_spearman"

    def side(a, z):
        d, *members = (triangle(b, distance) for b in (a, *getattr(z, "members", [z])))
        if is_partial:
            d, *members = map(stats.rankdata, (d, *members))
        if is_partial or hasattr(z, "members"):
            return regress(d, members, intercept or is_partial)[1]
        return deconfound(d, *members, intercept)

    own = inputs if inputs_y is None else inputs_y
    return correlate(side(x, inputs), side(y, own), "pearson" if is_partial else correlation)


def centered(x):
    return rows(x) - rows(x).mean(0)


def procrustes(x, y):
    x, y = centered(x), centered(y)
    return np.linalg.norm(x.T @ y, "nuc") / np.linalg.norm(x) / np.linalg.norm(y)


def cca(x, y, *, variance=None, weighted=False):
    def span(a):
        u, s, _ = np.linalg.svd(centered(a), full_matrices=False)
        if variance is None:
            return u[:, s > 1e-6 * s[0]]
        return u[:, : np.searchsorted(np.cumsum(s**2), variance * np.sum(s**2)) + 1]

    rotation, correlations, _ = np.linalg.svd(span(x).T @ span(y), full_matrices=False)
    weights = np.abs((span(x) @ rotation).T @ centered(x)).sum(1) if weighted else None
    return np.average(correlations, weights=weights)


def mutualknn(x, y, *, k=10):
    def neighbours(a):
        distances = squareform(pdist(rows(a), "cosine")) + np.diag(np.full(len(a), np.inf))
        return map(set, np.argsort(distances, kind="stable")[:, :k])

    return np.mean([len(a & b) / k for a, b in zip(neighbours(x), neighbours(y), strict=True)])


def distancecorrelation(x, y, *, debiased=False):
    square = alignment(*(squareform(pdist(rows(a))) for a in (x, y)), debiased)
    return square if debiased else square**0.5


def predictivity(x, y, *, ridge=None):
    """A fit for each row left out."""
    x, y = centered(x) / np.linalg.norm(centered(x)), centered(y)

    def r2(penalty):
        errors = []
        for i in range(len(x)):
            a, b = np.delete(x, i, 0), np.delete(y, i, 0)
            u, s, vt = np.linalg.svd(a - a.mean(0), full_matrices=False)
            gains = np.where(s > 1e-6 * s[0], s / (s**2 + penalty + 1e-300), 0)
            weights = vt.T @ (gains[:, None] * (u.T @ b))
            errors.append(y[i] - b.mean(0) - (x[i] - a.mean(0)) @ weights)
        return 1 - np.sum(np.square(errors)) / np.sum(y**2)

    if ridge is not None:
        return r2(ridge)
    found = {exponent: r2(10.0**exponent) for exponent in range(-10, 3)}
    for step in (0.5, 0.25):
        best = max(found, key=found.get)
        found |= {best + s: r2(10.0 ** (best + s)) for s in (-step, step)}
    return max(found.values())


def residual_features(x, inputs, directions=0):
    """B of `Deconfounded`."""
    k, *members = (gram(a) for a in (x, *getattr(inputs, "members", [inputs])))
    if directions:
        spectra = map(np.linalg.eigh, members)
        tops = [v[:, -directions:][:, w[-directions:] > 1e-9] for w, v in spectra]
        span = linalg.orth(np.hstack(tops), 1e-6)
        away = np.eye(len(k)) - span @ span.T
        k, *members = (away @ a @ away for a in (k, *members))
        members = [m * (np.trace(m) > 1e-9) for m in members]
    values, vectors = np.linalg.eigh(regress(k, members, non_negative=True)[1] / np.trace(k))
    return (vectors * np.sqrt(np.abs(values)))[:, values > 1e-9][:, ::-1]
