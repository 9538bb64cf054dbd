"""Reads the rows that `predict` is given: the texts that the model needs, beside the columns as they were."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError, raise_problems, suggestion
from hptune.core.metrics import as_list
from hptune.data.cells import is_blank, reject_long
from hptune.data.column_lists import add_combined
from hptune.data.conversations import prompts
from hptune.data.header import UnclearHeader
from hptune.data.loaders import read_in_memory
from hptune.data.model_inputs import ModelInputs
from hptune.data.readers import read_table
from hptune.data.roles import NoRoles, assign_roles, is_column_name, plain_name, position_of
from hptune.data.shapes import Shape
from hptune.data.table import Layout, ReadOptions, Table
from hptune.data.tags import token_lists
from hptune.data.templates import add_filled_template, placeholders

Roles = tuple[str, ...]
_LIST_COLUMNS = ("tokens", "words", "messages", "conversations")


@dataclass(frozen=True)
class NewRows:
    original: pa.Table
    texts: pa.Table
    """By role."""
    blank: np.ndarray
    """True for a row that lacks a text."""
    is_guess: bool
    """Whether the one text got its role only for want of another column."""
    notices: list[str]


def read_new_table(location: str, inputs: ModelInputs, given: Mapping[str, Any], options: Mapping[str, Any]) -> Table:
    """`given` holds the columns that the user has named, and `options` any `header`, `sheet` and `encoding`."""
    names = [name for names in (*inputs.columns.values(), *given.values()) for name in as_list(names)]
    names = [name for name in (*names, *placeholders(inputs.template or "")) if isinstance(name, str)]
    layouts: list[Layout] = ["table"]
    if options.get("header") is None and not any(isinstance(name, str) or name for name in given.values()):
        # A first word is taken for a label only if the training file had one.
        by_training: dict[str, list[Layout]] = {"labelled lines": ["labelled lines"]}
        layouts += ["fasttext", "lines", *by_training.get(inputs.layout, [])]
    if inputs.target == "tags":
        layouts.append("conll")
    reading = ReadOptions(
        lambda cell: is_column_name(cell, [*names, *_LIST_COLUMNS]), layouts=tuple(layouts), keeps_rows=True, **options
    )
    try:
        return read_table(location, Path.cwd(), reading)
    except UnclearHeader:
        if inputs.header is None:
            raise
        return read_table(location, Path.cwd(), replace(reading, header=inputs.header))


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
    known = list(dict.fromkeys(role for roles in choices for role in roles))
    for role in given.keys() - set(known):
        raise InputError(f"{role} is not a text that this model reads.", suggestion(role, known), place="--columns")
    raise_problems(table.problems())
    if not table.columns:
        raise table.no_rows_error()
    originals = table.originals or list(table.columns)
    positions, is_guess = _find_roles(table, inputs, choices, given)
    texts = {role: _texts(table, role, position) for role, position in positions.items()}
    raise_problems(table.problems())
    blank = np.any([_is_blank(table, texts[role], position) for role, position in positions.items()], axis=0)
    roles_by_position = {position: role for role, position in positions.items()}
    names = table.names or [roles_by_position.get(n, f"column_{n}") for n in range(len(originals))]
    original = pa.Table.from_arrays(originals, names[: len(originals)])
    notices = [str(notice if isinstance(notice, str) else notice.with_flags()) for notice in table.notices]
    return NewRows(original, pa.table(texts), blank, is_guess, notices)


def _texts(table: Table, role: str, position: int) -> pa.Array:
    if role == "messages":
        return prompts(table, position)
    if role == "tokens":
        return token_lists(table, position)
    reject_long(table, column := table.text(position), f"the {role}")
    return column


def _is_blank(table: Table, texts: pa.Array, position: int) -> np.ndarray:
    """A template's own words do not make a text."""
    parts = table.parts.get(position)
    return np.all([is_blank(table.text(part)) for part in parts], axis=0) if parts else is_blank(texts)


