"""Predicts a class, several labels or a number with a saved classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from hptune.core.errors import HptuneError
from hptune.data.model_inputs import PROBABILITY_PREFIX
from hptune.models.predictor import Texts, TransformerPredictor
from hptune.tasks.classification.heads import SIGMOID, SOFTMAX, head_tokens
from hptune.training.evaluation_batches import by_length, in_row_order
from hptune.training.learner import Probe
from hptune.training.sequences import TokenBatch


class ClassificationPredictor(TransformerPredictor):
    auto_class = AutoModelForSequenceClassification

    @property
    def _classes(self) -> list[str]:
        """In the order of the probabilities. A yes-or-no model may have one output, which is for the yes."""
        config = self.model.config
        if self.inputs.target == "score":
            return []
        if config.num_labels == 1 and self.inputs.labels == "class":
            return self.inputs.classes
        return [config.id2label[index] for index in range(config.num_labels)]

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        if not self._classes:
            return pa.schema({"prediction": pa.float64()})
        prediction = pa.list_(pa.string()) if self.inputs.labels == "set" else pa.string()
        probabilities = {f"{PROBABILITY_PREFIX}{name}": pa.float64() for name in self._classes}
        return pa.schema({"prediction": prediction, "confidence": pa.float64(), **probabilities})

    def _logits(self, tokens: TokenBatch) -> Tensor:
        padded = tokens.left_padded() if self.tokenizer.padding_side == "left" else tokens
        with self.computing(), self.packed(self.model.base_model, tokens, head_tokens(self.model.config, tokens)):
            return self.model(**padded.tensors(self.device)).logits

    def fast_path_probe(self) -> Probe | None:
        return self.probe_of(self.model.base_model, self._logits)

    def compute(self, texts: Texts) -> list[Any]:
        sequences, config = self.sequences(*texts.values()), self.model.config
        batches = list(by_length(sequences.lengths, self.device))
        logits = in_row_order([self._logits(sequences.batch(rows)) for rows in batches], batches).cpu().double()
        if not logits.isfinite().all():
            raise HptuneError("The model's outputs are NaN or infinite.", "Use another model.")
        if config.problem_type == SOFTMAX:
            outputs = logits.softmax(1).numpy()
        else:
            outputs = (logits.sigmoid() if config.problem_type == SIGMOID else logits).numpy()
        if not (classes := np.array(self._classes, dtype=object)).size:
            low, high = getattr(config, "score_range", None) or (0, 1)
            return [(low + outputs[:, 0] * (high - low)).round(6)]
        if self.inputs.labels == "set":
            predictions = [classes[row > 0.5].tolist() for row in outputs]
            # The set is only as sure as its least sure label.
            confidence = np.maximum(outputs, 1 - outputs).min(1)
        else:
            outputs = np.hstack([1 - outputs, outputs]) if config.num_labels == 1 else outputs
            predictions, confidence = classes[outputs.argmax(1)].tolist(), outputs.max(1)
        return [predictions, confidence.round(6), *outputs.T.round(6)]
