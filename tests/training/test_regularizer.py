from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import assert_close, gaussian, triple
from flax import linen, nnx

from jdsim import CKA, DCKA, capture, dcka_regularizer
from jdsim.selftest import reference

X, Y, Z = triple()
debiased = partial(reference.dcka, debiased=True)
STUDENT, TEACHER = {"b": X, "a": X[:, ::-1] ** 2}, {"a": Y**2, "b": Y}
INPUTS = gaussian(256, 8)
TARGET_LAYER = {"hidden": np.tanh(INPUTS @ gaussian(8, 6, seed=1))}


def penalty_and_gradients(student, teacher=TEACHER, inputs=Z, **options):
    def penalty(student, teacher):
        return dcka_regularizer(student, teacher, inputs, **options)

    return jax.value_and_grad(penalty, (0, 1), has_aux=True)(student, teacher)


def test_a_weighted_sum_with_scores_in_order():
    wanted = {name: debiased(x, TEACHER[name], Z) for name, x in STUDENT.items()}
    options = {"weights": {"a": 2, "b": 0.5}, "target": [1, 0]}
    total, scores = jax.jit(lambda: dcka_regularizer(STUDENT, TEACHER, Z, **options))()
    assert list(scores) == ["b", "a"]
    assert_close(list(scores.values()), list(wanted.values()), 1e-5)
    assert_close(total, 0.5 * (1 - wanted["b"]) + 2 * wanted["a"], 3e-5)


def test_pairs_confounders_and_measures():
    for pairs, key in (({"b": "a"}, "b"), ([("b", "a")], ("b", "a"))):
        _, scores = dcka_regularizer(STUDENT, TEACHER, Z, {key: Z**2}, pairs=pairs)
        assert_close(scores[key], debiased(X, Y**2, Z, Z**2), 1e-5)
    total, _ = dcka_regularizer(STUDENT, TEACHER, pairs=["b"], measure=CKA())
    assert_close(total, 1 - reference.cka(X, Y), 1e-5)
    total, _ = dcka_regularizer(STUDENT, TEACHER, Z, pairs=["b"], debiased=False)
    assert_close(total, 1 - reference.dcka(X, Y, Z), 1e-5)


@pytest.mark.parametrize("confounders", ["prepared", "each"])
@pytest.mark.slow
def test_pairs_of_mixed_shapes_that_share_layers(confounders):
    student = {"a": X, "narrow": X[:, :7], "b": X**2}
    teacher = {"y": Y, "narrow": Y[:, :5] ** 2, "cubed": Y**3}
    pairs = [("b", "y"), ("narrow", "cubed"), ("a", "narrow"), ("a", "y"), ("b", "cubed")]
    own = [Z**2, Z, np.sin(Z), np.cos(Z), Z] if confounders == "each" else [Z] * 5
    inputs = DCKA().prepare_inputs(Z) if confounders == "prepared" else own
    weights = [1, 2, 3, 4, 5]

    def wanted(student):
        return [debiased(student[a], teacher[b], z) for (a, b), z in zip(pairs, own, strict=True)]

    (total, scores), (gradients, _) = jax.jit(
        lambda student: penalty_and_gradients(
            student, teacher, inputs, pairs=pairs, weights=weights
        )
    )(student)
    assert list(scores) == pairs
    assert_close(list(scores.values()), wanted(student), 1e-5)
    assert_close(total, 15 - np.dot(weights, wanted(student)), 1e-4)
    for name in ("a", "narrow", "b"):
        step = 1e-5 * gaussian(*student[name].shape, seed=3).astype(np.float64)
        up, down = (wanted(student | {name: student[name] + s}) for s in (step, -step))
        change = np.dot(weights, np.subtract(down, up)) / 2
        assert_close(np.vdot(gradients[name], step) / change, 1, 1e-3)


@pytest.mark.slow
def test_twelve_pairs_with_their_own_confounders_take_the_eighs_of_one():
    def eighs(count):
        def penalty(student):
            teacher = {i: Y + i for i in student}
            return dcka_regularizer(student, teacher, [Z + i for i in student])[0]

        program = jax.jit(penalty).lower(dict.fromkeys(range(count), X))
        return program.compile().as_text().count('custom_call_target="lapack_ssyevd')

    assert 0 < eighs(12) == eighs(1)


