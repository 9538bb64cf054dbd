"""Turns conversations into tokens through a model's own chat template. This module imports no torch.

Each assistant turn is found by rendering the conversation twice: up to the turn, as at inference, and with the turn.
That works without the `{% generation %}` marks that most templates lack.
"""

import itertools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from hptune.core.errors import BadParameter, brief, one_line
from hptune.data.conversations import TOOLS, is_answer
from hptune.tasks.causal_lm.prompts import Encoder, Ids, Limit, Turn
from hptune.tasks.causal_lm.reasoning import (
    ANSWER,
    THOUGHT,
    Message,
    ReasoningBlock,
    closes_block,
    pattern,
    split_think_block,
    with_reasoning,
)
from hptune.tasks.causal_lm.tool_format import NAME, QUESTION, REFUSALS, ToolFormat, call_turn

Conversation = list[Message]

_NOWHERE = "(?!)"


@dataclass(frozen=True)
class _CallMarks:
    """How a template marks a tool call in what the model writes."""

    start: str
    """A pattern for a call's beginning, up to its arguments."""
    after_reasoning: str
    """A pattern for what separates the reasoning from a call."""
    end_token: int


def conversations(columns: Mapping[str, list[Any]]) -> list[Conversation]:
    """From the role `messages`, or else a user's turn from `source` or `text`, and any `target` as its answer."""
    if "messages" in columns:
        return columns["messages"]
    rows = [[{"role": "user", "content": text}] for text in columns["source" if "source" in columns else "text"]]
    for row, answer in zip(rows, columns.get("target", ()), strict=False):
        row.append({"role": "assistant", "content": answer})
    return rows


def answered_conversations(columns: Mapping[str, list[Any]]) -> list[Conversation]:
    """Each ends with its last answer."""
    return [row[: max(at for at, turn in enumerate(row) if is_answer(turn)) + 1] for row in conversations(columns)]


