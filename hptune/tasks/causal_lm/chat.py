"""Turns conversations into tokens through a model's own chat template. This module imports no torch.

Each assistant turn is found by rendering the conversation twice: up to the turn, as at inference, and with the turn.
That works without the `{% generation %}` marks that most templates lack.
"""

import itertools
import operator
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from hptune.core.errors import BadParameter, brief, one_line
from hptune.tasks.causal_lm.prompts import Encoder, Ids, Limit, Turn
from hptune.tasks.causal_lm.reasoning import (
    ANSWER,
    Message,
    ReasoningBlock,
    closes_block,
    pattern,
    split_think_block,
    with_reasoning,
)

Conversation = list[Message]

_NOWHERE = "(?!)"
_QUESTION = {"role": "user", "content": "Hello"}


def conversations(columns: Mapping[str, list[Any]]) -> list[Conversation]:
    """From the role `messages`, or else a user's turn from `source` or `text`, and any `target` as its answer."""
    if "messages" in columns:
        return columns["messages"]
    rows = [[{"role": "user", "content": text}] for text in columns["source" if "source" in columns else "text"]]
    for row, answer in zip(rows, columns.get("target", ()), strict=False):
        row.append({"role": "assistant", "content": answer})
    return rows


def answered_conversations(columns: Mapping[str, list[Any]]) -> list[Conversation]:
    """Each ends with its last assistant turn."""
    return [messages[: _answer_positions(messages)[-1] + 1] for messages in conversations(columns)]


def _answer_positions(messages: Conversation) -> list[int]:
    """A greeting that opens a conversation has no prompt, so it is only context."""
    return [position for position, message in enumerate(messages) if position and message["role"] == "assistant"]


