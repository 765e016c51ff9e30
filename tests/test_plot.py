import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.stats
import xarray
from cases import assert_close, triple

from jdsim import DRSA, diagnose, plot
from jdsim.selftest import reference
from jdsim.stats import NoiseCeiling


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
@pytest.mark.slow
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


def test_depth_draws_intervals_and_the_nulls_band():
    result = scores(resample=range(11), layer=layers(3))
    null = scores(layer=layers(4)[::-1], pair=range(30))
    ax = plot.depth(result, null=null, level=0.5)
    ax.figure.canvas.draw()
    bars, band = ax.collections
    whole, halves = result.values[0], result.values[1:]
    reach = scipy.stats.t(5).ppf(0.75) * np.sqrt(np.mean((halves[::2] - halves[1::2]) ** 2, 0)) / 2
    assert_close(ax.lines[0].get_ydata(), whole, 0)
    assert_close(np.array(bars.get_segments())[..., 1].T, [whole - reach, whole + reach], 1e-12)
    corners = band.get_paths()[0].vertices
    for position, name in enumerate(layers(3)):
        ends = np.unique(corners[corners[:, 0] == position, 1])
        assert_close(ends, np.quantile(null.sel(layer=name), [0.25, 0.75]), 1e-12)
    assert texts(ax.get_legend().get_texts()) == ["dCKA", "random networks"]
    with pytest.raises(ValueError, match="3 results, but 2 nulls"):
        plot.depth([result] * 3, null=[null] * 2)


def test_heatmaps_hatch_what_random_networks_reach():
    null = scores(pair=range(30), y=["c", "b", "a"], x=layers(2))
    result = null.quantile(0.975, "pair").drop_vars("quantile").T + np.array([[1, -1, 1]] * 2) / 1e3
    result[1, 0] = 0
    for ax in (plot.heatmap(result, null=null), *plot.side_by_side([result], null=[null])):
        assert [patch.get_center().tolist() for patch in ax.patches] == [[1, 0], [0, 1], [1, 1]]
    with pytest.raises(ValueError, match="2 results, but 1 nulls"):
        plot.side_by_side([result] * 2, null=null)


def test_residuals_shows_each_entry():
    x, _, inputs = triple(20)
    ax = plot.residuals(diagnose(x, inputs, measure=DRSA()))
    ax.figure.canvas.draw()
    k, k0 = (d / d.mean() for d in map(reference.triangle, (x, inputs)))
    wanted, drawn = np.c_[k0, reference.deconfound(k, k0)], ax.collections[0].get_offsets()
    assert_close(drawn[np.argsort(drawn[:, 0])], wanted[np.argsort(k0)], 1e-5)


def test_the_wrong_dims_say_what_would_work():
    with pytest.raises(ValueError, match="depth"):
        plot.heatmap(scores(layer=["a"], seed=[1]))
    with pytest.raises(ValueError, match="match='layer'"):
        plot.depth(scores(x=["a"], y=["b"]), null=scores(pair=[0], x=["a"], y=["b"]))


@pytest.mark.parametrize(
    "dims", ["layer", "x y", "x_model layer", "x_model y_model layer", "x_model x_layer y"]
)
def test_whatever_sweep_returns_is_drawn(dims):
    result = scores(**{dim: ["a", "b"] for dim in dims.split()}, resample=range(11))
    whole = result.values[..., 0].ravel()
    assert_close(plot.side_by_side([result])[0].images[0].get_array().ravel(), whole, 0)
    drawn = [line.get_ydata() for line in plot.depth(result).lines]
    assert_close(np.sort(drawn, None), np.sort(whole), 0)


def test_a_score_against_the_training_step():
    result = scores(x_model=[1000, 10, 100], layer=layers(2))
    first, _ = plot.depth(result, along="x_model").lines
    assert_close(first.get_xydata(), np.c_[[10, 100, 1000], result.values[[1, 2, 0], 0]], 0)


def test_a_null_too_small_to_hatch_by_gets_a_warning():
    with pytest.warns(UserWarning, match="null has 5 pairs"):
        plot.heatmap(scores(x=["a"], y=["b"]), null=scores(pair=range(5), x=["a"], y=["b"]))


def test_depth_draws_the_noise_ceiling():
    ax = plot.depth(
        scores(layer=layers(3)), ceiling=NoiseCeiling(np.float32(0.5), np.float32(1.25))
    )
    assert (ax.patches[0].get_y(), ax.patches[0].get_height()) == (0.5, 0.75)
    assert texts(ax.get_legend().get_texts()) == ["dCKA", "noise ceiling"]
    assert ax.get_ylim()[1] > 1.25


def test_a_calibration_is_drawn_with_its_zeros_hatched():
    values = scores(x=["a", "b"], y=["c"]) * np.array([[1], [0]])
    result = xarray.Dataset({"score": values + 1, "calibrated": values}, attrs={"measure": "DCKA"})
    for ax in (plot.heatmap(result), *plot.side_by_side(result), *plot.comparison(result)):
        assert_close(ax.images[0].get_array(), values, 0)
        assert [patch.get_center().tolist() for patch in ax.patches] == [[0, 1]]
        assert (ax.get_title(), ax.get_xlabel()[-17:]) == ("dCKA, calibrated", "shuffled examples")


def test_a_comparison_hatches_only_where_chance_is_known():
    values = scores(x=["m: 0", "n: 0", "n: 1"], y=["a"])
    high = values + np.array([[0], [-0.1], [np.nan]])
    result = xarray.Dataset(
        {"DCKA": values, "DCKA_chance_high": high}, attrs={"measures": '{"DCKA": ""}'}
    )
    (ax,) = plot.comparison(result.assign_coords(model_of_x=("x", ["m", "n", "n"])))
    assert [patch.get_center().tolist() for patch in ax.patches] == [[0, 0]]
    assert [line.get_ydata()[0] for line in ax.lines] == [0.5]


def test_models_are_ordered_by_their_tree():
    names = ["cat", "oak", "$dog^$", "elm"]
    table = [[1, 0.1, 0.8, 0], [0.1, 1, 0.2, 0.6], [0.8, 0.2, 1, 0.1], [0, 0.6, 0.1, 1]]
    result = xarray.DataArray(table, {"x_model": names, "y_model": names}).to_dataset(
        name="DCKA_models"
    )
    ax = plot.models(result)
    ax.figure.canvas.draw()
    order = texts(ax.get_yticklabels())
    assert ["cat", "$dog^$", "oak", "elm"] in (order, order[::-1])
    assert_close(ax.images[0].get_array(), result.DCKA_models.sel(x_model=order, y_model=order), 0)
    # Average linkage joins each pair at 1 - its score, and the two pairs at 1 - their mean score.
    assert_close(
        sorted(max(line.get_xdata()) for line in ax.child_axes[0].lines), [0.2, 0.4, 0.9], 1e-12
    )
    with pytest.raises(ValueError, match="mapping of models"):
        plot.models(xarray.Dataset())
