"""Reads the rows that `predict` is given: the texts that the model needs, beside the columns as they were."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError, raise_problems
from hptune.core.metrics import as_list
from hptune.data.cells import Column, is_blank, reject_long
from hptune.data.column_names import column_names
from hptune.data.column_types import NAMED_TYPES, column_type, header_names, written
from hptune.data.loaders import read_in_memory
from hptune.data.model_inputs import ModelInputs
from hptune.data.new_columns import Roles, find_columns
from hptune.data.readers import read_table
from hptune.data.roles import check_roles, column_name_test
from hptune.data.table import Layout, ReadOptions, Table
from hptune.data.templates import placeholders


@dataclass(frozen=True)
class NewRows:
    original: pa.Table
    texts: pa.Table
    """By role."""
    blank: np.ndarray
    """True for a row that lacks a text."""
    sizes: np.ndarray
    """The bytes of each row's texts."""
    is_only_column: bool
    """Whether nothing names the text's column, which was taken because there is no other."""
    columns: dict[str, Any]
    """The column or the columns that each role was read from."""
    notices: list[str]


def read_new_table(location: str, inputs: ModelInputs, given: Mapping[str, Any], options: Mapping[str, Any]) -> Table:
    """`given` holds the columns that the user has named, and `options` any `header`, `sheet` and `encoding`."""
    names = [name for names in (*inputs.columns.values(), *given.values()) for name in as_list(names)]
    names = [name for name in (*names, *placeholders(inputs.template or "")) if isinstance(name, str)]
    layouts: list[Layout] = ["conll", "table"] if inputs.target == "tags" else ["table"]
    # Naming column 0 does not say that a file has columns.
    if options.get("header") is None and all(name == 0 for name in given.values()):
        layouts += ["fasttext", "lines"]
    names += [*header_names([inputs.as_shape]), *(kind.role for kind in NAMED_TYPES)]
    reading = ReadOptions(column_name_test(names), layouts=tuple(layouts), keeps_rows=True, **options)
    table = read_table(location, Path.cwd(), reading)
    if (table.layout, inputs.layout) != ("lines", "labelled lines"):
        return table
    # The lines begin with labels, as in training, only if those are the model's classes.
    first_words = [line.split(maxsplit=1)[0] for line in table.cells(0) if line.strip()]
    if np.isin(first_words, inputs.classes).mean() < 0.9:
        return table
    return read_table(location, Path.cwd(), replace(reading, layouts=("labelled lines",)))


def table_in_memory(rows: Any, inputs: ModelInputs) -> Table:
    """From any table that a study takes, or from a list of texts, of pairs, of conversations or of lists of words."""
    if isinstance(rows, str):
        raise InputError("predict takes many rows.", "Put a single text in a list, and give a file as a Path.")
    if not isinstance(rows, Mapping) and not any(hasattr(rows, name) for name in ("columns", "column_names")):
        is_one_cell = inputs.target == "tags" or inputs.chat_template
        rows = [
            row if isinstance(row, Mapping) or (isinstance(row, list | tuple) and not is_one_cell) else [row]
            for row in rows
        ]
    return read_in_memory(rows, "the rows", keeps_originals=True)


def new_rows(table: Table, inputs: ModelInputs, choices: Sequence[Roles], given: Mapping[str, Any]) -> NewRows:
    """`choices` are the sets of roles that the model can read, the preferred first."""
    known = [role for roles in choices for role in roles]
    check_roles(given, known, "a text that this model reads", lambda _: "--columns")
    raise_problems(table.problems())
    if not table.columns:
        raise table.no_rows_error()
    originals = table.originals or list(table.columns)
    positions, is_only_column = find_columns(table, inputs, choices, given)
    shape = inputs.as_shape
    texts = pa.table({role: column_type(role, shape).read(Column(table, role, positions)) for role in positions})
    plain = written(texts, shape)
    for role in positions:
        reject_long(table, plain[role], f"the {role}")
    raise_problems(table.problems())
    blank = np.any([_is_blank(table, plain[role], position) for role, position in positions.items()], axis=0)
    sizes = np.sum([pc.binary_length(column).to_numpy() for column in plain.columns], axis=0)
    roles_by_position = {position: role for role, position in positions.items()}
    names = table.names or [roles_by_position.get(n, f"column_{n}") for n in range(len(originals))]
    original = pa.Table.from_arrays(originals, names[: len(originals)])
    notices = [str(notice if isinstance(notice, str) else notice.with_flags()) for notice in table.notices]
    columns = {role: column_names(table, position) for role, position in positions.items()}
    return NewRows(original, texts, blank, sizes, is_only_column, columns, notices)


def _is_blank(table: Table, texts: pa.Array, position: int) -> np.ndarray:
    """A template's own words do not make a text."""
    parts = table.parts.get(position)
    return np.all([is_blank(table.text(part)) for part in parts], axis=0) if parts else is_blank(texts)
