"""Finds the header, and any title above it, among a file's first rows."""

import itertools
import re
import statistics
from collections.abc import Callable

from hptune.core.errors import InputError
from hptune.data.table import ReadOptions

Row = tuple[int, list[str]]
"""A line's number and its cells."""

_NUMBER = re.compile(r"\s*+[-+]?(\d++[.,]?\d*+|[.,]\d++)([eE][-+]?\d++)?\s*+")


def find_header(sample: list[Row], origin: str, options: ReadOptions) -> tuple[int, bool]:
    """The index of the first row that is not a title, and whether that row is a header."""
    if options.header is False:
        return 0, False
    rows = [cells for _, cells in sample]
    width = statistics.mode(map(_count_filled, rows))
    if (start := _row_of_known_names(rows, width, options.is_column_name)) is not None:
        return start, True
    start = _count_titles(rows, width)
    is_header = options.header or _looks_like_header(rows[start:], options.is_column_name)
    if is_header is None:
        line, cells = sample[start]
        cause = f"cannot tell whether this row ({', '.join(cell[:40] for cell in cells)}) is a header."
        fix = "Add `header: true` or `header: false` under `data`."
        raise InputError(cause, fix, place=f"{origin}:{line}", flag_fix="Add --header or --no-header.")
    return start, is_header


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _are_short(cells: list[str]) -> bool:
    return all(len(cell.split()) <= 3 for cell in cells)


def _is_title(cells: list[str], width: int) -> bool:
    return _count_filled(cells) == 1 < width and bool(cells[0].strip())


def _row_of_known_names(rows: list[list[str]], width: int, is_column_name: Callable[[str], bool]) -> int | None:
    """The first row that names columns, if only titles are above it."""
    for index, cells in enumerate(rows[:10]):
        named = [position for position, cell in enumerate(cells) if is_column_name(cell)]
        # A class called "question" recurs further down; a column's name does not.
        recurs = any(n < len(later) and later[n] == cells[n] for n in named for later in rows[index + 1 :])
        like_names = _are_short(cells) and not any(map(_NUMBER.fullmatch, cells)) and not recurs
        if len(named) > 1 or (named and like_names and _count_filled(cells) >= width - 1 and len(cells) >= width):
            if not (_is_title(cells, width) and any(_count_filled(later) >= width for later in rows[index + 1 : 10])):
                return index
        elif _count_filled(cells) >= width and not any(sum(map(is_column_name, row)) > 1 for row in rows[:10]):
            break
    return None


def _count_titles(rows: list[list[str]], width: int) -> int:
    """How many one-cell rows are above a header of unknown names. Above rows of data, they may be bad rows."""
    count = len(list(itertools.takewhile(lambda cells: _is_title(cells, width), rows[:10])))
    return count if count < len(rows) and _are_short(rows[count]) and _could_be_header(rows[count:]) else 0


def _columns_below(rows: list[list[str]]) -> list[tuple[str, ...]]:
    return list(zip(*(cells for cells in rows[1:] if len(cells) == len(rows[0])), strict=True))


def _could_be_header(rows: list[list[str]]) -> bool:
    first, columns = rows[0], _columns_below(rows)
    if not columns or any(map(_NUMBER.fullmatch, first)):
        return False
    return not any(cell and cell in column for cell, column in zip(first, columns, strict=True))


def _looks_like_header(rows: list[list[str]], is_column_name: Callable[[str], bool]) -> bool | None:
    """Whether a first row of mostly unknown names is a header. None if it could be either."""
    first, columns = rows[0], _columns_below(rows)
    # pandas numbers the columns that have no names.
    numbered = [cell.strip() for cell in first if cell.strip()] == list(map(str, range(_count_filled(first))))
    if numbered and not all(_NUMBER.fullmatch(column[0]) for column in columns):
        return True
    if not _could_be_header(rows):
        return False
    above_numbers = above_classes = False
    for name, column in zip(first, columns, strict=True):
        if name.strip() and (cells := list(filter(str.strip, column))):
            above_numbers |= sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= 0.9 * len(cells)
            above_classes |= len(cells) >= 20 and len(set(cells)) <= len(cells) / 5
    sentences = [statistics.median(len(cell.split()) for cell in column) > 3 for column in columns]
    named, short = any(map(is_column_name, first)), _are_short(first)
    only_words = all(re.fullmatch(r"[^\W\d][\w ]*|", cell.strip()) for cell in first)
    single_words = any(sentences) and all(len(cell.split()) == 1 for cell in itertools.compress(first, sentences))
    if (above_numbers and (short or named)) or (above_classes and (named or (only_words and single_words))):
        return True
    return None if above_numbers or above_classes or named or (short and (only_words or any(sentences))) else False
