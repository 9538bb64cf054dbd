"""Generates a text for each source with a saved encoder-decoder model."""

from typing import Any

from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

from hptune.models.predictor import Texts
from hptune.models.text_generation.generator import TextPredictor
from hptune.tasks.seq2seq.model import Seq2SeqModel
from hptune.training.learner import Probe
from hptune.training.sequences import Sequences, TokenBatch


class Seq2SeqPredictor(TextPredictor):
    auto_class = AutoModelForSeq2SeqLM
    batch_rows = 256

    def fast_path_probe(self) -> Probe | None:
        def first_logits(sources: TokenBatch) -> Tensor:
            with self.computing():
                return Seq2SeqModel(self.model, self.tokenizer).first_logits(sources, self.hardware.fast_path)

        return self.probe_of(self.model.get_encoder(), first_logits)

    def compute(self, texts: Texts) -> list[Any]:
        generator = Seq2SeqModel(self.model, self.tokenizer)
        sources = Sequences.of([generator.source_tokens(texts["source"])], self.tokenizer.pad_token_id)
        with self.computing():
            return [generator.generate(sources, self.hardware.fast_path)]
