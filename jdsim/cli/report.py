"""Results as the command line prints, saves and draws them."""

import contextlib
import itertools
import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas
import xarray
from rich import box
from rich.console import Console
from rich.table import Table

from jdsim import io
from jdsim.cli.files import Diagnosed
from jdsim.core.files import replacing
from jdsim.stats import summary
from jdsim.stats.diagnostics import LARGE_TOP_SHARE, Diagnosis

_UNLIMITED_WIDTH = 10**6
_IN_FULL = "", "_low", "_high", "_chance_high", "_calibrated", "_pvalue", "_adjusted_pvalue"


def show(result: xarray.Dataset, *, full: bool, every_measure: bool, is_itself: bool) -> None:
    """A sentence for each measure, and a short table of the first, or else of each."""
    console, names = _console(), list(json.loads(result.attrs["measures"]))
    for name in names:
        console.print(f"{result[name].attrs['title']}, on {result.attrs['n']} examples:")
        if f"{name}_models" in result:
            sentence, table = _between_models(result, name)
        elif "against" in result.attrs:
            sentence, table = _against(result, name)
        else:
            sentence, table = _best_matches(_others(result, name) if is_itself else result, name)
            sentence += _neighbours(result[name]) if is_itself else _changes(result, name)
        console.print(sentence)
        if every_measure or name == names[0]:
            console.print(table)
    if {"DCKA_above_chance", "CKA_above_chance", "x_top_share"} <= set(result):
        _say_why_cka_differs(result)
    if drawn := result.attrs.get("copies_drawn"):
        console.print(f"The untrained copies were drawn {drawn}.")
    if causal := [own["model"] for own in _records(result) if own["first_position_left_out"]]:
        console.print(f"Pooling leaves out the first token of {_text(' and '.join(causal))}.")
    if result.attrs.get("permutations") == 0:
        console.print("For a chance level, add --permutations 199.")
    if full:
        parts = [name + part for name in names for part in _IN_FULL if name + part in result]
        cells = result[parts].to_dataframe(result[names[0]].dims)
        partners = ["y"] if "y" in cells and "layer" in result.dims else []
        console.print(_frame(cells[partners + parts]))


def _records(result: xarray.Dataset) -> list[dict]:
    """What a comparison recorded of each of its models."""
    if "models" in result.attrs:
        return json.loads(result.attrs["models"])
    sides = ({k[2:]: v for k, v in result.attrs.items() if k[:2] == f"{s}_"} for s in "xy")
    return list({own["model"]: own for own in sides if own}.values())


def _others(result: xarray.Dataset, name: str) -> xarray.Dataset:
    """Without each layer's score against itself, unless no other is left."""
    dims = [dim for dim in map(str, result[name].dims) if dim.startswith("x")]
    is_own = math.prod(result[dim] == result[f"y{dim[1:]}"] for dim in dims)
    others = result[name].where(is_own == 0)
    return result.assign({name: others}) if others.count() else result


def _best_matches(result: xarray.Dataset, name: str) -> tuple[str, Table]:
    best = summary(result, name)
    if not best["score"].count():
        return "No score is defined.", _frame(best)
    layer = best["score"].idxmax()
    top = best.loc[[layer]].iloc[0]
    sentence = f"The closest are {_text(layer)} and {_text(top['match'])}, at {top['score']:.2f}."
    if f"{name}_calibrated" in result:
        count = (best["calibrated"] > 0).sum()
        sentence = f"{count} of {len(best)} layers have a best match above chance. {sentence}"
    if f"{name}_summary_pvalue" in result:
        sentence += f" As the best of all, that has p = {result[f'{name}_summary_pvalue']:.3f}."
    return sentence, _frame(best.dropna(axis=1, how="all"))


