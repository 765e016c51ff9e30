"""Each measure's definition in plain float64 NumPy and SciPy, for the self-test and the tests.

It shares no code with the rest of jdsim, and computes no score that a user sees.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import linalg, optimize, stats
from scipy.spatial.distance import pdist, squareform

Values = Float[np.ndarray, "..."]


def rows(x: Values) -> Values:
    x = np.asarray(x, np.float64)
    return x.reshape(len(x), -1)


def gram(x: Values, kernel: Any = "linear", bandwidth: float = 1.0) -> Values:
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


def center(k: Values) -> Values:
    return k - k.mean(0) - k.mean(1, keepdims=True) + k.mean()


def u_center(k: Values) -> Values:
    n = len(k)
    k = k - np.diag(np.diag(k))
    k = k - (k.sum(0) + k.sum(1, keepdims=True)) / (n - 2) + k.sum() / ((n - 1) * (n - 2))
    return k - np.diag(np.diag(k))


def hsic(k: Values, m: Values, debiased: bool = False) -> float:
    n = len(k)
    if not debiased:
        return np.sum(center(k) * center(m)) / (n - 1) ** 2
    # Song et al. 2012, which does not go through U-centring.
    k, m = k - np.diag(np.diag(k)), m - np.diag(np.diag(m))
    total = np.sum(k * m) + k.sum() * m.sum() / ((n - 1) * (n - 2))
    return (total - 2 * k.sum(0) @ m.sum(0) / (n - 2)) / (n * (n - 3))


def alignment(k: Values, m: Values, debiased: bool = False) -> float:
    return hsic(k, m, debiased) / np.sqrt(hsic(k, k, debiased) * hsic(m, m, debiased))


def deconfound(k: Values, k0: Values, intercept: bool = False) -> Values:
    if intercept:
        k, k0 = k - k.mean(), k0 - k0.mean()
    return k - np.sum(k * k0) / np.sum(k0 * k0) * k0


def regress(
    k: Values, members: list[Values], intercept: bool = False, non_negative: bool = False
) -> tuple[Values, Values]:
    """The slopes of several confounders, and what they leave."""
    columns, target = np.column_stack([m.ravel() for m in members]), k.ravel()
    if intercept:
        columns, target = columns - columns.mean(0), target - target.mean()
    slopes = (optimize.nnls if non_negative else np.linalg.lstsq)(columns, target)[0]
    return slopes, (target - columns @ slopes).reshape(k.shape)


def debiased_residual(k: Values, members: list[Values]) -> Values:
    slopes = regress(u_center(k), list(map(u_center, members)), non_negative=True)[0]
    return center(k - np.tensordot(slopes, members, 1))


def project_psd(m: Values) -> Values:
    values, vectors = np.linalg.eigh(m)
    return (vectors * np.maximum(values, 0)) @ vectors.T


def kept(x: Values, inputs: Any, *, debiased: bool = False) -> float:
    k, k0 = gram(x), gram(inputs)
    rest = project_psd(debiased_residual(k, [k0]) if debiased else deconfound(k, k0))
    return float(np.linalg.norm(u_center(rest) if debiased else rest) / np.linalg.norm(k))


def cka(x: Values, y: Values, *, debiased: bool = False, **kernel: Any) -> float:
    return alignment(gram(x, **kernel), gram(y, **kernel), debiased)


def narrow_cka(xs: list[Values], ys: list[Values]) -> Values:
    """A table of linear CKA from the features' products, for rows too many for a Gram."""
    left, right = ([rows(x) - rows(x).mean(0) for x in side] for side in (xs, ys))
    down, across = ([np.linalg.norm(x.T @ x) for x in side] for side in (left, right))
    return np.array([[np.sum((x.T @ y) ** 2) for y in right] for x in left]) / np.outer(
        down, across
    )


