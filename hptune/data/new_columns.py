"""Finds the columns of new rows that hold a trained model's texts."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hptune.core.errors import InputError
from hptune.core.metrics import as_list
from hptune.data.cells import Texts
from hptune.data.column_lists import add_combined, locate_columns
from hptune.data.column_names import plain_name, position_of
from hptune.data.column_types import column_type
from hptune.data.model_inputs import ModelInputs
from hptune.data.roles import NoRoles, assign_roles, unused_columns
from hptune.data.row_checks import holds_sentences
from hptune.data.shapes import Shape
from hptune.data.table import Table
from hptune.data.templates import add_filled_template, placeholders

Roles = tuple[str, ...]


class Found(NamedTuple):
    positions: dict[str, int]
    is_only_column: bool = False
    """Whether nothing names the column, which was taken because there is no other."""


def find_columns(table: Table, inputs: ModelInputs, choices: Sequence[Roles], given: Mapping[str, Any]) -> Found:
    """By the user's flags, then as in the study, then by the columns' names. `choices` are the usable sets of roles."""
    width = len(table.columns)
    fixed = locate_columns(table, given, "--columns ")
    if complete := [roles for roles in choices if set(roles) == fixed.keys()]:
        return Found(_templated(table, inputs, {role: fixed[role] for role in complete[0]}))
    single = [roles[0] for roles in choices if len(roles) == 1]
    # A lone column needs no position, and may have any name.
    if width > 1 or not single:
        fixed = _as_in_the_study(table, inputs, fixed, choices) | fixed
    for roles in (roles for roles in choices if fixed.keys() <= set(roles)):
        try:
            positions = assign_roles(table, fixed, [Shape("", roles)])[1]
        except NoRoles:
            continue
        return Found(positions if table.parts else _templated(table, inputs, positions))
    if width == 1 and single:
        named = [role for role in single if table.names and inputs.columns.get(role) == table.names[0]]
        suitable = [
            role for role in single if isinstance(column_type(role, inputs.as_shape), Texts) != table.is_nested(0)
        ]
        return Found(_templated(table, inputs, {(named or suitable or single)[0]: 0}), is_only_column=not named)
    if not (table.names or table.has_lines or fixed) and width == len(choices[0]):
        # Tuples from Python.
        return Found(_templated(table, inputs, {role: position for position, role in enumerate(choices[0])}))
    raise _unclear(table, inputs, choices[0], width)


def _unclear(table: Table, inputs: ModelInputs, roles: Roles, width: int) -> InputError:
    found = f"the columns are {', '.join(table.names[:width])}" if table.names else "there is no header"
    cause = f"cannot tell which columns hold the {' and the '.join(roles)}: {found}."
    if len(set(placeholders(inputs.template or ""))) > 1:
        return table.error(
            cause, f"The study's template is {inputs.template!r}. Give one for this file with --template."
        )
    return table.error(cause, f"Name them, as in --columns {','.join(f'{role}=COLUMN' for role in roles)}.")


def _as_in_the_study(
    table: Table, inputs: ModelInputs, taken: Mapping[str, int], choices: Sequence[Roles]
) -> dict[str, int]:
    found, locate = dict[str, int](), _locator(table, inputs)
    wanted = [role for role in inputs.texts if role not in taken and any(role in roles for roles in choices)]
    by_position: list[int] = []
    for role in wanted:
        has_template = inputs.template and role == inputs.texts[0]
        names = placeholders(inputs.template or "") if has_template else as_list(inputs.columns.get(role, []))
        located = {name: position for name in names if (position := locate(name)) is not None}
        by_position += [position for name, position in located.items() if isinstance(name, int)]
        missing = [name for name in names if name not in located]
        if has_template and missing and len(set(names)) > 1:
            raise _unclear(table, inputs, choices[0], len(table.columns))
        if not located or set(located.values()) & set(taken.values()):
            continue
        if has_template:
            found[role] = _fill(table, inputs.template or "", located.__getitem__)
        elif len(names) == 1:
            found[role] = located[names[0]]
        else:
            # A JSON file leaves out a key that is always blank, such as Alpaca's `input`.
            table.notices += [f"{table.origin}: it has no {name}, which was part of the {role}." for name in missing]
            found[role] = add_combined(table, role, list(located.values()))
    # Unlike a name, a position may point to anything in another file.
    others = unused_columns(table, {**found, **taken})
    if not all(holds_sentences(table, n) for n in by_position) and any(holds_sentences(table, n) for n in others):
        raise _unclear(table, inputs, choices[0], len(table.columns) - len(table.parts))
    return found


def _locator(table: Table, inputs: ModelInputs) -> Callable[[int | str], int | None]:
    """A function from a column of the training file to its position in this table, if it has one."""
    width, names = len(table.columns), list(map(plain_name, table.names or ()))
    targets = [n for role in (inputs.target, "target") for n in as_list(inputs.columns.get(role or "", []))]
    dropped = [n for n in targets if isinstance(n, int)] if width < inputs.width else []

    def locate(column: int | str) -> int | None:
        if isinstance(column, str):
            return position_of(table, "--columns", column) if plain_name(column) in names else None
        if not inputs.width:
            return column if column < width else None
        # The file is laid out like the training file, with or without its labels.
        return column - sum(n < column for n in dropped) if width + len(dropped) == inputs.width else None

    return locate


def _templated(table: Table, inputs: ModelInputs, positions: dict[str, int]) -> dict[str, int]:
    """A template with one placeholder is filled from the role's column, whatever that is called."""
    role = inputs.texts[0]
    if not inputs.template or role not in positions:
        return positions
    if len(set(placeholders(inputs.template))) > 1:
        cause = f"the {role} is read as it is, without the study's template {inputs.template!r}"
        table.notices.append(f"{table.origin}: {cause}. To join columns in that way, add --template.")
        return positions
    return {**positions, role: _fill(table, inputs.template, lambda _: positions[role])}


def _fill(table: Table, template: str, locate: Callable[[int | str], int]) -> int:
    def by_position(match: re.Match[str]) -> str:
        return f"{{{locate(placeholders(match[1])[0])}}}" if match[1] else match[0]

    position = add_filled_template(table, re.sub(r"\{\{|\}\}|(\{[^{}]+\})", by_position, template))
    # A row whose cells are all blank is no error here: it gets a blank prediction.
    table.rejected.clear()
    return position