@pytest.mark.slow
def test_a_collapsed_layer_leaves_the_others_and_the_reference_is_frozen():
    (total, scores), (student, teacher) = penalty_and_gradients({"b": X, "a": np.ones_like(X)})
    assert np.isnan(scores["a"])
    assert_close(total, 3 - debiased(X, Y, Z), 1e-5)
    assert not any(g.any() for g in (student["a"], *teacher.values()))
    step = 1e-5 * gaussian(*X.shape, seed=3).astype(np.float64)
    change = (debiased(X - step, Y, Z) - debiased(X + step, Y, Z)) / 2
    assert_close(np.vdot(student["b"], step) / change, 1, 1e-3)


@pytest.mark.slow
def test_bad_numbers_stay_out_of_the_other_gradients():
    (total, scores), (student, _) = penalty_and_gradients({"b": X, "a": X * np.nan})
    assert np.isnan(total)
    assert_close(scores["b"], debiased(X, Y, Z), 1e-5)
    assert np.isfinite(student["b"]).all()
    assert student["b"].any()
    assert not student["a"].any()


@pytest.mark.slow
def test_bfloat16_and_a_padded_batch():
    x, y, z = (
        np.vstack([a, np.full((4, a.shape[1]), np.nan)]).astype(jnp.bfloat16) for a in (X, Y, Z)
    )
    (total, _), (student, _) = penalty_and_gradients({0: x}, {0: y}, z, mask=np.arange(64) < 60)
    assert_close(total, 1 - debiased(x[:60], y[:60], z[:60]), 1e-5)
    assert student[0].dtype == jnp.bfloat16
    assert np.isfinite(student[0]).all()
    assert student[0][:60].any()
    assert not student[0][60:].any()


class Student(nnx.Module):
    def __init__(self, rngs):
        self.first, self.hidden = nnx.Linear(8, 32, rngs=rngs), nnx.Linear(32, 12, rngs=rngs)

    def __call__(self, x):
        return self.hidden(jnp.tanh(self.first(x)))


class LinenStudent(linen.Module):
    @linen.compact
    def __call__(self, x):
        h = jnp.tanh(linen.Dense(32, dtype=jnp.bfloat16)(x))
        return linen.Dense(12, dtype=jnp.bfloat16, name="hidden")(h)


STEPS = 300
ADAM = optax.adam(optax.cosine_decay_schedule(2e-2, STEPS))


def regularized(model, target):
    layers = capture(model, INPUTS, layers="hidden")
    return dcka_regularizer(layers, TARGET_LAYER, INPUTS, target=target)[0]


@nnx.jit
def nnx_step(model, optimizer, target):
    optimizer.update(model, nnx.grad(regularized)(model, target))


@jax.jit
def linen_step(variables, state, target):
    gradients = jax.grad(lambda v: regularized(LinenStudent().bind(v), target))(variables)
    updates, state = ADAM.update(gradients, state)
    return optax.apply_updates(variables, updates), state


@pytest.mark.parametrize("target", [1.0, 0.0, 0.5])
@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.slow
def test_training_reaches_the_target(api, target):
    def gap(model):
        return abs(debiased(model(INPUTS), TARGET_LAYER["hidden"], INPUTS) - target)

    if api == "nnx":
        model = Student(nnx.Rngs(0))
        before, optimizer = gap(model), nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        for _ in range(STEPS):
            nnx_step(model, optimizer, target)
    else:
        variables = LinenStudent().init(jax.random.key(0), INPUTS)
        before, state = gap(LinenStudent().bind(variables)), ADAM.init(variables)
        for _ in range(STEPS):
            variables, state = linen_step(variables, state, target)
        model = LinenStudent().bind(variables)
    assert gap(model) < 0.05 < before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": {"a": "bb"}}, r"reference has no layer 'bb'. The nearest names are \['b'"),
        ({"pairs": []}, "no pair"),
        ({"weights": [1]}, "weights has 1 entries"),
        ({"weights": np.ones(2)}, "weights must be one number"),
        ({"target": {"a": 1, "c": 1}}, r"target has \['a', 'c'\]"),
        ({"target": 2}, "target is 2"),
        ({"mask": np.arange(60) < 3}, "mask keeps 3"),
        ({"inputs": None}, r"CKA\(\)"),
        ({"inputs": Z[1:]}, r"student\['b'\] has 60 rows but inputs has 59"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        dcka_regularizer(STUDENT, TEACHER, **{"inputs": Z} | options)
