"""Give each layer of a model, or of one of its untrained copies, its confounders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jdsim.capturing.baseline import gram_factor
from jdsim.comparing.loading import Model
from jdsim.comparing.passes import Capture, Passes
from jdsim.core.arguments import as_matrix, width, working_dtype
from jdsim.core.confounders import Confounders
from jdsim.core.sources import Source, placeholder
from jdsim.linalg.forms import Factor
from jdsim.linalg.normalize import unit_centered
from jdsim.linalg.subspaces import without
from jdsim.measures.cka import CKA
from jdsim.measures.deconfounded import Deconfounded

Confounder = Literal["baseline", "inputs", "previous"]


class Architecture:
    """Untrained copies, of which the first `networks` make the baseline."""

    def __init__(self, copies: Sequence[Capture], networks: int, passes: Passes) -> None:
        self.copies, self._networks, self._passes = copies, networks, passes
        self._factor, self.baseline = cache(self._gram_factor), cache(self._baseline)

    def _baseline(self, left_out: int | None) -> list[Source]:
        """Each layer's baseline without that copy: the others' factors side by side."""

        def of_layer(layers: tuple[Source, ...]) -> Source:
            like = layers[0].preview
            n, columns = len(like), min(len(like), width(like))

            def read() -> Float[np.ndarray, "n columns"]:
                # Zeros hold the place of the missing copy, so that all draws share their programs.
                factors = np.zeros((n, len(layers), columns), working_dtype(like))
                for number in set(range(len(layers))) - {left_out}:
                    factors[:, number] = self._factor(layers[number]).read()
                return factors.reshape(n, -1)

            preview = placeholder((n, len(layers) * columns), working_dtype(like))
            return Source(f"the baseline of {layers[0].name}", read, preview)

        each = (copy.layers.values() for copy in self.copies[: self._networks])
        return list(map(of_layer, zip(*each, strict=True)))

    def _gram_factor(self, layer: Source) -> Source:
        return self._passes.hold(layer.name, gram_factor(layer.read(), layer.name))


@dataclass(frozen=True)
class Confounding:
    """What is removed from the layers of one model and of its copies."""

    confounder: Confounder
    architecture: Architecture
    # For a model of pooled images beside other models, as the measure itself then removes none.
    directions: int

    def of(
        self, capture: Capture, further: Sequence[Source], left_out: int | None
    ) -> list[tuple[Source, ...]]:
        """Each layer of the capture, followed by its confounders."""
        layers = list(capture.layers.values())
        if self.confounder == "baseline":
            own: list[Any] = self.architecture.baseline(left_out)
        elif self.confounder == "inputs":
            own = [capture.inputs] * len(layers)
        else:
            own = [capture.inputs, *layers[:-1]]
        each = [(*pair, *further) for pair in zip(layers, own, strict=True)]
        return (
            [_less_directions(self.directions, *one) for one in each] if self.directions else each
        )


def confounding(
    copies: Mapping[Model, Sequence[Capture]],
    networks: int,
    passes: Passes,
    confounder: Confounder,
    image_directions: int,
) -> dict[Model, Confounding]:
    """Models that have the same list of copies share their baselines."""
    shared = {id(own): Architecture(own, networks, passes) for own in copies.values()}
    return {
        model: Confounding(confounder, shared[id(own)], image_directions * model.is_pooled_images)
        for model, own in copies.items()
    }


def _less_directions(count: int, layer: Source, *confounders: Source) -> tuple[Source, ...]:
    """The layer and its confounders, as `Deconfounded(directions=count)` would see them."""

    @cache
    def directions() -> Float[Array, "n count"]:
        inputs = Confounders(*(one.read() for one in confounders))
        prepared: Any = Deconfounded(CKA(), directions=count).prepare_inputs(inputs)
        return prepared.content.directions

    def read(source: Source) -> Float[np.ndarray, "n p"]:
        return np.asarray(_projected(source.read(), directions()))

    def projected(source: Source) -> Source:
        like = source.preview
        preview = placeholder((len(like), width(like)), working_dtype(like))
        return Source(source.name, partial(read, source), preview)

    return tuple(map(projected, (layer, *confounders)))


@jax.jit
def _projected(x: Float[Array, "n ..."], directions: Float[Array, "n r"]) -> Float[Array, "n p"]:
    features, finite = unit_centered(as_matrix(x))
    return jnp.where(finite, without(Factor(features), directions).left, jnp.nan)  # type: ignore[union-attr]
