"""Joins the rows of a table that has a word in each into sentences."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError
from hptune.data.cells import is_blank
from hptune.data.column_names import plain_name
from hptune.data.table import Table
from hptune.data.tags import Tags, Tokens, marks_entities

_SENTENCE_ID = re.compile(r"(sent|sentence|utt|utterance)(id|idx|index|no|nr|num|number)?|sid")
_DOCUMENT_ID = re.compile(r"(doc|document|article|file|para|paragraph)(id|idx|index|no|nr|num|number|name)?")
_SEVERAL_ITEMS = r"\S\s+\S|^\s*\[.+\]\s*$"
_MIN_MEAN_WORDS = 1.5


def join_words(table: Table, columns: Mapping[str, Any], expected: bool) -> Table:
    """A row for each sentence, or the table as it is if its rows are not words.

    `columns` has the roles that the user named. Words are `expected` if the task is known to be tagging.
    """
    if table.layout != "table" or len(table.lines) < 2:
        return table
    entities = [n for n in range(len(table.columns)) if marks_entities(table.sample_texts(n))]
    words, tags = _named(table, columns.get("tokens"), Tokens()), _named(table, columns.get("tags"), Tags()) or entities
    if not entities and not (words and (expected or tags)):
        return table
    cells = {n: table.text(n) for n in range(len(table.columns)) if not table.is_nested(n)}
    if not words:
        others = [n for n in cells if n not in tags and not "".join(table.sample_texts(n)).isdecimal()]
        words = sorted(others, key=lambda n: -len(pc.unique(cells[n])))
    listed = [*words[:1], *tags]
    if not words or not cells.keys() >= set(listed):
        return table
    # A word may be `New York`.
    if any(_share_of_lists(cells[n]) > 0.1 for n in listed):
        return table
    cells |= {n: pc.if_else(is_blank(cells[n]), cells[n], pc.utf8_trim_whitespace(cells[n])) for n in words[:1]}
    codes = {n: _codes(cells[n]) for n in cells if n not in listed}
    named = [n for n in codes if _SENTENCE_ID.fullmatch(plain_name(table.name(n)))]
    is_first = _sentence_starts(table, codes, named)
    starts = np.flatnonzero(is_first)
    is_clear = (entities or expected) and 1 < len(starts) <= len(is_first) / _MIN_MEAN_WORDS
    if len(starts) == len(is_first) or not (named or is_clear):
        return table
    # What holds for a whole sentence, such as its split, stays one value.
    by_sentence = [n for n in codes if not np.diff(codes[n])[~is_first[1:]].any()]
    if named:
        _check_order(table, [codes[n] for n in by_sentence], starts)
    offsets, joined = pa.array([*starts, len(is_first)], pa.int32()), []
    for n, column in enumerate(table.columns):
        by_word = n in cells and n not in by_sentence
        joined.append(pa.ListArray.from_arrays(offsets, cells[n]) if by_word else column.take(starts))
    class_names = {n: names for n, names in table.class_names.items() if n in by_sentence}
    ids = named or [n for n in by_sentence if np.diff(codes[n][starts]).all()]
    lines = table.lines[starts]
    return replace(table, columns=joined, lines=lines, class_names=class_names, originals=[], sentence_ids=ids)


def _named(table: Table, given: Any, kind: Tokens) -> list[int]:
    positions = range(len(table.columns))
    found = [n for n in positions if given is not None and plain_name(given) in (str(n), plain_name(table.name(n)))]
    return found or [n for n in positions if kind.is_named(table.name(n))]


def _share_of_lists(cells: pa.Array) -> float:
    return float(pc.match_substring_regex(cells, _SEVERAL_ITEMS).to_numpy(zero_copy_only=False).mean())


def _codes(cells: pa.Array) -> np.ndarray:
    """A number for each distinct cell. A blank cell has that of the cell above it, or -1 at the top."""
    codes = pc.if_else(is_blank(cells), None, cells).dictionary_encode().indices
    return pc.fill_null_forward(codes).fill_null(-1).to_numpy()


def _sentence_starts(table: Table, codes: Mapping[int, np.ndarray], named: list[int]) -> np.ndarray:
    """By the columns `named` as its id, or else by blank lines or the finest id that stays for some rows."""
    changes = {n: np.diff(column, prepend=-1) != 0 for n, column in codes.items()}
    # Sentences may be numbered anew in each document.
    marks = [changes[n] for n in codes if n in named or _DOCUMENT_ID.fullmatch(plain_name(table.name(n)))]
    if not named:
        lasting = [n for n in codes if changes[n][0] and changes[n].sum() * _MIN_MEAN_WORDS <= len(table.lines)]
        ids = [n for n in lasting if changes[n].sum() == codes[n].max() + 1]
        after_gap = ~np.isin(table.lines - 1, np.union1d(table.lines, [line for line, _ in table.unread]))
        marks.append(max([after_gap, *(changes[n] for n in ids)], key=np.count_nonzero))
    return np.any([np.arange(len(table.lines)) == 0, *marks], axis=0)


def _check_order(table: Table, keys: list[np.ndarray], starts: np.ndarray) -> None:
    """A table that was sorted by another column has lost the order of its words."""
    first_rows: dict[tuple[int, ...], int] = {}
    for row, *key in zip(starts, *(column[starts] for column in keys), strict=True):
        if (first := first_rows.setdefault(tuple(key), row)) != row:
            cause = f"this row has the sentence id of {table.place(first)}, and other sentences lie between them."
            fix = "Keep each sentence's words together and in order. If the ids start again, add a column `doc_id`."
            raise InputError(cause, fix, place=table.place(row))
