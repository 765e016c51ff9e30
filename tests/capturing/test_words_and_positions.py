"""Rows for words and for the cells of a grid, against NumPy on the unpooled layers."""

from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from cases import assert_close, equations, gaussian
from flax import nnx
from tokenizers import pre_tokenizers, processors, trainers

from jdsim import capture

SENTENCES = ["I don't  like e-mail, sir.", "Naïve cafés", "5 ok"]


class Table(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(300, 4, rngs=nnx.Rngs(0))

    def __call__(self, input_ids):
        return self.embed(input_ids)


class Encoded(UserDict):
    """Like the output of a transformers tokenizer."""

    def __init__(self, encodings):
        super().__init__(input_ids=np.array([one.ids for one in encodings]))
        self.encodings = encodings


@pytest.mark.parametrize(
    ("splitter", "space"),
    [
        (pre_tokenizers.BertPreTokenizer(), ""),
        (pre_tokenizers.ByteLevel(add_prefix_space=False), " "),
        (pre_tokenizers.Metaspace(split=False), ""),
    ],
)
def test_every_tokenizer_gives_the_words_between_spaces(splitter, space):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitter
    words = [word for sentence in SENTENCES for word in sentence.split()]
    trainer = trainers.BpeTrainer(vocab_size=36, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([space + word for word in words], trainer)
    model, wanted = Table(), []
    for sentence in SENTENCES:
        for place, word in enumerate(sentence.split()):
            alone = tokenizer.encode((space if place else "") + word)
            ids = [i for i, token in zip(alone.ids, alone.tokens, strict=True) if token not in "Ġ▁"]
            wanted.append(np.asarray(model.embed.embedding[...])[ids].mean(0))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.enable_padding(length=32, direction="left")
    given = Encoded(tokenizer.encode_batch(SENTENCES))
    for data in (given, iter([given])):
        assert_close(capture(model, data, pool="words")["embed"], wanted, 1e-6)


def test_words_from_a_mask():
    model, ids = Table(), np.arange(8).reshape(2, 4)
    table = np.asarray(model.embed.embedding[...])
    words = np.array([[0, 1, 1, 2], [1, 3, 0, 0]])
    rows = capture(model, ids, pool="words", pool_mask=words, batch_size=1)["embed"]
    assert_close(rows, [table[1:3].mean(0), table[3], table[4], table[5]], 1e-6)
    for mask in (None, words > 0, words - 1):
        with pytest.raises(ValueError, match="each token's word"):
            capture(model, ids, pool="words", pool_mask=mask)
    with pytest.raises(ValueError, match="more than one word"):
        capture(model, ids, pool="words", pool_mask=words.clip(0, 1))


class Vit(nnx.Module):
    def __init__(self, name="cls_token"):
        self.patches = nnx.Conv(3, 4, (2, 2), 2, rngs=nnx.Rngs(0))
        self.block, self.name = nnx.Linear(4, 4, rngs=nnx.Rngs(1)), name
        setattr(self, name, nnx.Param(jnp.full((1, 2, 4), 9.0)))

    def __call__(self, images):
        patches = self.patches(images).reshape(len(images), -1, 4)
        extra = jnp.tile(getattr(self, self.name)[...], (len(images), 1, 1))
        return self.block(jnp.concatenate([extra, patches], 1))


IMAGES = gaussian(7, 6, 10, 3)


def test_maps_and_patch_tokens_share_a_grid():
    whole = capture(Vit(), IMAGES)
    maps = {"patches": whole["patches"], "block": whole["block"][:, 2:].reshape(7, 3, 5, 4)}
    cells = capture(Vit(), IMAGES, pool="positions", grid=(2, 6))
    means = capture(Vit(), IMAGES, pool="patches")
    for name, layer in maps.items():
        # On a grid of 6×30, both the positions and the cells are whole blocks.
        fine = np.float64(layer).repeat(2, 1).repeat(6, 2).reshape(7, 2, 3, 6, 5, 4)
        assert_close(cells[name], fine.mean((2, 4)).reshape(-1, 4), 1e-5)
        assert_close(means[name], fine.mean((1, 2, 3, 4)), 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("summary", {"pool": "patches"}, "which of the 17 tokens of block"),
        ("cls_token", {"pool": "positions"}, "needs a grid"),
        ("cls_token", {"pool": "positions", "grid": (2,)}, r"positions of shape \(3, 5\)"),
        ("cls_token", {"pool": "mean", "grid": (2, 2)}, "grid is for"),
    ],
)
def test_mistakes(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        capture(Vit(name), IMAGES, **options)


def test_products_keep_float32_unless_asked():
    def precisions():
        jaxpr = jax.make_jaxpr(lambda x: capture(Vit(), x))(IMAGES).jaxpr
        return {e.params["precision"] for e in equations(jaxpr) if "precision" in e.params}

    assert precisions() == {(jax.lax.Precision.HIGHEST,) * 2}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions() == {(jax.lax.Precision.HIGH,) * 2}
