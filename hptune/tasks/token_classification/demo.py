"""The demo's data: docstrings in which the function's arguments and Python's types are tagged."""

import re

from hptune.data.demo_data import docstring_pairs, split_rows

_TYPES = re.compile(r"(bool|boolean|bytes|dict|dictionary|float|int|integer|iterable|iterator|list|string|tuple)s?")
_ARTICLES = ("a", "an", "the", "this")


def data_files() -> dict[str, str]:
    sentences = []
    for sentence, function in docstring_pairs():
        words = re.findall(r"\w+|'s\b|[^\w\s]", sentence)
        tags = _tags(words, set(re.findall(r"\w+", function.partition("(")[2])))
        if set(tags) != {"O"}:
            sentences.append("".join(f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True)))
    return {f"{split}.conll": "\n".join(part) for split, part in split_rows(sentences, held_out=200).items()}


def _tags(words: list[str], arguments: set[str]) -> list[str]:
    tags: list[str] = []
    for previous, word in zip(["a", *words], words, strict=False):
        if word in arguments and word not in _ARTICLES:
            tags.append("B-argument")
        elif word in ("object", "objects") and previous.isalpha() and previous.lower() not in _ARTICLES:
            tags[-1:] = ["B-type", "I-type"]
        else:
            tags.append("B-type" if _TYPES.fullmatch(word) else "O")
    return tags
