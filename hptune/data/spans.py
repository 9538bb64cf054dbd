"""The column type of entities that are marked as spans of characters, and the tagged words that they become."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from hptune.core.errors import InputError, brief
from hptune.data.annotation_tools import is_turned_down
from hptune.data.cells import Column, ColumnType
from hptune.data.column_names import plain_name
from hptune.data.nested import parse_written_out
from hptune.data.table import TEXT_LISTS, Table, python_cells
from hptune.data.tags import OUTSIDE, Tokens
from hptune.data.words import is_inside_word, split_words

_KEYS = (
    ("start", "start_offset", "startOffset", "start_char", "begin"),
    ("end", "end_offset", "endOffset", "end_char"),
    ("label", "labels", "type", "entity_group", "entity", "tag"),
)
_MIN_SPANS_TO_JUDGE = 10


class _Span(NamedTuple):
    start: int
    end: int
    label: str


class Spans(ColumnType):
    role = "spans"
    names: Sequence[str] = ("entityspans",)

    def detect(self, table: Table, position: int) -> bool:
        firsts = [items[0] for items in map(_items, table.sample(position)) if items]
        return sum(_fields(item) is not None for item in firsts) > len(firsts) / 2

    def find(self, table: Table, expected: bool) -> dict[str, int]:
        """Spans beside their text. Tags for each word are read instead, where there are both."""
        positions = range(len(table.columns))
        if not any(self.detect(table, n) for n in positions) or Tokens().find(table, expected=False):
            return {}
        found = super().find(table, expected)
        lengths = {n: sum(map(len, table.sample_texts(n))) for n in positions if not self.detect(table, n)}
        if not found or not any(lengths.values()):
            return {}
        return {"text": max(lengths, key=lambda n: (plain_name(table.name(n)) == "text", lengths[n])), **found}

    def parse(self, column: Column) -> pa.Array:
        """As JSON, in order. A blank cell is a text without entities, which is how the tools export one."""
        table, text = column.table, column.positions["text"]
        read = _read_either_way if table.lost_crlf else _read
        spans = table.map_rows(lambda *cells: json.dumps(read(*cells), ensure_ascii=False), text, column.position)
        _check_cut_words(table, table.text(text), spans)
        return spans


def tagged_words(texts: pa.Array, spans: pa.Array) -> dict[str, pa.Array]:
    """The columns `tokens` and `tags`. Each word keeps the spaces before it, so that they add up to the text."""
    tokens, tags = [], []
    for text, marked in _rows(texts, spans):
        words = split_words(text, [bound for span in marked for bound in span[:2]])
        ends, row = list(itertools.accumulate(map(len, words))), [OUTSIDE] * len(words)
        for start, end, label in marked:
            first, last = bisect.bisect_right(ends, start), bisect.bisect_left(ends, end)
            row[first : last + 1] = [f"B-{label}", *[f"I-{label}"] * (last - first)]
        tokens.append(words)
        tags.append(row)
    return {"tokens": pa.array(tokens, TEXT_LISTS), "tags": pa.array(tags, TEXT_LISTS)}


def _rows(texts: pa.Array, spans: pa.Array) -> Iterator[tuple[str, list[_Span]]]:
    for text, cell in zip(python_cells(texts), python_cells(spans), strict=True):
        yield text, [_Span(*span) for span in json.loads(cell or "[]")]


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, str):
        if not cell.strip():
            return []
        cell = cell if (written := parse_written_out(cell)) is None else written
    if isinstance(cell, Mapping):
        # spaCy's training examples.
        cell = cell.get("entities", cell)
    return [] if cell is None else list(cell) if isinstance(cell, list | tuple) else [cell]


def _fields(item: Any) -> tuple[int, int, Any] | None:
    """The start, the end and the label of an object or a triple, or None if it is no span."""
    if isinstance(item, Mapping):
        item = [next((item[key] for key in keys if item.get(key) is not None), None) for keys in _KEYS]
    if not isinstance(item, list | tuple) or len(item) != 3 or item[2] is None:
        return None
    start, end = (re.fullmatch(r"(-?\d{1,18})(?:\.0)?", str(bound)) for bound in item[:2])
    return (int(start[1]), int(end[1]), item[2]) if start and end else None


def _read(text: Any, cell: Any) -> list[_Span]:
    text = "" if text is None else str(text)
    spans = sorted({_span(text, item) for item in _items(cell) if not is_turned_down(item)})
    for first, second in itertools.pairwise(spans):
        if second.start < first.end:
            both = " and ".join(f"{brief(text[start:end])} ({label})" for start, end, label in (first, second))
            raise InputError(f"the spans {both} overlap, and a word can have only one tag.", "Keep one of them.")
    return spans


def _read_either_way(text: Any, cell: Any) -> list[_Span]:
    """The offsets may count a line break as LF or as CRLF. Where that matters, only one way may give whole words."""
    text, readings = "" if text is None else str(text), set[tuple[_Span, ...]]()
    for counted in {text, text.replace("\n", "\r\n")}:
        with suppress(InputError):
            spans = [([at - counted.count("\r", 0, at) for at in s[:2]], s.label) for s in _read(counted, cell)]
            readings.add(tuple(_Span(start, end, label) for (start, end), label in spans))
    if not readings:
        return _read(text, cell)
    if len(readings) > 1:
        readings = {spans for spans in readings if not any(is_inside_word(text, at) for s in spans for at in s[:2])}
    if len(readings) != 1:
        cause = "the spans may count each line break in the text as one character or as two."
        raise InputError(cause, "Save the rows as JSON Lines, which keeps a text's line breaks as they were.")
    return list(readings.pop())


def _span(text: str, item: Any) -> _Span:
    """Without any spaces that were selected with the entity."""
    if not (fields := _fields(item)):
        raise InputError(f"{brief(item)} is not a span.", "Write [start, end, label], or an object with those keys.")
    start, end, label = fields
    name, labels = f"the span from {start} to {end}", label if isinstance(label, list) else [label]
    if len(labels) != 1 or not isinstance(labels[0], str | int) or not str(labels[0]).strip():
        raise InputError(f"{name} has the label {brief(label)}.", "Give it one name.")
    quoted = item.get("text") if isinstance(item, Mapping) else None
    if isinstance(quoted, str) and not _is_same(text[start:end], quoted):
        # A tool that runs in a browser may count an emoji as two characters.
        units = text.encode("utf-16-le", "replace")
        first, last = (len(units[: 2 * bound].decode("utf-16-le", "replace")) for bound in (start, end))
        if not _is_same(text[first:last], quoted):
            cause = f"{name} covers {brief(text[start:end])}, but its own text is {brief(quoted)}."
            raise InputError(cause, "Give the text as it was annotated.")
        start, end = first, last
    if start < 0 or end > len(text):
        cause = f"{name} is not within the text's {len(text):,} characters."
        raise InputError(cause, "Count characters from 0, in the text as it was annotated.")
    if not (covered := text[start : max(start, end)]).strip():
        raise InputError(f"{name} covers no word.", "Let it end after its last character, or remove it.")
    return _Span(end - len(covered.lstrip()), start + len(covered.rstrip()), str(labels[0]).strip())


def _is_same(covered: str, quoted: str) -> bool:
    """Label Studio writes a line break in a span's own text as a backslash and an n."""
    return covered.replace(r"\n", " ").split() == quoted.replace(r"\n", " ").split()


def _check_cut_words(table: Table, texts: pa.Array, spans: pa.Array) -> None:
    """Korean and Arabic join particles to a name. In a script with capitals, a cut may be an offset that slipped."""
    total, off_by_one, cuts = 0, 0, list[tuple[int, str, str]]()
    for row, (text, marked) in enumerate(_rows(texts, spans)):
        total += len(marked)
        for start, end, _ in marked:
            if any(is_inside_word(text, at) and text[at].lower() != text[at].upper() for at in (start, end)):
                cuts.append((row, text[start:end], text[max(0, start - 10) : end + 10]))
                sides = (start, start - 1), (end, end + 1)
                off_by_one += not any(all(is_inside_word(text, at) for at in side) for side in sides)
    if not cuts:
        return
    row, name, around = cuts[0]
    cause = f"{len(cuts):,} of {total:,} spans begin or end inside a word, such as {brief(name)} in {brief(around)}."
    if off_by_one > total / 2 and total >= _MIN_SPANS_TO_JUDGE:
        fix = "Count characters from 0, and let each span end after its last character."
        raise InputError(cause, fix, place=table.place(row))
    table.notices.append(f"{table.place(row)}: {cause} They are trained and scored as they are marked.")
