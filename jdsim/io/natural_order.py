"""Sort names as people read them: block2 before block10, and noise_0.05 before noise_0.1."""

import re
from collections.abc import Iterable

_WHOLE = re.compile(r"(\d+)")
# After a letter or among further dots, as in layer1.10, a dot separates two whole numbers.
_NUMBER = re.compile(
    r"((?:(?<![A-Za-z.\d])\d+|(?<![.\d])0)(?:\.\d+(?!\.?\d))?(?:e-\d+)?(?!\d)|\d+)"
)
_TENS = re.compile(r"\.[1-9]\d*0(?!\d)")
_LEADING_ZERO = re.compile(r"\d\.0\d")


def natural(names: Iterable[str]) -> list[str]:
    names = list(names)
    # block_1.10 is the tenth part of a block, unless other names show that these are decimals.
    are_parts = any(map(_TENS.search, names)) and not any(map(_LEADING_ZERO.search, names))
    pattern, number = (_WHOLE, int) if are_parts else (_NUMBER, float)

    def key(name: str) -> list:
        return [number(part) if i % 2 else part for i, part in enumerate(pattern.split(name))]

    return sorted(names, key=key)
