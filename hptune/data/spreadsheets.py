"""A sheet of an xlsx workbook."""

import datetime
import io
import re
import shlex
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import openpyxl
import pyarrow as pa

from hptune.core.errors import InputError, one_line, suggestion
from hptune.data.grid import Row, read_grid
from hptune.data.limits import ExpansionLimit
from hptune.data.table import ReadOptions, Table

_CELL_SIZE = 64
"""What a cell counts towards the limit besides its text: about the size of its XML."""
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|FFF[EF]|005F(?=_x[0-9A-Fa-f]{4}_))_")
"""How Excel stores a character that XML cannot hold, and the underscore of a text that looks like such an escape."""


def read_workbook(raw: bytes, origin: str, options: ReadOptions, limit: ExpansionLimit) -> Table:
    try:
        with warnings.catch_warnings(action="ignore"):
            limit.check(part.file_size for part in zipfile.ZipFile(io.BytesIO(raw)).infolist())
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            sheet = _choose_sheet(book, options.sheet, origin, limit)
            table = read_grid(_rows(sheet, limit), origin, options, None)
            if options.keeps_rows:
                table.originals = _typed_columns(sheet, table)
            return table
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = f"this is not an xlsx workbook, or it is damaged ({one_line(error)})."
        fix = "If it is an archive, unpack it; otherwise save it as xlsx or CSV."
        raise InputError(cause, fix, place=origin) from None


def _choose_sheet(book: Any, name: str | None, origin: str, limit: ExpansionLimit) -> Any:
    if name is not None:
        if name not in book.sheetnames:
            raise InputError(f"no sheet is named {name}.", suggestion(name, book.sheetnames), place=origin)
        return book[name]
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    filled = [sheet for sheet in visible if any(cells for _, cells in _rows(sheet, limit))]
    if len(filled) > 1:
        cause = f"several sheets hold rows: {', '.join(sheet.title for sheet in filled)}."
        fix = f"Choose one under `data`, as in `sheet: {filled[0].title}`."
        flag_fix = f"Choose one, as in --sheet {shlex.quote(filled[0].title)}."
        raise InputError(cause, fix, place=origin, flag_fix=flag_fix)
    return (filled or book.worksheets)[0]


def _rows(sheet: Any, limit: ExpansionLimit) -> Iterator[Row]:
    # Some programs state a size that is too small, and the rows past it would go unread.
    sheet.reset_dimensions()
    size = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_text, row))
        # The archive's size does not show shared texts, nor the gaps that are filled in before a far cell.
        size += sum(map(len, cells)) + _CELL_SIZE * (len(cells) + 1)
        limit.check([size])
        while cells and not cells[-1]:
            cells.pop()
        yield number, cells


def _typed_columns(sheet: Any, table: Table) -> list[pa.ChunkedArray]:
    """A column that holds only numbers, only dates or only booleans keeps that type. Any other is text."""
    values: dict[str, Any] = {}
    texts = set()
    for cell in (cell for row in sheet.iter_rows(min_row=int(min(table.lines, default=1))) for cell in row):
        if isinstance(cell.value, str) or re.fullmatch("00+", cell.number_format or ""):
            texts.add(_text(cell))
        else:
            values[_text(cell)] = cell.value
    columns = []
    for column in table.columns:
        cells = column.to_pylist()
        with suppress(pa.ArrowException):
            if texts.isdisjoint(filter(None, cells)) and any(cells):
                column = pa.chunked_array([pa.array([values.get(cell) if cell else None for cell in cells])])
        columns.append(column)
    return columns


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format):
        return f"{value:0{len(cell.number_format)}}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
