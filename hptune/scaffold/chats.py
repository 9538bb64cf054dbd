"""Recognizes conversations that several columns make, before those are taken for texts and labels."""

from dataclasses import replace
from typing import Any

from hptune.config.schema import DataSpec
from hptune.core.errors import InputError
from hptune.data.chat_columns import OPTIONAL_ROLES, holds_turns, optional_columns
from hptune.data.column_lists import locate_columns
from hptune.data.column_names import column_names
from hptune.data.roles import assign_roles, columns_named_for
from hptune.data.table import Table
from hptune.data.templates import add_filled_template
from hptune.scaffold import layouts
from hptune.scaffold.column_kinds import CLASS_KINDS, column_kinds
from hptune.scaffold.task_lookup import LANGUAGE_MODELS, shapes_of


def chat_columns(table: Table, spec: DataSpec) -> dict[str, Any]:
    """`data.columns` for such rows, and otherwise nothing.

    A system prompt and tools are left to be found by name in each split, since a file of JSON may lack their keys.
    """
    table, task = replace(table, columns=list(table.columns), parts=dict(table.parts)), LANGUAGE_MODELS[0]
    fixed = locate_columns(table, spec.columns, "--columns ")
    flagged = {role: fixed.pop(role) for role in OPTIONAL_ROLES if role in fixed}
    if spec.template:
        fixed["source"] = add_filled_template(table, spec.template)
    found = layouts.recognize(table, task, fixed)
    prompts, completions = columns_named_for(table, "source"), columns_named_for(table, "target")
    # A prompt's turns are not the whole conversation.
    if not (prompts and completions and found.get("messages") in prompts + completions):
        fixed |= locate_columns(table, found, "--columns ")
    try:
        _, positions = assign_roles(table, fixed, [shape for shape in shapes_of(task) if "text" not in shape.roles])
    except InputError:
        if flagged:
            raise
        return {}
    # Among translations, a column `system` holds the names of systems. Beside classes, it is a fact about the row.
    others = optional_columns(table, positions, spec.columns).values()
    has_prompts = any(" " in str(cell).strip() for position in others for cell in table.sample(position))
    has_prompts = has_prompts and "target" in positions and column_kinds(table)[positions["target"]] not in CLASS_KINDS
    has_turns = any(holds_turns(table, position) for position in positions.values())
    if not (flagged or ("messages" not in positions and (has_prompts or has_turns))):
        return {}
    if spec.template:
        del positions["source"]
    return {role: column_names(table, position) for role, position in positions.items()} | spec.columns