class ChatTemplate:
    """Raises BadParameter if the model has no template, or one that cannot render a question and its answer.

    Attributes:
        end_token: The token that ends an assistant turn, which need not be the tokenizer's end-of-text token.
        takes_system: False if the template rejects a system turn, or drops it.
        reasoning: Where the model's reasoning goes, if the template's prompt leaves room for any.
        opening: What the model writes between its prompt and an answer without reasoning.
        wraps_answer: Whether the model may write more than its answer and the end token.
        closing: What the template writes after an answer.
    """

    def __init__(self, tokenizer: Any, name: str) -> None:
        self._tokenizer, self._name, self._encoder = tokenizer, name, Encoder.of(tokenizer)
        self._added = tokenizer.added_tokens_decoder
        if not tokenizer.chat_template:
            fix = "Choose an instruct model, or train on `source` and `target` columns without `chat_template`."
            raise BadParameter("model", f"names {name}, which has no chat template.", fix)
        try:
            prompt = self.text([_QUESTION], asks=True)
            before, mark, self.closing = self.text([_QUESTION, with_reasoning(ANSWER, "")]).partition(ANSWER)
            self.reasoning = block = ReasoningBlock.of(prompt, lambda answer: self.text([_QUESTION, answer]))
            self._reads_reasoning = ANSWER in self.text([_QUESTION, with_reasoning("a", ANSWER)])
        except (TemplateError, TypeError, ValueError) as error:
            cause = f"names {name}, whose chat template does not work ({one_line(error)})."
            raise BadParameter("model", cause, "Choose another model.") from error
        if not mark:
            cause = f"names {name}, whose chat template leaves out what the assistant says."
            raise BadParameter("model", cause, "Choose another model.")
        self._knows_reasoning = bool(block) or self._reads_reasoning or closes_block(prompt)
        empty_block = block.start + block.end if block else ""
        self.opening = before.removeprefix(prompt) if before.startswith(prompt) else empty_block
        leads = [block.end if block else "", self.opening]
        self._before_answer = "|".join(pattern(lead) for lead in leads if lead.strip()) or _NOWHERE
        # A token that also ends the reasoning would stop the model before its answer.
        inside = self._markers(empty_block)
        ends = [token for token in self._markers(self.closing) if token not in inside]
        self._marks_end = bool(ends)
        self.end_token: int = ends[0] if ends else tokenizer.eos_token_id
        trailer = self.closing.partition(tokenizer.convert_ids_to_tokens(self.end_token))[0]
        self._after_answer = pattern(trailer)
        self.wraps_answer = any(map(str.strip, [*leads, trailer]))
        try:
            self.takes_system = ANSWER in self.text([{"role": "system", "content": ANSWER}, _QUESTION], asks=True)
        except TemplateError:
            self.takes_system = False

    def _markers(self, text: str) -> Ids:
        """The text's special tokens, or if it has none, its other added tokens."""
        added, unknown = self._added, self._encoder.unknown
        (tokens,) = self._encoder.encode([text])
        # Gemma's runs of newlines are added tokens too.
        markers = [token for token in tokens if token in added and added[token].content.strip()]
        markers = [token for token in markers if token != unknown or token == self._tokenizer.eos_token_id]
        return [token for token in markers if added[token].special] or markers

    def text(self, messages: Conversation, asks: bool = False) -> str:
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=asks, tokenize=False)

    def split(self, message: Message) -> tuple[str, str]:
        """An assistant turn's reasoning and answer. A think block is only text to a template that has none."""
        content = message["content"]
        inline, answer = split_think_block(content) if self._knows_reasoning else ("", content)
        return message.get("reasoning_content") or inline, answer

    def answer(self, ids: Ids) -> str:
        """The answer in what the model wrote after its prompt, without its reasoning and the template's markers."""
        if not self.wraps_answer:
            return self._tokenizer.decode(ids, skip_special_tokens=True)
        answer = re.split(self._before_answer, self._tokenizer.decode(ids), maxsplit=1)[-1]
        answer = re.sub(rf"{self._after_answer}\Z", "", answer)
        for token in self._added.keys() & ids:
            if self._added[token].special:
                answer = answer.replace(self._added[token].content, "")
        return answer

    def response_template(self, stop_tokens: Ids) -> dict[str, Any] | None:
        """With it, transformers' pipeline finds the same answer as `answer` does."""
        if not self.wraps_answer:
            return None
        start = pattern(self.reasoning.start if self.reasoning else "")
        reasoning = {"open_pattern": rf"\A(?=.*?(?:{self._before_answer}))(?:{start})?"}
        stops = "|".join(map(re.escape, self._tokenizer.convert_ids_to_tokens(stop_tokens)))
        fields = {
            "reasoning_content": reasoning | {"close_pattern": self._before_answer},
            "content": {"close_pattern": f"(?:{self._after_answer})?(?:{stops})"},
        }
        return {"defaults": {"role": "assistant", "content": ""}, "start_anchor_pattern": r"\Z", "fields": fields}

    @contextmanager
    def _rendering(self, conversation: Conversation) -> Iterator[Conversation]:
        """Gives the turns in the form that this template reads, and explains it if the template refuses them."""
        messages = list(conversation) if self.takes_system else _system_in_user_turn(conversation)
        for position, message in enumerate(messages):
            if self._reads_reasoning and message["role"] == "assistant":
                reasoning, answer = self.split(message)
                messages[position] = with_reasoning(answer, reasoning)
        try:
            yield messages
        except TemplateError as error:
            question = next(message["content"] for message in conversation if message["role"] == "user")
            which = f"the conversation with the roles {', '.join(message['role'] for message in conversation)}"
            cause = f"names {self._name}, whose chat template refuses {which} that begins {brief(question)}: {error}"
            raise BadParameter("model", f"{cause.rstrip('.')}.", "Change or remove such rows.") from error

    def prompt(self, conversation: Conversation) -> Ids:
        """What the model reads to write the next turn."""
        with self._rendering(conversation) as messages:
            return self._prompt(messages)

    def _prompt(self, messages: Conversation) -> Ids:
        return self._encoder.encode([self.text(messages, asks=True)])[0]

    def turns(self, conversation: Conversation, limit: Limit) -> list[Turn]:
        """Each answer with its prompt, of which no more is kept than the limit could hold."""
        with self._rendering(conversation) as messages:
            positions = _answer_positions(messages)
            last = self._turn(messages[: positions[-1] + 1])
            if len(positions) > 3:
                # A template whose turns depend on distant ones, as when it numbers them, needs every prompt in full.
                with suppress(TemplateError):
                    turns = []
                    for turn in self._turns_from_excerpts(messages, positions):
                        turns.append(limit.with_short_prompt(turn))
                    if turn == last:
                        return turns
            earlier = [limit.with_short_prompt(self._turn(messages[: position + 1])) for position in positions[:-1]]
            return [*earlier, limit.with_short_prompt(last)]

    def _turns_from_excerpts(self, messages: Conversation, positions: list[int]) -> Iterator[Turn]:
        """Takes linear time, where rendering each prompt in full is quadratic. All turns share one growing prompt.

        An excerpt has the opening system turn and the last three exchanges. It shows how one prompt becomes the next.
        """
        system = messages[:1] if messages[0]["role"] == "system" else []
        yield (turn := self._turn(messages[: positions[0] + 1]))
        prompt, starts = turn.prompt, [len(system)] * 2
        for previous, position in itertools.pairwise(positions):
            start = starts[-2]
            old = self._prompt(system + messages[start:previous])
            turn = self._turn(system + messages[start : position + 1])
            shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, old, turn.prompt)))
            prompt[len(prompt) - len(old) + shared :] = turn.prompt[shared:]
            yield replace(turn, prompt=prompt)
            starts += [at for at in range(previous, position) if messages[at]["role"] == "user"][:1]

    def _turn(self, messages: Conversation) -> Turn:
        """The last message, as the tokens that continue its prompt."""
        prompt, whole = self.text(messages[:-1], asks=True), self.text(messages)
        reasoning, answer = self.split(messages[-1])
        # A prompt may open or close the reasoning itself, or hold a system turn that the whole conversation lacks.
        text, block = whole.removeprefix(prompt), self.reasoning
        if block and reasoning:
            if not (whole.startswith(prompt) and reasoning.strip() in text.removesuffix(answer + self.closing)):
                text = block.start + reasoning + block.end + answer + self.closing
        elif not whole.startswith(prompt) or answer != messages[-1]["content"]:
            text = self.opening + answer + self.closing
        ids, both = self._encoder.encode([prompt, prompt + text])
        rest = both[len(ids) :] if both[: len(ids)] == ids else self._encoder.continuations([prompt], [text])[0]
        if not (self._marks_end and self.end_token in rest):
            rest = [*rest, self.end_token]
        length = len(rest) - rest[::-1].index(self.end_token)
        return Turn(ids, rest[:length], rest[length:])


def _system_in_user_turn(conversation: Conversation) -> Conversation:
    """Moves each system turn to the start of the next user turn, as Gemma 3's template does."""
    messages, waiting = list[Message](), list[str]()
    for message, following in zip(conversation, [*conversation[1:], None], strict=True):
        if message["role"] == "user":
            messages.append({"role": "user", "content": "\n\n".join([*filter(None, waiting), message["content"]])})
            waiting = []
        elif message["role"] != "system":
            messages.append(message)
        else:
            waiting.append(message["content"])
        if message["role"] == "system" and messages and not (following and following["role"] in ("system", "user")):
            # No user turn follows in time, so the system turn ends the one before.
            messages[-1] = {**messages[-1], "content": "\n\n".join([messages[-1]["content"], *waiting])}
            waiting = []
    return messages
