"""Sentences with a tag for each word. Both are kept as JSON lists, with entity tags in the IOB2 scheme."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from hptune.core.errors import InputError, Problem, brief
from hptune.data.nested import parse_written_out
from hptune.data.table import Table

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


def items(cell: Any) -> list[str]:
    """A cell that holds a list, a list written out, or items between spaces."""
    if isinstance(cell, str):
        written = parse_written_out(cell)
        cell = written if isinstance(written, list) else cell.split()
    if not isinstance(cell, list) or not all(isinstance(item, str | int | float) for item in cell):
        raise InputError("the tokens and the tags should be lists with no missing item.", "Complete them.")
    return list(map(str, cell))


def token_lists(table: Table, position: int) -> pa.Array:
    """A sentence without tokens is blank."""
    return table.map_rows(lambda cell: _as_json(words) if (words := items(cell or [])) else "", position)


def tagged_sentences(table: Table, tokens: int, tags: int) -> dict[str, pa.Array]:
    """The columns `tokens` and `tags`, from the columns at these positions."""
    names, counts = table.class_names.get(tags), Counter[str]()

    def read_tags(words: Any, cell: Any) -> str:
        found, length = [tag.strip() for tag in items(cell)], len(items(words))
        if len(found) != length or not length:
            raise InputError(f"the row has {length} tokens and {len(found)} tags.", "Give each token one tag.")
        if "" in found or (names and not all(tag.isdecimal() and int(tag) < len(names) for tag in found)):
            raise InputError("a token has no tag.", "Tag it.")
        found = [names[int(tag)] for tag in found] if names else found
        counts.update(found)
        return _as_json(found)

    written = table.map_rows(read_tags, tokens, tags)
    if 1 < counts.total() == len(table.lines) - len(table.rejected):
        fix = "Give each sentence one row of lists, or save CoNLL columns with a blank line after each sentence."
        raise table.error("each row is one word, so the model would never see a sentence.", fix)
    has_prefixes = are_entity_tags(counts)
    # Some files give only each word's entity type, which makes neighbours of one type one entity.
    if has_prefixes or (counts and max(counts, key=counts.__getitem__) == OUTSIDE):
        position = table.add_column(written, "(tags)", [tags])
        written = table.map_rows(lambda cell: _as_json(_iob2(json.loads(cell or "[]"), has_prefixes)), position)
    elif counts and all(map(str.isdecimal, counts)):
        cause = "the tags are numbers without names, so entities cannot be told from them."
        table.notices.append(Problem(table.origin, cause, "Replace them with names such as B-PER, I-PER and O."))
    return {"tokens": token_lists(table, tokens), "tags": written}


def _as_json(texts: list[str]) -> str:
    return json.dumps(texts, ensure_ascii=False)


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


def tag_counts(rows: pa.Table) -> Counter[str]:
    counts: Counter[str] = Counter()
    for batch in rows.select(["tags"]).to_batches(10_000):
        for cell in batch["tags"].to_pylist():
            counts.update(json.loads(cell))
    return counts


def sort_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """O, and then B and I of each type."""
    return tuple(sorted(tags, key=lambda tag: (tag != OUTSIDE, re.sub(r"^[BI]-", "", tag), tag)))
