"""A rough guess at the language of some texts: enough to choose between English and multilingual models."""

import re
from collections.abc import Sequence
from typing import Literal

Language = Literal["english", "other", "unclear"]

_ENGLISH_WORDS = re.compile(
    r"\b(the|and|it|you|that|with|this|are|have|has|can|what|how|why|who|when|where|not|from|but|its)\b"
)
_SHARED_WORDS = re.compile(r"\b(of|to|is|my)\b")
"""These are common in Dutch and other languages too."""
_MIN_ENGLISH_TEXTS, _MIN_CLEARLY_ENGLISH_TEXTS, _MIN_FOREIGN_LETTERS = 0.65, 0.4, 0.005


def is_english_function_word(word: str) -> bool:
    return any(words.fullmatch(word.lower()) for words in (_ENGLISH_WORDS, _SHARED_WORDS))


def guess_language(texts: Sequence[str]) -> Language:
    """Code, product names and languages without accents are `unclear`."""
    starts = [text[:300].lower() for text in texts]
    letters = [letter for text in starts for letter in text if letter.isalpha()]
    if sum(not letter.isascii() for letter in letters) > _MIN_FOREIGN_LETTERS * len(letters):
        return "other"
    clearly = sum(bool(_ENGLISH_WORDS.search(text)) for text in starts)
    possibly = sum(bool(_ENGLISH_WORDS.search(text) or _SHARED_WORDS.search(text)) for text in starts)
    if clearly >= _MIN_CLEARLY_ENGLISH_TEXTS * len(starts) and possibly >= _MIN_ENGLISH_TEXTS * len(starts):
        return "english"
    return "unclear"
