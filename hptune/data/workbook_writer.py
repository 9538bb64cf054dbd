"""Writes rows as an xlsx workbook, and refuses what one cannot hold."""

import errno
import io
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, time
from pathlib import Path
from typing import Any

import openpyxl

from hptune.core.errors import InputError
from hptune.data.nested import Number

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_575, 16_384, 32_767
_ESCAPED = re.compile(r"[\0-\x08\v\f\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
"""What XML cannot hold, and the start of a text that Excel would take for an escape."""
_FIX = "Write CSV or Parquet."


def check_size(rows: int, names: Sequence[str]) -> None:
    for count, limit, what in ((rows, _MAX_ROWS, "rows below its header"), (len(names), _MAX_COLUMNS, "columns")):
        if count > limit:
            raise InputError(f"A workbook holds at most {limit:,} {what}, and this one needs {count:,}.", _FIX)
    check_cells(names, "the header", lambda _: "")


def check_cells(cells: Iterable[Any], column: str, place: Callable[[int], str]) -> None:
    """openpyxl would silently cut a long text. `place` says where the cell with an index comes from."""
    for index, cell in enumerate(cells):
        # An escape takes 7 characters, and Excel counts an emoji as 2.
        is_long = isinstance(cell, str | bytes) and len(cell) > _MAX_CHARACTERS // 7
        if is_long and len(_escaped(cell).encode("utf-16-le")) // 2 > _MAX_CHARACTERS:
            cause = f"a cell in {column} is longer than the {_MAX_CHARACTERS:,} characters that a workbook allows."
            raise InputError(cause, _FIX, place=place(index))


def write_workbook(rows: Iterable[Sequence[Any]], file: Path) -> None:
    """The first row is the header. All have passed the checks above."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    try:
        for row in rows:
            sheet.append([_cell(sheet, value) for value in row])
        # On a full disk, openpyxl would leave its archive open, to fail again when it is collected.
        book.save(archive := io.BytesIO())
    except BaseException as error:
        with suppress(Exception):
            sheet.close()
        # The rows go through a temporary file. lxml, which openpyxl uses if it is there, has its own error for that.
        if type(error).__name__ == "SerialisationError":
            raise OSError(errno.ENOSPC, f"no space is left in {tempfile.gettempdir()} (TMPDIR)") from None
        raise
    file.write_bytes(archive.getbuffer())


def _escaped(value: Any) -> str:
    return _ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))


def _cell(sheet: Any, value: Any) -> Any:
    """A workbook keeps 15 digits of a number, and no infinity or time zone. Those values become text."""
    if isinstance(value, Number) and re.fullmatch(r"-?\d{1,15}|-?(?=.{3,16}$)\d+\.\d+", value):
        return json.loads(value)
    is_exact = (isinstance(value, float) and not math.isinf(value)) or (isinstance(value, int) and abs(value) < 10**15)
    if value is None or is_exact or (isinstance(value, date | time) and not getattr(value, "tzinfo", None)):
        return value
    cell = openpyxl.cell.WriteOnlyCell(sheet, _escaped(value))
    # Otherwise a text that begins with = would be a formula.
    cell.data_type = "s"
    return cell
