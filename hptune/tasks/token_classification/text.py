"""Turns a sentence's words back into the text that a tokenizer is given."""

import re
from collections.abc import Sequence
from typing import Any

_OPENS = re.compile(r"[(\[{“«¿¡]")
_CLOSES = re.compile(r"[.,;:!?…)\]}”»]+|['\u2019]s")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
"""Thai, Japanese and Chinese."""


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


def is_wordpiece(tokenizer: Any) -> bool:
    return bool(tokenizer.is_fast and getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None))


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
