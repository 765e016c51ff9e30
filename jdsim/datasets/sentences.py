"""The multilingual STS benchmark."""

import csv
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jdsim.core.arguments import check_choice
from jdsim.datasets.downloads import Folder, locate, reading

_STSB = "https://raw.githubusercontent.com/PhilipMay/stsb-multi-mt/30de0dec/data"
_LANGUAGES = ["de", "en", "es", "fr", "it", "ja", "nl", "pl", "pt", "ru", "zh"]


class SentencePairs(NamedTuple):
    """Two sentences a row, and how alike their meanings are, from 0 to 5."""

    first: list[str]
    second: list[str]
    scores: Float[np.ndarray, " n"]


def stsb(
    language: str, split: Literal["train", "dev", "test"] = "test", folder: Folder = None
) -> SentencePairs:
    """STS-B (Cer et al. 2017) as machine-translated by May (2021). Rows match across languages.

    Args:
        language: Such as `"en"`, `"es"`, `"pl"` or `"ru"`.
        folder: Holds files such as `stsb-en-test.csv`: UTF-8, with commas and no header. Without
            one, the file is downloaded.
    """
    check_choice("language", language, _LANGUAGES)
    check_choice("split", split, ["train", "dev", "test"])
    name = f"stsb-{language}-{split}.csv"
    path = locate(folder, name, f"{_STSB}/{name}")
    first, second, scores = [], [], []
    wanted = "UTF-8 CSV of sentence, sentence and score, with commas and no header"
    with reading(path, wanted), path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, strict=True)
        try:
            for a, b, score in (row for row in rows if "".join(row).strip()):
                if not 0 <= float(score) <= 5:
                    raise ValueError(f"the score {score} is not from 0 to 5")
                first.append(a)
                second.append(b)
                scores.append(float(score))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"near line {max(1, rows.line_num)}: {error}") from None
        if not scores:
            raise ValueError("it is empty")
    return SentencePairs(first, second, np.array(scores, np.float32))
