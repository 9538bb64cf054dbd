"""Writes rows, a batch at a time, in the format of a file's suffix."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from datetime import date, time
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError
from hptune.core.spreadsheet_text import csv_cell
from hptune.data.nested import Number, to_json
from hptune.data.table import OBJECTS, TEXT

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_XLSX_ROWS, _XLSX_CHARACTERS = 1_048_575, 32_767


def check_suffix(file: Path, flag: str, others: tuple[str, ...] = ()) -> str:
    if (suffix := file.suffix.lower()) not in (allowed := (*SUFFIXES, *others)):
        cause = "cannot tell a format that hptune writes from its suffix."
        raise InputError(cause, f"End it with one of: {', '.join(allowed)}.", place=f"{flag} {file}")
    return suffix


def write_rows(batches: Iterable[pa.Table], file: Path, suffix: str) -> None:
    """There is at least one batch, and all have the same columns."""
    if suffix == ".parquet":
        _write_parquet(iter(batches), file)
    elif suffix == ".xlsx":
        _write_workbook(batches, file)
    else:
        with file.open("w", encoding="utf-8", newline="") as stream:
            if suffix in (".csv", ".tsv"):
                write_csv(batches, stream, "\t" if suffix == ".tsv" else ",")
            else:
                _write_json(batches, stream, as_array=suffix == ".json")


def write_vectors(batches: Iterable[pa.ChunkedArray], rows: int, width: int, file: Path) -> None:
    """A missing vector is a row of NaN."""
    with file.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
        for batch in batches:
            vectors = np.full((len(batch), width), np.nan, "<f4")
            vectors[batch.is_valid().to_numpy()] = batch.combine_chunks().flatten().to_numpy().reshape(-1, width)
            stream.write(vectors.tobytes())


def write_csv(batches: Iterable[pa.Table], stream: TextIO, separator: str = ",") -> None:
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    for index, batch in enumerate(batches):
        if index == 0:
            writer.writerow(map(csv_cell, batch.column_names))
        writer.writerows(map(csv_cell, row) for row in zip(*map(_plain_cells, batch.columns), strict=True))


def _plain_cells(column: pa.ChunkedArray) -> list[Any]:
    """With lists and objects written out."""
    if column.type == OBJECTS:
        return [
            json.loads(cell) if cell[0] == '"' or cell == "null" else Number(cell) for cell in _json(column, "null")
        ]
    return [to_json(cell) if isinstance(cell, list | dict) else cell for cell in column.to_pylist()]


def _json(column: pa.ChunkedArray, absent: str) -> list[str]:
    cells = column.to_pylist()
    return [cell or absent for cell in cells] if column.type == OBJECTS else list(map(to_json, cells))


def _write_json(batches: Iterable[pa.Table], stream: TextIO, as_array: bool) -> None:
    before = "[\n" if as_array else ""
    for batch in batches:
        keys = list(map(to_json, batch.column_names))
        for row in zip(*(_json(column, "") for column in batch.columns), strict=True):
            members = ", ".join(f"{key}: {cell}" for key, cell in zip(keys, row, strict=True) if cell)
            stream.write(f"{before}{{{members}}}" if as_array else f"{{{members}}}\n")
            before = ",\n"
    if as_array:
        stream.write("\n]\n" if before == ",\n" else "[]\n")


def python_rows(rows: pa.Table) -> list[dict[str, Any]]:
    columns = [map(json.loads, _json(c, "null")) if c.type == OBJECTS else c.to_pylist() for c in rows.columns]
    return [dict(zip(rows.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def with_arrow_types(rows: pa.Table) -> pa.Table:
    """A JSON file's columns get the type that their values share, or else they become text."""
    for position, column in enumerate(rows.columns):
        if column.type == OBJECTS:
            try:
                typed = pa.array(map(json.loads, _json(column, "null")))
            except (pa.ArrowException, OverflowError, UnicodeError):
                typed = None
            # Parquet has no type for an object without keys.
            if typed is None or "struct<>" in str(typed.type):
                typed = pa.array((cell and str(cell) for cell in _plain_cells(column)), TEXT)
            rows = rows.set_column(position, rows.column_names[position], typed)
    return rows


def _write_parquet(batches: Iterator[pa.Table], file: Path) -> None:
    from pyarrow.parquet import ParquetWriter

    first = next(batches)
    with ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch)


def _write_workbook(batches: Iterable[pa.Table], file: Path) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet, count = book.create_sheet(), 0

    def cell(value: Any) -> Any:
        if isinstance(value, Number) and re.fullmatch(r"-?\d{1,15}|-?[\d.]{1,16}(?<=\d)", value):
            return json.loads(value)
        # A workbook keeps 15 digits of a number, and no time zone.
        is_exact = isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15)
        if value is None or is_exact or (isinstance(value, date | time) and not getattr(value, "tzinfo", None)):
            return value
        if len(text := str(value)) > _XLSX_CHARACTERS:
            raise InputError(f"a cell of a workbook holds at most {_XLSX_CHARACTERS:,} characters.", "Write Parquet.")
        # Excel's own way to store a control character.
        written = openpyxl.cell.WriteOnlyCell(
            sheet, re.sub(r"[\0-\x08\v\f\x0e-\x1f]", lambda m: f"_x{ord(m[0]):04X}_", text)
        )
        # Otherwise a text that begins with = would be a formula.
        written.data_type = "s"
        return written

    try:
        for index, batch in enumerate(batches):
            if index == 0:
                sheet.append(list(map(cell, batch.column_names)))
            if (count := count + len(batch)) > _XLSX_ROWS:
                raise InputError(f"a workbook holds at most {_XLSX_ROWS:,} rows.", "Write CSV or Parquet.")
            for row in zip(*map(_plain_cells, batch.columns), strict=True):
                sheet.append(list(map(cell, row)))
    finally:
        # Saving also removes openpyxl's temporary file.
        book.save(file)
