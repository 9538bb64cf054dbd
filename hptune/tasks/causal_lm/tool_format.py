"""Finds how a chat template writes tools, calls and results, and which of them it leaves out."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from hptune.data.conversations import TOOLS
from hptune.tasks.causal_lm.reasoning import Message

REFUSALS = (TemplateError, AttributeError, TypeError, ValueError)
"""What a template raises for turns that it cannot render."""
QUESTION = {"role": "user", "content": "Hello"}
NAME = "hptunename"
_MARK = "hptunemark"
_MARKED = {"key": _MARK}


def call_turn(*arguments: dict[str, str], content: str = "") -> Message:
    functions = ({"name": NAME, "arguments": each} for each in arguments)
    calls = [{"id": f"call{n:05}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _tools(**keys: str) -> Message:
    parameters = {"type": "object", "properties": {"key": {"type": "string", **keys}}}
    function = {"name": _MARK, **keys, "parameters": parameters}
    return {"role": TOOLS, "content": json.dumps([{"type": "function", "function": function}])}


@dataclass(frozen=True)
class _Spelling:
    """Most templates take arguments as an object and a blank content. DeepSeek's take JSON, and some need None."""

    as_json: bool = False
    no_content: str | None = ""

    def of(self, turn: Message) -> Message:
        if "tool_calls" not in turn:
            return turn
        calls = turn["tool_calls"]
        if self.as_json:
            written = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
            calls = [c | {"function": c["function"] | {"arguments": w}} for c, w in zip(calls, written, strict=True)]
        return turn | {"content": turn["content"] or self.no_content, "tool_calls": calls}


class ToolFormat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def text(self, messages: list[Message], asks: bool = False) -> str:
        """The rendered conversation, which may begin with its tools."""
        has_tools, has_calls = messages[0]["role"] == TOOLS, any("tool_calls" in turn for turn in messages)
        describes = has_tools and self._needs_descriptions
        return self._text(messages, asks, self._spelling if has_calls else _Spelling(), describes)

    def _text(self, messages: list[Message], asks: bool, spelling: _Spelling, describes: bool = False) -> str:
        tools = None
        if messages[0]["role"] == TOOLS:
            tools, messages = json.loads(messages[0]["content"]), messages[1:]
            for function in (tool["function"] for tool in tools if describes):
                for described in (function, *function.get("parameters", {}).get("properties", {}).values()):
                    described.setdefault("description", "")
        turns = list(map(spelling.of, messages))
        return self._tokenizer.apply_chat_template(turns, tools=tools, add_generation_prompt=asks, tokenize=False)

    def _tried(self, messages: list[Message], asks: bool, spelling: _Spelling) -> str | None:
        try:
            return self._text(messages, asks, spelling)
        except REFUSALS:
            return None

    @cached_property
    def _needs_descriptions(self) -> bool:
        return self._tried([_tools(), QUESTION], True, _Spelling()) is None

    @cached_property
    def _spelling(self) -> _Spelling:
        for spelling in (_Spelling(as_json, blank) for blank in ("", None) for as_json in (False, True)):
            text = self._tried([QUESTION, call_turn(_MARKED)], False, spelling) or ""
            # A template that expects JSON prints an object as Python does.
            if _MARK in text and str(_MARKED) not in text:
                return spelling
        return _Spelling()

    @cached_property
    def _dropped(self) -> set[str]:
        """A template that raises for one of these drops nothing silently."""
        probes = {
            "tools": [_tools(description="a"), QUESTION],
            "tool calls": [QUESTION, call_turn(_MARKED)],
            "a second call in one turn": [QUESTION, call_turn({}, _MARKED)],
            "a call that comes with text": [QUESTION, call_turn(_MARKED, content="a")],
            "the text that comes with a call": [QUESTION, call_turn({}, content=_MARK)],
            "tools' results": [
                QUESTION,
                call_turn({}),
                {"role": "tool", "content": _MARK, "tool_call_id": "call00000"},
            ],
        }
        texts = {what: self._tried(m, m[-1]["role"] != "assistant", self._spelling) for what, m in probes.items()}
        return {what for what, text in texts.items() if text is not None and _MARK not in text}

    def left_out(self, messages: list[Message]) -> Iterator[str]:
        """What the template would drop of this conversation's tools, calls and results, without an error."""
        for turn in messages:
            calls = len(turn.get("tool_calls", ()))
            used = {
                "tools": turn["role"] == TOOLS,
                "tool calls": calls,
                "a second call in one turn": calls > 1,
                "a call that comes with text": calls and turn["content"].strip(),
                "tools' results": turn["role"] == "tool",
            }
            yield from (what for what, is_used in used.items() if is_used and what in self._dropped)

    @cached_property
    def writes_calls(self) -> bool:
        return _MARK in (self._tried([QUESTION, call_turn(_MARKED)], False, self._spelling) or "")

    @property
    def drops_text_of_calls(self) -> bool:
        return "the text that comes with a call" in self._dropped
