"""Turns conversations into tokens through a model's own chat template. This module imports no torch.

Each assistant turn is found by rendering the conversation twice: up to the turn, as at inference, and with the turn.
That works without the `{% generation %}` marks that most templates lack.
"""

import json
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from hptune.core.errors import BadParameter, brief, one_line
from hptune.tasks.causal_lm.prompts import Encoder, Ids, Turn

Conversation = list[dict[str, str]]

_MARK = "hptunemark"
_QUESTION = {"role": "user", "content": "Hello"}


def conversations(columns: Mapping[str, list[str]]) -> list[Conversation]:
    """From the role `messages`, or from `source` and `target`. Each ends with its last assistant turn."""
    if "messages" not in columns:
        pairs = zip(columns["source"], columns["target"], strict=True)
        return [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]
    parsed = map(json.loads, columns["messages"])
    return [messages[: _answer_positions(messages)[-1] + 1] for messages in parsed]


def _answer_positions(messages: Conversation) -> list[int]:
    """A greeting that opens a conversation has no prompt, so it is only context."""
    return [position for position, message in enumerate(messages) if position and message["role"] == "assistant"]


class ChatTemplate:
    """Raises BadParameter if the model has no template, or one that cannot render a question and its answer.

    Attributes:
        end_token: The token that ends an assistant turn, which need not be the tokenizer's end-of-text token.
        takes_system: False if the template rejects a system turn, or drops it.
    """

    def __init__(self, tokenizer: Any, name: str) -> None:
        self._tokenizer, self._name, self._encoder = tokenizer, name, Encoder.of(tokenizer)
        if not tokenizer.chat_template:
            fix = "Choose an instruct model, or train on `source` and `target` columns without `chat_template`."
            raise BadParameter("model", f"names {name}, which has no chat template.", fix)
        try:
            prompt = self._text([_QUESTION], asks=True)
            before, mark, self._closing = self._text([_QUESTION, {"role": "assistant", "content": _MARK}]).partition(
                _MARK
            )
        except (TemplateError, TypeError, ValueError) as error:
            cause = f"names {name}, whose chat template does not work ({one_line(error)})."
            raise BadParameter("model", cause, "Choose another model.") from error
        if not mark:
            cause = f"names {name}, whose chat template leaves out what the assistant says."
            raise BadParameter("model", cause, "Choose another model.")
        self._opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self._marks_end = (end_token := self._closing_token()) is not None
        self.end_token: int = tokenizer.eos_token_id if end_token is None else end_token
        try:
            self.takes_system = _MARK in self._text([{"role": "system", "content": _MARK}, _QUESTION], asks=True)
        except TemplateError:
            self.takes_system = False

    def _closing_token(self) -> int | None:
        closing, added = self._encoder.encode([self._closing])[0], self._tokenizer.added_tokens_decoder
        # Gemma's runs of newlines are added tokens too.
        markers = [token for token in closing if token in added and added[token].content.strip()]
        markers = [
            token for token in markers if token != self._encoder.unknown or token == self._tokenizer.eos_token_id
        ]
        return next(iter([token for token in markers if added[token].special] or markers), None)

    def _text(self, messages: Conversation, asks: bool = False) -> str:
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=asks, tokenize=False)

    def _ids(self, batch: list[Conversation], asks: bool = False) -> list[Ids]:
        options = {"add_generation_prompt": asks, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        return self._tokenizer.apply_chat_template(batch, **options)

    def turns(self, conversation: Conversation) -> list[Turn]:
        messages = conversation if self.takes_system else _system_in_user_turn(conversation)
        positions = _answer_positions(messages)
        try:
            prompts = self._ids([messages[:position] for position in positions], asks=True)
            wholes = self._ids([messages[: position + 1] for position in positions])
        except TemplateError as error:
            question = next(message["content"] for message in conversation if message["role"] == "user")
            which = f"the conversation with the roles {', '.join(message['role'] for message in conversation)}"
            cause = f"names {self._name}, whose chat template refuses {which} that begins {brief(question)}: {error}"
            raise BadParameter("model", f"{cause.rstrip('.')}.", "Change or remove such rows.") from error
        turns = []
        for position, prompt, whole in zip(positions, prompts, wholes, strict=True):
            rest = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._continuation(messages, position)
            if not (self._marks_end and self.end_token in rest):
                rest = [*rest, self.end_token]
            length = len(rest) - rest[::-1].index(self.end_token)
            turns.append(Turn(prompt, rest[:length], rest[length:]))
        return turns

    def _continuation(self, messages: Conversation, position: int) -> Ids:
        """The tokens after a prompt whose own tokens are not how the whole conversation begins."""
        prompt, whole = self._text(messages[:position], asks=True), self._text(messages[: position + 1])
        if whole.startswith(prompt):
            text = whole.removeprefix(prompt)
        else:
            # A prompt may begin the answer itself, with `<think>`, or hold a system turn that the whole lacks.
            shared = next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(whole))
            begun = prompt[shared:]
            text = self._opening + messages[position]["content"].removeprefix(begun) + self._closing
        return self._encoder.continuations([prompt], [text])[0]


def _system_in_user_turn(conversation: Conversation) -> Conversation:
    """Moves each system turn to the start of the next user turn, as Gemma 3's template does."""
    messages, waiting = [], list[str]()
    for message in conversation:
        if message["role"] == "system":
            waiting.append(message["content"])
        elif message["role"] == "user":
            messages.append({"role": "user", "content": "\n\n".join([*filter(None, waiting), message["content"]])})
            waiting = []
        else:
            if waiting and messages:
                # No user turn follows in time, so the system turn ends the one before.
                last = {**messages[-1], "content": "\n\n".join([messages[-1]["content"], *waiting])}
                messages[-1], waiting = last, []
            messages.append(message)
    return messages
