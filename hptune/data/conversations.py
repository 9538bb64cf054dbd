"""The column type of chat rows: a list of turns, each with a `role` and its `content`.

An assistant's turn may also have `reasoning_content`, `tool_calls`, and a `weight` of 0 if it is only context. A row's
tools are a first turn of their own, with the role `tools` and their JSON as its content.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from hptune.core.errors import InputError, brief
from hptune.data.cells import Column, ColumnType
from hptune.data.nested import parse_written_out, to_json
from hptune.data.table import TEXT, Table
from hptune.data.tool_calls import calls_in, link_results

Turn = dict[str, Any]

TOOLS = "tools"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALLERS = ("function_call", "tool_call")
"""ShareGPT's speakers whose text is a call."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_FORMAT = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'


class _TurnsScalar(pa.ExtensionScalar):
    def as_py(self, **_: Any) -> list[Turn]:
        return json.loads(self.value.as_py() or "[]")


class _Turns(pa.ExtensionType):
    """Kept as JSON, because a struct would give every turn every key, and chat templates test for keys."""

    def __init__(self) -> None:
        super().__init__(TEXT, "hptune.turns")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_: Any) -> "_Turns":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _TurnsScalar


TURNS = _Turns()


class Conversations(ColumnType):
    """Reads `messages` with role and content, and ShareGPT's turns with from and value."""

    role, names = "messages", ("conversations", "conversation", "turns", "chat", "dialog", "dialogue")

    def detect(self, table: Table, position: int) -> bool:
        cells = (parse_written_out(cell) if isinstance(cell, str) else cell for cell in table.sample(position)[:20])
        turns = (turn for cell in cells if isinstance(cell, list) for turn in cell)
        return any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)

    def read(self, column: Column) -> pa.Array:
        return TURNS.wrap_array(_mapped(column, _prompt, blank_is_empty=True))

    def parse(self, column: Column) -> pa.Array:
        return TURNS.wrap_array(column.checked(_mapped(column, _answered)))

    def written(self, values: pa.Array) -> pa.Array:
        return values.storage

    def show(self, value: Any) -> str:
        return " ".join(turn["content"] for turn in value if turn["role"] != TOOLS)


def uses_tools(rows: pa.Table) -> bool:
    if "messages" not in rows.column_names or rows["messages"].type != TURNS:
        return False
    # Inside a turn's text, these quotation marks would be escaped.
    found = pc.match_substring_regex(rows["messages"].cast(TEXT), '"role": "tools?"|"tool_calls": ')
    return bool(pc.any(found).as_py())


def is_answer(turn: Turn) -> bool:
    """Whether the model learns to write this turn."""
    return turn["role"] == "assistant" and "weight" not in turn


def _mapped(column: Column, convert: Callable[[list[Turn]], str], blank_is_empty: bool = False) -> pa.Array:
    table, position = column.table, column.position
    if table.columns[position].type == TURNS:
        # Several columns were joined into this one, whose turns have been read already.
        table = replace(table, columns=[table.columns[position].storage])
        return table.map_rows(lambda cell: convert(json.loads(cell or "[]")), 0)
    read = cell_reader(table, position)
    return table.map_rows(lambda cell: convert([] if blank_is_empty and not cell else turns_in(read(cell))), position)


def cell_reader(table: Table, position: int) -> Callable[[Any], Any]:
    """Parquet gives every object the keys that any has, with nulls. In JSON, a null argument is meant."""
    return _without_nulls if pa.types.is_nested(table.columns[position].type) else lambda cell: cell


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _prompt(turns: list[Turn]) -> str:
    """A conversation up to the last turn of the user or of a tool, which is to be answered. Blank if there is none."""
    asked = [number for number, turn in enumerate(turns, 1) if turn["role"] in ("user", "tool")]
    return json.dumps(link_results(turns[: asked[-1]]), ensure_ascii=False) if asked else ""


def _answered(turns: list[Turn]) -> str:
    roles = [turn["role"] for turn in turns]
    if "user" not in roles or "assistant" not in (roles := roles[roles.index("user") :]):
        raise InputError("no assistant turn follows a user turn, so there is nothing to learn.", "Add the answer.")
    if not any(map(is_answer, turns[-len(roles) :])):
        raise InputError("every answer has weight 0, so there is nothing to learn.", "Remove a weight, or the row.")
    return json.dumps(link_results(turns), ensure_ascii=False)


def turns_in(cell: Any) -> list[Turn]:
    written = parse_written_out(cell) if isinstance(cell, str) else cell
    written = [written] if is_turn(written) else written
    if not isinstance(written, list) or not all(isinstance(turn, Mapping) for turn in written):
        raise InputError("the conversation is not a list of turns.", _FORMAT)
    return [_turn(turn, number) for number, turn in enumerate(written, 1)]


def _speaker(turn: Mapping[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def is_turn(value: Any) -> bool:
    """Goes by the speaker too, since other objects have a `role` or a `from` of their own."""
    has_text = isinstance(value, Mapping) and not value.keys().isdisjoint(("content", "value", "tool_calls"))
    return has_text and _speaker(value) in _ROLES


def _turn(turn: Mapping[str, Any], number: int) -> Turn:
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    role, written_calls = _ROLES.get(_speaker(turn)), turn.get("tool_calls") or turn.get("function_call")
    if _speaker(turn) in _CALLERS and not written_calls:
        written_calls, content = content, ""
    if calls := calls_in(written_calls, number) if written_calls else []:
        content = content or ""
    if speaker is None or content is None:
        raise InputError(f"turn {number} lacks a role or its content.", _FORMAT)
    if not role or (calls and role != "assistant"):
        fix = "Only the assistant calls tools." if role else "Use system, user, assistant or tool."
        raise InputError(f"turn {number} has the role {brief(speaker)}.", fix)
    are_parts = isinstance(content, list) and (content or role != "tool")
    if are_parts and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(part.get("text") or "" for part in content)
    if role == "tool":
        result = {"role": role, "content": content if isinstance(content, str) else to_json(content)}
        return result | {key: str(turn[key]) for key in ("tool_call_id", "name") if key in turn}
    if not isinstance(content, str):
        raise InputError(f"turn {number} holds more than text, such as an image.", "Keep only its text.")
    if role != "system" and not content.strip() and not calls:
        raise InputError(f"turn {number} is blank.", "Fill it in.")
    read: Turn = {"role": role, "content": content}
    if role != "assistant":
        return read
    reasoning = next(filter(None, map(turn.get, REASONING_KEYS)), "")
    if not isinstance(reasoning, str):
        raise InputError(f"the reasoning of turn {number} is not text.", "Write it as one string.")
    if reasoning.strip():
        read["reasoning_content"] = reasoning
    if calls:
        read["tool_calls"] = calls
    if str(turn.get("weight")) in ("0", "0.0"):
        read["weight"] = 0
    return read
