"""The base class of the models that write text, and of their predictors. Neither needs a study."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from hptune.models.predictor import Model, Predictor
from hptune.models.task_model import TransformerModel
from hptune.models.text_generation.parameters import GENERATION_BATCH_SIZE
from hptune.training.evaluation_batches import in_batches
from hptune.training.sequences import Sequences, TokenBatch


class TextGenerator(TransformerModel):
    def new_token_limits(self, prompts: Sequences) -> np.ndarray:
        """Only prompts with the same limit share a batch, so that no text depends on the others."""
        return np.zeros(len(prompts), int)

    def write(self, prompts: TokenBatch, new_tokens: int) -> list[str]:
        raise NotImplementedError

    def generate(self, prompts: Sequences, batch_size: int = GENERATION_BATCH_SIZE) -> list[str]:
        """A text for each prompt."""
        texts, limits = np.empty(len(prompts), object), self.new_token_limits(prompts)
        order = np.argsort(-prompts.lengths, kind="stable")
        for limit in np.unique(limits).tolist():
            for rows in in_batches(order[limits[order] == limit], batch_size):
                with self.computing():
                    texts[rows] = self.write(prompts.batch(rows), limit)
        return texts.tolist()


class TextPredictor(Predictor[Model]):
    def schema(self, roles: Sequence[str]) -> pa.Schema:
        return pa.schema({"prediction": pa.string()})
