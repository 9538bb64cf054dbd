"""A tagger: from sentences to each token's logits. A word's tag is the one predicted for its first token."""

import itertools
from collections.abc import Callable, Iterator, Sequence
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
from hptune.tasks.token_classification.tags import Entity, TagSet, fill_gaps
from hptune.tasks.token_classification.windows import NO_WORD, Windows
from hptune.training.evaluation_batches import by_length, in_row_order
from hptune.training.hardware import on_device
from hptune.training.sequences import TokenBatch

Found = dict[int, dict[Entity, float]]
"""By the number of a sentence, the entities in its text, each with its confidence."""


class Tagger(TextEncoder):
    auto_class = AutoModelForTokenClassification

    def __init__(self, model: Any, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        self.decoder = ClassDecoder(output_names(model.config))
        self.tag_set = TagSet(self.decoder.classes)

    @property
    def tags_whole_words(self) -> bool:
        """Whether a raw text is tagged by word, as by the pipeline's `first`, and not by token, as by `simple`."""
        # `first` knows only WordPiece's words. With another tokenizer, it takes `Paris,` for one word.
        return text.is_wordpiece(self.tokenizer) and not getattr(self.model.config, "entities_cut_words", False)

    def windows(
        self, sentences: Sequence[list[str]], real_spacing: text.Spacing = text.unspaced, for_training: bool = False
    ) -> Windows:
        """With a space between any two words, so that no token covers two, unless their `real_spacing` is known.

        To most tokenizers, `Paris ,` and `Paris,` differ. A model that has seen only the first takes the comma of the
        second for a piece of the name, so every other training sentence is spaced as people write.
        """
        guesses = itertools.cycle([text.spaced, text.as_written] if for_training else [text.spaced])
        known = list(map(real_spacing, sentences))
        spaced = [real or guess(words) for real, guess, words in zip(known, guesses, sentences, strict=False)]
        verbatim = [number for number, real in enumerate(known) if real and self.tokenizer.is_fast]
        return Windows(self.tokenizer, spaced, verbatim)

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

    def tag(self, windows: Windows) -> tuple[Tensor, Found]:
        """Each word's logits, which are zero if it has no token, and the entities of the verbatim sentences."""
        sentences = windows.sentences.repeat(windows.lengths)
        in_verbatim = np.isin(sentences, list(windows.verbatim)) & (windows.words != NO_WORD)
        chosen = windows.is_first | in_verbatim
        token_logits = self.token_logits(windows, chosen)
        logits = torch.zeros(len(windows.has_tokens), len(self.decoder.classes))
        logits[windows.words[windows.is_first]] = token_logits[windows.is_first[chosen]]
        found, sentences = Found(), sentences[chosen]
        for number, words in windows.verbatim.items():
            first, end = sentences.searchsorted([number, number + 1])
            found[number] = dict(self._find("".join(words), token_logits[first:end]))
        return logits, found

    def _find(self, raw: str, logits: Tensor) -> Iterator[tuple[Entity, float]]:
        """From the logits of all a text's tokens, as the pipeline does with the arguments on the model's card."""
        (encoding,) = self.tokenizer([raw], add_special_tokens=False, truncation=False, verbose=False).encodings
        offsets, count = encoding.offsets, len(encoding)
        starts = np.unique(encoding.word_ids, return_index=True)[1] if self.tags_whole_words else np.arange(count)
        probabilities, ends = self.decoder.probabilities(logits.double().numpy())[starts], [*starts[1:], count]
        confidence = self.decoder.confidence(probabilities)
        for kind, first, last in self.tag_set.spans(self.decoder.names(self.decoder.decide(probabilities))):
            start, end = offsets[starts[first]][0], offsets[ends[last - 1] - 1][1]
            # A SentencePiece token covers the space before it.
            if name := raw[start:end].lstrip():
                yield Entity(kind, end - len(name), end), float(confidence[first:last].mean())

    def word_tags(self, probabilities: np.ndarray, windows: Windows, found: Found) -> list[list[str]]:
        """Each sentence's tags, from what `tag` gives."""
        tags = np.array(self.decoder.names(self.decoder.decide(probabilities)), dtype=object)
        tags[windows.dropped_words()] = None
        return [
            self.tag_set.of_words(found[number], windows.verbatim[number]) if number in found else fill_gaps(sentence)
            for number, sentence in enumerate(windows.by_sentence(tags.tolist()))
        ]
