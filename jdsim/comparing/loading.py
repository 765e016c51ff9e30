"""Load one model of a comparison, and settle how the examples reach it and what is captured."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, get_args

import jax

from jdsim.capturing.batches import Batch, Remembered, replayed
from jdsim.capturing.capture import Capturer, capture
from jdsim.capturing.libraries import is_a, is_torch
from jdsim.capturing.pooling import SEVERAL_ROWS
from jdsim.capturing.repeated_blocks import matching, repeated_blocks, under_wrapper
from jdsim.comparing.model_kinds import is_causal, kind_named, kind_taken
from jdsim.comparing.user_data import BATCH_SIZE, Preprocess, UserData
from jdsim.core.arguments import check_choice

Pool = Literal["mean", "first", "last", "patches", "none", "tokens", "words", "positions"]

# The activations of so few images stay in a CPU's cache, which saves a fifth of a pass.
_IMAGES_ON_CPU = 8


@dataclass(eq=False)
class Model:
    """`get` gives a name, a folder or an object, which is held only while it runs.

    `options` are those of `capture`, and the other fields those of `compare`.

    Attributes:
        run: Captures the model, or a copy of it, on the examples. It is set by the first loading.
        kind: "images", "text" or "sound", where the examples or the model show it.
        config: That of a model by name.
        attrs: What a result records of the model.
    """

    name: Hashable
    get: Callable[[], Any]
    data: UserData
    options: Mapping[str, Any]
    _: KW_ONLY
    preprocess: Preprocess | None = None
    # For a model with no layers of its own: names, patterns and types, of which it takes those
    # that it has. Or else the layers of a model with its architecture.
    other_layers: list | None = None
    namesakes: Sequence[str] = ()
    batch_args: int | None = None
    image_size: int | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        self.pool: Pool = self.options.get("pool", "mean")
        check_choice("pool", self.pool, get_args(Pool))
        self.attrs: dict[str, Any] = {}

    @property
    def is_pooled_images(self) -> bool:
        return self.kind == "images" and self.pool not in ("none", *SEVERAL_ROWS)

    @contextlib.contextmanager
    def loaded(self) -> Iterator[Any]:
        network, published = self.get(), None
        with contextlib.ExitStack() as undo:
            if isinstance(network, str | os.PathLike):
                published = self._load(network)
                network = published.model
            elif is_torch(network) and self.device:
                undo.callback(network.to, _device_of(network))
                network.to(self.device)
            if not self.attrs:
                self._set_up(network, published)
            yield network

    def _load(self, source: str | os.PathLike) -> Any:
        try:
            from jdsim.comparing import published
        except ModuleNotFoundError as error:
            raise ValueError(
                f"running a published model needs {error.name}: install jdsim's extra [hub]."
            ) from None
        examples = self.data.examples
        if examples and not (self.preprocess and self.data.is_arguments):
            kind: str | None = examples.kind
        else:
            self._check_arguments()
            part = next(self.data.parts())
            arguments = self.preprocess(part) if self.preprocess else part
            kind = kind_named(arguments if isinstance(arguments, Mapping) else ())
        layers, size = self.options.get("layers"), self.image_size
        return published.load(source, kind, self.device, layers=layers, image_size=size)

    def _check_arguments(self) -> None:
        if not (self.preprocess or self.data.is_arguments):
            raise ValueError(
                f"{self.name} has no preprocessing of its own for such data. Pass preprocess=, a "
                "function from a list of examples to the model's arguments."
            )

    def _set_up(self, network: Any, published: Any) -> None:
        options, examples = dict(self.options), self.data.examples
        own_mask = options.pop("pool_mask", None)
        options |= {"pool": None if self.pool == "none" else self.pool}
        options |= {"pool_mask": False if own_mask is False else None}
        self.config = published and published.config
        self.kind: str | None

        if published and examples and not self.preprocess:
            feed = published.feed(examples, self.pool, own_mask)
            is_small = examples.kind == "images" and _device_of(network) == "cpu"
            size = self.data.batch_size or (_IMAGES_ON_CPU if is_small else BATCH_SIZE)
            batches = Remembered(partial(feed.batches, size))
            options |= {"order": feed.order} | ({} if options["pool"] else {"pool": feed.unpooled})
            self.kind, preprocessing = examples.kind, " ".join(feed.description.split())
        else:
            made = self._own_batches(network, options["pool"], own_mask)
            batches = replayed(made)
            is_decoded = examples and not self.data.is_arguments
            self.kind = examples.kind if examples and is_decoded else kind_taken(network, made[0])
            preprocessing = getattr(self.preprocess or "", "__qualname__", "as given")

        named = options.get("layers") or matching(network, self.other_layers or [])
        blocks = named or under_wrapper(network, self.namesakes) or repeated_blocks(network)
        if not blocks and is_a(network, "flax.linen"):
            blocks = _linen_lists(network, made[0])
        if published and not blocks:
            raise ValueError(f"found no repeated blocks in {self.name}. Name its layers.")
        options |= {"layers": blocks or ["*"], "main_output": not named}
        if options.get("standardize") is None:
            options["standardize"] = self.kind in ("text", "sound")
        # A causal model parks its attention on the first position, whose norm then dwarfs the rest.
        is_averaged = self.kind == "text" and self.pool in ("mean", "tokens") and own_mask is None
        options["skips_first"] = is_averaged and is_causal(network)

        self.run = Capturer(batches, **options)
        self.is_torch = is_torch(network)
        self.attrs = {
            "model": str(self.name),
            "preprocessing": preprocessing,
            "standardize": int(options["standardize"]),
            "first_position_left_out": int(options["skips_first"]),
            "device": _device_of(network),
        }

    def _own_batches(self, network: Any, pool: Any, pool_mask: Any) -> list[Batch]:
        """From the user's own arguments or preprocessing."""
        self._check_arguments()
        if self.image_size and self.data.has_images:
            raise ValueError(
                "image_size is for models by name, with their own preprocessing. Resize for "
                f"{self.name} in preprocess=."
            )
        return self.data.batches(network, self.preprocess, pool, pool_mask, self.batch_args)


def _linen_lists(network: Any, batch: Batch) -> list[str]:
    """The layers in such a `Sequential` belong to its parent, so only a pass shows it."""
    from flax import linen

    run = partial(capture, network, *batch.args, layers=linen.Sequential, **batch.kwargs)
    try:
        names = list(jax.eval_shape(run))
    except ValueError:  # It has none.
        return []
    return names if names[1:] else []


def _device_of(network: Any) -> str:
    if not is_torch(network):
        return jax.default_backend()
    return str(next((parameter.device for parameter in network.parameters()), "cpu"))
