"""An encoder-decoder model: how texts become its tokens, and how it writes a text for each source."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from hptune.models.text_generation.generator import TextGenerator
from hptune.training.fastpath.packing import without_padding
from hptune.training.sequences import TokenBatch


class Seq2SeqModel(TextGenerator):
    def source_tokens(self, texts: list[str]) -> dict[str, Any]:
        return {"input_ids": self.tokenizer(texts, truncation=True)["input_ids"]}

    def target_tokens(self, texts: list[str], limit: int) -> dict[str, Any]:
        return {"input_ids": self.tokenizer(text_target=texts, truncation=True, max_length=limit)["input_ids"]}

    def _generate(self, sources: TokenBatch, fast_path: bool, **options: Any) -> Any:
        inputs = sources.tensors(self.model.device)
        inputs.pop("token_type_ids", None)
        with without_padding(self.model.get_encoder(), sources) if fast_path else nullcontext():
            return self.model.generate(**inputs, **options)

    def write(self, prompts: TokenBatch, new_tokens: int, fast_path: bool) -> list[str]:
        return self.tokenizer.batch_decode(self._generate(prompts, fast_path), skip_special_tokens=True)

    def first_logits(self, sources: TokenBatch, fast_path: bool) -> Tensor:
        """For checking the fast path, because `generate` calls the encoder with arguments of its own."""
        one_step = {"max_new_tokens": 1, "max_length": None, "min_length": 0, "min_new_tokens": 0}
        generated = self._generate(sources, fast_path, output_logits=True, return_dict_in_generate=True, **one_step)
        return generated.logits[0]
