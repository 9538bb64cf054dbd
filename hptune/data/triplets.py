"""Retrieval rows with several positives or negatives, which become a row for each."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError
from hptune.data.cells import Column, Texts
from hptune.data.limits import ALWAYS_ALLOWED, LARGEST_RATIO
from hptune.data.nested import parse_written_out
from hptune.data.shapes import Shape
from hptune.data.table import LINE, TEXT, TEXT_LISTS, Table

DOCUMENT_ROLES = ("positive", "negative")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*(['"{\]]|np\.str_)""")


class Documents(Texts):
    """One text in each cell, or several."""

    def plays(self, role: str, shape: Shape) -> bool:
        return role in DOCUMENT_ROLES and not shape.target

    def parse(self, column: Column) -> pa.Array:
        if not lists_documents(column.table, column.position):
            return super().parse(column)
        lists = column.table.map_rows(documents_reader(column.table, column.position), column.position, into=TEXT_LISTS)
        column.checked(pc.binary_join(lists, pa.scalar("", TEXT)))
        return lists


def lists_documents(table: Table, position: int) -> bool:
    """Whether the cells are lists, or lists written out. Among plain documents, a few may happen to look like one."""
    if table.is_nested(position):
        return True
    cells = [] if table.verbatim else [cell for cell in table.sample_texts(position) if cell != "[]"]
    listed = [cell for cell in cells if _LIST_OF_TEXTS.match(cell) and isinstance(parse_written_out(cell), list)]
    return len(listed) > len(cells) / 10


def documents_reader(table: Table, position: int) -> Callable[[Any], list[str]]:
    """The function that gives the texts in a cell of this column."""
    return _written_texts if not table.is_nested(position) and lists_documents(table, position) else texts_in


def _written_texts(cell: str) -> list[str]:
    if not _LIST_OF_TEXTS.match(cell):
        return texts_in(cell)
    if not isinstance(items := parse_written_out(cell), list) or ... in items:
        raise InputError("a list of documents is cut short or damaged.", "Save the file again, as JSON Lines.")
    return texts_in(items)


def texts_in(cell: Any) -> list[str]:
    """A cell's texts that are not blank. It may hold one, a list, or passages with a `text` and a `title`."""
    texts = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, Mapping) and isinstance(item.get("text"), str):
            item = f"{item.get('title') or ''} {item['text']}".strip()
        if isinstance(item, Mapping | list):
            raise InputError("a document is an object without a `text`.", "Give each document as text.")
        if item is not None and str(item).strip():
            texts.append(str(item))
    return texts


def one_row_for_each(table: Table, rows: pa.Table) -> pa.Table:
    """A row becomes as many as its longest list has texts. A shorter list starts over, so every text is used."""
    roles = [name for name in rows.column_names if name in DOCUMENT_ROLES]
    lists = {name: rows[name].combine_chunks() for name in roles if rows[name].type == TEXT_LISTS}
    if not lists or not len(rows):
        return rows
    lengths = {name: pc.list_value_length(column).to_numpy() for name, column in lists.items()}
    counts = np.max(list(lengths.values()), axis=0)
    row = np.repeat(np.arange(len(rows)), counts)
    rank = np.arange(len(row)) - np.repeat(counts.cumsum() - counts, counts)
    sources = {name: (rows[name].combine_chunks(), row) for name in rows.column_names}
    for name, column in lists.items():
        starts = lengths[name].cumsum() - lengths[name]
        sources[name] = column.flatten(), starts[row] + rank % lengths[name][row]
    taken = [source for name, source in sources.items() if name != LINE]
    size = sum(pc.binary_length(texts).to_numpy()[indices].sum() for texts, indices in taken)
    if size > (limit := max(ALWAYS_ALLOWED, LARGEST_RATIO * rows.nbytes)):
        cause = f"a row for each positive and negative would take over {limit >> 20:,} MiB."
        raise table.error(cause, "Keep fewer of them for each anchor.")
    return pa.table({name: texts.take(indices) for name, (texts, indices) in sources.items()})
