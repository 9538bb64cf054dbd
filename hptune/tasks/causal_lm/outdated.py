"""Tells whether a study from before revision 3 would get other scores now, so that it can take no more trials."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hptune.tasks.causal_lm.chat import ChatTemplate, Conversation, conversations
from hptune.tasks.causal_lm.prompts import Limit
from hptune.tasks.causal_lm.reasoning import ANSWER, with_reasoning
from hptune.training.adaptation import Adaptation
from hptune.training.anatomy import transformers_in

if TYPE_CHECKING:
    from hptune.tasks.causal_lm.learner import CausalLMLearner

_QUESTION = {"role": "user", "content": "Hello"}


def changes(learner: "CausalLMLearner", generates: bool) -> Iterator[str]:
    """What is done differently now, for this learner's model and settings."""
    if chat := learner.chat:
        if generates and chat.wraps_answer:
            yield "scores an answer without the reasoning and the markers around it"
        rows = (row for split in learner.data.splits.values() for row in conversations(split.to_pydict()))
        answers = [turn for row in rows for turn in row if turn["role"] == "assistant" and chat.split(turn)[0]]
        answers += [with_reasoning(ANSWER, "")] if chat.reasoning else []
        if not all(_is_as_rendered(learner, chat, [_QUESTION, answer]) for answer in answers):
            yield "opens and closes the reasoning exactly once"
    counts_layers = any(map(learner.settings.get, ("freeze", "lr_layer_decay")))
    counts_layers |= learner.settings.get("adaptation") == "gradual"
    if counts_layers and any(anatomy.towers for anatomy in transformers_in(learner.module)):
        yield "counts only the text model's layers"
    if Adaptation(learner.module, learner.settings, learner.marker_tokens()).token_vectors:
        yield "trains the vectors of untrained tokens, such as the end of a turn"


def _is_as_rendered(learner: "CausalLMLearner", chat: ChatTemplate, exchange: Conversation) -> bool:
    """Earlier revisions trained on the template's own rendering, up to the end token, where it continued the prompt."""
    (turn,) = chat.turns(exchange, Limit(2**31, None))
    rendered = learner.tokenizer(chat.text(exchange), add_special_tokens=False, verbose=False)["input_ids"]
    ids = turn.prompt + turn.answer
    return rendered[: len(ids)] in (ids, ids[:-1])
