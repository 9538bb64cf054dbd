"""CSV and TSV files, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from hptune.config.errors import InputError, refuse
from hptune.data.table import TEXT, Table

Row = tuple[int, list[str]]

_SEPARATORS = ("\t", ",", ";", "|")
_SAMPLE = 200
_CHUNK = 50_000
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')

csv.field_size_limit(2**31 - 1)


def read_delimited(text: str, origin: str, header: bool | None, is_column_name: Callable[[str], bool]) -> Table:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text):
        separator, text = declared[1], text[declared.end() :]
    elif _is_one_column(text, is_column_name):
        separator = "\t" if ".tsv" in origin.lower() else ","
    else:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(text, candidate, is_column_name))
    rows = _rows(text, separator, origin)
    sample = list(itertools.islice(rows, _SAMPLE))
    if not sample:
        raise InputError(f"{origin}: the file is empty. Check that it is the right one.")

    notices = []
    start = None if header is False else _header_row(sample, is_column_name)
    if start:
        notices.append(f"{origin}: the header is on line {sample[start][0]}; what stands above it is not read.")
        sample = sample[start:]
    names = None
    if start is not None or header or (header is None and _looks_like_header(sample, origin)):
        names = [cell.strip() for cell in sample.pop(0)[1]]
        # A separator that ends the header alone makes no column.
        while not names[-1] and not any(len(cells) >= len(names) for _, cells in sample):
            names.pop()
    width = len(names) if names else Counter(len(cells) for _, cells in sample).most_common(1)[0][0]

    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    lines, problems = [], []
    rows = itertools.chain(sample, rows)
    while chunk := list(itertools.islice(rows, _CHUNK)):
        for line, cells in chunk:
            lines.append(line)
            if len(cells) < width or "".join(cells[width:]).strip():
                problems.append(
                    f"{origin}:{line}: the row has {len(cells)} cells, not {width}. "
                    f"Complete it, and put text that holds {separator!r} in double quotes."
                )
            elif names and cells[: len(names)] == names:
                problems.append(f"{origin}:{line}: the header stands here again. Remove the line.")
        if not problems:
            for position, column in enumerate(chunks):
                column.append(pa.array([cells[position] for _, cells in chunk], TEXT))
    refuse(problems, most=5)
    return Table(origin, names, [pa.chunked_array(column, TEXT) for column in chunks], np.array(lines), notices)


def _is_one_column(text: str, is_column_name: Callable[[str], bool]) -> bool:
    """Whether the first line is one column's name, and not a title above a header."""
    first, *others = text.lstrip().split("\n", 10)[:10]
    headers = [line for line in others if sum(map(is_column_name, re.split(r'[\t,;|"]+', line))) > 1]
    return "\t" not in first and is_column_name(first.strip('"')) and not headers


def _fit(text: str, separator: str, is_column_name: Callable[[str], bool]) -> tuple[int, float]:
    """How well a separator explains the start of a file: by column names first, then by rows of equal width."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text[:500_000]), delimiter=separator, quoting=quoting, skipinitialspace=True)
    rows = [cells for cells in itertools.islice(reader, _SAMPLE) if "".join(cells).strip()]
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    if not widths:
        return 0, 0.0
    named = max(sum(is_column_name(cell.strip('"')) for cell in cells) for cells in rows[:10])
    share = widths.most_common(1)[0][1] / len(rows)
    # Decimal commas make every row of a semicolon file look like two comma-separated cells.
    return named if named > 1 else 0, share - 0.001 * (separator == ",")


def _rows(text: str, separator: str, origin: str) -> Iterator[Row]:
    rows = _tab_rows(text) if separator == "\t" else None
    return (row for row in rows or _quoted_rows(text, separator, origin) if "".join(row[1]).strip())


def _tab_rows(text: str) -> Iterator[Row] | None:
    """One row a line, unless some cell spans lines or holds a tab. A bare quote is then just a character."""
    lines = text.split("\n")
    body = itertools.dropwhile(lambda line: "\t" not in line, lines)
    if len({line.count("\t") for line in body if line.strip()}) > 1:
        return None
    # A program that quotes cells does so for every cell that holds a quote.
    quoted = all(_QUOTED.fullmatch(cell) for line in lines if '"' in line for cell in line.split("\t") if '"' in cell)

    def content(cell: str) -> str:
        return cell[1:-1].replace('""', '"') if quoted and '"' in cell else cell

    return ((number, [content(cell) for cell in line.split("\t")]) for number, line in enumerate(lines, 1))


def _quoted_rows(text: str, separator: str, origin: str) -> Iterator[Row]:
    first = text.lstrip().partition("\n")[0]
    spaced = first.count(separator) == first.count(f"{separator} ") > 0
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and any(_swallows_rows(cell, separator, len(cells)) for cell in cells):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{origin}:{line}: a cell opens with a double quote that does not close at the cell's end. "
            'Put the whole cell in quotes, and write each quote inside it twice ("").'
        ) from None


def _swallows_rows(cell: str, separator: str, width: int) -> bool:
    return separator == "\t" and "\n" in cell and cell.count("\t") >= max(width - 1, 1) * cell.count("\n")


def _header_row(sample: list[Row], is_column_name: Callable[[str], bool]) -> int | None:
    """The first row that names columns, if only titles stand above it."""
    width = Counter(_filled(cells) for _, cells in sample).most_common(1)[0][0]
    for index, (_, cells) in enumerate(sample[:10]):
        named = [position for position, cell in enumerate(cells) if is_column_name(cell)]
        # A class called "question" recurs further down; a column's name does not.
        recurs = any(later[at : at + 1] == [cells[at]] for at in named for _, later in sample[index + 1 :])
        short = all(len(cell.split()) <= 3 and not _NUMBER.fullmatch(cell) for cell in cells)
        if len(named) > 1 or (named and short and not recurs and _filled(cells) >= width - 1 and len(cells) >= width):
            return index
        if _filled(cells) >= width and not any(sum(map(is_column_name, later)) > 1 for _, later in sample[:10]):
            break
    return None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _looks_like_header(sample: list[Row], origin: str) -> bool:
    """Whether a first row that holds no known column name is a header all the same."""
    line, first = sample[0]
    body = [cells for _, cells in sample[1:] if len(cells) == len(first)]
    if not body or any(_NUMBER.fullmatch(cell) or len(cell.split()) > 3 for cell in first):
        return False
    columns = list(zip(*body, strict=True))
    if any(cell and cell in column for cell, column in zip(first, columns, strict=True)):
        return False
    if any(name and all(map(_NUMBER.fullmatch, column)) for name, column in zip(first, columns, strict=True)):
        return True
    if all(statistics.median(len(cell.split()) for cell in column) <= 3 for column in columns):
        return all(re.fullmatch(r"[A-Za-z_ ]*", cell) for cell in first) and _ambiguous(origin, line, first)
    return _ambiguous(origin, line, first)


def _ambiguous(origin: str, line: int, cells: list[str]) -> bool:
    raise InputError(
        f"{origin}:{line}: cannot tell whether this row ({', '.join(cells)}) is a header. "
        "Add `header: true` or `header: false` under `data`, and give the roles in `columns`."
    )
