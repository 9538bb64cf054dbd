"""Reads a column of dates, times or numbers, to put rows in order."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import numpy as np
import pyarrow.compute as pc

from hptune.data.numbers import as_number
from hptune.data.table import Table

_DAYS = (
    *(order.replace("/", mark) for order in ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y") for mark in "/-."),
    *("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
)
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %Z")
_TIME_NAME = re.compile(r"(?<![a-z])(date|timestamp|created|year|ts)(?![a-z])|_at$", re.IGNORECASE)
_SAMPLE_CELLS = 5

_Parser = Callable[[str], float]
"""Gives NaN for a cell in another format."""


def _in_seconds(*ways: Callable[[str], datetime]) -> _Parser:
    def parse(cell: str) -> float:
        for way in ways:
            try:
                moment = way(cell)
            except (ValueError, OverflowError):
                continue
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return math.nan

    return parse


def _pattern(pattern: str) -> Callable[[str], datetime]:
    return lambda cell: datetime.strptime(cell, pattern)


_DATE_PARSERS = (
    _in_seconds(datetime.fromisoformat),
    *(_in_seconds(*(_pattern(day + hour) for hour in _HOURS)) for day in _DAYS),
    _in_seconds(_pattern("%Y-%m"), _pattern("%b %Y"), _pattern("%B %Y"), _pattern("%a %b %d %H:%M:%S %z %Y")),
    _in_seconds(parsedate_to_datetime),
)


def _fitting(parsers: Sequence[_Parser], cells: Sequence[str]) -> list[_Parser]:
    """Those that read most of a few cells."""
    cells = [cell.strip() for cell in cells[:_SAMPLE_CELLS]]
    return [parse for parse in parsers if sum(math.isfinite(parse(cell)) for cell in cells) > len(cells) / 2]


def holds_dates(table: Table, position: int) -> bool:
    """Numbers count only under a name that says so."""
    cells = [cell for cell in table.sample_texts(position) if len(cell) < 40]
    if len(set(cells)) < 2:
        return False
    if _fitting([as_number], cells):
        return _TIME_NAME.search(str(table.name(position))) is not None
    return any(map(str.isdigit, cells[0])) and bool(_fitting(_DATE_PARSERS, cells))


def parse_times(table: Table, position: int) -> np.ndarray:
    """A number for each row that is higher for a later one, or NaN. All cells are read in one format."""
    column, name = pc.utf8_trim_whitespace(table.text(position)).dictionary_encode(), table.name(position)
    cells, fix = column.dictionary.to_pylist(), "Write dates as 2025-01-31 or 2025-01-31 14:30."
    sample = list(filter(None, cells))
    parsers = _fitting([as_number], sample) or _fitting(_DATE_PARSERS[:1], sample)
    # A day over 12 anywhere in the column tells which comes first.
    parsers = parsers or _fitting(_DATE_PARSERS, sample)
    readings = [np.fromiter(map(parse, cells), float) for parse in parsers]
    if not readings:
        raise table.error(f"column {name} (data.order_by) holds neither dates nor numbers.", fix)
    most = max(np.isfinite(times).sum() for times in readings)
    best, *others = (times for times in readings if np.isfinite(times).sum() == most)
    if any((np.argsort(times, kind="stable") != np.argsort(best, kind="stable")).any() for times in others):
        raise table.error(f"the dates in column {name} could have the day or the month first.", fix)
    return best[column.indices.to_numpy()]
