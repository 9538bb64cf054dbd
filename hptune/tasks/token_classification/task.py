"""The token classification task: builds a learner for each trial."""

import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from hptune.config.study import Study
from hptune.core.protocols import RunConfig
from hptune.data.dataset import Dataset
from hptune.data.table import python_cells
from hptune.models.heads import attach_tag_head
from hptune.runners.loop.head_task import HeadTask
from hptune.runners.loop.transformer_task import TransformerTask
from hptune.tasks.token_classification import text
from hptune.tasks.token_classification.learner import TokenClassificationLearner
from hptune.tasks.token_classification.model import Tagger
from hptune.tasks.token_classification.tags import TagSet
from hptune.training.hardware import Hardware

_SHARE_OF_CUT_WORDS = 0.02
"""Fewer are taken for slips of the annotators."""


class TokenClassificationTask(HeadTask, TransformerTask):
    def __init__(self, study: Study, data: Dataset) -> None:
        super().__init__(study, data)
        assert study.data
        # Screening's `data` is a sample, which may lack some of the tags.
        self.tag_set = TagSet(study.data.classes)
        self._true_tags: dict[str, list[str]] = {}

    def real_spacing(self, words: Sequence[str]) -> list[str] | None:
        """The words of a text with spans hold their own spaces."""
        if "spans" in self.data.shapes["train"].roles:
            return list(words)
        return None if self.study.defaults and self.study.defaults.spaces_all_words else text.unspaced(words)

    @cached_property
    def _entities_cut_words(self) -> bool:
        """Whether entities begin or end inside what WordPiece takes for a word, as they do in Korean and Japanese."""
        rows, cuts = self.data.splits["train"], list[bool]()
        for words, tags in zip(python_cells(rows["tokens"]), python_cells(rows["tags"]), strict=True):
            spaced = self.real_spacing(words) or text.spaced(words)
            raw, spans = "".join(spaced), self.tag_set.in_text(tags, spaced)
            cuts += [any(text.is_in_wordpiece(raw, at) for at in span[1:]) for span in spans]
        return sum(cuts) > _SHARE_OF_CUT_WORDS * len(cuts)

    def true_tags(self, split: str) -> list[str]:
        """The tags of all a split's words, end to end."""
        if split not in self._true_tags:
            cells = self.data.splits[split]["tags"].to_pylist()
            self._true_tags[split] = [sys.intern(tag) for cell in cells for tag in cell]
        return self._true_tags[split]

    def build(self, config: RunConfig, hardware: Hardware, weights: Path | None = None) -> TokenClassificationLearner:
        model, tokenizer = self.load_pretrained(Tagger.auto_class, config, weights)
        if tokenizer.is_fast and not weights and text.add_prefix_space(tokenizer.backend_tokenizer):
            # A tokenizer's class builds its backend anew from these when the export is loaded.
            tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
        head = attach_tag_head(model, self.tag_set.outputs, weights.name if weights else None)
        if not weights and text.is_wordpiece(tokenizer):
            model.config.entities_cut_words = self._entities_cut_words
        tagger = Tagger(model, tokenizer, hardware, self.study.spec.trust_remote_code)
        return TokenClassificationLearner(self, config.settings, tagger, head)
