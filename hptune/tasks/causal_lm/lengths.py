"""The lengths of rows as training tokenizes them, for `check`."""

from collections.abc import Mapping

import numpy as np

from hptune.models.truncation import TokenCounter
from hptune.tasks.causal_lm.chat import ChatTemplate, answered_conversations
from hptune.tasks.causal_lm.prompts import Encoder, Ids, Limit


def row_lengths(counter: TokenCounter, texts: Mapping[str, list[str]]) -> np.ndarray:
    if counter.settings.get("chat_template"):
        template = ChatTemplate(counter.chat_tokenizer(), counter.settings["model"])
        limit = Limit(counter.model_limit(), None)
        return np.array([max(map(len, template.turns(messages, limit))) for messages in answered_conversations(texts)])

    def encode(batch: list[str]) -> list[Ids]:
        return [encoding.ids for encoding in counter.tokenizer.encode_batch_fast(batch, add_special_tokens=False)]

    unknown = getattr(counter.tokenizer.model, "unk_token", None)
    encoder = Encoder(encode, counter.tokenizer.token_to_id(unknown) if unknown else None)
    answers = encoder.continuations(texts["source"], texts["target"])
    return counter.lengths(texts["source"]) + np.array(list(map(len, answers))) + 1  # The end token follows.
