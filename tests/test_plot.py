import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray

from jdsim import plot


@pytest.fixture(autouse=True)
def _figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def scores(name="DCKA", **coords):
    values = np.random.default_rng(0).uniform(size=[len(names) for names in coords.values()])
    return xarray.DataArray(values, coords, list(coords), name)


def layers(count):
    return [f"encoder.block{i}.mlp" for i in range(count)]


def texts(labels):
    return [label.get_text() for label in labels]


def test_heatmap_puts_x_down_and_names_as_text():
    result = scores(y=["a$^$", "_b"], x=["=1+1", "../x", "c"])
    ax = plt.subplots()[1]
    assert plot.heatmap(result, ax) is ax
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.images[0].get_array(), result.T)
    assert texts(ax.get_xticklabels()) == ["a$^$", "_b"]
    assert texts(ax.get_yticklabels()) == ["=1+1", "../x", "c"]


@pytest.mark.parametrize("count", [3, 12, 25, 100])
def test_labels_never_overlap(count):
    square, line = scores(x=layers(count), y=layers(count)), scores(layer=layers(count))
    for ax in (plot.heatmap(square), *plot.side_by_side([square, square]), plot.depth(line)):
        ax.figure.canvas.draw()
        for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
            boxes = [t.get_window_extent() for t in labels if t.get_rotation() in (0, 90)]
            assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_side_by_side_shares_one_scale():
    nested = scores(x_model=["m", "n"], x_layer=layers(9), y=["a"])
    axes = plot.side_by_side({"plain": nested, "$low": nested * 0 - 0.25})
    assert [ax.images[0].get_clim() for ax in axes] == [(-0.25, 1)] * 2
    assert [ax.get_title() for ax in axes] == ["plain", "$low"]
    assert texts(axes[0].get_yticklabels()) == ["m", "n"]


def test_depth_draws_a_line_for_each_model():
    result = scores(x_model=["_m", "$n^$"], layer=layers(3))
    ax = plot.depth(result)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], result)
    assert texts(ax.get_legend().get_texts()) == ["dCKA _m", "dCKA $n^$"]


def test_the_wrong_dims_say_what_would_work():
    with pytest.raises(ValueError, match="depth"):
        plot.heatmap(scores(layer=["a"]))
    with pytest.raises(ValueError, match="match='layer'"):
        plot.depth(scores(x=["a"], y=["b"]))