def _find_roles(
    table: Table, inputs: ModelInputs, choices: Sequence[Roles], given: Mapping[str, Any]
) -> tuple[dict[str, int], bool]:
    """By the user's flags, or else as in the study, or else by the columns' names."""
    width, fixed = len(table.columns), dict[str, int]()
    for role, names in given.items():
        is_list = isinstance(names, list)
        fixed[role] = add_combined(table, role, names) if is_list else position_of(table, f"--columns {role}", names)
    if named := [roles for roles in choices if set(roles) == fixed.keys()]:
        choices = named
        if _fills_one_cell(inputs, fixed):
            fixed = _templated(table, inputs, fixed)
    else:
        fixed = _as_in_the_study(table, inputs, choices, fixed, width) | fixed
    shapes = [Shape("", roles) for roles in choices if fixed.keys() <= set(roles)]
    for shape in shapes:
        try:
            return assign_roles(table, fixed, [shape])[1], False
        except NoRoles:
            continue
    if not table.names and not fixed and width == len(choices[0]) == 2 and not table.has_lines:
        return {choices[0][0]: 0, choices[0][1]: 1}, False
    single = [roles[0] for roles in choices if len(roles) == 1]
    if width == 1 and single and not fixed:
        role = next((role for role in single if (role in ("tokens", "messages")) == _holds_lists(table)), single[0])
        return {role: 0}, True
    found = f"the columns are {', '.join(table.names[:width])}" if table.names else "there is no header"
    example = ",".join(f"{role}=COLUMN" for role in choices[0])
    cause = f"cannot tell which columns hold the {' and the '.join(choices[0])}: {found}."
    raise table.error(cause, f"Name them, as in --columns {example}.")


def _holds_lists(table: Table) -> bool:
    return table.holds_lists(0) or table.holds_objects(0)


def _as_in_the_study(
    table: Table, inputs: ModelInputs, choices: Sequence[Roles], taken: Mapping[str, int], width: int
) -> dict[str, int]:
    found, names = dict[str, int](), set(map(plain_name, table.names or ()))

    def has(name: int | str) -> bool:
        # Without the label's column, the positions may have shifted.
        return plain_name(name) in names if isinstance(name, str) else name < width and (width > 1 or name == 0)

    for role in (role for role in inputs.texts if role not in taken and any(role in roles for roles in choices)):
        columns = as_list(inputs.columns.get(role, []))
        if inputs.template and role == inputs.texts[0]:
            one_column = width == 1 and _fills_one_cell(inputs, {role: 0})
            found |= _templated(table, inputs, {role: 0}) if one_column else {role: _filled(table, inputs.template)}
        elif len(columns) > 1 and any(map(has, columns)):
            # A JSON row may leave out a key that is blank, such as Alpaca's `input`.
            if absent := [name for name in columns if not has(name)]:
                table.notices.append(
                    f"{table.origin}: it has no {absent[0]}, which was part of the {role} in training."
                )
            found[role] = add_combined(table, role, list(filter(has, columns)))
        elif (
            len(columns) == 1 and has(columns[0]) and (isinstance(columns[0], str) or not table.names or inputs.header)
        ):
            found[role] = position_of(table, f"the study's {role}", columns[0])
    return {role: position for role, position in found.items() if position not in taken.values()}


def _fills_one_cell(inputs: ModelInputs, fixed: Mapping[str, int]) -> bool:
    return inputs.texts[0] in fixed and len(set(placeholders(inputs.template or ""))) == 1


def _templated(table: Table, inputs: ModelInputs, fixed: Mapping[str, int]) -> dict[str, int]:
    """A template with one placeholder is filled from the role's column, whatever that is called."""
    role, template = inputs.texts[0], inputs.template or ""
    by_position = re.sub(r"\{\{|\}\}|(\{[^{}]+\})", lambda m: f"{{{fixed[role]}}}" if m[1] else m[0], template)
    return {**fixed, role: _filled(table, by_position)}


def _filled(table: Table, template: str) -> int:
    position = add_filled_template(table, template)
    # A row whose cells are all blank gets a blank prediction.
    table.rejected.clear()
    return position
