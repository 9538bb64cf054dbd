"""Turns a sentence's words back into the text that a tokenizer is given."""

import re
from collections.abc import Callable, Sequence
from typing import Any
from unicodedata import category

from hptune.data.words import UNSPACED

Spacing = Callable[[Sequence[str]], list[str] | None]
"""Gives each word with the spaces before it, or None if they are not known."""

_OPENS = re.compile(r"[(\[{“«¿¡]")
_CLOSES = re.compile(r"[.,;:!?…)\]}”»]+|['\u2019]s")
_UNSPACED_SCRIPT = re.compile(f"[{UNSPACED}]")


def spaced(words: Sequence[str]) -> list[str]:
    """Each word with the space before it."""
    return [f" {word}" if index else word for index, word in enumerate(words)]


def as_written(words: Sequence[str]) -> list[str]:
    """Like `spaced`, but without the spaces that people do not write, such as the one before a comma."""
    pieces, is_quoted, attaches = [], False, True
    for index, word in enumerate(words):
        closes = _CLOSES.fullmatch(word) or (word == '"' and is_quoted)
        is_unspaced = index and _UNSPACED_SCRIPT.match(word) and _UNSPACED_SCRIPT.match(words[index - 1][-1:])
        pieces.append(word if attaches or closes or is_unspaced else f" {word}")
        is_quoted ^= word == '"'
        attaches = bool(_OPENS.fullmatch(word)) or (word == '"' and is_quoted)
    return pieces


def unspaced(words: Sequence[str]) -> list[str] | None:
    """Like `spaced`, for a sentence in a script without spaces, or of characters that include its spaces. Else None."""
    if " " in words and all(len(word) == 1 for word in words):
        return list(words)
    is_own = [bool(_UNSPACED_SCRIPT.search(word)) for word in words]
    is_foreign = [not own and len(word) > 1 and word[0].isalpha() for word, own in zip(words, is_own, strict=True)]
    if sum(is_own) <= sum(is_foreign):
        return None
    # `New York` keeps its space, and `2008` in four words gets none.
    return [
        f" {word}" if n and any(is_foreign[n - 1 : n + 1]) and _are_spaced(words[n - 1][-1:], word[:1]) else word
        for n, word in enumerate(words)
    ]


def _are_spaced(*characters: str) -> bool:
    return all(character.isalnum() and not _UNSPACED_SCRIPT.match(character) for character in characters)


def is_wordpiece(tokenizer: Any) -> bool:
    return bool(tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None))


def is_in_wordpiece(text: str, position: int) -> bool:
    """Whether a position is inside one of WordPiece's words. Each Chinese character is a word to it."""
    pair = text[position - 1 : position + 1]
    return len(pair) == 2 and all(category(sign)[0] in "LMN" and not "\u3400" <= sign <= "\u9fff" for sign in pair)


def add_prefix_space(backend: Any) -> bool:
    """Makes a byte-level tokenizer of the tokenizers library read a text's first word like any other.

    Otherwise, words that are passed as a list would all look like pieces of one. Returns whether it is byte-level.
    """
    if not hasattr(backend.pre_tokenizer, "add_prefix_space"):
        return False
    backend.pre_tokenizer.add_prefix_space = True
    # The post-processor takes the space off the offsets, and must know that the first one is not in the text.
    if hasattr(backend.post_processor, "add_prefix_space"):
        backend.post_processor.add_prefix_space = True
    return True
