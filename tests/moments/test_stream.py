import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import assert_close, expected, gaussian, networks, patches, triple

from jdsim import CKA, DCKA, DRSA, moments, stream
from jdsim.selftest import reference

X, Y, Z = triple(n=64)


def batches(parts, sizes):
    n = len(jax.tree.leaves(parts)[0])
    edges = itertools.takewhile(
        lambda edge: edge < n, itertools.accumulate(itertools.cycle(sizes), initial=0)
    )
    for start, stop in itertools.pairwise([*edges, n]):
        yield tuple(rows(part, slice(start, stop)) for part in parts)


def rows(part, chosen):
    """Unlike `jax.tree.map`, this keeps the order of names."""
    if isinstance(part, dict):
        return {name: rows(value, chosen) for name, value in part.items()}
    return None if part is None else part[chosen]


@pytest.mark.parametrize("measure", [CKA(), DCKA(), DCKA(psd=False)], ids=repr)
@pytest.mark.slow
def test_batches_of_seven_and_a_last_of_one(measure):
    xs, ys = {"block2": X, "block10": Y}, {"a": Y, "b": X**2, "c": np.tanh(X)}
    scores = stream(batches((xs, ys, Z), [7]), measure=measure)
    assert (list(scores.x), list(scores.y), scores.attrs["n"]) == (list(xs), list(ys), 64)
    assert_close(
        scores, [[expected(measure, x, y, Z) for y in ys.values()] for x in xs.values()], 1e-5
    )


@pytest.mark.slow
def test_own_confounders_nested_models_and_matching():
    models = {"m": {"a": X, "b": Y}, "n": {"a": Y, "b": X}}
    own = {"m": Z, "n": np.sin(Z)}
    scores = stream(batches((models, None, own), [5, 0, 30]), match="layer")
    assert scores.dims == ("x_model", "y_model", "layer")
    assert_close(scores.loc["n", "m", "a"], reference.dcka(Y, X, own["n"], Z), 1e-5)
    assert_close(scores.loc["m", "m"], 1, 1e-5)


def by_moments(x, y, z):
    """The reference on a few rows with the same centred moments."""
    joint = np.hstack([x, y, z]).astype(np.float64)
    r = np.linalg.qr(joint - joint.mean(0), mode="r")
    return reference.dcka(
        *np.split(np.vstack([r, -r]), np.cumsum([x.shape[1], y.shape[1]]), axis=1)
    )


@pytest.mark.slow
def test_offsets_drift_and_extreme_scales():
    x, y, z = triple(n=50_000)
    drift = np.linspace(0, 1, len(x), dtype=np.float32)[:, None]
    for arrays in [
        (x + 1000 + 3 * drift, y - 1000 * (1 + drift**2 / 500), z + 1e4 + drift),
        (x * np.float32(1e25) * drift**4, y * np.float32(1e-25) * (drift > 0.5), z),
    ]:
        assert_close(stream(batches(arrays, [3000, 1, 777])), by_moments(*arrays), 1e-5)


@pytest.mark.slow
def test_real_pixels_and_degenerate_layers():
    x, y, pixels = networks(patches(3000, 8), 64, 64)
    grey = np.tile(pixels[:, :64], 3)
    x[:, 5:9], x[:, 9:14] = 0, x[:, :1]
    for arrays in [(x, y, pixels), (x, y, grey), (x[:40], y[:40], pixels[:40]), (x, y, 0 * pixels)]:
        wanted = by_moments(*arrays) if arrays[2].any() else reference.cka(x, y)
        assert_close(stream(batches(arrays, [500])), wanted, 1e-4)


@pytest.mark.slow
def test_undefined_layers_spoil_only_their_own_cells():
    xs = {"good": X, "flat": 0 * X + 0.1, "nan": np.where(X > 2, np.nan, X), "inputs": 3 * Z + 1}
    with pytest.warns(RuntimeWarning, match=r"for xs\['flat'\], xs\['nan'\], xs\['inputs'\]\. "):
        scores = stream(batches((xs, Y, Z), [7]))
    assert_close(scores[0], reference.dcka(X, Y, Z), 1e-5)
    assert np.isnan(scores[1:]).all()


@pytest.mark.slow
def test_a_hundred_thousand_single_rows_under_scan():
    x, y, z = triple(100_000, 3, 4, 2)
    x += np.linspace(1000, 1003, len(x), dtype=np.float32)[:, None]

    @jax.jit
    def run(*arrays):
        state = moments.init(*arrays)
        state, _ = jax.lax.scan(
            lambda s, row: (moments.update(s, *row), None), state, [a[:, None] for a in arrays]
        )
        return moments.finalize(state)

    assert_close(run(x, y, z), by_moments(x, y, z), 1e-5)


def test_masks_merges_and_the_order_of_names_under_jit():
    xs = {"z": X, "a": Y}
    shapes = rows(xs, slice(2)), jax.ShapeDtypeStruct((2, 24), np.float32), Z[:2]
    empty, update = moments.init(*shapes), jax.jit(moments.update)

    def part(mask):
        padded = {name: np.where(mask[:, None], x, np.nan) for name, x in xs.items()}
        return update(empty, padded, Y**2, Z, mask=mask)

    index = np.arange(64)
    parts = [part(index < 0), part(index >= 50), empty, part(index < 50), part(index < 0)]
    state = jax.tree.reduce(jax.jit(moments.merge), parts, is_leaf=lambda s: s is not parts)
    assert_close(moments.finalize(state), [[reference.dcka(x, Y**2, Z)] for x in (X, Y)], 1e-5)
    assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, empty)
    assert np.isnan(moments.finalize(empty)).all()


def test_only_the_blocks_of_requested_pairs_are_kept():
    layers = {name: gaussian(2, 10) for name in "abcdef"}

    def blocks(**options):
        state = moments.init(layers, layers, measure=CKA(), **options)
        return sum(leaf.shape == (10, 10) for leaf in jax.tree.leaves(state)) // 2

    assert (blocks(), blocks(match="layer")) == (12 + 36, 12 + 6)


WIDE = np.broadcast_to(np.float32(0), (4, 150_528))
MISTAKES = {
    "cannot be streamed exactly.*sweep": lambda: stream([], measure=DRSA()),
    r"CKA\(debiased=True\) is not a function of second": lambda: stream(
        [], measure=CKA(debiased=True)
    ),
    "kernel='rbf'.*linear kernel": lambda: moments.init(X, Y, Z, measure=DCKA(kernel="rbf")),
    "150,528 columns wide, would need about .* GiB.*pooled": lambda: stream([(WIDE, WIDE, WIDE)]),
    "batches is empty": lambda: stream(iter([])),
    "a batch is a ndarray": lambda: stream([X]),
    r"inputs is None.*CKA\(\)": lambda: stream([(X, Y)]),
    "at least 3 rows, but batches has 2": lambda: stream([(X[:2], Y[:2], Z[:2])]),
    r"has 64 rows but ys\[0\] has 63": lambda: stream([(X, Y[1:], Z)]),
    r"xs\[0\] has 24 columns, but first had 20": lambda: stream([(X, Y, Z), (Y, Y, Z)]),
    r"differ in having xs\['b'\]": lambda: stream([({"a": X}, Y, Z), ({"a": X, "b": X}, Y, Z)]),
    "cannot merge": lambda: moments.merge(moments.init(X, Y, Z), moments.init(Y, X, Z)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()
