"""Tokenizes a prompt as it is at inference, and an answer as what follows it. This module imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Ids = list[int]

_ANCHORS = ("\n", "=", "0")
"""Texts that seldom merge with what follows them."""


@dataclass(frozen=True)
class Turn:
    """One answer that the model learns to write, with everything that it reads before."""

    prompt: Ids
    answer: Ids
    """With its end token."""
    tail: Ids = field(default_factory=list)
    """What a chat template writes after the end token, such as a newline."""
    omitted: int = 0
    """How many tokens a length limit has already cut from the prompt."""

    def __len__(self) -> int:
        return self.omitted + len(self.prompt) + len(self.answer) + len(self.tail)


@dataclass(frozen=True)
class Limit:
    tokens: int
    start: int | None
    """How many of a prompt's first tokens are never cut. None keeps as many of its first as of its last."""

    def shortened(self, prompt: Ids, length: int) -> Ids:
        if len(prompt) <= length:
            return prompt
        first = length // 2 if self.start is None else min(self.start, length - 1)
        return prompt[:first] + prompt[first - length :]

    def with_short_prompt(self, turn: Turn) -> Turn:
        """A copy without the part of the prompt that no cut keeps."""
        prompt = list(self.shortened(turn.prompt, self.tokens))
        return replace(turn, prompt=prompt, omitted=len(turn.prompt) - len(prompt))

    def fitted(self, turn: Turn) -> Turn:
        """The prompt is cut first, but to no less than half of the limit. An answer that is cut has no end token."""
        prompt = self.shortened(turn.prompt, max(self.tokens - len(turn.answer), self.tokens // 2))
        return Turn(prompt, turn.answer[: self.tokens - len(prompt)])


@dataclass(frozen=True)
class Encoder:
    encode: Callable[[list[str]], list[Ids]]
    """Adds no special tokens."""
    unknown: int | None

    @classmethod
    def of(cls, tokenizer: Any) -> "Encoder":
        def encode(texts: list[str]) -> list[Ids]:
            return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

        return cls(encode, tokenizer.unk_token_id)

    def continuations(self, prompts: Sequence[str], texts: Sequence[str]) -> list[Ids]:
        """The tokens that spell each text after its prompt's tokens.

        A text cannot be tokenized alone, because SentencePiece would put a space before it. Nor is it enough to
        tokenize the two together, because a token may then span both, and a prompt at inference never ends so.
        """
        found = self._after(prompts, texts)
        for anchor in _ANCHORS:
            if rows := [row for row, ids in enumerate(found) if ids is None]:
                for row, ids in zip(rows, self._after([anchor] * len(rows), [texts[row] for row in rows]), strict=True):
                    found[row] = ids
        return [self.encode([text])[0] if ids is None else ids for text, ids in zip(texts, found, strict=True)]

    def _after(self, prompts: Sequence[str], texts: Sequence[str]) -> list[Ids | None]:
        """None where the text changes its prompt's tokens, or may have vanished into an unknown one."""
        joined = self.encode([prompt + text for prompt, text in zip(prompts, texts, strict=True)])
        return [
            both[len(alone) :] if alone and alone[-1] != self.unknown and both[: len(alone)] == alone else None
            for alone, both in zip(self.encode(list(prompts)), joined, strict=True)
        ]


def start_tokens(tokenizer: Any) -> Ids:
    """What the tokenizer puts before every text: `<s>` for Llama, and nothing for GPT-2."""
    bare, whole = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    return next((whole[:start] for start in range(len(whole)) if whole[start : start + len(bare)] == bare), [])
