"""Finds the entities in texts, or tags lists of words, with a saved tagger."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification

from hptune.core.errors import InputError
from hptune.models.predictor import Texts, TransformerPredictor
from hptune.tasks.token_classification import text
from hptune.tasks.token_classification.tags import Entity, TagSet, fill_gaps
from hptune.tasks.token_classification.windows import NO_WORD, Windows
from hptune.training.evaluation_batches import by_length
from hptune.training.learner import Probe
from hptune.training.sequences import TokenBatch

_ENTITY = pa.struct(
    {"type": pa.string(), "text": pa.string(), "start": pa.int64(), "end": pa.int64(), "confidence": pa.float64()}
)


class TokenClassificationPredictor(TransformerPredictor):
    auto_class = AutoModelForTokenClassification

    def schema(self, roles: Sequence[str]) -> pa.Schema:
        tags = {"predicted_tags": pa.list_(pa.string())} if "tokens" in roles else {}
        return pa.schema({"prediction": pa.list_(_ENTITY), **tags})

    def _token_logits(self, tokens: TokenBatch) -> Tensor:
        with self.computing(), self.packed(self.model.base_model, tokens):
            return self.model(**tokens.tensors(self.device)).logits[torch.from_numpy(tokens.real)]

    def fast_path_probe(self) -> Probe | None:
        return self.probe_of(self.model.base_model, self._token_logits)

    def _tags(self, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
        """The tag of every token of the windows, and its probability."""
        config = self.model.config
        best, confidence = np.zeros(len(windows.words), int), np.zeros(len(windows.words))
        for rows in by_length(windows.lengths, self.device, config.num_labels):
            probabilities, ids = self._token_logits(windows.batch(rows)).softmax(1).cpu().max(1)
            best[windows.tokens(rows)], confidence[windows.tokens(rows)] = ids.numpy(), probabilities.numpy()
        return np.array([config.id2label[index] for index in range(config.num_labels)], dtype=object)[best], confidence

    def _entities(self, tags: Sequence[str], confidence: np.ndarray) -> Iterator[tuple[Entity, float]]:
        """Each with its mean confidence, which is NaN for a word that the tokenizer drops."""
        for entity in TagSet(list(self.model.config.id2label.values())).spans(tags):
            if not np.isnan(confidence[entity.start]):
                yield entity, round(float(np.nanmean(confidence[entity.start : entity.end])), 6)

    def compute(self, texts: Texts) -> list[Any]:
        return self._tag_words(texts["tokens"]) if "tokens" in texts else [list(self._find_in_texts(texts["text"]))]

    def _tag_words(self, sentences: list[Any]) -> list[Any]:
        """As in evaluation."""
        windows = Windows(self.tokenizer, list(map(text.spaced, sentences)))
        tags, confidence = np.full(len(windows.has_tokens), None), np.full(len(windows.has_tokens), np.nan)
        tags[windows.has_tokens], confidence[windows.has_tokens] = (v[windows.is_first] for v in self._tags(windows))
        tagged, found = list(map(fill_gaps, windows.by_sentence(tags.tolist()))), []
        for words, row, sure in zip(sentences, tagged, windows.by_sentence(confidence), strict=True):
            spans = self._entities(row, sure)
            found.append([(e.type, " ".join(words[e.start : e.end]), e.start, e.end, mean) for e, mean in spans])
        return [found, tagged]

    def _find_in_texts(self, cells: list[str]) -> Iterator[list[tuple[str, str, int, int, float]]]:
        """As the pipeline does with the arguments on the model's card: by word for WordPiece, and else by token."""
        if not self.tokenizer.is_fast:
            cause = "This model's tokenizer does not say where its tokens are in a text."
            raise InputError(cause, "Give a column `tokens` with each text's words.")
        windows = Windows(self.tokenizer, [[cell] for cell in cells])
        tags, confidence = (values[windows.words != NO_WORD] for values in self._tags(windows))
        encodings = self.tokenizer(cells, add_special_tokens=False, truncation=False, verbose=False).encodings
        is_wordpiece, first_token = text.is_wordpiece(self.tokenizer), 0
        for cell, encoding in zip(cells, encodings, strict=True):
            offsets, count = encoding.offsets, len(encoding)
            starts = np.unique(encoding.word_ids, return_index=True)[1] if is_wordpiece else np.arange(count)
            ends, found = [*starts[1:], count], []
            for entity, mean in self._entities(tags[first_token + starts], confidence[first_token + starts]):
                start, end = offsets[starts[entity.start]][0], offsets[ends[entity.end - 1] - 1][1]
                # A SentencePiece token covers the space before it.
                if name := cell[start:end].lstrip():
                    found.append((entity.type, name, end - len(name), end, mean))
            first_token += count
            yield found
