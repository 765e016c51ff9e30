import itertools
import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.stats
import xarray
from cases import assert_close, triple

from jdsim import CKA, DRSA, diagnose, pairwise, plot
from jdsim.selftest import reference
from jdsim.stats import NoiseCeiling, null_test, summary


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


def dotted(ax):
    (dots,) = (one for one in ax.collections if one.get_label() == "not above chance")
    assert len(ax.images) == 1
    return np.floor(dots.get_offsets()[:, ::-1]).tolist()


def compared(values, **attrs):
    """A result of `compare` with those scores, in which chance is 0.5."""
    chance = xarray.full_like(values, 0.5)
    variables = {
        "DCKA": values.assign_attrs(title="dCKA, debiased"),
        "DCKA_chance_high": chance,
        "DCKA_above_chance": values > chance,
        "DCKA_calibrated": (2 * values - 1).clip(0),
    }
    return xarray.Dataset(variables, attrs={"measures": json.dumps({"DCKA": ""}), **attrs})


def of_many_models():
    owners, names = ["m", "m", "n", "n"], ["a", "b"] * 2
    labels = [f"{owner}: {name}" for owner, name in zip(owners, names, strict=True)]
    result = compared(scores(x=labels, y=labels) + np.eye(4))
    for side in "xy":
        coords = {f"model_of_{side}": (side, owners), f"layer_of_{side}": (side, names)}
        result = result.assign_coords(coords).set_xindex(f"model_of_{side}")
    return result.assign(DCKA_models=scores(x_model=["m", "n"], y_model=["m", "n"]))


def test_heatmap_takes_the_array_of_pairwise():
    x, y, _ = triple()
    table = pairwise([x, y], [x], measure=CKA())
    assert_close(plot.heatmap(table).images[0].get_array(), [[1], [reference.cka(x, y)]], 1e-5)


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
    assert texts(ax.get_legend().get_texts()) == ["_m", "$n^$"]
    assert ax.get_title() == "dCKA"


def test_depth_draws_intervals_and_the_nulls_band():
    result = scores(resample=range(11), layer=layers(3))
    null = scores(layer=layers(4)[::-1], pair=range(30))
    ax = plot.depth(result, null=null, level=0.5)
    ax.figure.canvas.draw()
    bars, _, band = ax.collections
    whole, halves = result.values[0], result.values[1:]
    reach = scipy.stats.t(5).ppf(0.75) * np.sqrt(np.mean((halves[::2] - halves[1::2]) ** 2, 0)) / 2
    assert_close(ax.lines[0].get_ydata(), whole, 0)
    assert_close(np.array(bars.get_segments())[..., 1].T, [whole - reach, whole + reach], 1e-12)
    corners = band.get_paths()[0].vertices
    for position, name in enumerate(layers(3)):
        ends = np.unique(corners[corners[:, 0] == position, 1])
        # Chance is the ⌈0.5 (30 + 1)⌉-th smallest.
        assert_close(ends, np.sort(null.sel(layer=name))[[0, 15]], 1e-12)
    assert texts(ax.get_legend().get_texts()) == ["random networks", "not above chance"]
    with pytest.raises(ValueError, match="3 results, but 2 nulls"):
        plot.depth([result] * 3, null=[null] * 2)


def test_heatmaps_mark_what_null_test_does_not_pass():
    null = scores(pair=range(39), y=["c", "b", "a"], x=layers(2))
    second = null.copy(data=np.sort(null, axis=0)).isel(pair=-2, drop=True)
    result = second.T + np.array([[1, -1, 1], [0, -1, 1]]) / 1e6
    assert np.argwhere(null_test(result, null).pvalue.values > 0.05).tolist() == [
        [0, 1],
        [1, 0],
        [1, 1],
    ]
    for ax in (plot.heatmap(result, null=null), *plot.side_by_side([result], null=[null])):
        assert dotted(ax) == [[0, 1], [1, 0], [1, 1]]
    with pytest.raises(ValueError, match="2 results, but 1 nulls"):
        plot.side_by_side([result] * 2, null=null)


def test_residuals_shows_each_entry():
    x, _, inputs = triple(20)
    ax = plot.residuals(diagnose(x, inputs, measure=DRSA(intercept=False)))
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