def _assistant_positions(messages: Conversation) -> list[int]:
    """A greeting that opens a conversation has no prompt, so it is only context."""
    first = 1 if messages[0]["role"] == TOOLS else 0
    return [position for position, turn in enumerate(messages) if position > first and turn["role"] == "assistant"]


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
        self._added, self.tools = tokenizer.added_tokens_decoder, ToolFormat(tokenizer)
        if not tokenizer.chat_template:
            fix = "Choose an instruct model, or train on `source` and `target` columns without `chat_template`."
            fix += " To leave out a system column, add `system: null` to data.columns."
            raise BadParameter("model", f"names {name}, which has no chat template.", fix)
        try:
            prompt = self.text([QUESTION], asks=True)
            before, mark, self.closing = self.text([QUESTION, with_reasoning(ANSWER, "")]).partition(ANSWER)
            self.reasoning = block = ReasoningBlock.of(prompt, lambda answer: self.text([QUESTION, answer]))
            self._reads_reasoning = ANSWER in self.text([QUESTION, with_reasoning("a", ANSWER)])
        except REFUSALS as error:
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
            self.takes_system = ANSWER in self.text([{"role": "system", "content": ANSWER}, QUESTION], asks=True)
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
        return self.tools.text(messages, asks)

    @cached_property
    def _call_marks(self) -> _CallMarks | None:
        if not self.tools.writes_calls:
            return None
        call = self._call_text("", [QUESTION], turn := call_turn({"key": "a"}))
        without_arguments = self._call_text("", [QUESTION], call_turn({}))
        reasoned = self.text([QUESTION, turn | with_reasoning("", THOUGHT)]).partition(THOUGHT)[2]
        start, _, rest = call.partition(NAME)
        beginning = r"[\w.:-]+".join(map(pattern, call[: _shared(call, without_arguments)].split(NAME)))
        # gpt-oss and Gemma 4 end a call with another token than an answer.
        ends = self._markers(rest) if self._marks_end else []
        end_token = ends[-1] if ends and self.end_token not in ends else self.end_token
        lead = reasoned.partition(start.strip() + NAME)[0] if start.strip() + NAME in reasoned else ""
        return _CallMarks(beginning, pattern(lead) if lead.strip() else _NOWHERE, end_token)

    @property
    def end_tokens(self) -> Ids:
        """Those that end an answer or a call."""
        return list(dict.fromkeys([self.end_token, *([self._call_marks.end_token] if self._call_marks else [])]))

    def _call_text(self, lead: str, earlier: Conversation, turn: Message) -> str:
        """A turn with calls as the template writes it, with `lead` in place of what leads up to any answer."""
        plain = self.text([*earlier, with_reasoning(ANSWER, "")]).rpartition(ANSWER)[0]
        whole = self.text([*earlier, {key: turn[key] for key in ("role", "content", "tool_calls")}])
        if whole.startswith(plain.rstrip()):
            call = whole[_shared(plain, whole) :]
            # A call may have other spaces before it than an answer has.
            return (lead if whole.startswith(plain) and not call[:1].isspace() else lead.rstrip()) + call
        if not whole.startswith(prompt := self.text(earlier, asks=True)):
            raise TemplateError("it writes a call that does not continue its own prompt")
        return whole.removeprefix(prompt)

    def split(self, message: Message) -> tuple[str, str]:
        """An assistant turn's reasoning and answer. A think block is only text to a template that has none."""
        content = message["content"]
        inline, answer = split_think_block(content) if self._knows_reasoning else ("", content)
        return message.get("reasoning_content") or inline, answer

    def answer(self, ids: Ids) -> str:
        """The answer in what the model wrote after its prompt, without its reasoning and the template's markers.

        A tool call keeps its markers, without which its name and arguments would run together.
        """
        text, marks = self._tokenizer.decode(ids), self._call_marks
        if marks and (call := re.search(marks.start, text)):
            before = re.split(f"{self._before_answer}|{marks.after_reasoning}", text[: call.start()], maxsplit=1)[-1]
            return re.sub(rf"{self._after_answer}\Z", "", before + text[call.start() :]).strip()
        if not self.wraps_answer:
            return self._tokenizer.decode(ids, skip_special_tokens=True)
        answer = re.split(self._before_answer, text, maxsplit=1)[-1]
        answer = re.sub(rf"{self._after_answer}\Z", "", answer)
        for token in self._added.keys() & ids:
            if self._added[token].special:
                answer = answer.replace(self._added[token].content, "")
        return answer

    def expected(self, conversation: Conversation) -> str:
        """What `answer` gives for a model that writes the last turn as the data has it."""
        if "tool_calls" not in conversation[-1]:
            return self.split(conversation[-1])[1]
        with self._rendering(conversation) as messages:
            return self.answer(self._turn(messages).answer[:-1])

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
        if lost := next(self.tools.left_out(conversation), None):
            fix = "Choose a model whose template writes them, such as Qwen3, or remove such rows."
            raise BadParameter("model", f"names {self._name}, whose chat template leaves out {lost}.", fix)
        messages = list(conversation) if self.takes_system else _system_in_user_turn(conversation)
        for position, message in enumerate(messages):
            if self._reads_reasoning and message["role"] == "assistant":
                reasoning, answer = self.split(message)
                others = {key: message[key] for key in ("tool_calls", "weight") if key in message}
                messages[position] = with_reasoning(answer, reasoning) | others
        try:
            yield messages
        except REFUSALS as error:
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
            spoken = _assistant_positions(messages)
            positions = [position for position in spoken if is_answer(messages[position])]
            last = self._turn(messages[: positions[-1] + 1])
            if len(positions) > 3:
                # A template whose turns depend on distant ones, as when it numbers them, needs every prompt in full.
                with suppress(TemplateError):
                    turns = []
                    spoken = spoken[: spoken.index(positions[-1]) + 1]
                    for position, turn in zip(spoken, self._turns_from_excerpts(messages, spoken), strict=True):
                        if is_answer(messages[position]):
                            turns.append(limit.with_short_prompt(turn))
                    if turn == last:
                        return turns
            earlier = [limit.with_short_prompt(self._turn(messages[: position + 1])) for position in positions[:-1]]
            return [*earlier, limit.with_short_prompt(last)]

    def _turns_from_excerpts(self, messages: Conversation, positions: list[int]) -> Iterator[Turn]:
        """Takes linear time, where rendering each prompt in full is quadratic. All turns share one growing prompt.

        An excerpt has the tools, the opening system turn and the last three exchanges. It shows how one prompt becomes
        the next. One exchange may hold any number of calls, so within it, an excerpt has its question and the last few.
        """
        system = list(itertools.takewhile(lambda message: message["role"] in (TOOLS, "system"), messages[:2]))
        yield (turn := self._turn(messages[: positions[0] + 1]))
        prompt, starts, replies = turn.prompt, [len(system)] * 2, positions[:1]
        for previous, position in itertools.pairwise(positions):
            if asked := [at for at in range(previous, position) if messages[at]["role"] == "user"][:1]:
                earlier, replies = messages[starts[-2] : previous], []
            else:
                earlier = messages[starts[-1] : replies[0]] + messages[replies[-2:][0] : previous]
            old = self._prompt(system + earlier)
            turn = self._turn(system + earlier + messages[previous : position + 1])
            shared = _shared(old, turn.prompt)
            prompt[len(prompt) - len(old) + shared :] = turn.prompt[shared:]
            yield replace(turn, prompt=prompt)
            starts += asked
            replies.append(position)

    def _turn(self, messages: Conversation) -> Turn:
        """The last message, as the tokens that continue its prompt."""
        prompt, whole = self.text(messages[:-1], asks=True), self.text(messages)
        reasoning, answer = self.split(messages[-1])
        # A prompt may open or close the reasoning itself, or hold a system turn that the whole conversation lacks.
        text, block, end_token = whole.removeprefix(prompt), self.reasoning, self.end_token
        if "tool_calls" in messages[-1] and self._call_marks:
            end_token, reasoning = self._call_marks.end_token, reasoning if block else ""
            is_continued = whole.startswith(prompt) and (self._reads_reasoning or answer == messages[-1]["content"])
            if not (is_continued and reasoning.strip() in text):
                lead = block.start + reasoning + block.end if block and reasoning else self.opening
                text = self._call_text(lead, messages[:-1], messages[-1] | {"content": answer})
        elif block and reasoning:
            if not (whole.startswith(prompt) and reasoning.strip() in text.removesuffix(answer + self.closing)):
                text = block.start + reasoning + block.end + answer + self.closing
        elif not whole.startswith(prompt) or answer != messages[-1]["content"]:
            text = self.opening + answer + self.closing
        ids, both = self._encoder.encode([prompt, prompt + text])
        rest = both[len(ids) :] if both[: len(ids)] == ids else self._encoder.continuations([prompt], [text])[0]
        if not (self._marks_end and end_token in rest):
            rest = [*rest, end_token]
        length = len(rest) - rest[::-1].index(end_token)
        return Turn(ids, rest[:length], rest[length:])


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common beginning."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))


def _system_in_user_turn(conversation: Conversation) -> Conversation:
    """Moves each system turn to the start of the next user turn, as Gemma 3's template does."""
    if conversation[0]["role"] == TOOLS:
        return [conversation[0], *_system_in_user_turn(conversation[1:])]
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