def _changes(result: xarray.Dataset, name: str) -> str:
    """Of two models with the same layers, as after fine-tuning: the one that changed most."""
    scores = result[name]
    if scores.dims not in (("x", "y"), ("layer",)):
        return ""
    x, y = (scores.coords.get(side, scores[scores.dims[0]]).values.tolist() for side in "xy")
    if x != y and not (result.attrs.get("same_architecture") and len(x) == len(y)):
        return ""
    own = pandas.Series(np.diag(scores) if scores.ndim == 2 else scores.values, x).dropna()
    if len(own) < 2:
        return ""
    return (
        f"\nLayer by layer, {_text(own.idxmin())} changed most, with a score of {own.min():.2f}, "
        f"and {_text(own.idxmax())} least, with {own.max():.2f}."
    )


def _neighbours(scores: xarray.DataArray) -> str:
    """Of one model: the two layers in a row that are most alike, and the two that are least."""
    if scores.dims != ("x", "y"):
        return ""
    pairs = (f"{_text(a)} and {_text(b)}" for a, b in itertools.pairwise(scores["x"].values))
    own = pandas.Series(np.diag(scores, 1), list(pairs)).dropna()
    if len(own) < 2:
        return ""
    return (
        f"\nThe most alike neighbours are {own.idxmax()}, at {own.max():.2f}, and the least alike "
        f"are {own.idxmin()}, at {own.min():.2f}."
    )


def _between_models(result: xarray.Dataset, name: str) -> tuple[str, Table]:
    scores = result[f"{name}_models"]
    names = list(map(_text, scores["x_model"].values))
    others = np.where(np.eye(len(names)), 0, scores.fillna(0))
    a, b = np.unravel_index(others.argmax(), others.shape)
    sentence = f"The closest models are {names[a]} and {names[b]}, at {others[a, b]:.2f}"
    sentence = sentence if others[a, b] else "No two models are alike"
    # Models have long names, so the columns go by the numbers of the rows.
    table = _table("model", *range(1, len(names) + 1))
    for number, (model, row) in enumerate(zip(names, scores.values, strict=True), 1):
        table.add_row(f"{number} {model}", *map("{:.2f}".format, row))
    scale = ", on a scale where 0 is chance" * (f"{name}_calibrated" in result)
    return f"{sentence}{scale}.", table


def _against(result: xarray.Dataset, name: str) -> tuple[str, Table]:
    dim, against = result[name].dims[0], result.attrs["against"]
    others = result.sel({dim: result[dim].astype(str) != against})
    scores, sentence = others[name].to_series().dropna(), f"Against {_text(against)}"
    if len(scores):
        model, layer = map(_text, scores.idxmin())
        sentence += f", {layer} of {model} differs most, with a score of {scores.min():.2f}"
    if (is_above := others.get(f"{name}_above_chance")) is not None:
        count = f"{int(is_above.sum())} of {is_above.size}"
        sentence += f". {count} layers of the other models are above chance"
    return f"{sentence}.", _frame(result[name].to_pandas())


def _say_why_cka_differs(result: xarray.Dataset) -> None:
    hidden = result["DCKA_above_chance"] & ~result["CKA_above_chance"]
    if count := int(hidden.sum()):
        chance = float(result["CKA_chance_high"].where(hidden).median())
        _console().print(
            f"CKA is at chance in {count} of {hidden.size} cells where dCKA is not: with one model "
            f"untrained, CKA reaches about {chance:.2f} there, as both mirror the inputs."
        )


def save(result: xarray.Dataset, out: Path) -> None:
    if out.suffix.lower() != ".csv":
        io.save(result, out)
        return
    # Each row, which is two layers, also gets the score of their two models.
    owners = {f"{s}_model": result[f"model_of_{s}"] for s in "xy" if f"model_of_{s}" in result}
    names = json.loads(result.attrs["measures"])
    variants = {f"{name}_variant": result[name].attrs["title"] for name in names}
    io.save(result.sel(owners).drop_vars(owners).assign(variants), out)
    if "data" in result.attrs:
        with replacing(beside(out)) as path:
            path.write_text(json.dumps(result.attrs, indent=1), encoding="utf-8")


