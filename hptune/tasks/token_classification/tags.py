"""What a data set's tags mean, and the entities that they mark."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"


class Entity(NamedTuple):
    type: str
    start: int
    end: int
    """The index after its last word, or in a raw text its last character."""


class TagSet:
    """The tags of a training split. Entity tags are in the IOB2 scheme, whatever the file had.

    Attributes:
        marks_entities: Whether they mark spans. Otherwise each word stands by itself, as with parts of speech.
        outputs: A new model's outputs. Every entity type has an `I-` tag, which the later pieces of its words take.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.marks_entities = all(tag == OUTSIDE or tag.startswith(("B-", "I-")) for tag in classes)
        self.outputs = tuple(dict.fromkeys([*classes, *map(self.continuation, classes)]))

    def spans(self, tags: Sequence[str]) -> list[Entity]:
        """A sentence's entities, or else each word with its tag."""
        return entities(tags) if self.marks_entities else [Entity(tag, n, n + 1) for n, tag in enumerate(tags)]

    def in_text(self, tags: Sequence[str], words: Sequence[str]) -> list[Entity]:
        """Like `spans`, but counting the characters of the text that the words add up to."""
        starts, ends = _bounds(words)
        return [Entity(kind, starts[first], ends[end - 1]) for kind, first, end in self.spans(tags)]

    def of_words(self, found: Iterable[Entity], words: Sequence[str]) -> list[str]:
        """From entities in the text that the words add up to. A word's first character decides its tag."""
        starts, tags = _bounds(words)[0], [OUTSIDE] * len(words)
        for kind, start, end in found:
            tag = f"B-{kind}" if self.marks_entities else kind
            for index in range(bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)):
                tags[index], tag = tag, self.continuation(tag)
        return tags

    def continuation(self, tag: str) -> str:
        """The tag of a word's tokens after the first. A second `B-` would make the pipeline start another entity."""
        return f"I-{tag[2:]}" if self.marks_entities and tag.startswith("B-") else tag


def _bounds(words: Sequence[str]) -> tuple[list[int], list[int]]:
    """Where each word starts and ends, without the spaces around it."""
    placed = list(zip(words, itertools.accumulate(map(len, words)), strict=True))
    starts = [end - len(word.lstrip() or word) for word, end in placed]
    return starts, [start + len(word.strip() or word) for start, word in zip(starts, words, strict=True)]


def entities(tags: Sequence[str]) -> list[Entity]:
    """The entities of one sentence. As in conlleval and seqeval, an `I-` tag that continues nothing starts one."""
    found: list[Entity] = []
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            continue
        if tag.startswith("I-") and found and (found[-1].type, found[-1].end) == (tag[2:], index):
            found[-1] = found[-1]._replace(end=index + 1)
        else:
            found.append(Entity(tag[2:], index, index + 1))
    return found


def fill_gaps(tags: Sequence[str | None]) -> list[str]:
    """Tags the words that the model never saw: as part of an entity that goes on across them, or else as outside."""
    filled: list[str] = []
    for index, tag in enumerate(tags):
        if tag is None:
            following = next(filter(None, tags[index:]), OUTSIDE)
            is_inside = following.startswith("I-") and filled and filled[-1][1:] == following[1:]
            tag = following if is_inside else OUTSIDE
        filled.append(tag)
    return filled
