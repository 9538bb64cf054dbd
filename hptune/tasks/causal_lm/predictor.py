"""Answers prompts and conversations, or continues texts, with a saved GPT-style model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import nn
from transformers import AutoModelForCausalLM

from hptune.core.errors import BadParameter, InputError
from hptune.models.predictor import Texts, TransformerPredictor
from hptune.tasks.causal_lm import generation
from hptune.tasks.causal_lm.chat import ChatTemplate
from hptune.tasks.causal_lm.prompts import Ids, Limit, start_tokens
from hptune.training.sequences import Sequences

_NEW_TOKENS = 256
"""For a model whose study set no limit. It is that of transformers' pipeline."""


class CausalLMPredictor(TransformerPredictor):
    auto_class = AutoModelForCausalLM
    batch_rows = 64

    def load(self, folder: Path, trust_remote_code: bool) -> nn.Module:
        model = super().load(folder, trust_remote_code)
        config = self.model.generation_config
        config.max_new_tokens, config.max_length = config.max_new_tokens or _NEW_TOKENS, None
        self._chat = ChatTemplate(self.tokenizer, str(folder)) if self.inputs.chat_template else None
        return model

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        return pa.schema({"prediction": pa.string()})

    def _prompts(self, role: str, cells: list[Any]) -> list[Ids]:
        if not self._chat:
            return self.tokenizer(cells, verbose=False)["input_ids"]
        asked = cells if role == "messages" else ([{"role": "user", "content": c}] for c in cells)
        try:
            return list(map(self._chat.prompt, asked))
        except BadParameter as problem:
            raise InputError(f"the model {problem.cause}", problem.fix) from None

    def compute(self, texts: Texts) -> list[Any]:
        ((role, cells),), tokenizer = texts.items(), self.tokenizer
        limit = Limit(tokenizer.model_max_length, None if self._chat else len(start_tokens(tokenizer)))
        length = generation.prompt_limit(self.model, limit.tokens)
        ids = [limit.shortened(prompt, length) for prompt in self._prompts(role, cells)]
        prompts = Sequences.of([{"input_ids": ids}], tokenizer.pad_token_id)
        with self.computing():
            return [generation.generate_answers(self.model, tokenizer, prompts, {}, self._chat)]
