"""What a model takes, as its library and its modules declare it."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax

from jdsim.capturing.batches import Batch, replayed
from jdsim.capturing.capture import Capturer
from jdsim.capturing.libraries import is_a, is_torch

# The kind of data in each argument of a transformers model.
KINDS = {
    "input_ids": "text",
    "pixel_values": "images",
    "grid_thw": "images",
    "input_values": "sound",
    "input_features": "sound",
}


def kind_named(arguments: Iterable[str]) -> str | None:
    return next((KINDS[name] for name in arguments if name in KINDS), None)


def kind_taken(network: Any, batch: Batch) -> str | None:
    """Text if it first looks its examples up in a table, and images if it convolves them in 2-D."""
    if kind := kind_named([*batch.kwargs, getattr(network, "main_input_name", "")]):
        return kind
    tables, convolutions = _module_types(network, "Embed"), _module_types(network, "Conv")
    looked_up, convolved = (_shapes(network, batch, types) for types in (tables, convolutions))
    has_maps = any(len(shape) == 4 for shape in convolved.values())
    if looked_up and has_maps:
        has_maps = next(iter(_shapes(network, batch, tables + convolutions))) in convolved
    return "images" if has_maps else "text" if looked_up else None


def main_input(batch: Batch) -> Any:
    """The pixels or features among a model's arguments: its only array of floats."""
    named = [value for name, value in batch.kwargs.items() if name in KINDS]
    arrays = [a for a in jax.tree.leaves(named or batch[:2]) if hasattr(a, "shape")]
    found = [a for a in arrays if "float" in str(a.dtype) and len(a.shape) > 1] or arrays
    if found[1:]:
        raise ValueError(
            f"this confounder needs the model's input, but it is given {len(found)} arrays. Use "
            "confounder='baseline', and pass what else is to be removed as inputs=."
        )
    return found[0]


def word_embeddings(network: Any) -> list:
    """The layers among which the first to run looks up the tokens."""
    if not is_a(network, "transformers", "PreTrainedModel"):
        return _module_types(network, "Embed")
    reader = network.get_encoder() if network.config.is_encoder_decoder else network
    return [name for name, m in network.named_modules() if m is reader.get_input_embeddings()]


def is_causal(network: Any) -> bool:
    """Whether it is, or wraps, a transformers model in which no token sees later ones."""
    modules = list(network.modules()) if is_torch(network) else []
    config = next((m.config for m in modules if is_a(m, "transformers", "PreTrainedModel")), None)
    if config is None or config.is_encoder_decoder:
        return False
    if declared := [module.is_causal for module in modules if hasattr(module, "is_causal")]:
        # CLIP makes its text tower causal only as it calls it.
        return any(declared) or config.model_type in ("clip", "clip_text_model")
    from transformers.models.auto import modeling_auto

    return (
        config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and getattr(config, "attn_type", None) != "bi"
    )


def _module_types(network: Any, flax_name: str) -> list[type]:
    """`Embed` or `Conv` in the model's library. Of PyTorch's, only those that the model has."""
    if not is_torch(network):
        from flax import linen, nnx

        return [getattr(nnx if is_a(network, "flax.nnx") else linen, flax_name)]
    names = {"Embed": ("Embedding", "EmbeddingBag"), "Conv": ("Conv2d",)}[flax_name]
    found = (type(m) for m in network.modules() if any(is_a(m, "torch.nn", n) for n in names))
    return list(dict.fromkeys(found))


def _shapes(network: Any, batch: Batch, types: list[type]) -> dict[str, tuple[int, ...]]:
    """Of the outputs that such modules give for each example, in the order in which they run."""
    # Capturing raises if there are none. Any other error comes again in the real pass.
    with contextlib.suppress(ValueError):
        run = Capturer(replayed([batch._replace(pool_mask=None)]), layers=types, progress=False)
        layers = run(network) if is_torch(network) else jax.eval_shape(lambda: run(network))
        return {name: layer.shape for name, layer in layers.items()}
    return {}
