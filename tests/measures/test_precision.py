"""`precision=` and `fingerprint`: the bound against float64, and which way a table takes."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
import pytest
from cases import (
    assert_close,
    cosines,
    equations,
    expected,
    gaussian,
    networks,
    patches,
    replaced,
    triple,
)

from jdsim import (
    CCA,
    CKA,
    DCKA,
    DRSA,
    RSA,
    Confounders,
    Deconfounded,
    fingerprint,
    load_store,
    pairwise,
    sweep,
)
from jdsim.selftest import reference

# A prime, and enough rows that a precision of 0.05 folds them into 8 tiles.
N, BOUND = 601, 0.05
PIXELS = patches(N, 8)
X, Y, _ = networks(PIXELS, 40, 40)
LABELS = np.eye(40, dtype=np.float32)[np.minimum(np.arange(N) % 30, 2)]
WEAK = np.linalg.svd(PIXELS - PIXELS.mean(0), full_matrices=False)[0][:, 32:72]
HARD = {
    "plain": X,
    "other": Y,
    "huge": X * np.float32(1e25),
    "tiny": X * np.float32(1e-25),
    "offset": X + 1000,
    "one feature": replaced(X, np.s_[:, 1:], 0),
    "rows in a period": X[np.arange(N) % 8],
    "huge rows in a period": replaced(X, np.s_[::76], 1000 * Y[::76]),
    "a few huge rows": replaced(X, np.s_[:5], 1000 * X[:5]),
    "one huge column": replaced(X, np.s_[:, 5], 1e4 * X[:, 5]),
    "skewed labels": LABELS,
    "the weak directions of the inputs": WEAK,
    "independent": gaussian(N, 40),
}


def table(layers, inputs=None, **options):
    vectors = np.array([fingerprint(x, inputs, precision=BOUND, **options) for x in layers])
    return vectors @ vectors.T


@pytest.mark.parametrize(
    "measure", [DCKA(), CKA(debiased=True), DCKA(debiased=True), DCKA(psd=False)], ids=repr
)
def test_the_bound_on_hard_inputs(measure):
    found = table(HARD.values(), PIXELS, measure=measure)
    wanted = cosines(measure, HARD.values(), PIXELS)
    assert_close(found, wanted, BOUND)
    assert_close(np.diag(found), 1, 1e-5)
    assert abs(found - wanted).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("measure", [CKA(), CKA(debiased=True)], ids=repr)
def test_the_few_large_entries_of_two_layers_do_not_collide(measure):
    """Each layer has other outliers, so that its Gram rests on a handful of entries."""
    random = np.random.default_rng(0)
    layers = random.normal(size=(80, N, 4)).astype(np.float32)
    for layer in layers:
        layer[random.choice(N, 4, replace=False)] *= 1000
    assert_close(table(layers, measure=measure), cosines(measure, layers), BOUND)


def test_five_standard_errors_lie_within_the_bound_over_seeds():
    wanted = cosines(CKA(), HARD.values())
    errors = np.array([table(HARD.values(), measure=CKA(), seed=s) - wanted for s in range(12)])
    assert_close(errors, 0, BOUND)
    off_diagonal = errors[:, *np.triu_indices(len(HARD), 1)]
    assert 0 < 5 * np.sqrt(np.mean(off_diagonal**2)) < BOUND


@pytest.mark.parametrize(
    "inputs",
    [
        gaussian(N, 192, seed=5),
        np.hstack([X, gaussian(N, 152, seed=6) / 10]),
        Confounders(PIXELS, LABELS),
    ],
    ids=["flat", "explains nearly all", "several"],
)
@pytest.mark.slow
def test_hard_confounders(inputs):
    mixed = np.tanh(getattr(inputs, "members", [inputs])[0][:, :40] / 2 - 0.3) + X / 4
    layers = [X, Y + X, mixed]
    wanted = [[reference.dcka(x, y, inputs) for y in layers] for x in layers]
    assert_close(table(layers, inputs), wanted, BOUND)


@pytest.mark.parametrize(
    "measure",
    [
        DRSA(),
        RSA(distance="cosine", correlation="rho_a"),
        DRSA(distance="euclidean", correlation="pearson"),
        DRSA(correlation="partial_spearman"),
        DCKA(psd=False, debiased=True),
        Deconfounded(CKA(debiased=True), directions=2),
    ],
    ids=repr,
)
def test_other_measures(measure):
    layers = [X + 1e-3 * gaussian(N, 40), Y + 1e-3 * gaussian(N, 40, seed=1)]
    wanted = expected(measure, *layers, PIXELS)
    a, b = (fingerprint(x, PIXELS, measure=measure, precision=2 * BOUND) for x in layers)
    assert len(a) < N**2 / 6
    assert_close(a @ b, wanted, 2 * BOUND)


@pytest.mark.slow
def test_under_jit_vmap_and_grad_with_a_mask():
    measure, mask = DCKA(debiased=True), np.arange(N) % 5 > 0
    # The last is nearly the inputs, and needs all of their directions.
    layers = np.stack([X, Y, PIXELS[:, :160:4] + 3 * gaussian(N, 40)])
    padded = np.where(mask[:, None], layers, np.nan)

    def scores(layers, mask):
        one = functools.partial(fingerprint, measure=measure, precision=BOUND, mask=mask)
        vectors = jax.vmap(one, (0, None))(layers, PIXELS)
        return vectors[0] @ vectors[1], vectors @ vectors.T

    (_, found), gradient = jax.jit(jax.value_and_grad(scores, has_aux=True))(padded, mask)
    assert_close(found, cosines(measure, layers[:, mask], PIXELS[mask]), BOUND)
    step = 1e-5 * np.float64(gradient) / np.linalg.norm(gradient)
    up, down = (expected(measure, *(layers + s)[:2, mask], PIXELS[mask]) for s in (step, -step))
    # Folding adds noise to the gradient, which at this coarse bound lengthens it by 4 to 6%.
    np.testing.assert_allclose((up - down) / 2e-5, np.linalg.norm(gradient), rtol=0.15)


def test_a_layer_that_is_folded_in_blocks_counts_each_column_once():
    # Two blocks of 3,004 columns, which overlap in the one that weighs most.
    wide = replaced(gaussian(N, 6007), np.s_[:, 3003], 30 * X[:, 0] / X[:, 0].std())
    # At this precision all rows share one tile, which is exact.
    a, b = (fingerprint(x, measure=CKA(), precision=1e-3) for x in (wide, X))
    assert_close(a @ b, reference.cka(wide, X), 1e-4)


def test_undefined_layers_have_a_nan_fingerprint():
    for x in (0 * X, replaced(X, (3, 3), np.nan)):
        assert np.isnan(fingerprint(x, PIXELS, precision=BOUND)).all()
    assert np.isnan(fingerprint(X, X, measure=DCKA(psd=False), precision=BOUND)).all()


@pytest.mark.parametrize("measure", [DRSA(), CKA(debiased=True), DCKA(max_bytes=2**30)], ids=repr)
@pytest.mark.whole_grid
def test_no_square_array_on_many_rows(measure):
    n = 100_000
    x = jax.ShapeDtypeStruct((n, 8 if measure == DRSA() else 2 * n), "float32")
    z = jax.ShapeDtypeStruct((n, 300), "float32")
    jaxpr = jax.make_jaxpr(functools.partial(fingerprint, measure=measure))(x, z).jaxpr
    shapes = [getattr(v.aval, "shape", ()) for e in equations(jaxpr) for v in e.outvars]
    assert not [shape for shape in shapes if sum(0.9 * n < size < 1.5 * n for size in shape) > 1]


WIDE = dict(zip("abcd", (*networks(PIXELS, 700, 650)[:2], X, Y), strict=True))


def test_a_sweep_folds_and_says_so(tmp_path, work):
    def run(precision, layers):
        return sweep(layers, inputs=PIXELS, store=tmp_path, precision=precision)

    first = run(BOUND, {name: WIDE[name] for name in "abc"})
    assert first.attrs["approximation"] == "fingerprints"
    assert first.attrs["precision"] == BOUND
    sizes = [path.stat().st_size for path in tmp_path.rglob("*.npz")]
    assert max(sizes) < 2.2 * first.attrs["fingerprint_length"]
    before = dict(work)
    more = run(BOUND, WIDE)
    assert_close(more, cosines(DCKA(), WIDE.values(), PIXELS), BOUND)
    assert work == {"prepared": before["prepared"] + 1, "cells": before["cells"] + 4}

    exact = run("exact", {"c": X, "d": Y})
    assert_close(exact, cosines(DCKA(), [X, Y], PIXELS), 1e-5)
    with pytest.raises(ValueError, match=r"precision=0.05.*precision='exact'"):
        load_store(tmp_path)
    assert load_store(tmp_path, precision=BOUND).equals(more)
    assert load_store(tmp_path, precision="exact").equals(exact)


@pytest.mark.slow
def test_each_layer_takes_as_many_directions_as_it_needs():
    nearly = np.pad(PIXELS + 3 * gaussian(N, 192), ((0, 0), (0, 508)))
    layers = {"a": WIDE["a"], "nearly": nearly, "dead": 0 * nearly}
    wanted = cosines(DCKA(), [WIDE["a"], nearly], PIXELS)
    with pytest.warns(RuntimeWarning, match=r"xs\['dead'\]"):
        scores = sweep(layers, inputs=PIXELS, precision=BOUND)
    assert scores.attrs["confounder_directions"] == "all"
    for found in (scores.values, pairwise(layers, inputs=PIXELS, precision=BOUND)):
        assert_close(found[:2, :2], wanted, BOUND)
        assert abs(found[0, 1] - wanted[0, 1]) > 1e-5
        assert np.isnan(found[2]).all()


@pytest.mark.slow
def test_few_tall_layers_are_not_folded_but_drop_weak_directions():
    pixels = patches(1500, 16)
    layers = dict(enumerate(networks(pixels, 16, 16)[:2]))
    scores = sweep(layers, inputs=pixels, precision=0.004, match={0: 1})
    assert scores.attrs["approximation"] == "leading directions"
    assert scores.attrs["confounder_directions"] < 768
    assert_close(scores, reference.dcka(*layers.values(), pixels), 0.004)


@pytest.mark.slow
def test_distances_that_a_sample_would_miss_are_scored_exactly():
    many_classes = np.eye(300, dtype=np.float32)[np.arange(N) % 300]
    layers = [
        many_classes,
        np.roll(many_classes, 1, 0) * (np.arange(N) % 2)[:, None] + many_classes,
    ]
    wanted = expected(RSA(), *layers)
    scores = sweep(dict(enumerate(layers)), measure=RSA(), precision=BOUND)
    assert scores.attrs["approximation"] == "none"
    assert_close(scores[0, 1], wanted, 1e-4)
    assert_close(pairwise(layers, measure=RSA(), precision=BOUND)[0, 1], wanted, 1e-4)
    with pytest.raises(ValueError, match=r"no fingerprint of x keeps precision=0\.05"):
        fingerprint(many_classes, measure=RSA(), precision=BOUND)


@pytest.mark.slow
def test_drsa_whose_slope_rests_on_a_few_huge_rows():
    x, y, z = triple(1201)
    huge = {step: x * np.where(np.arange(1201) % step, 1, 1000)[:, None] for step in (125, 400)}
    scores = sweep(huge, {0: y}, inputs=z, measure=DRSA(), precision=BOUND)
    assert_close(scores, [[reference.drsa(layer, y, z)] for layer in huge.values()], BOUND)
    with pytest.raises(ValueError, match="no fingerprint of x keeps"):
        fingerprint(huge[125], z, measure=DRSA(), precision=BOUND)


@pytest.mark.slow
def test_rsa_of_more_rows_than_pairs_can_be_counted_for():
    x, noise = gaussian(2, 70_000, 4)
    layers = {0: x, 1: x + noise / 2}
    # Rows are drawn alike, so some of them tell the score of all.
    wanted = reference.rsa(x[:3000], layers[1][:3000])
    assert_close(sweep(layers, measure=RSA(), precision=0.02)[0, 1], wanted, 0.03)
    assert_close(pairwise(layers, measure=RSA(), precision=0.02)[0, 1], wanted, 0.03)


def test_what_has_no_quicker_way_is_exact():
    x, y, _ = triple()
    for measure in (CCA(), CKA()):
        scores = sweep({0: x}, {0: y}, measure=measure, precision="fast")
        assert scores.attrs["approximation"] == "none"
        assert_close(scores, expected(measure, x, y), 1e-5)
    assert sweep({0: x}, {0: y}, measure=CKA(), precision=1e-3).attrs["precision"] == "fast"
    traced = jax.jit(lambda x: pairwise([x], [WIDE["b"]], measure=CKA(), precision=BOUND))
    assert_close(traced(WIDE["a"]), expected(CKA(), WIDE["a"], WIDE["b"]), 1e-5)


def test_a_long_exact_sweep_says_how_long(capsys):
    class Layers(Mapping):
        def __iter__(self):
            return iter(range(1000))

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            if reads := self.__dict__.setdefault("reads", []):
                raise KeyboardInterrupt
            reads.append(index)
            return np.broadcast_to(np.float32(0), (50_000, 512))

    with pytest.raises(KeyboardInterrupt):
        sweep(Layers(), measure=CKA())
    said = capsys.readouterr().err
    assert "hours. With precision=0.01 it would take about" in said
    sweep({0: triple()[0]}, measure=CKA())
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sweep({0: X}, precision="bf16"), r"'bf16' is not known\. Choose from 'exact'"),
        (lambda: pairwise([X], precision=1), "between 0 and 1"),
        (lambda: sweep({0: X}, precision=float("nan")), "above 0"),
        (lambda: fingerprint(X, PIXELS, precision=0), "above 0"),
        (lambda: fingerprint(X, PIXELS, precision="exact"), "never exact"),
        (lambda: fingerprint(X, PIXELS, seed=-1), "seed is -1"),
        (lambda: fingerprint(X), "inputs is None"),
        (lambda: fingerprint(X, measure=CCA()), r"CCA\(\) has no fingerprint"),
        (lambda: fingerprint(X, measure=CKA(kernel="rbf")), "has no fingerprint"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