def test_a_null_too_small_to_judge_by_is_refused_or_named():
    with pytest.raises(ValueError, match="needs at least 19"):
        plot.heatmap(scores(x=["a"], y=["b"]), null=scores(pair=range(5), x=["a"], y=["b"]))
    ax = plot.depth(scores(layer=["a", "b"]), null=scores(pair=range(5), layer=["a", "b"]))
    assert texts(ax.get_legend().get_texts()) == ["range of 5 random pairs"]


def test_depth_draws_the_noise_ceiling():
    ax = plot.depth(
        scores(layer=layers(3)), ceiling=NoiseCeiling(np.float32(0.5), np.float32(1.25))
    )
    assert (ax.patches[0].get_y(), ax.patches[0].get_height()) == (0.5, 0.75)
    assert texts(ax.get_legend().get_texts()) == ["noise ceiling"]
    assert ax.get_ylim()[1] > 1.25


def test_a_calibration_is_drawn_with_its_zeros_marked():
    values = scores(x=["a", "b"], y=["c"]) * np.array([[1], [0]])
    variables = {"score": values + 1, "calibrated": values, "above_chance": values > 0}
    result = xarray.Dataset(variables, attrs={"measure": "DCKA", "title": "dCKA"})
    for ax in (plot.heatmap(result), *plot.side_by_side(result), *plot.comparison(result)):
        assert_close(ax.images[0].get_array(), values, 0)
        assert (dotted(ax), ax.get_title()) == ([[1, 0]], "dCKA, calibrated")


def test_a_comparison_names_its_variant_and_both_models():
    values = scores(x=["encoder.layer.0", "encoder.layer.1"], y=["lr 0.1", "lr 0.2"])
    values[:] = [[0.9, 0.2], [np.nan, 0.6]]
    (ax,) = plot.comparison(compared(values, x_model="org/m", y_model="n"))
    assert (ax.get_title(), dotted(ax)) == ("dCKA, debiased", [[0, 1]])
    assert (ax.get_ylabel(), texts(ax.get_yticklabels())) == ("org/m\nencoder.layer.*", ["0", "1"])
    assert (ax.get_xlabel(), texts(ax.get_xticklabels())) == ("n", ["lr 0.1", "lr 0.2"])


def test_any_selection_of_a_comparison_is_drawn():
    many = of_many_models()
    for pair in (many.sel(x_model="m", y_model="n"), many.sel(model_of_x="m", model_of_y="n")):
        (ax,) = plot.comparison(pair)
        assert_close(ax.images[0].get_array(), many.DCKA[:2, 2:], 0)
        assert (ax.get_ylabel(), ax.get_xlabel()) == ("m", "n")
    assert plot.comparison(many.isel(x=0, y=1))[0].images[0].get_array() == many.DCKA[0, 1].item()

    values = scores(x_model=list("abc"), y_model=list("abc"), layer=layers(2))
    matched = compared(values + values.values.swapaxes(0, 1))
    (ax,) = plot.comparison(matched)
    assert texts(ax.get_yticklabels()) == ["a – b", "a – c", "b – c"]
    assert_close(ax.images[0].get_array()[1], matched.DCKA[0, 2], 0)
    (ax,) = plot.comparison(matched.sel(x_model="a", y_model="c"))
    assert_close(ax.lines[0].get_ydata(), matched.DCKA[0, 2], 0)
    assert ax.get_xlabel().startswith("a against c")


def test_checkpoints_are_drawn_by_step():
    result = compared(scores(step=[1000, 10, 100], layer=layers(2)), against="1000")
    for ax in (plot.depth(result), plot.depth(result.DCKA), *plot.comparison(result)):
        wanted = np.c_[[10, 100, 1000], result.DCKA.values[[1, 2, 0], 1]]
        assert_close(ax.lines[1].get_xydata(), wanted, 0)


def test_a_summary_has_each_layers_best_match():
    values = scores(x=["b", "a", "dead"], y=[10, 20])
    values[:] = [[0.1, 0.3], [0.9, 0.6], [np.nan, np.nan]]
    table = summary(compared(values))
    assert (list(table.index), list(table.match[:2])) == (["b", "a", "dead"], [20, 10])
    assert_close(table.iloc[:2, 1:], [[0.3, 0.5, 0], [0.9, 0.5, 0.8]], 1e-12)
    assert table.loc["dead", ["match", "score"]].isna().all()
    assert table.attrs["title"] == "dCKA, debiased"
    assert [name[0] for name in summary(of_many_models()).match] == list("nnmm")
    with pytest.raises(ValueError, match="measure='CKA'"):
        summary(compared(values), "CKA")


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
