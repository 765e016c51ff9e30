"""Several confounders at once, against SciPy's least squares on the matrices' entries."""

import jax
import numpy as np
import pytest
from cases import (
    DECONFOUNDED,
    OnDemand,
    assert_close,
    expected,
    gaussian,
    half_sample,
    networks,
    tolerance,
    triple,
)

import jdsim
from jdsim import DCKA, DRSA, Confounders, Deconfounded, Procrustes, pairwise, sweep
from jdsim.selftest import reference

KEY = jax.random.key(0)
X, Y, Z = triple()
LENGTH, UNRELATED = X.sum(1), gaussian(60, 3, seed=7)
SEVERAL = Confounders(Z, LENGTH, UNRELATED)
MORE = [
    DCKA(),
    DCKA(kernel="rbf", intercept=True),
    DRSA(correlation="partial_spearman"),
    Deconfounded(Procrustes()),
]


@pytest.mark.parametrize("measure", DECONFOUNDED + MORE, ids=repr)
@pytest.mark.slow
def test_against_float64_and_repeated_or_constant_members(measure):
    assert_close(measure(X, Y, SEVERAL), expected(measure, X, Y, SEVERAL), tolerance(measure))
    wanted = expected(measure, X, Y, Confounders(LENGTH))
    repeated = np.column_stack([LENGTH, -LENGTH, 0 * LENGTH])
    for members in [(0 * Z + 1, LENGTH, 3 * repeated), (0 * Z, LENGTH, 0 * UNRELATED)]:
        assert_close(measure(X, Y, Confounders(*members)), wanted, tolerance(measure))
    assert np.isnan(measure(X, Y, Confounders(Z, LENGTH * np.nan, UNRELATED)))


@pytest.mark.slow
def test_slopes_on_grams_are_never_negative():
    """Seeded draws of overlapping members, where free slopes often are."""
    negative = 0
    for seed in range(20):
        base = gaussian(60, 8, seed=seed)
        members = [base, base[:, :1] + base[:, 1:2] / 2, base[:, :3]]
        x, y, _ = networks(base * np.arange(8, dtype="f4") ** (seed % 3), seed=seed)
        inputs, grams = (
            Confounders(base, members[1][:, 0], members[2]),
            map(reference.gram, members),
        )
        grams = list(grams)
        negative += reference.regress(reference.gram(x), grams)[0].min() < -0.01
        assert_close(jdsim.dcka(x, y, inputs), reference.dcka(x, y, inputs), 1e-5)
        slopes = reference.regress(reference.gram(x), grams, non_negative=True)[0]
        assert_close(jdsim.diagnose(x, inputs).slopes, slopes, 1e-5)
    assert negative > 5


@pytest.mark.slow
def test_slopes_on_distances_are_free():
    d, *members = (t / t.mean() for t in map(reference.triangle, (X, *SEVERAL.members)))
    found = jdsim.diagnose(X, SEVERAL, measure=DRSA(intercept=True)).slopes
    assert_close(found, reference.regress(d, members, intercept=True)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(300, 250), (700, 1)], ids=["tall", "wide"])
def test_the_iterated_route(widths):
    members = [gaussian(640, p, seed=p) for p in widths]
    x, y, _ = networks(np.hstack([members[0][:, :20], 3 * members[1][:, :1]]))
    inputs = Confounders(*members)
    assert_close(jdsim.dcka(x, y, inputs), reference.dcka(x, y, inputs), 1e-5)


@pytest.mark.parametrize(
    "measure", [DCKA(), DCKA(method="eigh"), DRSA(correlation="pearson")], ids=repr
)
@pytest.mark.slow
def test_gradients_reach_the_layer_and_the_members(measure):
    to_x, to_members = jax.jit(jax.grad(measure, (0, 2)))(X, Y, SEVERAL)
    gradients = [np.float64(g) for g in (to_x, *to_members.members)]
    for moved in range(3):

        def score(step, moved=moved):
            arrays = [np.float64(a) for a in (X, *SEVERAL.members)]
            arrays[moved] += step * gradients[moved] / np.linalg.norm(gradients[moved])
            return expected(measure, arrays[0], Y, Confounders(*arrays[1:]))

        slope = (score(1e-5) - score(-1e-5)) / 2e-5
        np.testing.assert_allclose(np.linalg.norm(gradients[moved]), slope, rtol=2e-3)


@pytest.mark.slow
def test_members_by_layer_at_every_entry_point(tmp_path, work):
    layers, by_layer = {"a": X, "b": X**2}, {"b": Z**2, "a": Z}
    inputs, theirs = Confounders(by_layer, LENGTH, UNRELATED), {"inputs_y": SEVERAL}
    own = {name: Confounders(z, LENGTH, UNRELATED) for name, z in by_layer.items()}
    wanted = np.array([[reference.dcka(x, Y, own[name], SEVERAL)] for name, x in layers.items()])
    assert_close(pairwise(layers, [Y], inputs=inputs, **theirs), wanted, 1e-5)
    for given in (inputs, own, Confounders(OnDemand(by_layer), LENGTH, UNRELATED)):
        assert_close(sweep(layers, {0: Y}, inputs=given, store=tmp_path, **theirs), wanted, 1e-5)
    assert work["cells"] == 2
    assert_close(jdsim.stream([(layers, Y, inputs, SEVERAL)]), wanted, 1e-4)
    penalty, _ = jdsim.dcka_regularizer(layers, {"a": Y, "b": Y}, inputs, SEVERAL, debiased=False)
    assert_close(penalty, np.sum(1 - wanted), 1e-5)


@pytest.mark.slow
def test_resampling():
    rows = half_sample(KEY, 0, 60)
    wanted = reference.dcka(X[rows], Y[rows], Confounders(*(m[rows] for m in SEVERAL.members)))
    options = {"key": KEY, "resamples": 10}
    assert_close(sweep({0: X}, {0: Y}, inputs=SEVERAL, **options)[0, 0, 1], wanted, 1e-5)
    assert_close(jdsim.interval(X, Y, SEVERAL, **options).samples[0], wanted, 1e-5)
    test = jdsim.permutation_test(X, Y, DCKA().prepare_inputs(SEVERAL), key=KEY, resamples=19)
    assert_close(test.value, reference.dcka(X, Y, SEVERAL), 1e-5)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ((), "at least one member"),
        ((Z, Z[1:]), r"inputs.members\[1\] has 59"),
        ((Z, {"a": Z}), r"members\[1\] is a mapping"),
        ((Z, jax.eval_shape(DCKA().prepare_inputs, Z)), "Pass raw members"),
    ],
)
def test_errors(members, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jdsim.dcka(X, Y, Confounders(*members))
