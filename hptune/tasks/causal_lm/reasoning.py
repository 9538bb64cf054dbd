"""Finds where a chat template puts an assistant's reasoning, and tells an answer from what leads up to it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hptune.data.conversations import REASONING_KEYS

Message = dict[str, Any]

ANSWER, THOUGHT = "hptuneanswer", "hptunethought"
_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class ReasoningBlock:
    """What the model writes after its prompt: `start`, its reasoning, `end`, and then its answer."""

    start: str
    end: str

    @classmethod
    def of(cls, prompt: str, render: Callable[[Message], str]) -> "ReasoningBlock | None":
        """None if the template has no such block, or if its prompt has closed it. `render` adds an answer."""
        before, found, after = render(with_reasoning(ANSWER, THOUGHT)).partition(THOUGHT)
        if found:
            return cls(before.removeprefix(prompt), after.partition(ANSWER)[0]) if before.startswith(prompt) else None
        # R1's template shows no turn's reasoning, though its prompt opens the block.
        if opened := re.search(rf"{_OPEN}(\n?)\Z", prompt):
            return cls("", f"{opened[1]}{_CLOSE}{opened[1] * 2}")
        drops_block = THOUGHT not in render({"role": "assistant", "content": f"{_OPEN}{THOUGHT}{_CLOSE}{ANSWER}"})
        adds_block = _CLOSE in render({"role": "assistant", "content": ANSWER}).removeprefix(prompt)
        has_block = (drops_block or adds_block) and not closes_block(prompt)
        return cls(f"{_OPEN}\n", f"\n{_CLOSE}\n\n") if has_block else None


def closes_block(prompt: str) -> bool:
    return prompt.rstrip().endswith(_CLOSE)


def with_reasoning(answer: str, reasoning: str) -> Message:
    """Templates differ in the key that they read."""
    return {"role": "assistant", "content": answer, **dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)}


def split_think_block(content: str) -> tuple[str, str]:
    """The reasoning and the answer. Data made from R1's output lacks the opening tag, which was in the prompt."""
    reasoning, closed, answer = content.partition(_CLOSE)
    return (reasoning.strip().removeprefix(_OPEN).strip(), answer.lstrip("\n")) if closed else ("", content)


def pattern(marker: str) -> str:
    """Matches the marker with any whitespace inside, which models and decoders vary."""
    return r"\s*".join([*map(re.escape, "".join(marker.split())), ""])
