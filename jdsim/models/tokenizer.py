"""Sentences to the arrays that `Encoder` takes."""

from collections.abc import Iterable

import numpy as np
import tokenizers
from jaxtyping import Bool, Int

from jdsim.core.arguments import check_count
from jdsim.models.location import Location, fetch


class Tokenizer:
    """A tokenizer of the `tokenizers` library that gives padded arrays.

    >>> import tokenizers
    >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "a": 1, "b": 2}))
    >>> words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    >>> ids, mask = models.Tokenizer(words)(["b a", "b"])
    >>> ids.tolist(), mask.tolist()
    ([[2, 1], [2, 0]], [[True, True], [True, False]])
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def pretrained(cls, source: Location = "FacebookAI/xlm-roberta-base") -> "Tokenizer":
        """From a name on the Hugging Face Hub, or a folder with a `tokenizer.json`."""
        path = fetch(source, "tokenizer.json")
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
        except Exception as error:  # The library raises no narrower kind.
            raise ValueError(f"{path} is cut off, or is not a tokenizer: {error}") from None

    def __call__(
        self, sentences: Iterable[str], *, max_length: int = 512
    ) -> tuple[Int[np.ndarray, "n tokens"], Bool[np.ndarray, "n tokens"]]:
        """Token ids, padded to the longest sentence or cut at `max_length`, and which are real."""
        if isinstance(sentences, str):
            raise TypeError("sentences is one string. Pass a list of them.")
        check_count("max_length", max_length)
        padding = (self._tokenizer.token_to_id(token) for token in ("<pad>", "[PAD]"))
        self._tokenizer.enable_padding(pad_id=next((i for i in padding if i is not None), 0))
        self._tokenizer.enable_truncation(max_length)
        encoded = self._tokenizer.encode_batch(list(sentences))
        ids = np.array([one.ids for one in encoded], np.int32)
        return ids, np.array([one.attention_mask for one in encoded], bool)
