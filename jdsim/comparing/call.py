"""The arguments of one call of `compare`: check them, sort them by model, and record them."""

import json
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

from jdsim.capturing.capture import OPTIONS
from jdsim.capturing.loader_items import check_not_shuffled
from jdsim.capturing.random_copies import untrained
from jdsim.comparing.baselines import Confounder
from jdsim.comparing.loading import Model
from jdsim.comparing.passes import Capture, versions
from jdsim.comparing.results import Side
from jdsim.comparing.user_data import UserData
from jdsim.core.arguments import check_choice, check_count, check_fits, check_flags, width
from jdsim.core.checks import check_measure
from jdsim.core.confounders import map_named, members_of
from jdsim.core.draws import check_draws, check_level, check_permutations, check_resamples
from jdsim.core.engine import check_precision
from jdsim.core.measure import Measure
from jdsim.core.options import name_of
from jdsim.core.sources import in_memory
from jdsim.measures.cka import CKA
from jdsim.measures.deconfounded import Deconfounded

Layers = str | type | Iterable[str | type] | None

NETWORKS, _MIN_NETWORKS = 4, 3
_MIN_ROWS = 10
# Pooled image features have a few strong directions, which make chance wide unless they go.
_IMAGE_DIRECTIONS = 5
_CONFOUNDER_NAMES = {
    "baseline": "untrained baseline",
    "inputs": "inputs as confounder",
    "previous": "previous layer as confounder",
}


