"""Finds the entities in texts, or tags lists of words, with a saved tagger."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError
from hptune.models.predictor import Predictor, Texts
from hptune.tasks.token_classification import text
from hptune.tasks.token_classification.model import Tagger

_ENTITY = pa.struct(
    {"type": pa.string(), "text": pa.string(), "start": pa.int64(), "end": pa.int64(), "confidence": pa.float64()}
)
_Row = tuple[str, str, int, int, float]


class TokenClassificationPredictor(Predictor[Tagger]):
    model_class = Tagger

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        tags = {"predicted_tags": pa.list_(pa.string())} if "tokens" in roles else {}
        return pa.schema({"prediction": pa.list_(_ENTITY), **tags})

    def compute(self, texts: Texts) -> list[Any]:
        return self._tag_words(texts["tokens"]) if "tokens" in texts else [self._find_in_texts(texts["text"])]

    def _tag_words(self, sentences: list[Any]) -> list[Any]:
        tagger = self.task_model
        windows = tagger.windows(sentences)
        logits, found = tagger.tag(windows)
        probabilities = tagger.decoder.probabilities(logits.double().numpy())
        confidence = np.where(windows.has_tokens, tagger.decoder.confidence(probabilities), np.nan)
        tagged = tagger.word_tags(probabilities, windows, found)
        for number, sure in enumerate(by_sentence := windows.by_sentence(confidence)):
            # In a verbatim sentence, a word without a token of its own has that of a word before it.
            if number in found:
                sure[:] = sure[np.maximum.accumulate(np.where(np.isnan(sure), 0, np.arange(len(sure))))]
        rows = zip(sentences, tagged, by_sentence, strict=True)
        return [[list(self._entities(*row)) for row in rows], tagged]

    def _entities(self, words: list[str], tags: list[str], confidence: np.ndarray) -> Iterator[_Row]:
        """The confidence is NaN for a word that the tokenizer drops."""
        spaced = text.unspaced(words) or text.spaced(words)
        for kind, start, end in self.task_model.tag_set.spans(tags):
            if not np.isnan(confidence[start]):
                name = words[start] + "".join(spaced[start + 1 : end])
                yield kind, name, start, end, round(float(np.nanmean(confidence[start:end])), 6)

    def _find_in_texts(self, cells: list[str]) -> list[list[_Row]]:
        if not self.task_model.tokenizer.is_fast:
            cause = "This model's tokenizer does not say where its tokens are in a text."
            raise InputError(cause, "Give a column `tokens` with each text's words.")
        _, found = self.task_model.tag(self.task_model.windows([[cell] for cell in cells], real_spacing=list))
        return [
            [(kind, cell[start:end], start, end, round(sure, 6)) for (kind, start, end), sure in found[number].items()]
            for number, cell in enumerate(cells)
        ]
