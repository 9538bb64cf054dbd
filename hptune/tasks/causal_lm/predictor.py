"""Answers prompts and conversations, or continues texts, with a saved GPT-style model."""

from pathlib import Path
from typing import Any

from torch import nn

from hptune.core.errors import BadParameter, InputError
from hptune.models.predictor import Texts
from hptune.models.text_generation.generator import TextPredictor
from hptune.tasks.causal_lm.chat import conversations
from hptune.tasks.causal_lm.model import CausalLMModel

_NEW_TOKENS = 256
"""For a model whose study set no limit. It is that of transformers' pipeline."""


class CausalLMPredictor(TextPredictor[CausalLMModel]):
    model_class = CausalLMModel
    batch_rows = 64

    def load(self, folder: Path, trust_remote_code: bool) -> nn.Module:
        model = super().load(folder, trust_remote_code)
        if self.inputs.chat_template:
            self.task_model.use_template(str(folder))
        self.task_model.default_to_new_tokens(_NEW_TOKENS)
        return model

    def fast_path_probe(self) -> None:
        """Generation packs nothing."""

    def compute(self, texts: Texts) -> list[Any]:
        try:
            prompts = self.task_model.prompts(conversations(texts))
        except BadParameter as problem:
            raise InputError(f"the model {problem.cause}", problem.fix) from None
        return [self.task_model.generate(prompts)]
