"""Generates a text for each source with a saved encoder-decoder model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

from hptune.models.predictor import Texts, TransformerPredictor
from hptune.models.text_generation.settings import generation_batches
from hptune.training.learner import Probe
from hptune.training.sequences import TokenBatch


class Seq2SeqPredictor(TransformerPredictor):
    auto_class = AutoModelForSeq2SeqLM
    batch_rows = 256

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        return pa.schema({"prediction": pa.string()})

    def _generate(self, sources: TokenBatch, **options: Any) -> Any:
        inputs = sources.tensors(self.device)
        inputs.pop("token_type_ids", None)
        with self.computing(), self.packed(self.model.get_encoder(), sources):
            return self.model.generate(**inputs, **options)

    def fast_path_probe(self) -> Probe | None:
        def first_logits(sources: TokenBatch) -> Tensor:
            one_step = {"max_new_tokens": 1, "max_length": None, "min_length": 0, "min_new_tokens": 0}
            return self._generate(sources, output_logits=True, return_dict_in_generate=True, **one_step).logits[0]

        return self.probe_of(self.model.get_encoder(), first_logits)

    def compute(self, texts: Texts) -> list[Any]:
        sources, written = self.sequences(texts["source"]), []
        order = np.argsort(-sources.lengths, kind="stable")
        for rows in generation_batches(order, {}):
            written += self.tokenizer.batch_decode(self._generate(sources.batch(rows)), skip_special_tokens=True)
        return [[written[index] for index in np.argsort(order)]]
