"""Answers prompts and conversations, or continues texts, with a saved GPT-style model."""

from pathlib import Path
from typing import Any

from hptune.models.predictor import Texts, blaming_the_model
from hptune.models.text_generation.generator import TextPredictor
from hptune.tasks.causal_lm.card import NEW_TOKENS
from hptune.tasks.causal_lm.chat import conversations
from hptune.tasks.causal_lm.model import CausalLMModel


class CausalLMPredictor(TextPredictor[CausalLMModel]):
    model_class = CausalLMModel
    batch_rows = 64

    def load(self, folder: Path, trust_remote_code: bool) -> CausalLMModel:
        generator = super().load(folder, trust_remote_code)
        if self.inputs.chat_template:
            generator.use_template(str(folder))
        generator.default_to_new_tokens(NEW_TOKENS)
        return generator

    def fast_path_probe(self) -> None:
        """Generation packs nothing."""

    def compute(self, texts: Texts) -> list[Any]:
        with blaming_the_model():
            prompts = self.task_model.prompts(conversations(texts))
        return [self.task_model.generate(prompts)]
