"""Writes CSV in which a spreadsheet runs no cell as a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TextIO

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d++)([eE][-+]?\d++)?")


def _guarded(value: Any) -> Any:
    """An apostrophe goes before text that begins like a formula. A negative number stays as it is."""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def write_csv_rows(rows: Iterable[Sequence[Any]], stream: TextIO, separator: str = ",") -> bool:
    """Returns whether any cell got an apostrophe."""
    # Before Python 3.13, a cell with a lone carriage return is quoted only if the line terminator has one too.
    lines = SimpleNamespace(write=lambda line: stream.write(line.removesuffix("\r\n") + "\n"))
    writer, is_changed = csv.writer(lines, delimiter=separator, lineterminator="\r\n"), False
    for row in rows:
        writer.writerow(cells := list(map(_guarded, row)))
        is_changed = is_changed or cells != list(row)
    return is_changed
