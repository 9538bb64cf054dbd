"""A running text, cut into passages so that it can be split and sampled like rows."""

import re

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError
from hptune.data.table import TEXT, Table

_PASSAGE_LENGTH = 2000
_MIN_PASSAGES = 40
_BREAKS = tuple(map(re.compile, (r"\n\n+(?=\S)", r"\n(?=\S)", r"(?<=\S)(?= \S)", r"(?=\S)")))
"""Best first: between paragraphs, lines, words, and characters."""


def read_prose(text: str, origin: str) -> Table:
    """The passages join to the whole text again. Each ends at the best break near its intended length."""
    if not text.strip():
        raise InputError("the file is empty.", "Check that it is the right one.", place=origin)
    size = max(1, min(_PASSAGE_LENGTH, len(text) // _MIN_PASSAGES))
    starts, non_space = [0], _BREAKS[-1]
    while first := non_space.search(text, starts[-1]):
        begin = first.start() + size
        breaks = (pattern.search(text, begin, begin + size + 2) for pattern in _BREAKS)
        found = next(filter(None, breaks), None) or non_space.search(text, begin)
        if found is None:
            break
        starts.append(found.end())
    passages = [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
    lines = np.cumsum([1, *(passage.count("\n") for passage in passages[:-1])])
    return Table(origin, ["text"], [pa.array(passages, TEXT)], lines)
