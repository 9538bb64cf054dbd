"""Makes a row's source or text from its columns, as `data.template` says."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError
from hptune.data.cells import is_blank
from hptune.data.column_names import position_of
from hptune.data.table import TEXT, Table

TEMPLATE_COLUMN = "(template)"
_PIECE = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


def _column(piece: str) -> int | str | None:
    if not re.fullmatch(r"\{[^{}]+\}", piece):
        return None
    return int(piece[1:-1]) if piece[1:-1].isdecimal() else piece[1:-1]


def pieces(template: str) -> list[tuple[str, int | str | None]]:
    """Each piece's text, with its column if it is a placeholder."""
    return [({"{{": "{", "}}": "}"}.get(piece, piece), _column(piece)) for piece in _PIECE.split(template)]


def placeholders(template: str) -> list[int | str]:
    return [name for _, name in pieces(template) if name is not None]


def joining_template(table: Table, first: int, second: int) -> str:
    return f"{{{table.name(first)}}}. {{{table.name(second)}}}"


def add_filled_template(table: Table, template: str) -> int:
    """Appends the filled template as a column, and returns its position."""
    positions = {name: position_of(table, "data.template", name) for name in placeholders(template)}
    if not positions:
        cause = f"data.template names no column of {table.origin}."
        raise InputError(cause, "Write one in braces: `summarize: {text}`.")
    cells = {name: table.text(position) for name, position in positions.items()}
    empty = np.all([is_blank(column) for column in cells.values()], axis=0)
    table.reject(empty, "every column that the template names is blank.", "Fill one in.")
    parts = [pa.scalar(text, TEXT) if name is None else cells[name] for text, name in pieces(template)]
    filled = pc.binary_join_element_wise(*parts, pa.scalar("", TEXT))
    return table.add_column(filled, TEMPLATE_COLUMN, list(positions.values()))
