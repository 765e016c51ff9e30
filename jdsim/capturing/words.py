"""Number each token by its word, from 1, with 0 for a token of no word.

A word is what stands between spaces. A tokenizer's own words would not do: GPT-2 makes two of
"don't", and BERT three.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

# How SentencePiece and byte-level tokenizers write spaces, tabs and line breaks.
_SPACES = "▁Ġĉč Ċ\t\r\n"


def words_of_text(text: str, offsets: Sequence[tuple[int, int]]) -> list[int]:
    """From each token's span of characters, which is empty for a special token."""
    starts = [word.start() for word in re.finditer(r"\S+", text)]
    last_characters = (a + len(text[a:b].rstrip()) - 1 for a, b in offsets)
    numbers = np.searchsorted(starts, list(last_characters), "right").tolist()
    return [n if text[a:b].strip() else 0 for n, (a, b) in zip(numbers, offsets, strict=True)]


def words_of_encoding(encoding: Any) -> list[int]:
    """From an encoding of the `tokenizers` library, which has the spans but not the text."""
    numbers, count, is_new, last_word, last_end = [], 0, True, None, 0
    tokens = zip(encoding.tokens, encoding.word_ids, encoding.offsets, strict=True)
    for token, word, (start, end) in tokens:
        if word is None or not token.strip(_SPACES):
            numbers.append(0)
            is_new = True
            continue
        count += is_new or token[0] in _SPACES or (word != last_word and start != last_end)
        numbers.append(count)
        is_new, last_word, last_end = token[-1] in _SPACES, word, end
    return numbers
