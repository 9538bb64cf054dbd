"""Tools and calls of them, from the spellings of OpenAI and ShareGPT to the one that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from hptune.core.errors import InputError, brief
from hptune.data.nested import parse_written_out, to_json


def _parsed(value: Any) -> Any:
    return parse_written_out(value) if isinstance(value, str) else value


def _functions(written: Any) -> list[tuple[Any, Mapping[str, Any]]] | None:
    """The id and the function of each tool or call in a list, or of a single one. None if one has no name."""
    found, items = [], _parsed(written)
    for item in map(_parsed, items if isinstance(items, list) else [items]):
        function = item.get("function") or item if isinstance(item, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"].strip()):
            return None
        found.append((item.get("id"), function))
    return found


def _object(written: Any, what: str) -> dict[str, Any]:
    if written is None or written == "":
        return {}
    if not isinstance(parsed := _parsed(written), Mapping):
        raise InputError(f"{what} are not a JSON object: {brief(written)}.", 'Write them as {"name": ...}.')
    return json.loads(to_json(parsed))


def holds_tools(cell: Any) -> bool:
    return _functions(cell) is not None


def tools_in(cell: Any) -> list[dict[str, Any]]:
    if not cell or (isinstance(cell, str) and cell.strip() in ("", "null")):
        return []
    if (functions := _functions(cell)) is None:
        fix = 'Write them as [{"type": "function", "function": {"name": "...", "parameters": {...}}}].'
        raise InputError("the tools are not a list of functions with names.", fix)
    tools = []
    for _, written in functions:
        function = {key: value for key, value in written.items() if key != "type" and value is not None}
        if "parameters" in function:
            schema = function["parameters"] = _object(function["parameters"], f"the parameters of {function['name']}")
            if isinstance(properties := schema.get("properties"), dict):
                # `datasets` writes every tool with the properties of all tools, as nulls.
                schema["properties"] = {name: kind for name, kind in properties.items() if kind is not None}
        tools.append({"type": "function", "function": json.loads(to_json(function))})
    return tools


def calls_in(written: Any, number: int) -> list[dict[str, Any]]:
    """The calls of the turn with this number. Their arguments are an object, and their id may be None."""
    if (functions := _functions(written)) is None:
        fix = 'Write it as {"function": {"name": "...", "arguments": {...}}}.'
        raise InputError(f"turn {number} has a tool call without a name.", fix)
    calls = []
    for given_id, function in functions:
        arguments = _object(function.get("arguments", function.get("parameters")), f"the arguments in turn {number}")
        calls.append(
            {"id": given_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def link_results(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Numbers the calls, and gives each result the id and the name of its call.

    Mistral's templates make the model write the id, which must have nine characters. A random one cannot be learned.
    """
    count, waiting = 0, list[tuple[Any, dict[str, Any]]]()
    for previous, turn in zip([None, *(turn["role"] for turn in turns)], turns, strict=False):
        if turn["role"] != "tool":
            waiting = [(call["id"], call) for call in turn.get("tool_calls", ())]
            for _, call in waiting:
                call["id"] = f"call{(count := count + 1):05}"
            continue
        if previous not in ("assistant", "tool"):
            raise InputError("a tool's result follows no call.", "Add the assistant's turn that calls it.")
        given = turn.pop("tool_call_id", None)
        if waiting:
            _, call = waiting.pop(next((at for at, (known, _) in enumerate(waiting) if known == given), 0))
            turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return turns
