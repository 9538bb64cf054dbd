"""Splits a text into words that add up to it again."""

import itertools
import re
from collections.abc import Iterable

UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
"""The characters of Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, which put no space between words."""
_PUNCTUATION = r"!-/:-@\[-`{-~¡«»¿\u060c\u061f\u0964\u2010-\u205e"
_WORD = re.compile(rf"[^\s{_PUNCTUATION}{UNSPACED}]+|\S")


def split_words(text: str, cuts: Iterable[int] = ()) -> list[str]:
    """Each word with the spaces before it. A word also ends at each of the `cuts` that is inside one."""
    ends = {word.end() for word in _WORD.finditer(text)} | {cut for cut in cuts if text[cut - 1 : cut].strip()}
    return [text[start:end] for start, end in itertools.pairwise([0, *sorted(ends)[:-1], len(text)])]


def is_inside_word(text: str, position: int) -> bool:
    pair = text[position - 1 : position + 1]
    return len(pair) == 2 and _WORD.fullmatch(pair) is not None
