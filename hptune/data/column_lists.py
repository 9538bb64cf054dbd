"""A role that `data.columns` gives several columns: 0/1 labels, positives, negatives, or the parts of a text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hptune.core.errors import InputError, brief
from hptune.data.column_names import position_of, positions_of
from hptune.data.numbers import as_binary
from hptune.data.table import TEXT_LISTS, Table
from hptune.data.triplets import DOCUMENT_ROLES, documents_reader

_JOINED_ROLES = ("text", "text_pair", "anchor", "source", "target")


def locate_columns(table: Table, columns: Mapping[str, Any], key: str) -> dict[str, int]:
    """The position of each role that has a column, or several. `key` is where the user names them, before the role."""
    return {
        role: add_combined(table, role, names) if isinstance(names, list) else position_of(table, key + role, names)
        for role, names in columns.items()
        if names is not None
    }


def add_combined(table: Table, role: str, names: Sequence[int | str]) -> int:
    """Appends one column that stands for the named ones, and returns its position."""
    key = f"data.columns.{role}"
    positions = positions_of(table, key, names)
    if len(set(positions)) < len(positions):
        raise table.error(f"{key} lists a column twice.", "List each once.")
    labels = [str(table.name(position)) for position in positions]

    def flagged(*cells: str) -> list[str]:
        flags = [as_binary(cell.strip()) for cell in cells]
        for label, cell, flag in zip(labels, cells, flags, strict=True):
            if math.isnan(flag):
                raise InputError(f"column {label} holds {brief(cell)}, which is not 0 or 1.", "Use 0 or 1.")
        return [label for label, flag in zip(labels, flags, strict=True) if flag]

    def listed(*cells: Any) -> list[str]:
        return [text for read, cell in zip(readers, cells, strict=True) for text in read(cell)]

    def joined(*cells: str) -> str:
        return "\n\n".join(filter(str.strip, cells))

    if role == "label":
        column = table.map_rows(flagged, *positions, plain=True, into=TEXT_LISTS)
    elif role in DOCUMENT_ROLES:
        readers = [documents_reader(table, position) for position in positions]
        column = table.map_rows(listed, *positions, into=TEXT_LISTS)
    elif role in _JOINED_ROLES:
        column = table.map_rows(joined, *positions, plain=True)
    else:
        raise table.error(f"{key} lists several columns, but the {role} is one.", "Name one column.")
    return table.add_column(column, " + ".join(labels), positions)


def alpaca_source(table: Table) -> list[str] | None:
    """The columns that make the prompt of an Alpaca file."""
    by_lower_case = {name.lower(): name for name in table.names or ()}
    if {"instruction", "input"} <= by_lower_case.keys():
        return [by_lower_case["instruction"], by_lower_case["input"]]
    return None
