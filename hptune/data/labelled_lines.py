"""Text files with a labelled text on each line: fastText's `__label__x text`, and plain `LABEL text`."""

import itertools
import re
from collections import Counter

from hptune.core.errors import Problem
from hptune.data.decoding import iter_lines, numbered_lines
from hptune.data.language import is_english_function_word
from hptune.data.table import Table

_SAMPLE_LINES = 5000
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)(?:\s+,(?=\s))?")


def _sample(text: str) -> list[str]:
    """Lines from all over the file, which may be sorted by label."""
    step = text.count("\n") // _SAMPLE_LINES + 1
    return [line for line in itertools.islice(iter_lines(text), 0, None, step) if line.strip()]


def is_fasttext(text: str) -> bool:
    lines = _sample(text) if "__label__" in text[:100_000] else []
    return sum(bool(_FASTTEXT_LABEL.search(line)) for line in lines) > len(lines) / 2


def read_fasttext(text: str, origin: str, several_labels: bool) -> Table:
    """The labels are lists if any line has several, or if `several_labels` asks for it."""
    several_labels = several_labels or any(len(_FASTTEXT_LABEL.findall(line)) > 1 for line in iter_lines(text))

    def row(line: str) -> dict[str, object] | Problem:
        if not (labels := _FASTTEXT_LABEL.findall(line)):
            return Problem("", "the line has no __label__.", "Add one.")
        return {"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": labels if several_labels else labels[0]}

    return Table.from_records(((number, row(line)) for number, line in numbered_lines(text)), origin, has_lines=True)


def starts_with_labels(text: str, expected: bool) -> bool:
    """Whether the first words of the lines are a few labels, and not the start of a sentence.

    Where labels are `expected`, the file may be a small split, in which they seldom repeat.
    """
    lines = [words for line in _sample(text) if len(words := line.split()) > 1]
    first, anywhere = Counter(words[0] for words in lines), Counter(word for words in lines for word in words)
    if len(first) < 2 or any(is_english_function_word(word) for word, _ in first.most_common(2)):
        return False
    share_in_first_place = len(lines) / sum(anywhere[word] for word in first)
    if share_in_first_place < min(0.5, 5 * len(lines) / anywhere.total()):
        return False
    unrepeated = sum(count == 1 for count in first.values()) / len(lines)
    if expected:
        return unrepeated < 0.2
    are_speakers = all(word.endswith(":") for word in first)
    return unrepeated < 0.02 and len(first) <= len(lines) / 4 and not are_speakers


def read_labelled_lines(text: str, origin: str) -> Table:
    rows = ((number, [*line.split(maxsplit=1), ""]) for number, line in numbered_lines(text))
    records = ((number, {"text": cells[1].strip(), "label": cells[0]}) for number, cells in rows)
    return Table.from_records(records, origin, has_lines=True)