def dcka(
    x: Values,
    y: Values,
    inputs: Any,
    inputs_y: Any = None,
    *,
    psd: bool = True,
    intercept: bool = True,
    debiased: bool = False,
    **kernel: Any,
) -> float:
    def side(a: Values, z: Any) -> Values:
        k, *members = (gram(b, **kernel) for b in (a, *getattr(z, "members", [z])))
        if debiased and psd:
            return project_psd(debiased_residual(k, members))
        if debiased:
            k, *members = map(u_center, (k, *members))
        if hasattr(z, "members"):
            rest = regress(k, members, intercept, non_negative=True)[1]
        else:
            rest = deconfound(k, members[0], intercept)
        return project_psd(rest) if psd else rest

    return alignment(side(x, inputs), side(y, inputs if inputs_y is None else inputs_y), debiased)


def triangle(x: Values, distance: str = "sqeuclidean") -> Values:
    x = rows(x)
    return x[np.triu_indices(len(x), 1)] if distance == "precomputed" else pdist(x, distance)


def correlate(a: Values, b: Values, correlation: str = "spearman") -> float:
    if correlation == "rho_a":
        a, b = (stats.rankdata(v) - (len(v) + 1) / 2 for v in (a, b))
        return 12 * a @ b / (len(a) ** 3 - len(a))
    return {"spearman": stats.spearmanr, "pearson": stats.pearsonr}[correlation](a, b).statistic


def rsa(
    x: Values, y: Values, *, distance: str = "sqeuclidean", correlation: str = "spearman"
) -> float:
    return correlate(triangle(x, distance), triangle(y, distance), correlation)


def drsa(
    x: Values,
    y: Values,
    inputs: Any,
    inputs_y: Any = None,
    *,
    distance: str = "sqeuclidean",
    intercept: bool = True,
    correlation: str = "spearman",
) -> float:
    def side(a: Values, z: Any) -> Values:
        d, *members = (triangle(b, distance) for b in (a, *getattr(z, "members", [z])))
        if correlation == "partial_spearman":
            d, *members = map(stats.rankdata, (d, *members))
            return regress(d, members, True)[1]
        if hasattr(z, "members"):
            rest = regress(d, members, intercept)[1]
        else:
            rest = deconfound(d, members[0], intercept)
        return rest if correlation == "pearson" else stats.rankdata(rest)

    own = inputs if inputs_y is None else inputs_y
    # Residuals that were not tied before have no ties, so "rho_a" is Spearman's too.
    return correlate(side(x, inputs), side(y, own), "pearson")


def centered(x: Values) -> Values:
    return rows(x) - rows(x).mean(0)


def cosine(x: Values, y: Values) -> float:
    x, y = (np.asarray(a, np.float64).reshape(len(a), -1) for a in (x, y))
    return float(np.mean(np.sum(x * y, 1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)))


def procrustes(x: Values, y: Values) -> float:
    x, y = centered(x), centered(y)
    return float(np.linalg.norm(x.T @ y, "nuc") / np.linalg.norm(x) / np.linalg.norm(y))


def cca(x: Values, y: Values, *, variance: float | None = None, weighted: bool = False) -> float:
    def span(a: Values) -> Values:
        u, s, _ = np.linalg.svd(centered(a), full_matrices=False)
        if variance is None:
            return u[:, s > 1e-6 * s[0]]
        return u[:, : np.searchsorted(np.cumsum(s**2), variance * np.sum(s**2)) + 1]

    rotation, correlations, _ = np.linalg.svd(span(x).T @ span(y), full_matrices=False)
    weights = np.abs((span(x) @ rotation).T @ centered(x)).sum(1) if weighted else None
    return np.average(correlations, weights=weights)


def mutualknn(x: Values, y: Values, *, k: int = 10) -> float:
    def neighbours(a: Values) -> Iterator[set]:
        distances = squareform(pdist(rows(a), "cosine")) + np.diag(np.full(len(a), np.inf))
        return map(set, np.argsort(distances, kind="stable")[:, :k])

    return sum(len(a & b) for a, b in zip(neighbours(x), neighbours(y), strict=True)) / (k * len(x))


