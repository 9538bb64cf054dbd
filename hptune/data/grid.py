"""Makes a table of rows of cells, from a text file or a spreadsheet."""

import itertools
import statistics
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError, Problem
from hptune.data.header import Row, find_header
from hptune.data.table import CHUNK, TEXT, ReadOptions, Table

SAMPLE_ROWS = 200


def read_grid(rows: Iterator[Row], origin: str, options: ReadOptions, separator: str | None) -> Table:
    """A spreadsheet has no `separator`, and its rows end at their last filled cell."""
    blank_rows: list[Row] = []
    rows = _filled_rows(rows, blank_rows if options.keeps_rows else None)
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        raise InputError("the file is empty.", "Check that it is the right one.", place=origin)
    if separator is None:
        sample, rows = _crop_sheet(sample, rows)

    table = Table(origin, None, [])
    start, has_header = find_header(sample, origin, options)
    if start:
        first = "the header is" if has_header else "the rows begin"
        table.notices.append(f"{origin}: {first} on line {sample[start][0]}; the lines above it are not read.")
        sample = sample[start:]
    first_line = sample[0][0]
    if has_header:
        table.names = names = [cell.strip() for cell in sample.pop(0)[1]]
        # A trailing separator in the header alone makes no column.
        while not names[-1] and not any(len(cells) >= len(names) for _, cells in sample):
            names.pop()
    width = len(table.names) if table.names else statistics.mode(len(cells) for _, cells in sample)
    required = _required_cells(table.names or [""] * width, sample)

    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    lines = [table.lines]
    valid = _valid_rows(table, itertools.chain(sample, rows), required, separator)
    while chunk := list(itertools.islice(valid, CHUNK)):
        lines.append(np.array([line for line, _ in chunk]))
        for position, column in enumerate(chunks):
            column.append(pa.array([cells[position] if position < len(cells) else "" for _, cells in chunk], TEXT))
    table.columns, table.lines = [pa.chunked_array(column, TEXT) for column in chunks], np.concatenate(lines)
    _add_blank_rows(table, [row for row in blank_rows if row[0] > first_line], is_sheet=separator is None)
    return table


def _filled_rows(rows: Iterator[Row], blank_rows: list[Row] | None) -> Iterator[Row]:
    for row in rows:
        if "".join(row[1]).strip():
            yield row
        elif blank_rows is not None:
            blank_rows.append(row)


def _add_blank_rows(table: Table, blank_rows: list[Row], is_sheet: bool) -> None:
    """A row of empty cells is kept. So is an empty line between rows, in a sheet or where there is only one column."""
    last_line, width = table.lines.max(initial=0), len(table.columns)
    if kept := [
        line for line, cells in blank_rows if len(cells) == width or ((is_sheet or width == 1) and line < last_line)
    ]:
        lines = np.concatenate([table.lines, kept])
        order, blanks = np.argsort(lines), pa.array([""] * len(kept), TEXT)
        table.columns = [pa.chunked_array([*column.chunks, blanks]).take(order) for column in table.columns]
        table.lines = lines[order]


def _crop_sheet(sample: list[Row], rest: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """A sheet's rows, from its first used column to its last."""
    first = min(position for _, cells in sample for position, cell in enumerate(cells) if cell.strip())
    last = max(len(cells) for _, cells in sample)

    def crop(row: Row) -> Row:
        line, cells = row
        return line, (cells + [""] * (last - len(cells)))[first:]

    return list(map(crop, sample)), map(crop, rest)


def _required_cells(names: list[str], sample: list[Row]) -> int:
    """The number of columns, without the unnamed and mostly empty ones that trailing separators make."""
    for count in range(len(names), 1, -1):
        filled = sum(len(cells) >= count and bool(cells[count - 1].strip()) for _, cells in sample)
        if names[count - 1] or filled > len(sample) / 2:
            return count
    return 1


def _valid_rows(table: Table, rows: Iterator[Row], required: int, separator: str | None) -> Iterator[Row]:
    """Yields the rows that fit the table, and adds the others to `table.unread`."""
    header = (table.names or [])[:required]
    for line, cells in rows:
        if len(cells) < required:
            cause = f"the row has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, not {required}."
            table.unread.append((line, Problem("", cause, "Complete it.")))
        elif separator and "".join(cells[required:]).strip():
            # A separator inside some cell pushes the row's last cell into an extra column.
            count = max(number for number, cell in enumerate(cells, 1) if cell.strip())
            fix = f"Put text that holds {separator!r} in double quotes"
            fix += ", or name the last column." if count <= len(table.names or ()) else "."
            table.unread.append((line, Problem("", f"the row has {count} cells, not {required}.", fix)))
        elif header and cells[0].strip() == header[0] and list(map(str.strip, cells[:required])) == header:
            table.unread.append((line, Problem("", "the header is repeated here.", "Remove the line.")))
        else:
            yield line, cells
