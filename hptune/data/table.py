"""A file's cells before they are given a meaning."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.config.errors import InputError

TEXT = pa.large_string()
_LISTS = (list, tuple, np.ndarray)
_NESTED = (*_LISTS, Mapping, bytes)


@dataclass
class Table:
    origin: str
    names: list[str] | None
    """None when the file has no header."""
    columns: list[pa.Array | pa.ChunkedArray | None]
    """None for a column of objects, which is an error only if it is used."""
    lines: np.ndarray | None = None
    """Each row's line in a text file."""
    notices: list[str] = field(default_factory=list)
    prose: bool = False
    """Whether the rows are the passages of one running text."""

    def place(self, row: int | np.integer) -> str:
        return f"{self.origin}: row {row + 1}" if self.lines is None else f"{self.origin}:{self.lines[row]}"

    def name(self, position: int) -> str | int:
        return position if self.names is None else self.names[position]

    def text(self, position: int) -> pa.Array:
        """A column as text, with "" for a missing cell."""
        column = self.columns[position]
        try:
            if column is None:
                raise pa.ArrowNotImplementedError
            if pa.types.is_floating(column.type):
                column = pc.if_else(pc.is_nan(column), None, column)
            text = pc.fill_null(pc.cast(column, TEXT), "")
        except pa.ArrowException:
            raise InputError(
                f"{self.origin}: column {self.name(position)} holds lists or objects. Give each row one plain value."
            ) from None
        return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text

    def holds_lists(self, position: int) -> bool:
        column = self.columns[position]
        return column is not None and "list" in type(column.type).__name__.lower()

    @classmethod
    def from_arrow(cls, table: pa.Table, origin: str) -> "Table":
        return cls(origin, table.column_names, table.columns)

    @classmethod
    def from_records(cls, records: Iterable[Any], origin: str, lines: list[int] | None = None) -> "Table":
        """Rows that are all mappings, or all sequences."""
        cells: dict[Any, list[Any]] = {}
        named, count = True, 0
        for count, record in enumerate(records, 1):
            if count == 1:
                named = isinstance(record, Mapping)
            if not isinstance(record, Mapping if named else (list, tuple)):
                place = f"{origin}:{lines[count - 1]}" if lines else f"{origin}: row {count}"
                raise InputError(f"{place}: expected a row of named values, not {type(record).__name__}.")
            for name, value in record.items() if isinstance(record, Mapping) else enumerate(record):
                column = cells.setdefault(name, [])
                column.extend([None] * (count - 1 - len(column)))
                column.append(value)
        table = cls(origin, list(map(str, cells)) if named else None, [], np.array(lines) if lines else None)
        for column in cells.values():
            try:
                table.columns.append(_as_text(column + [None] * (count - len(column))))
            except UnicodeEncodeError as error:
                place = table.place(list(map(str, column)).index(error.object))
                raise InputError(
                    f"{place}: the text holds half of a character, such as a cut-off emoji. Remove it."
                ) from None
        return table


def _as_text(values: list[Any]) -> pa.Array | None:
    """A column of text, or of lists of text."""
    if any(isinstance(value, _NESTED) for value in values):
        lists = [value if isinstance(value, _LISTS) or value is None else [value] for value in values]
        if any(isinstance(item, _NESTED) for items in lists if items is not None for item in items):
            return None
        return pa.array([None if items is None else list(map(str, items)) for items in lists], pa.list_(TEXT))
    # A value that differs from itself is NaN, which is how pandas says "missing".
    return pa.array([None if value is None or value != value else str(value) for value in values], TEXT)
