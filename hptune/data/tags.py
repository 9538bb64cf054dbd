"""The column types of a sentence's words and of their tags. Entity tags are kept in the IOB2 scheme."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError, Problem, brief
from hptune.data.cells import Column, Lists
from hptune.data.nested import parse_written_out
from hptune.data.shapes import Shape
from hptune.data.table import TEXT_LISTS, Table

OUTSIDE = "O"
_ENTITY_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?|(.+)[-_]([BIESLU])")
"""B-PER, or PER-B."""
_UNNAMED_TYPE = "ENTITY"


def are_entity_tags(counts: Mapping[str, int]) -> bool:
    """Whether most tags other than O have a prefix such as B- or I-. Parts of speech do not."""
    prefixed = sum(count for tag, count in counts.items() if _ENTITY_TAG.fullmatch(tag))
    return prefixed > (sum(counts.values()) - counts.get(OUTSIDE, 0)) / 2


def is_entity_tag(tag: str) -> bool:
    return tag == OUTSIDE or _ENTITY_TAG.fullmatch(tag) is not None


def _items(cell: Any) -> list[str]:
    """A cell that holds a list, a list written out, or items between spaces."""
    if isinstance(cell, str):
        written = parse_written_out(cell)
        cell = written if isinstance(written, list) else cell.split()
    if not isinstance(cell, list) or not all(isinstance(item, str | int | float) for item in cell):
        raise InputError("the tokens and the tags should be lists with no missing item.", "Complete them.")
    return list(map(str, cell))


def _lengths(table: Table, position: int) -> list[int]:
    try:
        return [len(_items(cell)) for cell in table.sample(position)]
    except InputError:
        return []


class Tokens(Lists):
    role = "tokens"
    names: Sequence[str] = ("words", "token", "word")

    def plays(self, role: str, shape: Shape) -> bool:
        return role == self.role and shape.target == "tags"

    def detect(self, table: Table, position: int) -> bool:
        return max(_lengths(table, position), default=0) > 1

    def find(self, table: Table, expected: bool) -> dict[str, int]:
        """Words beside tags, with as many tags as words in most rows."""
        counts = {position: _lengths(table, position) for position in range(len(table.columns))}
        lists = [n for n in counts if (expected or self.is_named(table.name(n))) and self.detect(table, n)]
        for tokens in sorted(lists, key=lambda position: not self.is_named(table.name(position))):
            equal = {n: sum(a == b for a, b in zip(counts[n], counts[tokens], strict=False)) for n in counts}
            tags = [n for n in counts if n != tokens and equal[n] > 0.8 * len(counts[tokens])]
            tags = [n for n in tags if Tags().is_named(table.name(n))] or tags
            if len(tags) == 1:
                return {"tokens": tokens, "tags": tags[0]}
        return {}

    def read(self, column: Column) -> pa.Array:
        return column.table.map_rows(lambda cell: _items(cell or []), column.position, into=TEXT_LISTS)

    def written(self, values: pa.Array) -> pa.Array:
        return pc.if_else(pc.equal(pc.list_value_length(values), 0), "", super().written(values))


class Tags(Tokens):
    role, names = "tags", ("nertags", "ner", "labels", "nerlabels", "tag")

    def find(self, table: Table, expected: bool) -> dict[str, int]:
        """They are found with their words."""
        return {}

    def read(self, column: Column) -> pa.Array:
        table, tokens, tags = column.table, column.positions["tokens"], column.position
        names, counts = table.class_names.get(tags), Counter[str]()

        def read_tags(words: Any, cell: Any) -> list[str]:
            found, length = [tag.strip() for tag in _items(cell)], len(_items(words))
            if len(found) != length or not length:
                raise InputError(f"the row has {length} tokens and {len(found)} tags.", "Give each token one tag.")
            if "" in found or (names and not all(tag.isdecimal() and int(tag) < len(names) for tag in found)):
                raise InputError("a token has no tag.", "Tag it.")
            found = [names[int(tag)] for tag in found] if names else found
            counts.update(found)
            return found

        written = table.map_rows(read_tags, tokens, tags, into=TEXT_LISTS)
        if 1 < counts.total() == len(table.lines) - len(table.rejected):
            fix = "Give each sentence one row of lists, or save CoNLL columns with a blank line after each sentence."
            raise table.error("each row is one word, so the model would never see a sentence.", fix)
        has_prefixes = are_entity_tags(counts)
        # Some files give only each word's entity type, which makes neighbours of one type one entity.
        if has_prefixes or (counts and max(counts, key=counts.__getitem__) == OUTSIDE):
            position = table.add_column(written, "(tags)", [tags])
            written = table.map_rows(lambda cell: _iob2(cell, has_prefixes), position, into=TEXT_LISTS)
        elif counts and all(map(str.isdecimal, counts)):
            cause = "the tags are numbers without names, so entities cannot be told from them."
            table.notices.append(Problem(table.origin, cause, "Replace them with names such as B-PER, I-PER and O."))
        return written


def _iob2(tags: Iterable[str], has_prefixes: bool) -> list[str]:
    """From IOB1, IOB2, IOBES or BILOU. Every entity then begins with B."""
    converted, open_type = [], None
    for tag in tags:
        if tag == OUTSIDE:
            converted.append(tag)
            open_type = None
            continue
        if not (match := _ENTITY_TAG.fullmatch(tag if has_prefixes else f"I-{tag}")):
            raise InputError(f"the tag {brief(tag)} is not like the others.", "Write it as O, B-TYPE or I-TYPE.")
        prefix, entity_type = match[1] or match[4], match[2] or match[3] or _UNNAMED_TYPE
        continues = prefix in "IEL" and entity_type == open_type
        converted.append(f"{'I' if continues else 'B'}-{entity_type}")
        open_type = entity_type if prefix in "BI" else None
    return converted


def sort_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """O, and then B and I of each type."""
    return tuple(sorted(tags, key=lambda tag: (tag != OUTSIDE, re.sub(r"^[BI]-", "", tag), tag)))
