"""The column types of scores, and of labels that are 0 or 1."""

import math
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError, Problem
from hptune.data.cells import Column, ColumnType
from hptune.data.column_names import columns_flag, columns_key
from hptune.data.shapes import Shape
from hptune.data.table import Table, python_cells

_NUMBER = re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)([eE][-+]?\d++)?")
_BOOLEANS = {"true": 1, "yes": 1, "false": 0, "no": 0}


class Numbers(ColumnType):
    role = "score"

    def parse(self, column: Column) -> pa.Array:
        return pa.array(parse_scores(column.table, self._filled(column)))

    def _filled(self, column: Column) -> pa.Array:
        return column.checked(column.table.text(column.position, class_numbers=True))


class BinaryLabels(Numbers):
    role = "label"

    def plays(self, role: str, shape: Shape) -> bool:
        return role == self.role and shape.labels == "binary"

    def parse(self, column: Column) -> pa.Array:
        table, as_score = column.table, {"score": column.position}
        fix = "Use 0 or 1. If these are scores, say so:"
        fixes = f"{fix} {columns_key(table, as_score)}.", f"{fix} {columns_flag(table, as_score)}."
        labels = _to_numbers(table, self._filled(column), as_binary, "a label for a pair", *fixes)
        return pa.array(np.nan_to_num(labels).astype(np.int64))


def parse_scores(table: Table, column: pa.Array) -> np.ndarray:
    """NaN where a cell is not a number. Such a row is rejected."""
    text = pc.utf8_trim_whitespace(column)
    numbers = text.filter(pc.match_substring_regex(text, r"^[-+]?[\d.,]+([eE][-+]?\d+)?$"))
    commas = numbers.filter(pc.match_substring(numbers, ","))
    if len(commas) and pc.all(pc.match_substring_regex(commas, r"^-?[1-9]\d{0,2},\d{3}$")).as_py():
        place = table.place(pc.index(text, commas[0]).as_py())
        raise InputError(f"the comma in {commas[0]} may mark decimals or thousands.", "Use a point.", place=place)
    decimal = "," if len(commas) and not pc.any(pc.match_substring(numbers, ".")).as_py() else "."
    return _to_numbers(table, column, lambda cell: as_number(cell.replace(decimal, ".")), "a number", "Fix it.")


def as_number(text: str) -> float:
    # Adding 0.0 turns -0.0 into 0.0, so that both have one digest.
    return float(text) + 0.0 if _NUMBER.fullmatch(text) else math.nan


def as_binary(text: str) -> float:
    value = _BOOLEANS.get(text.lower(), as_number(text.replace(",", ".")))
    return value if value in (0, 1) else math.nan


def _to_numbers(table: Table, column: pa.Array, parse: Callable[[str], float], what: str, *fixes: str) -> np.ndarray:
    """Parses each distinct cell once, and rejects the rows that give NaN or infinity."""
    encoded = column.dictionary_encode()
    distinct = np.fromiter((parse(cell.strip()) for cell in python_cells(encoded.dictionary)), float)
    values = distinct[encoded.indices.to_numpy()]
    for row in np.flatnonzero(~np.isfinite(values)).tolist():
        table.rejected.setdefault(row, Problem("", f"{column[row].as_py()[:60]!r} is not {what}.", *fixes))
    return values