def cknna(x: Values, y: Values, *, k: int = 10) -> float:
    def cosines_and_marks(a: Values) -> tuple[Values, Values]:
        products = rows(a) @ rows(a).T
        norms = np.diag(products)
        # Without a root, equal cosines of whole numbers stay equal.
        nearness = products * np.abs(products) / norms - np.diag(np.full(len(a), np.inf))
        order = np.argsort(-nearness, kind="stable")
        return products / np.sqrt(np.outer(norms, norms)), np.argsort(order) < k

    def hsic(first: Values, second: Values) -> float:
        (a, in_a), (b, in_b), n = cosines_and_marks(first), cosines_and_marks(second), len(first)
        a, b = a * (in_a & in_b), b * (in_a & in_b)
        return np.trace(a @ b) + (a.sum() * b.sum() / (n - 1) - 2 * (a @ b).sum()) / (n - 2)

    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def distancecorrelation(x: Values, y: Values, *, debiased: bool = False) -> float:
    square = alignment(squareform(pdist(rows(x))), squareform(pdist(rows(y))), debiased)
    return square if debiased else square**0.5


def predictivity(x: Values, y: Values, *, ridge: float | None = None) -> float:
    """A fit for each row left out."""
    x, y = centered(x) / np.linalg.norm(centered(x)), centered(y)

    def r2(penalty: float) -> float:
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
    found = {float(exponent): r2(10.0**exponent) for exponent in range(-10, 3)}
    for step in (0.5, 0.25):
        best = max(found, key=found.__getitem__)
        found |= {best + s: r2(10.0 ** (best + s)) for s in (-step, step)}
    return max(found.values())


def residual_features(
    x: Values, inputs: Any, directions: int = 0, debiased: bool = False
) -> Values:
    """B of `Deconfounded`."""
    k, *members = (gram(a) for a in (x, *getattr(inputs, "members", [inputs])))
    if directions:
        spectra = map(np.linalg.eigh, members)
        tops = [v[:, -directions:][:, w[-directions:] > 1e-9] for w, v in spectra]
        span = linalg.orth(np.hstack(tops), 1e-6)
        away = np.eye(len(k)) - span @ span.T
        k, *members = (away @ a @ away for a in (k, *members))
        members = [m * (np.trace(m) > 1e-9) for m in members]
    rest = debiased_residual(k, members) if debiased else regress(k, members, non_negative=True)[1]
    values, vectors = np.linalg.eigh(rest / np.trace(k))
    return (vectors * np.sqrt(np.abs(values)))[:, values > 1e-9][:, ::-1]


def score(measure: Any, x: Values, y: Values, inputs: Any = None, inputs_y: Any = None) -> float:
    """What one of jdsim's measures should give."""
    if hasattr(measure, "measure"):
        sides = (x, inputs), (y, inputs if inputs_y is None else inputs_y)
        plain = measure.measure
        debiased = getattr(plain, "kernel", None) == "linear" and plain.debiased
        return score(plain, *(residual_features(*s, measure.directions, debiased) for s in sides))
    options = dataclasses.asdict(measure)
    if options.pop("groups", None):
        raise NotImplementedError("the reference leaves out single rows, and no groups.")
    for unused in ("method", "ranking", "max_bytes", "features", "max_chance", "max_rows"):
        options.pop(unused, None)
    confounders = (inputs, inputs_y) if measure.deconfounded else ()
    return globals()[type(measure).__name__.lower()](x, y, *confounders, **options)


def tolerance(measure: Any) -> float:
    """How far its float32 score may be from that."""
    loose = {"kernel": "rbf", "correlation": "spearman"}
    return 1e-4 if any(getattr(measure, k, None) == v for k, v in loose.items()) else 1e-5