class Call(SimpleNamespace):
    """Each argument is an attribute.

    Attributes:
        models: In order. Two that are alike in all that decides a pass are one.
        copies: How many untrained copies make the baseline or the null, beside those of `null`.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._is_many = isinstance(self.a, Mapping)
        self._check()
        self._titled = _titled(self.measures, self.directions)
        self._deconfounds = any(measure.deconfounded for measure in self._titled.values())
        self._has_baseline = self._deconfounds and self.confounder == "baseline"
        self.copies = self.networks * (self._has_baseline or (self.chance and not self.null))
        self._examples = self._read_examples()
        self._check_all_used()
        self.models = self._many() if self._is_many else self._two()

    def _check(self) -> None:
        for name in ("b", "layers_y", "inputs_y", "data_y", "column_y"):
            if self._is_many and getattr(self, name) is not None:
                raise ValueError(
                    f"{name} is for a second model, but a is a mapping of all the models."
                )
        if self.against is not None:
            _check_key("against", self.against, self.a if self._is_many else {})
        if self.data is None:
            raise TypeError("compare needs data: a path, an array, a list of examples or a loader.")
        if not (self.pool_mask is None or self.pool_mask is False or callable(self.pool_mask)):
            raise TypeError("pool_mask must be False, or a function of a batch's arguments.")
        check_choice("confounder", self.confounder, get_args(Confounder))
        check_flags(chance=self.chance, same_architecture=self.same_architecture)
        check_precision(self.precision)
        check_draws("networks", self.networks, _MIN_NETWORKS, "to show the spread of chance")
        check_level(self.level)
        if self.image_size is not None:
            check_count("image_size", self.image_size)
        if self.null is not None:
            check_permutations(self.null, self.level, "null")
        if self.resamples is not None:
            check_resamples(self.resamples)
        takes_pairs = not self._is_many
        if not (self.match is None or (takes_pairs and isinstance(self.match, Mapping))):
            other = ", or a mapping of layers" * takes_pairs
            check_choice("match", self.match, ["layer", "depth"], other)

    def _read_examples(self) -> tuple[UserData, UserData]:
        if self.inputs is not None or self.inputs_y is not None:
            check_not_shuffled(self.data)
        x = y = UserData(self.data, self.rows, self.batch_size, self.column, self.seed)
        if self.data_y is not None or self.column_y is not None:
            if self.same_architecture:
                raise ValueError("with same_architecture, both models need the same examples.")
            y = x.paired(self.data_y, self.rows, self.column_y, self.column)
        if x.count < _MIN_ROWS:
            raise ValueError(f"{x.description} gives {x.count} examples. Use {_MIN_ROWS} or more.")
        return x, y

    def _check_all_used(self) -> None:
        loaders = [examples.is_loader for examples in self._examples]
        if not self.chance:
            _refuse("with chance=False", null=self.null)
        if not self.copies:
            _refuse("where no copy is in a baseline", networks=self.networks != NETWORKS)
        if not (self.copies or self.null):
            _refuse("where no copy runs", randomize=self.randomize is not untrained)
        if not self._deconfounds:
            given = {name: getattr(self, name) is not None for name in ("inputs", "inputs_y")}
            _refuse("on plain measures", confounder=self.confounder != "baseline", **given)
        if all(loaders):
            _refuse("on a loader, which has its own batches", batch_size=self.batch_size)
        if not any(loaders) or callable(self.preprocess):
            _refuse("unless a model takes a loader's batches directly", batch_args=self.batch_args)
        if not any(examples.has_images for examples in self._examples):
            _refuse("without images to resize", image_size=self.image_size)

    def _model(self, name: Hashable, get: Callable, side: int, layers: Layers, **own: Any) -> Model:
        # The examples are cut into batches before a model is captured.
        shared = vars(self).keys() & OPTIONS.keys() - {"batch_size", "batch_args"}
        options = {option: getattr(self, option) for option in shared} | {"layers": layers}
        own |= {option: getattr(self, option) for option in ("batch_args", "image_size", "device")}
        return Model(name, get, self._examples[side], options, **own)

    def _two(self) -> list[Model]:
        a, b, (data, data_y) = self.a, self.a if self.b is None else self.b, self._examples
        is_pair = isinstance(self.preprocess, Sequence)
        functions = self.preprocess if is_pair else [self.preprocess] * 2
        if len(functions) != 2 or any(
            isinstance(one, Mapping) for one in (*functions, self.layers)
        ):
            raise ValueError(
                "for two models, preprocess is one function or a pair, and the layers go in layers "
                "and layers_y. Mappings by name are for a mapping of models."
            )

        def model(given: Any, side: int, layers: Layers, **own: Any) -> Model:
            name = str(given) if isinstance(given, str | os.PathLike) else type(given).__name__
            if a is b and data.description != data_y.description:
                name += f" on {Path(self._examples[side].description).name}"
            return self._model(name, lambda: given, side, layers, preprocess=functions[side], **own)

        layers, layers_y = _listed(self.layers), _listed(self.layers_y)
        first, is_fed_alike = model(a, 0, layers), functions[0] is functions[1] and data is data_y
        if a is b and layers_y in (None, layers) and is_fed_alike:
            return [first]
        return [first, model(b, 1, layers_y, other_layers=layers)]

    def _many(self) -> list[Model]:
        """The mapping may load a model only when it is asked for it."""
        models = self.a
        if len(set(map(str, models))) < max(2, len(models)):
            raise ValueError(
                f"compare needs two or more models, named apart, but got {list(models)}."
            )
        if isinstance(self.preprocess, Sequence):
            raise ValueError("for a mapping of models, preprocess is one function or a mapping.")

        def by_name(argument: str, convert: Callable = lambda value: value) -> dict:
            if not isinstance(given := getattr(self, argument), Mapping):
                return dict.fromkeys(models, convert(given))
            for name in given:
                _check_key(f"a key of {argument}", name, models)
            return {name: convert(given.get(name)) for name in models}

        layers, functions = by_name("layers", _listed), by_name("preprocess")
        return [
            self._model(k, partial(models.__getitem__, k), 0, layers[k], preprocess=functions[k])
            for k in models
        ]

    # The rest needs the models to have run.

    def check_captures(self, trained: Mapping[Model, Capture], budget: float) -> None:
        if not any(model.is_torch for model in trained):
            _refuse("without a PyTorch model", device=self.device)
        previews = [one.preview for capture in trained.values() for one in capture.layers.values()]
        n, columns = len(previews[0]), self.copies * self._has_baseline * max(map(width, previews))
        # A baseline that is an n×n matrix takes about ten of those to remove.
        check_fits("compare", n, 10 * 4 * n * min(n, columns), budget, "fewer rows", "memory")

    def sides(self, trained: Mapping[Model, Capture]) -> tuple[Side, Side]:
        """Those along `x` and along `y`, which are one object if they are the same."""

        def side(models: list[Model], inputs: str) -> Side:
            on_rows = partial(self._examples[0].for_rows, groups=trained[models[0]].groups)
            further = members_of(map_named(on_rows, getattr(self, inputs), inputs))
            return Side({m: trained[m] for m in models}, [in_memory(inputs, z) for z in further])

        x = side(self.models if self._is_many else self.models[:1], "inputs")
        if self.against is not None:
            return x, side([one for one in self.models if one.name == self.against], "inputs")
        if self.inputs_y is not None:
            return x, side(self.models[-1:], "inputs_y")
        return x, x if len(x.models) == len(self.models) else side(self.models[-1:], "inputs")

    def measures_and_directions(self) -> tuple[dict[str, Measure], int]:
        """The measures by name, and the directions that only the image models lose beside those."""
        are_images = [model.is_pooled_images for model in self.models]
        if self.measures is not None or self.directions is not None or not any(are_images):
            return self._titled, 0
        if all(are_images):
            return _titled(None, _IMAGE_DIRECTIONS), 0
        return self._titled, _IMAGE_DIRECTIONS

    def confounder_in_words(self) -> str:
        words = _CONFOUNDER_NAMES[self.confounder]
        if self.inputs is not None or self.inputs_y is not None:
            words += " and further confounders"
        count = self.measures_and_directions()[1]
        return words + f", {count} directions removed from images" * (count > 0)

    @property
    def attrs(self) -> dict[str, Any]:
        """Every choice and version, in types that netCDF holds."""
        each, (examples, examples_y) = [model.attrs for model in self.models], self._examples
        if self._is_many:
            models = {"models": json.dumps(each)}
        else:
            models = {f"{s}_{k}": v for s, i in (("x", 0), ("y", -1)) for k, v in each[i].items()}
        if self.against is not None:
            models |= dict.fromkeys(["against", "y_model"], str(self.against))
        drawn = dict.fromkeys(own["copies_drawn"] for own in each if "copies_drawn" in own)
        return {
            **models,
            **{name: getattr(self, name) for name in ("pool", "confounder", "seed", "precision")},
            **{name: json.dumps(getattr(self, name)) for name in ("grid", "axes")},
            **{
                k: int(getattr(self, k) or 0)
                for k in ("same_architecture", "null", "resamples", "batch_size")
            },
            "data": examples.description,
            "data_y": examples_y.description,
            "n": examples.count,
            "available": examples.available,
            "standardize": min(own["standardize"] for own in each),
            "further_confounders": len(members_of(self.inputs)),
            "networks": self.copies,
            "copies_drawn": ", and ".join(drawn),
            **versions(),
        }


def _titled(measures: Any, directions: int | None) -> dict[str, Measure]:
    if measures is None:
        # The examples are a sample, so these estimate the scores of the whole data.
        plain, count = CKA(debiased=True), 0 if directions is None else directions
        return {"DCKA": Deconfounded(plain, directions=count), "CKA": plain}
    if directions is not None:
        raise ValueError("directions is for the default measures. Give it to Deconfounded.")
    for measure in measures.values() if isinstance(measures, Mapping) else measures:
        check_measure(measure)
    titled = dict(measures) if isinstance(measures, Mapping) else {name_of(m): m for m in measures}
    if not titled or len(titled) < len(measures):
        raise ValueError("measures is empty, or has two of one name. Pass a mapping from titles.")
    return titled


def _refuse(where: str, **is_given: Any) -> None:
    """Options that would be ignored."""
    if name := next(filter(is_given.get, is_given), None):
        raise ValueError(f"{name} has no effect {where}. Leave it out.")


def _check_key(argument: str, key: Hashable, models: Mapping) -> None:
    if key not in list(models):
        choices = f"Choose from {list(models)}" if models else "Pass the models as a mapping"
        raise ValueError(f"{argument}={key!r} is not known. {choices}.")


def _listed(layers: Layers) -> list | None:
    return [layers] if isinstance(layers, str | type) else list(layers or []) or None
