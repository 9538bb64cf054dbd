"""The column type of chat rows: a list of turns, each with a `role` and its `content`.

An assistant's turn may also have `reasoning_content`.
"""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from hptune.core.errors import InputError, brief
from hptune.data.cells import Column, ColumnType
from hptune.data.nested import parse_written_out
from hptune.data.table import TEXT, Table

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}
_FORMAT = 'Write it as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'


class _TurnsScalar(pa.ExtensionScalar):
    def as_py(self, **_: Any) -> list[dict[str, str]]:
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


_TURNS = _Turns()


class Conversations(ColumnType):
    """Reads `messages` with role and content, and ShareGPT's turns with from and value."""

    role, names = "messages", ("conversations", "conversation", "turns", "chat", "dialog", "dialogue")

    def detect(self, table: Table, position: int) -> bool:
        cells = (parse_written_out(cell) if isinstance(cell, str) else cell for cell in table.sample(position)[:20])
        turns = (turn for cell in cells if isinstance(cell, list) for turn in cell)
        return any(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)

    def read(self, column: Column) -> pa.Array:
        return _TURNS.wrap_array(column.table.map_rows(_prompt, column.position))

    def parse(self, column: Column) -> pa.Array:
        return _TURNS.wrap_array(column.checked(column.table.map_rows(_answered, column.position)))

    def written(self, values: pa.Array) -> pa.Array:
        return values.storage

    def show(self, value: Any) -> str:
        return " ".join(turn["content"] for turn in value)


def _prompt(cell: Any) -> str:
    """A conversation up to its last user turn, which is to be answered. It is blank if there is none."""
    turns = _turns(cell) if cell else []
    asked = [number for number, turn in enumerate(turns, 1) if turn["role"] == "user"]
    return json.dumps(turns[: asked[-1]], ensure_ascii=False) if asked else ""


def _turns(cell: Any) -> list[dict[str, str]]:
    written = parse_written_out(cell) if isinstance(cell, str) else cell
    if not isinstance(written, list) or not all(isinstance(turn, Mapping) for turn in written):
        raise InputError("the conversation is not a list of turns.", _FORMAT)
    return [_turn(turn, number) for number, turn in enumerate(written, 1)]


def _answered(cell: Any) -> str:
    turns = _turns(cell)
    roles = [turn["role"] for turn in turns]
    if "user" not in roles or "assistant" not in roles[roles.index("user") :]:
        raise InputError("no assistant turn follows a user turn, so there is nothing to learn.", "Add the answer.")
    return json.dumps(turns, ensure_ascii=False)


def _turn(turn: Mapping[str, Any], number: int) -> dict[str, str]:
    # Parquet gives every turn the keys that any turn has, with nulls.
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if turn.get("tool_calls") or turn.get("function_call"):
        raise InputError(f"turn {number} calls a tool, which hptune does not train on.", "Write the call as content.")
    if speaker is None or content is None:
        raise InputError(f"turn {number} lacks a role or its content.", _FORMAT)
    if not (role := _ROLES.get(str(speaker).strip().lower())):
        raise InputError(f"turn {number} has the role {brief(speaker)}.", "Use system, user or assistant.")
    if role == "assistant" and str(turn.get("weight")) in ("0", "0.0"):
        cause = f"turn {number} has weight 0, but hptune trains on every assistant turn."
        raise InputError(cause, "Remove the weight or the turn.")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(part.get("text") or "" for part in content)
    if not isinstance(content, str):
        raise InputError(f"turn {number} holds more than text, such as an image.", "Keep only its text.")
    if role != "system" and not content.strip():
        raise InputError(f"turn {number} is blank.", "Fill it in.")
    reasoning = next(filter(None, map(turn.get, REASONING_KEYS)), "") if role == "assistant" else ""
    if not isinstance(reasoning, str):
        raise InputError(f"the reasoning of turn {number} is not text.", "Write it as one string.")
    return {"role": role, "content": content} | ({"reasoning_content": reasoning} if reasoning.strip() else {})
