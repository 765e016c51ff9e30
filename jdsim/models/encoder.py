"""A text encoder of the BERT family (Devlin et al. 2019), RoBERTa and XLM-RoBERTa included."""

import json

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jdsim.core.arguments import check_choice
from jdsim.models.location import Location, fetch
from jdsim.models.weights import Checkpoint

Tokens = Float[Array, "n tokens width"]

_CONFIG_NAMES = {
    "vocabulary": "vocab_size",
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "positions": "max_position_embeddings",
    "segments": "type_vocab_size",
    "epsilon": "layer_norm_eps",
    "dropout": "hidden_dropout_prob",
}
_EMBEDDING_NAMES = {
    "words": "word_embeddings",
    "positions": "position_embeddings",
    "segments": "token_type_embeddings",
    "norm": "LayerNorm",
}
_LAYER_NAMES = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mix": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "output_norm": "output.LayerNorm",
}


def _norm(width: int, epsilon: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance cancels badly on these models' few huge features.
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


class TokenEmbeddings(nnx.Module):
    def __init__(
        self, sizes: tuple[int, int, int], width: int, epsilon: float, first: int, rngs: nnx.Rngs
    ) -> None:
        self.words, self.positions, self.segments = (nnx.Embed(s, width, rngs=rngs) for s in sizes)
        self.norm, self.first = _norm(width, epsilon, rngs), first

    def __call__(self, ids: Int[Array, "n tokens"], mask: Bool[Array, "n tokens"]) -> Tokens:
        if ids.shape[1] > (limit := self.positions.num_embeddings - self.first):
            raise ValueError(f"ids has {ids.shape[1]} tokens a row, but the model takes {limit}.")
        positions = jnp.maximum(mask.cumsum(1) - 1 + self.first, 0)
        segments = self.segments(jnp.zeros_like(ids))
        return self.norm(self.words(ids) + segments + self.positions(positions))


class Layer(nnx.Module):
    def __init__(
        self, width: int, heads: int, mlp_width: int, epsilon: float, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.heads = heads
        self.query, self.key, self.value, self.mix = (
            nnx.Linear(width, width, rngs=rngs) for _ in range(4)
        )
        self.expand = nnx.Linear(width, mlp_width, rngs=rngs)
        self.contract = nnx.Linear(mlp_width, width, rngs=rngs)
        self.attention_norm, self.output_norm = (_norm(width, epsilon, rngs) for _ in range(2))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, h: Tokens, mask: Bool[Array, "n tokens"]) -> Tokens:
        query, key, value = (
            project(h).reshape(*mask.shape, self.heads, -1)
            for project in (self.query, self.key, self.value)
        )
        attended = nnx.dot_product_attention(query, key, value, mask=mask[:, None, None, :])
        h = self.attention_norm(h + self.dropout(self.mix(attended.reshape(h.shape))))
        update = self.contract(nnx.gelu(self.expand(h), approximate=False))
        return self.output_norm(h + self.dropout(update))


class Encoder(nnx.Module):
    """Token ids to hidden states, through the layers `embeddings`, `layer1`, `layer2`, and so on.

    It takes what `Tokenizer` gives: `model(ids, mask)`. A new model is in training mode, in which
    hidden states get dropout and attention weights get none.

    Args:
        vocabulary, positions, segments: The rows of the three embedding tables.
        width, depth, heads, mlp_width: The sizes of the transformer.
        first_position: The first token's row of the position table, which is 2 for RoBERTa.

    >>> model = models.Encoder(50, width=8, depth=2, heads=2, mlp_width=16, rngs=nnx.Rngs(0))
    >>> model(np.ones((3, 5), int)).shape
    (3, 5, 8)
    """

    def __init__(
        self,
        vocabulary: int,
        *,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        mlp_width: int = 3072,
        positions: int = 512,
        segments: int = 1,
        first_position: int = 0,
        epsilon: float = 1e-12,
        dropout: float = 0.1,
        rngs: nnx.Rngs,
    ) -> None:
        self.depth, self.width = depth, width
        sizes = vocabulary, positions, segments
        self.embeddings = TokenEmbeddings(sizes, width, epsilon, first_position, rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        for i in range(1, depth + 1):
            setattr(self, f"layer{i}", Layer(width, heads, mlp_width, epsilon, dropout, rngs))

    def __call__(
        self, ids: Int[Array, "n tokens"], mask: Bool[Array, "n tokens"] | None = None
    ) -> Tokens:
        mask = jnp.ones(ids.shape, bool) if mask is None else jnp.asarray(mask, bool)
        h = self.dropout(self.embeddings(ids, mask))
        for i in range(1, self.depth + 1):
            h = getattr(self, f"layer{i}")(h, mask)
        return h

    @classmethod
    def pretrained(
        cls, source: Location = "FacebookAI/xlm-roberta-base", *, rngs: nnx.Rngs | None = None
    ) -> "Encoder":
        """A published model in evaluation mode, without its pooler or its heads.

        Args:
            source: A name on the Hugging Face Hub, or a folder with `config.json` and
                `model.safetensors`, of a BERT, RoBERTa or XLM-RoBERTa model.
            rngs: For dropout, if the model is to be trained. By default the seed is 0.
        """
        options, checkpoint = _read_config(source), Checkpoint(source)
        model = nnx.eval_shape(lambda: cls(**options, rngs=nnx.Rngs(0)))
        # A model that was saved with a head has its own name in front.
        tops = {name.split(".")[0] for name in checkpoint.unread}
        prefix = next((f"{top}." for top in ("bert", "roberta") if top in tops), "")
        for ours, theirs in _EMBEDDING_NAMES.items():
            checkpoint.fill(getattr(model.embeddings, ours), f"{prefix}embeddings.{theirs}")
        layers = [getattr(model, f"layer{i + 1}") for i in range(model.depth)]
        for i, layer in enumerate(layers):
            for ours, theirs in _LAYER_NAMES.items():
                checkpoint.fill(getattr(layer, ours), f"{prefix}encoder.layer.{i}.{theirs}")
        rngs = nnx.Rngs(0) if rngs is None else rngs
        for module in (model, *layers):
            module.dropout = nnx.Dropout(options["dropout"], rngs=rngs)
        model.eval()
        return model


def _read_config(source: Location) -> dict:
    path = fetch(source, "config.json")
    try:
        config = json.loads(path.read_bytes())
        check_choice("model_type", config["model_type"], ["bert", "roberta", "xlm-roberta"])
        for name, known in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
            check_choice(name, config.get(name, known), [known])
        first = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
        return {ours: config[key] for ours, key in _CONFIG_NAMES.items()} | {
            "first_position": first
        }
    except KeyError as error:
        raise ValueError(f"{path} has no {error}.") from None
    except ValueError as error:
        raise ValueError(f"{path} does not describe a model that Encoder runs: {error}") from None
