"""What jdsim is timed against. Each takes NumPy arrays, and runs on the CPU."""

import numpy as np
import scipy.linalg


def _gram(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(0)
    x /= np.linalg.norm(x)
    return x @ x.T  # NumPy sees the transpose, and calls the symmetric product


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", a, b).sum(dtype=np.float64))


def numpy_dcka(x: np.ndarray, y: np.ndarray, inputs: np.ndarray) -> float:
    return numpy_dcka_table([x], [y], inputs)[0, 0]


def numpy_dcka_table(xs: list[np.ndarray], ys: list[np.ndarray], inputs: np.ndarray) -> np.ndarray:
    """Dense float32 dCKA with one eigh a layer, asking LAPACK only for what can be positive."""
    k0 = _gram(inputs)
    k0 /= np.sqrt(_dot(k0, k0))

    def factor(a: np.ndarray) -> np.ndarray:
        n, p = a.shape
        k = _gram(a)
        k -= _dot(k, k0) * k0
        # A few eigenvectors come sooner from "evr", and many from divide and conquer.
        few = {"driver": "evr", "subset_by_index": (n - p, n - 1)}
        options = few if 5 * p <= n else {"driver": "evd"}
        values, vectors = scipy.linalg.eigh(k.T, overwrite_a=True, check_finite=False, **options)
        return vectors[:, -p:] * np.sqrt(np.maximum(values[-p:], 0))

    return _cka_of_centered(*(list(map(factor, side)) for side in (xs, ys)))


def _cka_of_centered(xs: list[np.ndarray], ys: list[np.ndarray]) -> np.ndarray:
    def hsic(a: np.ndarray, b: np.ndarray) -> float:
        cross = a.T @ b
        return _dot(cross, cross)

    norms = [np.sqrt([hsic(x, x) for x in side]) for side in (xs, ys)]
    return np.array([[hsic(a, b) for b in ys] for a in xs]) / np.outer(*norms)


def numpy_cka_by_grams(xs: list[np.ndarray], ys: list[np.ndarray]) -> np.ndarray:
    """Form each Gram once, stack them, and multiply the two stacks."""

    def stack(side: list[np.ndarray]) -> np.ndarray:
        n = len(side[0])
        grams = np.empty((len(side), n, n), np.float32)
        for gram, x in zip(grams, side, strict=True):
            x = x - x.mean(0)
            np.matmul(x, x.T, out=gram)
        return grams

    a, b = stack(xs), stack(ys)
    norms = [np.sqrt([_dot(gram, gram) for gram in side]) for side in (a, b)]
    return a.reshape(len(a), -1) @ b.reshape(len(b), -1).T / np.outer(*norms)


def numpy_cka_by_pairs(xs: list[np.ndarray], ys: list[np.ndarray]) -> np.ndarray:
    return _cka_of_centered(*([x - x.mean(0) for x in side] for side in (xs, ys)))


def scipy_drsa(x: np.ndarray, y: np.ndarray, inputs: np.ndarray) -> float:
    """float32 dRSA with distances from a Gram, which is far faster than `pdist`."""
    import scipy.stats
    from scipy.spatial.distance import squareform

    def triangle(a: np.ndarray) -> np.ndarray:
        k = _gram(a)
        norms = k.diagonal().copy()
        k *= -2
        k += norms
        k += norms[:, None]
        distances = squareform(k, checks=False)
        distances -= distances.mean(dtype=np.float64)  # the intercept
        return distances

    d0 = triangle(inputs)

    def ranks(a: np.ndarray) -> np.ndarray:
        d = triangle(a)
        d -= (d * d0).sum() / (d0 * d0).sum() * d0
        return scipy.stats.rankdata(d).astype(np.float64, copy=False) - (len(d) + 1) / 2

    a, b = ranks(x), ranks(y)
    return a @ b / np.sqrt((a @ a) * (b @ b))


def simtorch_dcka(x: np.ndarray, y: np.ndarray, inputs: np.ndarray) -> float:
    """What `DeltaCKA.compute` does for one pair of layers, without running a model."""
    import torch
    from simtorch.model.sim_model import SimilarityModel
    from simtorch.similarity.delta_cka import DeltaCKA

    unused = SimilarityModel(torch.nn.Identity(), layers_to_include=["none"])
    peer = DeltaCKA(unused, unused, remove_negative_eig=True)
    a, b = (peer._normalize(torch.from_numpy(v)) for v in (x, y))
    return float(peer.linear_CKA(a @ a.T, b @ b.T, torch.from_numpy(inputs))[0])


def pytorch_cka(xs: list[np.ndarray], ys: list[np.ndarray]) -> np.ndarray:
    """Debiased CKA of all pairs, the only estimator that pytorch-cka has."""
    import torch
    from cka import cka_from_features

    # On these features, uncentred, its float32 sums cancel to a score of 0.
    centered = ([torch.from_numpy(a - a.mean(0)) for a in side] for side in (xs, ys))
    return cka_from_features(*centered).numpy()
