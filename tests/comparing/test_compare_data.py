"""`compare` on tables, on each side's own examples, and against one checkpoint."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import orbax.checkpoint as ocp
import pandas
import pytest
from cases import assert_close, gaussian
from flax import linen, nnx

from jdsim import CKA, compare, models, plot
from jdsim.selftest import reference

X, Y = gaussian(40, 24), gaussian(40, 24) ** 2
PLAIN = {"measures": [CKA()], "networks": 3}
# Each text names its row of X or of Y.
TABLE = pandas.DataFrame({side: [f"{side} row {i}." for i in range(40)] for side in "xy"})


def net(seed, depth=2):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(*(nnx.Linear(24, 24, rngs=rngs) for _ in range(depth)))


def layers_of(model, x):
    x = np.float64(x)
    return [x := x @ np.asarray(a.kernel[...]) + np.asarray(a.bias[...]) for a in model.layers]


def test_each_side_has_its_own_column_and_the_same_rows(tmp_path):
    seen = {"x": [], "y": []}

    def embed(texts):
        side, rows = texts[0][0], [int(text[6:-1]) for text in texts]
        seen[side] += rows
        return np.asarray(X if side == "x" else Y)[rows]

    TABLE.to_csv(tmp_path / "pairs.csv")
    model, options = net(0), {"rows": 20, "seed": 3, "standardize": False, **PLAIN}
    data = tmp_path / "pairs.csv"
    result = compare(model, data=data, column="x", column_y="y", preprocess=embed, **options)
    assert seen["x"] == seen["y"]
    assert [row // 2 for row in seen["x"]] == list(range(20))
    pairs = (layers_of(model, np.asarray(a)[seen["x"]]) for a in (X, Y))
    assert_close(np.diag(result.CKA), list(map(reference.cka, *pairs)), 1e-5)
    assert result.y_model == "Sequential on pairs.csv, column y"
    # An array on one side gives the same rows as a table.
    mixed = compare(model, data=TABLE, column="x", data_y=Y, preprocess=[embed, None], **options)
    assert_close(mixed.CKA, result.CKA, 1e-6)


def test_examples_that_may_not_match_are_refused(tmp_path):
    lines = list(TABLE.x)
    for place in (3, 9):
        (tmp_path / f"{place}.txt").write_text("\n".join([*lines[:place], "", *lines[place:]]))
    cases = [
        (X, Y[:39], "40 and 39 examples"),
        (X, iter([Y[:20], Y[20:]]), "cannot be sampled"),
        (tmp_path / "3.txt", tmp_path / "9.txt", "empty lines in different places"),
        (TABLE.x, TABLE.y[::-1], "different orders"),
        (TABLE.x, TABLE, "column_y.* 'x' .* 'y'"),
        ({"train": TABLE}, None, r"data\['train'\]"),
    ]
    for data, data_y, cause in cases:
        with pytest.raises(ValueError, match=cause):
            compare(net(0), data=data, data_y=data_y, rows=30)


def test_checkpoints_against_the_last(tmp_path):
    last = net(0)
    saved = {step: models.add_noise(last, jax.random.key(step), std=1 / step) for step in (5, 20)}
    for step, model in (saved := saved | {100: last}).items():
        ocp.PyTreeCheckpointer().save(tmp_path / f"step{step}", nnx.state(model))
    run = models.checkpoints(net(1), tmp_path / "step*")
    result = compare(run, data=X[:20], against=100, **PLAIN)
    assert result.CKA.dims == ("step", "layer")
    assert list(result.step) == [5, 20, 100]
    each = [layers_of(model, X[:20]) for model in saved.values()]
    assert_close(result.CKA, [list(map(reference.cka, own, each[-1])) for own in each], 1e-5)
    pair = compare(saved[20], last, X[:20], match="layer", **PLAIN)
    assert_close(result.CKA_chance_high.sel(step=20), pair.CKA_chance_high, 1e-5)
    ax = plot.depth(result)
    assert list(ax.lines[0].get_xdata()) == [5, 20, 100]
    plt.close(ax.figure)
    with pytest.raises(ValueError, match=r"against=7 .* \[5, 20, 100\]"):
        compare(run, data=X, against=7)


def test_other_architectures_meet_it_by_depth():
    both = {"deep": net(1, depth=4), "shallow": net(0)}
    result = compare(both, data=X[:20], against="shallow", **PLAIN)
    assert result.CKA.dims == ("model", "layer")
    deep, shallow = (layers_of(model, X[:20]) for model in both.values())
    assert_close(result.CKA, [list(map(reference.cka, deep[1::2], shallow)), [1, 1]], 1e-5)


def test_the_blocks_of_a_linen_model_may_be_lists():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            for i in range(3):
                x = linen.Sequential([linen.Dense(24), linen.tanh], name=f"block_{i}")(x)
            return x

    model = Net().bind(Net().init(jax.random.key(0), X))
    result = compare(model, data=X, measures=[CKA()], chance=False)
    assert result.x.values.tolist() == ["block_0", "block_1", "block_2"]
