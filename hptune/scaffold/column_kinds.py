"""What a table's columns hold, judged by their cells."""

import math
import re
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from hptune.core.errors import InputError
from hptune.data.column_names import is_index
from hptune.data.nested import parse_written_out
from hptune.data.numbers import as_binary, as_number
from hptune.data.roles import is_named_for
from hptune.data.table import Table
from hptune.data.telling_columns import marked_splits
from hptune.data.triplets import documents_reader

Kind = Literal["text", "class", "binary", "grade", "number", "nested", "other"]
"""A grade is one of a few whole numbers: a class, or a score."""

CLASS_KINDS = ("class", "binary", "grade")
_SAMPLE_CELLS = 2000
_ID = re.compile(r"(?i:(^|[\W_])(id|idx|uuid|guid))$|[a-z]I[dD]$")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d\S*)?$")
METADATA = ("year", "month", "day", "date", "time", "timestamp", "source", "split", "author", "user", "url", "length")
"""Names of columns that are seldom what a model should predict."""


def column_kinds(table: Table, label_separator: str | None = None) -> list[Kind]:
    """A column that an added one was made from counts as `other`."""
    parts = table.combined
    kinds: list[Kind | Literal["word"]] = [
        "other" if n in parts else _kind(table, n, label_separator) for n in range(len(table.columns))
    ]
    # Beside sentences, a column of single words holds handles or codes.
    word_kind: Kind = "other" if "text" in kinds else "text"
    return [word_kind if kind == "word" else kind for kind in kinds]


def median_length(table: Table, position: int) -> float:
    return float(np.median([len(text) for text in _listed_texts(table, position)] or [0]))


def _listed_texts(table: Table, position: int) -> list[str]:
    try:
        read = documents_reader(table, position)
        return [text for cell in table.sample(position) for text in read(cell)]
    except InputError:
        return []


def _lists_labels(table: Table, position: int) -> bool:
    """Whether the cells are lists written out, of short items that recur."""
    lists = list(map(parse_written_out, table.sample_texts(position)))
    if not all(isinstance(items, list | tuple | set) for items in lists):
        return False
    labels = [str(item) for items in lists for item in items]
    return 0 < len(set(labels)) <= len(labels) / 2 and bool(np.median([len(label.split()) for label in labels]) <= 4)


def _kind(table: Table, position: int, label_separator: str | None) -> Kind | Literal["word"]:
    name = str(table.name(position))
    if table.is_nested(position):
        texts = _listed_texts(table, position)
        are_documents = len({text for text in texts if " " in text or not text.isascii()}) > len(texts) / 2
        if are_documents and position not in table.class_names and not is_named_for("label", name):
            return "text"
        return "class" if table.holds_lists(position) else "nested"
    try:
        column = pc.utf8_trim_whitespace(table.text(position))
    except InputError:
        return "other"
    column = column.filter(pc.not_equal(column, ""))
    distinct = pc.unique(column)
    cells, repeats = distinct[:_SAMPLE_CELLS].to_pylist(), len(distinct) <= len(column) / 2
    if len(distinct) < 2 or _ID.search(name) or (not repeats and table.names and is_index(name)):
        return "other"
    if "train" in marked_splits(table, position) or all(map(_TIMESTAMP.match, cells)):
        return "other"
    if not is_named_for("text", name) and _lists_labels(table, position):
        return "class"
    if not any(math.isnan(as_binary(cell)) for cell in cells):
        return "binary"
    if label_separator and any(label_separator in cell for cell in cells):
        labels = [label.strip() for cell in column[:_SAMPLE_CELLS].to_pylist() for label in cell.split(label_separator)]
        are_names = np.median([len(label.split()) for label in labels]) <= 4 and len(set(labels)) <= len(labels) / 2
        if are_names and (label_separator.strip() or is_named_for("label", name)):
            return "class"
    numbers = np.array([as_number(cell.replace(",", ".")) for cell in cells])
    if np.isfinite(numbers).mean() > 0.9:
        if np.nanmax(numbers % 1) > 0:
            return "number"
        if repeats:
            return "grade"
        is_counter = len(distinct) == len(column) and ((np.diff(numbers) > 0).all() or "index" in name.lower())
        return "other" if is_counter else "number"
    words = np.median([len(cell.split()) for cell in cells])
    if repeats and (words <= 2 or (words <= 4 and len(distinct) <= max(len(column) / 5, 10))):
        return "class"
    if all(re.fullmatch(r"[\d\W_TZ]+(AM|PM|UTC|GMT)?", cell[:200]) for cell in cells):
        return "other"
    # Chinese has no spaces either.
    return "word" if words == 1 and all(map(str.isascii, cells)) else "text"
