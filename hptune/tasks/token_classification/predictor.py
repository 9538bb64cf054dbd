"""Finds the entities in texts, or tags lists of words, with a saved tagger."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hptune.core.errors import InputError
from hptune.models.predictor import Predictor, Texts
from hptune.tasks.token_classification import text
from hptune.tasks.token_classification.model import Tagger
from hptune.tasks.token_classification.tags import Entity, TagSet
from hptune.tasks.token_classification.windows import NO_WORD, Windows

_ENTITY = pa.struct(
    {"type": pa.string(), "text": pa.string(), "start": pa.int64(), "end": pa.int64(), "confidence": pa.float64()}
)


class TokenClassificationPredictor(Predictor[Tagger]):
    model_class = Tagger

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        tags = {"predicted_tags": pa.list_(pa.string())} if "tokens" in roles else {}
        return pa.schema({"prediction": pa.list_(_ENTITY), **tags})

    def _entities(self, tags: Sequence[str], confidence: np.ndarray) -> Iterator[tuple[Entity, float]]:
        """Each with its mean confidence, which is NaN for a word that the tokenizer drops."""
        for entity in TagSet(self.task_model.decoder.classes).spans(tags):
            if not np.isnan(confidence[entity.start]):
                yield entity, round(float(np.nanmean(confidence[entity.start : entity.end])), 6)

    def compute(self, texts: Texts) -> list[Any]:
        return self._tag_words(texts["tokens"]) if "tokens" in texts else [list(self._find_in_texts(texts["text"]))]

    def _tag_words(self, sentences: list[Any]) -> list[Any]:
        tagger = self.task_model
        windows = tagger.windows(sentences)
        probabilities = tagger.decoder.probabilities(tagger.word_logits(windows).double().numpy())
        confidence = np.where(windows.has_tokens, tagger.decoder.confidence(probabilities), np.nan)
        tagged, found = tagger.word_tags(probabilities, windows), []
        for words, row, sure in zip(sentences, tagged, windows.by_sentence(confidence), strict=True):
            spans = self._entities(row, sure)
            found.append([(e.type, " ".join(words[e.start : e.end]), e.start, e.end, mean) for e, mean in spans])
        return [found, tagged]

    def _find_in_texts(self, cells: list[str]) -> Iterator[list[tuple[str, str, int, int, float]]]:
        """As the pipeline does with the arguments on the model's card: by word for WordPiece, and else by token."""
        tokenizer, decoder = self.task_model.tokenizer, self.task_model.decoder
        if not tokenizer.is_fast:
            cause = "This model's tokenizer does not say where its tokens are in a text."
            raise InputError(cause, "Give a column `tokens` with each text's words.")
        windows = Windows(tokenizer, [[cell] for cell in cells])
        logits = self.task_model.token_logits(windows, windows.words != NO_WORD)
        probabilities = decoder.probabilities(logits.double().numpy())
        encodings = tokenizer(cells, add_special_tokens=False, truncation=False, verbose=False).encodings
        is_wordpiece, first_token = text.is_wordpiece(tokenizer), 0
        for cell, encoding in zip(cells, encodings, strict=True):
            offsets, count = encoding.offsets, len(encoding)
            starts = np.unique(encoding.word_ids, return_index=True)[1] if is_wordpiece else np.arange(count)
            ends, found = [*starts[1:], count], []
            own = probabilities[first_token + starts]
            for entity, mean in self._entities(decoder.names(decoder.decide(own)), decoder.confidence(own)):
                start, end = offsets[starts[entity.start]][0], offsets[ends[entity.end - 1] - 1][1]
                # A SentencePiece token covers the space before it.
                if name := cell[start:end].lstrip():
                    found.append((entity.type, name, end - len(name), end, mean))
            first_token += count
            yield found
