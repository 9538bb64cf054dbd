"""A tagger: from sentences to each token's logits. A word's tag is the one predicted for its first token."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification

from hptune.models.decoding import ClassDecoder
from hptune.models.heads import output_names
from hptune.models.probe import recorded_features
from hptune.models.task_model import TextEncoder, require_finite
from hptune.tasks.token_classification import text
from hptune.tasks.token_classification.tags import fill_gaps
from hptune.tasks.token_classification.windows import Windows
from hptune.training.evaluation_batches import by_length, in_row_order
from hptune.training.hardware import on_device
from hptune.training.sequences import TokenBatch


class Tagger(TextEncoder):
    auto_class = AutoModelForTokenClassification

    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        self.decoder = ClassDecoder(output_names(model.config))

    def windows(self, sentences: Sequence[list[str]], for_training: bool = False) -> Windows:
        """With a space between any two words, so that no token covers two of them.

        To most tokenizers, `Paris ,` and `Paris,` differ. A model that has seen only the first takes the comma of the
        second for a piece of the name, so every other training sentence is spaced as people write.
        """
        spacings = itertools.cycle([text.spaced, text.as_written] if for_training else [text.spaced])
        return Windows(self.tokenizer, [spacing(words) for spacing, words in zip(spacings, sentences, strict=False)])

    def logits(self, tokens: TokenBatch, read: np.ndarray) -> Tensor:
        """At the tokens that `read` marks. It has one value for each real token of the batch."""
        with self.computing(), self.packed(self.model.base_model, tokens):
            logits = self.model(**tokens.tensors(self.device)).logits
        return self._select(logits, tokens, read)

    def _select(self, padded: Tensor, tokens: TokenBatch, read: np.ndarray) -> Tensor:
        return padded.flatten(0, 1).index_select(0, on_device(np.flatnonzero(tokens.real)[read], self.device)).float()

    def _features_and_logits(self, tokens: TokenBatch, read: np.ndarray) -> list[Tensor]:
        with recorded_features(self._output_layer) as features:
            logits = self.logits(tokens, read)
        return [self._select(features[0], tokens, read), logits]

    def outputs_to_compare(self, tokens: TokenBatch) -> list[Tensor]:
        return self._features_and_logits(tokens, np.ones(tokens.lengths.sum(), bool))

    def _in_batches(
        self, compute: Callable[..., list[Tensor]], windows: Windows, rows: np.ndarray, chosen: np.ndarray
    ) -> list[Tensor]:
        """What `compute` gives at the tokens of these windows that `chosen` marks, in their order."""
        parts, order = [], []
        for batch in by_length(windows.lengths[rows], self.device, len(self.decoder.classes)):
            indices = windows.tokens(rows[batch])
            parts.append([values.cpu() for values in compute(windows.batch(rows[batch]), chosen[indices])])
            order.append(indices[chosen[indices]])
        return [in_row_order(values, order) for values in zip(*parts, strict=True)]

    def features_and_logits(self, windows: Windows, rows: np.ndarray, chosen: np.ndarray) -> list[Tensor]:
        """What the head reads and gives. `chosen` has a value for each token of all the windows."""
        return self._in_batches(self._features_and_logits, windows, rows, chosen)

    def token_logits(self, windows: Windows, chosen: np.ndarray) -> Tensor:
        (logits,) = self._in_batches(lambda *batch: [self.logits(*batch)], windows, np.arange(len(windows)), chosen)
        return require_finite(logits)

    def word_logits(self, windows: Windows) -> Tensor:
        """A row for each word. It is zero for a word that has no token."""
        logits = torch.zeros(len(windows.has_tokens), len(self.decoder.classes))
        logits[windows.words[windows.is_first]] = self.token_logits(windows, windows.is_first)
        return logits

    def word_tags(self, probabilities: np.ndarray, windows: Windows) -> list[list[str]]:
        """Each sentence's tags, from the probabilities of `word_logits`."""
        tags = np.array(self.decoder.names(self.decoder.decide(probabilities)), dtype=object)
        tags[~windows.has_tokens] = None
        return [fill_gaps(sentence) for sentence in windows.by_sentence(tags.tolist())]
