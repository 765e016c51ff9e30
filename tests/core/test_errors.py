"""Each mistake gets an error that names the argument, what it got and what would work."""

import jax
import numpy as np
import pytest
from cases import triple

from jdsim import (
    CKA,
    DCKA,
    DRSA,
    RSA,
    cka,
    dcka,
    dcka_loss,
    deconfound,
    distances,
    drsa,
    gram,
    hsic,
    pairwise,
    project_psd,
    rsa,
)

X, Y, Z = triple()
HALF = np.arange(60) < 30
# Views of one number: allocating anything like their Gram would end the test run.
MANY, SQUARE = (np.broadcast_to(np.float32(1), shape) for shape in [(500_000, 8), (500_000,) * 2])

VALUE_ERRORS = {
    "x has 60 rows but y has 59": lambda: cka(X, Y[1:]),
    r"y has shape \(24, 60\): is it transposed": lambda: rsa(X, Y.T),
    "x has 60 rows but inputs_y has 59": lambda: drsa(X, Y, Z, Z[1:]),
    r"x has shape \(0, 20\), with no rows": lambda: cka(X[:0], Y[:0]),
    r"inputs has shape \(60, 0\), with no columns": lambda: dcka(X, Y, Z[:, :0]),
    "y is a single number": lambda: cka(X, 3),
    "x is not a rectangular array": lambda: cka([[1, 2], [3]], [1, 2]),
    "at least 2 rows, but x has 1": lambda: cka(X[:1], Y[:1]),
    "at least 4 rows, but x has 3": lambda: cka(X[:3], Y[:3], debiased=True),
    "at least 3 rows, but x has 2": lambda: rsa(X[:2], Y[:2]),
    "kernel='gauss' is not known.*'rbf'.*function": lambda: cka(X, Y, kernel="gauss"),
    "distance='l1' is not known.*'cosine'": lambda: rsa(X, Y, distance="l1"),
    "correlation='kendall' is not known.*'pearson'": lambda: RSA(correlation="kendall"),
    "method='svd' is not known.*'lowrank'": lambda: dcka(X, Y, Z, method="svd"),
    "bandwidth must be above 0, but is 0": lambda: CKA(kernel="rbf", bandwidth=0),
    "bandwidth=2 has no effect.*kernel='rbf'": lambda: cka(X, Y, bandwidth=2),
    "'lowrank' needs the linear kernel": lambda: DCKA(kernel="rbf", method="lowrank"),
    r"x has shape \(60, 20\), but must be a precomputed": lambda: cka(X, Y, kernel="precomputed"),
    r"kernel returned .* \(60, 20\).*\(60, 60\)": lambda: cka(X, Y, kernel=lambda a: a),
    r"inputs is None.*CKA\(\)": lambda: pairwise([X, Y]),
    r"inputs is None.* RSA\(\)": lambda: drsa(X, Y, None),
    r"mask has shape \(59,\).*\(60,\)": lambda: cka(X, Y, mask=HALF[1:]),
    r"kernel=<built-in function abs>\) takes no mask": lambda: cka(X, Y, kernel=abs, mask=HALF),
    r"RSA\(\) takes no mask.*x\[mask\]": lambda: pairwise([X], measure=RSA(), mask=HALF),
    "inputs was prepared on other rows": lambda: dcka(X, Y, DCKA().prepare_inputs(Z), mask=HALF),
    "Pass the same mask": lambda: dcka(X, Y, DCKA().prepare_inputs(Z, mask=HALF), mask=~HALF),
    "inputs was prepared by another measure": lambda: dcka(X, Y, DRSA().prepare_inputs(Z)),
    "b was prepared by another": lambda: CKA().compare(CKA().prepare(X), RSA().prepare(X)),
    "a has 60 rows but b has 59": lambda: CKA().compare(CKA().prepare(X), CKA().prepare(X[1:])),
    "target is 2, but the score lies between -1 and 1": lambda: dcka_loss(X, Y, Z, target=2),
    r"xs has shape \(60, 20\).*pass \[xs\]": lambda: pairwise(X, inputs=Z),
    "ys is empty": lambda: pairwise([X], [], inputs=Z),
    r"xs\[0\] has 60 rows but ys\[1\] has 59": lambda: pairwise([X], [Y, Y[1:]], inputs=Z),
    "inputs lists 1 confounders, but xs has 2": lambda: pairwise([X, Y], inputs=[Z]),
    r"no confounder for xs\['b'\]": lambda: pairwise({"a": X, "b": Y}, inputs={"a": Z}),
    "k has 3 rows but k0 has 2": lambda: deconfound(np.eye(3), np.eye(2)),
    "needs 4 rows, but k has 3": lambda: hsic(np.eye(3), np.eye(3), debiased=True),
    "'lowrank' works on features": lambda: project_psd(np.eye(3), method="lowrank"),
    "at most 65,535 rows": lambda: rsa(MANY, MANY, max_bytes=np.inf),
}
TYPE_ERRORS = {
    "y is complex.*real and imaginary": lambda: cka(X, Y + 1j),
    "x must be an array of real numbers.*<U1": lambda: cka(["a", "b"], [1, 2]),
    "y must be an array of real numbers.*object": lambda: cka(X, None),
    "x is a masked array": lambda: cka(np.ma.masked_equal(X, 0), Y),
    "mask has dtype int64, but must be boolean": lambda: cka(X, Y, mask=np.arange(60)),
    "psd must be True or False.*'no'": lambda: DCKA(psd="no"),
    "bandwidth must be a Python number": lambda: jax.jit(lambda b: cka(X, Y, bandwidth=b))(2.0),
    r"measure is 'cka'.*DCKA\(\)": lambda: pairwise([X], measure="cka"),
    "compare takes what prepare returns": lambda: CKA().compare(X, Y),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_message(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.parametrize(
    "call",
    [
        lambda: rsa(MANY, MANY),
        lambda: drsa(MANY, MANY, MANY),
        lambda: cka(MANY, MANY, kernel="rbf"),
        lambda: cka(SQUARE, SQUARE),
        lambda: dcka(MANY, MANY, MANY, method="eigh"),
        lambda: dcka(MANY, MANY, SQUARE),
        lambda: dcka_loss(MANY, MANY, MANY, kernel="rbf"),
        lambda: DRSA().prepare_inputs(MANY),
        lambda: pairwise([MANY], measure=RSA()),
        lambda: gram(MANY),
        lambda: distances(MANY),
    ],
)
def test_too_many_rows_are_refused_before_allocating(call):
    with pytest.raises(
        ValueError, match=r"500,000 rows would need about \d,\d{3} GiB.*Use .*sample"
    ):
        call()


def test_wide_factors_are_refused_too():
    wide = np.broadcast_to(np.float32(1), (50_000, 40_000))
    with pytest.raises(ValueError, match=r"50,000 rows would need about \d+ GiB"):
        dcka(wide, wide, wide[:, :8])


def test_the_limit_is_the_users_to_move():
    rows = jax.ShapeDtypeStruct((40_000, 8), np.float32)
    with pytest.raises(ValueError, match="raise max_bytes"):
        jax.eval_shape(rsa, rows, rows)
    assert jax.eval_shape(lambda x: rsa(x, x, max_bytes=2**40), rows).shape == ()
