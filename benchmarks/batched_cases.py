"""Many pairs under `jit(vmap(...))`, and gradients, beside the same formulas in batched PyTorch."""

from functools import partial

import activations
import numpy as np
from timing import time_jax

# Rows, features and input features, each with its count of pairs and dCKA's target.
PAIRS = {(32, 64, 192): (1024, 2.5), (64, 256, 3072): (512, 1.3), (128, 512, 3072): (256, 1)}
# Pairs, rows and features for the other measures. CCA needs several times more rows than features.
SIZES = (256, 64, 16), (4, 1024, 256)
LAYERS = {16: "layer1.1", 64: "layer1.1", 256: "layer3.1", 512: "layer4.1"}


def stacks(source, count, n, p, p0):
    """Each pair has its own examples."""
    (x,), (y,), z = activations.load(source, 2000, [LAYERS[p]], 3072)
    z = z.reshape(-1, 8, 4, 8, 4, 3).mean((2, 4)).reshape(len(z), -1) if p0 == 192 else z
    rng = np.random.default_rng(0)
    rows = np.array([rng.choice(len(x), n, replace=False) for _ in range(count)])
    return x[:, :p][rows], y[:, :p][rows], z[rows]


def one_pair(source, n, p, p0):
    return [stack[0] for stack in stacks(source, 1, n, p, p0)]


def by_hand(name, x, y, z):
    import torch

    def centered(a):
        return a - a.mean(-2, keepdim=True)

    def gram(a):
        return (a := centered(a)) @ a.mT

    def dot(a, b):
        return (a * b).sum((-2, -1), keepdim=True)

    def cosine(a, b):
        return dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()

    def residual(k, k0):
        return k - dot(k, k0) / dot(k0, k0) * k0

    def squared(a):
        norms = (k := gram(a)).diagonal(0, -2, -1)
        return norms[..., None] + norms[..., None, :] - 2 * k

    def triangle(a):
        return centered(squared(a)[..., *torch.triu_indices(a.shape[-2], a.shape[-2], 1), None])

    def positive(k):
        values, vectors = torch.linalg.eigh(k)
        return vectors * values.clamp(min=0)[..., None, :] @ vectors.mT

    def neighbours(a):
        a = torch.nn.functional.normalize(a, dim=-1)
        return (a @ a.mT - 9 * torch.eye(a.shape[-2])).topk(10).indices

    def distances(a):
        return centered(centered(squared(a).clamp(min=1e-30).sqrt()).mT)

    if name == "DCKA":
        k0 = gram(z)
        return cosine(*(positive(residual(gram(a), k0)) for a in (x, y)))
    if name == "DRSA":
        d0 = triangle(z)
        return cosine(*(residual(triangle(a), d0) for a in (x, y)))
    if name == "CKA":
        x, y = centered(x), centered(y)
        cross, own, other = x.mT @ y, x.mT @ x, y.mT @ y
        return dot(cross, cross) / (dot(own, own) * dot(other, other)).sqrt()
    if name == "Procrustes":
        x, y = centered(x), centered(y)
        return torch.linalg.svdvals(x.mT @ y / (dot(x, x) * dot(y, y)).sqrt()).sum(-1)
    if name == "CCA":
        x, y = (torch.linalg.qr(centered(a)).Q for a in (x, y))
        return torch.linalg.svdvals(x.mT @ y).mean(-1)
    if name == "MutualKNN":
        is_shared = neighbours(x)[..., None] == neighbours(y)[..., None, :]
        return is_shared.sum(-1).float().mean((-2, -1))
    if name == "Cosine":
        return torch.cosine_similarity(x, y, dim=-1).mean(-1)
    if name == "RSA":
        return cosine(triangle(x), triangle(y))
    return cosine(distances(x), distances(y)).sqrt()


def in_torch(name, with_gradient, *arrays):
    import torch

    x, y, z = map(torch.from_numpy, arrays)
    scores = by_hand(name, x.requires_grad_(with_gradient), y, z).flatten()
    if with_gradient:
        scores.sum().backward()
    return scores.detach().numpy()


def in_jdsim(name, with_gradient, **options):
    import jax

    import jdsim

    options |= {"correlation": "pearson"} if "RSA" in name else {}
    measure = getattr(jdsim, name)(**options)
    return jax.vmap(jax.value_and_grad(measure) if with_gradient else measure)


def many_pairs(report):
    for size, (count, target) in PAIRS.items():
        work = "dCKA of {:,} pairs of {} / {} / {:,}".format(count, *size)
        load = partial(stacks, report.images, count, *size)
        own = report.time(work, "jdsim", time_jax, partial(in_jdsim, "DCKA", False), load)
        report.race(work, own, "PyTorch", partial(in_torch, "DCKA", False), load, target)


def with_gradient(method):
    import jax

    import jdsim

    return jax.value_and_grad(jdsim.DCKA(method=method), (0, 1))


def polynomial(report):
    work, load = (
        "dCKA's value and gradient at 128 / 512 / 3,072",
        partial(one_pair, report.images, 128, 512, 3072),
    )
    own, exact = (
        report.time(work, method, time_jax, partial(with_gradient, method), load)
        for method in ("polynomial", "eigh")
    )
    report.check(work, own.score, exact.score, 1e-5)
    report.judge(f"{work}, polynomial", own.seconds / exact.seconds, "× eigh's time", at_most=1.5)


def other_measures(report):
    names = "CKA RSA DRSA Procrustes CCA DistanceCorrelation Cosine MutualKNN CKNNA Predictivity"
    for name in names.split():
        for count, n, p in SIZES:
            for gradient in (False, True)[: 1 + (name != "MutualKNN")]:
                work = f"{name} of {count} pairs of {n:,} / {p}" + ", gradient" * gradient
                load = partial(stacks, report.images, count, n, p, 192)
                own = report.time(work, "jdsim", time_jax, partial(in_jdsim, name, gradient), load)
                if name not in ("CKNNA", "Predictivity"):
                    report.race(work, own, "PyTorch", partial(in_torch, name, gradient), load, 1)


CASES = {"vmap": many_pairs, "polynomial": polynomial, "vmap-others": other_measures}