def beside(out: Path) -> Path:
    """CSV has no place for the choices that a comparison of models records."""
    return out.with_name(f"{out.name}.json")


def draw(result: xarray.Dataset, path: Path) -> None:
    with drawing(path) as plot:
        is_all_pairs = "models" in result.attrs and "against" not in result.attrs
        (plot.models if is_all_pairs else plot.comparison)(result)


def ruled_layers(result: xarray.Dataset) -> list[str]:
    """The layers of models that lie almost along one direction, each with its model."""
    found = []
    for side in "xy":
        shares = result[f"{side}_top_share"]
        model = shares.coords.get(f"{side}_model", result.attrs.get(f"{side}_model", ""))
        labels = xarray.apply_ufunc("{} {}".format, model, shares[side], vectorize=True)
        found += labels.transpose(*shares.dims).values[shares > LARGE_TOP_SHARE].tolist()
    return [label.strip() for label in found]


def warn_ruled(layers: list[str]) -> None:
    if names := ", ".join(dict.fromkeys(layers)):
        warnings.warn(
            f"one direction holds over {LARGE_TOP_SHARE:.0%} of {names}, so a score says little "
            "about the rest. You can standardise the features, remove more --directions, or pass "
            "what it may stand for, such as sentence length, as further --inputs.",
            stacklevel=1,
        )


def diagnoses(found: list[Diagnosed], out: Path | None) -> None:
    if not found:
        return
    rows = {(name, title): _fields(diagnosis) for name, title, diagnosis in found}
    frame = pandas.DataFrame.from_dict(rows, "index").rename_axis(["layer", "measure"])
    _console().print(_frame(frame))
    warn_ruled([name for name, _, d in found if d.top_share > LARGE_TOP_SHARE])
    if out:
        io.save(frame.to_xarray(), out)


def shapes(layers: Mapping[str, np.ndarray]) -> None:
    table = _table("layer", "shape")
    for name, layer in layers.items():
        table.add_row(_text(name), " × ".join(map(str, layer.shape)))
    _console().print(table)


@contextlib.contextmanager
def drawing(path: Path) -> Iterator[ModuleType]:
    import matplotlib.pyplot as plt

    from jdsim import plot

    plt.switch_backend("agg")
    yield plot
    with replacing(path) as partial_file:
        plt.savefig(partial_file, format=path.suffix[1:], dpi=150)
    plt.close()


def _fields(d: Diagnosis) -> dict[str, float]:
    slopes = {f"slope_{i}": slope for i, slope in enumerate(d.slopes, 1) if len(d.slopes) > 1}
    fields = {
        "alpha": d.alpha,
        **slopes,
        "r2": d.r2,
        "cubic_r2": d.polynomial_r2[-1],
        "bic_degree": np.nan if np.isnan(d.bic).any() else 1 + np.argmin(d.bic),
        "kept": d.kept,
        "dropped_mass": d.dropped_mass,
        "top_share": d.top_share,
        "durbin_watson": d.durbin_watson,
    }
    return {name: float(value) for name, value in fields.items()}


def _console() -> Console:
    # Names are the user's text, never markup, and are never cut short.
    return Console(markup=False, emoji=False, highlight=False, width=_UNLIMITED_WIDTH)


def _table(*headers: object) -> Table:
    return Table(*map(_text, headers), box=box.SIMPLE_HEAD, pad_edge=False)


def _frame(frame: pandas.DataFrame) -> Table:
    table = _table(*frame.index.names, *frame.columns)
    for label, *values in frame.itertuples():
        labels = label if frame.index.nlevels > 1 else [label]
        cells = (f"{v:.4f}" if isinstance(v, float | np.floating) else _text(v) for v in values)
        table.add_row(*map(_text, labels), *cells)
    return table


def _text(name: object) -> str:
    text = " ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    return text if text.isprintable() else repr(text)
